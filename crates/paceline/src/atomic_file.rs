//! Replaces a file atomically, so that no reader sees it half written.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::Path;

/// Has `fill` write a temporary file beside `path`, and renames that to `path`. A failure removes
/// the temporary file. Its name is random, since several ranks may write the same path at once.
pub(crate) fn write(path: &Path, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let mut prefix = OsString::from("partial-");
    prefix.extend([path.file_name().unwrap_or_default(), "-".as_ref()]);
    let folder = path.parent().unwrap_or(path);
    // `tempfile_in` would make a file that only its owner can read.
    let draft = tempfile::Builder::new().prefix(&prefix).make_in(folder, |it| File::create_new(it));
    let draft = draft?.into_temp_path();
    fill(&draft)?;
    Ok(draft.persist(path)?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, "first").unwrap();
        let permissions = || fs::metadata(&path).unwrap().permissions();
        let usual = permissions();
        write(&path, |draft| fs::write(draft, "second")).unwrap();
        assert_eq!(permissions(), usual);

        let fail = |draft: &Path| fs::write(draft, "thi").and(Err(io::Error::other("disk full")));
        assert_eq!(write(&path, fail).unwrap_err().to_string(), "disk full");
        assert_eq!(fs::read_to_string(&path).unwrap(), "second");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
