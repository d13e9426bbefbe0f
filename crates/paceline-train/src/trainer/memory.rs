//! Refuses a run that would not fit, before it allocates anything, and pins its host memory.

use std::collections::BTreeMap;

use paceline::{Device, Mesh};
use paceline_device::{Bytes, Info, Target};
use serde::{Deserialize, Serialize};

use super::{Event, Report};
use crate::hf::ModelConfig;
use crate::model::Structure;
use crate::plan::{
    HostNeeds, Machine, Task, at_least, cheapest_change, check_step, communicators, filling, needs,
};
use crate::ranks::from_all;
use crate::run_file::Run;
use crate::{Error, Result, thread_pool};

/// What one rank wants of one memory.
#[derive(Clone, Serialize, Deserialize)]
struct Claim {
    /// The same for all ranks that draw on this memory.
    memory: String,
    capacity: usize,
    /// Whether that is `memory.limit_gib`. The arena then counts with its reserve.
    is_limit: bool,
    /// With NCCL's buffers.
    arena: usize,
    /// For the copy from which checkpoints are written.
    saving: usize,
    offloading: usize,
}

/// All claims on one memory together.
struct Place {
    ranks: Vec<usize>,
    sum: Claim,
}

impl Place {
    fn needed(&self) -> usize {
        self.sum.arena.saturating_add(self.sum.saving).saturating_add(self.sum.offloading)
    }
}

/// The bytes of one activation, if that alone is too much. The run then cannot fit, and is not
/// rehearsed, since its tokens may be too many for the host.
fn oversized_activation(run: &Run, structure: &Structure, info: &Info) -> Option<usize> {
    let tokens = (run.sequences(run.micro_batch_size()) * structure.sequence_length) as f64;
    let bytes = 2.0 * tokens * structure.architecture.hidden as f64
        / (run.parallel.tensor * run.parallel.context) as f64;
    (bytes > info.capacity as f64).then_some(bytes as usize)
}

/// A rank's claims on its device's memory, on the run's limit, and on its host's memory. On a CPU the
/// first and the last are one.
fn claims(run: &Run, info: &Info, arena: usize, needs: &HostNeeds) -> Vec<Claim> {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let (saving, offloading) = (needs.saving, needs.offloading());
    let on_host = |capacity, arena| Claim {
        memory: host.clone(),
        capacity,
        is_limit: false,
        arena,
        saving,
        offloading,
    };
    // A launcher may show each rank its own GPU as number 0; only `run.gpus` makes ranks share one.
    let owner = match info.target {
        Target::Cpu => format!("{} {:?}", std::process::id(), std::thread::current().id()),
        Target::Cuda if run.run.gpus.is_empty() => std::process::id().to_string(),
        Target::Cuda => String::new(),
    };
    let memory = format!("{host} {} {owner}", info.label);
    let on_card = Claim { memory, saving: 0, offloading: 0, ..on_host(info.capacity, arena) };
    let limit = run.memory.limit_bytes().map(|capacity| Claim {
        memory: format!("{} limit", on_card.memory),
        capacity,
        is_limit: true,
        arena: arena
            .saturating_add(Machine::of_device(info, None).map_or(0, |it| it.reserve_bytes)),
        ..on_card
    });
    let others = match info.target {
        Target::Cpu => vec![on_host(info.capacity, arena)],
        Target::Cuda => vec![on_card, on_host(paceline_device::cpu::available_bytes(), 0)],
    };
    limit.into_iter().chain(others).collect()
}

/// The memory with the largest shortfall, if any has one. `claims` has each rank's needs.
fn overfull(claims: Vec<Vec<Claim>>) -> Option<Place> {
    let mut places = BTreeMap::<String, Place>::new();
    for (rank, claims) in claims.into_iter().enumerate() {
        for claim in claims {
            let empty = Place {
                ranks: Vec::new(),
                sum: Claim { arena: 0, saving: 0, offloading: 0, ..claim.clone() },
            };
            let Place { ranks, sum } = places.entry(claim.memory).or_insert(empty);
            ranks.push(rank);
            sum.arena = sum.arena.saturating_add(claim.arena);
            sum.saving = sum.saving.saturating_add(claim.saving);
            sum.offloading = sum.offloading.saturating_add(claim.offloading);
        }
    }
    let lack = |place: &Place| place.needed().saturating_sub(place.sum.capacity);
    places.into_values().max_by_key(lack).filter(|place| lack(place) > 0)
}

