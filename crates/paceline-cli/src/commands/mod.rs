//! One file for each command: its arguments, and what it prints.

mod doctor;

use clap::Subcommand;
use paceline_train::Result;

#[derive(Subcommand)]
pub enum Command {
    /// Show the devices and libraries found, and how to get what is missing
    Doctor,
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Doctor => doctor::run(),
        }
    }
}
