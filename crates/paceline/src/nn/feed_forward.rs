//! The MLP of a transformer block.

use paceline_device::kernel::Gating;

use super::linear::OutputRows;
use super::{Activation, Branch, Init, Layer, Linear, Module, Visitor};
use crate::tensor::tape::dropping_if;
use crate::{Context, Result, Tensor, ops};

/// What stands between the two linear layers of an MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mlp {
    /// An activation function.
    Plain(Activation),
    /// `silu(gate) * up`. The first layer's rows are all of the gate, then all of up.
    SwiGlu,
    /// The same with GELU by tanh in place of SiLU.
    GeGlu,
}

impl Mlp {
    fn gating(self) -> Option<Gating> {
        match self {
            Self::Plain(_) => None,
            Self::SwiGlu => Some(Gating::Silu),
            Self::GeGlu => Some(Gating::GeluTanh),
        }
    }
}

/// The shape and options of a [`FeedForward`]. Start from [`Self::new`], and set what differs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FeedForwardConfig {
    /// The last axis of the input and the output.
    pub width: usize,
    /// The width between the two linear layers.
    pub inner_width: usize,
    /// What stands between them.
    pub kind: Mlp,
    /// Whether they have biases, as by default.
    pub bias: bool,
}

impl FeedForwardConfig {
    /// An MLP with biases.
    pub fn new(width: usize, inner_width: usize, kind: Mlp) -> Self {
        Self { width, inner_width, kind, bias: true }
    }
}

/// `down(activation(up(x)))` over the last axis. Tensor ranks split its inner width.
#[derive(Clone, Debug)]
pub struct FeedForward {
    up: Linear,
    kind: Mlp,
    down: Linear,
}

impl FeedForward {
    /// A layer with new weights.
    pub fn new(init: &mut Init, config: &FeedForwardConfig) -> Result<Self> {
        let FeedForwardConfig { width, inner_width, kind, bias } = *config;
        let sections = if kind.gating().is_some() { 2 } else { 1 };
        let share = init.share("mlp", inner_width, "MLP units")?;
        let outputs = OutputRows::of_sections(sections, inner_width, share);
        let up = Linear::computing(init, width, &outputs)?.biased(bias);
        Ok(Self { up, kind, down: Linear::row(init, inner_width, width)?.biased(bias) })
    }

    fn at_once(&self, input: Tensor, context: &mut Context) -> Result<Branch> {
        self.up.renew_masks(context);
        if let Some(gating) = self.kind.gating().filter(|_| self.up.gates_in_products(&self.down)) {
            if self.up.gates_in_fp8(&self.down) {
                return Ok(Branch::gated_fp8(
                    &self.down,
                    self.up.gate_fp8(gating, input, context)?,
                ));
            }
            let gated = self.up.gate(gating, input, context)?;
            self.down.renew_masks(context);
            return Ok(Branch::gated(&self.down, gated));
        }
        let wide = self.up.project(input, None, context)?;
        self.down.branch(self.activate(wide, context)?, context)
    }

    fn activate(&self, wide: Tensor, context: &mut Context) -> Result<Tensor> {
        let gating = match self.kind {
            Mlp::Plain(function) => return function.forward(&wide, context),
            Mlp::SwiGlu => Gating::Silu,
            Mlp::GeGlu => Gating::GeluTanh,
        };
        let finds_amax = self.down.weight().is_fp8();
        dropping_if(context.recompute.activation, || ops::swiglu(gating, wide, finds_amax))
    }
}

impl Module for FeedForward {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("up", &mut self.up);
        visitor.module("down", &mut self.down);
    }
}

impl Layer for FeedForward {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.branch(input.clone(), context)?.into_tensor(context)
    }

    fn branch(&self, input: Tensor, context: &mut Context) -> Result<Branch> {
        // Masks, and the shares of sequence parallelism, are those of whole sequences.
        let can_tile =
            context.split.is_none() && !self.up.has_dropout() && !self.down.has_dropout();
        let (Some(tile), &[_, length, _]) = (context.mlp_tile.filter(|_| can_tile), input.shape())
        else {
            return self.at_once(input, context);
        };
        // Backward then recomputes one tile's wide tensors at a time.
        let of_tile = |start: usize| {
            let cut = || input.narrow(1, start..length.min(start + tile));
            self.at_once(dropping_if(input.is_dropped(), cut)?, context)?.into_tensor(context)
        };
        let tiles = (0..length).step_by(tile).map(of_tile).collect::<Result<Vec<_>>>()?;
        Tensor::concatenate(&tiles, 1).map(Branch::from)
    }
}
