//! LoRA: the adapters of a linear layer, and which part of them each tensor rank holds.

use std::ops::Range;

use super::init::Init;
use crate::ops::{InputDropout, LowRank};
use crate::parameter::{Placement, Start};
use crate::tensor::elements;
use crate::{Context, Error, Parameter, Result, Tensor};

/// The adapter that [`Module::add_adapters`](super::Module::add_adapters) gives a linear layer,
/// which then computes `x W^T + scale * dropout(x) A^T B^T`. Start from [`Self::new`], and set what
/// differs.
///
/// The layer gets two more parameters. `lora_a` is `[pairs * rank, inputs]`, each pair's `A` below
/// the one before. `lora_b` is `[adapted outputs, rank]`, and starts as zeros.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// The rows of `A` and the columns of `B`.
    pub rank: usize,
    /// PEFT's `lora_alpha / r`. By default 1.
    pub scale: f32,
    /// Dropout on the adapter's input, with a mask for each pair. By default none.
    pub dropout: f32,
    /// The [sections](Placement::sections) of a merged weight that each get a pair of `A` and `B`,
    /// in ascending order: `[0, 2]` adapts attention's queries and values. By default one pair
    /// spans the whole weight.
    pub sections: Option<Vec<usize>>,
}

impl Lora {
    /// One pair of this rank.
    pub fn new(rank: usize) -> Self {
        Self { rank, scale: 1.0, dropout: 0.0, sections: None }
    }

    fn check(&self, path: &str, weight: &Placement) -> Result<()> {
        let (Self { rank, scale, dropout, .. }, count) = (self, weight.sections.len());
        let is_sound = |chosen: &[usize]| {
            chosen.is_sorted_by(|a, b| a < b) && chosen.last().is_some_and(|&last| last < count)
        };
        let reason = if !(1..=MOST_RANK).contains(rank) {
            format!("the rank {rank} is not from 1 to {MOST_RANK}")
        } else if !scale.is_finite() {
            format!("the scale {scale} is not finite")
        } else if !(0.0..1.0).contains(dropout) {
            format!("the dropout {dropout} is not at least 0 and below 1")
        } else if weight.stack.is_some() && (*dropout != 0.0 || self.sections.is_some()) {
            "the experts' adapters can have neither dropout nor sections".to_owned()
        } else if let Some(chosen) = self.sections.as_ref().filter(|chosen| !is_sound(chosen)) {
            format!(
                "the sections {chosen:?} are not one or more of its {count}, in ascending order"
            )
        } else {
            return Ok(());
        };
        Err(Error::invalid("lora", format!("for {path:?}, {reason}")))
    }
}

/// Far beyond any useful rank, and small enough that no size overflows.
const MOST_RANK: usize = 1 << 16;

/// One linear layer's pairs.
#[derive(Clone, Debug)]
pub(super) struct Adapter {
    pub a: Parameter,
    pub b: Parameter,
    /// Which of this rank's outputs each pair adds to.
    outputs: Vec<Range<usize>>,
    pub scale: f32,
    dropout: f32,
    /// Tells its masks from those of other layers.
    key: u64,
}

impl Adapter {
    /// The adapter of the layer at `path`, which has this `weight`.
    pub fn new(init: &Init, path: &str, weight: &Parameter, lora: &Lora) -> Result<Self> {
        let whole = weight.placement();
        lora.check(path, whole)?;
        let (chosen, outputs): (Vec<usize>, _) = match &lora.sections {
            Some(chosen) => {
                (chosen.clone(), chosen.iter().map(|&at| local_rows(whole, at)).collect())
            }
            None => {
                let all = std::iter::once(0..weight.shape()[0]);
                ((0..whole.sections.len()).collect(), all.collect::<Vec<_>>())
            }
        };
        let init = &mut init.scope(path).scope("lora");
        let bound = (whole.row_len().max(1) as f32).sqrt().recip();
        let [a, b] = match whole.stack {
            Some((experts, place)) => [
                a_placement(whole, 1, lora.rank).stacked(experts, place),
                stacked_b_placement(whole, lora.rank),
            ],
            None => [
                a_placement(whole, outputs.len(), lora.rank),
                b_placement(whole, &chosen, lora.rank),
            ],
        };
        Ok(Self {
            a: init.make_beside(weight, a, Start::Uniform(bound))?,
            b: init.make_beside(weight, b, Start::Constant(0.0))?,
            outputs,
            scale: lora.scale,
            dropout: lora.dropout,
            key: init.key,
        })
    }

