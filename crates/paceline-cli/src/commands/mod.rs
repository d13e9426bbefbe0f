//! One file for each command: its arguments, and what it prints.

mod doctor;
mod tokenize;

use clap::Subcommand;
use paceline_train::Result;

#[derive(Subcommand)]
pub enum Command {
    /// Tokenize text into Megatron's format
    Tokenize(tokenize::Arguments),
    /// Show the devices and libraries found, and how to get what is missing
    Doctor,
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Tokenize(arguments) => tokenize::run(&arguments),
            Self::Doctor => doctor::run(),
        }
    }
}