/// Refuses a run that would not fit, counting together the ranks that share a memory. All ranks
/// give the same refusal, which one of them words.
///
/// Otherwise it pins the host memory that the rank will use, and returns the [room](Run::with_room)
/// on its device.
pub(super) fn prepare(
    run: &Run,
    (config, structure): (&ModelConfig, &Structure),
    task: Task,
    (device, mesh): (&Device, &Mesh),
    report: Report<'_>,
) -> Result<usize> {
    let (world, model) = (mesh.world(), &structure.architecture);
    check_step(run, model)?;
    let nccl = Machine::of_device(device.raw().info(), None)?.nccl_bytes(&run.parallel, model);
    let unplanned = connect(run, structure, device, mesh)?.saturating_sub(nccl);
    let info = &mut device.raw().info().clone();
    info.capacity = info.capacity.saturating_sub(unplanned);
    let info = &*info;
    let capacity = from_all(world, &info.capacity)?.into_iter().fold(info.capacity, usize::min);
    let smallest = &Info { capacity, ..info.clone() };
    let (filled, (arena, host)) = match oversized_activation(run, structure, smallest) {
        Some(bytes) => (run.clone(), (bytes, HostNeeds::default())),
        None => {
            let (place, machine) = ((info, world.rank()), Machine::of_device(smallest, None)?);
            let filled = filling(run, structure, task, place, machine.arena_bytes(run, model))?;
            let needs = needs(&filled, structure, task, place)?;
            (filled, needs)
        }
    };
    let claims = claims(run, info, arena.saturating_add(nccl), &host);
    let Some(place) = overfull(from_all(world, &claims)?) else {
        return pin(device, &host.pinned, report).map(|()| filled.room());
    };
    let speaks = world.rank() == place.ranks[0];
    let words =
        if speaks { refusal(run, config, structure, task, info, &place) } else { String::new() };
    Err(Error::input(from_all(world, &words)?.concat()))
}

/// Has NCCL make the connections that a step will use, and returns what it has taken of the card.
fn connect(run: &Run, structure: &Structure, device: &Device, mesh: &Mesh) -> Result<usize> {
    /// NCCL treats all larger messages alike.
    const LARGEST_MESSAGE: usize = 256 << 20;
    let device = device.raw();
    if device.info().target == Target::Cpu || mesh.world().size() == 1 {
        return Ok(0);
    }
    let bytes = structure.parameters().saturating_mul(size_of::<f32>()).min(LARGEST_MESSAGE);
    for communicator in communicators(&run.parallel, &structure.architecture) {
        device.outside_peak(|| communicator.connect(mesh, device, bytes))?;
    }
    // On a shared card it would count the other ranks' memory too.
    Ok(if run.run.gpus.is_empty() { paceline_cuda::taken_bytes(device)? } else { 0 })
}

/// Pins `blocks` of host memory, so that a limit on locked memory shows before the first step.
fn pin(device: &Device, blocks: &[usize], report: Report<'_>) -> Result<()> {
    let (device, total) = (device.raw(), blocks.iter().sum::<usize>());
    // A resume that has met a damaged checkpoint comes here again.
    if total == 0 || !device.host_blocks().is_empty() {
        return Ok(());
    }
    thread_pool::start()?;
    let pinning = device.pin_ahead(blocks, &|done| report(Event::Pinning { done, total }));
    pinning.map_err(|cause| {
        let (total, done) = (at_least(total), Bytes(device.host_blocks().iter().sum()));
        Error::input(format!(
            "memory.offload needs {total} of locked host memory, and only {done} could be locked: \
             {cause}\nRaise the limit, with `ulimit -l unlimited` or a container's `--ulimit \
             memlock=-1`, or offload less: memory.state = \"compact\" needs under half as much, and \
             changes the arithmetic"
        ))
    })
}

