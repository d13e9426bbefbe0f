//! SGD, Adam and AdamW, with clipping and loss scaling, on one rank or many.

mod config;
mod guard;
mod loss_scale;
mod norm;
mod reduce;
mod snapshot;

use std::collections::HashSet;
use std::slice;

use config::Algorithm;
pub use config::OptimizerConfig;
use guard::Guard;
pub use loss_scale::LossScale;
use norm::{SquaredNorm, Stages};
use paceline_device::Buffer;
use paceline_device::kernel::{Adam, Sgd, Update};
use paceline_device::transport::Reduction;
pub use reduce::Reducer;
pub use snapshot::ShardState;

use crate::parameter::Shard;
use crate::{DType, Device, Error, Mesh, Parameter, Result, Tensor, no_grad};

/// A parameter, with its place in the whole model.
#[derive(Clone, Debug)]
pub struct Member {
    /// This rank's part of it.
    pub parameter: Parameter,
    /// Its index among the parameters of all pipeline stages.
    pub slot: usize,
    /// Whether it is both the embedding and the head.
    pub tie: Tie,
}

/// Where the second gradient of a tied embedding and head is.
#[derive(Clone, Debug)]
pub enum Tie {
    /// There is none.
    None,
    /// In this [twin](Parameter::twin), on the same rank.
    Twin(Parameter),
    /// This is the embedding, and the last stage's rank has a copy.
    Original,
    /// This is that copy.
    Copy,
}

impl Member {
    /// Whether backward leaves only a part of its gradient, even for this rank's samples.
    fn is_incomplete(&self) -> bool {
        !matches!(self.tie, Tie::None) || self.parameter.placement().partial.is_some()
    }

    fn twin(&self) -> Option<&Parameter> {
        if let Tie::Twin(twin) = &self.tie { Some(twin) } else { None }
    }
}

/// What the optimizer remembers about one parameter.
struct State {
    /// For this rank's shard: Adam's two means, or SGD's velocity, or nothing.
    moments: Vec<Buffer>,
    updates: u64,
}

/// What one [`Optimizer::step`] did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The norm of the whole gradient before clipping, without the loss scale.
    pub gradient_norm: f32,
    /// Whether that was infinite or NaN, so that no weight on any rank has changed.
    pub skipped: bool,
}

/// Updates parameters from their gradients. See the [crate's example](crate).
pub struct Optimizer {
    config: OptimizerConfig,
    mesh: Mesh,
    members: Vec<Member>,
    states: Vec<State>,
    devices: Vec<Device>,
    slots: usize,
    stages: Stages,
    reducer: Reducer,
    loss_scale: Option<LossScale>,
    guard: Guard,
}

impl Optimizer {
    /// An optimizer of those `parameters` that are trainable now. They may be on several devices.
    pub fn new(parameters: Vec<Parameter>, config: OptimizerConfig) -> Result<Self> {
        Self::distributed(parameters, config, &Mesh::single())
    }

    /// One rank's optimizer, of its own `parameters`. Every rank of `mesh` calls this, and each step.
    ///
    /// Gradients are *summed* over the data-parallel ranks, so divide each rank's loss by the size of
    /// the whole batch. Those ranks share the master weights and the state out among them. Clipping
    /// and skipping go by the whole model's gradient. A pipeline rank may have no parameters.
    pub fn distributed(
        mut parameters: Vec<Parameter>,
        config: OptimizerConfig,
        mesh: &Mesh,
    ) -> Result<Self> {
        let mut seen = HashSet::new();
        parameters.retain(|parameter| seen.insert(parameter.identity()));
        let (parameters, frozen): (Vec<_>, Vec<_>) =
            parameters.into_iter().partition(Parameter::is_trainable);

        let counts = mesh.pipeline().exchange(&vec![0; parameters.len()])?;
        let slots = |ranks: usize| counts.iter().take(ranks).map(Vec::len).sum::<usize>();
        if slots(usize::MAX) == 0 {
            let lack = if frozen.is_empty() { "parameters" } else { "trainable parameters" };
            return Err(Error::invalid("optimizer", format!("has no {lack}")));
        }
        let member = |(slot, parameter)| Member { parameter, slot, tie: Tie::None };
        let members = (slots(mesh.pipeline().rank())..).zip(parameters).map(member).collect();
        let stages = Stages::new(mesh.pipeline(), |rank| !counts[rank].is_empty())?;
        let optimizer = Self::of_members(members, slots(usize::MAX), config, mesh)?;
        Ok(Self { guard: Guard::new(frozen), stages, ..optimizer })
    }

