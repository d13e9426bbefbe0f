//! SGD, Adam, AdamW and Muon, with clipping and loss scaling, on one rank or many.

mod config;
mod guard;
mod loss_scale;
mod member;
mod muon;
mod norm;
mod reduce;
mod rule;
mod shards;
mod state;
mod update;

use std::collections::HashSet;
use std::slice;

pub use config::{OptimizerConfig, of_whole_matrices};
use guard::Guard;
pub use loss_scale::LossScale;
use member::Member;
use norm::{SquaredNorm, Stages};
use paceline_device::transport::Collectives;
use reduce::Reducer;
use rule::{Algorithm, Rule, Scaling, State};
pub use shards::{ShardState, ShardValues, Shards};
use update::Update;

use crate::ops::after_backward;
use crate::{DType, Device, Error, Mesh, Parameter, Result, Tensor, no_grad};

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
    /// Of each parameter group.
    rules: Vec<Rule>,
    clip_norm: f32,
    skips_non_finite: bool,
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
        let (trainable, frozen): (Vec<_>, Vec<_>) =
            parameters.into_iter().partition(Parameter::is_trainable);
        let (slots, count) = member::number(&trainable, mesh.pipeline())?;
        if count == 0 {
            let lack = if frozen.is_empty() { "parameters" } else { "trainable parameters" };
            return Err(Error::invalid("optimizer", format!("has no {lack}")));
        }
        Self::of(slots.into_iter().zip(trainable).collect(), frozen, count, &config, mesh)
    }

    /// Like [`Self::distributed`], with each parameter's index among the `count` of the whole model.
    ///
    /// The gradient's norm is summed in the order of the indices. Where a rank has several stages,
    /// it then has the same bits as on one rank. Copies that are tied across stages share an index.
    pub fn numbered(
        parameters: Vec<(usize, Parameter)>,
        count: usize,
        config: OptimizerConfig,
        mesh: &Mesh,
    ) -> Result<Self> {
        let (mut slots, mut seen) = (HashSet::new(), HashSet::new());
        for (slot, parameter) in &parameters {
            if *slot >= count || !slots.insert(slot) || !seen.insert(parameter.identity()) {
                let reason = format!(
                    "each parameter needs one index of its own below {count}, which {slot} is not"
                );
                return Err(Error::invalid("optimizer", reason));
            }
        }
        let (trainable, frozen): (Vec<_>, Vec<_>) =
            parameters.into_iter().partition(|(_, parameter)| parameter.is_trainable());
        let frozen = frozen.into_iter().map(|(_, parameter)| parameter).collect();
        Self::of(trainable, frozen, count, &config, mesh)
    }

    fn of(
        trainable: Vec<(usize, Parameter)>,
        frozen: Vec<Parameter>,
        slots: usize,
        config: &OptimizerConfig,
        mesh: &Mesh,
    ) -> Result<Self> {
        let all = trainable.iter().map(|(_, parameter)| parameter).chain(&frozen);
        config.check(&all.map(Parameter::identity).collect())?;
        let member = |(slot, parameter): (usize, Parameter)| Member {
            group: config.group_of(&parameter),
            parameter: parameter.original(),
            slot,
        };
        let members: Vec<Member> = trainable.into_iter().map(member).collect();
        let stages = Stages::new(mesh.pipeline(), !members.is_empty())?;
        member::check_ties(&members, mesh)?;
        let (rules, mut devices) = (config.rules(), Vec::new());
        for Member { parameter, .. } in &members {
            guard::check_split(parameter, mesh.tensor())?;
            guard::check_experts(parameter, mesh.experts())?;
            parameter.shard_over(parameter.placement().replicas(mesh))?;
            if !devices.contains(parameter.device()) {
                devices.push(parameter.device().clone());
            }
        }
        // Everything that lasts is allocated now, so that it lies below the activations and every
        // step finds the arena as the first did.
        let state = |Member { parameter, group, .. }: &Member| {
            parameter.handles().try_for_each(|handle| handle.gradient_room().map(drop))?;
            rules[*group].new_state(parameter)
        };
        Ok(Self {
            states: members.iter().map(state).collect::<Result<_>>()?,
            reducer: Reducer::new(&members, mesh),
            clip_norm: config.clip_norm as f32,
            skips_non_finite: config.skips_non_finite,
            loss_scale: config.loss_scale.map(|scale| LossScale { scale, steady_steps: 0 }),
            guard: Guard::new(frozen),
            mesh: mesh.clone(),
            rules,
            members,
            devices,
            slots,
            stages,
        })
    }

    /// Sets the learning rate of the next steps. With parameter groups, use
    /// [`Self::set_learning_rates`].
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<()> {
        self.set_learning_rates(&[learning_rate])
    }

    /// Sets the learning rates of the next steps: first that of the parameters in no
    /// [group](OptimizerConfig::group), and then each group's.
    pub fn set_learning_rates(&mut self, learning_rates: &[f64]) -> Result<()> {
        if learning_rates.len() != self.rules.len() {
            let (wanted, given) = (self.rules.len(), learning_rates.len());
            let reason = format!(
                "has {wanted} learning rates, and was given {given}; pass them all to set_learning_rates"
            );
            return Err(Error::invalid("optimizer", reason));
        }
        let rule = |(rule, &learning_rate): (&Rule, &f64)| {
            let rule = Rule { learning_rate, ..rule.clone() };
            config::check_rule(&rule).map(|()| rule)
        };
        self.rules = self.rules.iter().zip(learning_rates).map(rule).collect::<Result<_>>()?;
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

    /// `gradient` times the loss scale, for a backward that starts from it with
    /// [`Tensor::backward_with`]. That stands for [`Self::scaled`].
    pub fn scaled_gradient(&self, gradient: f64) -> f32 {
        self.guard.note_scaled();
        (f64::from(self.loss_scale()) * gradient) as f32
    }

    /// Passes `x` on, and starts to sum the gradients of `parameters` over the data ranks as soon as
    /// backward has passed it, beside the rest of backward. Otherwise [`Self::step`] sums them.
    ///
    /// Call it on each block's input with that block's parameters, in a step's last micro-batch and
    /// on all data ranks alike. It changes no result. Adding to a gradient that is being summed is
    /// an error.
    pub fn reduce_after(&self, x: &Tensor, parameters: Vec<Parameter>) -> Result<Tensor> {
        let reducer = self.reducer.clone();
        after_backward(x, move || reducer.finished(&parameters))
    }

    /// A copy of each trainable parameter's gradient as the step will see it before clipping: summed
    /// over the ranks, and without the loss scale. Zeros stand for an absent one. All ranks call it.
    pub fn gradients(&self) -> Result<Vec<Tensor>> {
        let complete = |member: &Member| {
            let (parameter, gradient) = (&member.parameter, member.parameter.accumulated()?);
            let zeros = || Tensor::full(parameter.device(), parameter.shape(), 0.0);
            let gradient = gradient.map_or_else(zeros, Ok)?;
            reduce::complete(member, &gradient.buffer, &self.mesh)?;
            parameter
                .placement()
                .replicas(&self.mesh)
                .all_reduce(slice::from_ref(&gradient.buffer))?;
            gradient.scale(self.loss_scale().recip())
        };
        self.members.iter().map(complete).collect()
    }

    /// Updates each parameter that has a gradient, and then makes the gradients absent. Where it is
    /// summed over ranks, an absent gradient counts as zeros, since another rank may have one.
    ///
    /// It waits for the device once, at its end, to report the gradient's norm. The data ranks then
    /// still gather the new weights, beside the next forward.
    pub fn step(&mut self) -> Result<Step> {
        self.step_if_finite(&[])
    }

    /// Like [`Self::step`], but a loss that is infinite or NaN counts as such a gradient: all ranks
    /// skip the step. Each rank passes the `losses` that it has. That adds a wait and a message only
    /// if some pipeline rank trains nothing.
    pub fn step_if_finite(&mut self, losses: &[Tensor]) -> Result<Step> {
        self.guard.check(&self.members, self.loss_scale(), self.mesh.world())?;
        for member in self
            .members
            .iter()
            .filter(|member| member.is_incomplete() && member.parameter.is_trainable())
        {
            let gradient = member.parameter.gradient_or_zeros()?;
            gradient.edit(|gradient| reduce::complete(member, gradient, &self.mesh))?;
        }
        self.reducer.finish()?;

        let is_active =
            |member: &Member| member.parameter.has_gradient() && member.parameter.is_trainable();
        let active: Vec<bool> = self.members.iter().map(is_active).collect();
        let counted: Vec<&Member> =
            self.members.iter().filter(|member| is_active(member)).collect();
        let factor = self.loss_scale().recip();
        let norm = no_grad(|| SquaredNorm::of(self, &counted, losses, factor))?;
        let updated = self.members.iter().zip(&self.states).filter(|(member, _)| is_active(member));
        let updates = updated.map(|(Member { parameter, group, .. }, state)| {
            let squared_norm = norm.on(parameter.device());
            let scaling = Scaling { factor, squared_norm, clip_norm: self.clip_norm };
            Update { rule: &self.rules[*group], parameter, state, scaling }
        });
        let (matrices, others): (Vec<_>, Vec<_>) =
            updates.partition(|update| update.rule.algorithm == Algorithm::Muon);
        update::apply(others.into_iter())?;
        muon::apply(matrices, &self.mesh)?;
        self.members.iter().for_each(|member| member.parameter.clear_gradient());
        self.reducer.gather_weights()?;

        let gradient_norm = self.stages.share(norm.read()?)?;
        let skipped = !gradient_norm.is_finite();
        for (state, active) in self.states.iter_mut().zip(active) {
            state.updates += u64::from(active && !skipped);
        }
        let expected = self.skips_non_finite || self.loss_scale.is_some_and(LossScale::can_shrink);
        self.loss_scale = self.loss_scale.map(|scale| scale.after(!skipped));
        if skipped && !expected {
            return Err(Error::invalid(
                "optimizer",
                format!("the gradient's norm is {gradient_norm}; no weight was changed"),
            ));
        }
        Ok(Step { gradient_norm, skipped })
    }
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "optimizer of {} parameters: {:?}", self.members.len(), self.rules)
    }
}
