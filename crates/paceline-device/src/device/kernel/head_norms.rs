//! The norms of queries and keys that are joined with attention.

use super::check::Checker;
use super::{Axis, Heads, Kernel, Norm, NormBackward, NormKind, Rearrange, Rows};
use crate::{Buffer, Result};

/// Attention first fills its `qkv` from `input`: with the RMSNorm of each query and key head, and
/// with the values as they are.
#[derive(Clone, Copy, Debug)]
pub struct HeadNorms<'a> {
    /// Not [`NormKind::Layer`].
    pub kind: NormKind,
    /// See [`Norm::epsilon`].
    pub epsilon: f32,
    /// Shaped like `qkv`, and apart from it.
    pub input: &'a Buffer,
    /// `[head_dim]`, for the queries and for the keys.
    pub weights: [&'a Buffer; 2],
}

impl Heads {
    /// The queries and the keys in the merged buffer, as rows of one head each, with their offsets.
    pub fn head_rows(&self) -> [(Rows, usize); 2] {
        let (tokens, width, stride) = (self.tokens(), self.head_dim, self.qkv_width());
        [(self.heads, 0), (self.kv_heads, self.out_width())]
            .map(|(groups, start)| (Rows { tokens, groups, width, stride }, start))
    }
}

impl HeadNorms<'_> {
    pub(super) fn check(
        &self,
        qkv: &Buffer,
        heads: Heads,
        checker: &mut Checker<'_>,
    ) -> Result<()> {
        checker.require(
            self.kind != NormKind::Layer && heads.tokens() > 0,
            "joined norms must be RMSNorms, of at least one token",
        )?;
        checker.exact("input", self.input, qkv.dtype(), qkv.len())?;
        let is_weight = |weight| checker.exact("weight", weight, qkv.dtype(), heads.head_dim);
        self.weights.into_iter().try_for_each(is_weight)
    }

    /// Fills `qkv` with kernels of their own.
    pub(super) fn in_parts(
        &self,
        (qkv, heads): (&Buffer, Heads),
        launch: impl Fn(&Kernel<'_>) -> Result<()>,
    ) -> Result<()> {
        let Self { kind, epsilon, .. } = *self;
        for ((rows, start), weight) in heads.head_rows().into_iter().zip(self.weights) {
            let (input, out) = (&self.input.skip(start)?, &qkv.skip(start)?);
            let (residual, bias, sums, amax) = (None, None, None, None);
            let norm = Norm { kind, rows, epsilon, input, residual, weight, bias, sums, out, amax };
            launch(&norm.into())?;
        }
        let (stride, width) = (heads.qkv_width(), heads.kv_heads * heads.head_dim);
        let (input, out) = (&self.input.skip(stride - width)?, &qkv.skip(stride - width)?);
        let axes = &[(heads.tokens(), stride), (width, 1)].map(|(len, stride)| Axis {
            len,
            input_stride: stride,
            out_stride: stride,
        });
        launch(&Rearrange { input, out, axes }.into())
    }

    /// Takes the `gradient` of `qkv` back through the norms in place, and adds to their weights'.
    pub(super) fn backward_in_parts(
        &self,
        (gradient, heads): (&Buffer, Heads),
        weight_gradients: [Option<&Buffer>; 2],
        launch: impl Fn(&Kernel<'_>) -> Result<()>,
    ) -> Result<()> {
        for (part, (rows, start)) in heads.head_rows().into_iter().enumerate() {
            let (input, gradient) = (&self.input.skip(start)?, &gradient.skip(start)?);
            let backward = NormBackward {
                kind: self.kind,
                rows,
                epsilon: self.epsilon,
                input,
                weight: self.weights[part],
                gradient,
                sums: None,
                addend: None,
                out: gradient,
                weight_gradient: weight_gradients[part],
                bias_gradient: None,
                amax: None,
            };
            launch(&backward.into())?;
        }
        Ok(())
    }
}
