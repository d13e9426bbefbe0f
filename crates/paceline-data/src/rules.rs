//! The versions of the way from files to samples, so that a stored run keeps its tokens.

use serde::{Deserialize, Serialize};

/// Which defaults turn a run's files into samples. A checkpoint names them, and a resume follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rules {
    /// Those of a checkpoint that names none. Documents get no start token, only `tokenizer.json`
    /// lists added tokens, every end-of-document token is a border, and a file's extension alone
    /// says what it holds, with CSV as plain text.
    First,
    /// Those of every new run.
    Second,
}

impl Rules {
    /// The rules of a new run.
    pub const CURRENT: Self = Self::Second;
}
