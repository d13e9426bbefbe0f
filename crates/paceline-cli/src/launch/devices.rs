//! Which device each rank gets.

use std::collections::HashSet;
use std::{env, thread};

use paceline::{Device, Process};

use paceline_train::Note;
use paceline_train::run_file::{DeviceChoice, RunSettings};
use paceline_train::{Error, Result};

/// A rank's place on its machine.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seat {
    rank: usize,
    ranks: usize,
    /// Whether a launcher started it, which may show each rank only its own GPU.
    is_launched: bool,
}

impl Seat {
    /// One of `ranks` that this command starts.
    pub fn local(rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, is_launched: false }
    }

    pub fn launched(process: Process) -> Self {
        let names = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"];
        let ranks = names.iter().find_map(|name| env::var(name).ok()?.parse().ok());
        Self {
            rank: process.local_rank,
            ranks: ranks.unwrap_or(process.world_size),
            is_launched: true,
        }
    }
}

/// What a run computes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hardware {
    Cpu,
    /// This many are visible.
    Gpus(usize),
}

impl Hardware {
    /// Resolves `run.device` for a world of `ranks`, without taking memory on any GPU.
    pub fn choose(settings: &RunSettings, ranks: usize, note: Note<'_>) -> Result<Self> {
        if settings.device == DeviceChoice::Cpu {
            return Ok(Self::Cpu);
        }
        match (usable_gpus(settings, ranks), settings.device) {
            (Ok((count, name)), DeviceChoice::Auto) => {
                note(&format!("Using the GPU: {name}."));
                Ok(Self::Gpus(count))
            }
            (Ok((count, _)), _) => Ok(Self::Gpus(count)),
            (Err(reason), DeviceChoice::Auto) => {
                note(&format!("Using the CPU, since no GPU can be used. {reason}."));
                Ok(Self::Cpu)
            }
            (Err(reason), _) => Err(Error::input(format!(
                "run.device is \"cuda\", but no GPU can be used. {reason}"
            ))),
        }
    }

    /// The GPU of the rank at `seat`, or none on the CPU.
    pub fn gpu(self, settings: &RunSettings, seat: Seat) -> Result<Option<usize>> {
        let (Self::Gpus(count), Seat { rank, ranks, .. }) = (self, seat) else { return Ok(None) };
        let gpus = &settings.gpus;
        let problem = match gpus.get(rank) {
            Some(&gpu) if gpu < count => return Ok(Some(gpu)),
            Some(gpu) => {
                format!("run.gpus names GPU {gpu}, but only {count} can be seen, counted from 0")
            }
            None if !gpus.is_empty() => {
                format!(
                    "run.gpus has {} entries, but this machine has {} ranks; give one for each",
                    gpus.len(),
                    ranks.max(rank + 1)
                )
            }
            None if rank < count => return Ok(Some(rank)),
            None if count == 1 && seat.is_launched => return Ok(Some(0)),
            None => format!(
                "{} ranks need a GPU each, but only {count} can be seen; use fewer ranks, rehearse the layout \
                 with a GPU named for each rank, as in run.gpus = [0, 0], or set run.device = \"cpu\"",
                ranks.max(rank + 1)
            ),
        };
        Err(Error::input(problem))
    }

    pub fn open(self, settings: &RunSettings, seat: Seat) -> Result<Device> {
        let share = || {
            thread::available_parallelism()
                .map_or(1, |cores| (cores.get() / seat.ranks.max(1)).max(1))
        };
        Ok(match self.gpu(settings, seat)? {
            Some(gpu) if settings.deterministic => Device::cuda_deterministic(gpu)?,
            Some(gpu) => Device::cuda(gpu)?,
            None if settings.threads == 0 => Device::cpu_with_threads(share())?,
            None => Device::cpu_with_threads(settings.threads)?,
        })
    }
}

/// How many GPUs there are and the name of the first one to be used, or why none can be.
fn usable_gpus(settings: &RunSettings, ranks: usize) -> Result<(usize, String), String> {
    let report = paceline_cuda::report();
    report.driver.version.as_ref().map_err(ToString::to_string)?;
    let card =
        report.cards.get(settings.gpus.first().copied().unwrap_or(0)).or(report.cards.first());
    let card = card.ok_or("The driver shows none; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")?;
    if !card.is_supported() {
        return Err(card.to_string());
    }
    let needed = report.libraries.iter().filter(|library| ranks > 1 || library.name != "NCCL");
    for library in needed {
        library.version.as_ref().map_err(ToString::to_string)?;
    }
    Ok((report.cards.len(), card.name.clone()))
}

/// What NCCL has to find in the environment of `rank`, if `run.gpus` names a GPU twice.
pub(super) fn sharing_variables(
    settings: &RunSettings,
    rank: usize,
    world_size: usize,
) -> Vec<(&'static str, String)> {
    let used = &settings.gpus[..settings.gpus.len().min(world_size)];
    if used.iter().collect::<HashSet<_>>().len() == used.len() {
        return Vec::new();
    }
    let mut variables = Process::shared_gpu_variables(rank);
    // Loopback does not reach the ranks of other machines.
    variables.retain(|(name, _)| used.len() == world_size || *name != "NCCL_SOCKET_IFNAME");
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_gpus(gpus: &[usize]) -> RunSettings {
        RunSettings { gpus: gpus.to_vec(), ..RunSettings::default() }
    }

    #[test]
    fn each_rank_gets_its_gpu_or_the_reason_why_not() {
        let gpu = |count, gpus: &[usize], seat| {
            Hardware::Gpus(count).gpu(&with_gpus(gpus), seat).map_err(|error| error.to_string())
        };
        let (second, launched) =
            (Seat::local(1, 2), Seat { is_launched: true, ..Seat::local(3, 4) });
        assert_eq!(gpu(2, &[], second), Ok(Some(1)));
        assert_eq!(gpu(1, &[0, 0], second), Ok(Some(0)));
        assert_eq!(gpu(1, &[], launched), Ok(Some(0)));
        assert_eq!(gpu(8, &[], launched), Ok(Some(3)));
        assert!(gpu(1, &[], second).unwrap_err().contains("2 ranks need a GPU each, but only 1"));
        assert!(gpu(2, &[], launched).unwrap_err().contains("4 ranks need a GPU each, but only 2"));
        assert!(
            gpu(2, &[0], second).unwrap_err().contains("1 entries, but this machine has 2 ranks")
        );
        assert!(gpu(2, &[0, 2], second).unwrap_err().contains("names GPU 2"));
    }

    #[test]
    fn nccl_is_told_of_a_shared_gpu_only_if_there_is_one() {
        let names = |gpus: &[usize], world_size| -> Vec<&str> {
            sharing_variables(&with_gpus(gpus), 0, world_size)
                .into_iter()
                .map(|(name, _)| name)
                .collect()
        };
        assert!(names(&[], 2).is_empty() && names(&[0, 1, 0], 2).is_empty());
        assert!(
            ["NCCL_HOSTID", "NCCL_SOCKET_IFNAME"]
                .iter()
                .all(|name| names(&[0, 0], 2).contains(name))
        );
        assert!(!names(&[0, 0], 4).contains(&"NCCL_SOCKET_IFNAME"));
    }
}
