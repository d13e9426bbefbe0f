//! `paceline plan`.

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use clap::Args;
use paceline_train::plan::{self, Machine, Plan};
use paceline_train::run_file::{Run, RunSettings};
use paceline_train::trainer::Event;
use paceline_train::{Error, Result};
use serde_json::json;

use super::run_file::RunFile;
use crate::reporter::Reporter;
use crate::{launch, output};

/// Work that takes longer than this is announced.
const SILENCE: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    run_file: RunFile,
    /// Plan for H100, H200, A100, B200, L40S, RTX4090, RTX5090 or a profile file, and not for this machine
    #[arg(long, value_name = "CARD")]
    on: Option<String>,
    /// Find the fastest setting that fits on these cards, such as 8xH100. A count alone means the
    /// cards of --on, or of this machine
    #[arg(long, value_name = "COUNTxCARD", value_parser = cards)]
    fit: Option<Cards>,
    /// Take each card to have this many GiB, the reserve included
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    memory: Option<f64>,
    /// Take each node to have this many GiB of host memory, for offloading
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    host_memory: Option<f64>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Draw each rank's actions, and its memory over time
    #[arg(long, value_name = "FILE.svg")]
    timeline: Option<PathBuf>,
}

#[derive(Clone)]
struct Cards {
    count: usize,
    name: Option<String>,
}

fn cards(text: &str) -> Result<Cards, &'static str> {
    let (count, name) =
        text.split_once(['x', 'X']).map_or((text, None), |(count, name)| (count, Some(name)));
    match count.parse() {
        Ok(count) if name != Some("") => Ok(Cards { count, name: name.map(str::to_owned) }),
        _ => Err("expected a count and a card, such as 8xH100 or 4xmy-card.toml"),
    }
}

fn gibibytes(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches("GiB").trim().parse().map_err(|_| "expected GiB, such as 32 or 23.5")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (run, reporter) = (arguments.run_file.load()?, Reporter::default());
    let config = run.model_config(&mut |download| reporter.report(Event::Download(download)))?;
    let machine = arguments.machine(&run, &reporter)?;
    if let Some(cards) = &arguments.fit {
        let search = || plan::fit(&run, &config, cards.count, &machine);
        let fit = announced("Searching the settings", search)?;
        arguments.draw(&fit.best)?;
        return if arguments.json { output::object(json!(fit)) } else { output::line(fit) };
    }
    let plan = announced("Rehearsing a step", || Plan::new(&run, &config, &machine))?;
    arguments.draw(&plan)?;
    if arguments.json {
        return output::object(json!(plan));
    }
    output::line(&plan)?;
    if !plan.fits {
        let search = || plan::cheapest_change(&run, &config, &machine);
        output::line(format_args!("\n{}", announced("Searching for a change that fits", search)?))?;
    }
    Ok(())
}

/// Runs `work`, and says what it is `doing` if that takes long.
fn announced<T>(doing: &'static str, work: impl FnOnce() -> T) -> T {
    let (_working, done) = mpsc::channel::<()>();
    // If no thread can be started, the announcement is left out.
    let _ = thread::Builder::new().spawn(move || {
        if done.recv_timeout(SILENCE) == Err(RecvTimeoutError::Timeout) {
            output::note(format_args!(
                "{doing}. With thousands of cards or micro-batches this can take minutes."
            ));
        }
    });
    work()
}

impl Arguments {
    fn machine(&self, run: &Run, reporter: &Reporter) -> Result<Machine> {
        let machine = match (&self.on, self.fit.as_ref().and_then(|cards| cards.name.as_ref())) {
            (Some(on), Some(fit)) if !on.eq_ignore_ascii_case(fit) => {
                let message = format!("--on names {on}, and --fit names {fit}; give one card");
                return Err(Error::input(message));
            }
            (Some(name), _) | (_, Some(name)) => Machine::named(name)?,
            (None, None) => {
                let settings = RunSettings { threads: 0, ..run.run.clone() };
                Machine::here(run, &launch::single_device(&settings, &|line| reporter.note(line))?)?
            }
        };
        let machine = self.host_memory.into_iter().try_fold(machine, Machine::with_host_memory)?;
        self.memory.into_iter().try_fold(machine, Machine::with_memory)
    }

    fn draw(&self, plan: &Plan) -> Result<()> {
        let Some(path) = &self.timeline else { return Ok(()) };
        fs::write(path, plan.to_svg()).map_err(|cause| Error::writing(path, cause))
    }
}
