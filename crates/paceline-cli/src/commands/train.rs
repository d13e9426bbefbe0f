//! `paceline train`.

use std::path::Path;

use clap::Args;
use paceline_train::run_file::Run;
use paceline_train::trainer::{self, Options, Outcome, Sampling};
use paceline_train::{Result, launch};

use super::generate;
use super::run_file::RunFile;
use crate::output;
use crate::reporter::Reporter;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    run_file: RunFile,
    /// Print where the time of the third step goes, by kernel
    #[arg(long)]
    profile: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let run = arguments.run_file.load()?;
    let options = Options { profile: arguments.profile };
    let reporter = Reporter::for_run(&run);
    let outcome = trainer::train(&run, &options, &|event| reporter.report(event))?;
    drop(reporter);
    let Some(Outcome { step, model }) = outcome else { return Ok(()) };
    let Some(model) = model else { return output::line(format_args!("Trained to step {step}.")) };
    output::line(format_args!("Trained to step {step}. The model is in {}", model.display()))?;
    // The model is safe by now, so a sample that fails does not fail the run.
    if let Err(error) = print_sample(&run, &model) {
        output::note(format_args!("warning: there is no sample: {error}"));
    }
    Ok(())
}

fn print_sample(run: &Run, model: &Path) -> Result<()> {
    let Some(prompt) = &run.run.sample else { return Ok(()) };
    let device = launch::single_device(&run.run, &|_| {})?;
    let sampling = Sampling { seed: run.run.seed, ..generate::DEFAULTS };
    output::line("\nA sample:\n")?;
    generate::print(&model.to_string_lossy(), prompt, &sampling, &device)
}
