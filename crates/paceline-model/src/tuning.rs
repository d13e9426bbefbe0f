//! Which of a model's weights train, and which of its matrices have adapters.

use paceline::nn::Lora;

use crate::{Architecture, LayerDescription, TensorName, Tuning};

impl Architecture {
    /// The tuning of block `layer`, or without one that of the embeddings, final norm and head.
    pub fn tuning_mut(&mut self, layer: Option<usize>) -> &mut Tuning {
        match layer {
            Some(layer) => &mut self.layers[layer].tuning,
            None => &mut self.tuning,
        }
    }

    /// Whether anything is frozen or adapted.
    pub fn is_tuned(&self) -> bool {
        let mut all = self.layers.iter().map(|layer| &layer.tuning).chain([&self.tuning]);
        all.any(|tuning| *tuning != Tuning::default())
    }

    /// The same model without adapters, and with nothing frozen.
    pub fn untuned(&self) -> Self {
        let mut model = Self { tuning: Tuning::default(), ..self.clone() };
        model.layers.iter_mut().for_each(|layer| layer.tuning = Tuning::default());
        model
    }

    /// A model of `count` equal layers, to measure one on. They are the last of the commonest
    /// kind that trains the most.
    pub fn with_layers(&self, count: usize) -> Self {
        let kind = |layer: &LayerDescription| {
            2 * usize::from(layer.mlp.experts().is_some())
                + usize::from(layer.mixer.attention().is_some())
        };
        let mut counts = [0; 4];
        self.layers.iter().for_each(|layer| counts[kind(layer)] += 1);
        let trains = |layer: &&LayerDescription| {
            let Tuning { frozen, adapters } = &layer.tuning;
            (counts[kind(layer)], kind(layer), std::cmp::Reverse(frozen.len()), adapters.len())
        };
        let layer = self.layers.iter().max_by_key(trains);
        Self { layers: layer.into_iter().cycle().take(count).cloned().collect(), ..self.clone() }
    }

    /// The adapter of the linear layer that the parameter `name` belongs to.
    pub fn adapter(&self, name: TensorName<'_>) -> Option<&Lora> {
        self.tuning_of(name).adapters.get(name.module)
    }

    /// Whether the parameter `name` trains.
    pub(crate) fn trains(&self, name: TensorName<'_>) -> bool {
        name.is_adapter() || !self.tuning_of(name).frozen.contains(name.module)
    }

    fn tuning_of(&self, name: TensorName<'_>) -> &Tuning {
        name.layer.map_or(&self.tuning, |layer| &self.layers[layer].tuning)
    }
}
