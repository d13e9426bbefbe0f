//! A whole model with its cost, and how it is cut into stages.

use std::ops::Range;

use paceline::pipeline::{Stage, StageMap};
use paceline_files::{Error, Result};
use paceline_schedule::balance_layers;

use crate::slice::Cut;
use crate::{Architecture, LayerDescription, LogicalTensor, TensorName};

/// Forward and the two gradients each multiply and add once for a weight and a token.
const FLOPS_PER_PRODUCT: f64 = 2.0;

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
        let (mut layers, head) =
            (structure.layer_flops(&[sequence_length]), structure.head_flops());
        layers.iter_mut().for_each(|flops| *flops /= sequence_length as f64);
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

    /// Whether a weight trains in `stage` or before it, so that its output needs a gradient.
    pub fn needs_gradient_after(&self, stage: Stage) -> bool {
        self.first_trained_layer() < Some(self.layers(stage).end)
    }

    /// The number of weights, the adapters' included. A tied embedding counts once.
    pub fn parameters(&self) -> usize {
        self.tensors.iter().map(LogicalTensor::elements).sum()
    }

    /// How many of them train.
    pub fn trained_parameters(&self) -> usize {
        self.tensors.iter().filter(|tensor| tensor.trained).map(LogicalTensor::elements).sum()
    }

    /// The operations of forward and backward on documents of these `lengths`, which have that many
    /// `targets`. Recomputation does not count, and neither does what masks and frozen weights spare.
    pub fn flops(&self, lengths: &[usize], targets: usize) -> f64 {
        self.layer_flops(lengths).iter().sum::<f64>() + targets as f64 * self.head_flops()
    }

    pub(crate) fn cut(&self) -> Cut<'_> {
        Cut { stages: self.stage_map, balance: &self.balance }
    }

    /// Each layer's, for documents of these `lengths`.
    fn layer_flops(&self, lengths: &[usize]) -> Vec<f64> {
        let tokens = lengths.iter().sum::<usize>() as f64;
        let first_trained = self.first_trained_layer();
        let has_backward = |layer: usize| first_trained <= Some(layer);
        let mixing = |(index, layer): (usize, &LayerDescription)| {
            let passes = if has_backward(index) { 3.0 } else { 1.0 };
            passes * lengths.iter().map(|&it| it as f64 * layer.mixer.flops(it)).sum::<f64>()
        };
        let mut flops: Vec<f64> = self.architecture.layers.iter().enumerate().map(mixing).collect();
        for matrix in self.tensors.iter().filter(|tensor| tensor.is_matrix()) {
            if let Some(layer) = matrix.place().layer {
                let experts = self.architecture.stacked(matrix.place());
                let share = experts.map_or(1.0, |it| it.top_k as f64 / it.experts as f64);
                flops[layer] += share * tokens * product_flops(matrix, has_backward(layer));
            }
        }
        flops
    }

    /// For one target.
    fn head_flops(&self) -> f64 {
        let module = if self.architecture.tied { TensorName::EMBEDDING } else { TensorName::HEAD };
        let head = self.tensors.iter().find(|tensor| tensor.place().module == module);
        head.map_or(0.0, |head| product_flops(head, true))
    }

    /// The block at which backward ends. It is `None` if that is before the first, at an embedding,
    /// and the number of blocks if it is after the last.
    fn first_trained_layer(&self) -> Option<usize> {
        let inputs =
            self.tensors.iter().take_while(|tensor| tensor.place().layer.is_none()).count();
        let first = self.tensors.iter().position(|tensor| tensor.trained);
        let layer = first.and_then(|index| self.tensors[index].place().layer);
        first.is_none_or(|it| it >= inputs).then(|| layer.unwrap_or(self.architecture.layers.len()))
    }
}

/// What one token costs in the products with `matrix`.
fn product_flops(matrix: &LogicalTensor, has_input_gradient: bool) -> f64 {
    let products = 1 + u8::from(has_input_gradient) + u8::from(matrix.trained);
    FLOPS_PER_PRODUCT * f64::from(products) * matrix.elements() as f64
}
