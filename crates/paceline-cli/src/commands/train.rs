//! `paceline train`.

use std::path::Path;

use clap::Args;
use paceline_train::Result;
use paceline_train::checkpoint::RunDir;
use paceline_train::data::StartOfDocument;
use paceline_train::run_file::Run;
use paceline_train::trainer::{
    Ending, Event, Options, Outcome, Prompter, SamplingChoices, Style, Training,
};
use serde_json::json;

use super::generate;
use super::run_file::RunFile;
use crate::reporter::Reporter;
use crate::{events, launch, output};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    run_file: RunFile,
    /// Save and exit after this step
    #[arg(long, value_name = "STEP", value_parser = clap::value_parser!(u64).range(1..))]
    stop_after: Option<u64>,
    /// Resume although the model, data, optimizer, batch size, precision or seed have changed
    #[arg(long)]
    accept_changes: bool,
    /// Print where the time of the third step goes, by kernel
    #[arg(long)]
    profile: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let run = arguments.run_file.load()?;
    let Arguments { stop_after, accept_changes, profile, .. } = *arguments;
    let listen_for_stop = Some(launch::listen_for_stop as _);
    let options = Options { stop_after, accept_changes, profile, listen_for_stop };
    let reporter = Reporter::default();
    let outcome = train(&run, &options, &reporter)?;
    drop(reporter);
    // The run is over and its work is safe, so a terminal that has closed does not fail it.
    if let Some(Err(error)) = outcome.map(|outcome| print_outcome(&run, outcome)) {
        output::note(format_args!("warning: {error}"));
    }
    Ok(())
}

/// Runs every rank that falls to this process. Only the first rank's process gets the outcome.
fn train(run: &Run, options: &Options, reporter: &Reporter) -> Result<Option<Outcome>> {
    let (report, note) =
        (|event: Event| reporter.report_if_first(event), |line: &str| reporter.note(line));
    let training = Training::new(run, options, &report)?;
    let take =
        || RunDir::take(&run.run.dir, &note).inspect_err(|error| launch::withdraw(run, error));
    let _run_dir = launch::is_first_process().then(take).transpose()?;
    let outcome = launch::run(run, &note, |device, mesh| training.on_rank(device, mesh))?;
    outcome.map(|outcome| training.finish(outcome)).transpose()
}

fn print_outcome(run: &Run, outcome: Outcome) -> Result<()> {
    let Outcome { step, skipped, ending, model, has_chats } = outcome;
    events::result(&json!({
        "step": step,
        "finished": ending != Ending::Stopped,
        "skipped": skipped,
        "run_dir": run.run.dir.to_string_lossy(),
        "model_dir": model.as_ref().map(|it| it.to_string_lossy()),
    }));
    let mut news = match ending {
        Ending::Finished => format!("Trained to step {step}."),
        Ending::AlreadyFinished => format!("The run is already finished, at step {step}."),
        Ending::Stopped if run.run.save && step > 0 => {
            format!("Stopped after step {step}, which is saved. Train again to resume.")
        }
        Ending::Stopped => format!("Stopped after step {step}, with nothing saved."),
    };
    match skipped {
        0 => {}
        1 => news += " 1 step was skipped.",
        _ => news += &format!(" {skipped} steps were skipped."),
    }
    let Some(model) = model else { return output::line(news) };
    output::line(format_args!("{news} The model is in {}", model.display()))?;
    if ending == Ending::AlreadyFinished {
        return Ok(());
    }
    // The model is safe by now, so a sample that fails does not fail the run.
    if let Err(error) = print_sample(run, &model, has_chats) {
        output::note(format_args!("warning: there is no sample: {error}"));
    }
    Ok(())
}

fn print_sample(run: &Run, model: &Path, is_chat: bool) -> Result<()> {
    let Some(prompt) = &run.run.sample else { return Ok(()) };
    let device = launch::single_device(&run.run, &|_| {})?;
    let choices =
        SamplingChoices { seed: run.run.seed, max_tokens: Some(200), ..Default::default() };
    let style = match is_chat {
        true => Style::Chat { template: None, system: None },
        false => Style::Text(&StartOfDocument::Auto),
    };
    let reporter = Reporter::default();
    let prompter =
        Prompter::open(&model.to_string_lossy(), style, &choices, &|it| reporter.report(it))?;
    output::line("\nA sample:\n")?;
    if is_chat {
        output::line(format_args!("> {prompt}"))?;
    }
    generate::print(&prompter, prompt, &device, &reporter)
}
