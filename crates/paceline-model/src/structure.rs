//! A whole model with its cost, and how it is cut into stages.

use std::ops::Range;

use paceline::pipeline::{Stage, StageMap};
use paceline_files::{Error, Result};
use paceline_schedule::balance_layers;

use crate::slice::Cut;
use crate::{Architecture, LogicalTensor};

/// Forward and the two gradients each multiply and add once for a weight and a token.
const FLOPS_PER_WEIGHT: f64 = 6.0;

/// A model and how it is cut. It is the same on every rank.
#[derive(Clone, Debug)]
pub struct Structure {
    /// The model.
    pub architecture: Architecture,
    /// Its parameters, in order.
    pub tensors: Vec<LogicalTensor>,
    /// The most tokens in a sequence.
    pub sequence_length: usize,
    /// Which pipeline rank has which stage.
    pub stage_map: StageMap,
    /// The number of layers in each stage.
    pub balance: Vec<usize>,
    /// Whether norms and residuals are split by token over the tensor ranks.
    pub sequence_parallel: bool,
}

impl Structure {
    /// Cuts the model into stages of equal cost, without sequence parallelism.
    pub fn new(
        architecture: &Architecture,
        sequence_length: usize,
        stage_map: StageMap,
    ) -> Result<Self> {
        let mut structure =
            Self::with_balance(architecture, sequence_length, stage_map, Vec::new())?;
        // A look-up moves one row for each token, where a product does arithmetic with a matrix.
        let embedding = architecture.hidden as f64;
        let (layers, head) = (structure.layer_flops(), structure.head_flops());
        structure.balance =
            balance_layers(embedding, &layers, head, stage_map.stages()).map_err(Error::input)?;
        Ok(structure)
    }

    /// Like [`Self::new`], with `balance` layers in each stage.
    pub fn with_balance(
        architecture: &Architecture,
        sequence_length: usize,
        stage_map: StageMap,
        balance: Vec<usize>,
    ) -> Result<Self> {
        Ok(Self {
            architecture: architecture.clone(),
            tensors: architecture.tensors().map_err(Error::input)?,
            sequence_length,
            stage_map,
            balance,
            sequence_parallel: false,
        })
    }

    /// The layers of `stage`.
    pub fn layers(&self, stage: Stage) -> Range<usize> {
        self.cut().layers(stage)
    }

    /// The number of weights. A tied embedding counts once.
    pub fn parameters(&self) -> usize {
        self.tensors.iter().map(LogicalTensor::elements).sum()
    }

    /// The operations of forward and backward for one token. Recomputation does not count.
    pub fn flops_per_token(&self) -> f64 {
        self.layer_flops().iter().sum::<f64>() + self.head_flops()
    }

    pub(crate) fn cut(&self) -> Cut<'_> {
        Cut { stages: self.stage_map, balance: &self.balance }
    }

    fn layer_flops(&self) -> Vec<f64> {
        let layers = self.architecture.layers.iter();
        let mut flops: Vec<f64> = layers.map(|it| it.mixing_flops(self.sequence_length)).collect();
        for matrix in self.tensors.iter().filter(|tensor| tensor.shape.len() > 1) {
            if let Some(layer) = matrix.place().layer {
                flops[layer] += FLOPS_PER_WEIGHT * matrix.elements() as f64;
            }
        }
        flops
    }

    fn head_flops(&self) -> f64 {
        FLOPS_PER_WEIGHT * self.architecture.hidden as f64 * self.architecture.vocabulary as f64
    }
}
