//! Text as people save it: UTF-8 or UTF-16, with or without a byte-order mark.
//!
//! Any other encoding is refused, since a guess would change the text without a word.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use crate::{Error, Result};

/// Bytes decoded at a time.
const BLOCK_BYTES: usize = 64 << 10;
/// The most that [`read_text`] holds. The largest real `tokenizer.json` has under 40 MiB.
const MAX_SMALL_FILE_BYTES: usize = 256 << 20;

/// Reads a small file, such as a run file or a `config.json`, without its byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let mut reader = TextReader::new(File::open(path)?)?;
        let mut text = String::new();
        while reader.append_to(&mut text)? {
            if text.len() > MAX_SMALL_FILE_BYTES {
                let limit = MAX_SMALL_FILE_BYTES >> 20;
                return Err(io::Error::other(format!(
                    "larger than the {limit} MiB allowed for a file of settings"
                )));
            }
        }
        Ok(text)
    };
    read().map_err(|cause| Error::reading(path, cause))
}

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Utf8,
    Utf16Little,
    Utf16Big,
}

impl Encoding {
    /// The encoding of a file that begins with `start`, and the length of its byte-order mark.
    fn detect(start: &[u8]) -> io::Result<(Self, usize)> {
        match start {
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Err(io::Error::other(
                "the mark at byte offset 0 says UTF-32; save the file as UTF-8 or UTF-16",
            )),
            [0xef, 0xbb, 0xbf, ..] => Ok((Self::Utf8, 3)),
            [0xff, 0xfe, ..] => Ok((Self::Utf16Little, 2)),
            [0xfe, 0xff, ..] => Ok((Self::Utf16Big, 2)),
            _ => Self::unmarked(start).map(|encoding| (encoding, 0)),
        }
    }

    /// Unmarked UTF-16 in Latin letters is also valid UTF-8, but every other byte of it is zero.
    fn unmarked(start: &[u8]) -> io::Result<Self> {
        let (units, _) = start.as_chunks::<2>();
        let mostly_zero =
            |side: usize| 2 * units.iter().filter(|unit| unit[side] == 0).count() > units.len();
        match (mostly_zero(0), mostly_zero(1)) {
            (false, false) => Ok(Self::Utf8),
            (false, true) => Ok(Self::Utf16Little),
            (true, false) => Ok(Self::Utf16Big),
            (true, true) => Err(io::Error::other(
                "mostly zero bytes from byte offset 0 on, so it is not UTF-8 or UTF-16 text",
            )),
        }
    }

    /// Appends the whole characters at the start of `raw` to `text`. Returns the bytes they took,
    /// as an error if what follows them can never become a character.
    fn decode(self, raw: &[u8], text: &mut String) -> Result<usize, usize> {
        match self {
            Self::Utf8 => decode_utf8(raw, text),
            Self::Utf16Little => decode_utf16(raw, u16::from_le_bytes, text),
            Self::Utf16Big => decode_utf16(raw, u16::from_be_bytes, text),
        }
    }
}

fn decode_utf8(raw: &[u8], text: &mut String) -> Result<usize, usize> {
    match std::str::from_utf8(raw) {
        Ok(whole) => {
            text.push_str(whole);
            Ok(raw.len())
        }
        Err(error) => {
            let used = decode_utf8(&raw[..error.valid_up_to()], text)?;
            error.error_len().map_or(Ok(used), |_| Err(used))
        }
    }
}

fn decode_utf16(raw: &[u8], unit: fn([u8; 2]) -> u16, text: &mut String) -> Result<usize, usize> {
    let (units, _) = raw.as_chunks::<2>();
    let mut used = 0;
    for character in char::decode_utf16(units.iter().copied().map(unit)) {
        match character {
            Ok(character) => {
                text.push(character);
                used += 2 * character.len_utf16();
            }
            // The other half of the pair may be in the next block.
            Err(_) if used + 2 == 2 * units.len() => break,
            Err(_) => return Err(used),
        }
    }
    Ok(used)
}

