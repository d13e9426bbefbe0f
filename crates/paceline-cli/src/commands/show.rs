//! `paceline show`.

use clap::Args;
use paceline_train::Result;
use paceline_train::data::{Holds, Tokenizer, counted};
use paceline_train::trainer::{Preview, ShownSequence};
use serde_json::json;

use super::run_file::RunFile;
use crate::output;
use crate::reporter::Reporter;

/// What targets stand between. Text hardly ever has these, and they survive a pipe as colours do not.
const MARKS: [char; 2] = ['⟦', '⟧'];

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    run_file: RunFile,
    /// The step whose samples are shown
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    step: u64,
    /// Print one JSON object for each sequence, with its tokens, targets and positions
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (run, reporter) = (arguments.run_file.load()?, Reporter::default());
    let preview = Preview::new(&run, &|event| reporter.report(event))?;
    drop(reporter);
    let (step, steps, [open, close]) = (arguments.step, preview.steps(), MARKS);
    let samples = preview.samples(step)?;
    if step > steps {
        output::note(format_args!("warning: the run ends with step {steps}, before step {step}"));
    }
    let summary = preview.summary().join("\n");
    match arguments.json {
        true => output::note(summary),
        false => output::line(format_args!(
            "{summary}\n\nStep {step} of {steps}. The model learns to predict what is between \
             {open} and {close}."
        ))?,
    }
    for (number, sample) in (1..).zip(samples) {
        for sequence in sample? {
            match arguments.json {
                true => output::line(as_json(&sequence))?,
                false => output::write(as_text(number, &sequence, preview.tokenizer()))?,
            }
        }
    }
    Ok(())
}

fn as_json(
    ShownSequence { source, side, tokens, targets, positions, .. }: &ShownSequence,
) -> String {
    let mut object =
        json!({"source": source, "tokens": tokens, "targets": targets, "positions": positions});
    if let Some(side) = side {
        object["side"] = json!(side);
    }
    object.to_string()
}

/// A heading, and then each example or document that attends only to itself.
fn as_text(sample: usize, sequence: &ShownSequence, tokenizer: Option<&Tokenizer>) -> String {
    let ShownSequence { source, holds, side, tokens, targets, positions } = sequence;
    // An example has at least two tokens, so only padding ends a sequence at position 0.
    let (used, part) = match holds {
        Holds::Documents => (tokens.len(), "text"),
        _ => (positions.iter().rposition(|&it| it > 0).map_or(0, |last| last + 1), "example"),
    };
    let count = |targets: &[i32]| {
        counted(targets.iter().filter(|&&target| target >= 0).count() as u64, "target")
    };
    let mut text = format!(
        "\n=== Sample {sample}{}, from {source}: {}, {}, {} of padding\n",
        side.map(|side| format!(", {side}")).unwrap_or_default(),
        counted(used as u64, "token"),
        count(targets),
        tokens.len() - used,
    );
    let mut start = 0;
    for (number, run) in (1..).zip(positions[..used].chunk_by(|_, &next| next > 0)) {
        let span = start..start + run.len();
        let (length, own) = (counted(run.len() as u64, "token"), count(&targets[span.clone()]));
        let is_target = span.clone().map(|place| place > 0 && targets[place - 1] >= 0);
        let marked = marked(&spellings(&tokens[span.clone()], tokenizer), is_target);
        text += &format!("--- {part} {number}: {length}, {own}\n{marked}\n");
        start = span.end;
    }
    text
}

fn spellings(tokens: &[i32], tokenizer: Option<&Tokenizer>) -> Vec<String> {
    let ids: Vec<u32> = tokens.iter().map(|&id| id as u32).collect();
    match tokenizer {
        Some(tokenizer) => tokenizer.spell(&ids),
        None => ids.iter().map(|id| format!("<{id}>")).collect(),
    }
}

/// The text, with marks around each run of targets, and with nothing that a terminal would obey.
fn marked(spellings: &[String], is_target: impl Iterator<Item = bool>) -> String {
    let (mut text, mut is_open) = (String::new(), false);
    for (spelling, is_target) in spellings.iter().zip(is_target) {
        if is_target != is_open {
            text.push(MARKS[usize::from(is_open)]);
            is_open = is_target;
        }
        for character in spelling.chars() {
            match character.is_control() && !matches!(character, '\n' | '\t') {
                true => text.extend(character.escape_debug()),
                false => text.push(character),
            }
        }
    }
    text.extend(is_open.then_some(MARKS[1]));
    text
}
