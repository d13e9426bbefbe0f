//! Training, evaluation and sampling.

mod basis;
mod evaluate;
mod generate;
mod memory;
mod options;
mod outcome;
mod preview;
mod profile;
mod rank;
mod reference;
mod setup;
mod summary;
mod train;
mod validation;
mod waves;

pub use evaluate::{Evaluator, Scored};
pub use generate::{Answer, Generator, Prompter, SamplingChoices, Sequence, Style, logits};
pub use options::Options;
pub use outcome::{Ending, Outcome};
pub use preview::{Preview, ShownSequence};
pub use profile::Profile;
pub use train::Training;
pub use validation::Evaluation;

use crate::data;
use crate::hub::Download;
use crate::record::{Rewards, StepMetrics};
pub use crate::step::{Runner, StepResult, Trainer};

/// Something that the user should see. Only the run's first rank reports.
#[derive(Debug)]
pub enum Event<'a> {
    /// A file is coming from the hub.
    Download(Download<'a>),
    /// The data is being prepared.
    Data(data::Progress<'a>),
    /// A line for the log.
    Note(&'a str),
    /// Host memory is being pinned, for `memory.offload`.
    Pinning {
        /// Bytes so far.
        done: usize,
        /// Bytes in all.
        total: usize,
    },
    /// DPO's reference model is scoring the pairs.
    Reference {
        /// Batches so far.
        done: u64,
        /// Batches in all.
        total: u64,
    },
    /// All is ready for the next step.
    Started {
        /// Steps that earlier runs have taken.
        steps_done: u64,
        /// Steps in the whole run.
        steps: u64,
        /// What all the run's cards together can do in a second, where that is known.
        peak_flops: Option<f64>,
    },
    /// A step is done.
    Step(&'a StepMetrics),
    /// A validation is done.
    Validation {
        /// The step that it followed, or 0 before the first.
        step: u64,
        /// The mean over all validation targets, or for DPO pairs.
        loss: f64,
        /// For DPO.
        rewards: Option<Rewards>,
    },
    /// Where a step's time went.
    Profile(&'a Profile),
}

/// Takes the events of a run.
pub type Report<'a> = &'a (dyn Fn(Event<'_>) + Sync);
