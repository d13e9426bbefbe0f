//! Weights that are computed on the host as they are read: drawn ones, and those with an adapter
//! merged in.

use std::collections::HashMap;
use std::ops::Range;

use paceline::nn::{Init, Lora};
use paceline::{Device, Tensor};
use paceline_files::{Error, Result};

use crate::weights::Draw;
use crate::{Architecture, LogicalTensor, TensorName, WeightSource};

/// A model's tensors by name, and a CPU to compute them on.
struct Host {
    architecture: Architecture,
    tensors: HashMap<String, LogicalTensor>,
    device: Device,
}

impl Host {
    fn new(architecture: &Architecture) -> Result<Self> {
        let tensors = architecture.tensors()?.into_iter().map(|it| (it.name.clone(), it)).collect();
        Ok(Self { architecture: architecture.clone(), tensors, device: Device::cpu()? })
    }

    fn tensor(&self, name: &str) -> Result<&LogicalTensor> {
        self.tensors.get(name).ok_or_else(|| Error::failure(format!("the model has no {name}")))
    }
}

/// The weights that [`Model::draw`](crate::Model::draw) gives.
pub struct Drawn {
    host: Host,
    seed: u64,
}

impl Drawn {
    /// Those of `architecture` for `seed`.
    pub fn new(architecture: &Architecture, seed: u64) -> Result<Self> {
        Ok(Self { host: Host::new(architecture)?, seed })
    }
}

impl WeightSource for Drawn {
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        let tensor = self.host.tensor(name)?;
        let mut init = Init::new(&self.host.device, 0).uninitialized();
        let parameter = init.parameter(&tensor.shape, tensor.initial)?;
        Draw::of(tensor, self.host.architecture.padding_row, self.seed).fill(&parameter)?;
        Ok(parameter.weights()?.narrow(0, rows)?.to_vec()?)
    }
}

/// A model's weights with its adapters added in `f32`: `W + scale * B A` for each pair.
pub struct Merged<S> {
    host: Host,
    source: S,
}

impl<S: WeightSource> Merged<S> {
    /// `source` has all of `architecture`'s tensors, the adapters too.
    pub fn new(architecture: &Architecture, source: S) -> Result<Self> {
        Ok(Self { host: Host::new(architecture)?, source })
    }

    fn matrix(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
        let shape = [rows.len(), self.host.tensor(name)?.columns()];
        Ok(Tensor::new(&self.host.device, &shape, &self.source.read(name, rows)?)?)
    }
}

impl<S: WeightSource> WeightSource for Merged<S> {
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        let (tensor, mut values) = (self.host.tensor(name)?, self.source.read(name, rows.clone())?);
        let adapter = self.host.architecture.adapter(tensor.place());
        let (Some(lora), Some(path)) = (adapter, name.strip_suffix(".weight")) else {
            return Ok(values);
        };
        let [a, b] = [TensorName::LORA_A, TensorName::LORA_B].map(|it| format!("{path}.{it}"));
        let mut first_of_b = 0;
        for (pair, adapted) in adapted_rows(tensor, lora).into_iter().enumerate() {
            let wanted = adapted.start.max(rows.start)..adapted.end.min(rows.end);
            if !wanted.is_empty() {
                let start = first_of_b + wanted.start - adapted.start;
                let left = self.matrix(&b, start..start + wanted.len())?;
                let right = self.matrix(&a, pair * lora.rank..(pair + 1) * lora.rank)?;
                let update = left.matmul(&right)?.scale(lora.scale)?;
                let place = &mut values[(wanted.start - rows.start) * tensor.columns()..];
                let place = &mut place[..update.len()];
                let weights = Tensor::new(&self.host.device, update.shape(), place)?;
                place.copy_from_slice(&weights.add(&update)?.to_vec()?);
            }
            first_of_b += adapted.len();
        }
        Ok(values)
    }
}

/// The rows of `weight` that each of its adapter's pairs adds to. A stack has a pair for each expert.
fn adapted_rows(weight: &LogicalTensor, lora: &Lora) -> Vec<Range<usize>> {
    let section = |&index: &usize| {
        let start = weight.sections[..index].iter().sum();
        start..start + weight.sections[index]
    };
    match &lora.sections {
        Some(indices) => indices.iter().map(section).collect(),
        None => {
            let height = weight.shape[0] / weight.experts;
            (0..weight.experts).map(|expert| expert * height..(expert + 1) * height).collect()
        }
    }
}