fn refusal(
    run: &Run,
    config: &ModelConfig,
    structure: &Structure,
    task: Task,
    info: &Info,
    place: &Place,
) -> String {
    let who = match place.ranks[..] {
        [_] if run.parallel.ranks() == 1 => "this run needs".to_owned(),
        [rank] => format!("rank {rank} needs"),
        _ => format!("{} ranks of this run need", place.ranks.len()),
    };
    let Claim { capacity, is_limit, arena, saving, offloading, .. } = place.sum;
    if arena == 0 && offloading == 0 {
        let (needed, free) = (at_least(saving), Bytes(capacity));
        return format!(
            "{who} {needed} of the host's memory for the copy that checkpoints are written from, and \
             {free} are free. Give the job more memory or more hosts"
        );
    }
    let machine = Machine::of_device(info, (!is_limit).then_some(place.ranks.len())).ok();
    let reserve = machine.as_ref().map_or(0, |machine| machine.reserve_bytes);
    let nccl =
        machine.as_ref().map_or(0, |it| it.nccl_bytes(&run.parallel, &structure.architecture));
    let search = |machine| cheapest_change(run, config, &machine).ok();
    let advice = machine.filter(|_| task == Task::Train).and_then(search);
    let advice = advice.unwrap_or_else(|| general_advice(run, info).to_owned());
    let Info { label, name, .. } = info;
    let (needed, free) = (at_least(place.needed()), Bytes(capacity));
    if is_limit {
        return format!(
            "{who} {needed} of memory on {label}, and memory.limit_gib allows {free}.\n{advice}"
        );
    }
    if offloading > 0 {
        let (offloading, saving) = (Bytes(offloading), Bytes(saving));
        return format!(
            "{who} {needed} of the host's memory, and {free} are free. Of that need, {offloading} is \
             for memory.offload, and {saving} a copy for saving.\n{advice}"
        );
    }
    // Both figures count the reserve, as those of a plan do.
    let needed = at_least(place.needed().saturating_add(reserve * place.ranks.len()));
    let free = Bytes(capacity + reserve);
    let bound =
        if oversized_activation(run, structure, info).is_some() { "more than " } else { "" };
    let share = match (reserve, saving) {
        (0, 0) => String::new(),
        (0, _) => format!(" Of that need, {} is a copy for saving.", Bytes(saving)),
        _ => {
            format!(" That counts a rank's reserve of {} for CUDA and NCCL.", Bytes(reserve + nccl))
        }
    };
    format!(
        "{who} {bound}{needed} of memory on {label} ({name}), which has {free} free.{share}\n{advice}"
    )
}

