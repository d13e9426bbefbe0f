//! The gated delta rule: the recurrence of gated DeltaNet, a kind of linear attention.

use super::check::{Check, Checker, dense};
use crate::{Buffer, DType, Result};

/// The shape of a merged buffer that has for each token its queries, its keys and then its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    /// Sequences.
    pub batch: usize,
    /// Tokens in each.
    pub sequence: usize,
    /// Key heads, and query heads. Each serves `value_heads / key_heads` consecutive value heads.
    pub key_heads: usize,
    /// Value heads, which each have a state.
    pub value_heads: usize,
    /// Elements in a query or a key: 1 to [`Self::MOST_KEY_DIM`].
    pub key_dim: usize,
    /// Elements in a value.
    pub value_dim: usize,
}

impl DeltaHeads {
    /// The limit on `key_dim`. A GPU keeps a row of the state in registers.
    pub const MOST_KEY_DIM: usize = 128;
    /// Added under the root where queries and keys are brought to length 1.
    pub const EPSILON: f32 = 1e-6;

    /// Tokens in all sequences.
    pub fn tokens(&self) -> usize {
        dense(&[self.batch, self.sequence])
    }

    /// Elements of a token's queries, and of its keys.
    pub fn key_width(&self) -> usize {
        dense(&[self.key_heads, self.key_dim])
    }

    /// Elements of a token's values, and of its output.
    pub fn out_width(&self) -> usize {
        dense(&[self.value_heads, self.value_dim])
    }

    /// Elements for each token in the merged buffer.
    pub fn qkv_width(&self) -> usize {
        dense(&[2, self.key_width()]).saturating_add(self.out_width())
    }

    /// The length that queries are brought to: `1 / sqrt(key_dim)`.
    pub fn query_scale(&self) -> f32 {
        (self.key_dim as f64).sqrt().recip() as f32
    }
}

/// What both passes of a [`DeltaRule`] read.
#[derive(Clone, Copy, Debug)]
pub struct DeltaInputs<'a> {
    /// The shape of `qkv`.
    pub heads: DeltaHeads,
    /// `i32`, `[tokens]`: each token's index within its document. The state is cleared at each 0.
    pub positions: Option<&'a Buffer>,
    /// The merged buffer.
    pub qkv: &'a Buffer,
    /// `[tokens, 2, value_heads]`: `b`, and then `a`.
    pub gates: &'a Buffer,
    /// `[value_heads]`.
    pub a_log: &'a Buffer,
    /// `[value_heads]`.
    pub dt_bias: &'a Buffer,
}

impl Check for DeltaInputs<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let DeltaHeads { batch, sequence, key_heads, value_heads, key_dim, value_dim } = self.heads;
        checker.require(
            value_heads > 0 && value_dim > 0 && value_heads.checked_rem(key_heads) == Some(0),
            format_args!(
                "{value_heads} heads of size {value_dim} cannot share {key_heads} key heads"
            ),
        )?;
        let most = DeltaHeads::MOST_KEY_DIM;
        checker.require(
            (1..=most).contains(&key_dim),
            format_args!("takes keys of 1 to {most} elements, not {key_dim}"),
        )?;
        let (dtype, tokens) = (checker.float(self.qkv)?, self.heads.tokens());
        checker.exact("positions", self.positions, DType::I32, tokens)?;
        checker.exact("qkv", self.qkv, dtype, dense(&[tokens, self.heads.qkv_width()]))?;
        checker.exact("gates", self.gates, dtype, dense(&[tokens, 2, value_heads]))?;
        checker.exact("a_log", self.a_log, dtype, value_heads)?;
        checker.exact("dt_bias", self.dt_bias, dtype, value_heads)?;
        // A token reads the state twice, and writes it once.
        checker.cost.flops = 6.0 * tokens as f64 * self.heads.out_width() as f64 * key_dim as f64;
        checker.cost.operands = Some(dtype);
        checker.cost.shape = [batch * value_heads, sequence, key_dim];
        Ok(())
    }
}

/// For each value head and token in turn, with `k` of length 1 and `q` of [`DeltaHeads::query_scale`]:
///
/// ```text
/// state *= exp(-exp(a_log) * softplus(a + dt_bias))
/// state += sigmoid(b) * (v - state k) k^T
/// out = state q
/// ```
///
/// A GPU works in chunks of tokens, and rounds the operands of its products to the buffers' type.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule<'a> {
    /// What it reads.
    pub inputs: DeltaInputs<'a>,
    /// `f32`, `[batch, value_heads, value_dim, key_dim]`: the state before the first token, which is
    /// replaced with that after the last. Without it, the state starts as zeros.
    pub state: Option<&'a Buffer>,
    /// `[tokens, value_heads, value_dim]`.
    pub out: &'a Buffer,
}

impl Check for DeltaRule<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let DeltaInputs { heads, qkv, .. } = self.inputs;
        self.inputs.check(checker)?;
        let states = dense(&[heads.batch, heads.out_width(), heads.key_dim]);
        checker.exact("state", self.state, DType::F32, states)?;
        checker.exact("out", self.out, qkv.dtype(), dense(&[heads.tokens(), heads.out_width()]))
    }
}

/// The gradients of a [`DeltaRule`] that started from zeros. It makes the states again.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRuleBackward<'a> {
    /// What the forward read.
    pub inputs: DeltaInputs<'a>,
    /// The gradient of its output.
    pub gradient: &'a Buffer,
    /// Shaped like `qkv`.
    pub qkv_gradient: &'a Buffer,
    /// Shaped like `gates`.
    pub gates_gradient: &'a Buffer,
    /// `f32`, `[value_heads]`: the sum over all tokens is added to it.
    pub a_log_gradient: Option<&'a Buffer>,
    /// Likewise.
    pub dt_bias_gradient: Option<&'a Buffer>,
}

impl Check for DeltaRuleBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let DeltaInputs { heads, qkv, gates, .. } = self.inputs;
        DeltaRule { inputs: self.inputs, state: None, out: self.gradient }.check(checker)?;
        checker.cost.flops *= 3.0;
        checker.exact("qkv_gradient", self.qkv_gradient, qkv.dtype(), qkv.len())?;
        checker.exact("gates_gradient", self.gates_gradient, qkv.dtype(), gates.len())?;
        checker.exact("a_log_gradient", self.a_log_gradient, DType::F32, heads.value_heads)?;
        checker.exact("dt_bias_gradient", self.dt_bias_gradient, DType::F32, heads.value_heads)
    }
}
