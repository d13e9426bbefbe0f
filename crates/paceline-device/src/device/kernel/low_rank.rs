//! LoRA's thin products. Memory bounds them, so they are joined with other work on the wide matrix.

use std::ops::Range;

use super::check::{Check, Checker, dense};
use super::{Binary, Fill, Kernel, Major, Matmul, Operand, Operator, Quantize};
use crate::{Buffer, DType, Result};

/// A thin matrix for each of some sections of a wide matrix's columns.
///
/// A *low* matrix has the wide one's rows, and `rank` columns for each section in turn.
#[derive(Clone, Copy, Debug)]
pub struct Factor<'a> {
    /// `[columns of all sections, rank]`, as LoRA's `B`.
    pub buffer: &'a Buffer,
    /// It is `[rank, columns of all sections]` instead, as LoRA's `A`.
    pub transposed: bool,
    /// The thin side.
    pub rank: usize,
    /// In ascending order, without overlaps.
    pub sections: &'a [Range<usize>],
}

/// Where one section lies in each of the three matrices.
struct Section {
    columns: Range<usize>,
    /// Its first element in the factor.
    in_factor: usize,
    /// Its first column in a low matrix.
    in_low: usize,
}

/// A matrix from one of its elements on. An empty matrix has none to skip.
fn starting_at(matrix: &Buffer, element: usize) -> Result<Buffer> {
    matrix.skip(element.min(matrix.len()))
}

impl Factor<'_> {
    /// The columns of all sections.
    pub fn covered(&self) -> usize {
        self.sections.iter().map(Range::len).sum()
    }

    /// The columns of a low matrix.
    pub fn low_width(&self) -> usize {
        dense(&[self.sections.len(), self.rank])
    }

    fn stride(&self) -> usize {
        if self.transposed { self.covered() } else { self.rank }
    }

    fn each_section(&self) -> impl Iterator<Item = Section> {
        let column_step = if self.transposed { 1 } else { self.rank };
        self.sections.iter().enumerate().scan(0, move |before, (index, columns)| {
            let in_factor = std::mem::replace(before, *before + columns.len()) * column_step;
            Some(Section { columns: columns.clone(), in_factor, in_low: index * self.rank })
        })
    }

    /// A section's `part` of the factor, in a product that sums over the rank or over the columns.
    fn operand<'b>(&self, part: &'b Buffer, sums_rank: bool) -> Operand<'b> {
        let major = if sums_rank == self.transposed { Major::Outer } else { Major::Inner };
        Operand { major, ..Operand::inner(part, self.stride()) }
    }

    fn check(&self, checker: &mut Checker<'_>, dtype: DType, width: usize) -> Result<()> {
        let borders = self.sections.iter().flat_map(|section| [section.start, section.end]);
        checker.require(
            borders.chain([width]).is_sorted(),
            format_args!("the sections {:?} do not ascend within {width}", self.sections),
        )?;
        checker.exact("factor", self.buffer, dtype, dense(&[self.covered(), self.rank]))
    }
}

/// What an adapter adds to a wide product: in each section, its columns of `low` times its factor.
/// A back end may round the term before it adds it.
#[derive(Clone, Copy, Debug)]
pub struct LowRankTerm<'a> {
    /// `[tokens, sections * rank]`.
    pub low: &'a Buffer,
    /// It has the type of `low` and of the product's result.
    pub factor: Factor<'a>,
}

impl LowRankTerm<'_> {
    /// Has `launch` write the term alone to `out`, which is `[tokens, width]`.
    fn write(
        &self,
        [tokens, width]: [usize; 2],
        out: &Buffer,
        launch: impl Fn(Kernel<'_>) -> Result<()>,
    ) -> Result<()> {
        let factor = &self.factor;
        if factor.covered() < width {
            launch(Fill { out, value: 0.0 }.into())?;
        }
        factor.each_section().try_for_each(|Section { columns, in_factor, in_low }| {
            let (low, part) =
                (starting_at(self.low, in_low)?, starting_at(factor.buffer, in_factor)?);
            let (left, right) =
                (Operand::inner(&low, factor.low_width()), factor.operand(&part, true));
            let out = starting_at(out, columns.start)?;
            let product = Matmul::new([tokens, columns.len(), factor.rank], left, right, &out);
            launch(Matmul { out_stride: width, ..product }.into())
        })
    }

    /// Follows the check of the `product` that it is added to, and adds to that one's cost.
    pub(super) fn check(&self, checker: &mut Checker<'_>, product: &Matmul<'_>) -> Result<()> {
        let ([tokens, width, _], dtype, factor) =
            (product.shape, product.out.dtype(), &self.factor);
        factor.check(checker, dtype, width)?;
        checker.exact("low", self.low, dtype, dense(&[tokens, factor.low_width()]))?;
        checker.cost.flops += 2.0 * tokens as f64 * factor.buffer.len() as f64;
        Ok(())
    }
}

/// A [`Matmul`] plus an adapter's term. A residual is added after their sum is rounded, so that a
/// small term is not lost beside it.
#[derive(Clone, Copy, Debug)]
pub struct AdaptedMatmul<'a> {
    /// Its output is dense. Its addend is the residual, which is not the output.
    pub product: Matmul<'a>,
    /// Is added to the product.
    pub term: LowRankTerm<'a>,
}

