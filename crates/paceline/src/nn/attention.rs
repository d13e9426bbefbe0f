//! Multi-head self-attention.

use std::sync::Arc;

use paceline_device::Buffer;
use paceline_device::kernel::{Heads, WeightDropout};

use super::key_value_cache::{KeysAndValues, NewTokens};
use super::linear::OutputRows;
use super::{Branch, Dropout, Init, Layer, Linear, Module, Norm, NormKind, Visitor};
use crate::cache::Extension;
use crate::ops::{Attend, NormalizeHeads};
use crate::tensor::elements;
use crate::tensor::tape::Call;
use crate::{Context, DType, Device, Error, Result, Tensor};

const NAME: &str = "attention";

/// The angles of rotary positions, which rotate the two halves of each head. Layers share one.
#[derive(Clone, Debug)]
pub struct Rotary {
    frequencies: Arc<[f32]>,
    /// `[positions, head_dim]`: cosines, then sines.
    table: Tensor,
}

impl PartialEq for Rotary {
    fn eq(&self, other: &Self) -> bool {
        self.frequencies == other.frequencies && self.table.shape() == other.table.shape()
    }
}

impl Rotary {
    /// For sequences of up to `positions` tokens, with `head_dim / 2` frequencies in radians for
    /// each position. The usual ones are `10000^(-2 i / head_dim)`.
    pub fn new(device: &Device, frequencies: &[f32], positions: usize) -> Result<Self> {
        let table = Tensor::empty(device, DType::F32, &[positions, 2 * frequencies.len()])?;
        // The planner makes hundreds of models on the dry back end, which would discard the angles.
        if device.0.is_dry() {
            return Ok(Self { frequencies: frequencies.into(), table });
        }
        let mut values = Vec::with_capacity(table.len());
        for position in 0..positions {
            // The angle is rounded to `f32`, as it was when the published models were trained.
            let angles = frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
            values.extend(
                angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32),
            );
        }
        table.buffer.write(&values)?;
        Ok(Self { frequencies: frequencies.into(), table })
    }

    /// The part of the table that these sequences reach, if they follow `past` tokens.
    fn angles(&self, past: usize, Heads { sequence, head_dim, .. }: Heads) -> Result<Buffer> {
        let (tokens, positions) = (past + sequence, self.table.shape()[0]);
        if tokens > positions {
            let reason = format!("{tokens} tokens exceed the {positions} rotary positions");
            return Err(Error::invalid(NAME, reason));
        }
        self.table.buffer.slice(past * head_dim..tokens * head_dim)
    }
}

/// The shape and options of [`Attention`]. Start from [`Self::new`], and set what differs.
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
            rotary: None,
        }
    }

    /// Whether this many tensor ranks can split it. A rank takes whole query heads, and either
    /// whole key and value heads or a copy of one.
    pub fn splits_over(&self, ranks: usize) -> bool {
        self.heads.is_multiple_of(ranks)
            && (self.kv_heads.is_multiple_of(ranks) || ranks.is_multiple_of(self.kv_heads))
    }

    fn check(&self) -> Result<()> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        Dropout::check(self.dropout)?;
        let rotated = self.rotary.as_ref().map_or(head_dim, |rotary| rotary.table.shape()[1]);
        let reason = if heads == 0 || head_dim == 0 || heads.checked_rem(kv_heads) != Some(0) {
            format!("{heads} heads of size {head_dim} cannot share {kv_heads} key and value heads")
        } else if u32::try_from(heads.saturating_mul(head_dim)).is_err() {
            format!("{heads} heads of size {head_dim} are too large")
        } else if self.window.is_some_and(|tokens| tokens == 0 || !self.causal) {
            "a window needs causal attention, and at least one token".to_owned()
        } else if rotated != head_dim {
            format!("{} rotary frequencies do not fit heads of size {head_dim}", rotated / 2)
        } else {
            return Ok(());
        };
        Err(Error::invalid(NAME, reason))
    }

    /// This rank's rows of the merged weight. Where there are fewer key and value heads than ranks,
    /// several ranks hold each, and each of them sees only its own queries' part of the gradient.
    fn outputs(&self, init: &Init) -> Result<OutputRows> {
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
        let first_key = heads + rank / copies * own_kv_heads;
        Ok(OutputRows {
            sections: [heads, kv_heads, kv_heads].map(|heads| heads * head_dim).into(),
            rows: vec![
                run(rank * own_heads, own_heads),
                run(first_key, own_kv_heads),
                run(first_key + kv_heads, own_kv_heads),
            ],
            owned_rows: (own_heads
                + if rank.is_multiple_of(copies) { 2 * own_kv_heads } else { 0 })
                * head_dim,
            partial: (copies > 1).then(|| run(*heads, 2 * kv_heads)),
        })
    }
}

