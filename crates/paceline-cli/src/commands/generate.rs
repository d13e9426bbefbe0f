//! `paceline generate`.

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use paceline::Device;
use paceline_train::Result;
use paceline_train::data::StartOfDocument;
use paceline_train::run_file::{DeviceChoice, RunSettings};
use paceline_train::trainer::{self, Prompt, Sampling};

use crate::reporter::Reporter;
use crate::{launch, output};

pub const DEFAULTS: Sampling = Sampling { max_tokens: 200, temperature: 0.8, top_k: 40, seed: 0 };

#[derive(Args)]
pub struct Arguments {
    /// A model's folder, such as runs/NAME/model, or its name on the hub
    model: String,
    /// The text to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The token, or its id, before the prompt; auto is the tokenizer's own, and false is none
    #[arg(long, value_name = "TOKEN", default_value = "auto")]
    start_of_document: StartOfDocument,
    /// The most tokens to add
    #[arg(long, value_name = "COUNT", default_value_t = DEFAULTS.max_tokens)]
    max_tokens: usize,
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long, value_parser = temperature, default_value_t = DEFAULTS.temperature)]
    temperature: f32,
    /// Draw among this many of the likeliest tokens; 0 is all
    #[arg(long, value_name = "COUNT", default_value_t = DEFAULTS.top_k)]
    top_k: usize,
    /// Decides the draws
    #[arg(long, default_value_t = DEFAULTS.seed)]
    seed: u64,
    /// Where to compute; auto takes a GPU if one can be used
    #[arg(long, value_parser = device_choice(), default_value = "auto")]
    device: DeviceChoice,
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    let value = text.parse().ok().filter(|value| (0.0..f32::INFINITY).contains(value));
    value.ok_or("expected a number, not below 0")
}

fn device_choice() -> impl TypedValueParser<Value = DeviceChoice> {
    PossibleValuesParser::new(["auto", "cpu", "cuda"])
        .try_map(|name| serde_json::from_value::<DeviceChoice>(name.into()))
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { max_tokens, temperature, top_k, seed, device, .. } = *arguments;
    let settings = RunSettings { device, ..RunSettings::default() };
    let device = launch::single_device(&settings, &|line| output::note(line))?;
    let sampling = Sampling { max_tokens, temperature, top_k, seed };
    let prompt = Prompt { text: &arguments.prompt, start: &arguments.start_of_document };
    print(&arguments.model, prompt, &sampling, &device)
}

/// Prints the prompt and its continuation, as it comes. Nothing is printed if the model is refused.
pub fn print(model: &str, prompt: Prompt<'_>, sampling: &Sampling, device: &Device) -> Result<()> {
    let reporter = Reporter::default();
    let mut unprinted = prompt.text;
    let mut write =
        |text: &str| output::write(format_args!("{}{text}", std::mem::take(&mut unprinted)));
    trainer::generate(
        model,
        prompt,
        sampling,
        device,
        &|event| reporter.report(event),
        &mut write,
    )?;
    output::line(unprinted)
}
