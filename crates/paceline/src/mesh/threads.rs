//! Work that several threads or processes do together, and that must not leave any of them waiting.

use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use std::thread;

use paceline_device::transport::{Alarm, Cause};

use crate::{Error, Group, Result};

/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Runs `work`, and stops the other ranks of `group`'s world if it fails or panics.
pub(crate) fn guarded<T, E: Display>(
    group: &Group,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    match panic::catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.inspect_err(|error| group.abort(error)),
        Err(panic) => {
            group.abort("it panicked");
            panic::resume_unwind(panic)
        }
    }
}

/// Runs `work` on a thread for each of a world's `ranks`, and returns all their values. If several
/// fail, it returns the error of the rank that raised `alarm`, since the others follow from it.
pub(crate) fn on_own_threads<R, T, E>(
    ranks: Vec<R>,
    alarm: &Alarm,
    work: impl Fn(R) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E>
where
    R: Send,
    T: Send,
    E: From<Error> + Display + Send,
{
    let results = thread::scope(|scope| {
        let spawn = |(index, rank): (usize, R)| {
            let builder =
                thread::Builder::new().name(format!("rank {index}")).stack_size(STACK_BYTES);
            builder.spawn_scoped(scope, || work(rank)).map_err(|error| {
                let error =
                    Error::Backend(format!("cannot start a thread for rank {index}: {error}"));
                alarm.raise(Cause::Other, &error);
                error
            })
        };
        let threads = ranks.into_iter().enumerate().map(spawn).collect::<Result<Vec<_>>>()?;
        let joined = threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
        Ok::<Vec<Result<T, E>>, Error>(joined.collect())
    })?;
    let cause = match alarm.cause() {
        Some(Cause::RankFailed(rank) | Cause::WaitFailed(rank))
            if results.get(rank).is_some_and(Result::is_err) =>
        {
            rank
        }
        _ => 0,
    };
    results.into_iter().skip(cause).collect()
}
