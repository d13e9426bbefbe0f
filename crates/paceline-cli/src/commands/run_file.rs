//! The arguments of every command that takes a run file.

use std::path::PathBuf;

use clap::Args;
use paceline_train::Result;
use paceline_train::run_file::Run;

#[derive(Args)]
pub struct RunFile {
    /// The run file
    #[arg(value_name = "RUN.toml")]
    path: PathBuf,
    /// Change a key of the run file; can be repeated. A value that is not TOML is a string
    #[arg(long = "set", value_name = "SECTION.KEY=VALUE")]
    sets: Vec<String>,
}

impl RunFile {
    pub fn load(&self) -> Result<Run> {
        Run::load(&self.path, &self.sets)
    }
}
