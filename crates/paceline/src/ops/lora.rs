//! The low-rank term that LoRA adds to a linear layer's product.
//!
//! With `low = scale * dropout(x) A^T`, the term is `low B^T`. `low` is a value of its own, so that
//! making it again runs no wide product. It carries no gradient: the layer's backward goes straight
//! to `x`, and has a term of the same kind. The wide products add both terms.

use std::ops::Range;

use paceline_device::Buffer;
use paceline_device::kernel::{
    self, AdaptedMatmul, Factor, FactorGradient, Function, LowRankMatmul, LowRankTerm, Mask,
    Matmul, Operand, Operator, Quantize,
};

use super::layout::copy_rows;
use crate::tensor::tape::{Backward, Call, Op, Slot, unpack};
use crate::tensor::{Layouts, Quantized, combine};
use crate::{DType, Parameter, Result, Tensor};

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

    pub(super) fn has_dropout(&self) -> bool {
        self.dropout.is_some()
    }

    /// What a layer needs of `x` before its product: the tensors that [`Shrunk::new`] takes.
    pub(super) fn shrink(&self, x: &Tensor, quantizes: bool) -> Result<Vec<Tensor>> {
        let op = Shrink { adapter: self.clone(), quantizes: quantizes && !self.has_dropout() };
        let outputs = Call::new(op).using([&self.a]).run(vec![x.clone()])?;
        Ok(outputs.into_iter().map(Tensor::untracked).collect())
    }

    /// Shows `work` the term of the layer's output.
    pub(super) fn with_term(
        &self,
        low: &Tensor,
        work: impl FnOnce(LowRankTerm<'_>) -> Result<()>,
    ) -> Result<()> {
        work(LowRankTerm { low: &low.buffer, factor: self.b_factor(&*self.b.hold()?) })
    }

    /// Shows `work` the term of the input's gradient. It has none if it has dropout.
    pub(super) fn with_gradient_term(
        &self,
        low_gradient: &Tensor,
        work: impl FnOnce(LowRankTerm<'_>) -> Result<()>,
    ) -> Result<()> {
        let (a, columns) = (self.a.hold()?, self.columns());
        work(LowRankTerm {
            low: &low_gradient.buffer,
            factor: a_factor(&a, self.ranks(), &columns),
        })
    }

    /// Adds to the gradient of `B`, given that of the layer's output, and returns the gradient of
    /// `dropout(x) A^T`. `low` is saved if `B` trains. The same pass runs `quantize`.
    ///
    /// Neither factor is left for a weight job, which would keep wide tensors alive for little work.
    pub(super) fn train_b(
        &self,
        gradient: &Tensor,
        low: Option<&Tensor>,
        quantize: Option<Quantize<'_>>,
    ) -> Result<Tensor> {
        let (shape, b) = (gradient.matrix(), self.b.hold()?);
        let low_gradient = gradient.sibling(&[shape[0], self.ranks()])?;
        let pass = LowRankMatmul {
            shape,
            input: &gradient.buffer,
            factor: self.b_factor(&b),
            low_stride: self.ranks(),
            out: Some(&low_gradient.buffer),
            gradient: None,
            quantize,
        };
        match low.map(Tensor::buffer) {
            Some(low) => self.b.contribute(|out, accumulate| {
                let sums = Some(FactorGradient { low, out, accumulate });
                gradient.launch(LowRankMatmul { gradient: sums, ..pass })
            }),
            None => gradient.launch(pass),
        }?;
        self.rescale(&low_gradient).map(|()| low_gradient)
    }

    /// Adds to the gradient of `A`, given what [`Self::train_b`] returned.
    pub(super) fn train_a(&self, low_gradient: &Tensor, x: &Tensor) -> Result<()> {
        self.a.contribute(|all, accumulate| {
            self.for_each_input(x, |rows, pass| {
                let low = &from_column(&low_gradient.buffer, rows.start)?;
                let out = &self.rows_in(all, rows)?;
                let gradient = Some(FactorGradient { low, out, accumulate });
                x.launch(LowRankMatmul { gradient, ..pass })
            })
        })
    }

    /// The gradient of `x` under dropout: `sum`, and each pair's term through that pair's mask.
    pub(super) fn add_masked_terms(&self, low_gradient: &Tensor, sum: Tensor) -> Result<Tensor> {
        let Some(dropout) = &self.dropout else { return Ok(sum) };
        let (a, [tokens, inputs]) = (self.a.hold()?, sum.matrix());
        (0..self.outputs.len()).try_fold(sum, |sum, pair| {
            let (term, rows) = (sum.sibling(sum.shape())?, self.rows_of(pair));
            let (low, a) =
                (from_column(&low_gradient.buffer, rows.start)?, self.rows_in(&a, rows)?);
            let (left, right) = (Operand::inner(&low, self.ranks()), Operand::outer(&a, inputs));
            term.launch(Matmul::new([tokens, inputs, self.rank()], left, right, &term.buffer))?;
            combine(Operator::Add, sum, dropout.apply(pair, term)?)
        })
    }

    fn rank(&self) -> usize {
        self.b.shape()[1]
    }

    /// The ranks of all pairs together.
    fn ranks(&self) -> usize {
        self.a.shape()[0]
    }

    /// The columns of `A`.
    fn columns(&self) -> Range<usize> {
        0..self.a.shape()[1]
    }

    /// A pair's rows of `A`, which are its columns of `low`.
    fn rows_of(&self, pair: usize) -> Range<usize> {
        pair * self.rank()..(pair + 1) * self.rank()
    }

    /// Some rows of `A` or of its gradient.
    fn rows_in(&self, matrix: &Buffer, rows: Range<usize>) -> Result<Buffer> {
        matrix.slice(rows.start * self.columns().end..rows.end * self.columns().end)
    }

    fn b_factor<'a>(&'a self, buffer: &'a Buffer) -> Factor<'a> {
        Factor { buffer, transposed: false, rank: self.rank(), sections: &self.outputs }
    }

    /// Shows `work` rows of `A`, and a pass without outputs over the input that they see: all rows
    /// at once, unless each pair has a mask.
    fn for_each_input(
        &self,
        x: &Tensor,
        work: impl Fn(Range<usize>, LowRankMatmul<'_>) -> Result<()>,
    ) -> Result<()> {
        let (a, columns) = (self.a.hold()?, self.columns());
        let show = |rows: Range<usize>, x: &Tensor| {
            let own = self.rows_in(&a, rows.clone())?;
            let pass = LowRankMatmul {
                shape: x.matrix(),
                input: &x.buffer,
                factor: a_factor(&own, rows.len(), &columns),
                low_stride: self.ranks(),
                out: None,
                gradient: None,
                quantize: None,
            };
            work(rows, pass)
        };
        let Some(dropout) = &self.dropout else { return show(0..self.ranks(), x) };
        (0..self.outputs.len())
            .try_for_each(|pair| show(self.rows_of(pair), &dropout.apply(pair, x.clone())?))
    }

    fn rescale(&self, low: &Tensor) -> Result<()> {
        if self.scale == 1.0 {
            return Ok(());
        }
        let function = Function::Affine { scale: self.scale, shift: 0.0 };
        low.launch(kernel::Map { function, input: &low.buffer, out: &low.buffer })
    }
}

fn a_factor<'a>(buffer: &'a Buffer, rank: usize, columns: &'a Range<usize>) -> Factor<'a> {
    Factor { buffer, transposed: true, rank, sections: std::slice::from_ref(columns) }
}

/// What [`LowRank::shrink`] has made of `x`.
pub(super) struct Shrunk {
    /// `[tokens, pairs * rank]`.
    pub low: Tensor,
    /// `x` in FP8, if the same pass has made that.
    pub quantized: Option<Quantized>,
}

impl Shrunk {
    /// There is none without `tensors`.
    pub fn new(tensors: Vec<Tensor>) -> Option<Self> {
        let mut tensors = tensors.into_iter();
        let (low, rows, scale) = (tensors.next()?, tensors.next(), tensors.next());
        let quantized = scale.map(|scale| Quantized { rows, columns: None, scale: scale.buffer });
        Some(Self { low, quantized })
    }
}

/// From `x` to `low`, and if it `quantizes`, to `x` in FP8 and its scale.
struct Shrink {
    adapter: LowRank,
    quantizes: bool,
}

impl Op for Shrink {
    fn name(&self) -> &str {
        "lora"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let ([x], adapter) = (unpack(self, inputs)?, &self.adapter);
        let low = x.sibling(&[x.matrix()[0], adapter.ranks()])?;
        let multiply = |quantize: Option<Quantize<'_>>| {
            adapter.for_each_input(&x, |rows, pass| {
                let out = &from_column(&low.buffer, rows.start)?;
                low.launch(LowRankMatmul { out: Some(out), quantize, ..pass })
            })?;
            adapter.rescale(&low)
        };
        if !self.quantizes {
            return multiply(None).map(|()| vec![low]);
        }
        let layouts = Layouts { rows: true, columns: false };
        let quantized = Quantized::empty(&x.device(), x.matrix(), DType::F8E4M3, layouts)?;
        quantized.refill_in(&x, |quantize| multiply(Some(quantize)))?;
        let scale = Tensor::from_buffer(quantized.scale, &[]);
        Ok([low].into_iter().chain(quantized.rows).chain([scale]).collect())
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    /// No gradient reaches it, since its outputs are untracked.
    fn backward(&self, _: &mut Backward<'_>) -> Result<()> {
        Ok(())
    }
}

/// Runs a product, with an adapter's term if there is one.
pub(super) fn launch_with_term(product: Matmul<'_>, term: Option<LowRankTerm<'_>>) -> Result<()> {
    match term {
        Some(term) => product.out.device().launch(AdaptedMatmul { product, term }),
        None => product.out.device().launch(product),
    }
}
