//! Kernels that fill, move, map and sum elements.

use super::check::{Check, Checker, dense};
use crate::{Buffer, DType, Result};

/// Sets every element. Any type can be filled with zero, and floats with any value.
#[derive(Clone, Copy, Debug)]
pub struct Fill<'a> {
    /// Any length.
    pub out: &'a Buffer,
    /// The value.
    pub value: f32,
}

impl Check for Fill<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        if self.value.to_bits() != 0 {
            checker.float(self.out)?;
        }
        checker.exact("out", self.out, self.out.dtype(), self.out.len())
    }
}

/// What [`Random`] draws from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    /// [`normals`](crate::random::normals), times this standard deviation.
    Normal(f32),
    /// `(2 * unit - 1)` times this bound, with [`unit`](crate::random::unit).
    Uniform(f32),
}

/// Draws a rectangle of a larger random matrix: `out[r, c]` is element
/// `first_index + r * index_stride + c` of the [stream](crate::random::block) with `key`.
#[derive(Clone, Copy, Debug)]
pub struct Random<'a> {
    /// `f32`, `[rows, columns]`.
    pub out: &'a Buffer,
    /// Rows of the rectangle.
    pub rows: usize,
    /// Columns of the rectangle.
    pub columns: usize,
    /// The stream.
    pub key: u64,
    /// The index of the rectangle's first element.
    pub first_index: u64,
    /// Columns of the larger matrix.
    pub index_stride: u64,
    /// What to draw from.
    pub distribution: Distribution,
}

impl<'a> Random<'a> {
    /// Fills `out` from the start of the stream with `key`.
    pub fn flat(out: &'a Buffer, key: u64, distribution: Distribution) -> Self {
        Self {
            out,
            rows: 1,
            columns: out.len(),
            key,
            first_index: 0,
            index_stride: 0,
            distribution,
        }
    }
}

impl Check for Random<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.exact("out", self.out, DType::F32, dense(&[self.rows, self.columns]))
    }
}

/// Copies the bits between buffers of any one type, or converts between two float types.
#[derive(Clone, Copy, Debug)]
pub struct Convert<'a> {
    /// Any length.
    pub input: &'a Buffer,
    /// The same length.
    pub out: &'a Buffer,
}

impl Check for Convert<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        if self.input.dtype() != self.out.dtype() {
            checker.float(self.input)?;
            checker.float(self.out)?;
        }
        checker.exact("input", self.input, self.input.dtype(), self.input.len())?;
        checker.exact("out", self.out, self.out.dtype(), self.input.len())
    }
}

/// One axis of a [`Rearrange`]. Strides count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// Its length.
    pub len: usize,
    /// Zero repeats the input along it.
    pub input_stride: usize,
    /// Such that no output element is written twice.
    pub out_stride: usize,
}

/// A strided copy of any one type: broadcast, transpose, narrow, join. The elements of `out` that
/// the strides pass over stay as they are.
#[derive(Clone, Copy, Debug)]
pub struct Rearrange<'a> {
    /// Read at the input strides.
    pub input: &'a Buffer,
    /// Written at the output strides.
    pub out: &'a Buffer,
    /// One to [`Self::MAX_AXES`], outermost first.
    pub axes: &'a [Axis],
}

impl Rearrange<'_> {
    /// The most axes that a copy can have.
    pub const MAX_AXES: usize = 6;
}

impl Check for Rearrange<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.require(
            (1..=Self::MAX_AXES).contains(&self.axes.len()),
            format_args!("works on 1 to {} axes, not {}", Self::MAX_AXES, self.axes.len()),
        )?;
        let used = self.axes.iter().fold(1, |used, axis| dense(&[used, axis.len]));
        let span = |stride: fn(&Axis) -> usize| match used {
            0 => 0,
            _ => (self.axes.iter().map(|axis| dense(&[axis.len - 1, stride(axis)])))
                .fold(1, usize::saturating_add),
        };
        let dtype = self.input.dtype();
        checker.spanning("input", self.input, dtype, span(|axis| axis.input_stride), used)?;
        checker.spanning("out", self.out, dtype, span(|axis| axis.out_stride), used)
    }
}

/// A function of one number. Each passes a NaN on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    /// `x * scale + shift`, with one rounding.
    Affine {
        /// The factor.
        scale: f32,
        /// The addend.
        shift: f32,
    },
    /// `max(x, 0)`, whose slope at zero is zero.
    Relu,
    /// GELU by the error function.
    Gelu,
    /// GELU by the tanh approximation.
    GeluTanh,
    /// `x * sigmoid(x)`.
    Silu,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// The exponential.
    Exp,
    /// The natural logarithm.
    Log,
    /// The square root.
    Sqrt,
}

/// `out = function(input)`.
#[derive(Clone, Copy, Debug)]
pub struct Map<'a> {
    /// The function.
    pub function: Function,
    /// Any length.
    pub input: &'a Buffer,
    /// May be `input`.
    pub out: &'a Buffer,
}

impl Check for Map<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.alike(&[("input", self.input), ("out", self.out)])
    }
}

/// `out = gradient * function'(input)`.
#[derive(Clone, Copy, Debug)]
pub struct MapBackward<'a> {
    /// The function.
    pub function: Function,
    /// The forward's input.
    pub input: &'a Buffer,
    /// The gradient of the forward's output.
    pub gradient: &'a Buffer,
    /// May be `gradient`.
    pub out: &'a Buffer,
}

impl Check for MapBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.alike(&[("input", self.input), ("gradient", self.gradient), ("out", self.out)])
    }
}

