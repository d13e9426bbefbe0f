//! The language model. It knows nothing of files, families or run files.
//!
//! An [`Architecture`] describes it, and `decoder.rs` is its mathematics, from which its list of
//! parameters and its cost follow. A [`Model`] is the part of it that one rank holds.
//!
//! This crate is internal to the `paceline` command, and its items may change in any release.

mod architecture;
mod decoder;
mod memory;
mod name;
mod objective;
mod rotary;
mod slice;
mod sources;
mod structure;
mod tensors;
mod tuning;
mod weights;

use std::collections::{BTreeMap, HashMap};

use paceline::internal::{Loader, Managed, Offloader, Residence, deferred};
use paceline::nn::{Balance, BlockRecompute, Head, Init, Module, Storage};
use paceline::pipeline::{Rank, Stage};
use paceline::{
    Axis, Context, DType, Device, Error, Mesh, Optimizer, Parameter, Result, Tensor, recompute,
};
use paceline_device::random;

pub use self::architecture::{
    Architecture, LayerDescription, Mixer, Mlps, Multipliers, NormPlacement, Tuning,
};
use self::decoder::Output;
pub use self::memory::MemoryPolicy;
pub use self::name::TensorName;
pub use self::objective::{Dpo, NextToken, Objective, PairScore, Preference};
pub use self::rotary::{Rotary, RotaryScaling};
use self::slice::Slice;
pub use self::sources::{Drawn, Merged};
pub use self::structure::Structure;
pub use self::tensors::LogicalTensor;
pub use self::weights::{Chosen, WeightSource};

/// The number types that a model computes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    /// Of activations and working weights.
    pub dtype: DType,
    /// Whether the blocks' linear layers multiply in FP8.
    pub fp8: bool,
    /// How many of the first and of the last blocks do not, even then.
    pub without_fp8: [usize; 2],
}

/// What one layer recomputes. With `block`, the other two are false.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerPolicy {
    /// Everything, from the block's input.
    pub block: bool,
    /// The norms' outputs.
    pub norms: bool,
    /// The activation function's output.
    pub activation: bool,
}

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

/// The stages of one pipeline rank, split as its tensor rank's are.
pub struct Model {
    padding_row: Option<usize>,
    device: Device,
    dtype: DType,
    slice: Slice,
    held: Vec<Held>,
    /// For each of its layers that has experts.
    balances: BTreeMap<usize, Balance>,
    loader: Option<Loader>,
    offloads_activations: bool,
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

impl Tokens<'_> {
    fn ids(self, device: &Device, context: &Context) -> Result<Tensor> {
        self.own(self.inputs, device, context)
    }

    /// This rank's share of `all`, which has an id for each token.
    fn own(self, all: &[i32], device: &Device, context: &Context) -> Result<Tensor> {
        let own = context.own_tokens(all, 0);
        let shape = if own.len() == all.len() { self.shape } else { [1, own.len()] };
        Tensor::from_ids(device, &shape, &own)
    }

    /// Each token's index in its document, or else in its sequence.
    fn position_ids(self, device: &Device, context: &Context) -> Result<Tensor> {
        let [sequences, length] = self.shape;
        let counted = || (0..sequences).flat_map(|_| (0..).take(length)).collect();
        self.own(&self.positions.map_or_else(counted, <[i32]>::to_vec), device, context)
    }
}

/// How one micro-batch passes through the model.
#[derive(Clone, Copy, Default)]
pub struct Pass<'a> {
    /// What each layer of the stage recomputes. Those past its end recompute nothing.
    pub recompute: &'a [LayerPolicy],
    /// In a step's last micro-batch: reduces each layer's gradients once backward has passed it.
    pub reducer: Option<&'a Optimizer>,
    /// In training: the gradient of the balancing loss of one layer of experts on one sequence.
    pub balance_gradient: Option<f32>,
}

impl Pass<'_> {
    /// Starts reducing these gradients when backward has passed `x`.
    fn entering(&self, x: Tensor, parameters: impl FnOnce() -> Vec<Parameter>) -> Result<Tensor> {
        let Some(optimizer) = self.reducer else { return Ok(x) };
        optimizer.reduce_after(&x, parameters())
    }
}

impl Model {
    /// This rank's layers, with their weights not yet set. `storage` is for those that train.
    pub fn new(
        structure: &Structure,
        arithmetic: Arithmetic,
        storage: Storage,
        device: &Device,
        mesh: &Mesh,
    ) -> paceline_files::Result<Self> {
        Self::with_memory(structure, arithmetic, (storage, &MemoryPolicy::default()), device, mesh)
    }