/// Self-attention on `[batch, sequence, width]`, with its projections. It never holds all scores.
///
/// Its parameters are `qkv`, whose rows are all queries, all keys and all values, and `out`.
/// Tensor ranks split it by heads.
#[derive(Clone, Debug)]
pub struct Attention {
    config: AttentionConfig,
    /// `(rank, ranks)` of tensor parallelism.
    place: (usize, usize),
    qkv: Linear,
    head_norms: Option<[Norm; 2]>,
    out: Linear,
}

impl Attention {
    /// A layer with new weights.
    pub fn new(init: &mut Init, config: &AttentionConfig) -> Result<Self> {
        config.check()?;
        let outputs = config.outputs(init)?;
        let qkv = Linear::computing(init, config.width, &outputs)?.biased(config.qkv_bias);
        let placement = init.replicated(&[config.head_dim], true);
        let mut norm = |epsilon| Norm::placed(init, NormKind::Rms, placement.clone(), epsilon);
        let head_norms = match config.head_norm {
            Some(epsilon) => Some([norm(epsilon)?, norm(epsilon)?]),
            None => None,
        };
        let out = Linear::row(init, config.heads * config.head_dim, config.width)?
            .biased(config.out_bias);
        Ok(Self { config: config.clone(), place: init.place(), qkv, head_norms, out })
    }

    /// Like [`Layer::forward`], with `mask` added to the scores of every head: 0 shows a key to a
    /// query, and minus infinity hides it. It is `[queries, keys]` or `[batch, queries, keys]`, and
    /// applies on top of `causal`. A query that sees no key gives zeros.
    pub fn forward_masked(
        &self,
        input: &Tensor,
        mask: &Tensor,
        context: &mut Context,
    ) -> Result<Tensor> {
        self.masked_branch(input.clone(), Some(mask), context)?.into_tensor(context)
    }

    pub(super) fn masked_branch(
        &self,
        input: Tensor,
        mask: Option<&Tensor>,
        context: &mut Context,
    ) -> Result<Branch> {
        self.out.branch(self.mix(input, mask, context)?, context)
    }

    /// Everything before the output projection.
    fn mix(&self, x: Tensor, mask: Option<&Tensor>, context: &mut Context) -> Result<Tensor> {
        self.qkv.weight().expect_input(NAME, &x)?;
        let shape = x.shape().to_vec();
        self.qkv.renew_masks(context);
        let mut qkv = self.qkv.project(x, None, context)?;
        let heads = match *qkv.shape() {
            [batch, sequence, _] => self.heads(batch, sequence),
            _ => {
                return Err(Error::invalid(
                    NAME,
                    format!("needs [batch, sequence, width], and got {shape:?}"),
                ));
            }
        };
        let mask = mask.map(|mask| checked_mask(mask, heads, &qkv.device())).transpose()?;
        context.positions().map_or(Ok(()), |it| check_positions(it, heads, &qkv.device()))?;
        let dropout = self.dropout(heads, context);
        if qkv.is_empty() {
            return qkv.narrow(2, 0..heads.out_width());
        }
        if let Some([query, key]) = &self.head_norms {
            qkv = NormalizeHeads { heads, query: query.0.clone(), key: key.0.clone() }.run(qkv)?;
        }
        if let Some(mut extension) = context.extension() {
            if !self.config.causal || mask.is_some() || context.documents.is_some() {
                let reason = "takes a cache only if it is causal, and has no mask and no documents";
                return Err(Error::invalid(NAME, reason));
            }
            return self.attend_with_caches(qkv, heads, &mut extension);
        }
        let attend = Attend {
            heads,
            causal: self.config.causal,
            window: self.config.window,
            documents: context.documents.clone(),
            mask,
            dropout,
            angles: self.angles(0, heads)?,
            finds_output_amax: self.out.weight().is_fp8(),
            finds_gradient_amax: self.qkv.weight().is_fp8() && self.head_norms.is_none(),
        };
        Call::new(attend).run_one(vec![qkv])
    }

