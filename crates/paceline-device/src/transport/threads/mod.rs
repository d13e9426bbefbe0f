//! Ranks that are threads of one process.
//!
//! It behaves as NCCL does, or it would hide deadlocks: each rank has a queue, and an operation
//! runs only when it is at the front of the queue of every rank that takes part. There is no thread
//! in the background. An operation is cut into jobs, and the ranks that wait do them.

mod jobs;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use self::jobs::Job;
use super::{Alarm, Group, Operation, Request, Started, Transport, Wait};
use crate::{Buffer, Result};

/// How long a rank stays awake when it has to wait. Waking a thread takes longer than most small
/// all-reduces do.
const STAY_AWAKE: Duration = Duration::from_micros(200);

static LARGEST_WORLD: AtomicUsize = AtomicUsize::new(1);

/// The most ranks that have been threads of this process together.
pub(crate) fn largest_world() -> usize {
    LARGEST_WORLD.load(Ordering::Relaxed)
}

/// Each rank's handle to a new world of `size` ranks.
pub fn world(size: usize, timeout: Duration) -> Vec<Group> {
    LARGEST_WORLD.fetch_max(size, Ordering::Relaxed);
    let alarm = Alarm::new(timeout);
    let hub = Hub::new((0..size).collect(), alarm.clone());
    let group = |rank| Group::world(rank, size, alarm.clone(), End::boxed(&hub, rank));
    (0..size).map(group).collect()
}

#[derive(Debug)]
enum Posted {
    Buffers(Operation, Vec<Buffer>),
    Bytes(Vec<u8>),
}

impl Posted {
    fn peer(&self) -> Option<usize> {
        match self {
            Self::Buffers(operation, _) => operation.peer(),
            Self::Bytes(_) => None,
        }
    }
}

#[derive(Default)]
struct Member {
    /// Operations that have not been cut into jobs yet.
    queue: VecDeque<Posted>,
    /// Jobs left of the operation that this rank is in. The next one cannot begin before it is 0.
    unfinished_jobs: usize,
    finished: usize,
    gathered: Vec<u8>,
    has_left: bool,
}

struct State {
    members: Vec<Member>,
    /// Jobs that nobody has taken, with the ranks whose operation they belong to.
    jobs: Vec<(Job, Vec<usize>)>,
    /// Subgroups that are being formed, by their first member and their size.
    children: HashMap<(usize, usize), Arc<Hub>>,
}

/// What the ranks of one group share.
struct Hub {
    world_ranks: Vec<usize>,
    alarm: Alarm,
    state: Mutex<State>,
    changed: Condvar,
}

impl State {
    /// The ranks that take part in the next operation of `rank`.
    fn participants(&self, rank: usize) -> Option<Vec<usize>> {
        Some(match self.members[rank].queue.front()?.peer() {
            Some(peer) => vec![rank, peer],
            None => (0..self.members.len()).collect(),
        })
    }

    /// Those of them that have not come to it.
    fn absent(&self, rank: usize) -> Vec<usize> {
        let Some(own) = self.members[rank].queue.front() else { return Vec::new() };
        let expected = own.peer().map(|_| rank);
        let mut others = self.participants(rank).unwrap_or_default();
        others.retain(|&other| {
            other != rank
                && self.members[other].queue.front().is_none_or(|next| next.peer() != expected)
        });
        others
    }

    /// Begins the next operation of `rank` if all of its ranks are ready, and says whether it did.
    fn begin(&mut self, rank: usize) -> Result<bool, String> {
        let Some(ranks) = self.participants(rank) else { return Ok(false) };
        if ranks.iter().any(|&rank| self.members[rank].unfinished_jobs > 0)
            || !self.absent(rank).is_empty()
        {
            return Ok(false);
        }
        let posted: Vec<Posted> =
            ranks.iter().filter_map(|&rank| self.members[rank].queue.pop_front()).collect();
        let (jobs, gathered) = jobs::cut(posted)?;
        for &rank in &ranks {
            let member = &mut self.members[rank];
            member.unfinished_jobs = jobs.len();
            if jobs.is_empty() {
                member.gathered.clone_from(&gathered);
                member.finished += 1;
            }
        }
        self.jobs.extend(jobs.into_iter().map(|job| (job, ranks.clone())));
        Ok(true)
    }
}

impl Hub {
    fn new(world_ranks: Vec<usize>, alarm: Alarm) -> Arc<Self> {
        let members = world_ranks.iter().map(|_| Member::default()).collect();
        let state = Mutex::new(State { members, jobs: Vec::new(), children: HashMap::new() });
        Arc::new(Self { world_ranks, alarm, state, changed: Condvar::new() })
    }

