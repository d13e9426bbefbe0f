//! Lets one process fill a cache while the others wait, for as long as that takes.
//!
//! The first rank goes first, which fills a cache that all share. Then the first rank of each machine
//! goes, which fills its machine's own. Then the others find theirs full. None of this needs a lock.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use paceline::{Group, Process};
use paceline_device::transport::Collectives;

use crate::ranks::from_all;
use crate::{Error, Result};

/// The longest that a rank at work keeps the others waiting for a word.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Runs `work`, which must not talk to other ranks, on every rank of `world`. All of them call it,
/// and if it fails on one, all get that error.
pub(super) fn in_waves<T: Send>(
    world: &Group,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    match Process::from_environment()?.filter(|process| process.world_size > 1) {
        Some(process) => as_process(world, process.local_rank, work),
        // Ranks that are threads share what they open.
        None => work(),
    }
}

fn as_process<T: Send>(
    world: &Group,
    local_rank: usize,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    const WAVES: usize = 3;
    let own = usize::from(world.rank() > 0) + usize::from(world.rank() > 0 && local_rank > 0);
    let sit_out = |_| wave(world, || Ok(()));
    (0..own).try_for_each(sit_out)?;
    let value = wave(world, work)?;
    (own + 1..WAVES).try_for_each(sit_out).map(|()| value)
}

/// Returns once the `work` of all ranks is done. Until then they keep talking, so no wait times out.
fn wave<T: Send>(world: &Group, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pause = HEARTBEAT.min(world.alarm().timeout() / 4);
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        let worker = thread::Builder::new().name("opener".into());
        worker
            .spawn_scoped(scope, move || sender.send(work()).is_ok())
            .map_err(Error::no_thread)?;
        let mut result = None;
        loop {
            result = result.or_else(|| match receiver.recv_timeout(pause) {
                Ok(result) => Some(result),
                Err(RecvTimeoutError::Timeout) => None,
                Err(_) => Some(Err(Error::failure("opening the run's files failed"))),
            });
            let own = result.as_ref().map(|it| it.as_ref().map(drop).map_err(Error::clone));
            let all = from_all(world, &own)?;
            let is_done = all.iter().all(Option::is_some);
            all.into_iter().flatten().collect::<Result<()>>()?;
            if let Some(result) = result.take_if(|_| is_done) {
                return result;
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use paceline::{Layout, Mesh};

    use super::*;

    /// Two machines of two ranks.
    fn on_machines<T: Send>(work: impl Fn(usize) -> Result<T> + Sync) -> Vec<Result<T>> {
        let rank = |mesh: &Mesh| {
            let rank = mesh.world().rank();
            Ok::<_, Error>(as_process(mesh.world(), rank % 2, || work(rank)))
        };
        Mesh::on_threads_within(Layout::default().data(4), Duration::from_secs(2), rank).unwrap()
    }

    #[test]
    fn the_first_ranks_go_first_and_may_outlast_the_timeout() {
        let order = Mutex::new(Vec::new());
        let results = on_machines(|rank| {
            thread::sleep(Duration::from_millis([2500, 0, 200, 0][rank]));
            order.lock().unwrap().push(rank);
            Ok(rank)
        });
        assert_eq!(results.into_iter().collect::<Result<Vec<_>>>().unwrap(), [0, 1, 2, 3]);
        assert_eq!(order.into_inner().unwrap()[..2], [0, 2]);
    }

    #[test]
    fn every_rank_gets_the_error_of_one() {
        let results =
            on_machines(|rank| if rank == 2 { Err(Error::input("no room")) } else { Ok(()) });
        assert!(
            results.iter().all(|it| matches!(it, Err(Error::Input(cause)) if cause == "no room"))
        );
    }
}
