//! Checkpoints: saving them beside the next steps, resuming from them on any layout, and export.
//!
//! A checkpoint holds rectangles of logical tensors, so it says nothing of the layout that wrote
//! it. `docs/checkpoints.md` has the format.

mod adapter;
mod base;
mod branch;
mod changes;
mod export;
mod identity;
mod job;
mod manifest;
mod piece;
mod pruning;
mod publish;
mod read;
mod resume;
mod room;
mod run_dir;
mod save;
mod saved;
mod snapshot;
mod store;
mod stored;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use self::adapter::check_base;
pub(crate) use self::base::{Base, BaseWeights, Source};
pub(crate) use self::branch::Origin;
pub use self::export::ADAPTER_FOLDER;
pub(crate) use self::identity::{Contents, Identity};
pub(crate) use self::manifest::Skips;
pub use self::piece::Kind;
pub use self::read::Checkpoint;
pub(crate) use self::read::Reader;
pub(crate) use self::resume::{Rejected, Search, newest, search};
pub use self::run_dir::RunDir;
pub(crate) use self::save::Saver;
pub use self::saved::{SavedModel, SavedWeights};
pub(crate) use self::snapshot::host_copy_bytes;
pub(crate) use self::store::Store;
pub(crate) use read::CARRIED_FILE;