/// A function of two numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    /// `left + right`.
    Add,
    /// `left - right`.
    Subtract,
    /// `left * right`.
    Multiply,
    /// `left / right`.
    Divide,
}

/// `out = operator(left, right)`.
#[derive(Clone, Copy, Debug)]
pub struct Binary<'a> {
    /// The function.
    pub operator: Operator,
    /// Any length.
    pub left: &'a Buffer,
    /// The same length. May be `left`.
    pub right: &'a Buffer,
    /// May be either input.
    pub out: &'a Buffer,
}

impl Check for Binary<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.alike(&[("left", self.left), ("right", self.right), ("out", self.out)])
    }
}

/// Multiplies each row by a factor of its own.
#[derive(Clone, Copy, Debug)]
pub struct ScaleRows<'a> {
    /// `[rows, width]`.
    pub input: &'a Buffer,
    /// `f32`, `[rows]`.
    pub factors: &'a Buffer,
    /// Elements in a row.
    pub width: usize,
    /// May be `input`.
    pub out: &'a Buffer,
}

impl Check for ScaleRows<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (dtype, rows) = (checker.float(self.input)?, self.factors.len());
        checker.exact("factors", self.factors, DType::F32, rows)?;
        checker.exact("input", self.input, dtype, dense(&[rows, self.width]))?;
        checker.exact("out", self.out, dtype, self.input.len())
    }
}

/// Sums `[outer, summed, inner]` over its middle axis, in an order that the shape fixes.
#[derive(Clone, Copy, Debug)]
pub struct Sum<'a> {
    /// `[outer, summed, inner]`.
    pub input: &'a Buffer,
    /// `[outer, inner]`, of the input's type or `f32`.
    pub out: &'a Buffer,
    /// `[outer, summed, inner]`.
    pub shape: [usize; 3],
    /// Multiplies each sum.
    pub scale: f32,
    /// Adds to `out` instead of overwriting it.
    pub accumulate: bool,
}

impl Check for Sum<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let dtype = checker.float(self.input)?;
        checker.exact("input", self.input, dtype, dense(&self.shape))?;
        let out = if self.out.dtype() == DType::F32 { DType::F32 } else { dtype };
        checker.exact("out", self.out, out, dense(&[self.shape[0], self.shape[2]]))
    }
}

/// Which elements dropout keeps: element `i` if word `first_index + i` of the
/// [stream](crate::random::block) is at least [`Self::threshold`]. The others become zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mask {
    /// The stream.
    pub key: u64,
    /// The index of the first element in the whole batch.
    pub first_index: u64,
    /// The chance of being dropped: at least 0, and below 1.
    pub probability: f32,
}

impl Mask {
    /// The least word that keeps its element.
    pub fn threshold(&self) -> u32 {
        (f64::from(self.probability) * 2_f64.powi(32)) as u32
    }

    /// Multiplies the elements that are kept.
    pub fn scale(&self) -> f32 {
        1.0 / (1.0 - self.probability)
    }

    pub(super) fn check(&self, checker: &Checker<'_>) -> Result<()> {
        checker.require(
            (0.0..1.0).contains(&self.probability),
            format_args!("the probability {} is not at least 0 and below 1", self.probability),
        )
    }
}

/// Applies a [`Mask`]. It is its own backward.
#[derive(Clone, Copy, Debug)]
pub struct Dropout<'a> {
    /// Any length.
    pub input: &'a Buffer,
    /// May be `input`.
    pub out: &'a Buffer,
    /// What to keep.
    pub mask: Mask,
}

impl Check for Dropout<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        self.mask.check(checker)?;
        checker.alike(&[("input", self.input), ("out", self.out)])
    }
}

/// The activation function on the gates of a gated MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gating {
    /// [`Function::Silu`], which makes SwiGLU.
    Silu,
    /// [`Function::GeluTanh`], which makes GeGLU.
    GeluTanh,
}

/// SwiGLU or GeGLU: `out = gating(gate) * up`, rounded once.
#[derive(Clone, Copy, Debug)]
pub struct SwiGlu<'a> {
    /// The function on the gates.
    pub gating: Gating,
    /// `[rows, 2 * width]`: in each row the gate, then up.
    pub input: &'a Buffer,
    /// `[rows, width]`.
    pub out: &'a Buffer,
    /// Tokens.
    pub rows: usize,
    /// The output's width.
    pub width: usize,
    /// Receives the largest magnitude in `out`.
    pub amax: Option<&'a Buffer>,
}

impl Check for SwiGlu<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let dtype = checker.float(self.input)?;
        checker.exact("input", self.input, dtype, dense(&[self.rows, 2, self.width]))?;
        checker.exact("out", self.out, dtype, dense(&[self.rows, self.width]))?;
        checker.scalar("amax", self.amax)
    }
}

/// The gradient of [`SwiGlu`]'s input.
#[derive(Clone, Copy, Debug)]
pub struct SwiGluBackward<'a> {
    /// The function on the gates.
    pub gating: Gating,
    /// `[rows, 2 * width]`: the forward's input.
    pub input: &'a Buffer,
    /// `[rows, width]`: the gradient of the forward's output.
    pub gradient: &'a Buffer,
    /// `[rows, 2 * width]`. May be `input`.
    pub out: &'a Buffer,
    /// Tokens.
    pub rows: usize,
    /// The width of the forward's output.
    pub width: usize,
    /// Receives the largest magnitude in `out`.
    pub amax: Option<&'a Buffer>,
}

impl Check for SwiGluBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Self { gating, input, gradient, out, rows, width, amax } = *self;
        SwiGlu { gating, input, out: gradient, rows, width, amax }.check(checker)?;
        checker.exact("out", out, input.dtype(), input.len())
    }
}
