//! The two products beside SwiGLU, each fused with it so that a back end can save a pass over memory.

use super::check::{Check, Checker, dense};
use super::{
    AdaptedMatmul, Gating, Kernel, LowRankTerm, Matmul, Operand, Quantize, SwiGlu, SwiGluBackward,
};
use crate::{Buffer, DType, Result};

/// A [`Matmul`] and the [`SwiGlu`] of its result: `gate_up = input weight^T`, and
/// `out = swiglu(gate_up)` with the very bits of that kernel.
#[derive(Clone, Copy, Debug)]
pub struct GatedMatmul<'a> {
    /// The function on the gates.
    pub gating: Gating,
    /// `[tokens, width, hidden]`.
    pub shape: [usize; 3],
    /// `[tokens, hidden]`.
    pub input: &'a Buffer,
    /// `[2 * width, hidden]`: all of the gate's rows, then all of up's.
    pub weight: &'a Buffer,
    /// `[tokens, 2 * width]`, which is written.
    pub gate_up: &'a Buffer,
    /// `[tokens, width]`.
    pub out: &'a Buffer,
    /// For FP8 operands, and only then. Both are E4M3, and the product accumulates fast.
    pub scaling: Option<Scaling<'a>>,
    /// Is added to the gates and ups.
    pub term: Option<LowRankTerm<'a>>,
}

/// The further arguments of these products for FP8 operands, which follow [`Matmul`]'s rules.
#[derive(Clone, Copy, Debug)]
pub struct Scaling<'a> {
    /// The [scale](Operand::scale) of the input or the gradient.
    pub left: &'a Buffer,
    /// The weight's scale.
    pub weight: &'a Buffer,
    /// Receives the largest magnitude in `out`.
    pub amax: &'a Buffer,
    /// Asks for `out` in FP8 instead. There may then be no term.
    pub quantized: Option<QuantizedOutput<'a>>,
}

/// The outputs of a [`Quantize`] of a product's `out`, which is itself left with any contents. The
/// forward product gives E4M3, and nothing transposed. The backward one gives E5M2.
///
/// A back end may quantize before it has seen the largest magnitude. [`Scaling::amax`] then receives
/// the bound that it took instead: at least that, and at most [`Self::headroom`] times it or
/// [`Quantize::FLOOR`]. The bound depends on nothing but the operands.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedOutput<'a> {
    /// See [`Quantize::out`].
    pub out: Option<&'a Buffer>,
    /// See [`Quantize::transposed`].
    pub transposed: Option<&'a Buffer>,
    /// See [`Quantize::scale`].
    pub scale: &'a Buffer,
    /// Only for backward, which makes it again.
    pub activation: Option<RemadeActivation<'a>>,
}

/// SwiGLU's output as the forward product quantized it, but transposed.
#[derive(Clone, Copy, Debug)]
pub struct RemadeActivation<'a> {
    /// What that product left in [`Scaling::amax`].
    pub amax: &'a Buffer,
    /// `[padded width, padded tokens]` in E4M3.
    pub transposed: &'a Buffer,
}

impl QuantizedOutput<'_> {
    /// What the bound may cost of a format's range: 2 of E4M3's 18 powers of two, and 6 of E5M2's 32.
    pub fn headroom(format: DType) -> f32 {
        if format == DType::F8E4M3 { 4.0 } else { 64.0 }
    }
}

