//! Starts the ranks of a run, or joins those that a launcher has started.
//!
//! Alone, the command runs CPU ranks as threads, and for GPUs starts itself again, once for each.
//! Under torchrun, srun or mpirun it is one rank.

mod devices;
mod limits;
mod signals;
mod supervisor;

use std::process::Command;
use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, io, thread};

use paceline::internal::alarm_of;
use paceline::{Device, Layout, Meeting, Mesh, Process};
use paceline_device::transport::{Alarm, Cause, Collectives};
use serde_json::Value;

use self::devices::{Hardware, Seat};
pub use self::signals::listen_for_stop;
use paceline_train::run_file::{Run, RunSettings};
use paceline_train::{Error, Note, Result};

/// Set for the processes that this command starts. Their standard input then comes from it.
const SUPERVISED: &str = "PACELINE_SUPERVISED";
/// Ranks that are threads take memory that grows with the square of their number.
const MOST_THREAD_RANKS: usize = 1024;
/// How long a thread has to come back once the run has stopped.
const THREAD_GRACE: Duration = Duration::from_secs(2);
/// The same for a process, which may have NCCL to abort first.
const PROCESS_GRACE: Duration = Duration::from_secs(7);

/// Whether this process is the first rank, or starts it. It reports on the run.
pub fn has_first_rank() -> bool {
    Process::from_environment().ok().flatten().is_none_or(|process| process.rank == 0)
}

/// Whether this process does the run's one-time work before the ranks connect. Exactly one does.
pub fn is_first_process() -> bool {
    has_first_rank() && !is_supervised()
}

fn is_supervised() -> bool {
    env::var_os(SUPERVISED).is_some()
}

/// The device for a command that runs as one rank, whatever the layout.
pub fn single_device(settings: &RunSettings, note: Note<'_>) -> Result<Device> {
    Hardware::choose(settings, 1, note)?.open(settings, Seat::local(0, 1))
}

/// Left to itself, NCCL chooses these by a message's size, and with them the order of its sums.
const PINNED_NCCL: [(&str, &str); 2] = [("NCCL_ALGO", "Ring"), ("NCCL_PROTO", "Simple")];

/// Runs `work` as every rank of `run` that falls to this process, and returns what it gave on
/// world rank 0, if that was one of them. When a rank fails, the others stop too.
///
/// It may start the program again with the same arguments, and it may set environment variables, so
/// call it before any other thread runs that could read them. If a rank does not come back after the
/// run has stopped, it ends the process.
pub fn run<T: Send>(
    run: &Run,
    note: Note<'_>,
    work: impl Fn(&Device, &Mesh) -> Result<T> + Sync,
) -> Result<Option<T>> {
    limits::spare_address_space();
    let layout = run.parallel.layout();
    let ranks = layout.ranks();
    // A launcher's world of one is ignored: srun often starts one task to use all GPUs of a node.
    if let Some(process) = Process::from_environment()?.filter(|process| process.world_size > 1) {
        let value = as_one_rank(run, layout, process, note, work)?;
        return Ok((process.rank == 0).then_some(value));
    }
    match Hardware::choose(&run.run, ranks, note)? {
        hardware if ranks == 1 => {
            work(&hardware.open(&run.run, Seat::local(0, 1))?, &Mesh::single()).map(Some)
        }
        Hardware::Cpu if ranks > MOST_THREAD_RANKS => Err(run.error_at(
            "parallel",
            format!(
                "{ranks} ranks on the CPU would be threads of one process, and the limit for those \
                 is {MOST_THREAD_RANKS}; lower the degrees, or start the ranks with a launcher"
            ),
        )),
        Hardware::Cpu => on_threads(run, layout, note, work),
        hardware @ Hardware::Gpus(_) => start_processes(run, hardware, ranks).map(|()| None),
    }
}

/// Tells the other ranks under a launcher why this one will not get as far as [`run`], so that they
/// do not wait for it.
pub fn withdraw(run: &Run, error: &Error) {
    if let Ok(Some(process @ Process { world_size: 2.., .. })) = Process::from_environment() {
        Meeting::new(&run.run.dir).decline(process, error);
    }
}

fn timeout(run: &Run) -> Duration {
    Duration::from_secs(run.run.timeout_seconds)
}

