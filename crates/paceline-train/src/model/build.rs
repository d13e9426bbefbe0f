//! From a model's description and a layout to one rank's layers.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use paceline::nn::{
    self, Block, BlockConfig, Dropout, Embedding, Head, Init, Module, NormKind, Rotary,
};
use paceline::pipeline::{Rank, Stage, StageMap};
use paceline::{DType, Device, Mesh, Parameter};
use paceline_device::Target;
use paceline_schedule::balance_layers;

use super::{Held, Input, Model, Output};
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
        let first = self.balance.iter().take(stage.0).sum();
        first..first + self.balance.get(stage.0).copied().unwrap_or(0)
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

    fn block_config(&self, device: &Device) -> Result<BlockConfig> {
        let config = &self.config;
        let mut block = BlockConfig::new(config.hidden, config.heads);
        block.mlp = match config.mlp {
            Mlp::SwiGlu => nn::Mlp::SwiGlu,
            Mlp::Plain(Activation::GeluTanh) => nn::Mlp::Plain(nn::Activation::GeluTanh),
            Mlp::Plain(Activation::Gelu) => nn::Mlp::Plain(nn::Activation::Gelu),
            Mlp::Plain(Activation::Relu) => nn::Mlp::Plain(nn::Activation::Relu),
        };
        (block.mlp_width, block.mlp_bias) = (config.ffn, config.biases.mlp);
        block.norm = match config.norm {
            Norm::Rms => NormKind::Rms,
            Norm::Layer => NormKind::Layer,
        };
        (block.epsilon, block.dropout) = (config.norm_epsilon, config.dropout.residual);

        let attention = &mut block.attention;
        (attention.kv_heads, attention.head_dim) = (config.kv_heads, config.head_dim);
        (attention.qkv_bias, attention.out_bias) = (config.biases.qkv, config.biases.out);
        attention.dropout = config.dropout.attention;
        attention.head_norm = config.qk_norm.then_some(config.norm_epsilon);
        if let Positions::Rotary(rotary) = config.positions {
            let frequencies = rotary.inverse_frequencies(config.head_dim);
            attention.rotary = Some(Rotary::new(device, &frequencies, self.sequence_length)?);
        }
        Ok(block)
    }
}

impl Model {
    /// This rank's layers, with their weights not yet set.
    pub fn new(
        structure: &Structure,
        arithmetic: Arithmetic,
        device: &Device,
        mesh: &Mesh,
    ) -> Result<Self> {
        let (config, map, rank) =
            (&structure.config, structure.stage_map, Rank(mesh.pipeline().rank()));
        let init = Init::new(device, 0).dtype(arithmetic.dtype).fp8(arithmetic.fp8).unset();
        let init = &mut match structure.sequence_parallel {
            true => init.sequence_parallel(mesh.tensor()),
            false => init.tensor_parallel(mesh.tensor()),
        };
        let table_init =
            &mut if config.tied { init.clone().tied_across(map) } else { init.clone() };
        let input = map.rank_of(map.first()) == rank;
        let input = input.then(|| Input::new(init, table_init, config)).transpose()?;

        let (mut stages, mut block) = (BTreeMap::new(), structure.block_config(device)?);
        for stage in map.stages_of(rank) {
            let blocks = structure.layers(stage).map(|layer| {
                block.attention.window = config.windows[layer];
                Ok((layer, Block::new(init, &block)?))
            });
            stages.insert(stage, blocks.collect::<Result<_>>()?);
        }

        let mut output = None;
        if map.rank_of(map.last()) == rank {
            let norm = nn::Norm::new(init, block.norm, config.hidden, block.epsilon)?;
            let head = match &input {
                Some(input) if config.tied => Head::tied(&input.embedding),
                _ => Head::new(table_init, config.vocabulary, config.hidden)?,
            };
            output = Some(Output { norm, head });
        }
        let (config, device, dtype) = (config.clone(), device.clone(), arithmetic.dtype);
        let model = Self { config, device, dtype, input, stages, output, held: Vec::new() };
        Ok(Self { held: model.list_held(), ..model })
    }

    /// Each parameter by the name of its logical tensor.
    fn by_name(&self) -> HashMap<String, Parameter> {
        let mut modules: Vec<(String, &dyn Module)> = Vec::new();
        if let Some(input) = &self.input {
            modules.push(("embedding".to_owned(), &input.embedding));
            modules.push(("positions".to_owned(), &input.positions));
        }
        for (layer, block) in self.stages.values().flatten() {
            modules.push((format!("blocks.{layer}"), block));
        }
        modules
            .extend(self.output.iter().map(|output| ("final_norm".to_owned(), &output.norm as _)));
        let mut all = HashMap::new();
        for (prefix, module) in modules {
            let entry = |(name, parameter)| (format!("{prefix}.{name}"), parameter);
            all.extend(module.named_parameters().into_iter().map(entry));
        }

        if let Some(output) = &self.output {
            let name = if self.config.tied { "embedding.weight" } else { "head.weight" };
            all.entry(name.to_owned()).or_insert(output.head.weight().clone());
        }
        all
    }

    fn list_held(&self) -> Vec<Held> {
        let mut by_name = self.by_name();
        let held = self.config.tensors().into_iter().enumerate().filter_map(|(slot, tensor)| {
            let parameter = by_name.remove(&tensor.name)?;
            debug_assert_eq!(parameter.placement().shape, tensor.shape);
            Some(Held { tensor, parameter, slot })
        });
        let held = held.collect();
        debug_assert!(by_name.is_empty(), "no logical tensor for {:?}", by_name.keys());
        held
    }
}

impl Input {
    fn new(init: &mut Init, table_init: &mut Init, config: &ModelConfig) -> Result<Self> {
        let embedding = Embedding::new(table_init, config.vocabulary, config.hidden)?;
        Ok(Self {
            embedding: config.padding_row.into_iter().fold(embedding, Embedding::with_padding_row),
            positions: match config.positions {
                Positions::Learned(count) => Some(Embedding::new(init, count, config.hidden)?),
                Positions::Rotary(_) => None,
            },
            dropout: Dropout::new(config.dropout.embedding),
        })
    }
}