impl<'a> Scaling<'a> {
    /// The kernel that quantizes the product's output `input`, if that is asked for.
    fn quantize(self, input: &'a Buffer, shape: [usize; 2]) -> Option<Quantize<'a>> {
        let QuantizedOutput { out, transposed, scale, .. } = self.quantized?;
        Some(Quantize { input, shape, amax: self.amax, out, transposed, scale })
    }
}

/// Checks a product's `quantize`, whose input is never stored if the two are fused.
fn check_quantized(
    checker: &mut Checker<'_>,
    quantize: Quantize<'_>,
    format: DType,
    term: Option<LowRankTerm<'_>>,
) -> Result<()> {
    let suits = quantize.out.or(quantize.transposed).is_some_and(|out| out.dtype() == format);
    checker
        .require(suits && term.is_none(), format_args!("quantizes to {format}, without a term"))?;
    quantize.check(checker)?;
    checker.cost.bytes -= 2 * quantize.input.bytes();
    Ok(())
}

/// The kernel for a `product` and any `term`.
fn with_term<'a>(product: Matmul<'a>, term: Option<LowRankTerm<'a>>) -> Kernel<'a> {
    term.map_or(product.into(), |term| AdaptedMatmul { product, term }.into())
}

impl<'a> GatedMatmul<'a> {
    /// The product alone.
    pub fn product(&self) -> Matmul<'a> {
        let Self { shape: [tokens, width, hidden], input, weight, gate_up, scaling, .. } = *self;
        let left = Operand { scale: scaling.map(|all| all.left), ..Operand::inner(input, hidden) };
        let right =
            Operand { scale: scaling.map(|all| all.weight), ..Operand::inner(weight, hidden) };
        let product = Matmul::new([tokens, dense(&[2, width]), hidden], left, right, gate_up);
        Matmul { fast_accumulation: scaling.is_some(), ..product }
    }

    fn activation(&self) -> SwiGlu<'a> {
        let Self { gating, shape: [rows, width, _], gate_up: input, out, scaling, .. } = *self;
        SwiGlu { gating, input, out, rows, width, amax: scaling.map(|all| all.amax) }
    }

    fn quantize(&self) -> Option<Quantize<'a>> {
        self.scaling?.quantize(self.out, [self.shape[0], self.shape[1]])
    }

    /// Runs it unfused: `launch` gets the product, SwiGLU and any quantizing as separate kernels.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        launch(&with_term(self.product(), self.term), workspace)?;
        launch(&self.activation().into(), workspace)?;
        self.quantize().map_or(Ok(()), |quantize| launch(&quantize.into(), workspace))
    }
}

impl Check for GatedMatmul<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let dtype = if self.scaling.is_some() { DType::F8E4M3 } else { self.gate_up.dtype() };
        let suit = [self.input, self.weight].iter().all(|operand| operand.dtype() == dtype);
        checker.require(suit, format_args!("needs operands of {dtype}"))?;
        self.product().check(checker)?;
        self.term.map_or(Ok(()), |term| term.check(checker, &self.product()))?;
        self.activation().check(checker)?;
        // The gates and ups need not be read back.
        checker.cost.bytes -= self.gate_up.bytes();
        let Some(quantize) = self.quantize() else { return Ok(()) };
        let remade = self.scaling.and_then(|all| all.quantized?.activation);
        checker.require(quantize.transposed.is_none() && remade.is_none(), "transposes nothing")?;
        check_quantized(checker, quantize, DType::F8E4M3, self.term)
    }
}

/// The gradient of [`SwiGlu`]'s input, from that of the linear layer after it: a
/// [`SwiGluBackward`] whose gradient is the [`Matmul`] `gradient weight`.
#[derive(Clone, Copy, Debug)]
pub struct GatedMatmulBackward<'a> {
    /// The function on the gates.
    pub gating: Gating,
    /// `[tokens, width, hidden]`.
    pub shape: [usize; 3],
    /// `[tokens, hidden]`: the gradient of that layer's output.
    pub gradient: &'a Buffer,
    /// `[hidden, width]`: that layer's weight. In FP8, its transpose.
    pub weight: &'a Buffer,
    /// `[tokens, 2 * width]`: SwiGLU's input.
    pub gate_up: &'a Buffer,
    /// `[tokens, 2 * width]`. May be `gate_up`.
    pub out: &'a Buffer,
    /// For FP8 operands, and only then. The gradient is E5M2, and the weight E4M3.
    pub scaling: Option<Scaling<'a>>,
    /// Is added to the product.
    pub term: Option<LowRankTerm<'a>>,
}

