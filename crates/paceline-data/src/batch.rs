//! Samples as the model takes them.

use std::ops::Range;

/// The target of an input whose successor is not to be predicted.
pub(super) const NO_TARGET: i32 = -1;

/// One sample of the [`Corpus`](super::Corpus) that gave it out. It has the same tokens on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SampleId {
    /// Among the training sources and then the validation sources.
    pub(super) source: usize,
    pub(super) index: u64,
    /// The tokens by which a sample of documents starts later.
    pub(super) shift: u64,
}

/// Some samples' tokens, as `[sequences, sequence_length]`. A sample is one sequence, or for pairs
/// two: the chosen examples, and then the rejected ones.
///
/// Padding follows a sequence's last example. Each of its tokens has position 0 and no target, so
/// it attends only to itself. Its id says nothing, since examples may hold the same one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// Token ids, all inside the vocabulary.
    pub inputs: Vec<i32>,
    /// The token that follows each input. A negative one does not count.
    pub targets: Vec<i32>,
    /// With examples or `mask_documents`, each input's position: 0 at the start of a sequence, and
    /// wherever attention starts anew.
    pub positions: Option<Vec<i32>>,
    /// The targets that count in the whole step, on all ranks. The summed loss is divided by this.
    pub step_targets: u64,
    /// The pairs in these sequences, in the order of their samples.
    pub pairs: Vec<Pair>,
    /// The pairs in the whole step, on all ranks.
    pub step_pairs: u64,
}

/// Where a pair's examples lie in a [`Batch`]: in the two sequences of one sample.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pair {
    /// The chosen example, prompt included, as indices into the batch's inputs and targets.
    pub chosen: Range<usize>,
    /// The rejected example, likewise.
    pub rejected: Range<usize>,
}
