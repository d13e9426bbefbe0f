//! From a model's description and a layout to one rank's layers.

use std::collections::HashMap;
use std::ops::Range;

use paceline::nn::{self, AttentionConfig, FeedForwardConfig, Init, Module, NormKind, Storage};
use paceline::pipeline::{Rank, Stage, StageMap};
use paceline::{DType, Device, Mesh};
use paceline_device::Target;
use paceline_schedule::balance_layers;

use super::{Architecture, Cut, Held, LayerDescription, Model, Slice};
use crate::hf::{Activation, Mlp, ModelConfig, Norm, Positions};
use crate::run_file::{ParallelSettings, Precision};
use crate::{Error, Result};

/// The number types that a model computes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    /// Of activations and working weights.
    pub dtype: DType,
    /// Whether the blocks' linear layers multiply in FP8.
    pub fp8: bool,
}

impl Arithmetic {
    /// What `precision` means on `device`, which must be able to do it.
    pub fn of(precision: Precision, device: &Device) -> Result<Self> {
        let info = device.raw().info();
        let dtype = match (precision, info.target) {
            (Precision::F32, _) | (Precision::Auto, Target::Cpu) => DType::F32,
            (Precision::F16, _) => DType::F16,
            (Precision::Bf16 | Precision::Fp8 | Precision::Auto, _) => DType::BF16,
        };
        let fp8 = precision == Precision::Fp8;
        if fp8 && !info.fp8 {
            return Err(Error::input(format!(
                "train.precision = \"fp8\" needs a GPU of compute capability 8.9 or later, which the {} is not; use \"bf16\"",
                info.name
            )));
        }
        Ok(Self { dtype, fp8 })
    }
}

/// A model and how it is cut. It is the same on every rank.
#[derive(Clone, Debug)]
pub struct Structure {
    /// The model.
    pub config: ModelConfig,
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
    /// Cuts the model as `parallel` says, or else into stages of equal cost.
    pub fn new(
        config: ModelConfig,
        sequence_length: usize,
        parallel: &ParallelSettings,
    ) -> Result<Self> {
        let stage_map = parallel.stage_map().map_err(Error::input)?;
        let mut structure = Self {
            config,
            sequence_length,
            stage_map,
            balance: Vec::new(),
            sequence_parallel: parallel.sequence,
        };
        structure.balance = match &parallel.balance {
            Some(counts) => counts.clone(),
            None => {
                // A look-up moves one row for each token, where a product does arithmetic with a matrix.
                let embedding = structure.config.hidden as f64;
                balance_layers(
                    embedding,
                    &structure.layer_flops(),
                    structure.head_flops(),
                    stage_map.stages(),
                )
                .map_err(Error::input)?
            }
        };
        Ok(structure)
    }

    /// The layers of `stage`.
    pub fn layers(&self, stage: Stage) -> Range<usize> {
        self.cut().layers(stage)
    }

    /// The operations of forward and backward for one token. Causal attention counts only the keys
    /// that it sees, and recomputation does not count.
    pub fn flops_per_token(&self) -> f64 {
        self.layer_flops().iter().sum::<f64>() + self.head_flops()
    }

    fn layer_flops(&self) -> Vec<f64> {
        let ModelConfig { hidden, heads, kv_heads, head_dim, ffn, mlp, .. } = self.config;
        let mlp_matrices = if mlp == Mlp::SwiGlu { 3.0 } else { 2.0 };
        let weights = hidden as f64
            * (2.0 * ((heads + kv_heads) * head_dim) as f64 + mlp_matrices * ffn as f64);
        let length = self.sequence_length as f64;
        let layer = |window: &Option<usize>| {
            let reach = window.map_or(length, |tokens| length.min(tokens as f64));
            let mean_keys = reach * (1.0 - reach / length / 2.0);
            6.0 * (weights + 2.0 * mean_keys * (heads * head_dim) as f64)
        };
        self.config.windows.iter().map(layer).collect()
    }