    /// Like [`Self::distributed`], for a caller that knows each parameter's place among `slots`.
    #[doc(hidden)]
    pub fn of_members(
        members: Vec<Member>,
        slots: usize,
        config: OptimizerConfig,
        mesh: &Mesh,
    ) -> Result<Self> {
        config.check()?;
        let mut devices = Vec::new();
        for Member { parameter, .. } in &members {
            guard::check_split(parameter, mesh.tensor())?;
            parameter.shard_over(mesh.data())?;
            if !devices.contains(parameter.device()) {
                devices.push(parameter.device().clone());
            }
        }
        // Everything that lasts is allocated now, so that it lies below the activations and every
        // step finds the arena as the first did.
        let state = |member: &Member| {
            member
                .twin()
                .into_iter()
                .chain([&member.parameter])
                .try_for_each(|each| each.gradient_room().map(drop))?;
            let (device, len) = (member.parameter.device(), member.parameter.shard()?.range.len());
            let zeros =
                |_| Tensor::filled(device, DType::F32, &[len], 0.0).map(|zeros| zeros.buffer);
            Ok(State {
                moments: (0..config.moments()).map(zeros).collect::<Result<_>>()?,
                updates: 0,
            })
        };
        Ok(Self {
            states: members.iter().map(state).collect::<Result<_>>()?,
            reducer: Reducer::new(&members, mesh.data()),
            loss_scale: config.loss_scale.map(|scale| LossScale { scale, steady_steps: 0 }),
            guard: Guard::default(),
            stages: Stages::new(mesh.pipeline(), |_| true)?,
            mesh: mesh.clone(),
            config,
            members,
            devices,
            slots,
        })
    }