/// Turns a stream of encoded text into valid UTF-8, a block at a time.
pub(crate) struct TextReader<R> {
    source: R,
    encoding: Encoding,
    /// Read, and not yet decoded.
    raw: Vec<u8>,
    /// The offset in the stream, and the line, of `raw`'s first byte.
    offset: u64,
    line: u64,
    /// Decoded, and handed out up to `consumed`.
    text: String,
    consumed: usize,
}

impl<R: Read> TextReader<R> {
    /// Reads the first block, to tell the encoding.
    pub(crate) fn new(mut source: R) -> io::Result<Self> {
        let mut raw = Vec::new();
        read_block(&mut source, &mut raw)?;
        let (encoding, mark) = Encoding::detect(&raw)?;
        raw.drain(..mark);
        Ok(Self {
            source,
            encoding,
            raw,
            offset: mark as u64,
            line: 1,
            text: String::new(),
            consumed: 0,
        })
    }

    /// Appends the next block to `text`, or returns false at the end. Not to be mixed with
    /// reading by bytes, which may stop inside a character.
    pub(crate) fn append_to(&mut self, text: &mut String) -> io::Result<bool> {
        self.decode_block()?;
        text.push_str(&self.text);
        self.consumed = self.text.len();
        Ok(!self.text.is_empty())
    }

    fn decode_block(&mut self) -> io::Result<()> {
        self.text.clear();
        self.consumed = 0;
        let ended = read_block(&mut self.source, &mut self.raw)? < BLOCK_BYTES;
        let decoded = self.encoding.decode(&self.raw, &mut self.text);
        let (Ok(used) | Err(used)) = decoded;
        self.raw.drain(..used);
        self.offset += used as u64;
        self.line += self.text.matches('\n').count() as u64;
        if decoded.is_err() || (ended && !self.raw.is_empty()) {
            self.text.clear();
            return Err(self.undecodable());
        }
        Ok(())
    }

    fn undecodable(&self) -> io::Error {
        let Self { line, offset, .. } = self;
        let name = match self.encoding {
            Encoding::Utf8 => "UTF-8",
            Encoding::Utf16Little | Encoding::Utf16Big => "UTF-16",
        };
        io::Error::other(format!(
            "line {line}, byte offset {offset}: not valid {name}. The file is in an unknown \
             encoding, cut off, or not text; convert it, as with `iconv -f WINDOWS-1252 -t UTF-8`"
        ))
    }
}

fn read_block(source: &mut impl Read, raw: &mut Vec<u8>) -> io::Result<usize> {
    raw.reserve(BLOCK_BYTES);
    source.take(BLOCK_BYTES as u64).read_to_end(raw)
}

impl<R: Read> BufRead for TextReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed >= self.text.len() {
            self.decode_block()?;
        }
        Ok(&self.text.as_bytes()[self.consumed..])
    }

    fn consume(&mut self, amount: usize) {
        self.consumed += amount;
    }
}

impl<R: Read> Read for TextReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(bytes: &[u8]) -> io::Result<String> {
        io::read_to_string(TextReader::new(bytes)?)
    }

    fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(unit).collect()
    }

    #[test]
    fn every_encoding_gives_the_same_text_across_blocks() {
        let text = "naïve 🦀 text\r\n".repeat(20_000);
        let marked = format!("\u{feff}{text}");
        for form in [&text, &marked] {
            assert_eq!(decoded(form.as_bytes()).unwrap(), text);
            assert_eq!(decoded(&utf16(form, u16::to_le_bytes)).unwrap(), text);
            assert_eq!(decoded(&utf16(form, u16::to_be_bytes)).unwrap(), text);
        }
    }

    #[test]
    fn other_encodings_are_refused_with_line_and_offset() {
        let cases: [(&[u8], &str); 5] = [
            (b"one\ncaf\xe9 au lait", "line 2, byte offset 7"),
            (b"cut \xf0\x9f", "line 1, byte offset 4"),
            (b"\xff\xfea\0\0\xdcb\0", "byte offset 4: not valid UTF-16"),
            (b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
            (b"a\0\0\0b\0\0\0\0\0\0\0", "zero bytes"),
        ];
        for (bytes, expected) in cases {
            let message = decoded(bytes).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