    fn head_flops(&self) -> f64 {
        6.0 * self.config.hidden as f64 * self.config.vocabulary as f64
    }

    fn cut(&self) -> Cut<'_> {
        Cut { stages: self.stage_map, balance: &self.balance }
    }
}

fn architecture(config: &ModelConfig) -> Architecture {
    let kind = match config.mlp {
        Mlp::SwiGlu => nn::Mlp::SwiGlu,
        Mlp::Plain(Activation::GeluTanh) => nn::Mlp::Plain(nn::Activation::GeluTanh),
        Mlp::Plain(Activation::Gelu) => nn::Mlp::Plain(nn::Activation::Gelu),
        Mlp::Plain(Activation::Relu) => nn::Mlp::Plain(nn::Activation::Relu),
    };
    let mut mlp = FeedForwardConfig::new(config.hidden, config.ffn, kind);
    mlp.bias = config.biases.mlp;
    let mut attention = AttentionConfig::new(config.hidden, config.heads);
    (attention.kv_heads, attention.head_dim) = (config.kv_heads, config.head_dim);
    (attention.qkv_bias, attention.out_bias) = (config.biases.qkv, config.biases.out);
    attention.dropout = config.dropout.attention;
    attention.head_norm = config.qk_norm.then_some(config.norm_epsilon);
    let (rotary_frequencies, learned_positions) = match config.positions {
        Positions::Rotary(rotary) => {
            (Some(rotary.inverse_frequencies(config.head_dim).into()), None)
        }
        Positions::Learned(rows) => (None, Some(rows)),
    };
    let plain =
        LayerDescription { attention, rotary_frequencies, mlp, dropout: config.dropout.residual };
    let layer = |&window: &Option<usize>| {
        let mut layer = plain.clone();
        layer.attention.window = window;
        layer
    };
    Architecture {
        vocabulary: config.vocabulary,
        hidden: config.hidden,
        padding_row: config.padding_row,
        learned_positions,
        embedding_dropout: config.dropout.embedding,
        norm: match config.norm {
            Norm::Rms => NormKind::Rms,
            Norm::Layer => NormKind::Layer,
        },
        norm_epsilon: config.norm_epsilon,
        layers: config.windows.iter().map(layer).collect(),
        tied: config.tied,
    }
}

impl Model {
    /// This rank's layers, with their weights not yet set.
    pub fn new(
        structure: &Structure,
        arithmetic: Arithmetic,
        storage: Storage,
        device: &Device,
        mesh: &Mesh,
    ) -> Result<Self> {
        let init = Init::new(device, 0).dtype(arithmetic.dtype).fp8(arithmetic.fp8);
        let init = init.storage(storage).uninitialized();
        let init = &mut match structure.sequence_parallel {
            true => init.sequence_parallel(mesh.tensor()),
            false => init.tensor_parallel(mesh.tensor()),
        };
        let (config, place) = (&structure.config, (structure.cut(), Rank(mesh.pipeline().rank())));
        // The sizes that a layer refuses, such as too few MLP units for the ranks, are the user's.
        let refusal = |error| match error {
            paceline::Error::Invalid { .. } => Error::input(error),
            _ => error.into(),
        };
        let slice =
            Slice::new(init, device, &architecture(config), structure.sequence_length, place)
                .map_err(refusal)?;
        let mut by_name: HashMap<_, _> = slice.named_parameters().into_iter().collect();
        let held = config.tensors().into_iter().enumerate().filter_map(|(slot, tensor)| {
            Some(Held { parameter: by_name.remove(&tensor.name)?, tensor, slot })
        });
        let (held, dtype) = (held.collect(), arithmetic.dtype);
        if let Some(name) = by_name.keys().next() {
            return Err(Error::failure(format!("the model's config does not list {name}")));
        }
        Ok(Self { config: config.clone(), device: device.clone(), dtype, slice, held })
    }
}
