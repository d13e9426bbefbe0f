//! Works on a stream of jobs on all cores, in bounded memory, and keeps their order.
//!
//! One thread makes the jobs and deals them out to the workers in turn, and the caller's thread
//! collects their results in the same turn. That needs no buffer but the short channels.

use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::mpsc::sync_channel;
use std::{io, thread};

use paceline_files::{Error, Result};

/// Jobs that may wait for each worker, and results for the collector.
const QUEUE_LENGTH: usize = 8;
/// As much as a main thread has, since a chat template may recurse.
const STACK_BYTES: usize = 8 << 20;

/// Gives `collect` the result of each job that `produce` sends. Each thread makes its own worker.
/// Sending fails once `collect` or a worker has.
pub(super) fn in_order<J: Send, R: Send, W: FnMut(J) -> Result<R>>(
    produce: impl FnOnce(&mut dyn FnMut(J) -> io::Result<()>) -> Result<()> + Send,
    new_worker: impl Fn() -> W + Sync,
    collect: &mut dyn FnMut(R) -> Result<()>,
) -> Result<()> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let builder = || thread::Builder::new().stack_size(STACK_BYTES);
    thread::scope(|scope| {
        let (mut workers, mut results) = (Vec::new(), Vec::new());
        for _ in 0..cores {
            let (job_sender, jobs) = sync_channel(QUEUE_LENGTH);
            let (result_sender, result) = sync_channel(QUEUE_LENGTH);
            let new_worker = &new_worker;
            let worker =
                move || jobs.into_iter().map(new_worker()).all(|it| result_sender.send(it).is_ok());
            builder().spawn_scoped(scope, worker).map_err(Error::no_thread)?;
            workers.push(job_sender);
            results.push(result);
        }
        let reader = move || {
            let mut turn = 0;
            produce(&mut |job| {
                workers[turn].send(job).or(Err(io::ErrorKind::BrokenPipe))?;
                turn = (turn + 1) % workers.len();
                Ok(())
            })
        };
        let reader = builder().spawn_scoped(scope, reader).map_err(Error::no_thread)?;
        // Leaving early drops the receivers, which stops the workers and then the reader.
        (results.iter().cycle())
            .map_while(|worker| worker.recv().ok())
            .try_for_each(|result| collect(result?))?;
        (reader.join()).unwrap_or_else(|_| Err(Error::failure("the reading thread failed")))
    })
}

/// Names `file` in the errors of `work`, and in its panics: libraries have some for damaged input.
pub(super) fn contained<T>(file: &Path, work: impl FnOnce() -> io::Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(io::Error::other("damaged, or beyond what its reader can take")))
        .map_err(|cause| Error::reading(file, cause))
}
