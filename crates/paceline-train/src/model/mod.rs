//! One rank's part of a language model: a decoder of any family, as [`ModelConfig`] describes it.

mod build;
mod weights;

use std::collections::BTreeMap;

use paceline::nn::{Block, Dropout, Embedding, Head, Layer, Module, Norm};
use paceline::pipeline::Stage;
use paceline::{Context, DType, Device, Error, Optimizer, Parameter, Result, Tensor, recompute};

pub use self::build::{Arithmetic, Structure};
pub use self::weights::WeightSource;
use crate::hf::{LogicalTensor, ModelConfig};
use crate::run_file::RecomputeSettings;

/// A parameter that this rank holds some or all of.
#[derive(Clone, Debug)]
pub struct Held {
    /// The whole parameter.
    pub tensor: LogicalTensor,
    /// This rank's part.
    pub parameter: Parameter,
    /// Its index among the whole model's parameters.
    pub slot: usize,
}

/// What comes before the first block.
struct Input {
    embedding: Embedding,
    positions: Option<Embedding>,
    dropout: Dropout,
}

/// What comes after the last block.
struct Output {
    norm: Norm,
    head: Head,
}

/// The stages of one pipeline rank, split as its tensor rank's are.
pub struct Model {
    config: ModelConfig,
    device: Device,
    dtype: DType,
    input: Option<Input>,
    /// Each stage's blocks, with their numbers in the whole model.
    stages: BTreeMap<Stage, Vec<(usize, Block)>>,
    output: Option<Output>,
    held: Vec<Held>,
}

/// The tokens of one micro-batch, each `[sequences, sequence length]`.
#[derive(Clone, Copy, Debug)]
pub struct Tokens<'a> {
    /// `[sequences, sequence length]`.
    pub shape: [usize; 2],
    /// What the model reads.
    pub inputs: &'a [i32],
    /// Each token's index in its document, where attention and positions restart with each.
    pub positions: Option<&'a [i32]>,
}

/// How one micro-batch passes through the model. None of it changes a result.
#[derive(Clone, Copy, Default)]
pub struct Pass<'a> {
    /// What the layers recompute.
    pub recompute: Option<&'a RecomputeSettings>,
    /// In a step's last micro-batch: reduces each layer's gradients once backward has passed it.
    pub reducer: Option<&'a Optimizer>,
}

impl Pass<'_> {
    /// Starts reducing these gradients when backward has passed `x`.
    fn entering(&self, x: Tensor, parameters: impl FnOnce() -> Vec<Parameter>) -> Result<Tensor> {
        let Some(optimizer) = self.reducer else { return Ok(x) };
        optimizer.reduce_after(&x, parameters())
    }
}

impl Model {
    /// The whole model's description.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of its activations.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// This rank's parameters, in the model's order.
    pub fn held(&self) -> &[Held] {
        &self.held
    }

    /// The residual stream before the first block.
    pub fn embed(&self, tokens: Tokens<'_>, context: &Context) -> Result<Tensor> {
        let Input { embedding, positions, dropout } =
            self.input.as_ref().ok_or_else(|| elsewhere("embedding"))?;
        let context = &mut context.fork(0);
        let mut x = embedding.forward(&self.ids(tokens.shape, tokens.inputs)?, context)?;
        if let Some(table) = positions {
            let [sequences, length] = tokens.shape;
            let counted = || (0..sequences).flat_map(|_| (0..).take(length)).collect();
            let positions = tokens.positions.map_or_else(counted, <[i32]>::to_vec);
            x = x.add(&table.forward(&self.ids(tokens.shape, &positions)?, context)?)?;
        }
        dropout.forward(&x, context)
    }

    /// The residual stream after the blocks of `stage`.
    pub fn run_blocks(
        &self,
        stage: Stage,
        mut x: Tensor,
        tokens: Tokens<'_>,
        pass: Pass<'_>,
        context: &Context,
    ) -> Result<Tensor> {
        let context = match tokens.positions {
            Some(positions) => context.with_documents(&self.device, tokens.shape, positions)?,
            None => context.clone(),
        };
        for (index, (layer, block)) in
            self.stages.get(&stage).ok_or_else(|| elsewhere("stage"))?.iter().enumerate()
        {
            let policy =
                pass.recompute.map(|settings| settings.layer(stage.0, index)).unwrap_or_default();
            let mut block = block.clone();
            (block.recompute.norms, block.recompute.activation) = (policy.norms, policy.activation);
            let input = pass.entering(x, || block.parameters())?;
            let run = || block.forward(&input, &mut context.fork(1 + *layer as u64));
            x = if policy.block { recompute(run) } else { run() }?;
        }
        Ok(x)
    }

    /// The sum of the tokens' losses. In training, backward will start from `gradient`.
    pub fn loss(
        &self,
        x: Tensor,
        targets: &[i32],
        gradient: f32,
        pass: Pass<'_>,
        context: &Context,
    ) -> Result<Tensor> {
        let Output { norm, head } = self.output.as_ref().ok_or_else(|| elsewhere("head"))?;
        let x = pass.entering(x, || [norm.parameters(), vec![head.weight().clone()]].concat())?;
        let normed = norm.forward(&x, &mut context.clone())?;
        drop(x);
        head.loss_expecting(normed, &self.ids([1, targets.len()], targets)?, gradient, context)
    }

    /// The logits of each token of the residual stream `x`.
    pub fn logits(&self, x: &Tensor) -> Result<Tensor> {
        let Output { norm, head } = self.output.as_ref().ok_or_else(|| elsewhere("head"))?;
        let context = &mut Context::evaluation();
        head.logits(&norm.forward(x, context)?, context)
    }

    fn ids(&self, shape: [usize; 2], ids: &[i32]) -> Result<Tensor> {
        Tensor::from_ids(&self.device, &shape, ids)
    }
}

fn elsewhere(part: &str) -> Error {
    Error::invalid("model", format!("the {part} is on another rank"))
}
