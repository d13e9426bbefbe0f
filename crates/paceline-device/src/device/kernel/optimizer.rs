//! The gradient's norm, and clipping fused with the update. The arithmetic is PyTorch's.

use super::check::{Check, Checker};
use crate::{Buffer, DType, Result};

/// The sum of `(input * scale)^2`, in an order that the length fixes.
#[derive(Clone, Copy, Debug)]
pub struct SumSquares<'a> {
    /// `f32` or `bf16`, of any length.
    pub input: &'a Buffer,
    /// Undoes the loss scale.
    pub scale: f32,
    /// One `f32`.
    pub out: &'a Buffer,
}

impl Check for SumSquares<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.gradient("input", self.input, self.input.len())?;
        checker.scalar("out", self.out)
    }
}

/// What every optimizer's step shares.
///
/// The gradient that it uses is `gradient * (gradient_scale * min(1, clip_norm / (norm + 1e-6)))`,
/// with `norm` the root of `sum_squares`. If `sum_squares` is not finite, it writes nothing at all.
/// An element's result does not depend on where in the buffers it lies.
#[derive(Clone, Copy, Debug)]
pub struct Update<'a> {
    /// `f32`: the weights, updated in place.
    pub master: &'a Buffer,
    /// `bf16` or `f16`: receives the new weights, rounded.
    pub working: Option<&'a Buffer>,
    /// `f32`.
    pub gradient: &'a Buffer,
    /// Undoes the loss scale.
    pub gradient_scale: f32,
    /// One `f32`: the [`SumSquares`] of the whole model's gradient.
    pub sum_squares: &'a Buffer,
    /// Infinity does not clip.
    pub clip_norm: f32,
    /// The step's size.
    pub learning_rate: f32,
    /// First multiplies the weights: `1 - learning_rate * decay` in AdamW, else 1.
    pub weight_scale: f32,
    /// This times the weight is added to the clipped gradient: the decay of SGD and Adam.
    pub l2: f32,
}

impl Update<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        self.check_state(checker, "master", self.master)?;
        if let Some(working) = self.working {
            let dtype = if working.dtype() == DType::F16 { DType::F16 } else { DType::BF16 };
            checker.exact("working", working, dtype, self.master.len())?;
        }
        checker.exact("gradient", self.gradient, DType::F32, self.master.len())?;
        checker.scalar("sum_squares", self.sum_squares)
    }

    fn check_state(&self, checker: &mut Checker<'_>, name: &str, state: &Buffer) -> Result<()> {
        checker.rewritten(state);
        checker.exact(name, state, DType::F32, self.master.len())
    }
}

/// One step of Adam or AdamW:
///
/// ```text
/// first  += (g - first) * rates[0]
/// second += (g * g - second) * rates[1]
/// master -= learning_rate / corrections[0] * first / (sqrt(second) / sqrt(corrections[1]) + epsilon)
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Adam<'a> {
    /// The weights and the gradient.
    pub update: Update<'a>,
    /// `f32`: the gradient's running mean.
    pub first: &'a Buffer,
    /// `f32`: the running mean of its square.
    pub second: &'a Buffer,
    /// `1 - beta` for each, which `f32` holds far more exactly than it does `beta`.
    pub rates: [f32; 2],
    /// `1 - beta^step` for each.
    pub corrections: [f32; 2],
    /// Added to the denominator.
    pub epsilon: f32,
}

impl Check for Adam<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        self.update.check(checker)?;
        self.update.check_state(checker, "first", self.first)?;
        self.update.check_state(checker, "second", self.second)
    }
}

/// One step of SGD: `master -= learning_rate * g`.
#[derive(Clone, Copy, Debug)]
pub struct Sgd<'a> {
    /// The weights and the gradient.
    pub update: Update<'a>,
    /// `(velocity, momentum)`: `velocity = momentum * velocity + g` then stands for `g`.
    pub momentum: Option<(&'a Buffer, f32)>,
}

impl Check for Sgd<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        self.update.check(checker)?;
        match self.momentum {
            Some((velocity, _)) => self.update.check_state(checker, "velocity", velocity),
            None => Ok(()),
        }
    }
}
