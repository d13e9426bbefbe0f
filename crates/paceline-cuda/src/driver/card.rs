//! What a card is, and what it can do.

use std::fmt::{self, Display};

use paceline_device::Bytes;

/// A GPU.
#[derive(Clone, Debug)]
pub struct Card {
    /// The product's name.
    pub name: String,
    /// All of its memory.
    pub memory_bytes: usize,
    /// Its compute capability, such as 90 for 9.0.
    pub architecture: u32,
}

impl Card {
    /// Whether it has bf16 tensor cores, which the back end needs.
    pub fn is_supported(&self) -> bool {
        self.architecture >= 80
    }

    /// Whether it has FP8 tensor cores.
    pub fn has_fp8(&self) -> bool {
        self.architecture >= 89
    }
}

impl Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = (self.architecture / 10, self.architecture % 10);
        let types = match (self.is_supported(), self.has_fp8()) {
            (_, true) => "bf16 and FP8",
            (true, _) => "bf16, no FP8",
            _ => "too old: 8.0 is needed",
        };
        write!(
            f,
            "{}, {}, compute capability {major}.{minor} ({types})",
            self.name,
            Bytes(self.memory_bytes)
        )
    }
}
