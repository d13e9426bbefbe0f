//! Runs one test body on every kind of rank.

use std::process::{Child, Command};
use std::time::Duration;
use std::{env, thread};

use paceline::{Device, Layout, Meeting, Mesh, Process, Result};

/// Set for the copies of this program that a test starts as its ranks.
const MEETING: &str = "PACELINE_TEST_MEETING";
const TIMEOUT: Duration = Duration::from_secs(60);

pub type Body = fn(&Mesh, &Device) -> Result<()>;

/// Makes the tests `$name::threads`, `::mpi`, `::gpu_threads` and `::nccl` from a layout and a [`Body`].
macro_rules! on_every_transport {
    ($name:ident, $layout:expr, $body:expr) => {
        mod $name {
            use super::*;
            use crate::ranks;

            #[test]
            fn threads() {
                ranks::on_threads($layout, || paceline::Device::cpu_with_threads(1), $body);
            }

            #[test]
            #[cfg(feature = "mpi")]
            fn mpi() {
                ranks::over_mpi($layout, $body);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu_threads() {
                ranks::on_threads($layout, || paceline::Device::cuda_deterministic(0), $body);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn nccl() {
                ranks::over_nccl($layout, $body);
            }
        }
    };
}
pub(crate) use on_every_transport;

pub fn on_threads(layout: Layout, open: fn() -> Result<Device>, body: Body) {
    Mesh::on_threads_within(layout, TIMEOUT, |mesh| body(mesh, &open()?)).unwrap();
}

/// Starts the calling test again under mpirun, where it comes back here as one rank.
#[cfg(feature = "mpi")]
pub fn over_mpi(layout: Layout, body: Body) {
    on_processes(
        layout,
        || Device::cpu_with_threads(1),
        body,
        |test| {
            let mut mpirun = Command::new("mpirun");
            mpirun.args(
                "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1".split(' '),
            );
            mpirun.args("--mca btl self,vader --mca oob_tcp_if_include lo -n".split(' '));
            mpirun.arg(layout.ranks().to_string()).args(test);
            vec![mpirun]
        },
    );
}

/// Starts the calling test again for each rank, all on the first GPU.
pub fn over_nccl(layout: Layout, body: Body) {
    on_processes(
        layout,
        || Device::cuda_deterministic(0),
        body,
        |test| {
            let rank = |rank: usize| {
                let mut command = Command::new(&test[0]);
                command.args(&test[1..]).envs(Process::shared_gpu_variables(rank));
                command.env("RANK", rank.to_string()).env("WORLD_SIZE", layout.ranks().to_string());
                command
            };
            (0..layout.ranks()).map(rank).collect()
        },
    );
}

fn on_processes(
    layout: Layout,
    open: fn() -> Result<Device>,
    body: Body,
    commands: impl Fn(&[String]) -> Vec<Command>,
) {
    if let Some(dir) = env::var_os(MEETING) {
        let (process, device) = (Process::from_environment().unwrap().unwrap(), open().unwrap());
        let meeting = Meeting::new(&dir).timeout(TIMEOUT);
        Mesh::on_processes(layout, process, &device, &meeting, |mesh| body(mesh, &device)).unwrap();
        return std::fs::write(std::path::Path::new(&dir).join(process.rank.to_string()), "")
            .unwrap();
    }
    let (dir, program) = (tempfile::tempdir().unwrap(), env::current_exe().unwrap());
    let name = thread::current().name().unwrap().to_owned();
    let test = [program.to_str().unwrap(), &name, "--exact", "--include-ignored", "--quiet"]
        .map(str::to_owned);
    let start = |mut command: Command| {
        let log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(dir.path().join("log"))
            .unwrap();
        command
            .env(MEETING, dir.path())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap()
    };
    let children: Vec<Child> = commands(&test).into_iter().map(start).collect();
    let failures = children
        .into_iter()
        .map(|mut child| child.wait().unwrap())
        .filter(|status| !status.success())
        .count();
    let finished =
        (0..layout.ranks()).filter(|rank| dir.path().join(rank.to_string()).exists()).count();
    let log = std::fs::read_to_string(dir.path().join("log")).unwrap();
    assert_eq!((failures, finished), (0, layout.ranks()), "{log}");
}
