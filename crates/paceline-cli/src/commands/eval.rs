//! `paceline eval`.

use clap::Args;
use paceline_train::Result;
use paceline_train::trainer::{Evaluation, Evaluator, Event, Scored};
use serde_json::{Map, json};

use super::run_file::RunFile;
use crate::reporter::Reporter;
use crate::{launch, output};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    run_file: RunFile,
    /// Score this model, adapter, checkpoint or run, and not the run file's own
    #[arg(long)]
    model: Option<String>,
    /// Print one JSON object with the loss, the perplexity, the tokens and what was scored
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (run, reporter) = (arguments.run_file.load()?, Reporter::default());
    let report = |event: Event| reporter.report_if_first(event);
    let evaluator = Evaluator::new(&run, arguments.model.as_deref(), &report)?;
    let result = launch::run(&run, &|line| reporter.note(line), |device, mesh| {
        evaluator.on_rank(device, mesh)
    })?;
    let Some((scored, evaluation)) = result else { return Ok(()) };
    let Evaluation { loss, perplexity, tokens, sources, pairs, rewards } = evaluation;
    if arguments.json {
        let (weights, model, step) = match scored {
            Scored::Checkpoint { folder, step } => {
                ("checkpoint", Some(folder.display().to_string()), Some(step))
            }
            Scored::Base(name) => ("model", Some(name), None),
            Scored::New => ("new", None, None),
        };
        let by_source: Map<_, _> =
            sources.into_iter().map(|(name, it)| (name, it.into())).collect();
        let mut object = json!({
            "loss": loss, "perplexity": perplexity, "tokens": tokens, "loss_by_source": by_source,
            "weights": weights, "model": model, "step": step,
        });
        if let Some(rewards) = rewards {
            object["pairs"] = pairs.into();
            rewards.named().into_iter().for_each(|(key, value)| object[key] = value.into());
        }
        return output::object(object);
    }
    output::line(match rewards {
        Some(rewards) => format!("loss {loss:.4}  {rewards}  over {pairs} pairs"),
        None => format!("loss {loss:.4}  perplexity {perplexity:.3}  over {tokens} tokens"),
    })?;
    if sources.len() > 1 {
        for (name, loss) in sources {
            output::line(format_args!("loss {loss:.4}  on {name}"))?;
        }
    }
    Ok(())
}
