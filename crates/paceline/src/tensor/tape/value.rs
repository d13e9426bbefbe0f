//! Dropped tensors, and making them again: the one mechanism behind all recomputation.
//!
//! A dropped value holds its op's replay, and the replay holds that op's inputs. Reading the value
//! runs the op and lets go of them. A value that nothing saved is gone, so no replay makes it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Op, Stamp, no_grad};
use crate::{DType, Error, Result, Tensor};

/// Counts up, so that of two nodes or values the later one has the larger number.
pub(super) fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A tensor that was made in a recomputed region.
pub(crate) struct Value {
    number: u64,
    state: Mutex<State>,
}

#[derive(Clone)]
enum State {
    Dropped(Arc<Replay>),
    Present(Tensor),
}

/// One call of an op, until it has been repeated.
struct Replay(Mutex<Option<Recipe>>);

struct Recipe {
    op: Arc<dyn Op>,
    stamps: Vec<Stamp>,
    inputs: Vec<Saved>,
    outputs: Vec<Weak<Value>>,
    /// The type and shape that each output had, and must have again.
    forms: Vec<(DType, Vec<usize>)>,
}

/// A claim on a tensor's elements.
#[derive(Clone)]
pub(crate) enum Saved {
    Kept(Tensor),
    Dropped(Arc<Value>),
}

impl Saved {
    pub fn of(tensor: &Tensor) -> Self {
        match &tensor.value {
            Some(value) => Self::Dropped(Arc::clone(value)),
            None => Self::Kept(tensor.detach()),
        }
    }

    /// The tensor, made again if need be. The last claim gets the only handle to it.
    pub fn read(self) -> Result<Tensor> {
        match self {
            Self::Kept(tensor) => Ok(tensor),
            Self::Dropped(value) => restore(value),
        }
    }

    /// The value, if reading it would run an op.
    pub(super) fn absent(&self) -> Option<&Arc<Value>> {
        match self {
            Self::Dropped(value) if matches!(*value.state.lock(), State::Dropped(_)) => Some(value),
            _ => None,
        }
    }
}

/// Marks `outputs` as made by `op` from `inputs`, to be made again when they are needed.
pub(super) fn drop_outputs(
    op: &Arc<dyn Op>,
    stamps: &[Stamp],
    inputs: Vec<Saved>,
    outputs: &mut [Tensor],
) {
    let replay = Arc::new(Replay(Mutex::new(None)));
    let mark = |output: &mut Tensor| {
        let state = Mutex::new(State::Dropped(Arc::clone(&replay)));
        Arc::downgrade(output.value.insert(Arc::new(Value { number: next_number(), state })))
    };
    let (forms, outputs) = (forms(outputs), outputs.iter_mut().map(mark).collect());
    *replay.0.lock() =
        Some(Recipe { op: Arc::clone(op), stamps: stamps.to_vec(), inputs, outputs, forms });
}

fn forms(tensors: &[Tensor]) -> Vec<(DType, Vec<usize>)> {
    tensors.iter().map(|tensor| (tensor.dtype(), tensor.shape().to_vec())).collect()
}

/// Keeps `tensor` after all, if it was dropped no earlier than `first_number`.
pub(super) fn keep(tensor: &mut Tensor, first_number: u64) {
    if let Some(value) = tensor.value.take_if(|value| value.number >= first_number) {
        *value.state.lock() = State::Present(tensor.detach());
    }
}

/// Replays whatever `value` depends on, and then its own op. It keeps a stack of its own, since a
/// region can be deeper than the thread's.
fn restore(value: Arc<Value>) -> Result<Tensor> {
    let mut waiting = Vec::new();
    let mut current = value;
    loop {
        let state = current.state.lock().clone();
        match state {
            State::Present(tensor) => match waiting.pop() {
                Some(consumer) => current = consumer,
                None => return Ok(tensor),
            },
            State::Dropped(replay) => {
                if let Some(input) = replay.advance(&current)? {
                    waiting.push(std::mem::replace(&mut current, input));
                }
            }
        }
    }
}

impl Replay {
    /// Returns an input that must be made first, or else runs the op.
    fn advance(&self, wanted: &Value) -> Result<Option<Arc<Value>>> {
        let mut slot = self.0.lock();
        if let Some(input) = slot.iter().flat_map(|recipe| &recipe.inputs).find_map(Saved::absent) {
            return Ok(Some(Arc::clone(input)));
        }
        if let Some(recipe) = slot.take() {
            recipe.run()?;
        }
        match *wanted.state.lock() {
            State::Present(_) => Ok(None),
            State::Dropped(_) => {
                Err(Error::invalid("recompute", "an earlier replay of this value failed"))
            }
        }
    }

    fn take_inputs(&mut self) -> Vec<Saved> {
        self.0.get_mut().take().map(|recipe| recipe.inputs).unwrap_or_default()
    }
}

impl Recipe {
    fn run(self) -> Result<()> {
        Stamp::check_all(&self.stamps, self.op.name())?;
        let inputs = self.inputs.into_iter().map(Saved::read).collect::<Result<_>>()?;
        let outputs = no_grad(|| self.op.forward(inputs))?;
        let (first, second) = (self.forms, forms(&outputs));
        if first != second {
            let reason = format!("gave {first:?}, and {second:?} when it was recomputed");
            return Err(Error::invalid(self.op.name(), reason));
        }
        for (value, tensor) in self.outputs.iter().zip(outputs) {
            if let Some(value) = value.upgrade()
                && let state @ State::Dropped(_) = &mut *value.state.lock()
            {
                *state = State::Present(tensor.into_detached());
            }
        }
        Ok(())
    }
}

impl Drop for Replay {
    /// Unlinks a long chain in a loop, where dropping it link by link would overflow the stack.
    fn drop(&mut self) {
        let mut orphans = self.take_inputs();
        while let Some(saved) = orphans.pop() {
            if let Saved::Dropped(value) = saved
                && let Some(value) = Arc::into_inner(value)
                && let State::Dropped(replay) = value.state.into_inner()
                && let Some(mut replay) = Arc::into_inner(replay)
            {
                orphans.append(&mut replay.take_inputs());
            }
        }
    }
}
