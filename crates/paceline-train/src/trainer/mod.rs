//! Training, evaluation and sampling.

mod basis;
mod evaluate;
mod generate;
mod memory;
mod options;
mod outcome;
mod profile;
mod rank;
mod setup;
mod summary;
mod train;

pub use evaluate::{Evaluation, Evaluator, Scored};
pub use generate::{Prompt, Sampling, Sequence, generate, logits};
pub use options::Options;
pub use outcome::{Ending, Outcome};
pub use profile::Profile;
pub use train::Training;

use crate::data;
use crate::hub::Download;
use crate::record::StepMetrics;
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
    /// All is ready for the next step.
    Started {
        /// Steps that earlier runs have taken.
        steps_done: u64,
        /// The model's operations for one token, forward and backward.
        flops_per_token: f64,
        /// What all the run's cards together can do in a second, where that is known.
        peak_flops: Option<f64>,
    },
    /// A step is done.
    Step(&'a StepMetrics),
    /// A validation is done.
    Validation {
        /// The step that it followed.
        step: u64,
        /// The mean over all validation tokens.
        loss: f64,
    },
    /// Where a step's time went.
    Profile(&'a Profile),
}

/// Takes the events of a run.
pub type Report<'a> = &'a (dyn Fn(Event<'_>) + Sync);
