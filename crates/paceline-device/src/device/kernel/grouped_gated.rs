//! The experts' SwiGLU, alone and fused with the products beside it.
//!
//! It also applies each row's routing weight. Backward then finds that weight's gradient without the
//! experts' outputs, which are the widest tensor and need not be kept.

use super::check::{Check, Checker, dense};
use super::{GroupedMatmul, GroupedRows, Groups, Kernel, Stack};
use crate::{Buffer, DType, Result};

/// What both passes of [`WeightedSwiGlu`] read.
#[derive(Clone, Copy, Debug)]
pub struct GatesAndUps<'a> {
    /// The rows.
    pub groups: Groups<'a>,
    /// The gates in a row.
    pub width: usize,
    /// `[rows, 2 * width]`: each row's gates, and then its ups.
    pub gate_up: &'a Buffer,
    /// `f32`, `[rows]`.
    pub weights: &'a Buffer,
}

impl GatesAndUps<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<DType> {
        let (Self { groups, width, gate_up, weights }, dtype) =
            (*self, checker.float(self.gate_up)?);
        groups.check(checker)?;
        groups.check_rows(checker, ("gate_up", gate_up), dtype, dense(&[2, width]))?;
        groups.check_rows(checker, ("weights", weights), DType::F32, 1).map(|()| dtype)
    }
}

/// `out[r] = silu(gates[r]) * ups[r] * weights[r]`.
#[derive(Clone, Copy, Debug)]
pub struct WeightedSwiGlu<'a> {
    /// What it reads.
    pub inputs: GatesAndUps<'a>,
    /// `[rows, width]`.
    pub out: &'a Buffer,
    /// Of the rows in use.
    pub amax: Option<&'a Buffer>,
}

impl Check for WeightedSwiGlu<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (GatesAndUps { groups, width, .. }, dtype) = (self.inputs, self.inputs.check(checker)?);
        groups.check_rows(checker, ("out", self.out), dtype, width)?;
        checker.scalar("amax", self.amax)
    }
}

/// What the backward of [`WeightedSwiGlu`] writes.
#[derive(Clone, Copy, Debug)]
pub struct GateGradients<'a> {
    /// That of the gates and ups. May be their own buffer.
    pub gate_up: &'a Buffer,
    /// `f32`: that of the weights.
    pub weights: &'a Buffer,
    /// Of the first, in the rows in use.
    pub amax: Option<&'a Buffer>,
}

/// The gradients of [`WeightedSwiGlu`].
#[derive(Clone, Copy, Debug)]
pub struct WeightedSwiGluBackward<'a> {
    /// What the forward read.
    pub inputs: GatesAndUps<'a>,
    /// The gradient of its output.
    pub gradient: &'a Buffer,
    /// What it writes.
    pub out: GateGradients<'a>,
}

impl Check for WeightedSwiGluBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Self { inputs, gradient, out: GateGradients { gate_up, weights, amax } } = *self;
        WeightedSwiGlu { inputs, out: gradient, amax }.check(checker)?;
        checker.require(gate_up.dtype() == gradient.dtype(), "needs gradients of one type")?;
        GatesAndUps { gate_up, weights, ..inputs }.check(checker).map(drop)
    }
}

/// A [`GroupedMatmul`] that writes the gates and ups, and their [`WeightedSwiGlu`] with the very bits
/// of that kernel.
#[derive(Clone, Copy, Debug)]
pub struct GroupedGated<'a> {
    /// The width of the input.
    pub hidden: usize,
    /// The product's left operand.
    pub input: GroupedRows<'a>,
    /// Its right one: for each expert all of the gate's outputs, and then all of up's.
    pub matrices: Stack<'a>,
    /// What follows.
    pub activation: WeightedSwiGlu<'a>,
}

impl<'a> GroupedGated<'a> {
    /// The product alone.
    pub fn product(&self) -> GroupedMatmul<'a> {
        let GatesAndUps { groups, width, gate_up: out, .. } = self.activation.inputs;
        let (shape, left, right) = ([dense(&[2, width]), self.hidden], self.input, self.matrices);
        GroupedMatmul { groups, shape, left, right, out, accumulate: false }
    }

    /// Runs it unfused: `launch` gets the product and SwiGLU as separate kernels.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        launch(&self.product().into(), workspace)?;
        launch(&self.activation.into(), workspace)
    }
}

impl Check for GroupedGated<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let GatesAndUps { groups, width, gate_up, .. } = self.activation.inputs;
        self.product().check(checker)?;
        self.activation.check(checker)?;
        // The gates and ups need not be read back.
        checker.cost.bytes -= dense(&[groups.expected_rows, 2, width, gate_up.dtype().size()]);
        Ok(())
    }
}

/// A [`WeightedSwiGluBackward`] whose gradient is a [`GroupedMatmul`].
#[derive(Clone, Copy, Debug)]
pub struct GroupedGatedBackward<'a> {
    /// The width of the experts' output.
    pub hidden: usize,
    /// The product's left operand: the gradient of that output.
    pub gradient: GroupedRows<'a>,
    /// Its right one: the transposes of the experts' second matrices.
    pub matrices: Stack<'a>,
    /// What the forward's SwiGLU read.
    pub inputs: GatesAndUps<'a>,
    /// What it writes.
    pub out: GateGradients<'a>,
}

impl<'a> GroupedGatedBackward<'a> {
    /// The product alone, which writes `result`.
    pub fn product(&self, result: &'a Buffer) -> GroupedMatmul<'a> {
        let Self { hidden, gradient: left, matrices: right, inputs, .. } = *self;
        let (groups, shape) = (inputs.groups, [inputs.width, hidden]);
        GroupedMatmul { groups, shape, left, right, out: result, accumulate: false }
    }

    /// Bytes at the start of the workspace in which [`Self::in_parts`] keeps the product's result.
    pub fn product_bytes(&self) -> usize {
        (self.inputs.gate_up.bytes() / 2).next_multiple_of(crate::ALIGNMENT)
    }

    /// Runs it unfused: `launch` gets the product and SwiGLU as separate kernels.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        let (inputs, out) = (self.inputs, self.out);
        let gradient = &workspace.viewed_as(out.gate_up.dtype()).slice(0..out.gate_up.len() / 2)?;
        let rest = &workspace.skip(self.product_bytes() / workspace.dtype().size())?;
        launch(&self.product(gradient).into(), rest)?;
        launch(&WeightedSwiGluBackward { inputs, gradient, out }.into(), rest)
    }
}

impl Check for GroupedGatedBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (inputs @ GatesAndUps { groups, width, gate_up, .. }, out) = (self.inputs, self.out);
        // The product's result has the size of half the output, and need never be written.
        let gradient = &gate_up.slice(0..gate_up.len() / 2)?;
        WeightedSwiGluBackward { inputs, gradient, out }.check(checker)?;
        self.product(gradient).check(checker)?;
        checker.cost.bytes -= dense(&[2, groups.expected_rows, width, gate_up.dtype().size()]);
        Ok(())
    }
}
