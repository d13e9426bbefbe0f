//! What a run's training data held, so that a resume can tell whether it still does.

use serde::{Deserialize, Serialize};

/// The content of each training source. Moving or touching files does not change it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub(super) sources: Vec<Identity>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Identity {
    pub(super) name: String,
    pub(super) tokens: u64,
    /// In hexadecimal, since many readers of JSON round large numbers.
    pub(super) digest: String,
}

impl Fingerprint {
    /// A line for each source whose tokens are not those of `earlier`. Names are not compared.
    pub fn differences(&self, earlier: &Self) -> Vec<String> {
        let count = self.sources.len().max(earlier.sources.len());
        let pairs = (0..count).map(|index| (earlier.sources.get(index), self.sources.get(index)));
        let describe = |source: Option<&Identity>| match source {
            Some(it) => format!("{} ({} tokens, digest {})", it.name, it.tokens, it.digest),
            None => "nothing".to_owned(),
        };
        pairs
            .filter(|(was, is)| was.map(|it| &it.digest) != is.map(|it| &it.digest))
            .map(|(was, is)| format!("training data: was {}, is {}", describe(was), describe(is)))
            .collect()
    }
}
