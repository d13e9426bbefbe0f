//! The `paceline` command: arguments in, results on standard output, all else on standard error.

mod commands;
mod launch;
mod output;
mod progress;
mod reporter;

use std::panic;
use std::process::ExitCode;
use std::sync::OnceLock;

use clap::Parser;
use paceline_train::Error;

use crate::commands::Command;

const FAILURE: u8 = 1;
const BAD_INPUT: u8 = 2;

/// Trains transformer language models.
#[derive(Parser)]
#[command(name = "paceline", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    let Err(error) = without_panics(|| command.run()) else { return ExitCode::SUCCESS };
    output::note(format_args!("error: {error}"));
    ExitCode::from(match error {
        Error::Input(_) => BAD_INPUT,
        Error::Failure(_) => FAILURE,
    })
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
