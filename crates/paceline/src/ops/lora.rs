//! The low-rank term that LoRA adds to a linear layer's product.
//!
//! With `low = scale * dropout(x) A^T`, the term is `low B^T`. `low` is a value of its own, so that
//! making it again runs no wide product. It carries no gradient: the layer's backward goes straight
//! to `x`, and adds to the gradient that the weight gives it.

use std::ops::Range;

use paceline_device::Buffer;
use paceline_device::kernel::{self, Function, Mask, Matmul, Operand, Operator};

use super::layout::copy_rows;
use crate::tensor::combine;
use crate::tensor::tape::{Backward, Call, Op, Saved, Slot, unpack};
use crate::{Parameter, Result, Tensor};

/// Dropout on an adapter's input, of which this rank has `columns` out of `width`.
#[derive(Clone)]
pub(crate) struct InputDropout {
    /// One for each pair, over rows of the whole width.
    pub masks: Vec<Mask>,
    pub columns: Range<usize>,
    pub width: usize,
}

impl InputDropout {
    fn apply(&self, pair: usize, x: Tensor) -> Result<Tensor> {
        let (mask, [rows, columns], out) = (self.masks[pair], x.matrix(), x.reused()?);
        if columns == self.width {
            x.launch(kernel::Dropout { input: &x.buffer, out: &out.buffer, mask })?;
            return Ok(out);
        }
        let whole = Tensor::filled(&x.device(), x.dtype(), &[rows, self.width], 0.0)?.buffer;
        let own = (&from_column(&whole, self.columns.start)?, self.width);
        copy_rows([rows, columns], (&x.buffer, columns), own)?;
        x.launch(kernel::Dropout { input: &whole, out: &whole, mask })?;
        copy_rows([rows, columns], own, (&out.buffer, columns))?;
        Ok(out)
    }
}

/// A matrix from one of its columns on. It may have no rows.
fn from_column(matrix: &Buffer, column: usize) -> Result<Buffer> {
    matrix.skip(column.min(matrix.len()))
}

/// A linear layer's adapter, in one call of the layer.
#[derive(Clone)]
pub(crate) struct LowRank {
    /// `[pairs * rank, inputs]`.
    a: Parameter,
    /// `[adapted outputs, rank]`.
    b: Parameter,
    /// The outputs that each pair adds to.
    outputs: Vec<Range<usize>>,
    scale: f32,
    dropout: Option<InputDropout>,
    pub(super) trains_a: bool,
    pub(super) trains_b: bool,
}

impl LowRank {
    pub fn new(
        [a, b]: [&Parameter; 2],
        outputs: &[Range<usize>],
        scale: f32,
        dropout: Option<InputDropout>,
    ) -> Self {
        let (trains_a, trains_b) = (a.is_trainable(), b.is_trainable());
        let (a, b, outputs) = (a.clone(), b.clone(), outputs.to_vec());
        Self { a, b, outputs, scale, dropout, trains_a, trains_b }
    }

    pub(super) fn parameters(&self) -> [Parameter; 2] {
        [self.a.clone(), self.b.clone()]
    }

    /// `low`, which is `[tokens, pairs * rank]`.
    pub(super) fn low(&self, x: &Tensor) -> Result<Tensor> {
        let call = Call::new(Shrink(self.clone())).using([&self.a]);
        Ok(call.run_one(vec![x.clone()])?.untracked())
    }

    /// Adds the term to the layer's product, `out`.
    pub(super) fn add_term(&self, low: &Tensor, out: &Tensor) -> Result<()> {
        let (b, [tokens, out_stride], rank) = (self.b.hold()?, out.matrix(), self.rank());
        self.pairs().try_for_each(|(pair, outputs, in_b)| {
            let (low, b) = (from_column(&low.buffer, pair * rank)?, b.slice(in_b)?);
            let (left, right) = (Operand::inner(&low, self.ranks()), Operand::inner(&b, rank));
            let out = &from_column(&out.buffer, outputs.start)?;
            let product = Matmul::new([tokens, outputs.len(), rank], left, right, out);
            out.device().launch(Matmul { addend: Some(out), out_stride, ..product })
        })
    }

