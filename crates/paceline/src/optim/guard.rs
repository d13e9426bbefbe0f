//! Refuses a step that would train wrongly and show no sign of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Member;
use crate::ops::after_backward;
use crate::{Error, Group, Parameter, Result, Tensor};

pub(super) struct Guard {
    /// What the optimizer was given and has no state for.
    frozen: Vec<Parameter>,
    /// Whether a backward has passed through a scaled loss since the last step.
    scaled: Arc<AtomicBool>,
}

impl Guard {
    pub fn new(frozen: Vec<Parameter>) -> Self {
        Self { frozen, scaled: Arc::default() }
    }

    /// Passes a scaled loss on, and notes when backward goes through it.
    pub fn watch(&self, loss: Tensor) -> Result<Tensor> {
        let scaled = Arc::clone(&self.scaled);
        after_backward(&loss, move || {
            scaled.store(true, Ordering::Relaxed);
            Ok(())
        })
    }

    /// Notes that the caller starts backward from a scaled gradient.
    pub fn note_scaled(&self) {
        self.scaled.store(true, Ordering::Relaxed);
    }

    pub fn check(&self, members: &[Member], loss_scale: f32, world: &Group) -> Result<()> {
        let has_thawed =
            |parameter: &&Parameter| parameter.is_trainable() && parameter.has_gradient();
        if let Some(parameter) = self.frozen.iter().find(has_thawed) {
            let reason = format!(
                "a {parameter:?} was frozen when it was made, and has a gradient now; make a new optimizer"
            );
            return Err(Error::invalid("optimizer", reason));
        }
        let scaled = self.scaled.swap(false, Ordering::Relaxed);
        if loss_scale == 1.0 {
            return Ok(());
        }

        // In a pipeline only the last stage sees the loss, so it is enough that one rank has scaled it.
        let has_gradient = members.iter().any(|member| member.parameter.has_gradient());
        let ranks = world.exchange(&[scaled.into(), has_gradient.into()])?;
        let on_any_rank = |flag: usize| ranks.iter().any(|flags| flags.get(flag) == Some(&1));
        if on_any_rank(0) || !on_any_rank(1) {
            return Ok(());
        }
        members.iter().for_each(|member| member.parameter.clear_gradient());
        let reason = format!(
            "the gradients lack the loss scale of {loss_scale}; start backward from \
             optimizer.scaled(&loss); no weight was changed"
        );
        Err(Error::invalid("optimizer", reason))
    }
}

/// Without the ranks that a parameter is split over, parts of its gradient would be missed.
pub(super) fn check_split(parameter: &Parameter, tensor: &Group) -> Result<()> {
    let ranks = parameter.placement().ranks;
    if ranks == 1 || ranks == tensor.size() {
        return Ok(());
    }
    let reason = format!(
        "a {parameter:?} was made for {ranks} tensor ranks, and the optimizer for {}; \
         give Optimizer::distributed the same mesh",
        tensor.size()
    );
    Err(Error::invalid("optimizer", reason))
}

/// Checks that experts which are shared out are so over the mesh's `experts` ranks. Otherwise the
/// gradients of different experts would be summed.
pub(super) fn check_experts(parameter: &Parameter, experts: &Group) -> Result<()> {
    match parameter.placement().stack {
        Some((_, place @ (_, ranks @ 2..))) if place != (experts.rank(), experts.size()) => {
            let reason = format!(
                "a {parameter:?} is one of {ranks} ranks' shares of experts; make it with \
                 Mesh::experts, and use Optimizer::distributed with that mesh"
            );
            Err(Error::invalid("optimizer", reason))
        }
        _ => Ok(()),
    }
}
