//! `paceline generate`.

mod conversation;
mod many;

use std::num::NonZeroUsize;
use std::ops::RangeBounds;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args};
use paceline::Device;
use paceline_train::Result;
use paceline_train::data::StartOfDocument;
use paceline_train::run_file::{DeviceChoice, RunSettings};
use paceline_train::trainer::{Answer, Event, Generator, Prompter, SamplingChoices, Style};

use crate::reporter::Reporter;
use crate::{launch, output};

#[derive(Args)]
#[command(group(ArgGroup::new("task").args(["prompt", "prompts", "chat"]).required(true).multiple(true)))]
pub struct Arguments {
    /// A model or an adapter, by its folder or its name on the hub; or a run's folder, or a checkpoint
    model: String,
    /// The text to continue, or with --chat the user's turn
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Apply the chat template and the model's sampling settings; without a prompt, converse
    #[arg(long)]
    chat: bool,
    /// The system's turn, for chats that have none
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "chat")]
    system: Option<String>,
    /// A Jinja file, in place of the model's chat template
    #[arg(long, value_name = "FILE", requires = "chat")]
    chat_template: Option<PathBuf>,
    /// Answer each row of this file, and print a line of JSON for it
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// The key of the prompt in those rows
    #[arg(long, value_name = "KEY", default_value = "prompt", requires = "prompts")]
    prompt_field: String,
    /// How many of those rows are answered side by side
    #[arg(long, value_name = "COUNT", default_value = "16", requires = "prompts")]
    batch_size: NonZeroUsize,
    /// The token, or its id, before the prompt; auto is the tokenizer's own, and false is none
    #[arg(long, value_name = "TOKEN", default_value = "auto", conflicts_with = "chat")]
    start_of_document: StartOfDocument,
    /// The most tokens to add [default: 200; with --chat the model's, or 1024]
    #[arg(long, value_name = "COUNT")]
    max_tokens: Option<usize>,
    /// Divides the logits; 0 always takes the likeliest token [default: 0.8; with --chat the model's]
    #[arg(long, value_parser = number(0.0..f32::INFINITY, "expected a number, not below 0"))]
    temperature: Option<f32>,
    /// Draw among this many of the likeliest tokens; 0 is all [default: 40; with --chat the model's]
    #[arg(long, value_name = "COUNT")]
    top_k: Option<usize>,
    /// Draw among the likeliest tokens that have this much probability together
    #[arg(long, value_name = "SHARE", value_parser = number(0.0..=1.0, SHARE))]
    top_p: Option<f32>,
    /// Draw among the tokens that have at least this share of the likeliest one's probability
    #[arg(long, value_name = "SHARE", value_parser = number(0.0..=1.0, SHARE))]
    min_p: Option<f32>,
    /// Above 1, makes the tokens that the text has already less likely
    #[arg(long, value_name = "FACTOR")]
    #[arg(value_parser = number(f32::MIN_POSITIVE..f32::INFINITY, "expected a number above 0"))]
    repetition_penalty: Option<f32>,
    /// Decides the draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Where to compute; auto takes a GPU if one can be used
    #[arg(long, value_parser = device_choice(), default_value = "auto")]
    device: DeviceChoice,
}

const SHARE: &str = "expected a number from 0 to 1";

fn number(
    range: impl RangeBounds<f32> + Clone,
    expected: &'static str,
) -> impl Fn(&str) -> Result<f32, &'static str> + Clone {
    move |text| text.parse().ok().filter(|value| range.contains(value)).ok_or(expected)
}

fn device_choice() -> impl TypedValueParser<Value = DeviceChoice> {
    PossibleValuesParser::new(["auto", "cpu", "cuda"])
        .try_map(|name| serde_json::from_value::<DeviceChoice>(name.into()))
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments {
        max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed, ..
    } = *arguments;
    let choices =
        SamplingChoices { max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed };
    let (template, system) = (arguments.chat_template.as_deref(), arguments.system.as_deref());
    let style = match arguments.chat {
        true => Style::Chat { template, system },
        false => Style::Text(&arguments.start_of_document),
    };
    let settings = RunSettings { device: arguments.device, ..RunSettings::default() };
    let device = &launch::single_device(&settings, &|line| output::note(line))?;
    let reporter = Reporter::default();
    let report = &|event: Event| reporter.report(event);
    let prompter = &Prompter::open(&arguments.model, style, &choices, report)?;
    match (&arguments.prompt, &arguments.prompts) {
        (Some(prompt), _) => print(prompter, prompt, device, &reporter),
        (None, Some(path)) => {
            let rows = many::Rows::read(path, &arguments.prompt_field, prompter)?;
            rows.answer(prompter, arguments.batch_size.get(), device, &reporter)
        }
        (None, None) => conversation::hold(prompter, device, report),
    }
}

/// Prints the answer to `prompt` as it comes, and a text that is continued with its start. Nothing
/// is printed if the model is refused.
pub fn print(
    prompter: &Prompter,
    prompt: &str,
    device: &Device,
    reporter: &Reporter,
) -> Result<()> {
    let ids = prompter.of_text(prompt)?;
    let mut generator = Generator::load(prompter, ids.len(), device, &|it| reporter.report(it))?;
    let mut unprinted = if prompter.is_chat() { "" } else { prompt };
    let write =
        &mut |text: &str| output::write(format_args!("{}{text}", std::mem::take(&mut unprinted)));
    let answer = generator.answer(ids, 0, write)?;
    output::line(unprinted)?;
    if prompter.is_chat() {
        note_if_cut(&answer);
    }
    Ok(())
}

/// A model that does not end its turns is the commonest fault of a fine-tuning.
fn note_if_cut(Answer { has_ended, tokens, .. }: &Answer) {
    if !has_ended {
        output::note(format_args!("The model had not ended its turn after {tokens} tokens."));
    }
}