    /// Adds to the gradients of `A` and `B`, given that of the layer's output. `x` is saved if `A`
    /// trains, and `low` if `B` does. It returns the gradient of `dropout(x) A^T`.
    ///
    /// None of this is left for a weight job, which would keep wide tensors alive for little work.
    pub(super) fn train(
        &self,
        gradient: &Tensor,
        x: Option<Saved>,
        low: Option<Saved>,
    ) -> Result<Tensor> {
        let ([tokens, stride], rank, ranks) = (gradient.matrix(), self.rank(), self.ranks());
        let (b, low_gradient) = (self.b.hold()?, gradient.sibling(&[tokens, ranks])?);
        for (pair, outputs, in_b) in self.pairs() {
            let (own, b) = (from_column(&gradient.buffer, outputs.start)?, b.slice(in_b)?);
            let (left, right) = (Operand::inner(&own, stride), Operand::outer(&b, rank));
            let out = from_column(&low_gradient.buffer, pair * rank)?;
            let product = Matmul::new([tokens, rank, outputs.len()], left, right, &out);
            gradient.launch(Matmul { out_stride: ranks, ..product })?;
        }
        self.rescale(&low_gradient)?;
        if let Some(low) = low.map(Saved::read).transpose()? {
            self.b.contribute(|all, present| {
                self.pairs().try_for_each(|(pair, outputs, in_b)| {
                    let own = from_column(&gradient.buffer, outputs.start)?;
                    let (low, out) = (from_column(&low.buffer, pair * rank)?, &all.slice(in_b)?);
                    let (left, right) = (Operand::outer(&own, stride), Operand::outer(&low, ranks));
                    let product = Matmul::new([outputs.len(), rank, tokens], left, right, out);
                    gradient.launch(Matmul { addend: present.then_some(out), ..product })
                })
            })?;
        }
        if let Some(x) = x.map(Saved::read).transpose()? {
            let inputs = x.matrix()[1];
            self.a.contribute(|all, present| {
                self.with_inputs(&x, |rows, x| {
                    let own = from_column(&low_gradient.buffer, rows.start)?;
                    let out = &all.slice(rows.start * inputs..rows.end * inputs)?;
                    let (left, right) = (Operand::outer(&own, ranks), Operand::outer(x, inputs));
                    let product = Matmul::new([rows.len(), inputs, tokens], left, right, out);
                    gradient.launch(Matmul { addend: present.then_some(out), ..product })
                })
            })?;
        }
        Ok(low_gradient)
    }

    /// The gradient of `x`: `sum`, which nothing else holds, and what [`Self::train`] leads to.
    pub(super) fn add_input_gradient(&self, low_gradient: &Tensor, sum: Tensor) -> Result<Tensor> {
        let (a, [tokens, inputs], ranks) = (self.a.hold()?, sum.matrix(), self.ranks());
        let expand = |rows: Range<usize>, addend: Option<&Buffer>, out: &Buffer| {
            let low = from_column(&low_gradient.buffer, rows.start)?;
            let a = a.skip(rows.start * inputs)?;
            let (left, right) = (Operand::inner(&low, ranks), Operand::outer(&a, inputs));
            let product = Matmul::new([tokens, inputs, rows.len()], left, right, out);
            out.device().launch(Matmul { addend, ..product })
        };
        let Some(dropout) = &self.dropout else {
            return expand(0..ranks, Some(&sum.buffer), &sum.buffer).map(|()| sum);
        };
        (0..self.outputs.len()).try_fold(sum, |sum, pair| {
            let part = sum.sibling(sum.shape())?;
            expand(self.rows_of(pair), None, &part.buffer)?;
            combine(Operator::Add, sum, dropout.apply(pair, part)?)
        })
    }

    fn rank(&self) -> usize {
        self.b.shape()[1]
    }

    /// The ranks of all pairs together.
    fn ranks(&self) -> usize {
        self.a.shape()[0]
    }

    /// A pair's rows of `A`, which are its columns of `low`.
    fn rows_of(&self, pair: usize) -> Range<usize> {
        pair * self.rank()..(pair + 1) * self.rank()
    }

    /// Each pair's index, its outputs, and its elements of `B`.
    fn pairs(&self) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> {
        self.outputs.iter().enumerate().scan(0, |end, (pair, outputs)| {
            let start = std::mem::replace(end, *end + outputs.len() * self.rank());
            Some((pair, outputs.clone(), start..*end))
        })
    }

    /// Shows `work` rows of `A` with the input that they see: all at once, unless each pair has a mask.
    fn with_inputs(
        &self,
        x: &Tensor,
        work: impl Fn(Range<usize>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        let Some(dropout) = &self.dropout else { return work(0..self.ranks(), &x.buffer) };
        (0..self.outputs.len())
            .try_for_each(|pair| work(self.rows_of(pair), &dropout.apply(pair, x.clone())?.buffer))
    }

    fn rescale(&self, low: &Tensor) -> Result<()> {
        if self.scale == 1.0 {
            return Ok(());
        }
        let function = Function::Affine { scale: self.scale, shift: 0.0 };
        low.launch(kernel::Map { function, input: &low.buffer, out: &low.buffer })
    }
}

/// From `x` to `low`.
struct Shrink(LowRank);

impl Op for Shrink {
    fn name(&self) -> &str {
        "lora"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let ([x], Self(adapter)) = (unpack(self, inputs)?, self);
        let (a, [tokens, inputs], ranks) = (adapter.a.hold()?, x.matrix(), adapter.ranks());
        let low = x.sibling(&[tokens, ranks])?;
        adapter.with_inputs(&x, |rows, x| {
            let (a, out) = (a.skip(rows.start * inputs)?, from_column(&low.buffer, rows.start)?);
            let (left, right) = (Operand::inner(x, inputs), Operand::inner(&a, inputs));
            let product = Matmul::new([tokens, rows.len(), inputs], left, right, &out);
            low.launch(Matmul { out_stride: ranks, ..product })
        })?;
        adapter.rescale(&low)?;
        Ok(vec![low])
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    /// No gradient reaches it, since `low` is untracked.
    fn backward(&self, _: &mut Backward<'_>) -> Result<()> {
        Ok(())
    }
}
