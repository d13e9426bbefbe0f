//! Multi-head self-attention.

use paceline_device::kernel::{Function, Heads, WeightDropout};

use super::attention_config::NAME;
use super::key_value_cache::{KeysAndValues, NewTokens};
use super::{
    AttentionConfig, Branch, Init, Layer, Linear, Module, Norm, NormKind, Rotary, Visitor,
};
use crate::cache::{Extension, Progress};
use crate::ops::{Attend, HeadExchange, NormalizeHeads, gate, split_gates};
use crate::tensor::elements;
use crate::tensor::tape::dropping_if;
use crate::{Context, DType, Device, Error, Group, Result, Tensor};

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
    /// The tensor ranks, if those norms span their heads.
    across: Option<Group>,
    out: Linear,
}

impl Attention {
    /// A layer with new weights.
    pub fn new(init: &mut Init, config: &AttentionConfig) -> Result<Self> {
        config.check()?;
        let outputs = config.outputs(init)?;
        let qkv = Linear::computing(init, config.width, &outputs)?.biased(config.qkv_bias);
        let mut norm = |count, epsilon| config.norm(init, count, epsilon);
        let head_norms = match config.head_norm {
            Some(epsilon) => Some([norm(config.heads, epsilon)?, norm(config.kv_heads, epsilon)?]),
            None => None,
        };
        let out = Linear::row(init, config.heads * config.head_dim, config.width)?
            .biased(config.out_bias);
        let across =
            init.split.as_ref().filter(|_| config.norm_spans_heads).map(|it| it.group.clone());
        Ok(Self { config: config.clone(), place: init.place(), qkv, head_norms, across, out })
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
        let qkv = self.qkv.project(x, None, context)?;
        let heads = match *qkv.shape() {
            [batch, sequence, _] => self.heads(batch, sequence),
            _ => {
                return Err(Error::invalid(
                    NAME,
                    format!("needs [batch, sequence, width], and got {shape:?}"),
                ));
            }
        };
        let exchange = self.exchange(heads, context)?;
        let attending = exchange.as_ref().map_or(heads, HeadExchange::own);
        let mask = mask.map(|mask| checked_mask(mask, attending, &qkv.device())).transpose()?;
        context.expect_documents_of(NAME, &qkv)?;
        let dropout = self.dropout(attending, context);
        if qkv.is_empty() {
            return qkv.narrow(2, 0..heads.out_width());
        }
        if !self.config.output_gate {
            return self.attend(qkv, (heads, exchange), (mask, dropout), context);
        }
        let [qkv, gates] = split_gates(heads, qkv)?;
        let mixed = self.attend(qkv, (heads, exchange), (mask, dropout), context)?;
        dropping_if(context.recompute.activation, || gate(Function::Sigmoid, gates, mixed))
    }

    /// From the merged queries, keys and values to the heads' outputs.
    fn attend(
        &self,
        mut qkv: Tensor,
        (heads, exchange): (Heads, Option<HeadExchange>),
        (mask, dropout): (Option<Tensor>, Option<WeightDropout>),
        context: &Context,
    ) -> Result<Tensor> {
        let mut norms = self.head_norms.clone().map(|norms| norms.map(|it| it.0));
        let joins_norms = !self.config.norm_spans_heads
            && self.config.head_norm_kind != NormKind::Layer
            && exchange.is_none()
            && context.extension().is_none();
        if let Some([query, key]) = norms.take_if(|_| !joins_norms) {
            qkv = NormalizeHeads { heads, query, key, across: self.across.clone() }.run(qkv)?;
        }
        if let Some(mut extension) = context.extension() {
            if !self.config.causal || mask.is_some() || context.documents.is_some() {
                let reason = "takes a cache only if it is causal, and has no mask and no documents";
                return Err(Error::invalid(NAME, reason));
            }
            return self.attend_with_caches(qkv, heads, &mut extension);
        }
        let heads = exchange.as_ref().map_or(heads, HeadExchange::own);
        let whole = Progress { past: 0, text_len: heads.sequence };
        let angles = |it: &Rotary| it.angles(whole, heads.sequence, context.documents.as_ref());
        let is_plain = !self.config.output_gate && exchange.is_none();
        let attend = Attend {
            heads,
            scale: self.scale(heads),
            causal: self.config.causal,
            window: self.config.window,
            documents: context.documents.clone(),
            mask,
            dropout,
            norms,
            angles: self.config.rotary.as_ref().map(angles).transpose()?,
            finds_output_amax: is_plain && self.out.weight().is_fp8(),
            finds_gradient_amax: is_plain
                && self.qkv.weight().is_fp8()
                && (joins_norms || self.head_norms.is_none()),
        };
        let Some(exchange) = exchange else { return attend.run(qkv) };
        exchange.to_tokens(attend.run(exchange.to_heads(qkv)?)?)
    }

    /// How context parallelism deals out these `heads`, in a pass that has it.
    fn exchange(&self, heads: Heads, context: &Context) -> Result<Option<HeadExchange>> {
        let Some(split) = &context.spread else { return Ok(None) };
        let (own, ranks) = ([heads.batch, heads.sequence], split.group.size());
        let reason = if context.extension().is_some() {
            "takes no cache under context parallelism".to_owned()
        } else if own != [1, split.rows()] {
            format!("needs this context rank's [1, {}] tokens, and got {own:?}", split.rows())
        } else if !self.config.splits_over(self.place.1 * ranks) {
            let Heads { heads, kv_heads, .. } = heads;
            format!(
                "{heads} heads with {kv_heads} key heads cannot be split over context = {ranks}"
            )
        } else {
            return Ok(Some(HeadExchange { split: split.clone(), all: heads }));
        };
        Err(Error::invalid(NAME, reason))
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
        for (row, (progress, state)) in states.into_iter().enumerate() {
            let own = |all: &Tensor| {
                let len = all.len() / heads.batch;
                all.buffer.slice(row * len..(row + 1) * len)
            };
            let (heads, rotary) = (Heads { batch: 1, ..heads }, self.config.rotary.as_ref());
            let angles = rotary.map(|it| it.angles(progress, heads.sequence, None)).transpose()?;
            state.text_lengths = rotary.map(|it| it.alike(progress.text_len));
            let (past, scale) = (progress.past, self.scale(heads));
            let new = NewTokens { heads, past, qkv: own(&qkv)?, angles, scale };
            state.attend(new, self.config.window, &own(&out)?)?;
        }
        Ok(out)
    }

    fn scale(&self, heads: Heads) -> f32 {
        self.config.scale.unwrap_or_else(|| heads.usual_scale())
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
        let (within, sharers) =
            context.spread.as_ref().map_or((0, 1), |it| (it.group.rank(), it.group.size()));
        let (rank, ranks) = (self.place.0 * sharers + within, self.place.1 * sharers);
        let own_weights = elements(&[heads.heads, heads.sequence, heads.sequence]);
        let [sample_len, offset] = [ranks, rank].map(|ranks| own_weights.wrapping_mul(ranks));
        let mask = context.whole_mask(self.config.dropout, sample_len, offset)?;
        Some(WeightDropout { mask, sample_stride: sample_len as u64 })
    }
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
        self.config.rotary.iter_mut().for_each(|rotary| rotary.visit(visitor));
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
