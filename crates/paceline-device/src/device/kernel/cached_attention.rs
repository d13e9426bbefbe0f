//! Attention of new tokens to a key-value cache, for generating text.

use super::Heads;
use super::check::{Check, Checker, dense};
use crate::{Buffer, Result};

/// Causal [`Attention`](super::Attention) for the last tokens of one sequence, whose keys and
/// values are all in a cache: new token `q` sees key `k` only if `k <= past + q`. It has no gradient.
#[derive(Clone, Copy, Debug)]
pub struct CachedAttention<'a> {
    /// The shape of `qkv`: a batch of one, with the new tokens.
    pub heads: Heads,
    /// Multiplies the scores. It is above zero.
    pub scale: f32,
    /// Tokens before the new ones.
    pub past: usize,
    /// A query sees a key only if `past + q - k < window`.
    pub window: Option<usize>,
    /// The new tokens' merged buffer, of which only the queries are read.
    pub qkv: &'a Buffer,
    /// `[past + sequence, 2 * kv_heads, head_dim]`: for each token its keys, then its values.
    pub cache: &'a Buffer,
    /// `[sequence, heads, head_dim]`.
    pub out: &'a Buffer,
}

impl CachedAttention<'_> {
    /// Tokens in the cache, the new ones included.
    pub fn keys(&self) -> usize {
        self.past.saturating_add(self.heads.sequence)
    }

    /// The most keys that a query sees.
    pub fn reach(&self) -> usize {
        self.window.map_or(self.keys(), |window| window.min(self.keys()))
    }
}

impl Check for CachedAttention<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Heads { batch, sequence, heads, kv_heads, head_dim } = self.heads;
        checker.require(batch == 1, format_args!("takes one sequence, not {batch}"))?;
        checker.require(
            heads > 0 && head_dim > 0 && heads.checked_rem(kv_heads) == Some(0),
            format_args!("{heads} heads of size {head_dim} cannot share {kv_heads} key heads"),
        )?;
        checker.scale(self.scale)?;
        checker.require(self.window != Some(0), "a window needs at least one key")?;
        let (dtype, queries) = (checker.float(self.qkv)?, dense(&[sequence, heads, head_dim]));
        let merged = dense(&[sequence, self.heads.qkv_width()]);
        checker.spanning("qkv", self.qkv, dtype, merged, queries)?;
        checker.exact("cache", self.cache, dtype, dense(&[self.keys(), 2, kv_heads, head_dim]))?;
        checker.exact("out", self.out, dtype, queries)?;

        let mean_keys = (self.past + sequence.div_ceil(2)).min(self.reach());
        checker.cost.flops = 4.0 * queries as f64 * mean_keys as f64;
        checker.cost.operands = Some(dtype);
        checker.cost.shape = [heads, sequence, head_dim];
        Ok(())
    }
}
