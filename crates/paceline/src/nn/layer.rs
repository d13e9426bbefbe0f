//! Modules that map tensors to tensors.

use super::{Branch, Linear, Module, Visitor};
use crate::{Context, Error, Result, Tensor};

/// A module that maps one tensor to another.
pub trait Layer: Module {
    /// Computes the output, and records what backward needs.
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor>;

    /// The form that [`Sequential`](super::Sequential) and pipelines call. By default it maps the
    /// first tensor, and passes the others on for later layers.
    fn forward_many(&self, mut inputs: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
        let first =
            inputs.first_mut().ok_or_else(|| Error::invalid("forward", "needs an input"))?;
        *first = self.forward(first, context)?;
        Ok(inputs)
    }

    /// The form that a [`SubLayer`](super::SubLayer) calls. By default it is [`Self::forward`].
    ///
    /// A layer that ends in a [`Linear`] one can return that layer's `branch`, whose
    /// product then adds the residual as well. Its `forward` is then [`Branch::into_tensor`] of this.
    fn branch(&self, input: Tensor, context: &mut Context) -> Result<Branch> {
        self.forward(&input, context).map(Branch::from)
    }
}

dyn_clone::clone_trait_object!(Layer);

impl Module for Box<dyn Layer> {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        (**self).visit(visitor);
    }
}

impl Layer for Box<dyn Layer> {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        (**self).forward(input, context)
    }

    fn forward_many(&self, inputs: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
        (**self).forward_many(inputs, context)
    }

    fn branch(&self, input: Tensor, context: &mut Context) -> Result<Branch> {
        (**self).branch(input, context)
    }
}

// Not in `linear.rs`, since a `Branch` holds a `Linear`.
impl Layer for Linear {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.renew_masks(context);
        self.project(input.clone(), None, context)
    }

    fn branch(&self, input: Tensor, context: &mut Context) -> Result<Branch> {
        self.renew_masks(context);
        Ok(Branch::product(self, input))
    }
}
