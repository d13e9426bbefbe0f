//! Opens a file's content, through gzip or zstd if its first bytes say so.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

use super::files::{PICKLE, extension};

/// Enough to see a tar archive's mark.
const PEEK_BYTES: u64 = 265;
/// The largest window that `zstd --long` writes.
const ZSTD_WINDOW_LOG: u32 = 31;

/// The content of `path`. `read_bytes` follows how much of the stored file has been read.
pub(super) fn open<'a>(path: &Path, read_bytes: &'a Cell<u64>) -> io::Result<Box<dyn Read + 'a>> {
    let file = File::open(path)?;
    let (start, stored) = peek(Counted { file, read_bytes })?;
    match (&start[..], extension(path).as_str()) {
        ([0x1f, 0x8b, ..], _) => Ok(Box::new(Decompressed {
            decoder: MultiGzDecoder::new(stored),
            format: "gzip",
            read_bytes,
        })),
        // A frame, or one to skip, as pzstd puts first.
        ([0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..], _) => {
            let mut decoder = zstd::Decoder::new(stored)?;
            decoder.window_log_max(ZSTD_WINDOW_LOG)?;
            Ok(Box::new(Decompressed { decoder, format: "zstd", read_bytes }))
        }
        (_, named @ ("gz" | "zst" | "zstd")) => Err(io::Error::other(format!(
            "named .{named}, but there is no gzip or zstd header at byte offset 0; \
             if the file is not compressed, rename it"
        ))),
        _ => Ok(Box::new(stored)),
    }
}

/// Passes `content` on, unless it begins like a well-known format that is not text.
pub(super) fn refuse_binary(content: impl Read) -> io::Result<impl Read> {
    let (start, content) = peek(content)?;
    foreign_format(&start).map_or(Ok(content), |cause| Err(io::Error::other(cause)))
}

/// What a file that begins with `start` is, with the way out, if that is known and unreadable.
pub(super) fn foreign_format(start: &[u8]) -> Option<&'static str> {
    let begins = |mark: &[u8]| start.starts_with(mark);
    if matches!(start, [0x80, 2..=5, ..]) {
        Some(PICKLE)
    } else if begins(b"PK\x03\x04") {
        Some("a zip archive, or a pickle from torch.save; unpack it or save it in another format")
    } else if begins(b"\xfd7zXZ\0") || (begins(b"BZh") && start.get(4..10) == Some(b"1AY&SY")) {
        Some("compressed with xz or bzip2; decompress it, or use gzip or zstd")
    } else if matches!(start.get(257..263), Some(b"ustar\0"))
        || matches!(start.get(257..265), Some(b"ustar  \0"))
    {
        Some("a tar archive; unpack it and name the folder")
    } else if begins(b"PAR1\x15") {
        Some("a Parquet file; give it the extension .parquet")
    } else if begins(b"\x93NUMPY") {
        Some("a NumPy array; write it as a .bin with tofile() and set data.token_bytes")
    } else if begins(b"version https://git-lfs.github.com/spec/") {
        Some("a Git LFS pointer, not the data; fetch it with `git lfs pull`")
    } else {
        None
    }
}

/// The first bytes of `source`, and all of it still to be read. Pipes cannot seek.
fn peek<R: Read>(mut source: R) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    (&mut source).take(PEEK_BYTES).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(source)))
}

struct Counted<'a> {
    file: File,
    read_bytes: &'a Cell<u64>,
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.read_bytes.update(|total| total + count as u64);
        Ok(count)
    }
}

/// Adds the place to a decoder's errors.
struct Decompressed<'a, D> {
    decoder: D,
    format: &'static str,
    read_bytes: &'a Cell<u64>,
}

impl<D: Read> Read for Decompressed<'_, D> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(buffer).map_err(|cause| {
            let (format, offset) = (self.format, self.read_bytes.get());
            let place = format!("the {format} data is cut off or damaged by byte offset {offset}");
            io::Error::new(cause.kind(), format!("{place}: {cause}"))
        })
    }
}
