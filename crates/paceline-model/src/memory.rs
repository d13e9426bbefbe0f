//! Which of a rank's weights, gradients and state are sharded, offloaded or made smaller.

use paceline::internal::{Itinerary, Managed, Residence};
use paceline::nn::Module;
use paceline::{Mesh, Parameter, Result};
use paceline_schedule::{Action, Work};

use crate::slice::Slice;
use crate::{Held, Structure, TensorName};

/// How a model spares its device's memory. It applies to matrices; vectors are too small to matter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryPolicy {
    /// The most that any matrix gets. Adapters are never sharded, and only their state is offloaded.
    /// The format is for the blocks' frozen matrices, but for routers, whose choices it would change.
    pub matrices: Residence,
    /// Whether the blocks' inputs wait for backward in host memory.
    pub offloads_activations: bool,
    /// The bytes of what could be offloaded that stay on the device.
    pub room: usize,
    /// The `f32` values that the update rule keeps for each weight.
    pub state_values: usize,
}

impl MemoryPolicy {
    /// Gives each of the `held` parameters its memory. Weights get the room first, then gradients,
    /// and then the optimizer's state, which crosses the link only once in a step.
    pub(crate) fn settle(&self, held: &[Held], mesh: &Mesh) -> Result<()> {
        let mut residences: Vec<Residence> = held.iter().map(|it| self.leanest(it, mesh)).collect();
        let mut room = self.room;
        for kind in 0..3 {
            for (Held { parameter, .. }, residence) in held.iter().zip(&mut residences) {
                let bytes = parameter.device_bytes(*residence, mesh, self.state_values)[kind];
                let Residence { weights_on_host, gradient_on_host, optimizer_on_host, .. } =
                    residence;
                let is_on_host =
                    [weights_on_host, gradient_on_host, optimizer_on_host].into_iter().nth(kind);
                if let Some(is_on_host) = is_on_host.filter(|it| **it && bytes <= room) {
                    (*is_on_host, room) = (false, room - bytes);
                }
            }
        }
        held.iter()
            .zip(residences)
            .try_for_each(|(it, residence)| it.parameter.settle(residence, mesh))
    }

    fn leanest(&self, Held { tensor, parameter, .. }: &Held, mesh: &Mesh) -> Residence {
        if !tensor.is_matrix() {
            return Residence::default();
        }
        let (all, place, trains) = (self.matrices, tensor.place(), parameter.is_trainable());
        Residence {
            is_sharded: all.is_sharded
                && !place.is_adapter()
                && mesh.data().size() * mesh.context().size() > 1,
            weights_on_host: all.weights_on_host && !place.is_adapter(),
            gradient_on_host: all.gradient_on_host && !place.is_adapter() && trains,
            optimizer_on_host: all.optimizer_on_host && trains,
            is_compact: all.is_compact && trains,
            format: all.format.filter(|_| {
                !tensor.trained && place.layer.is_some() && place.module != TensorName::ROUTER
            }),
        }
    }
}

/// The loader's units: the embeddings, each of the model's `layers`, and the final norm with the head.
pub(crate) fn units(slice: &Slice, layers: usize) -> Vec<Vec<Parameter>> {
    let mut units = vec![Vec::new(); layers + 2];
    units[0] = slice.input.parameters();
    for (layer, block) in slice.stages.values().flatten() {
        units[1 + layer] = block.parameters();
    }
    units[1 + layers] = slice.output.parameters();
    units
}

impl Structure {
    /// The order in which `actions` use a loader's units. The head makes its gradient in forward.
    pub fn itinerary(&self, actions: &[Action]) -> Itinerary {
        let Itinerary { mut weights, mut gradients } = Itinerary::default();
        for &Action { work, stage, .. } in actions {
            let blocks = self.layers(stage).map(|layer| 1 + layer);
            let input = (stage == self.stage_map.first()).then_some(0);
            let output =
                (stage == self.stage_map.last()).then_some(1 + self.architecture.layers.len());
            if work == Work::Forward {
                weights.extend(input.into_iter().chain(blocks).chain(output));
                gradients.extend(output);
                continue;
            }
            if work != Work::BackwardWeight {
                weights.extend(blocks.clone().rev());
            }
            if work != Work::BackwardInput {
                gradients.extend(blocks.rev().chain(input));
            }
        }
        Itinerary { weights, gradients }
    }
}
