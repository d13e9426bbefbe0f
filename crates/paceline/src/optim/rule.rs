//! The update rules. Each names the state that it keeps, and nothing else knows one from another.

use paceline_device::Buffer;
use paceline_device::kernel::{Adam, Sgd, Update};

use crate::parameter::Shard;
use crate::{DType, Parameter, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    Sgd,
    Adam,
    AdamW,
}

/// How one group of parameters is updated.
#[derive(Clone, Debug)]
pub(super) struct Rule {
    pub algorithm: Algorithm,
    pub learning_rate: f64,
    pub momentum: f64,
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    pub decays_vectors: bool,
}

/// What a rule remembers about this rank's shard of one parameter.
pub(super) struct State {
    /// An `f32` buffer for each of [`Rule::state_names`].
    pub buffers: Vec<Buffer>,
    /// The steps that have changed the parameter.
    pub updates: u64,
}

/// What is done to every gradient before a rule sees it.
#[derive(Clone, Copy)]
pub(super) struct Scaling<'a> {
    /// Takes the loss scale out.
    pub factor: f32,
    /// Of the whole model's gradient. If it is not finite, nothing is updated.
    pub squared_norm: &'a Buffer,
    pub clip_norm: f32,
}

impl Rule {
    /// The values that it keeps for each weight. Checkpoints store them under these names.
    pub fn state_names(&self) -> &'static [&'static str] {
        match self.algorithm {
            Algorithm::Sgd if self.momentum == 0.0 => &[],
            Algorithm::Sgd => &["velocity"],
            Algorithm::Adam | Algorithm::AdamW => &["first_moment", "second_moment"],
        }
    }

    /// Updates this rank's shard of `parameter`.
    pub fn apply(&self, parameter: &Parameter, state: &State, scaling: Scaling<'_>) -> Result<()> {
        let Shard { range, master, working } = parameter.shard()?;
        let decays = self.decays_vectors || parameter.shape().len() > 1;
        let decay = if decays { self.weight_decay } else { 0.0 };
        let (shrink, l2) = match self.algorithm {
            Algorithm::AdamW => (decay, 0.0),
            Algorithm::Sgd | Algorithm::Adam => (0.0, decay),
        };
        let working = working.slice(range.clone())?;
        let update = Update {
            master: &master,
            working: (working.dtype() != DType::F32).then_some(&working),
            gradient: &parameter.gradient_room()?.slice(range)?,
            gradient_scale: scaling.factor,
            sum_squares: scaling.squared_norm,
            clip_norm: scaling.clip_norm,
            learning_rate: self.learning_rate as f32,
            weight_scale: (1.0 - self.learning_rate * shrink) as f32,
            l2: l2 as f32,
        };
        parameter.touch();
        let (device, step) = (&parameter.device().0, (state.updates + 1) as f64);
        match self.algorithm {
            Algorithm::Sgd => {
                let momentum =
                    state.buffers.first().map(|velocity| (velocity, self.momentum as f32));
                device.launch(Sgd { update, momentum })
            }
            Algorithm::Adam | Algorithm::AdamW => device.launch(Adam {
                update,
                first: &state.buffers[0],
                second: &state.buffers[1],
                rates: self.betas.map(|beta| (1.0 - beta) as f32),
                corrections: self.betas.map(|beta| (1.0 - beta.powf(step)) as f32),
                epsilon: self.epsilon as f32,
            }),
        }
    }
}
