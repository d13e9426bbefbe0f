//! A layer's output whose last matrix product has not run yet.

use super::Linear;
use crate::ops::{Fp8Gated, Gated};
use crate::{Context, Result, Tensor};

/// What [`Layer::branch`](super::Layer::branch) gives: a layer's output, of which the last matrix
/// product may still be to come. A [`SubLayer`](super::SubLayer) has that product add the residual too.
#[must_use]
pub struct Branch(Rest);

/// What is left to do.
enum Rest {
    Nothing(Tensor),
    Product(Linear, Tensor),
    GatedProduct(Linear, Gated),
    Fp8GatedProduct(Linear, Fp8Gated),
}

impl From<Tensor> for Branch {
    fn from(output: Tensor) -> Self {
        Self(Rest::Nothing(output))
    }
}

impl Branch {
    /// Runs what is left, and gives the layer's output.
    pub fn into_tensor(self, context: &Context) -> Result<Tensor> {
        self.finish(None, context)
    }

    pub(super) fn product(last: &Linear, input: Tensor) -> Self {
        Self(Rest::Product(last.clone(), input))
    }

    pub(super) fn gated(last: &Linear, input: Gated) -> Self {
        Self(Rest::GatedProduct(last.clone(), input))
    }

    pub(super) fn gated_fp8(last: &Linear, input: Fp8Gated) -> Self {
        Self(Rest::Fp8GatedProduct(last.clone(), input))
    }

    /// Whether [`Self::finish`] adds `residual` without a kernel of its own.
    pub(super) fn adds_in_product(&self, residual: &Tensor) -> bool {
        match &self.0 {
            Rest::Nothing(_) => false,
            Rest::Product(last, input) => last.takes_residual(input, residual),
            Rest::GatedProduct(last, input) => last.takes_residual(&input.activation, residual),
            Rest::Fp8GatedProduct(last, gated) => last.takes_residual(gated.input(), residual),
        }
    }

    /// The output, plus a `residual` for which [`Self::adds_in_product`] holds.
    pub(super) fn finish(self, residual: Option<Tensor>, context: &Context) -> Result<Tensor> {
        match self.0 {
            Rest::Nothing(output) => Ok(output),
            Rest::Product(last, input) => last.project(input, residual, context),
            Rest::GatedProduct(last, input) => last.project_gated(input, residual, context),
            Rest::Fp8GatedProduct(last, input) => last.project_fp8(input, residual, context),
        }
    }
}

impl std::fmt::Debug for Branch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Branch").finish_non_exhaustive()
    }
}
