//! `paceline completions`.

use clap::Args;
use clap_complete::Shell;
use paceline_train::Result;

use crate::output;

#[derive(Args)]
pub struct Arguments {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(arguments: &Arguments, mut all: clap::Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut all, "paceline", &mut script);
    output::write(String::from_utf8_lossy(&script))
}
