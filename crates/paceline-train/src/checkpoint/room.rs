//! Whether the disk will hold what a run is going to save.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use paceline_device::Bytes;

use crate::run_file::CheckpointSettings;
use crate::{Error, Result};

/// What a run has yet to write.
pub(super) struct Needs<'a> {
    pub settings: &'a CheckpointSettings,
    /// The steps that are done, and the step that the run ends with.
    pub done: u64,
    pub last: u64,
    /// How many checkpoints there are already.
    pub existing: u64,
    pub checkpoint_bytes: u64,
    pub model_bytes: u64,
}

impl Needs<'_> {
    /// Refuses a `folder` whose `free` bytes will not hold the next checkpoint. It returns a
    /// warning if they will not hold the later ones and the model.
    pub fn check(&self, folder: &Path, free: u64) -> Result<Option<String>> {
        let (folder, peak) = (folder.display(), self.peak_bytes());
        let [one, all, room] = [self.checkpoint_bytes, peak, free].map(|it| Bytes(it as usize));
        if self.done < self.last && free < self.checkpoint_bytes {
            return Err(Error::input(format!(
                "a checkpoint takes {one}, and the disk of {folder} has only {room} free; make \
                 room there, or use a run.dir on a larger disk. The whole run needs {all}"
            )));
        }
        let fewer = match self.settings {
            CheckpointSettings { keep_every: 1.., .. } => ", or raise checkpoint.keep_every",
            CheckpointSettings { keep: 2.., every: 1.., .. } => ", or lower checkpoint.keep",
            CheckpointSettings { .. } => "",
        };
        Ok((free < peak).then(|| {
            format!(
                "the run will need {all} for its model and its checkpoints of {one} each, and the \
                 disk of {folder} has only {room} free; make room there{fewer}"
            )
        }))
    }

    /// The most that the run will have added to the disk at any time.
    fn peak_bytes(&self) -> u64 {
        let CheckpointSettings { every, keep, keep_every } = *self.settings;
        let multiples = |of: u64| {
            let up_to = |step: u64| step.checked_div(of).unwrap_or(0);
            up_to(self.last).saturating_sub(up_to(self.done))
        };
        let is_last_apart = self.done < self.last && self.last.checked_rem(every) != Some(0);
        let saves = multiples(every) + u64::from(is_last_apart);
        let milestones = multiples(least_common_multiple(every, keep_every));
        let kept =
            saves.min((keep as u64).saturating_sub(self.existing).saturating_add(milestones));
        // A checkpoint is written before the one that it replaces goes, and the model after that.
        let passing = if saves > kept { self.checkpoint_bytes } else { 0 };
        kept.saturating_mul(self.checkpoint_bytes).saturating_add(passing.max(self.model_bytes))
    }
}

fn least_common_multiple(first: u64, second: u64) -> u64 {
    let (mut divisor, mut rest) = (first, second);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    first.checked_div(divisor).unwrap_or(0).saturating_mul(second)
}

/// The room on the disk of `path`. Some file systems, such as mounted buckets, report no size.
pub(super) fn free_bytes(path: &Path) -> Option<u64> {
    let path = path.ancestors().find(|it| it.exists()).unwrap_or(Path::new("."));
    let (path, mut disk) = (CString::new(path.as_os_str().as_bytes()).ok()?, MaybeUninit::uninit());
    // SAFETY: the path ends with a zero, and a call that succeeds has filled the struct.
    let disk = unsafe {
        (libc::statvfs(path.as_ptr(), disk.as_mut_ptr()) == 0).then(|| disk.assume_init())?
    };
    let free = u128::from(disk.f_bavail) * u128::from(disk.f_frsize);
    u64::try_from(free).ok().filter(|_| disk.f_blocks > 0 && disk.f_frsize > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_counts_what_is_kept_the_save_in_passing_and_the_model() {
        let peak = |(every, keep, keep_every), done, existing| {
            let settings = &CheckpointSettings { every, keep, keep_every };
            Needs { settings, done, last: 100, existing, checkpoint_bytes: 30, model_bytes: 10 }
                .peak_bytes()
        };
        assert_eq!(peak((0, 3, 0), 0, 0), 30 + 10);
        assert_eq!(peak((40, 3, 0), 0, 0), 3 * 30 + 10);
        assert_eq!(peak((10, 3, 0), 0, 0), 4 * 30);
        assert_eq!(peak((10, 3, 0), 50, 3), 30);
        assert_eq!(peak((10, 1, 15), 0, 0), (3 + 2) * 30);
        assert_eq!(peak((10, 3, 0), 100, 3), 10);
    }
}
