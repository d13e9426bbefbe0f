//! One file for each command: its arguments, and what it prints.

mod completions;
mod doctor;
mod eval;
mod export;
mod generate;
mod init;
mod plan;
mod run_file;
mod show;
mod tokenize;
mod train;

use clap::Subcommand;
use paceline_train::Result;

#[derive(Subcommand)]
pub enum Command {
    /// Print a run file to start from, with sound settings for a job
    #[command(after_help = "Examples:
  paceline init finetune --model Qwen/Qwen3-0.6B --data chats.jsonl > run.toml
  paceline init pretrain --data 'books/*.txt' > run.toml")]
    Init(init::Arguments),
    /// Train a model, as a run file describes
    #[command(after_help = "Examples:
  paceline train run.toml                    (again, to resume)
  paceline train run.toml --set parallel.data=8 --set run.time_limit=3h50m
  paceline train run.toml --set run.dir=runs/b --set run.start_from=runs/a/checkpoints/step-00000500")]
    Train(train::Arguments),
    /// Show what the data holds, and the samples of a step with their targets marked
    #[command(after_help = "Examples:
  paceline show run.toml --step 1200")]
    Show(show::Arguments),
    /// Predict a run's memory and speed, or find the fastest layout that fits
    #[command(after_help = "Examples:
  paceline plan run.toml --on RTX4090
  paceline plan run.toml --fit 8xH100")]
    Plan(plan::Arguments),
    /// Measure loss and perplexity on the run's validation data
    #[command(after_help = "Examples:
  paceline eval run.toml
  paceline eval run.toml --model runs/run/checkpoints/step-00000500 --json")]
    Eval(eval::Arguments),
    /// Write a checkpoint as a Hugging Face folder
    #[command(after_help = "Examples:
  paceline export runs/run my-model --dtype bf16")]
    Export(export::Arguments),
    /// Continue a text, to see what a model has learned
    #[command(after_help = "Examples:
  paceline generate runs/run/model --prompt \"Once upon a time\"
  paceline generate runs/run/model --chat --prompts questions.jsonl > answers.jsonl")]
    Generate(generate::Arguments),
    /// Tokenize text into Megatron's format
    Tokenize(tokenize::Arguments),
    /// Show the devices and libraries found, and how to get what is missing
    Doctor,
    /// Print the script that completes these commands in a shell
    #[command(after_help = "Examples:
  source <(paceline completions bash)
  paceline completions fish > ~/.config/fish/completions/paceline.fish")]
    Completions(completions::Arguments),
}

impl Command {
    /// `all` describes the whole command line.
    pub fn run(self, all: fn() -> clap::Command) -> Result<()> {
        match self {
            Self::Init(arguments) => init::run(&arguments),
            Self::Completions(arguments) => completions::run(&arguments, all()),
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
