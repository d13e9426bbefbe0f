//! The hardware that a plan is for, and how a run's ranks share it.

use std::collections::HashMap;

use paceline::DType;
use paceline_device::{Info, Target};

use super::ceilings::{copy_rate, product_rate};
use super::communicators::{self, CommunicatorPlan};
use super::profile::{AMOUNTS, Kind, Profile};
use crate::model::Architecture;
use crate::run_file::{ParallelSettings, Run};
use crate::{Error, Result};

pub(super) const GIB: f64 = (1u64 << 30) as f64;

fn bytes_of(gib: f64) -> Result<usize> {
    if !AMOUNTS.contains(&gib) {
        let (least, most) = AMOUNTS.into_inner();
        let message = format!("the memory must be from {least} to {most} GiB, but is {gib}");
        return Err(Error::input(message));
    }
    Ok((gib * GIB) as usize)
}

/// Any number of equal cards, or of hosts whose CPU ranks share their memory and cores.
#[derive(Clone, Debug)]
pub struct Machine {
    pub(super) profile: Profile,
    /// Of one card, or of one host.
    memory_bytes: usize,
    /// Of one node, where that is known. Otherwise the profile gives each card's share.
    host_bytes: Option<usize>,
    /// What each rank takes of that beside its arena and NCCL.
    pub(crate) reserve_bytes: usize,
    /// The part of the profile's rates that one rank can use at most.
    most_share: f64,
}

impl Machine {
    /// A built-in card such as `H100`, or the one that a profile file describes.
    pub fn named(name: &str) -> Result<Self> {
        Profile::open(name).map(Self::of_profile)
    }

    /// The `device` that `run` would take here, opened with all cores. Unless it is a built-in card,
    /// its ceilings are measured, which takes about a second.
    pub fn here(run: &Run, device: &paceline::Device) -> Result<Self> {
        let (device, info) = (device.raw(), device.raw().info());
        let mut machine = Self::of_device(info, None)?;
        if Profile::of_product(&info.name).is_none() {
            let dtype = if machine.is_cpu() { DType::F32 } else { DType::BF16 };
            machine.profile.scale_to(product_rate(device, dtype)? / 1e12);
            machine.profile.memory_gb_per_second = copy_rate(device)? / 1e9;
            machine.profile.source = "matmul rate and bandwidth measured just now".to_owned();
        }
        if machine.is_cpu() && run.run.threads > 0 {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            machine.most_share = run.run.threads as f64 / cores as f64;
        }
        Ok(machine)
    }

    /// An open device, with rates that are only typical unless it is a built-in card. On a CPU,
    /// `neighbours` is the number of ranks on this host, if a run has others.
    pub(crate) fn of_device(info: &Info, neighbours: Option<usize>) -> Result<Self> {
        let kind = if info.target == Target::Cpu { Kind::Cpu } else { Kind::Gpu };
        let mut profile = Profile::of_product(&info.name).map_or(Profile::typical(kind), Ok)?;
        profile.name.clone_from(&info.name);
        if !info.fp8 {
            profile.fp8_tflops = 0.0;
        }
        if let (Kind::Cpu, Some(ranks)) = (kind, neighbours) {
            profile.cards_per_node = ranks;
        }
        let machine = Self::of_profile(profile);
        // A device's capacity is what is left of its memory once the reserve is taken.
        let (memory_bytes, host_bytes) =
            (info.capacity + machine.reserve_bytes, Some(paceline_device::cpu::available_bytes()));
        Ok(Self { memory_bytes, host_bytes, ..machine })
    }

    fn of_profile(profile: Profile) -> Self {
        let libraries = if profile.kind == Kind::Gpu { paceline_cuda::RESERVE_BYTES } else { 0 };
        Self {
            memory_bytes: (profile.memory_gib * GIB) as usize,
            reserve_bytes: (profile.context_mib * GIB / 1024.0) as usize + libraries,
            host_bytes: None,
            most_share: 1.0,
            profile,
        }
    }

    /// The same machine with `gib` of memory on each card, the reserve included.
    pub fn with_memory(self, gib: f64) -> Result<Self> {
        Ok(Self { memory_bytes: bytes_of(gib)?, ..self })
    }

    /// The same machine with `gib` of host memory on each node.
    pub fn with_host_memory(self, gib: f64) -> Result<Self> {
        Ok(Self { host_bytes: Some(bytes_of(gib)?), ..self })
    }

    /// What `run` may use of a card, or of a host on which it [computes](Self::is_one_memory).
    pub(super) fn memory_for(&self, run: &Run) -> usize {
        self.memory_bytes.min(run.memory.limit_bytes().unwrap_or(usize::MAX))
    }