/// For a task that the planner cannot search for.
fn general_advice(run: &Run, info: &Info) -> &'static str {
    match info.target {
        _ if run.micro_batch_size() > 1 => "Lower train.micro_batch_size",
        Target::Cpu => "Use a machine with more memory, or a shorter data.sequence_length",
        _ => "Spread the model over more GPUs, with parallel.tensor or parallel.pipeline",
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const RUN_FILE: &str = r#"
        data = { train = "unused.bin", sequence_length = 8 }
        train = { steps = 1, batch_size = 2 }
        parallel = { data = 2 }
        [model.config]
        model_type = "gpt2"
        n_embd = 64
        n_layer = 1
        n_head = 2
    "#;

    /// The refusal of two ranks on devices like `target`, if their host has `free` bytes.
    fn refusal_with(
        target: Target,
        set: &str,
        free: impl Fn(usize, usize) -> usize,
    ) -> Option<String> {
        let run = Run::parse(Path::new("run.toml"), RUN_FILE, &[set.to_owned()]).unwrap();
        let config = run.model_config(&mut |_| {}).unwrap();
        let structure = run.parallel.structure(config.architecture(), 8).unwrap();
        let (label, name) = ("device".to_owned(), "test".to_owned());
        let mut info =
            Info { label, name, target, capacity: 1 << 40, deterministic: true, fp8: true };
        let needs = [0, 1].map(|rank| needs(&run, &structure, Task::Train, (&info, rank)).unwrap());
        let free = free(needs[0].0 + needs[1].0, 12 * structure.parameters());
        let mut all = needs.map(|(arena, host)| claims(&run, &info, arena, &host));
        all.iter_mut().for_each(|claims| claims.last_mut().unwrap().capacity = free);
        info.capacity = all[0][0].capacity;
        overfull(all.into())
            .map(|place| refusal(&run, &config, &structure, Task::Train, &info, &place))
    }

    #[test]
    fn the_copy_for_saving_counts_beside_the_arenas_of_a_cpu() {
        let on_cpu = |set, free: fn(usize, usize) -> usize| refusal_with(Target::Cpu, set, free);
        assert_eq!(on_cpu("run.save=true", |arenas, copy| arenas + copy), None);
        assert_eq!(on_cpu("run.save=false", |arenas, _| arenas), None);
        let message = on_cpu("run.save=true", |arenas, copy| arenas + copy - 1).unwrap();
        assert!(message.contains("2 ranks") && message.contains("copy for saving"), "{message}");
    }

    #[test]
    fn a_cards_refusal_gives_the_figures_of_its_plan() {
        let sets = ["parallel.data=1", "model.config.n_embd=4096"].map(str::to_owned);
        let run = Run::parse(Path::new("run.toml"), RUN_FILE, &sets).unwrap();
        let config = run.model_config(&mut |_| {}).unwrap();
        let structure = run.parallel.structure(config.architecture(), 8).unwrap();
        let (label, name, target) = ("device".to_owned(), "test".to_owned(), Target::Cuda);
        let info = Info { label, name, target, capacity: 5 << 30, deterministic: false, fp8: true };
        let (arena, _) = needs(&run, &structure, Task::Train, (&info, 0)).unwrap();
        let place = overfull(vec![claims(&run, &info, arena, &HostNeeds::default())]).unwrap();
        let message = refusal(&run, &config, &structure, Task::Train, &info, &place);

        let machine = Machine::of_device(&info, None).unwrap();
        let plan = crate::plan::Plan::new(&run, &config, &machine).unwrap();
        let needed = format!("this run needs {}", at_least(plan.needed_bytes));
        let free = format!("has {} free", Bytes(plan.memory_bytes));
        assert!(message.contains(&needed) && message.contains(&free), "{message}\n{plan}");
    }

    #[test]
    fn offloaded_state_counts_against_the_host_and_is_not_copied_for_saving() {
        let set = "memory.offload=['optimizer']";
        let message = refusal_with(Target::Cuda, set, |_, copy| copy).unwrap();
        assert!(message.contains("is for memory.offload"), "{message}");
        let saving = message.split_once(", and ").unwrap().1.split_once(", and ").unwrap().1;
        assert!(saving.contains("KiB a copy for saving"), "{message}");
    }

    #[test]
    fn a_validation_with_offloaded_weights_takes_no_more_than_a_step() {
        let text = r#"
            run = { deterministic = true }
            data = { train = "unused.bin", sequence_length = 256 }
            train = { steps = 1, batch_size = 4, micro_batch_size = 2 }
            recompute = { blocks = 2 }
            memory = { offload = ["optimizer", "gradients", "weights", "activations"] }
            [model.config]
            model_type = "llama"
            hidden_size = 512
            intermediate_size = 2048
            num_hidden_layers = 3
            num_attention_heads = 8
            vocab_size = 20000
        "#;
        let (label, name, target) = ("device".to_owned(), "test".to_owned(), Target::Cuda);
        let info = Info { label, name, target, capacity: 5 << 30, deterministic: true, fp8: true };
        let peak = |sets: &str| {
            let sets: Vec<String> = sets.split(' ').map(str::to_owned).collect();
            let run = Run::parse(Path::new("run.toml"), text, &sets).unwrap();
            let config = run.model_config(&mut |_| {}).unwrap();
            let structure = run.structure(config.architecture()).unwrap();
            needs(&run, &structure, Task::Train, (&info, 0)).unwrap().0
        };
        for sets in [
            "memory.offload=['weights']",
            "memory.state=compact train.precision=fp8",
            "parallel.data=2 parallel.shard=weights",
            "lora.rank=16",
            "lora.rank=16 memory.frozen_weights=nf4",
        ] {
            assert_eq!(peak(&format!("{sets} data.validation=unused.bin")), peak(sets), "{sets}");
        }
    }

    #[test]
    fn beside_gpus_it_counts_against_the_host_alone() {
        assert_eq!(refusal_with(Target::Cuda, "run.save=true", |_, copy| copy), None);
        assert_eq!(refusal_with(Target::Cuda, "run.save=false", |_, _| 0), None);
        let message = refusal_with(Target::Cuda, "run.save=true", |_, copy| copy - 1).unwrap();
        assert!(message.contains("of the host's memory"), "{message}");
    }
}
