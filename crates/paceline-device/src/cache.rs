//! Where Paceline keeps files between runs.

use std::env;
use std::path::PathBuf;

/// The user's own cache folder: `$PACELINE_CACHE`, or else `paceline` in `$XDG_CACHE_HOME` or
/// `~/.cache`. There is none without a home folder.
pub fn cache_root() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let of_user = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("PACELINE_CACHE").or_else(|| Some(of_user()?.join("paceline")))
}
