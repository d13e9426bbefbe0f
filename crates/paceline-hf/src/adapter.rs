//! PEFT's adapters in a model's folder. They are not read, so they must not pass unnoticed.

use std::path::Path;

use paceline_files::{Error, Result};

const ADAPTER_FILE: &str = "adapter_config.json";
const MERGING: &str = "load it with PEFT, and save what merge_and_unload() returns to a new folder";

/// A warning, if transformers would apply an adapter to the weights in `folder`.
pub(crate) fn warning(folder: &Path) -> Option<String> {
    let path = folder.join(ADAPTER_FILE);
    path.exists().then(|| {
        format!(
            "warning: the adapter that {} describes is ignored, and only the weights beside it are \
             used. To use it too, {MERGING}",
            path.display()
        )
    })
}

/// Refuses a `folder` that lacks a part of a model because it holds an adapter.
pub(crate) fn refuse_alone(folder: &Path) -> Result<()> {
    if !folder.join(ADAPTER_FILE).exists() {
        return Ok(());
    }
    let cause = format!("it holds an adapter and no whole model; merge it first: {MERGING}");
    Err(Error::reading(folder, cause))
}