    /// Does one piece of the group's work, if there is any, and says whether it did.
    fn work(&self, state: &mut MutexGuard<'_, State>) -> Result<bool, String> {
        if let Some((job, ranks)) = state.jobs.pop() {
            // The job's buffers are dropped before any rank can see that it is done.
            MutexGuard::unlocked(state, || job.run()).map_err(|error| error.to_string())?;
            for rank in ranks {
                let member = &mut state.members[rank];
                member.unfinished_jobs -= 1;
                member.finished += usize::from(member.unfinished_jobs == 0);
            }
            return Ok(true);
        }
        for rank in 0..state.members.len() {
            if state.begin(rank)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Works or waits until `count` operations of `rank` have finished.
    fn finish(&self, rank: usize, count: usize, mut wait: Wait) -> Result<()> {
        let began = Instant::now();
        let mut state = self.state.lock();
        while state.members[rank].finished < count {
            if self.work(&mut state).map_err(|cause| self.alarm.fail(&wait, cause))? {
                self.changed.notify_all();
                continue;
            }
            if began.elapsed() < STAY_AWAKE {
                MutexGuard::unlocked(&mut state, std::thread::yield_now);
                continue;
            }
            let absent = state.absent(rank);
            if !absent.is_empty() {
                wait.peers = absent.iter().map(|&rank| self.world_ranks[rank]).collect();
            }
            self.alarm.check(&wait, began.elapsed())?;
            if let Some(&gone) = absent.iter().find(|&&rank| state.members[rank].has_left) {
                return Err(self
                    .alarm
                    .fail(&wait, format_args!("rank {} has ended", self.world_ranks[gone])));
            }
            self.changed.wait_for(&mut state, Alarm::POLL);
        }
        Ok(())
    }
}

/// One rank's end of a hub.
struct End {
    hub: Arc<Hub>,
    rank: usize,
    posted: AtomicUsize,
}

struct Ticket {
    hub: Arc<Hub>,
    rank: usize,
    count: usize,
    wait: Wait,
}

impl Started for Ticket {
    fn wait(self: Box<Self>) -> Result<()> {
        self.hub.finish(self.rank, self.count, self.wait)
    }
}

impl End {
    fn boxed(hub: &Arc<Hub>, rank: usize) -> Box<dyn Transport> {
        Box::new(Self { hub: Arc::clone(hub), rank, posted: AtomicUsize::new(0) })
    }

    /// Queues an operation, and returns how many this rank has queued with it.
    fn post(&self, posted: Posted) -> usize {
        let mut state = self.hub.state.lock();
        state.members[self.rank].queue.push_back(posted);
        self.hub.changed.notify_all();
        self.posted.fetch_add(1, Ordering::Relaxed) + 1
    }
}

impl Transport for End {
    fn start(
        &self,
        Request { operation, buffers, wait, .. }: Request<'_>,
    ) -> Result<Box<dyn Started>> {
        let count = self.post(Posted::Buffers(operation, buffers.to_vec()));
        Ok(Box::new(Ticket { hub: Arc::clone(&self.hub), rank: self.rank, count, wait }))
    }

    fn gather_bytes(&self, bytes: &[u8], wait: Wait) -> Result<Vec<u8>> {
        let count = self.post(Posted::Bytes(bytes.to_vec()));
        self.hub.finish(self.rank, count, wait)?;
        Ok(std::mem::take(&mut self.hub.state.lock().members[self.rank].gathered))
    }

    fn split(&self, members: &[usize], wait: Wait) -> Result<Option<Box<dyn Transport>>> {
        // The first member makes the subgroup, the others pick it up, and then it is put away.
        let key = (members[0], members.len());
        if self.rank == members[0] {
            let world_ranks = members.iter().map(|&rank| self.hub.world_ranks[rank]).collect();
            self.hub
                .state
                .lock()
                .children
                .insert(key, Hub::new(world_ranks, self.hub.alarm.clone()));
        }
        self.gather_bytes(&[0], wait.clone())?;
        let hub = self.hub.state.lock().children.get(&key).cloned();
        let hub =
            hub.ok_or_else(|| self.hub.alarm.fail(&wait, "the ranks disagree on the groups"))?;
        self.gather_bytes(&[0], wait)?;
        if self.rank == members[0] {
            self.hub.state.lock().children.remove(&key);
        }
        let position = members.partition_point(|&rank| rank < self.rank);
        Ok((members.len() > 1).then(|| Self::boxed(&hub, position)))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.hub.state.lock().members[self.rank].has_left = true;
        self.hub.changed.notify_all();
    }
}
