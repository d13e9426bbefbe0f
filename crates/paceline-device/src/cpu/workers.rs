//! Shares a kernel's tasks between the caller's thread and a pool.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

/// Elements that are worth a task of their own.
pub(super) const TASK: usize = 1 << 15;

/// Elements of each of a few buffers that fit the first-level cache together.
pub(super) const PIECE: usize = 1 << 10;

/// More threads than any machine has cores, and few enough to start in a moment.
const MOST_THREADS: usize = 4096;

/// The threads of a device. The default is the caller's alone.
#[derive(Default)]
pub(super) struct Workers {
    pool: Option<ThreadPool>,
}

/// Cuts `range` into runs of `size`, of which the last may be shorter.
pub(super) fn cut(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// Run number `index` of those that [`cut`] makes of `0..len`.
pub(super) fn run(index: usize, size: usize, len: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

impl Workers {
    pub fn new(threads: usize) -> Result<Self> {
        let threads = match threads {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            1..=MOST_THREADS => threads,
            _ => {
                let reason = format!("{threads} is more than {MOST_THREADS}; 0 uses every core");
                return Err(Error::invalid("threads", reason));
            }
        };
        let builder = ThreadPoolBuilder::new().thread_name(|index| format!("paceline-cpu-{index}"));
        let pool = (threads > 1).then(|| builder.num_threads(threads - 1).build()).transpose();
        let failed = |error| Error::Backend(format!("cannot start {threads} threads: {error}"));
        Ok(Self { pool: pool.map_err(failed)? })
    }

    pub fn threads(&self) -> usize {
        1 + self.pool.as_ref().map_or(0, ThreadPool::current_num_threads)
    }

    /// Runs `task` for each index below `count`. The caller works too, so a short kernel never
    /// waits for a sleeping thread to start it.
    pub fn each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let Some(pool) = self.pool.as_ref().filter(|_| count > 1) else {
            return (0..count).for_each(task);
        };
        let next = AtomicUsize::new(0);
        let work = || {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            indices.take_while(|&index| index < count).for_each(task);
        };
        pool.in_place_scope(|scope| {
            for _ in 1..count.min(self.threads()) {
                scope.spawn(|_| work());
            }
            work();
        });
    }

    /// Runs `task` on runs of `size` that cover `0..len`.
    pub fn runs(&self, len: usize, size: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        self.each(len.div_ceil(size), &|index| task(run(index, size, len)));
    }

    /// Runs `task` on runs of rows that have `width` elements each; on none if that is zero.
    pub fn rows(&self, rows: usize, width: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        if width > 0 {
            self.runs(rows, TASK.div_ceil(width), task);
        }
    }

    /// Runs `task` on each [`PIECE`] of `0..len`.
    pub fn pieces(&self, len: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        self.runs(len, TASK, &|range| cut(range, PIECE).for_each(task));
    }
}
