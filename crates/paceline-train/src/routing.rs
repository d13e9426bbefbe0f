//! What the routers of a model's experts did in a step.

use std::collections::BTreeMap;

use paceline::Mesh;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::model::Model;
use crate::ranks::from_all;
use crate::record::Routing;

/// By layer: the summed balancing loss as the bits of an `f32`, and each expert's tokens.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Loads(BTreeMap<usize, (u32, Vec<u64>)>);

impl Loads {
    /// What this rank's layers have added up since the last call. Tensor and context ranks all find
    /// the same, so only the first of them counts it.
    pub fn take(model: &Model, mesh: &Mesh) -> Result<Self> {
        let counts = mesh.tensor().rank() == 0 && mesh.context().rank() == 0;
        let mut layers = BTreeMap::new();
        for (&layer, balance) in model.balances() {
            let (loss, tokens) = balance.take()?;
            layers.extend(counts.then_some((layer, (loss.to_bits(), tokens))));
        }
        Ok(Self(layers))
    }

    /// The figures of a step of so many `sequences`. Every rank calls it.
    pub fn over_ranks(&self, mesh: &Mesh, sequences: usize) -> Result<Routing> {
        let mut layers = BTreeMap::<usize, (f64, Vec<u64>)>::new();
        for (layer, (loss, tokens)) in from_all(mesh.world(), self)?.into_iter().flat_map(|it| it.0)
        {
            let sums = layers.entry(layer).or_insert_with(|| (0.0, vec![0; tokens.len()]));
            sums.0 += f64::from(f32::from_bits(loss));
            sums.1.iter_mut().zip(tokens).for_each(|(sum, count)| *sum += count);
        }
        let share = |tokens: &[u64]| {
            tokens.iter().copied().fold(0, u64::max) as f64
                / tokens.iter().sum::<u64>().max(1) as f64
        };
        Ok(Routing {
            balance_loss: layers.values().map(|it| it.0).sum::<f64>()
                / (layers.len() * sequences) as f64,
            busiest_expert_share: layers.values().map(|it| share(&it.1)).fold(0.0, f64::max),
            unused_experts: layers
                .values()
                .flat_map(|it| &it.1)
                .filter(|&&count| count == 0)
                .count(),
        })
    }
}
