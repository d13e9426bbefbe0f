//! Arithmetic, activation functions and dropout.

use paceline_device::kernel::{self, Function, Gating, Mask, Operator};

use super::layout::broadcast;
use crate::tensor::tape::{Backward, Call, Op, Slot, unpack};
use crate::tensor::{Known, combine};
use crate::{DType, Result, Tensor};

impl Tensor {
    /// The elementwise sum. As in all arithmetic, shapes broadcast as NumPy's do, and two different
    /// float types give `f32`.
    pub fn add(&self, other: &Self) -> Result<Self> {
        self.binary(Binary::Add, other)
    }

    /// The elementwise difference.
    pub fn sub(&self, other: &Self) -> Result<Self> {
        self.binary(Binary::Subtract, other)
    }

    /// The elementwise product.
    pub fn mul(&self, other: &Self) -> Result<Self> {
        self.binary(Binary::Multiply, other)
    }

    /// The elementwise quotient.
    pub fn div(&self, other: &Self) -> Result<Self> {
        self.binary(Binary::Divide, other)
    }

    /// Each element times `factor`.
    pub fn scale(&self, factor: f32) -> Result<Self> {
        self.map("scale", Function::Affine { scale: factor, shift: 0.0 })
    }

    /// Each element plus `addend`.
    pub fn shift(&self, addend: f32) -> Result<Self> {
        self.map("shift", Function::Affine { scale: 1.0, shift: addend })
    }

    /// The exponential of each element.
    pub fn exp(&self) -> Result<Self> {
        self.map("exp", Function::Exp)
    }

    /// The natural logarithm of each element.
    pub fn log(&self) -> Result<Self> {
        self.map("log", Function::Log)
    }

    /// The square root of each element.
    pub fn sqrt(&self) -> Result<Self> {
        self.map("sqrt", Function::Sqrt)
    }

    /// The hyperbolic tangent of each element.
    pub fn tanh(&self) -> Result<Self> {
        self.map("tanh", Function::Tanh)
    }

    /// The logistic function of each element, `1 / (1 + exp(-x))`.
    pub fn sigmoid(&self) -> Result<Self> {
        self.map("sigmoid", Function::Sigmoid)
    }

    pub(crate) fn map(&self, name: &'static str, function: Function) -> Result<Self> {
        self.expect_float(name)?;
        Call::new(Map { name, function }).run_one(vec![self.clone()])
    }

    fn binary(&self, op: Binary, other: &Self) -> Result<Self> {
        self.expect_float(op.name())?;
        other.expect_float(op.name())?;
        other.expect_on(op.name(), &self.device())?;
        let dtype = if self.dtype() == other.dtype() { self.dtype() } else { DType::F32 };
        let inputs = broadcast(op.name(), [self.to_dtype(dtype)?, other.to_dtype(dtype)?])?;
        Call::new(op).run_one(inputs.into())
    }

    /// Records `sum`, which a fused kernel has computed, as `self + other`.
    pub(crate) fn adopt_sum(self, other: Self, sum: Self) -> Result<Self> {
        Call::new(Binary::Add).adopt(vec![self, other], sum)
    }
}

#[derive(Clone, Copy)]
enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
}

impl Op for Binary {
    fn name(&self) -> &str {
        match self {
            Self::Add => "add",
            Self::Subtract => "sub",
            Self::Multiply => "mul",
            Self::Divide => "div",
        }
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let operator = match self {
            Self::Add => Operator::Add,
            Self::Subtract => Operator::Subtract,
            Self::Multiply => Operator::Multiply,
            Self::Divide => Operator::Divide,
        };
        let [left, right] = unpack(self, inputs)?;
        Ok(vec![combine(operator, left, right)?])
    }

