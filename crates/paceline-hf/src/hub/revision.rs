//! The names of revisions: branches, tags and commits.

/// The branch that is taken where no revision is named.
pub const DEFAULT_REVISION: &str = "main";

/// Whether `revision` is a full commit hash, whose files never change.
pub(super) fn is_commit(revision: &str) -> bool {
    [40, 64].contains(&revision.len()) && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether Git could have a branch, tag or commit of this name. It becomes a path in the cache.
pub fn is_revision(revision: &str) -> bool {
    let is_step = |step: &str| !step.is_empty() && !step.starts_with('.');
    let is_forbidden = |c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c);
    revision.len() <= 255 && revision.split('/').all(is_step) && !revision.contains(is_forbidden)
}
