//! The words that schedules are written in.

use std::fmt;

macro_rules! index_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub usize);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

index_type! {
    /// A position along the pipeline axis, from 0. It runs one or more stages.
    Rank
}
index_type! {
    /// A run of consecutive layers, numbered from 0 in the order of the model.
    Stage
}
index_type! {
    /// A slice of one step's batch, from 0.
    MicroBatch
}

/// What an [`Action`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    /// The stage's outputs from its inputs.
    Forward,
    /// The gradients of the stage's inputs and of its weights.
    Backward,
    /// The gradients of the inputs alone, which is all that the previous stage waits for.
    BackwardInput,
    /// The weight gradients that a `BackwardInput` left for later.
    BackwardWeight,
}

impl Work {
    /// The letter that stands for it in drawings.
    pub fn letter(self) -> char {
        match self {
            Self::Forward => 'F',
            Self::Backward => 'B',
            Self::BackwardInput => 'I',
            Self::BackwardWeight => 'W',
        }
    }

    /// Whether it makes weight gradients, after which nothing of the micro-batch is held.
    pub fn finishes_micro_batch(self) -> bool {
        matches!(self, Self::Backward | Self::BackwardWeight)
    }
}

/// One stage's work on one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Action {
    /// What is computed.
    pub work: Work,
    /// The stage that computes it.
    pub stage: Stage,
    /// The micro-batch that it is computed for.
    pub micro_batch: MicroBatch,
}

impl Action {
    /// `work` of `stage` on the micro-batch with this index.
    pub fn new(work: Work, stage: Stage, micro_batch: usize) -> Self {
        Self { work, stage, micro_batch: MicroBatch(micro_batch) }
    }

    /// What it needs from a neighbouring stage, in a pipeline of `stages`.
    pub fn input(self, stages: usize) -> Option<Transfer> {
        let (from, _) = self.neighbours(stages);
        from.map(|from| Transfer { from, to: self.stage, micro_batch: self.micro_batch })
    }

    /// What it makes for a neighbouring stage, in a pipeline of `stages`.
    pub fn output(self, stages: usize) -> Option<Transfer> {
        let (_, to) = self.neighbours(stages);
        to.map(|to| Transfer { from: self.stage, to, micro_batch: self.micro_batch })
    }

    fn neighbours(self, stages: usize) -> (Option<Stage>, Option<Stage>) {
        let previous = self.stage.0.checked_sub(1).map(Stage);
        let next = (self.stage.0 < stages.saturating_sub(1)).then(|| Stage(self.stage.0 + 1));
        match self.work {
            Work::Forward => (previous, next),
            Work::Backward | Work::BackwardInput => (next, previous),
            Work::BackwardWeight => (None, None),
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { work, stage, micro_batch } = self;
        write!(formatter, "{work:?} of micro-batch {micro_batch} on stage {stage}")
    }
}

/// One micro-batch's activations going to the next stage, or their gradients going back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Transfer {
    /// The stage that makes the tensors.
    pub from: Stage,
    /// The stage that uses them.
    pub to: Stage,
    /// The micro-batch that they belong to.
    pub micro_batch: MicroBatch,
}

impl Transfer {
    /// Whether it carries gradients rather than activations.
    pub fn is_gradient(self) -> bool {
        self.to < self.from
    }

    /// A dense number below `2 * stages * micro_batches`.
    pub(crate) fn index(self, stages: usize) -> usize {
        (self.micro_batch.0 * stages + self.from.0) * 2 + usize::from(self.is_gradient())
    }
}

impl fmt::Display for Transfer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, to, micro_batch } = self;
        let cargo = if self.is_gradient() { "gradients" } else { "activations" };
        write!(
            formatter,
            "the {cargo} of micro-batch {micro_batch} from stage {from} to stage {to}"
        )
    }
}

/// One line of a rank's program.
///
/// Transfers that were started run beside the computation, one after another, each when both of
/// its ranks have come to it. Stages on the same rank hand their tensors over without one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// Waits for the action's input, if another rank sends it, and runs the action.
    Compute(Action),
    /// Starts sending what the last action made.
    StartSend(Transfer),
    /// Makes room for what a later action needs, and starts receiving it.
    StartReceive(Transfer),
    /// Waits until the tensors have been received, and lets go of them.
    FinishSend(Transfer),
}
