//! Cross-entropy, on whole rows of logits or on one rank's share of the classes.

use super::check::{Check, Checker, dense};
use super::{Fill, Kernel, Matmul, Operand};
use crate::{Buffer, DType, Result};

/// Rows of logits with their targets.
#[derive(Clone, Copy, Debug)]
pub struct Logits<'a> {
    /// `[rows, stride]`. What follows a row's classes is padding: it may hold anything, takes no
    /// probability, and may be overwritten along with the row.
    pub buffer: &'a Buffer,
    /// `i32`, `[rows]`: the right class among those of all ranks. A negative one masks its row out.
    pub targets: &'a Buffer,
    /// Classes in a row.
    pub classes: usize,
    /// Elements from one row to the next.
    pub stride: usize,
    /// The class of a row's first logit.
    pub first_class: usize,
}

impl Logits<'_> {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.targets.len()
    }

    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.require(
            (1..=self.stride).contains(&self.classes),
            format_args!("{} classes do not fit rows of {}", self.classes, self.stride),
        )?;
        let dtype = checker.float(self.buffer)?;
        checker.exact("logits", self.buffer, dtype, dense(&[self.rows(), self.stride]))?;
        checker.exact("targets", self.targets, DType::I32, self.rows())
    }
}

/// What the other ranks need to know about this rank's logits.
#[derive(Clone, Copy, Debug)]
pub struct LogitSummary<'a> {
    /// This rank's classes.
    pub logits: Logits<'a>,
    /// `f32`, `[rows, 3]`: the largest logit `m`, the sum of `exp(logit - m)`, and the target's
    /// logit, or zero if that class is not here.
    pub out: &'a Buffer,
}

impl Check for LogitSummary<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        self.logits.check(checker)?;
        checker.exact("out", self.out, DType::F32, dense(&[self.logits.rows(), 3]))
    }
}

/// Each row's loss, `log(sum(exp(logits))) - logits[target]`, and optionally its gradient. Both are
/// zero for a masked row. A NaN among a row's logits makes its loss NaN.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropy<'a> {
    /// The logits.
    pub logits: Logits<'a>,
    /// `f32`, `[ranks, rows, 3]`: every rank's [`LogitSummary`], where the classes are split.
    pub summaries: Option<&'a Buffer>,
    /// `f32`, `[rows]`.
    pub losses: &'a Buffer,
    /// Overwrites the logits with this times `softmax(logits) - one_hot(target)`.
    pub gradient_scale: Option<f32>,
}

impl Check for CrossEntropy<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        self.logits.check(checker)?;
        if self.gradient_scale.is_some() {
            checker.rewritten(self.logits.buffer);
        }
        let one_rank = dense(&[self.logits.rows(), 3]);
        let ranks = self.summaries.and_then(|all| all.len().checked_div(one_rank)).unwrap_or(1);
        checker.exact("summaries", self.summaries, DType::F32, ranks.max(1) * one_rank)?;
        checker.exact("losses", self.losses, DType::F32, self.logits.rows())
    }
}

/// A head's [`Matmul`] and the [`CrossEntropy`] of its result, over all classes.
///
/// So that a back end need not pass over the logits again, each row of the gradient may be off by a
/// factor: the gradient is what the logits' buffer holds, times the row's number in `factors`. Such a
/// back end rounds each exponential to the storage type before it sums them.
#[derive(Clone, Copy, Debug)]
pub struct MatmulCrossEntropy<'a> {
    /// `[rows, width]`.
    pub input: &'a Buffer,
    /// `[classes, width]`.
    pub weight: &'a Buffer,
    /// Elements in their rows.
    pub width: usize,
    /// The first class is 0. Without a `gradient_scale` the buffer is left with any contents.
    pub logits: Logits<'a>,
    /// `f32`, `[rows]`.
    pub losses: &'a Buffer,
    /// As for [`CrossEntropy`].
    pub gradient_scale: Option<f32>,
    /// `f32`, `[rows]`. Without a `gradient_scale` it is left with any contents.
    pub factors: &'a Buffer,
}

impl<'a> MatmulCrossEntropy<'a> {
    /// The product alone.
    pub fn product(&self) -> Matmul<'a> {
        let Self { input, weight, width, logits, .. } = *self;
        let (left, right) = (Operand::inner(input, width), Operand::inner(weight, width));
        let product =
            Matmul::new([logits.rows(), logits.classes, width], left, right, logits.buffer);
        Matmul { out_stride: logits.stride, ..product }
    }

    /// The cross-entropy alone.
    pub fn loss(&self) -> CrossEntropy<'a> {
        let Self { logits, losses, gradient_scale, .. } = *self;
        CrossEntropy { logits, summaries: None, losses, gradient_scale }
    }

    /// Runs it unfused, with factors of one: `launch` gets the parts as separate kernels.
    pub fn in_parts(
        &self,
        workspace: &Buffer,
        launch: impl Fn(&Kernel<'_>, &Buffer) -> Result<()>,
    ) -> Result<()> {
        let factors = Fill { out: self.factors, value: 1.0 };
        let parts = [self.product().into(), self.loss().into(), factors.into()];
        parts.iter().try_for_each(|part| launch(part, workspace))
    }
}

impl Check for MatmulCrossEntropy<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Self { input, weight, logits, .. } = *self;
        let alike = [input, weight].iter().all(|it| it.dtype() == logits.buffer.dtype());
        checker.require(
            alike && logits.first_class == 0,
            "needs all classes, in the operands' type",
        )?;
        CrossEntropy { gradient_scale: None, ..self.loss() }.check(checker)?;
        self.product().check(checker)?;
        // The logits need not be read back.
        checker.cost.bytes -= logits.buffer.bytes();
        checker.exact("factors", self.factors, DType::F32, logits.rows())
    }
}
