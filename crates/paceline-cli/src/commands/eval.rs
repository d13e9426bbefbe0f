//! `paceline eval`.

use clap::Args;
use paceline_train::Result;
use paceline_train::trainer::{self, Evaluation};

use super::run_file::RunFile;
use crate::output;
use crate::reporter::Reporter;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    run_file: RunFile,
    /// Print one JSON object with loss, perplexity and tokens
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (run, reporter) = (arguments.run_file.load()?, Reporter::default());
    let Some(evaluation) = trainer::evaluate(&run, &|event| reporter.report(event))? else {
        return Ok(());
    };
    if arguments.json {
        return output::line(serde_json::json!(evaluation));
    }
    let Evaluation { loss, perplexity, tokens, sources } = evaluation;
    output::line(format_args!("loss {loss:.4}  perplexity {perplexity:.3}  over {tokens} tokens"))?;
    if sources.len() > 1 {
        for (name, loss) in sources {
            output::line(format_args!("loss {loss:.4}  on {name}"))?;
        }
    }
    Ok(())
}
