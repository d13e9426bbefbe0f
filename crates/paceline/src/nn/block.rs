//! The pre-norm transformer block.

use super::linear::Outputs;
use super::{
    Activation, Attention, AttentionConfig, Dropout, Init, Layer, Linear, Module, Norm, NormKind,
    Visitor,
};
use crate::tape::dropping_if;
use crate::{Context, Result, Tensor, ops};

/// What stands between the two linear layers of a block's MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mlp {
    /// An activation function.
    Plain(Activation),
    /// `silu(gate) * up`. The first layer's rows are all of the gate, then all of up.
    SwiGlu,
}

/// The shape and options of a [`Block`]. Start from [`Self::new`], and set what differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BlockConfig {
    /// The attention, whose width is the block's.
    pub attention: AttentionConfig,
    /// The kind of MLP. By default plain, with GELU.
    pub mlp: Mlp,
    /// The width within the MLP. By default four times the block's.
    pub mlp_width: usize,
    /// Whether the MLP's layers have biases, as by default.
    pub mlp_bias: bool,
    /// The kind of both norms. By default LayerNorm.
    pub norm: NormKind,
    /// The norms' epsilon. By default 1e-5.
    pub epsilon: f32,
    /// Dropout on what attention and the MLP add to the residual. By default none.
    pub dropout: f32,
}

impl BlockConfig {
    /// A block like GPT-2's, without dropout.
    pub fn new(width: usize, heads: usize) -> Self {
        Self {
            attention: AttentionConfig::new(width, heads),
            mlp: Mlp::Plain(Activation::Gelu),
            mlp_width: width.saturating_mul(4),
            mlp_bias: true,
            norm: NormKind::Layer,
            epsilon: 1e-5,
            dropout: 0.0,
        }
    }
}

/// Which cheap outputs a [`Block`] drops after use, and makes again from their inputs in backward.
/// To keep only the block's input, run it in [`recompute`](crate::recompute).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockRecompute {
    /// The outputs of both norms.
    pub norms: bool,
    /// The output of the activation function.
    pub activation: bool,
}

/// `h = x + attention(norm(x))`, then `h + mlp(norm(h))`, on `[batch, sequence, width]`.
///
/// ```
/// use paceline::nn::{Block, BlockConfig, Init, Layer, Mlp, NormKind};
/// use paceline::{Context, Device, Tensor};
///
/// let device = Device::cpu()?;
/// let mut config = BlockConfig::new(32, 4);
/// (config.norm, config.mlp, config.attention.kv_heads) = (NormKind::Rms, Mlp::SwiGlu, 2);
/// let mut block = Block::new(&mut Init::new(&device, 0), &config)?;
/// block.recompute.norms = true;
///
/// let x = Tensor::normal(&device, &[2, 10, 32], 1)?;
/// assert_eq!(block.forward(&x, &mut Context::training(0))?.shape(), x.shape());
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Block {
    /// What it recomputes. The results are the same whatever this is.
    pub recompute: BlockRecompute,
    attention_norm: Norm,
    attention: Attention,
    mlp_norm: Norm,
    up: Linear,
    mlp: Mlp,
    down: Linear,
    dropout: Dropout,
}

impl Block {
    /// A block with new weights.
    pub fn new(init: &mut Init, config: &BlockConfig) -> Result<Self> {
        let BlockConfig { mlp, mlp_width, mlp_bias, norm, epsilon, dropout, .. } = *config;
        Dropout::check(dropout)?;
        let width = config.attention.width;
        let sections = if mlp == Mlp::SwiGlu { 2 } else { 1 };
        Ok(Self {
            recompute: BlockRecompute::default(),
            attention_norm: Norm::new(init, norm, width, epsilon)?,
            attention: Attention::new(init, &config.attention)?,
            mlp_norm: Norm::new(init, norm, width, epsilon)?,
            up: {
                let share = init.share("block", mlp_width, "MLP units")?;
                Linear::computing(init, width, &Outputs::of_sections(sections, mlp_width, share))?
                    .biased(mlp_bias)
            },
            mlp,
            down: Linear::row(init, mlp_width, width)?.biased(mlp_bias),
            dropout: Dropout::new(dropout),
        })
    }

    /// Like [`Layer::forward`], with a mask as in [`Attention::forward_masked`].
    pub fn forward_masked(
        &self,
        input: &Tensor,
        mask: &Tensor,
        context: &mut Context,
    ) -> Result<Tensor> {
        self.run(input, Some(mask), context)
    }

    fn run(&self, input: &Tensor, mask: Option<&Tensor>, context: &mut Context) -> Result<Tensor> {
        let context = &mut context.advance();
        let norms = self.recompute.norms;
        let weight = self.attention_norm.weight();
        input.expect_input_of("block", weight)?;
        let x = input.to_dtype(weight.dtype())?;
        // With nothing between a product and its residual add, the product does the add as well.
        let adds_in_product = self.down.takes_residual() && !self.dropout.is_active(context);

        let normed = dropping_if(norms, || self.attention_norm.0.run(x.clone()))?;
        let mixed = self.attention.mix(normed, mask, context)?;
        let (x, normed) = if adds_in_product {
            let x = self.attention.out.project(mixed, Some(x), context)?;
            (x.clone(), dropping_if(norms, || self.mlp_norm.0.run(x))?)
        } else {
            let branch =
                self.dropout.apply(self.attention.out.project(mixed, None, context)?, context)?;
            self.mlp_norm.0.run_on_sum(x, branch, norms)?
        };

        if adds_in_product {
            self.run_mlp(normed, Some(x), context)
        } else {
            x.add(&self.dropout.apply(self.run_mlp(normed, None, context)?, context)?)
        }
    }

    fn run_mlp(
        &self,
        x: Tensor,
        residual: Option<Tensor>,
        context: &mut Context,
    ) -> Result<Tensor> {
        let drops_activation = self.recompute.activation;
        if self.mlp == Mlp::SwiGlu && self.up.gates_in_products(&self.down) {
            let gated = self.up.gate(x, drops_activation, context)?;
            return self.down.project_gated(gated, residual, context);
        }
        let wide = self.up.project(x, None, context)?;
        let hidden = dropping_if(drops_activation, || self.activate(wide, context))?;
        self.down.project(hidden, residual, context)
    }

    fn activate(&self, wide: Tensor, context: &mut Context) -> Result<Tensor> {
        match self.mlp {
            Mlp::Plain(function) => function.forward(&wide, context),
            Mlp::SwiGlu => ops::swiglu(wide, self.down.weight().is_fp8()),
        }
    }
}

impl Module for Block {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("attention_norm", &mut self.attention_norm);
        visitor.module("attention", &mut self.attention);
        visitor.module("mlp_norm", &mut self.mlp_norm);
        visitor.module("mlp.up", &mut self.up);
        visitor.module("mlp.down", &mut self.down);
    }
}

impl Layer for Block {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.run(input, None, context)
    }
}
