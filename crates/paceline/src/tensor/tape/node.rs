//! The graph along which gradients flow.

use std::sync::Arc;

use parking_lot::Mutex;

use super::value::next_number;
use super::{Op, Saved, Slot, Stamp};
use crate::{DType, Device, Tensor};

/// The way from a tensor to the node that made it.
#[derive(Clone)]
pub(crate) struct Edge {
    pub(super) node: Arc<Node>,
    pub(super) output: usize,
}

impl Edge {
    pub(super) fn form(&self) -> &Form {
        &self.node.outputs[self.output]
    }
}

/// What a tensor's gradient must look like.
pub(super) struct Form {
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub device: Device,
}

impl Form {
    fn of(tensor: &Tensor) -> Self {
        Self { shape: tensor.shape().to_vec(), dtype: tensor.dtype(), device: tensor.device() }
    }
}

pub(super) struct Node {
    /// Larger than that of every node that it depends on.
    pub number: u64,
    pub outputs: Vec<Form>,
    pub role: Mutex<Role>,
}

pub(super) enum Role {
    /// A tracked tensor, with the gradient that it has collected.
    Leaf(Option<Tensor>),
    /// An op, until its backward has run.
    Op(Option<Step>),
}

/// What one op's backward needs.
pub(super) struct Step {
    pub op: Arc<dyn Op>,
    pub stamps: Vec<Stamp>,
    /// For each input that needs a gradient, where that goes.
    pub edges: Vec<Option<Edge>>,
    pub saved: Vec<(Slot, Saved)>,
    /// Whether its backward waits for other ranks, and can run weight jobs meanwhile.
    pub communicates: bool,
}

impl Node {
    fn new(role: Role, outputs: Vec<Form>) -> Arc<Self> {
        Arc::new(Self { number: next_number(), outputs, role: Mutex::new(role) })
    }

    pub fn leaf(tensor: &Tensor) -> Edge {
        Edge { node: Self::new(Role::Leaf(None), vec![Form::of(tensor)]), output: 0 }
    }

    /// Sends the gradients of the floats among `outputs` to `step`.
    pub fn attach(step: Step, outputs: &mut [Tensor]) {
        let node = Self::new(Role::Op(Some(step)), outputs.iter().map(Form::of).collect());
        for (output, tensor) in outputs.iter_mut().enumerate() {
            if tensor.dtype().is_float() {
                tensor.edge = Some(Edge { node: Arc::clone(&node), output });
            }
        }
    }

    pub fn collected(&self) -> Option<Tensor> {
        match &*self.role.lock() {
            Role::Leaf(gradient) => gradient.clone(),
            Role::Op(_) => None,
        }
    }

    fn take_edges(&mut self) -> Vec<Option<Edge>> {
        match self.role.get_mut() {
            Role::Op(Some(step)) => std::mem::take(&mut step.edges),
            _ => Vec::new(),
        }
    }
}

impl Drop for Node {
    /// Unlinks a long chain in a loop, where dropping it link by link would overflow the stack.
    fn drop(&mut self) {
        let mut orphans = self.take_edges();
        while let Some(edge) = orphans.pop() {
            if let Some(mut node) = edge.and_then(|edge| Arc::into_inner(edge.node)) {
                orphans.append(&mut node.take_edges());
            }
        }
    }
}
