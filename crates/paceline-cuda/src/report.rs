//! What this machine has, and how to get what it lacks.

use std::ffi::c_int;
use std::fmt::{self, Display};
use std::path::PathBuf;

use paceline_device::Result;

use crate::compiler::Nvrtc;
use crate::driver::{self, Card, Driver, Hardware};
use crate::hopper;
use crate::libraries::{CublasLt, Cudnn};
use crate::loader::{self, Library, api, dotted, file_at};

api! {
    /// All that the report needs of NCCL.
    NcclVersion: loader::NCCL;
    fn ncclGetVersion(version: *mut c_int) -> c_int;
}

/// The driver or a library.
#[derive(Clone, Debug)]
pub struct Component {
    /// The product's name.
    pub name: &'static str,
    /// Its version, or what is wrong with it and the way out.
    pub version: Result<String>,
    /// The file that was loaded.
    pub path: Option<PathBuf>,
}

impl Component {
    /// `probe` gives the version, and the address of any of the library's functions.
    fn new(library: Library, probe: impl FnOnce() -> Result<(String, usize)>) -> Self {
        let found = probe();
        let path = found.as_ref().ok().and_then(|&(_, address)| file_at(address));
        Self { name: library.name, version: found.map(|(version, _)| version), path }
    }
}

impl Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.version, &self.path) {
            (Ok(version), Some(path)) => write!(f, "{}: {version} ({})", self.name, path.display()),
            (Ok(version), None) => write!(f, "{}: {version}", self.name),
            (Err(error), _) => error.fmt(f),
        }
    }
}

/// The GPUs and NVIDIA's software on this machine. It displays as one line for each.
#[derive(Clone, Debug)]
pub struct Report {
    /// The driver, with the newest CUDA that it supports.
    pub driver: Component,
    /// NVRTC, cuBLASLt and cuDNN, which every run on a GPU needs; then NCCL, for several ranks.
    pub libraries: Vec<Component>,
    /// The cards, by ordinal.
    pub cards: Vec<Card>,
    /// What this NVRTC cannot do for these cards, and the way out.
    pub notes: Vec<String>,
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (ordinal, card) in self.cards.iter().enumerate() {
            writeln!(f, "cuda:{ordinal}: {card}")?;
        }
        if self.cards.is_empty() {
            writeln!(f, "No GPU was found.")?;
        }
        self.driver.fmt(f)?;
        self.libraries.iter().try_for_each(|library| write!(f, "\n{library}"))?;
        self.notes.iter().try_for_each(|note| write!(f, "\n{note}"))
    }
}

/// The number of GPUs: zero without a working driver.
pub fn device_count() -> usize {
    driver::start().unwrap_or(0)
}

/// Looks for the driver, the libraries and the cards, without taking memory on any.
pub fn report() -> Report {
    let driver = Component::new(loader::DRIVER, || {
        let version = driver::start().and_then(|_| driver::version())?;
        let text = format!("for CUDA {}.{}", version / 1000, version % 1000 / 10);
        Ok((text, Driver::get()?.cuInit as usize))
    });
    let libraries = vec![
        Component::new(loader::NVRTC, || {
            Nvrtc::usable().map(|nvrtc| (nvrtc.version().to_string(), nvrtc.nvrtcVersion as usize))
        }),
        Component::new(loader::CUBLASLT, || {
            CublasLt::get().map(|api| (dotted(api.version()), api.cublasLtCreate as usize))
        }),
        Component::new(loader::CUDNN, || {
            Cudnn::usable().map(|api| (dotted(api.version()), api.cudnnCreate as usize))
        }),
        Component::new(loader::NCCL, || {
            let (nccl, mut version) = (NcclVersion::get()?, 0);
            // SAFETY: the pointer is valid.
            unsafe { nccl.ncclGetVersion(&mut version) };
            Ok((dotted(version as usize), nccl.ncclGetVersion as usize))
        }),
    ];
    let cards: Vec<Card> = (0..device_count())
        .map_while(|ordinal| Hardware::new(ordinal).and_then(Hardware::card).ok())
        .collect();
    let notes = Nvrtc::usable().map(|nvrtc| notes(nvrtc, &cards)).unwrap_or_default();
    Report { driver, libraries, cards, notes }
}

fn notes(nvrtc: &Nvrtc, cards: &[Card]) -> Vec<String> {
    let mut supported = cards.iter().filter(|card| card.is_supported());
    let refusal = supported.find_map(|it| nvrtc.check_architecture(it.architecture).err());
    // A machine without cards may be a cluster's login node, with the software of its GPU nodes.
    let for_hopper =
        cards.is_empty() || cards.iter().any(|card| card.architecture == hopper::ARCHITECTURE);
    let slower = nvrtc.version().hopper_note().filter(|_| for_hopper);
    refusal.map(|error| error.to_string()).into_iter().chain(slower).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_12_is_noted_for_hopper_and_any_version_for_a_card_that_it_does_not_know() {
        let nvrtc = Nvrtc::usable().unwrap();
        let notes = |architecture| {
            notes(nvrtc, &[Card { name: String::new(), memory_bytes: 0, architecture }]).join("")
        };
        assert_eq!(notes(90).contains("cuDNN and cuBLASLt"), nvrtc.version().0 == 12);
        assert_eq!(notes(80), "");
        assert!(notes(990).contains("cannot compile for compute capability 99.0"));
    }
}
