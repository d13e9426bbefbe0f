//! The update rules. Each names the state that it keeps. All but Muon work element by element.

use paceline_device::kernel::{Adam, CompactAdam, Sgd, Update};
use paceline_device::{Buffer, Stored};

use crate::{DType, Error, Parameter, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    Sgd,
    Adam,
    AdamW,
    Muon,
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
    /// Whether Muon takes the matrices that are merged in a parameter apart.
    pub splits_sections: bool,
}

/// What a rule remembers about this rank's shard of one parameter.
pub(super) struct State {
    /// The `f32` values of each of [`Rule::state_names`], unless the parameter is compact.
    pub buffers: Vec<Stored>,
    /// The steps that have changed the parameter.
    pub updates: u64,
}

/// What an update of some weights reads and writes.
pub(super) struct Operands<T> {
    /// It alone is only read.
    pub gradient: T,
    /// The master weights, or their compact codes.
    pub master: T,
    /// The working copy, unless that is the master weights.
    pub working: Option<T>,
    pub state: Vec<T>,
}

impl<T> Operands<T> {
    pub fn try_map<U>(&mut self, mut map: impl FnMut(&mut T) -> Result<U>) -> Result<Operands<U>> {
        Ok(Operands {
            gradient: map(&mut self.gradient)?,
            master: map(&mut self.master)?,
            working: self.working.as_mut().map(&mut map).transpose()?,
            state: self.state.iter_mut().map(map).collect::<Result<_>>()?,
        })
    }

    /// Those that the update writes.
    pub fn into_written(self) -> impl Iterator<Item = T> {
        [self.master].into_iter().chain(self.working).chain(self.state)
    }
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
            Algorithm::Muon => &["momentum"],
            Algorithm::Adam | Algorithm::AdamW => &["first_moment", "second_moment"],
        }
    }

    /// The state before the first step. A compact parameter's lies in its codes.
    pub fn new_state(&self, parameter: &Parameter) -> Result<State> {
        let (residence, len) = (parameter.residence(), parameter.shard()?.range.len());
        if self.algorithm == Algorithm::Muon && parameter.shape().len() != 2 {
            let reason =
                format!("Muon is for matrices, and not for a {parameter:?}; give it a group");
            return Err(Error::invalid("optimizer", reason));
        }
        if residence.is_compact && matches!(self.algorithm, Algorithm::Sgd | Algorithm::Muon) {
            return Err(Error::invalid("optimizer", "compact state is for Adam and AdamW"));
        }
        let zeros = |_| {
            let state =
                Stored::new(&parameter.device().0, residence.optimizer_on_host, DType::F32, len)?;
            state.clear().map(|()| state)
        };
        let names = self.state_names().iter().filter(|_| !residence.is_compact);
        Ok(State { buffers: names.map(zeros).collect::<Result<_>>()?, updates: 0 })
    }

    /// Takes update number `step` of the weights of `parameter` from element `first` on.
    pub fn apply(
        &self,
        (parameter, first): (&Parameter, usize),
        Operands { gradient, master, working, state }: &Operands<Buffer>,
        step: u64,
        scaling: Scaling<'_>,
    ) -> Result<()> {
        let decays = self.decays_vectors || parameter.shape().len() > 1;
        let decay = if decays { self.weight_decay } else { 0.0 };
        let (shrink, l2) = match self.algorithm {
            Algorithm::AdamW | Algorithm::Muon => (decay, 0.0),
            Algorithm::Sgd | Algorithm::Adam => (0.0, decay),
        };
        let update = Update {
            master,
            working: working.as_ref(),
            gradient,
            gradient_scale: scaling.factor,
            sum_squares: scaling.squared_norm,
            clip_norm: scaling.clip_norm,
            learning_rate: self.learning_rate as f32,
            weight_scale: (1.0 - self.learning_rate * shrink) as f32,
            l2: l2 as f32,
        };
        let (device, epsilon) = (&parameter.device().0, self.epsilon as f32);
        let rates = self.betas.map(|beta| (1.0 - beta) as f32);
        let corrections = self.betas.map(|beta| (1.0 - beta.powf(step as f64)) as f32);
        match (self.algorithm, working) {
            (Algorithm::Sgd, _) => {
                let momentum = state.first().map(|velocity| (velocity, self.momentum as f32));
                device.launch(Sgd { update, momentum })
            }
            (Algorithm::Muon, _) => Err(Error::invalid("optimizer", "Muon needs whole matrices")),
            (_, Some(weights)) if parameter.residence().is_compact => device.launch(CompactAdam {
                update: Update { master: weights, working: None, ..update },
                codes: master,
                rates,
                corrections,
                epsilon,
                key: parameter.update_key(),
                first_index: first as u64,
            }),
            (Algorithm::Adam | Algorithm::AdamW, _) => {
                let (first, second) = (&state[0], &state[1]);
                device.launch(Adam { update, first, second, rates, corrections, epsilon })
            }
        }
    }
}
