//! A model's parameters, found by building the model on a device that has no storage.

use paceline::nn::{ExpertsConfig, Init, Module, NormKind, Start, Storage};
use paceline::pipeline::{Rank, Schedule};
use paceline::{DType, Device, Parameter};
use paceline_device::{Dry, Info, Target};

use crate::slice::{Cut, Slice};
use crate::{Architecture, TensorName};

/// One whole parameter, as a single device holds it: row-major, and `[out, in]` if a matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct LogicalTensor {
    /// Such as `blocks.3.attention.qkv.weight`.
    pub name: String,
    /// One dimension or two. The first counts the rows.
    pub shape: Vec<usize>,
    /// The rows of each matrix that is merged in it, such as queries, keys and values.
    pub sections: Vec<usize>,
    /// The experts whose matrices lie in it one below the other, or else 1.
    pub experts: usize,
    /// How transformers or PEFT fills a fresh one; but see [`Architecture::padding_row`].
    pub initial: Start,
    /// Whether training changes it.
    pub trained: bool,
}

impl LogicalTensor {
    /// Its name in parts.
    pub fn place(&self) -> TensorName<'_> {
        TensorName::of(&self.name)
    }

    /// Its name without the ending, such as `blocks.3.attention.qkv`.
    pub fn path(&self) -> &str {
        self.name.rsplit_once('.').map_or("", |(path, _)| path)
    }

    /// Whether it is the weight of a linear layer, of an adapter or of an embedding.
    pub fn is_matrix(&self) -> bool {
        self.shape.len() == 2 && self.place().module != TensorName::CONVOLUTION
    }

    /// Whether it is the weight of a block's linear layer or experts, and not of what routes tokens.
    pub fn is_block_matrix(&self) -> bool {
        let place = self.place();
        let routes = [TensorName::ROUTER, "mlp.shared_gate"].contains(&place.module);
        self.is_matrix() && place.layer.is_some() && !place.is_adapter() && !routes
    }

    /// The number of values.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number of values in a row, which is 1 for a vector.
    pub fn columns(&self) -> usize {
        self.shape.get(1).copied().unwrap_or(1)
    }
}

impl Architecture {
    /// Every parameter that the model has, in its order. A tied embedding comes once.
    pub fn tensors(&self) -> paceline::Result<Vec<LogicalTensor>> {
        let info = Info {
            label: "the model".to_owned(),
            name: String::new(),
            target: Target::Cpu,
            capacity: usize::MAX / 2,
            deterministic: true,
            fp8: false,
        };
        let backend = Dry { info, workspace_rule: paceline_device::cpu::workspace_bytes };
        let device = Device::from_raw(paceline_device::Device::new(backend));
        let init = Init::new(&device, 0).dtype(DType::BF16).uninitialized();
        // Rotary angles are no parameters, and would only take time.
        let mut model = self.clone();
        model.layers.iter_mut().for_each(|layer| layer.rotary = None);
        let stages =
            Schedule::GPipe.stage_map(1, 1).map_err(|it| paceline::Error::invalid("model", it))?;
        let place = (Cut { stages, balance: &[self.layers.len()] }, Rank(0));
        let whole = Slice::new((init, [0; 2]), Storage::Frozen, &device, &model, 0, place)?;
        let tensor = |(name, parameter): (String, Parameter)| LogicalTensor {
            initial: self.initial(TensorName::of(&name), parameter.shape()),
            shape: parameter.shape().to_vec(),
            sections: parameter.placement().sections.clone(),
            experts: self.stacked(TensorName::of(&name)).map_or(1, |it| it.experts),
            trained: self.trains(TensorName::of(&name)),
            name,
        };
        Ok(whole.named_parameters().into_iter().map(tensor).collect())
    }

    /// The experts whose matrices the parameter `name` holds, if it is a stack of them.
    pub(crate) fn stacked(&self, name: TensorName<'_>) -> Option<&ExpertsConfig> {
        self.layers[name.layer.filter(|_| name.is_stack())?].mlp.experts()
    }

    fn initial(&self, name: TensorName<'_>, shape: &[usize]) -> Start {
        match (name.module, name.ending, shape) {
            (_, "bias" | TensorName::LORA_B, _) => Start::Constant(0.0),
            (_, TensorName::LORA_A, &[_, inputs]) => Start::Uniform((inputs as f32).sqrt().recip()),
            (_, "A_log", _) => Start::LogOfUniform(0.01, 16.0),
            (_, "dt_bias", _) | ("delta.norm", ..) => Start::Constant(1.0),
            (_, _, [_]) if self.norm == NormKind::ZeroCenteredRms => Start::Constant(0.0),
            (_, _, [_]) => Start::Constant(1.0),
            (
                "attention.out" | "delta.out" | "mlp.down" | "mlp.experts.down" | "mlp.shared.down",
                ..,
            ) => Start::Normal(self.initial_residual_deviation),
            _ => Start::Normal(self.initial_deviation),
        }
    }
}
