//! `paceline init`.

use std::path::Path;

use clap::{Args, ValueEnum};
use paceline_train::Result;
use paceline_train::data::{self, Holds, Rules};
use paceline_train::run_file::Run;
use paceline_train::trainer::Event;

use crate::output;
use crate::reporter::Reporter;

const BASE_MODEL: &str = "HuggingFaceTB/SmolLM2-135M";
const CHAT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// A file below this gets smaller batches, so that it still makes some steps.
const SMALL_BYTES: u64 = 4 << 20;
/// One below this is too small to hold any of it out.
const TINY_BYTES: u64 = 64 << 10;

const NEW_MODEL: &str = r#"[model.config]              # a new model, in the keys of transformers' config.json
model_type = "llama"
vocab_size = 257            # that of data.tokenizer
hidden_size = 256
intermediate_size = 768
num_hidden_layers = 4
num_attention_heads = 4
tie_word_embeddings = true
"#;

const LORA: &str = "
[lora]                      # remove it to train all weights, at a tenth of the learning rate
rank = 16
";

#[derive(Args)]
pub struct Arguments {
    /// What to do [default: what suits the data]
    job: Option<Job>,
    /// A hub name or a folder. For pretrain it gives the shape and the tokenizer
    #[arg(long)]
    model: Option<String>,
    /// A file, a folder or a pattern
    #[arg(long)]
    data: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Job {
    /// Train new weights on text
    Pretrain,
    /// Train a model further on text
    Continue,
    /// Teach a model with chats, or with prompts and completions
    Finetune,
    /// Tune a model on pairs of a chosen and a rejected answer
    Dpo,
}

/// A string as TOML writes it.
fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let probe = arguments.probe()?;
    let job = arguments.job.unwrap_or(match data::holds(&probe.data, Rules::CURRENT) {
        Some(Holds::Documents) if arguments.model.is_none() => Job::Pretrain,
        Some(Holds::Documents) => Job::Continue,
        Some(Holds::Pairs) => Job::Dpo,
        Some(Holds::Examples) | None => Job::Finetune,
    });
    let (reporter, mut positions) = (Reporter::default(), None);
    if let Some(job) = job.to_possible_value().filter(|_| arguments.job.is_none()) {
        let (name, help) = (job.get_name(), job.get_help().map(ToString::to_string));
        let help = help.unwrap_or_default().to_lowercase();
        reporter.note(&format!("This is for {name}: {help}. For another job, name it."));
    }
    if arguments.model.is_some() {
        match probe.base_config(&mut |download| reporter.report(Event::Download(download))) {
            Ok(config) => positions = config.architecture().learned_positions,
            Err(error) => reporter.note(&format!("warning: {error}")),
        }
    }
    output::write(arguments.run_file(job, positions.unwrap_or(usize::MAX)))
}

impl Arguments {
    /// A run that has only the names, to look at what they name.
    fn probe(&self) -> Result<Run> {
        let [model, data] =
            [&self.model, &self.data].map(|it| quoted(it.as_deref().unwrap_or("none")));
        let text = "train = { steps = 1, batch_size = 1 }\ndata = { sequence_length = 1 }";
        Run::parse(
            Path::new("init"),
            text,
            &[format!("model.from={model}"), format!("data.train={data}")],
        )
    }

    /// For a model that takes at most so many `positions`.
    fn run_file(&self, job: Job, positions: usize) -> String {
        let is_text = matches!(job, Job::Pretrain | Job::Continue);
        let (unnamed_data, unnamed_model) = match job {
            Job::Pretrain | Job::Continue => ("text.txt", BASE_MODEL),
            Job::Finetune => ("chats.jsonl", CHAT_MODEL),
            Job::Dpo => ("pairs.jsonl", CHAT_MODEL),
        };
        let data = self.data.as_deref().unwrap_or(unnamed_data);
        let file = Path::new(data).metadata().ok().filter(|it| it.is_file());
        let bytes = file.map_or(u64::MAX, |it| it.len());
        let (length, batch_size) = match (is_text, bytes < SMALL_BYTES) {
            (true, true) => ((bytes / 16).clamp(2, 256) as usize, 16),
            (true, false) => (1024, 64),
            (false, true) => (1024, 2),
            (false, false) => (2048, 8),
        };
        let (length, micro_batch_size) =
            (length.min(positions), (2048 / length).clamp(1, batch_size));

        let from = quoted(self.model.as_deref().unwrap_or(unnamed_model));
        let is_new = job == Job::Pretrain && self.model.is_none();
        let model = match job {
            _ if is_new => NEW_MODEL.to_owned(),
            Job::Pretrain => format!(
                "[model]\nfrom = {from}\nfresh = true                # its shape and tokenizer, with new weights\n"
            ),
            Job::Continue => format!("[model]\nfrom = {from}\n"),
            Job::Finetune | Job::Dpo => format!("[model]\nfrom = {from}\n{LORA}"),
        };
        let data_keys = [
            (is_new, "tokenizer = \"bytes\"         # or a hub name or a folder\n"),
            (bytes >= TINY_BYTES, "validation_share = 0.05     # held out, to show overfitting\n"),
            (is_text, "shift = true                # each epoch cuts the text at other places\n"),
            (
                !is_text,
                "too_long = \"skip\"           # or \"truncate\", for an example beyond that length\n",
            ),
        ];
        let data_keys: String =
            data_keys.into_iter().filter_map(|(applies, line)| applies.then_some(line)).collect();
        let validation = match bytes >= TINY_BYTES {
            true => "validate_every = 200\nvalidation_samples = 256\n",
            false => "",
        };
        let (epochs, rate, decay) = match job {
            Job::Pretrain if is_new => (1, "2e-3", "0.1"),
            Job::Pretrain => (1, "6e-4", "0.1"),
            Job::Continue => (1, "5e-5", "0.1"),
            Job::Finetune => (2, "2e-4", "0.0"),
            Job::Dpo => (1, "1e-5", "0.0"),
        };
        let dpo = if job == Job::Dpo {
            "\n[dpo]\nbeta = 0.1                  # larger keeps the model nearer to where it began\n"
        } else {
            ""
        };
        format!(
            "# paceline show FILE    the samples, with what is trained on marked
# paceline plan FILE    memory and speed; with --fit 8xH100, the best layout
# paceline train FILE   trains, or resumes, in runs/

{model}
[data]
train = {}
sequence_length = {length}
{data_keys}
[train]
epochs = {epochs}                  # or steps
batch_size = {batch_size:<14} # sequences in a step, over all ranks
micro_batch_size = {micro_batch_size:<8} # at once on a rank; lower it to fit, raise it for speed
{validation}
[optimizer]
learning_rate = {rate}
warmup_share = 0.05         # then it falls along a cosine
weight_decay = {decay}
{dpo}",
            quoted(data)
        )
    }
}
