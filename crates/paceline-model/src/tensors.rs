//! A model's parameters, found by building the model on a device that has no storage.

use paceline::nn::{Init, Module, Start, Storage};
use paceline::pipeline::{Rank, Schedule};
use paceline::{DType, Device, Parameter};
use paceline_device::{Dry, Info, Target};

use crate::Architecture;
use crate::slice::{Cut, Slice};

/// One whole parameter, as a single device holds it: row-major, and `[out, in]` if a matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct LogicalTensor {
    /// Such as `blocks.3.attention.qkv.weight`.
    pub name: String,
    /// One dimension or two. The first counts the rows.
    pub shape: Vec<usize>,
    /// The rows of each matrix that is merged in it, such as queries, keys and values.
    pub sections: Vec<usize>,
    /// How transformers fills a fresh one; but see [`Architecture::padding_row`].
    pub initial: Start,
}

/// The parts of a [`LogicalTensor`]'s name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorName<'a> {
    /// Its block, if it is in one.
    pub layer: Option<usize>,
    /// Its module within the block or the model, such as `attention.qkv`.
    pub module: &'a str,
    /// Such as `weight` or `bias`.
    pub ending: &'a str,
}

impl<'a> TensorName<'a> {
    /// The module that holds the table of tokens, and in a tied model the head too.
    pub const EMBEDDING: &'static str = "embedding";
    /// The module of a head that has weights of its own.
    pub const HEAD: &'static str = "head";

    fn of(name: &'a str) -> Self {
        let in_block = name.strip_prefix("blocks.").and_then(|rest| rest.split_once('.'));
        let (layer, rest) =
            in_block.map_or((None, name), |(layer, rest)| (layer.parse().ok(), rest));
        let (module, ending) = rest.rsplit_once('.').unwrap_or(("", rest));
        Self { layer, module, ending }
    }
}

impl LogicalTensor {
    /// Its name in parts.
    pub fn place(&self) -> TensorName<'_> {
        TensorName::of(&self.name)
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
        let init = Init::new(&device, 0).dtype(DType::BF16).storage(Storage::Frozen);
        // Rotary angles are no parameters, and would only take time.
        let mut model = self.clone();
        model.layers.iter_mut().for_each(|layer| layer.rotary = None);
        let stages =
            Schedule::GPipe.stage_map(1, 1).map_err(|it| paceline::Error::invalid("model", it))?;
        let place = (Cut { stages, balance: &[self.layers.len()] }, Rank(0));
        let whole = Slice::new(&mut init.uninitialized(), &device, &model, 0, place)?;
        let tensor = |(name, parameter): (String, Parameter)| LogicalTensor {
            initial: self.initial(TensorName::of(&name), parameter.shape()),
            shape: parameter.shape().to_vec(),
            sections: parameter.placement().sections.clone(),
            name,
        };
        Ok(whole.named_parameters().into_iter().map(tensor).collect())
    }

    fn initial(&self, name: TensorName<'_>, shape: &[usize]) -> Start {
        match (name.module, name.ending, shape) {
            (_, "bias", _) => Start::Constant(0.0),
            (_, _, [_]) => Start::Constant(1.0),
            ("attention.out" | "mlp.down", ..) => Start::Normal(self.initial_residual_deviation),
            _ => Start::Normal(self.initial_deviation),
        }
    }
}