    /// Sets the learning rate of the next steps.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<()> {
        let config = OptimizerConfig { learning_rate, ..self.config.clone() };
        config.check()?;
        self.config = config;
        Ok(())
    }

    /// What the next step takes the loss to have been multiplied by: 1 without loss scaling.
    pub fn loss_scale(&self) -> f32 {
        self.loss_scale.map_or(1.0, |state| state.scale)
    }

    /// `loss` times the loss scale. With [loss scaling](OptimizerConfig::loss_scaling), every
    /// backward must start from this, and a step after none did is an error.
    pub fn scaled(&self, loss: &Tensor) -> Result<Tensor> {
        self.guard.watch(loss.to_dtype(DType::F32)?.scale(self.loss_scale())?)
    }

    /// A copy of each trainable parameter's gradient as the step will see it before clipping: summed
    /// over the ranks, and without the loss scale. Zeros stand for an absent one. All ranks call it.
    pub fn gradients(&self) -> Result<Vec<Tensor>> {
        let complete = |member: &Member| {
            let (parameter, gradient) = (&member.parameter, member.parameter.gradient()?);
            let zeros = || Tensor::full(parameter.device(), parameter.shape(), 0.0);
            let gradient = gradient.map_or_else(zeros, Ok)?;
            reduce::complete(member, &gradient.buffer, &self.mesh)?;
            self.mesh.data().all_reduce(slice::from_ref(&gradient.buffer), Reduction::Sum)?;
            gradient.scale(self.loss_scale().recip())
        };
        self.members.iter().map(complete).collect()
    }

    /// Updates each parameter that has a gradient, and then makes the gradients absent. Where it is
    /// summed over ranks, an absent gradient counts as zeros, since another rank may have one.
    ///
    /// It waits for the device once, at its end, to report the gradient's norm.
    pub fn step(&mut self) -> Result<Step> {
        self.guard.check(&self.members, self.loss_scale(), self.mesh.world())?;
        for member in self
            .members
            .iter()
            .filter(|member| member.is_incomplete() && member.parameter.is_trainable())
        {
            reduce::complete(member, &member.parameter.gradient_or_zeros()?, &self.mesh)?;
        }
        self.reducer.finish()?;

        let is_active =
            |member: &Member| member.parameter.has_gradient() && member.parameter.is_trainable();
        let active: Vec<bool> = self.members.iter().map(is_active).collect();
        let counted: Vec<&Member> =
            self.members.iter().filter(|member| is_active(member)).collect();
        let unscale = self.loss_scale().recip();
        let groups = [self.mesh.tensor(), self.mesh.data(), self.stages.training()];
        let norm =
            no_grad(|| SquaredNorm::of(&counted, &self.devices, self.slots, unscale, groups))?;
        for ((member, state), &active) in self.members.iter().zip(&self.states).zip(&active) {
            if active {
                self.update(&member.parameter, state, norm.on(member.parameter.device()))?;
            }
            member
                .twin()
                .into_iter()
                .chain([&member.parameter])
                .for_each(Parameter::clear_gradient);
        }
        self.reducer.gather_weights()?;

        let gradient_norm = self.stages.share(norm.read()?)?;
        let skipped = !gradient_norm.is_finite();
        for (state, active) in self.states.iter_mut().zip(active) {
            state.updates += u64::from(active && !skipped);
        }
        let expected =
            self.config.skips_non_finite || self.loss_scale.is_some_and(LossScale::can_shrink);
        self.loss_scale = self.loss_scale.map(|scale| scale.after(!skipped));
        if skipped && !expected {
            return Err(Error::invalid(
                "optimizer",
                format!("the gradient's norm is {gradient_norm}; no weight was changed"),
            ));
        }
        Ok(Step { gradient_norm, skipped })
    }

    fn update(&self, parameter: &Parameter, state: &State, sum_squares: &Buffer) -> Result<()> {
        let config = &self.config;
        let Shard { range, master, working } = parameter.shard()?;
        let decay = if config.decays_vectors || parameter.shape().len() > 1 {
            config.weight_decay
        } else {
            0.0
        };
        let (shrink, l2) =
            if config.algorithm == Algorithm::AdamW { (decay, 0.0) } else { (0.0, decay) };
        let working = working.slice(range.clone())?;
        let update = Update {
            master: &master,
            working: (working.dtype() != DType::F32).then_some(&working),
            gradient: &parameter.gradient_room()?.slice(range)?,
            gradient_scale: self.loss_scale().recip(),
            sum_squares,
            clip_norm: config.clip_norm as f32,
            learning_rate: config.learning_rate as f32,
            weight_scale: (1.0 - config.learning_rate * shrink) as f32,
            l2: l2 as f32,
        };
        parameter.touch();
        match &state.moments[..] {
            [first, second] => parameter.device().0.launch(Adam {
                update,
                first,
                second,
                rates: config.betas.map(|beta| (1.0 - beta) as f32),
                corrections: config
                    .betas
                    .map(|beta| (1.0 - beta.powf((state.updates + 1) as f64)) as f32),
                epsilon: config.epsilon as f32,
            }),
            velocity => {
                let momentum = velocity.first().map(|velocity| (velocity, config.momentum as f32));
                parameter.device().0.launch(Sgd { update, momentum })
            }
        }
    }

    /// Lets backward start the data-parallel reduction of gradients that it has finished.
    #[doc(hidden)]
    pub fn reducer(&self) -> &Reducer {
        &self.reducer
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "optimizer of {} parameters: {:?}", self.members.len(), self.config)
    }
}