    fn saves(&self, needs: &[bool]) -> Vec<Slot> {
        let wanted = match self {
            Self::Add | Self::Subtract => [false, false],
            Self::Multiply => [needs[1], needs[0]],
            Self::Divide => [needs[1], true],
        };
        (0..2).filter(|&input| wanted[input]).map(Slot::Input).collect()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = pass.take_gradient()?;
        for input in 0..2 {
            if !pass.needs(input) {
                continue;
            }
            let share = match (self, input) {
                (Self::Add, _) | (Self::Subtract, 0) => gradient.clone(),
                (Self::Subtract, _) => gradient.scale(-1.0)?,
                (Self::Multiply, _) => gradient.mul(&pass.input(1 - input)?)?,
                (Self::Divide, 0) => gradient.div(&pass.input(1)?)?,
                (Self::Divide, _) => {
                    let (left, right) = (pass.input(0)?, pass.input(1)?);
                    gradient.mul(&left.div(&right)?.div(&right)?)?.scale(-1.0)?
                }
            };
            pass.give(input, share)?;
        }
        Ok(())
    }
}

struct Map {
    name: &'static str,
    function: Function,
}

impl Op for Map {
    fn name(&self) -> &str {
        self.name
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [x] = unpack(self, inputs)?;
        let mut out = x.reused()?;
        x.launch(kernel::Map { function: self.function, input: &x.buffer, out: &out.buffer })?;
        if let (Known::Constant(value), Function::Affine { scale, shift }) =
            (x.known, self.function)
        {
            out.known = Known::Constant(value * scale + shift);
        }
        Ok(vec![out])
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        match self.function {
            Function::Affine { .. } => Vec::new(),
            _ => vec![Slot::Input(0)],
        }
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = pass.take_gradient()?;
        if let Function::Affine { scale, .. } = self.function {
            return pass.give(0, gradient.scale(scale)?);
        }
        let (x, out) = (pass.input(0)?, gradient.reused()?);
        x.launch(kernel::MapBackward {
            function: self.function,
            input: &x.buffer,
            gradient: &gradient.buffer,
            out: &out.buffer,
        })?;
        pass.give(0, out)
    }
}

pub(crate) fn dropout(x: Tensor, mask: Mask) -> Result<Tensor> {
    Call::new(Dropout(mask)).run_one(vec![x])
}

struct Dropout(Mask);

impl Dropout {
    fn apply(&self, x: Tensor) -> Result<Tensor> {
        let out = x.reused()?;
        x.launch(kernel::Dropout { input: &x.buffer, out: &out.buffer, mask: self.0 })?;
        Ok(out)
    }
}

impl Op for Dropout {
    fn name(&self) -> &str {
        "dropout"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        inputs.into_iter().map(|x| self.apply(x)).collect()
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = self.apply(pass.take_gradient()?)?;
        pass.give(0, gradient)
    }
}

/// `gating(gate) * up` of `[.., gate | up]`. With `finds_amax`, both passes also find their output's
/// amax, for the FP8 product that follows.
pub(crate) fn swiglu(gating: Gating, x: Tensor, finds_amax: bool) -> Result<Tensor> {
    Call::new(SwiGlu { gating, finds_amax }).run_one(vec![x])
}

/// Records `out`, which a fused kernel has computed, as [`swiglu`] of `x`.
pub(super) fn adopt_swiglu(gating: Gating, x: Tensor, out: Tensor) -> Result<Tensor> {
    Call::new(SwiGlu { gating, finds_amax: out.amax.is_some() }).adopt(vec![x], out)
}

struct SwiGlu {
    gating: Gating,
    finds_amax: bool,
}

impl Op for SwiGlu {
    fn name(&self) -> &str {
        "swiglu"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [x] = unpack(self, inputs)?;
        let [rows, both] = x.matrix();
        let out = x.sibling(&x.shape_ending(both / 2))?.with_amax(self.finds_amax)?;
        x.launch(kernel::SwiGlu {
            gating: self.gating,
            input: &x.buffer,
            out: &out.buffer,
            rows,
            width: both / 2,
            amax: out.amax.as_ref(),
        })?;
        Ok(vec![out])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, x) = (pass.take_gradient()?, pass.take(Slot::Input(0))?.read()?);
        let ([rows, width], out) = (gradient.matrix(), x.reused()?.with_amax(self.finds_amax)?);
        x.launch(kernel::SwiGluBackward {
            gating: self.gating,
            input: &x.buffer,
            gradient: &gradient.buffer,
            out: &out.buffer,
            rows,
            width,
            amax: out.amax.as_ref(),
        })?;
        pass.give(0, out)
    }
}
