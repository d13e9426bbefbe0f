//! A rank's share of its host's memory.

use crate::step::Runner;

/// What a rank takes of its host's memory.
#[derive(Clone, Debug, Default)]
pub(crate) struct HostNeeds {
    /// The size of each block that it pins.
    pub pinned: Vec<usize>,
    /// For the copy from which checkpoints are written.
    pub saving: usize,
    /// For its largest tensor, while that is read from a file.
    loading: usize,
}

impl HostNeeds {
    /// Those of a `runner` that has done its work on the dry back end.
    pub(super) fn of(runner: &Runner<'_>, saving: usize) -> Self {
        let sizes =
            runner.model.held().iter().map(|it| it.parameter.shape().iter().product::<usize>());
        let loading = 3 * size_of::<f32>() * sizes.max().unwrap_or(0);
        Self { pinned: runner.model.device().raw().host_blocks(), saving, loading }
    }

    /// What offloading takes. Loading counts too, since the system cannot take pinned memory back.
    pub fn offloading(&self) -> usize {
        let loading = if self.pinned.is_empty() { 0 } else { self.loading };
        self.pinned.iter().copied().fold(loading, usize::saturating_add)
    }
}