impl<'a> GatedMatmulBackward<'a> {
    /// The product alone, which writes `result`.
    pub fn product(&self, result: &'a Buffer) -> Matmul<'a> {
        let Self { shape: [_, width, hidden], gradient, weight, .. } = *self;
        let mut left = Operand::inner(gradient, hidden);
        let mut right = Operand::outer(weight, width);
        if let Some(scaling) = self.scaling {
            left.scale = Some(scaling.left);
            right = Operand { scale: Some(scaling.weight), ..Operand::inner(weight, hidden) };
        }
        Matmul::new(self.shape, left, right, result)
    }

    /// Bytes at the start of the workspace in which [`Self::in_parts`] keeps the product's result.
    pub fn product_bytes(&self) -> usize {
        (self.out.bytes() / 2).next_multiple_of(crate::ALIGNMENT)
    }

    fn quantize(&self) -> Option<Quantize<'a>> {
        self.scaling?.quantize(self.out, [self.shape[0], dense(&[2, self.shape[1]])])
    }

    /// The kernel that quantizes the activation from `input`. The output's scale replaces its own.
    fn quantize_activation(&self, input: &'a Buffer) -> Option<Quantize<'a>> {
        let QuantizedOutput { scale, activation, .. } = self.scaling?.quantized?;
        let (RemadeActivation { amax, transposed }, [tokens, width, _]) = (activation?, self.shape);
        let (shape, transposed) = ([tokens, width], Some(transposed));
        Some(Quantize { input, shape, amax, out: None, transposed, scale })
    }

    /// Runs it unfused: `launch` gets the product, SwiGLU and any quantizing as separate kernels.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        let Self { gating, shape: [rows, width, _], gate_up: input, out, scaling, .. } = *self;
        let gradient = &workspace.viewed_as(out.dtype()).slice(0..out.len() / 2)?;
        let rest = &workspace.skip(self.product_bytes() / workspace.dtype().size())?;
        if let Some(quantize) = self.quantize_activation(gradient) {
            launch(&SwiGlu { gating, input, out: gradient, rows, width, amax: None }.into(), rest)?;
            launch(&quantize.into(), rest)?;
        }
        launch(&with_term(self.product(gradient), self.term), rest)?;
        let amax = scaling.map(|all| all.amax);
        launch(&SwiGluBackward { gating, input, gradient, out, rows, width, amax }.into(), rest)?;
        self.quantize().map_or(Ok(()), |quantize| launch(&quantize.into(), rest))
    }
}

impl Check for GatedMatmulBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let ([tokens, width, _], dtype) = (self.shape, checker.float(self.gate_up)?);
        let operands =
            if self.scaling.is_some() { [DType::F8E5M2, DType::F8E4M3] } else { [dtype; 2] };
        checker.require(
            [self.gradient.dtype(), self.weight.dtype()] == operands,
            format_args!("needs operands of {} and {}", operands[0], operands[1]),
        )?;
        checker.exact("gate_up", self.gate_up, dtype, dense(&[tokens, 2, width]))?;
        checker.exact("out", self.out, dtype, self.gate_up.len())?;
        checker.scalar("amax", self.scaling.map(|all| all.amax))?;
        // The product's result has the size of half the output, and need never be written.
        let like_result = self.out.slice(0..self.out.len() / 2)?;
        let product = self.product(&like_result);
        product.check(checker)?;
        self.term.map_or(Ok(()), |term| term.check(checker, &product))?;
        checker.cost.bytes -= like_result.bytes();
        if let Some(quantize) = self.quantize_activation(&like_result) {
            // Its input was never counted as written.
            checker.rewritten(&like_result);
            check_quantized(checker, quantize, DType::F8E4M3, self.term)?;
        }
        let check = |quantize| check_quantized(checker, quantize, DType::F8E5M2, self.term);
        self.quantize().map_or(Ok(()), check)
    }
}