    pub fn has_dropout(&self) -> bool {
        self.dropout != 0.0
    }

    /// Its part in the layer's product of `x`.
    pub fn op(&self, x: &Tensor, context: &Context) -> LowRank {
        let dropout = self.input_dropout(x, context);
        LowRank::new([&self.a, &self.b], &self.outputs, self.scale, dropout)
    }

    fn input_dropout(&self, x: &Tensor, context: &Context) -> Option<InputDropout> {
        if !self.has_dropout() {
            return None;
        }
        let (columns, width) = (self.a.placement().columns.clone(), self.a.placement().row_len());
        // What one entry of the first axis would hold, with the other tensor ranks' columns.
        let entry_len = elements(x.shape_ending(width).get(1..).unwrap_or_default());
        let (sample_len, offset) = match &context.split {
            Some(split) if split.is_share(x) => {
                (split.sequence.wrapping_mul(entry_len), split.own(entry_len).start)
            }
            _ => (entry_len, 0),
        };
        let own = context.fork(self.key);
        let mask = |pair| own.fork(pair).mask(self.dropout, sample_len, offset);
        let masks = (0..self.outputs.len() as u64).map(mask).collect::<Option<_>>()?;
        Some(InputDropout { masks, columns, width })
    }
}

/// Where this rank's rows of a section lie among all that it holds. Each section is one run.
fn local_rows(weight: &Placement, section: usize) -> Range<usize> {
    let start = weight.rows[..section].iter().map(Range::len).sum();
    start..start + weight.rows[section].len()
}

/// `A` has the weight's columns. A rank that has only some of the outputs, or of the tokens, sees a
/// part of its gradient.
fn a_placement(weight: &Placement, pairs: usize, rank: usize) -> Placement {
    let rows = weight.local_shape()[0] * weight.expert_ranks();
    let is_partial = rows < weight.shape[0] || weight.partial.is_some();
    Placement {
        sections: vec![rank; pairs],
        columns: weight.columns.clone(),
        partial: is_partial.then_some(0..pairs * rank),
        ..Placement::whole(&[pairs * rank, weight.row_len()])
    }
}

/// `B` has the weight's rows of the `chosen` sections. A rank that has only some of the inputs sees
/// a part of its gradient, as does each copy of a key or value head.
fn b_placement(weight: &Placement, chosen: &[usize], rank: usize) -> Placement {
    let (mut sections, mut rows, mut owned_rows) = (Vec::new(), Vec::new(), 0);
    let mut partial = None::<Range<usize>>;
    for &section in chosen {
        let (len, run) = (weight.sections[section], &weight.rows[section]);
        let (in_weight, start): (usize, usize) =
            (weight.sections[..section].iter().sum(), sections.iter().sum());
        sections.push(len);
        rows.push(run.start - in_weight + start..run.end - in_weight + start);
        if local_rows(weight, section).start < weight.owned_rows {
            owned_rows += run.len();
        }
        let is_copied = weight.partial.as_ref().is_some_and(|rows| rows.contains(&in_weight));
        if is_copied || weight.columns.len() < weight.row_len() {
            partial = Some(partial.map_or(start, |earlier| earlier.start)..start + len);
        }
    }
    let whole = Placement::whole(&[sections.iter().sum(), rank]);
    Placement { sections, rows, owned_rows, partial, ..whole }
}

/// The experts' `B` has the rows of their weight. A rank that has only some of the inputs sees a part
/// of its gradient, and has all of its experts' rows in one run.
fn stacked_b_placement(weight: &Placement, rank: usize) -> Placement {
    let partial = (weight.columns.len() < weight.row_len()).then(|| weight.rows[0].clone());
    Placement { shape: vec![weight.shape[0], rank], columns: 0..rank, partial, ..weight.clone() }
}
