//! One file for each command: its arguments, and what it prints.

mod doctor;
mod eval;
mod export;
mod generate;
mod plan;
mod run_file;
mod show;
mod tokenize;
mod train;

use clap::Subcommand;
use paceline_train::Result;

#[derive(Subcommand)]
pub enum Command {
    /// Train a model, as a run file describes
    Train(train::Arguments),
    /// Show what the data holds, and the samples of a step with their targets marked
    Show(show::Arguments),
    /// Predict a run's memory and speed, or find the fastest layout that fits
    Plan(plan::Arguments),
    /// Measure loss and perplexity on the run's validation data
    Eval(eval::Arguments),
    /// Write a checkpoint as a Hugging Face folder
    Export(export::Arguments),
    /// Continue a text, to see what a model has learned
    Generate(generate::Arguments),
    /// Tokenize text into Megatron's format
    Tokenize(tokenize::Arguments),
    /// Show the devices and libraries found, and how to get what is missing
    Doctor,
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Train(arguments) => train::run(&arguments),
            Self::Show(arguments) => show::run(&arguments),
            Self::Plan(arguments) => plan::run(&arguments),
            Self::Eval(arguments) => eval::run(&arguments),
            Self::Export(arguments) => export::run(&arguments),
            Self::Generate(arguments) => generate::run(&arguments),
            Self::Tokenize(arguments) => tokenize::run(&arguments),
            Self::Doctor => doctor::run(),
        }
    }
}