fn on_threads<T: Send>(
    run: &Run,
    layout: Layout,
    note: Note<'_>,
    work: impl Fn(&Device, &Mesh) -> Result<T> + Sync,
) -> Result<Option<T>> {
    let alarm = OnceLock::new();
    let values = exiting_if_stuck(&alarm, THREAD_GRACE, note, || {
        Mesh::on_threads_within(layout, timeout(run), |mesh| {
            alarm.get_or_init(|| mesh.world().alarm().clone());
            work(
                &Hardware::Cpu.open(&run.run, Seat::local(mesh.world().rank(), layout.ranks()))?,
                mesh,
            )
        })
    })?;
    Ok(values.into_iter().next())
}

fn start_processes(run: &Run, hardware: Hardware, ranks: usize) -> Result<()> {
    (0..ranks).try_for_each(|rank| hardware.gpu(&run.run, Seat::local(rank, ranks)).map(drop))?;
    let program = env::current_exe()
        .map_err(|error| Error::failure(format!("cannot find this program: {error}")))?;
    let command = |rank: usize| {
        let mut command = Command::new(&program);
        command
            .args(env::args_os().skip(1))
            .env(SUPERVISED, "1")
            .envs(devices::sharing_variables(&run.run, rank, ranks));
        let places = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", ranks)];
        command.envs(places.map(|(name, value)| (name, value.to_string())));
        command
    };
    let stop_requests = supervisor::stop_requests()?;
    supervisor::supervise((0..ranks).map(command), PROCESS_GRACE, &stop_requests)
}

fn as_one_rank<T>(
    run: &Run,
    layout: Layout,
    process: Process,
    note: Note<'_>,
    work: impl Fn(&Device, &Mesh) -> Result<T>,
) -> Result<T> {
    let mut variables = devices::sharing_variables(&run.run, process.rank, process.world_size);
    if run.run.deterministic {
        variables.extend(PINNED_NCCL.map(|(name, value)| (name, value.to_owned())));
    }
    for (name, value) in variables {
        // SAFETY: the caller has no other thread that reads the environment, and no GPU is open yet.
        unsafe { env::set_var(name, value) };
    }
    let meeting = Meeting::new(&run.run.dir).timeout(timeout(run)).settings(settings(run));
    if is_supervised() {
        listen_to_supervisor(alarm_of(&meeting).clone())?;
    }
    let quiet = |_: &str| {};
    let device = Hardware::choose(
        &run.run,
        process.world_size,
        if is_first_process() { note } else { &quiet },
    )
    .and_then(|hardware| hardware.open(&run.run, Seat::launched(process)))
    .inspect_err(|error| meeting.decline(process, error))?;
    exiting_if_stuck(&OnceLock::from(alarm_of(&meeting).clone()), PROCESS_GRACE, note, || {
        Mesh::on_processes(layout, process, &device, &meeting, |mesh| work(&device, mesh))
    })
}

/// The supervisor writes a line when a rank has died, and closes the pipe if it dies itself.
fn listen_to_supervisor(alarm: Alarm) -> Result<()> {
    let listen = move || {
        let line = io::stdin().lines().next().and_then(Result::ok);
        alarm.raise(
            Cause::Other,
            line.as_deref().unwrap_or("the process that started the ranks has ended"),
        );
    };
    thread::Builder::new().spawn(listen).map(drop).map_err(Error::no_thread)
}

/// Runs `work`, and ends the process if it is still running `grace` after the alarm: a rank that
/// is stuck outside any wait, as on a file system that hangs, cannot be stopped in another way.
fn exiting_if_stuck<T>(
    alarm: &OnceLock<Alarm>,
    grace: Duration,
    note: Note<'_>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (working, done) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let watch = move || {
            let goes_on = |time| done.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            while goes_on(Duration::from_millis(100)) {
                if let Some(reason) = alarm.get().and_then(Alarm::reason)
                    && goes_on(grace)
                {
                    note(&format!("error: {reason}"));
                    std::process::exit(1);
                }
            }
        };
        thread::Builder::new().spawn_scoped(scope, watch).map_err(Error::no_thread)?;
        let _working = working;
        work()
    })
}

/// Every setting of the run, as a line `section.key = value`.
fn settings(run: &Run) -> String {
    fn flatten(key: &str, value: &Value, lines: &mut Vec<String>) {
        match value {
            Value::Object(table) => table
                .iter()
                .for_each(|(name, value)| flatten(&format!("{key}.{name}"), value, lines)),
            _ => lines.push(format!("{} = {value}", key.trim_start_matches('.'))),
        }
    }
    let mut lines = Vec::new();
    flatten("", &serde_json::to_value(run).unwrap_or_default(), &mut lines);
    lines.sort();
    lines.join("\n")
}
