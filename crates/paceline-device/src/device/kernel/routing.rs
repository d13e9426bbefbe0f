//! Choosing each token's experts, and the way from tokens to the experts' rows and back.

use super::check::{Check, Checker, dense};
use crate::{Buffer, DType, Result};

/// What both passes of [`Route`] read.
#[derive(Clone, Copy, Debug)]
pub struct Router<'a> {
    /// `[batch, sequence, experts]`.
    pub shape: [usize; 3],
    /// The experts that a token chooses.
    pub top_k: usize,
    /// Whether the softmax that gives the weights is over the chosen experts, and not over all.
    pub renormalizes: bool,
    /// Of that shape.
    pub logits: &'a Buffer,
    /// `i32`, `[batch]`: each sequence's tokens before its padding. By default all.
    pub lengths: Option<&'a Buffer>,
}

impl Router<'_> {
    /// The limit on the experts.
    pub const MOST_EXPERTS: usize = 1024;
    /// The limit on `top_k`.
    pub const MOST_CHOICES: usize = 32;

    /// `batch * sequence`.
    pub fn tokens(&self) -> usize {
        dense(&self.shape[..2])
    }

    fn check(&self, checker: &mut Checker<'_>, choices: &Buffer, loads: &Buffer) -> Result<()> {
        let Self { shape: [batch, _, experts], top_k, logits, .. } = *self;
        checker.require(
            experts <= Self::MOST_EXPERTS && (1..=experts.min(Self::MOST_CHOICES)).contains(&top_k),
            format_args!("cannot choose {top_k} of {experts} experts"),
        )?;
        checker.exact("logits", logits, checker.float(logits)?, dense(&self.shape))?;
        checker.exact("lengths", self.lengths, DType::I32, batch)?;
        checker.exact("choices", choices, DType::I32, dense(&[self.tokens(), top_k]))?;
        checker.exact("loads", loads, DType::F32, dense(&[batch, experts]))
    }
}

/// Gives each token the experts with its largest logits, in falling order. Of equal logits the first
/// comes first, and NaN is the largest. Padding chooses -1, and has zeros in the other outputs.
#[derive(Clone, Copy, Debug)]
pub struct Route<'a> {
    /// What it reads.
    pub router: Router<'a>,
    /// `i32`, `[tokens, top_k]`.
    pub choices: &'a Buffer,
    /// `f32`, `[tokens, top_k]`: the softmax at each choice.
    pub weights: &'a Buffer,
    /// `f32`, `[batch, experts]`: how many of a sequence's tokens chose each expert.
    pub loads: &'a Buffer,
    /// `f32`, `[tokens]`: the terms of the balancing loss. In a sequence of `n` tokens, with `p` the
    /// softmax over all experts, a token's is `experts / n^2 * sum over e of loads[e] * p[e]`.
    pub balance: &'a Buffer,
}

impl Check for Route<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        self.router.check(checker, self.choices, self.loads)?;
        checker.exact("weights", self.weights, DType::F32, self.choices.len())?;
        checker.exact("balance", self.balance, DType::F32, self.router.tokens())
    }
}

/// The gradient of [`Route`]'s logits. The choices and the loads count as constants.
#[derive(Clone, Copy, Debug)]
pub struct RouteBackward<'a> {
    /// What the forward read.
    pub router: Router<'a>,
    /// What it wrote.
    pub choices: &'a Buffer,
    /// Likewise.
    pub loads: &'a Buffer,
    /// `f32`: the gradient of its weights.
    pub gradient: &'a Buffer,
    /// That of each term of the balancing loss.
    pub balance_gradient: f32,
    /// Like the logits.
    pub out: &'a Buffer,
}

impl Check for RouteBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        self.router.check(checker, self.choices, self.loads)?;
        checker.exact("gradient", self.gradient, DType::F32, self.choices.len())?;
        checker.exact("out", self.out, self.router.logits.dtype(), self.router.logits.len())
    }
}

/// Gives a row to each choice of one of some experts: in the order of the experts, and for each in
/// the order of the choices. The rows that are left over have the token -1 and the weight 0.
#[derive(Clone, Copy, Debug)]
pub struct SortChoices<'a> {
    /// `[tokens, top_k]`.
    pub shape: [usize; 2],
    /// The number of the first of those experts.
    pub first_expert: usize,
    /// `i32`, of that shape.
    pub choices: &'a Buffer,
    /// `f32`, of that shape.
    pub weights: &'a Buffer,
    /// `i32`, `[experts + 1]`: each expert's first row, and the end of the last one's.
    pub offsets: &'a Buffer,
    /// `i32`, like the choices: the row of each, or -1.
    pub rows: &'a Buffer,
    /// `i32`: each row's token. Where the choices need more rows than these, the last get none.
    pub tokens: &'a Buffer,
    /// `f32`: each row's weight.
    pub row_weights: &'a Buffer,
}

impl SortChoices<'_> {
    /// The number of experts.
    pub fn experts(&self) -> usize {
        self.offsets.len().saturating_sub(1)
    }
}

impl Check for SortChoices<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (len, last) = (dense(&self.shape), self.first_expert.saturating_add(self.experts()));
        checker.require(
            last <= Router::MOST_EXPERTS && len.max(self.tokens.len()) <= 1 << 29,
            format_args!("cannot sort {len} choices among {last} experts"),
        )?;
        checker.exact("choices", self.choices, DType::I32, len)?;
        checker.exact("weights", self.weights, DType::F32, len)?;
        checker.exact("offsets", self.offsets, DType::I32, self.experts() + 1)?;
        checker.exact("rows", self.rows, DType::I32, len)?;
        checker.exact("tokens", self.tokens, DType::I32, self.tokens.len())?;
        checker.exact("row_weights", self.row_weights, DType::F32, self.tokens.len())
    }
}

/// `out[t] = sum over j of input[rows[t, j]]`, added in the order of `j`. A row that the input lacks
/// is left out.
#[derive(Clone, Copy, Debug)]
pub struct SumChoices<'a> {
    /// `[tokens, top_k, width]`.
    pub shape: [usize; 3],
    /// Any number of rows of that width.
    pub input: &'a Buffer,
    /// About how many of them are in use, for the cost.
    pub expected_rows: usize,
    /// `i32`, `[tokens, top_k]`.
    pub rows: &'a Buffer,
    /// `[tokens, width]`.
    pub out: &'a Buffer,
}

impl Check for SumChoices<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let ([tokens, top_k, width], dtype) = (self.shape, checker.float(self.input)?);
        checker.spanning("input", self.input, dtype, 0, dense(&[self.expected_rows, width]))?;
        checker.exact("rows", self.rows, DType::I32, dense(&[tokens, top_k]))?;
        checker.exact("out", self.out, dtype, dense(&[tokens, width]))
    }
}
