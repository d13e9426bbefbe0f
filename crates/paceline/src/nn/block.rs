//! The pre-norm transformer block.

use super::{
    Activation, Attention, AttentionConfig, BlockRecompute, Dropout, FeedForward,
    FeedForwardConfig, Init, Layer, Mlp, Module, Norm, NormKind, Residual, SubLayer, Visitor,
};
use crate::{Context, Result, Tensor};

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

/// `h = x + attention(norm(x))`, then `h + mlp(norm(h))`, on `[batch, sequence, width]`.
///
/// It is two [`SubLayer`]s, and any other block that is made of those is as fast.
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
    attention: SubLayer<Attention>,
    mlp: SubLayer<FeedForward>,
}

impl Block {
    /// A block with new weights.
    pub fn new(init: &mut Init, config: &BlockConfig) -> Result<Self> {
        let BlockConfig { mlp: kind, mlp_width, mlp_bias, norm, epsilon, dropout, .. } = *config;
        Dropout::check(dropout)?;
        let width = config.attention.width;
        let mlp = FeedForwardConfig { width, inner_width: mlp_width, kind, bias: mlp_bias };
        let norm = |init: &mut Init| Norm::new(init, norm, width, epsilon);
        let attention = SubLayer::new(norm(init)?, Attention::new(init, &config.attention)?);
        let mlp = SubLayer::new(norm(init)?, FeedForward::new(init, &mlp)?);
        Ok(Self {
            recompute: BlockRecompute::default(),
            attention: attention.dropout(dropout),
            mlp: mlp.dropout(dropout),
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
        self.attention.norm().map_or(Ok(()), |norm| norm.weight().expect_input("block", input))?;
        let context = &mut context.advance().recomputing(self.recompute);
        let h =
            self.attention.add_with(Residual::new(input), context, |attention, x, context| {
                attention.masked_branch(x, mask, context)
            })?;
        self.mlp.add_to(h, context)?.into_tensor()
    }
}

impl Module for Block {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.attention.visit_as("attention", visitor);
        self.mlp.visit_as("mlp", visitor);
    }
}

impl Layer for Block {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.run(input, None, context)
    }
}
