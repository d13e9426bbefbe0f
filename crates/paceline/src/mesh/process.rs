//! What a launcher tells the processes that it starts.

use paceline_device::{Error, Result};

/// A launcher's names for the rank, the size of the world and the rank on this machine. torchrun
/// and mpirun often run inside a Slurm job, whose variables they leave in place, so they come first.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    // Hydra, which is the mpirun of MPICH and of Intel. srun can set the first two as well.
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    // The shell of a batch script has SLURM_PROCID and SLURM_NTASKS too. Only srun makes a step.
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

/// This process's place among those that a launcher has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// Its rank in the world.
    pub rank: usize,
    /// The number of processes, on all machines.
    pub world_size: usize,
    /// Its rank on this machine, which is usually the GPU to open.
    pub local_rank: usize,
}

impl Process {
    /// Reads the variables of torchrun, mpirun or srun. `None` if none of them started the process.
    pub fn from_environment() -> Result<Option<Self>> {
        Self::from_variables(|name| {
            std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
        })
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_step = variable("SLURM_STEP_ID")
            .or_else(|| variable("SLURM_STEPID"))
            .is_some_and(|id| is_srun_step(&id));
        let is_batch_shell = variable("SLURM_JOB_ID").is_some() && !is_step;
        let variable = |name: &str| match name {
            "SLURM_STEP_NUM_TASKS" if is_batch_shell => None,
            "SLURM_STEP_NUM_TASKS" => variable(name).or_else(|| variable("SLURM_NTASKS")),
            _ => variable(name),
        };
        let refuse = |reason: String| Error::invalid("launch", reason);
        let number = |name: &str| {
            let parse = |text: String| {
                text.trim()
                    .parse()
                    .map_err(|_| refuse(format!("{name} is \"{text}\", not a whole number")))
            };
            variable(name).map(parse).transpose()
        };
        let is_present =
            |names: &&[&str; 3]| variable(names[0]).is_some() && variable(names[1]).is_some();
        let Some(&[rank_name, size_name, local_name]) = LAUNCHERS.iter().find(is_present) else {
            return Ok(None);
        };
        let (rank, world_size): (usize, usize) =
            (number(rank_name)?.unwrap_or(0), number(size_name)?.unwrap_or(0));
        if rank >= world_size {
            return Err(refuse(format!(
                "{rank_name} is {rank}, but the world has only {world_size} ranks"
            )));
        }
        let local_name = match local_name {
            "MPI_LOCALRANKID" if variable(local_name).is_none() => "SLURM_LOCALID",
            _ => local_name,
        };
        Ok(Some(Self { rank, world_size, local_rank: number(local_name)?.unwrap_or(rank) }))
    }

    /// The variables that `rank` needs in its environment to share a GPU with other ranks of a run
    /// on one machine. NCCL allows that only to ranks that seem to be on different machines, and
    /// then moves their data over loopback sockets: good for a rehearsal, and slow.
    pub fn shared_gpu_variables(rank: usize) -> Vec<(&'static str, String)> {
        let fixed = [
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_NET", "Socket"),
            ("NCCL_IB_DISABLE", "1"),
            ("NCCL_RAS_ENABLE", "0"),
        ];
        let fixed = fixed.into_iter().map(|(name, value)| (name, value.to_owned()));
        fixed.chain([("NCCL_HOSTID", format!("paceline-rank-{rank}"))]).collect()
    }
}

/// Slurm numbers the steps of srun from 0, and its own (batch, interactive) from the top of `u32`.
fn is_srun_step(id: &str) -> bool {
    id.parse::<u32>().is_ok_and(|id| id < 0xffff_fff0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(variables: &str) -> Result<Option<[usize; 3]>> {
        let lookup = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        };
        Ok(Process::from_variables(lookup)?.map(|it| [it.rank, it.world_size, it.local_rank]))
    }

    #[test]
    fn each_launcher_is_recognized_and_the_inner_one_wins() -> Result<()> {
        let batch = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_LOCALID=0";
        let srun = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_NTASKS=16 SLURM_LOCALID=1";
        let mpirun = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1";
        assert_eq!(place("")?, None);
        assert_eq!(place("SLURM_NTASKS=16")?, None);
        assert_eq!(place(batch)?, None);
        assert_eq!(
            place(&format!("{batch} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1"))?,
            None
        );
        assert_eq!(place(srun)?, Some([9, 16, 1]));
        assert_eq!(place("SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_LOCALID=1")?, Some([1, 2, 1]));
        assert_eq!(place(&format!("{srun} {mpirun}"))?, Some([3, 4, 1]));
        let hydra = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=2";
        assert_eq!(place(&format!("{batch} {hydra}"))?, Some([5, 8, 2]));
        assert_eq!(place(&format!("{srun} {hydra}"))?, Some([5, 8, 2]));
        assert_eq!(place(&format!("{srun} PMI_RANK=9 PMI_SIZE=16"))?, Some([9, 16, 1]));
        assert_eq!(place(&format!("{srun} RANK=5 WORLD_SIZE=8 LOCAL_RANK=2"))?, Some([5, 8, 2]));
        Ok(())
    }

    #[test]
    fn variables_that_make_no_sense_are_named() {
        let message = |variables| place(variables).unwrap_err().to_string();
        assert!(message("RANK=one WORLD_SIZE=2").contains("RANK is \"one\""));
        assert!(
            message("RANK=2 WORLD_SIZE=2").contains("RANK is 2, but the world has only 2 ranks")
        );
    }
}
