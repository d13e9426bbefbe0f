//! Layers made of layers.

use super::{Layer, Module, Visitor};
use crate::{Context, Error, Result, Tensor, recompute};

/// Layers that run one after the other. Their parameters are named by position: `0.weight`.
#[derive(Clone, Default)]
pub struct Sequential {
    pub(crate) layers: Vec<Box<dyn Layer>>,
}

impl Sequential {
    /// No layers yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer at the end.
    #[must_use]
    pub fn then(mut self, layer: impl Layer + 'static) -> Self {
        self.layers.push(Box::new(layer));
        self
    }

    /// Its layers, in order.
    pub fn layers(&self) -> &[Box<dyn Layer>] {
        &self.layers
    }
}

impl std::fmt::Debug for Sequential {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Sequential of {} layers", self.layers.len())
    }
}

impl Module for Sequential {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.layers.visit(visitor);
    }
}

impl Layer for Sequential {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        let outputs = self.forward_many(vec![input.clone()], context)?;
        let [output] = outputs.try_into().map_err(|outputs: Vec<Tensor>| {
            Error::invalid(
                "sequential",
                format!("gave {} tensors; call forward_many", outputs.len()),
            )
        })?;
        Ok(output)
    }

    /// Layer `i` draws from `context.advance().fork(i)`, as it does in a pipeline.
    fn forward_many(&self, inputs: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
        let pass = context.advance();
        (0..).zip(&self.layers).try_fold(inputs, |tensors, (index, layer)| {
            layer.forward_many(tensors, &mut pass.fork(index))
        })
    }
}

/// A layer as a [`recompute`]d region. Its parameters keep their names.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recomputed<L> {
    /// The layer.
    pub layer: L,
    /// Whether it is recomputed. The results are the same either way.
    pub enabled: bool,
}

impl<L> Recomputed<L> {
    /// `layer`, with recomputation switched on.
    pub fn new(layer: L) -> Self {
        Self { layer, enabled: true }
    }
}

impl<L: Module + Clone> Module for Recomputed<L> {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.layer.visit(visitor);
    }
}

impl<L: Layer + Clone> Layer for Recomputed<L> {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        let mut region = || self.layer.forward(input, context);
        if self.enabled { recompute(region) } else { region() }
    }

    fn forward_many(&self, inputs: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
        let region = || self.layer.forward_many(inputs, context);
        if self.enabled { recompute(region) } else { region() }
    }
}
