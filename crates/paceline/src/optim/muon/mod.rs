//! Muon: the momentum of each matrix is orthogonalized, and that is its step.
//!
//! The momentum and the step work on a rank's shard, as every rule does. The iteration between them
//! needs whole matrices. So parameters are dealt out to the ranks that share them, in rounds, and each
//! travels in `bf16` to the one rank that iterates on it, and back.

mod iteration;
mod stack;

use std::slice;

use paceline_device::kernel::{self, Convert, Sgd};
use paceline_device::transport::Collectives;
use paceline_device::{Buffer, Stored};

use self::stack::Stack;
use super::update::Update;
use crate::parameter::Shard;
use crate::{DType, Group, Mesh, Result};

/// A round ends once the ranks have this many elements each. That bounds its memory, and gathers
/// enough small matrices for batches.
const ROUND_ELEMENTS: usize = 1 << 25;

/// The root mean square that each step has, which is about AdamW's.
const STEP_RMS: f64 = 0.2;

/// Takes the step of these parameters. All ranks of `mesh` call it.
pub(super) fn apply(updates: Vec<Update<'_>>, mesh: &Mesh) -> Result<()> {
    let mut stacks: Vec<Stack> = updates.into_iter().map(Stack::new).collect();
    let is_shared_out = |it: &Stack| it.update.parameter.placement().expert_ranks() > 1;
    stacks
        .sort_by_key(|it| (is_shared_out(it), it.len(), it.update.parameter.placement().row_len()));
    for alike in stacks.chunk_by(|a, b| is_shared_out(a) == is_shared_out(b)) {
        let (data, tensor) = (alike[0].update.parameter.placement().replicas(mesh), mesh.tensor());
        let (ranks, mut rest) = (data.size() * tensor.size(), alike);
        while !rest.is_empty() {
            let round;
            (round, rest) = rest.split_at(round_len(rest, ranks));
            run_round(round, data, tensor)?;
        }
    }
    Ok(())
}

/// How many of the `next` parameters, which ascend by size, so many `ranks` take in one round.
fn round_len(next: &[Stack<'_>], ranks: usize) -> usize {
    let mut elements = 0;
    let has_room = |turn: &&[Stack]| {
        let is_first = elements == 0;
        elements += turn[turn.len() - 1].len();
        is_first || elements <= ROUND_ELEMENTS
    };
    next.chunks(ranks).take_while(has_room).map(<[_]>::len).sum()
}

fn run_round(stacks: &[Stack<'_>], data: &Group, tensor: &Group) -> Result<()> {
    let is_for_tensor_ranks = |turn: usize| turn % data.size() == data.rank();
    let is_own = |turn: usize| turn / data.size() % tensor.size() == tensor.rank();
    // Each parameter's matrices, on the rank whose turn it is.
    let mut wholes = Vec::new();
    for (turn, stack) in stacks.iter().enumerate() {
        let local = advance_momentum(stack)?;
        data.all_gather(slice::from_ref(&local))?;
        let whole = is_for_tensor_ranks(turn).then(|| stack.joined(local, tensor)).transpose()?;
        wholes.push(whole.filter(|_| is_own(turn)));
    }
    let own = stacks
        .iter()
        .zip(&wholes)
        .filter_map(|(stack, whole)| Some(stack.matrices(whole.as_ref()?)));
    iteration::orthogonalize(own.collect::<Result<Vec<_>>>()?.into_iter().flatten())?;
    for (turn, (stack, whole)) in stacks.iter().zip(wholes).enumerate() {
        let local = match is_for_tensor_ranks(turn) {
            true => stack.parted(whole, tensor)?,
            false => stack.zeros(stack.update.parameter.padded_len())?,
        };
        data.reduce_scatter(slice::from_ref(&local))?;
        take_step(stack, &local)?;
    }
    Ok(())
}

/// Adds the gradient to the momentum. Returns room for this tensor rank's part of the parameter, with
/// Nesterov's blend of the two in this rank's shard.
fn advance_momentum(stack: &Stack<'_>) -> Result<Buffer> {
    let Update { rule, parameter, state, scaling } = stack.update;
    let (device, range) = (&parameter.device().0, parameter.shard()?.range);
    let (local, gradient) =
        (stack.zeros(parameter.padded_len())?, &parameter.own_gradient()?.fetch()?);
    // A step of SGD with this decay and rate moves its weights a little towards the gradient.
    let blend = |master: &Buffer, working: Option<&Buffer>| {
        let update = kernel::Update {
            master,
            working,
            gradient,
            gradient_scale: scaling.factor,
            sum_squares: scaling.squared_norm,
            clip_norm: scaling.clip_norm,
            learning_rate: (rule.momentum - 1.0) as f32,
            weight_scale: rule.momentum as f32,
            l2: 0.0,
        };
        device.launch(Sgd { update, momentum: None })
    };
    let ahead = &device.allocate(DType::F32, range.len())?;
    state.buffers[0].edit(|momentum| {
        blend(momentum, None)?;
        device.launch(Convert { input: momentum, out: ahead })
    })?;
    blend(ahead, Some(&local.slice(range)?)).map(|()| local)
}

/// Moves this rank's shard against its part of the `local` direction.
fn take_step(stack: &Stack<'_>, local: &Buffer) -> Result<()> {
    let Update { rule, parameter, scaling, .. } = stack.update;
    let (device, Shard { range, master, working }) = (&parameter.device().0, parameter.shard()?);
    parameter.touch();
    for (elements, side) in stack.sides() {
        let elements = elements.start.max(range.start)..elements.end.min(range.end);
        if elements.is_empty() {
            continue;
        }
        let gradient = &device.allocate(DType::F32, elements.len())?;
        device.launch(Convert { input: &local.slice(elements.clone())?, out: gradient })?;
        let step = |master: &Buffer, working: Option<&Buffer>| {
            let update = kernel::Update {
                master,
                working,
                gradient,
                gradient_scale: 1.0,
                sum_squares: scaling.squared_norm,
                clip_norm: f32::INFINITY,
                learning_rate: (rule.learning_rate * STEP_RMS * (side as f64).sqrt()) as f32,
                weight_scale: (1.0 - rule.learning_rate * rule.weight_decay) as f32,
                l2: 0.0,
            };
            device.launch(Sgd { update, momentum: None })
        };
        let part =
            |all: &Stored| all.slice(elements.start - range.start..elements.end - range.start);
        part(&master)?.edit(|master| match working.dtype() {
            DType::F32 => step(master, None),
            _ => part(&working)?.edit(|working| step(master, Some(working))),
        })?;
    }
    Ok(())
}
