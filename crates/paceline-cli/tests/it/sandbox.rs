//! A temporary folder to run `paceline` in, cut off from the network and the user's caches.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

pub struct Sandbox {
    folder: TempDir,
    sees_gpus: bool,
}

/// What a finished command wrote.
pub struct Streams {
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), sees_gpus: false }
    }

    /// It keeps the environment, by which the CUDA libraries and compiled kernels are found.
    pub fn with_gpus() -> Self {
        Self { sees_gpus: true, ..Self::new() }
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The binary with `arguments`, which are split at white space.
    pub fn command(&self, arguments: &str) -> Command {
        // Tests that were packed for a machine with a GPU are told where the binary went.
        let binary = std::env::var_os("PACELINE_BINARY");
        let mut command = Command::new(binary.unwrap_or(env!("CARGO_BIN_EXE_paceline").into()));
        command.args(arguments.split_whitespace()).current_dir(self.folder.path());
        if !self.sees_gpus {
            command.env_clear().env("HOME", self.path("home")).env("CUDA_VISIBLE_DEVICES", "");
        }
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    /// Runs the command, which must exit with `code` and must not have hit a bug.
    #[track_caller]
    pub fn exits(&self, code: i32, arguments: &str) -> Streams {
        let output = self.command(arguments).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|s| String::from_utf8(s).unwrap());
        assert_eq!(output.status.code(), Some(code), "paceline {arguments}\n{stdout}{stderr}");
        assert!(!stderr.contains("a bug in"), "{stderr}");
        Streams { stdout, stderr }
    }

    #[track_caller]
    pub fn succeeds(&self, arguments: &str) -> Streams {
        self.exits(0, arguments)
    }

    /// Runs a command that must refuse its input, with a message that has every one of `parts`.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, parts: &[&str]) {
        let Streams { stdout, stderr } = self.exits(2, arguments);
        assert!(parts.iter().all(|part| stderr.contains(part)), "{stderr} lacks some of {parts:?}");
        assert_eq!(stdout, "");
    }
}
