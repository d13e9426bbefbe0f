//! Lets a process see at once that a neighbour on the same machine has died.
//!
//! NCCL does not notice a death over NVLink or shared memory, and srun leaves the other ranks
//! running. So each rank holds a lock on a file, which the kernel drops however the process ends.
//! Where locks do not work, no death is seen and the timeout remains.

use std::fs::{self, File, TryLockError};
use std::io::Write;

use super::Process;
use super::rendezvous::Folder;

/// This rank's lock. The file is empty unless the rank is at work.
pub(super) struct Pulse(File);

/// Tells this machine from others, whose locks may lapse in a fault of the network.
fn machine() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

fn file_name(rank: usize) -> String {
    format!("alive-{rank}")
}

impl Pulse {
    /// Takes the lock. It has to come before the rendezvous, after which the neighbours look for it.
    pub fn start(folder: &Folder, rank: usize) -> Option<Self> {
        folder.write(&file_name(rank), "").ok()?;
        let mut file = File::options().write(true).open(folder.0.join(file_name(rank))).ok()?;
        file.try_lock().ok()?;
        file.write_all(machine()?.as_bytes()).ok()?;
        Some(Self(file))
    }
}

impl Drop for Pulse {
    fn drop(&mut self) {
        let _ = self.0.set_len(0);
    }
}

/// The ranks before and after this one whose locks it can see.
pub(super) struct Neighbours(Vec<(usize, File)>);

impl Neighbours {
    pub fn find(folder: &Folder, process: Process) -> Self {
        let Process { rank, world_size, .. } = process;
        let open = |rank: usize| {
            let is_here = folder.read(&file_name(rank))? == machine()?;
            let file = File::open(folder.0.join(file_name(rank))).ok().filter(|_| is_here)?;
            matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)).then_some((rank, file))
        };
        Self(
            [1, world_size - 1]
                .into_iter()
                .filter_map(|step| open((rank + step) % world_size))
                .collect(),
        )
    }

    /// One whose lock has gone while it was at work.
    pub fn dead(&self) -> Option<usize> {
        let is_dead = |file: &File| {
            file.try_lock_shared().is_ok() && file.metadata().is_ok_and(|it| it.len() > 0)
        };
        self.0.iter().find(|(_, file)| is_dead(file)).map(|&(rank, _)| rank)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_lock_that_goes_is_a_death_unless_its_rank_has_finished() {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder(dir.path().to_owned());
        let [finishing, dying] = [0, 2].map(|rank| Pulse::start(&folder, rank).unwrap());
        let neighbours =
            Neighbours::find(&folder, Process { rank: 1, world_size: 3, local_rank: 1 });
        drop(finishing);
        assert_eq!(neighbours.dead(), None);
        dying.0.unlock().unwrap();
        assert_eq!(neighbours.dead(), Some(2));
    }
}
