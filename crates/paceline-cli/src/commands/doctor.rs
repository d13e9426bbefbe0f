//! `paceline doctor`. A machine without a GPU is healthy too, so it always succeeds.

use paceline_train::Result;
use paceline_train::hub::Hub;

use crate::output;

pub fn run() -> Result<()> {
    output::line(format_args!("Paceline {}", env!("CARGO_PKG_VERSION")))?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    output::line(format_args!("cpu: {}, {cores} cores", std::env::consts::ARCH))?;
    output::line(paceline_cuda::report())?;
    let hub = Hub::from_environment();
    let access = match (hub.offline, &hub.token) {
        (true, _) => "offline",
        (false, Some(_)) => "with a token",
        (false, None) => "without a token",
    };
    output::line(format_args!("model hub: {access}, cached in {}", hub.cache.display()))
}
