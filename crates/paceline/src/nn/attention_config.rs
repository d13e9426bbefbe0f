//! The options of attention, and how tensor ranks split its parameters.

use super::linear::OutputRows;
use super::{Dropout, Init, Norm, NormKind, Rotary};
use crate::{Error, Result};

pub(super) const NAME: &str = "attention";

/// The shape and options of [`Attention`](super::Attention). Start from [`Self::new`], and set what differs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// The last axis of the input and the output.
    pub width: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads, which must divide `heads`. By default as many.
    pub kv_heads: usize,
    /// Elements in a head. By default `width / heads`.
    pub head_dim: usize,
    /// Whether a token sees only itself and those before it, as by default.
    pub causal: bool,
    /// With `causal`: how many tokens it sees at most, itself included.
    pub window: Option<usize>,
    /// Dropout on the attention weights. By default none.
    pub dropout: f32,
    /// Whether queries, keys and values have a bias, as by default.
    pub qkv_bias: bool,
    /// Whether the output has a bias, as by default.
    pub out_bias: bool,
    /// The epsilon of an RMSNorm over each query head and each key head. By default there is none.
    pub head_norm: Option<f32>,
    /// The kind of those two norms. By default plain RMSNorm.
    pub head_norm_kind: NormKind,
    /// Whether one spans all query heads, and the other all key heads. Both are then plain RMSNorm.
    pub norm_spans_heads: bool,
    /// What multiplies the scores. By default `1 / sqrt(head_dim)`.
    pub scale: Option<f32>,
    /// Whether each head's output is multiplied by the sigmoid of a gate, whose rows of `qkv` follow
    /// those of the head's query.
    pub output_gate: bool,
    /// Rotary positions. By default none.
    pub rotary: Option<Rotary>,
}

impl AttentionConfig {
    /// Causal attention with `heads` heads that share `width` out.
    pub fn new(width: usize, heads: usize) -> Self {
        Self {
            width,
            heads,
            kv_heads: heads,
            head_dim: width.checked_div(heads).unwrap_or(0),
            causal: true,
            window: None,
            dropout: 0.0,
            qkv_bias: true,
            out_bias: true,
            head_norm: None,
            head_norm_kind: NormKind::Rms,
            norm_spans_heads: false,
            scale: None,
            output_gate: false,
            rotary: None,
        }
    }

    /// Whether this many tensor ranks can split it. A rank takes whole query heads, and either
    /// whole key and value heads or a copy of one.
    pub fn splits_over(&self, ranks: usize) -> bool {
        self.heads.is_multiple_of(ranks)
            && (self.kv_heads.is_multiple_of(ranks) || ranks.is_multiple_of(self.kv_heads))
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        Dropout::check(self.dropout)?;
        let rotated = self.rotary.as_ref().map_or(head_dim, Rotary::head_dim);
        let reason = if heads == 0 || head_dim == 0 || heads.checked_rem(kv_heads) != Some(0) {
            format!("{heads} heads of size {head_dim} cannot share {kv_heads} key and value heads")
        } else if u32::try_from(heads.saturating_mul(head_dim)).is_err() {
            format!("{heads} heads of size {head_dim} are too large")
        } else if self.window.is_some_and(|tokens| tokens == 0 || !self.causal) {
            "a window needs causal attention, and at least one token".to_owned()
        } else if let Some(scale) = self.scale.filter(|&it| !it.is_normal() || it < 0.0) {
            format!("the scale {scale} is not finite and above 0")
        } else if self.norm_spans_heads && self.head_norm_kind != NormKind::Rms {
            "only plain RMSNorm can span the heads".to_owned()
        } else if rotated != head_dim {
            format!("{} rotary frequencies do not fit heads of size {head_dim}", rotated / 2)
        } else {
            return Ok(());
        };
        Err(Error::invalid(NAME, reason))
    }

    /// This rank's rows of the merged weight. Where there are fewer key and value heads than ranks,
    /// several ranks hold each, and each of them sees only its own queries' part of the gradient.
    pub(super) fn outputs(&self, init: &Init) -> Result<OutputRows> {
        let (Self { heads, kv_heads, head_dim, .. }, (rank, ranks)) = (self, init.place());
        if !self.splits_over(ranks) {
            let choices = (1..=*heads).filter(|&ranks| self.splits_over(ranks));
            let choices: Vec<String> = choices.map(|ranks| ranks.to_string()).collect();
            let (what, choices) =
                (format!("{heads} heads with {kv_heads} key and value heads"), choices.join(", "));
            return Err(Error::invalid(
                NAME,
                format!("{what} cannot be split over tensor = {ranks}; use one of {choices}"),
            ));
        }
        let (own_heads, own_kv_heads, copies) =
            (heads / ranks, kv_heads.div_ceil(ranks), ranks.div_ceil(*kv_heads));
        let run = |first_head: usize, count: usize| {
            first_head * head_dim..(first_head + count) * head_dim
        };
        // A gate has the rows of one more query head.
        let (heads, own_heads) =
            if self.output_gate { (2 * heads, 2 * own_heads) } else { (*heads, own_heads) };
        let first_key = heads + rank / copies * own_kv_heads;
        Ok(OutputRows {
            sections: [heads, *kv_heads, *kv_heads].map(|heads| heads * head_dim).into(),
            rows: vec![
                run(rank * own_heads, own_heads),
                run(first_key, own_kv_heads),
                run(first_key + kv_heads, own_kv_heads),
            ],
            owned_rows: (own_heads
                + if rank.is_multiple_of(copies) { 2 * own_kv_heads } else { 0 })
                * head_dim,
            partial: (copies > 1).then(|| run(heads, 2 * kv_heads)),
        })
    }

    /// The norm of `count` heads, of which each rank has a share or a copy of one.
    pub(super) fn norm(&self, init: &mut Init, count: usize, epsilon: f32) -> Result<Norm> {
        let (head_dim, (rank, ranks)) = (self.head_dim, init.place());
        if !self.norm_spans_heads {
            let placement = init.replicated(&[head_dim], true);
            return Norm::placed(init, self.head_norm_kind, placement, epsilon);
        }
        let (own, copies) = (count.div_ceil(ranks) * head_dim, ranks.div_ceil(count));
        let first = rank / copies * own;
        let rows = OutputRows {
            owned_rows: if rank.is_multiple_of(copies) { own } else { 0 },
            partial: (copies > 1).then_some(0..count * head_dim),
            ..OutputRows::of_sections(1, count * head_dim, first..first + own)
        };
        Norm::placed(init, NormKind::Rms, rows.placement(&[]), epsilon)
    }
}
