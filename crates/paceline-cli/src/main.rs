//! The `paceline` command: arguments in, results on standard output, all else on standard error.

mod commands;
mod events;
mod launch;
mod output;
mod progress;
mod reporter;

use std::panic;
use std::process::ExitCode;
use std::sync::OnceLock;

use clap::{CommandFactory, Parser};
use paceline_train::Error;
use serde_json::json;

use crate::commands::Command;

const FAILURE: u8 = 1;
const BAD_INPUT: u8 = 2;

const EXAMPLES: &str = "Examples:
  paceline init finetune --data chats.jsonl > run.toml
  paceline train run.toml
  paceline generate runs/run/model --chat";

/// Trains transformer language models.
#[derive(Parser)]
#[command(name = "paceline", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print everything as JSON lines on standard output, for another program to read
    #[arg(long, global = true)]
    events: bool,
}

fn main() -> ExitCode {
    let Arguments { command, events } = Arguments::parse();
    if events {
        events::want();
    }
    let Err(error) = without_panics(|| command.run(Arguments::command)) else {
        return ExitCode::SUCCESS;
    };
    let (kind, code) = match error {
        Error::Input(_) => ("input", BAD_INPUT),
        Error::Failure(_) => ("failure", FAILURE),
    };
    if !events::send("error", || json!({ "kind": kind, "message": error.to_string() })) {
        output::note(format_args!("error: {error}"));
    }
    ExitCode::from(code)
}

/// Turns a panic into a failure that asks for a report. The hook only takes note, because some
/// panics are caught further down and become errors of their own. `RUST_BACKTRACE` works as usual.
fn without_panics(
    work: impl FnOnce() -> Result<(), Error> + panic::UnwindSafe,
) -> Result<(), Error> {
    static FIRST_PANIC: OnceLock<String> = OnceLock::new();
    let usual_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let _ =
            FIRST_PANIC.set(panic.to_string().replacen("panicked at ", "", 1).replace('\n', " "));
        if std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0") {
            usual_hook(panic);
        }
    }));
    panic::catch_unwind(work).unwrap_or_else(|_| {
        let (version, cause) = (env!("CARGO_PKG_VERSION"), FIRST_PANIC.get().map_or("", |s| s));
        Err(Error::failure(format!(
            "a bug in Paceline {version} stopped the command ({cause}). \
             Please report it, with the command and the run file"
        )))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_failure_with_its_place() {
        let result = without_panics(|| panic!("row {} is missing", 3));
        drop(panic::take_hook());
        let Err(Error::Failure(message)) = result else { panic!("got {result:?}") };
        assert!(message.contains("main.rs:") && message.contains("row 3 is missing"), "{message}");
    }
}