    /// Each sequence attends to its own cache, so none depends on the others of its batch.
    fn attend_with_caches(
        &self,
        qkv: Tensor,
        heads: Heads,
        extension: &mut Extension,
    ) -> Result<Tensor> {
        let states = extension.next_layer::<KeysAndValues>([heads.batch, heads.sequence])?;
        let qkv = qkv.into_unique()?;
        let out = qkv.sibling(&qkv.shape_ending(heads.out_width()))?;
        for (row, (past, state)) in states.into_iter().enumerate() {
            let own = |all: &Tensor| {
                let len = all.len() / heads.batch;
                all.buffer.slice(row * len..(row + 1) * len)
            };
            let (heads, angles) = (Heads { batch: 1, ..heads }, self.angles(past, heads)?);
            let new = NewTokens { heads, past, qkv: own(&qkv)?, angles };
            state.attend(new, self.config.window, &own(&out)?)?;
        }
        Ok(out)
    }

    fn angles(&self, past: usize, heads: Heads) -> Result<Option<Buffer>> {
        self.config.rotary.as_ref().map(|rotary| rotary.angles(past, heads)).transpose()
    }

    fn heads(&self, batch: usize, sequence: usize) -> Heads {
        let (AttentionConfig { heads, kv_heads, head_dim, .. }, (_, ranks)) =
            (&self.config, self.place);
        Heads {
            batch,
            sequence,
            heads: heads / ranks,
            kv_heads: kv_heads.div_ceil(ranks),
            head_dim: *head_dim,
        }
    }

    fn dropout(&self, heads: Heads, context: &mut Context) -> Option<WeightDropout> {
        let ((rank, ranks), own_weights) =
            (self.place, elements(&[heads.heads, heads.sequence, heads.sequence]));
        let [sample_len, offset] = [ranks, rank].map(|ranks| own_weights.wrapping_mul(ranks));
        let mask = context.mask(self.config.dropout, sample_len, offset)?;
        Some(WeightDropout { mask, sample_stride: sample_len as u64 })
    }
}

fn check_positions(
    positions: &Tensor,
    Heads { batch, sequence, .. }: Heads,
    device: &Device,
) -> Result<()> {
    if positions.shape() == [batch, sequence] {
        return positions.expect_on(NAME, device);
    }
    let (found, wanted) = (positions.shape(), [batch, sequence]);
    Err(Error::invalid(NAME, format!("documents of {found:?} do not fit tokens of {wanted:?}")))
}

fn checked_mask(
    mask: &Tensor,
    Heads { batch, sequence, .. }: Heads,
    device: &Device,
) -> Result<Tensor> {
    mask.expect_on(NAME, device)?;
    mask.expect_float(NAME)?;
    if mask.is_tracked() {
        return Err(Error::invalid(NAME, "has no gradient for its mask; detach it"));
    }
    let shapes: [&[usize]; 2] = [&[sequence, sequence], &[batch, sequence, sequence]];
    if !shapes.contains(&mask.shape()) {
        let reason = format!(
            "needs a mask of {:?} or {:?}, and got {:?}",
            shapes[0],
            shapes[1],
            mask.shape()
        );
        return Err(Error::invalid(NAME, reason));
    }
    mask.converted(DType::F32)
}

impl Module for Attention {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("qkv", &mut self.qkv);
        if let Some([query, key]) = &mut self.head_norms {
            visitor.module("query_norm", query);
            visitor.module("key_norm", key);
        }
        visitor.module("out", &mut self.out);
        self.config.rotary.iter_mut().for_each(|rotary| visitor.constant(&mut rotary.table));
    }
}

impl Layer for Attention {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.branch(input.clone(), context)?.into_tensor(context)
    }

    fn branch(&self, input: Tensor, context: &mut Context) -> Result<Branch> {
        self.masked_branch(input, None, context)
    }
}
