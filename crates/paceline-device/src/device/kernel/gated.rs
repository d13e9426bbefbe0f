//! The two products beside SwiGLU, each fused with it so that a back end can save a pass over memory.

use super::check::{Check, Checker, dense};
use super::{AdaptedMatmul, Gating, Kernel, LowRankTerm, Matmul, Operand, SwiGlu, SwiGluBackward};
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

    /// Runs it unfused: `launch` gets the product and SwiGLU as separate kernels.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        launch(&with_term(self.product(), self.term), workspace)?;
        launch(&self.activation().into(), workspace)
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
        Ok(())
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

    /// Runs it unfused: `launch` gets the product and SwiGLU as separate kernels.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        let Self { gating, shape: [rows, width, _], gate_up: input, out, scaling, .. } = *self;
        let gradient = &workspace.viewed_as(out.dtype()).slice(0..out.len() / 2)?;
        let rest = &workspace.skip(self.product_bytes() / workspace.dtype().size())?;
        launch(&with_term(self.product(gradient), self.term), rest)?;
        let amax = scaling.map(|all| all.amax);
        launch(&SwiGluBackward { gating, input, gradient, out, rows, width, amax }.into(), rest)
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
        Ok(())
    }
}