    /// The same under a `policy`. A pass through such a model must be announced to its
    /// [loader](Self::loader), and all data ranks must then take the same passes.
    pub fn with_memory(
        structure: &Structure,
        arithmetic: Arithmetic,
        (storage, policy): (Storage, &MemoryPolicy),
        device: &Device,
        mesh: &Mesh,
    ) -> paceline_files::Result<Self> {
        let (Arithmetic { dtype, fp8, without_fp8 }, model) = (arithmetic, &structure.architecture);
        let init = Init::new(device, 0)
            .dtype(dtype)
            .fp8(fp8)
            .uninitialized()
            .expert_parallel(mesh.experts());
        let is_plain = policy.matrices == Residence::default();
        let init = if is_plain { init } else { deferred(init) };
        let init = match structure.sequence_parallel {
            true => init.sequence_parallel(mesh.tensor()),
            false => init.tensor_parallel(mesh.tensor()),
        };
        let place = (structure.cut(), Rank(mesh.pipeline().rank()));
        // The sizes that a layer refuses, such as too few MLP units for the ranks, are the user's.
        let slice = Slice::new(
            (init, without_fp8),
            storage,
            device,
            model,
            structure.sequence_length,
            place,
        )
        .map_err(|error| match error {
            Error::Invalid { .. } => paceline_files::Error::input(error),
            _ => error.into(),
        })?;

        let slots: HashMap<&String, usize> =
            structure.tensors.iter().map(|it| &it.name).zip(0..).collect();
        let find = |(name, parameter): (String, Parameter)| {
            let unlisted = || Error::invalid("model", format!("{name} is not among its tensors"));
            let slot = *slots.get(&name).ok_or_else(unlisted)?;
            Ok(Held { tensor: structure.tensors[slot].clone(), parameter, slot })
        };
        let mut held =
            slice.named_parameters().into_iter().map(find).collect::<Result<Vec<_>>>()?;
        held.sort_by_key(|held| held.slot);
        if !is_plain {
            policy.settle(&held, mesh)?;
        }
        let balance = |&(layer, _): &(usize, _)| {
            let experts = model.layers[layer].mlp.experts()?.experts;
            Some(Balance::new(device, experts).map(|balance| (layer, balance)))
        };
        let balances =
            slice.stages.values().flatten().filter_map(balance).collect::<Result<_>>()?;
        Ok(Self {
            padding_row: model.padding_row,
            device: device.clone(),
            dtype,
            loader: (!is_plain).then(|| Loader::new(&memory::units(&slice, model.layers.len()))),
            offloads_activations: policy.offloads_activations,
            slice,
            held,
            balances,
        })
    }

    /// What brings its weights to the device, if any are kept elsewhere or in another form.
    pub fn loader(&self) -> Option<&Loader> {
        self.loader.as_ref()
    }

    /// Makes the random roundings of compact state those of `step` in a run with `seed`.
    pub fn round_for(&self, seed: u64, step: u64) {
        let key = random::derive(random::derive_named(seed, "rounding"), step);
        for Held { parameter, slot, .. } in self.trained() {
            let is_tied = parameter.replicated_over().contains(&Axis::Pipeline);
            let is_copy = is_tied && self.slice.input.is_none();
            parameter.round_with(random::derive(key, *slot as u64), is_copy);
        }
    }

    /// What each of its layers of experts has added up in training, by the layer's number.
    pub fn balances(&self) -> &BTreeMap<usize, Balance> {
        &self.balances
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

    /// Those of them that train, which are an optimizer's members.
    pub fn trained(&self) -> impl Iterator<Item = &Held> {
        self.held.iter().filter(|held| held.parameter.is_trainable())
    }

    /// The residual stream before the first block.
    pub fn embed(&self, tokens: Tokens<'_>, context: &Context) -> Result<Tensor> {
        let input = self.slice.input.as_ref().ok_or_else(|| elsewhere("embedding"))?;
        input.forward(tokens, &mut context.fork(0))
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
        let blocks = self.slice.stages.get(&stage).ok_or_else(|| elsewhere("stage"))?;
        let mut offloader = Offloader::default();
        for (index, (layer, block)) in blocks.iter().enumerate() {
            let policy = pass.recompute.get(index).copied().unwrap_or_default();
            let mut cheap = BlockRecompute::default();
            (cheap.norms, cheap.activation) = (policy.norms, policy.activation);
            let context = &mut context.fork(1 + *layer as u64).advance().recomputing(cheap);
            if let Some((balance, gradient)) = self.balances.get(layer).zip(pass.balance_gradient) {
                *context = context.balancing(balance, gradient);
            }
            let input = pass.entering(x, || block.parameters())?;
            let input = if self.offloads_activations { offloader.offload(input)? } else { input };
            let mut run = || block.forward(&input, context);
            x = if policy.block { recompute(run) } else { run() }?;
        }
        offloader.finish().map(|()| x)
    }

    /// The last hidden states: the final norm of the residual stream `x`.
    pub fn hidden(&self, x: Tensor, pass: Pass<'_>, context: &Context) -> Result<Tensor> {
        let output = self.output()?;
        output.forward(&pass.entering(x, || output.parameters())?, &mut context.clone())
    }

    /// What maps the last hidden states to the vocabulary.
    pub fn head(&self) -> Result<&Head> {
        Ok(&self.output()?.head)
    }

    /// The logits of each token of the residual stream `x`.
    pub fn logits(&self, x: &Tensor) -> Result<Tensor> {
        let context = &mut Context::evaluation();
        self.head()?.logits(&self.hidden(x.clone(), Pass::default(), context)?, context)
    }

    fn output(&self) -> Result<&Output> {
        self.slice.output.as_ref().ok_or_else(|| elsewhere("head"))
    }
}

fn elsewhere(part: &str) -> Error {
    Error::invalid("model", format!("the {part} is on another rank"))
}