impl AdaptedMatmul<'_> {
    /// Runs it unfused: `launch` gets the term, a product that adds to that, and the residual's sum.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        let Matmul { shape: [tokens, width, _], out, addend, .. } = self.product;
        self.term.write([tokens, width], out, |kernel| launch(&kernel, workspace))?;
        launch(&Matmul { addend: Some(out), ..self.product }.into(), workspace)?;
        let Some(left) = addend else { return Ok(()) };
        launch(&Binary { operator: Operator::Add, left, right: out, out }.into(), workspace)
    }
}

impl Check for AdaptedMatmul<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Matmul { shape: [tokens, width, _], out, out_stride, addend, .. } = self.product;
        let is_dense = |buffer: &Buffer| buffer.len() == dense(&[tokens, width]);
        let is_apart = |addend: &Buffer| addend.is_empty() || addend.address() != out.address();
        checker.require(
            out_stride == width
                && is_dense(out)
                && addend.is_none_or(|it| is_dense(it) && is_apart(it)),
            "needs a dense output, and a residual apart from it",
        )?;
        self.product.check(checker)?;
        self.term.check(checker, &self.product)
    }
}

/// All that an adapter needs of a wide matrix, from one pass over it.
#[derive(Clone, Copy, Debug)]
pub struct LowRankMatmul<'a> {
    /// `[tokens, width]`.
    pub shape: [usize; 2],
    /// The wide matrix.
    pub input: &'a Buffer,
    /// It has the input's type.
    pub factor: Factor<'a>,
    /// Elements from one row of a low matrix to the next.
    pub low_stride: usize,
    /// A low matrix, which receives each section of the input times its factor.
    pub out: Option<&'a Buffer>,
    /// The other product, which sums over the tokens.
    pub gradient: Option<FactorGradient<'a>>,
    /// Quantizes the same input, for the FP8 product beside the adapter.
    pub quantize: Option<Quantize<'a>>,
}

/// For each section, the input's transpose times that section's columns of `low`.
#[derive(Clone, Copy, Debug)]
pub struct FactorGradient<'a> {
    /// A low matrix.
    pub low: &'a Buffer,
    /// `f32`, stored like the factor.
    pub out: &'a Buffer,
    /// Adds to `out` instead of overwriting it.
    pub accumulate: bool,
}

impl LowRankMatmul<'_> {
    /// Runs it unfused: `launch` gets each product, and the quantization, as a separate kernel.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        let Self { shape: [tokens, width], ref factor, low_stride, .. } = *self;
        for Section { columns, in_factor, in_low } in factor.each_section() {
            let input = &starting_at(self.input, columns.start)?;
            if let Some(out) = self.out {
                let (part, out) =
                    (starting_at(factor.buffer, in_factor)?, starting_at(out, in_low)?);
                let (left, right) = (Operand::inner(input, width), factor.operand(&part, false));
                let product = Matmul::new([tokens, factor.rank, columns.len()], left, right, &out);
                launch(&Matmul { out_stride: low_stride, ..product }.into(), workspace)?;
            }
            if let Some(FactorGradient { low, out, accumulate }) = self.gradient {
                let (low, out) = (&starting_at(low, in_low)?, &starting_at(out, in_factor)?);
                let (wide, low) = (Operand::outer(input, width), Operand::outer(low, low_stride));
                let product = match factor.transposed {
                    true => Matmul::new([factor.rank, columns.len(), tokens], low, wide, out),
                    false => Matmul::new([columns.len(), factor.rank, tokens], wide, low, out),
                };
                let (addend, out_stride) = (accumulate.then_some(out), factor.stride());
                launch(&Matmul { addend, out_stride, ..product }.into(), workspace)?;
            }
        }
        self.quantize.map_or(Ok(()), |quantize| launch(&quantize.into(), workspace))
    }
}

impl Check for LowRankMatmul<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Self { shape: [tokens, width], input, ref factor, .. } = *self;
        let dtype = checker.float(input)?;
        checker.exact("input", input, dtype, dense(&self.shape))?;
        factor.check(checker, dtype, width)?;
        let low = [tokens, factor.low_width(), self.low_stride];
        checker.strided("out", self.out, dtype, low)?;
        if let Some(gradient) = self.gradient {
            checker.strided("low", gradient.low, dtype, low)?;
            checker.exact("gradient", gradient.out, DType::F32, factor.buffer.len())?;
        }
        if let Some(quantize) = self.quantize {
            let place = |buffer: &Buffer| (buffer.address(), buffer.dtype());
            let is_same = quantize.shape == self.shape && place(quantize.input) == place(input);
            checker.require(is_same, "can quantize only its own input")?;
            quantize.check(checker)?;
            checker.cost.bytes -= input.bytes();
        }
        let products = usize::from(self.out.is_some()) + usize::from(self.gradient.is_some());
        checker.multiplies(dtype, [tokens, dense(&[products, factor.rank]), factor.covered()]);
        Ok(())
    }
}
