//! Opens a file's content, through gzip or zstd, and names other formats, by their first bytes.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use paceline_files::text::lfs_pointer;

use super::files::extension;

/// Enough to see a tar archive's mark.
const PEEK_BYTES: u64 = 265;
/// The largest window that `zstd --long` writes.
const ZSTD_WINDOW_LOG: u32 = 31;
/// Parquet's magic number, and the first byte of a page or a footer.
pub(super) const PARQUET_MARK: &[u8] = b"PAR1\x15";
pub(super) const PICKLE: &str = "a pickle, which is never loaded because it can run code; \
    save the data as JSON Lines, Parquet or bare token ids";

/// A file's content, decompressed.
pub(super) struct Opened<'a> {
    /// Its first bytes, which `content` gives too.
    pub start: Vec<u8>,
    pub content: Box<dyn Read + 'a>,
    /// Whether it is an uncompressed regular file, which can also be read in place.
    pub is_stored_plainly: bool,
}

/// The content of `path`. `read_bytes` follows how much of the stored file has been read.
pub(super) fn open<'a>(path: &Path, read_bytes: &'a Cell<u64>) -> io::Result<Opened<'a>> {
    let file = File::open(path)?;
    let is_stored_plainly = file.metadata()?.is_file();
    let (start, stored) = peek(Counted { file, read_bytes })?;
    let content: Box<dyn Read> = match (&start[..], extension(path).as_str()) {
        ([0x1f, 0x8b, ..], _) => {
            let decoder = MultiGzDecoder::new(stored);
            Box::new(Decompressed { decoder, format: "gzip", read_bytes })
        }
        // A frame, or one to skip, as pzstd puts first.
        ([0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..], _) => {
            let mut decoder = zstd::Decoder::new(stored)?;
            decoder.window_log_max(ZSTD_WINDOW_LOG)?;
            Box::new(Decompressed { decoder, format: "zstd", read_bytes })
        }
        // Parquet is often named after the compression of its pages.
        (_, named @ ("gz" | "zst" | "zstd")) if !start.starts_with(PARQUET_MARK) => {
            let unknown = format!(
                "named .{named}, but there is no gzip or zstd header at byte offset 0; \
                 if the file is not compressed, rename it"
            );
            return Err(io::Error::other(foreign_format(&start).unwrap_or(&unknown)));
        }
        _ => return Ok(Opened { start, content: Box::new(stored), is_stored_plainly }),
    };
    let (start, content) = peek(content)?;
    Ok(Opened { start, content: Box::new(content), is_stored_plainly: false })
}

/// What a file that begins with `start` is, with the way out, if that is known and is not text.
pub(super) fn foreign_format(start: &[u8]) -> Option<&'static str> {
    let start = &start[..start.len().min(PEEK_BYTES as usize)];
    let begins = |marks: &[&[u8]]| marks.iter().any(|mark| start.starts_with(mark));
    let holds = |mark: &str| start.windows(mark.len()).any(|it| it == mark.as_bytes());
    // A text could begin with a mark that is only letters, but holds no NUL.
    let begins_binary = |marks: &[&[u8]]| begins(marks) && start.contains(&0);
    let is_zip = begins(&[b"PK\x03\x04"]);
    let office = ["[Content_Types].xml", "_rels/", "docProps/", "xl/", "word/", "mimetype"];
    Some(if matches!(start, [0x80, 2..=5, ..]) {
        PICKLE
    } else if begins(&[b"\xd0\xcf\x11\xe0"]) || (is_zip && office.into_iter().any(holds)) {
        "a spreadsheet or document, such as Excel's or Word's; save a sheet as CSV UTF-8, and a \
         document as plain text"
    } else if is_zip {
        "a zip archive, or a pickle from torch.save; unpack it or save it in another format"
    } else if begins(&[b"\xfd7zXZ\0"]) || (begins(&[b"BZh"]) && holds("1AY&SY")) {
        "compressed with xz or bzip2; decompress it, or use gzip or zstd"
    } else if begins(&[b"\x04\x22\x4d\x18", b"\x02\x21\x4c\x18", b"\xff\x06\0\0sNaPpY"]) {
        "compressed with lz4 or snappy; decompress it, or use gzip or zstd"
    } else if begins(&[b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd"]) {
        "compressed data that cannot be read as it is; decompress the file first"
    } else if begins(&[b"7z\xbc\xaf", b"Rar!\x1a\x07"]) {
        "a 7z or RAR archive; unpack it and name the folder"
    } else if matches!(start.get(257..263), Some(b"ustar\0"))
        || matches!(start.get(257..265), Some(b"ustar  \0"))
    {
        "a tar archive; unpack it and name the folder"
    } else if begins(&[PARQUET_MARK]) {
        "a Parquet file; set data.format or --format to \"parquet\""
    } else if begins(&[b"ARROW1\0\0"]) {
        "an Arrow (Feather) file; save it as Parquet, in Python with \
         pyarrow.parquet.write_table(pyarrow.ipc.open_file(path).read_all(), \"data.parquet\")"
    } else if matches!(start, [0xff, 0xff, 0xff, 0xff, _, _, _, 0, ..]) {
        "an Arrow stream, as datasets saves it; save it as Parquet, in Python with \
         pyarrow.parquet.write_table(pyarrow.ipc.open_stream(path).read_all(), \"data.parquet\")"
    } else if begins(&[b"\x93NUMPY"]) {
        "a NumPy array; if it holds token ids, give it the extension .npy"
    } else if begins(&[b"SQLite format 3\0"]) {
        "an SQLite database; export the table, as with `sqlite3 -csv -header`"
    } else if begins(&[b"\x89HDF", b"Obj\x01"]) {
        "an HDF5 or Avro file; save its rows as JSON Lines or Parquet"
    } else if begins(&[b"%PDF-1.", b"%PDF-2."]) {
        "a PDF; extract its text first, as with `pdftotext`"
    } else if begins(&[b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*"])
        || begins_binary(&[b"GIF8", b"RIFF", b"ID3", b"OggS", b"fLaC"])
    {
        "an image or a recording, not text; leave it out, as with a glob for the other files"
    } else {
        return lfs_pointer(start);
    })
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