    /// The memory of a node that has some of so many `ranks`.
    pub(super) fn host_memory(&self, ranks: usize) -> usize {
        let cards = ranks.min(self.profile.cards_per_node);
        let typical = (self.profile.host_gib * GIB) as usize;
        if self.is_cpu() {
            self.memory_bytes
        } else {
            self.host_bytes.unwrap_or(typical.saturating_mul(cards))
        }
    }

    /// The largest sum over one node's ranks of `amounts`, which has one for each rank.
    pub(super) fn fullest_node(&self, amounts: &[usize]) -> usize {
        let sum = |node: &[usize]| node.iter().copied().fold(0, usize::saturating_add);
        amounts.chunks(self.profile.cards_per_node).map(sum).max().unwrap_or(0)
    }

    /// Whether arenas, offloaded state and the copy for saving all draw on one memory. A limit makes
    /// each CPU rank a card of its own.
    pub(super) fn is_one_memory(&self, run: &Run) -> bool {
        self.is_cpu() && run.memory.limit_gib.is_none()
    }

    /// What the arena of one rank may span, unless offloading would not spare its memory.
    pub(crate) fn arena_bytes(&self, run: &Run, model: &Architecture) -> Option<usize> {
        let share = self.memory_for(run) / self.sharers(run, run.parallel.ranks());
        let beside = self.reserve_bytes + self.nccl_bytes(&run.parallel, model);
        (!self.is_one_memory(run)).then(|| share.saturating_sub(beside))
    }

    /// NCCL's communicators in a run of `model` on that layout.
    pub(super) fn communicators(
        &self,
        parallel: &ParallelSettings,
        model: &Architecture,
    ) -> Vec<CommunicatorPlan> {
        if self.is_cpu() { Vec::new() } else { communicators::planned(parallel, model) }
    }

    /// What they take of each rank's card.
    pub(crate) fn nccl_bytes(&self, parallel: &ParallelSettings, model: &Architecture) -> usize {
        self.communicators(parallel, model).iter().map(|it| it.bytes).sum()
    }

    pub(super) fn is_cpu(&self) -> bool {
        self.profile.kind == Kind::Cpu
    }

    /// What the dry back end has to know to allocate as this machine would in `run`.
    pub(super) fn info(&self, run: &Run) -> Info {
        Info {
            label: self.profile.name.clone(),
            name: self.profile.name.clone(),
            target: if self.is_cpu() { Target::Cpu } else { Target::Cuda },
            capacity: self.memory_bytes.saturating_sub(self.reserve_bytes),
            deterministic: self.is_cpu() || run.run.deterministic,
            fp8: self.profile.fp8_tflops > 0.0,
        }
    }

    /// The node and the card of `rank`. Ranks in one place draw on the same memory.
    fn place(&self, run: &Run, rank: usize) -> (usize, usize) {
        match &run.run.gpus[..] {
            _ if self.is_one_memory(run) => (rank / self.profile.cards_per_node, 0),
            _ if self.is_cpu() => (0, rank),
            [] => (0, rank),
            gpus => (rank / gpus.len(), gpus[rank % gpus.len()]),
        }
    }

    /// The largest sum over one place's ranks of `amounts`, which has one for each rank.
    pub(super) fn fullest(&self, run: &Run, amounts: impl IntoIterator<Item = usize>) -> usize {
        let mut sums = HashMap::new();
        for (rank, amount) in amounts.into_iter().enumerate() {
            let sum: &mut usize = sums.entry(self.place(run, rank)).or_default();
            *sum = sum.saturating_add(amount);
        }
        sums.into_values().max().unwrap_or(0)
    }

    /// What the copy for checkpoints of `checkpoint_bytes` takes of the memory that the ranks
    /// compute in. Beside a GPU it lies in the host's.
    pub(super) fn saving_bytes(&self, run: &Run, ranks: usize, checkpoint_bytes: usize) -> usize {
        let hosts = ranks.div_ceil(self.profile.cards_per_node);
        if self.is_one_memory(run) && run.run.save { checkpoint_bytes.div_ceil(hosts) } else { 0 }
    }

    /// How many of `ranks` share a card or a host, at most.
    pub(super) fn sharers(&self, run: &Run, ranks: usize) -> usize {
        self.fullest(run, std::iter::repeat_n(1, ranks)).max(1)
    }

    /// How many times as long a kernel takes on each of `ranks` as the profile says.
    pub(super) fn slowdown(&self, run: &Run, ranks: usize) -> f64 {
        let on_node = ranks.min(self.profile.cards_per_node);
        (if self.is_cpu() { on_node } else { self.sharers(run, ranks) } as f64)
            .max(self.most_share.recip())
    }
}
