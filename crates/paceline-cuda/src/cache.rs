//! Keeps compiled kernels and chosen algorithms between runs.
//!
//! An entry holds its whole key and a checksum, and appears by renaming, so another process, a hash
//! collision or a damaged file can only cause a miss. Without a writable folder nothing is kept.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::path::PathBuf;

use paceline_device::cache_root;

/// A folder of entries.
pub(crate) struct Cache(Option<PathBuf>);

fn digest(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

/// How the entry for `key` starts. The length keeps one key from passing for a longer one.
fn heading(key: &str) -> Vec<u8> {
    format!("{}\n{key}", key.len()).into_bytes()
}

impl Cache {
    /// The folder `name` in the user's cache. Machine code is never kept in a shared folder.
    pub fn new(name: &str) -> Self {
        Self(cache_root().map(|root| root.join(name)))
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(format!("{:016x}", digest(key.as_bytes()))))
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let file = fs::read(self.path(key)?).ok()?;
        let (body, checksum) = file.split_last_chunk()?;
        let value = body.strip_prefix(heading(key).as_slice())?;
        (u64::from_le_bytes(*checksum) == digest(body)).then(|| value.to_vec())
    }

    pub fn put(&self, key: &str, value: &[u8]) {
        // A cache that cannot be written costs time and nothing else.
        let _ = self.write(key, value);
    }

    fn write(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let (Some(folder), Some(path)) = (&self.0, self.path(key)) else { return Ok(()) };
        let mut body = [&heading(key), value].concat();
        body.extend(digest(&body).to_le_bytes());
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&body)?;
        file.persist(path)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_intact_entry_with_the_same_key_is_a_hit() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache(Some(folder.path().join("new")));
        cache.put("key", b"value");
        assert_eq!(cache.get("key").unwrap(), b"value");

        let path = cache.path("key").unwrap();
        let intact = fs::read(&path).unwrap();
        fs::write(cache.path("ke").unwrap(), &intact).unwrap();
        assert_eq!(cache.get("ke"), None);
        for at in 0..intact.len() {
            let mut flipped = intact.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped, &intact[..at]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(cache.get("key"), None);
            }
        }
        cache.put("key", b"again");
        assert_eq!(cache.get("key").unwrap(), b"again");
    }

    #[test]
    fn a_folder_that_cannot_be_made_keeps_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache(Some(file.path().join("below")));
        cache.put("key", b"value");
        assert_eq!(cache.get("key"), None);
    }
}
