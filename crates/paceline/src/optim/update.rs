//! Applies the update rules. What is offloaded streams through the device in pieces: one is uploaded
//! while the one before it is updated and downloaded. An element's result does not depend on the cuts.

use paceline_device::{Copying, Loan, Stored, Target, compact};

use super::rule::{Operands, Rule, Scaling, State};
use crate::parameter::Shard;
use crate::{DType, Parameter, Result};

/// Elements in a piece: enough for a copy to run at the link's speed.
const GPU_PIECE: usize = 1 << 23;
/// Few enough to stay in a CPU's cache.
const CPU_PIECE: usize = 1 << 10;

/// The update of this rank's shard of one parameter.
#[derive(Clone, Copy)]
pub(super) struct Update<'a> {
    pub rule: &'a Rule,
    pub parameter: &'a Parameter,
    pub state: &'a State,
    pub scaling: Scaling<'a>,
}

/// Some weights of an update, on the device or on their way there.
struct Piece<'a> {
    update: Update<'a>,
    /// The index of the first among the parameter's elements.
    first: usize,
    loans: Operands<Loan>,
}

impl Piece<'_> {
    /// Launches the update, and starts to bring its results home.
    fn run(mut self) -> Result<Vec<Copying>> {
        let Update { rule, parameter, state, scaling } = self.update;
        let buffers = self.loans.try_map(Loan::buffer)?;
        rule.apply((parameter, self.first), &buffers, state.updates + 1, scaling)?;
        self.loans.into_written().map(Loan::give_back).collect()
    }
}

/// The piece that is being uploaded, and the downloads of the one before it.
#[derive(Default)]
struct Stream<'a> {
    coming: Option<Piece<'a>>,
    leaving: Vec<Copying>,
}

impl<'a> Stream<'a> {
    fn push(&mut self, next: Option<Piece<'a>>) -> Result<()> {
        let started = std::mem::replace(&mut self.coming, next).map(Piece::run).transpose()?;
        let earlier = std::mem::replace(&mut self.leaving, started.unwrap_or_default());
        earlier.into_iter().try_for_each(|mut copying| copying.wait())
    }
}

pub(super) fn apply<'a>(updates: impl Iterator<Item = Update<'a>>) -> Result<()> {
    let mut stream = Stream::default();
    for update @ Update { parameter, state, .. } in updates {
        let Shard { range, master, working } = parameter.shard()?;
        let mut whole = Operands {
            gradient: parameter.own_gradient()?,
            master,
            working: (working.dtype() != DType::F32).then_some(working),
            state: state.buffers.clone(),
        };
        let residence = parameter.residence();
        let size = match parameter.device().0.info().target {
            _ if !residence.is_offloaded() => usize::MAX,
            Target::Cpu => CPU_PIECE,
            Target::Cuda => GPU_PIECE,
        };
        parameter.touch();
        for start in (0..range.len().max(1)).step_by(size) {
            let end = range.len().min(start.saturating_add(size));
            let loans = whole.try_map(|stored: &mut Stored| match stored.dtype() {
                DType::I32 => stored.slice(compact::words(start)..compact::words(end))?.lend(),
                _ => stored.slice(start..end)?.lend(),
            })?;
            stream.push(Some(Piece { update, first: range.start + start, loans }))?;
        }
    }
    stream.push(None)?;
    stream.push(None)
}
