//! A file's content as the hub states it, and the check of a copy against that.

use std::fs::File;
use std::io::{self, Read, Seek};

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

pub(super) struct Blob {
    /// The SHA-256 of a large file, or Git's hash of a small one. It is the name in the cache.
    pub hash: String,
    pub bytes: u64,
}

impl Blob {
    pub fn hash_name(&self) -> &'static str {
        if self.is_hashed_by(&SHA256) { "SHA-256" } else { "Git hash" }
    }

    /// Whether `file` has this content. Where a mirror's tag is no hash, the size has to do.
    pub fn is_in(&self, file: &mut File) -> io::Result<bool> {
        if file.metadata()?.len() != self.bytes {
            Ok(false)
        } else if self.is_hashed_by(&SHA256) {
            self.has_digest(file, &SHA256, "")
        } else if self.is_hashed_by(&SHA1) {
            // A mirror may tag a file with the SHA-1 of its content, without Git's header.
            let header = format!("blob {}\0", self.bytes);
            Ok(self.has_digest(file, &SHA1, &header)? || self.has_digest(file, &SHA1, "")?)
        } else {
            Ok(true)
        }
    }

    fn is_hashed_by(&self, algorithm: &Algorithm) -> bool {
        self.hash.len() == 2 * algorithm.output_len()
            && self.hash.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    fn has_digest(
        &self,
        file: &mut File,
        algorithm: &'static Algorithm,
        header: &str,
    ) -> io::Result<bool> {
        let (mut digest, mut buffer) = (Context::new(algorithm), vec![0; 1 << 20]);
        digest.update(header.as_bytes());
        file.rewind()?;
        while let count @ 1.. = file.read(&mut buffer)? {
            digest.update(&buffer[..count]);
        }
        let digest = digest.finish();
        let found: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(found.eq_ignore_ascii_case(&self.hash))
    }
}

/// Commits and blobs become file names, so a server's word for them is checked.
pub(super) fn is_hash(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    (1..=128).contains(&text.len()) && text.bytes().all(allowed)
}
