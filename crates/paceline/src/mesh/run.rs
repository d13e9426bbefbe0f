//! Runs the same function on every rank, and stops all of them when one fails.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use paceline_device::Target;
use paceline_device::transport::{Alarm, Collectives, Group, threads};

use super::pulse::Pulse;
use super::rendezvous::{Folder, Rendezvous};
use super::watch::Watch;
use super::{Layout, Mesh, Process, guarded, on_own_threads};
use crate::{Device, Error, Result};

/// How long a rank waits for another unless told otherwise.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Where the processes of a run find each other, and what they have to agree on.
#[derive(Clone, Debug)]
pub struct Meeting {
    folder: Folder,
    alarm: Alarm,
    settings: String,
}

impl Meeting {
    /// In `dir`, which every process can reach and no other run uses at the same time. Their files
    /// go into a hidden folder there, which a run that ends well removes.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            folder: Folder(dir.into().join(".ranks")),
            alarm: Alarm::new(TIMEOUT),
            settings: String::new(),
        }
    }

    /// How long a rank waits for another: ten minutes by default.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { alarm: Alarm::new(timeout), ..self }
    }

    /// Text that has to be the same on all ranks. If it is not, they all fail and show the lines that differ.
    #[must_use]
    pub fn settings(self, settings: impl Into<String>) -> Self {
        Self { settings: settings.into(), ..self }
    }

    /// For a process that fails before [`Mesh::on_processes`]: tells the others why it will not
    /// come, so that they stop waiting for it. It waits a moment for them to turn up.
    pub fn decline(&self, process: Process, reason: impl Display) {
        let settings = Err(Error::Unavailable(reason.to_string()));
        let _ = self.rendezvous(process, settings).attend(|| Ok(String::new()));
    }

    fn rendezvous(&self, process: Process, settings: Result<String>) -> Rendezvous<'_> {
        Rendezvous { folder: &self.folder, process, alarm: &self.alarm, settings }
    }
}

/// What stops this process's part of a run that meets at `meeting`.
pub fn alarm_of(meeting: &Meeting) -> &Alarm {
    &meeting.alarm
}

impl Mesh {
    /// Runs `work` for each rank of `layout` on a thread of its own, and returns their results in
    /// rank order. If one fails or panics the others stop at their next wait, and its error is returned.
    ///
    /// ```
    /// use paceline::{Layout, Mesh, Result};
    ///
    /// let ranks = Mesh::on_threads(Layout::default().pipeline(2), |mesh| -> Result<_> {
    ///     mesh.world().barrier()?;
    ///     Ok(mesh.pipeline().rank())
    /// })?;
    /// assert_eq!(ranks, [0, 1]);
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn on_threads<T, E>(
        layout: Layout,
        work: impl Fn(&Self) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E>
    where
        T: Send,
        E: From<Error> + Display + Send,
    {
        Self::on_threads_within(layout, TIMEOUT, work)
    }

    /// Like [`Self::on_threads`], but a rank waits for another for `timeout` and not ten minutes.
    pub fn on_threads_within<T, E>(
        layout: Layout,
        timeout: Duration,
        work: impl Fn(&Self) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E>
    where
        T: Send,
        E: From<Error> + Display + Send,
    {
        layout.check(layout.ranks())?;
        let worlds = threads::world(layout.ranks(), timeout);
        let alarm = worlds[0].alarm().clone();
        on_own_threads(worlds, &alarm, |world| Self::run_rank(layout, &world, &work))
    }

    /// Joins the other processes that a launcher has started, and runs `work` as one rank of them.
    /// If it fails or panics, the others stop at their next wait.
    ///
    /// The ranks talk over NCCL if `device` is a GPU. Otherwise they need MPI: the cargo feature
    /// `mpi`, and `mpirun` as their launcher. With MPI it can be called only once in a process.
    pub fn on_processes<T, E>(
        layout: Layout,
        process: Process,
        device: &Device,
        meeting: &Meeting,
        work: impl FnOnce(&Self) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<Error> + Display,
    {
        if process.world_size == 1 {
            layout.check(1)?;
            return work(&Self::single());
        }
        let target = device.0.info().target;
        let settings =
            layout.check(process.world_size).and_then(|()| check_transport(target)).map(|()| {
                format!(
                    "layout = {layout}\ndevice = {target:?}\nversion = {}\n{}",
                    env!("CARGO_PKG_VERSION"),
                    meeting.settings
                )
            });
        let Meeting { folder, alarm, .. } = meeting;
        let _pulse = Pulse::start(folder, process.rank);
        let outcome = meeting.rendezvous(process, settings).attend(|| secret(device))?;
        let watch = Watch { folder, process, alarm, launch: &outcome.launch };
        let result = watch.during(|| {
            let world = connect(process, device, &outcome.secret, alarm).inspect_err(|error| {
                alarm.abort(process.rank, error);
            })?;
            Self::run_rank(layout, &world, |mesh| {
                let value = work(mesh)?;
                world.barrier()?;
                Ok(value)
            })
        })?;
        if result.is_ok() && process.rank == 0 {
            let _ = fs::remove_dir_all(&folder.0);
        }
        result.map_err(|error| watch.explain(error))
    }

    /// Raises the alarm while the groups still exist, so that the others learn why they are gone.
    fn run_rank<T, E>(
        layout: Layout,
        world: &Group,
        work: impl FnOnce(&Self) -> Result<T, E>,
    ) -> Result<T, E>
    where
        E: From<Error> + Display,
    {
        let mesh = Self::new(layout, world).inspect_err(|error| world.abort(error))?;
        guarded(world, || work(&mesh))
    }
}

fn check_transport(target: Target) -> Result<()> {
    if target == Target::Cpu && !cfg!(feature = "mpi") {
        return Err(Error::invalid(
            "launch",
            "several processes on the CPU need MPI, which this build lacks; start a single process, \
             which runs its ranks as threads, or build with `--features mpi`",
        ));
    }
    Ok(())
}

/// What rank 0 hands to the others so that they can connect.
fn secret(device: &Device) -> Result<String> {
    match device.0.info().target {
        Target::Cpu => Ok(String::new()),
        Target::Cuda => paceline_cuda::nccl::new_id(&device.0),
    }
}

fn connect(process: Process, device: &Device, secret: &str, alarm: &Alarm) -> Result<Group> {
    let Process { rank, world_size, .. } = process;
    match device.0.info().target {
        #[cfg(feature = "mpi")]
        Target::Cpu => paceline_device::transport::mpi::world(rank, world_size, alarm.clone()),
        #[cfg(not(feature = "mpi"))]
        Target::Cpu => check_transport(Target::Cpu).map(|()| Group::single()),
        Target::Cuda => {
            paceline_cuda::nccl::world(&device.0, secret, rank, world_size, alarm.clone())
        }
    }
}
