//! Text as people save it: UTF-8, or UTF-16 with a byte-order mark.
//!
//! Any other encoding is refused, since a guess would change the text without a word.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, UTF_8};

use crate::{Error, Result};

/// Bytes decoded at a time.
const BLOCK_BYTES: usize = 64 << 10;
/// The most that [`read_text`] holds. The largest real `tokenizer.json` has under 40 MiB.
const MAX_SMALL_FILE_BYTES: usize = 256 << 20;
const NOT_TEXT: &str =
    "The file is binary, UTF-32, or UTF-16 without a byte-order mark; save text as UTF-8";

/// Reads a small file, such as a run file or a `config.json`, without its byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let mut reader = TextReader::new(File::open(path)?, Controls::Few)?;
        if let Some(cause) = lfs_pointer(reader.unread().as_bytes()) {
            return Err(io::Error::other(cause));
        }
        while reader.read_block()? {
            if reader.text.len() > MAX_SMALL_FILE_BYTES {
                let limit = MAX_SMALL_FILE_BYTES >> 20;
                return Err(io::Error::other(format!(
                    "larger than the {limit} MiB allowed for a file of settings"
                )));
            }
        }
        Ok(reader.text)
    };
    read().map_err(|cause| Error::reading(path, cause))
}

/// An error message with advice, if the file that begins with `start` is a Git LFS pointer.
pub fn lfs_pointer(start: &[u8]) -> Option<&'static str> {
    let cause = "a Git LFS pointer, not the data; fetch it with `git lfs pull`";
    start.starts_with(b"version https://git-lfs.github.com/spec/").then_some(cause)
}

/// The control characters that text may hold. Binary data and unmarked UTF-16 are often valid
/// UTF-8 too, and only these tell them from text.
#[derive(Clone, Copy)]
pub enum Controls {
    /// No NUL, and a first block of which at most a quarter are unusual control characters.
    Few,
    /// Any, in a first block of which at most a quarter are NULs. Stored runs may have such text.
    Any,
}

impl Controls {
    /// The offset in `block` of what shows that it is not text, and the cause.
    fn check(self, block: &str, is_first: bool) -> Option<(usize, String)> {
        let abound = |wanted: fn(&u8) -> bool| {
            is_first && block.bytes().filter(wanted).count() > (block.len() / 4).max(2)
        };
        let is_full = match self {
            Self::Few => abound(is_unusual_control),
            Self::Any => abound(|&byte| byte == 0),
        };
        if is_full {
            return Some((0, format!("full of NULs or other control characters. {NOT_TEXT}")));
        }
        let at = matches!(self, Self::Few).then(|| block.find('\0')).flatten()?;
        let stray = "or remove stray NULs from UTF-8 with `tr -d '\\000'`";
        Some((at, format!("a NUL, which text does not hold. {NOT_TEXT}, {stray}")))
    }
}

/// Neither white space, a separator, nor what terminals use, such as backspace and escape.
fn is_unusual_control(byte: &u8) -> bool {
    matches!(byte, 0x00..=0x06 | 0x0e..=0x19)
}

/// Decodes a stream of text into a buffer, the window, which holds the text not yet consumed.
pub struct TextReader<R> {
    source: R,
    decoder: Decoder,
    controls: Controls,
    /// The bytes taken from `source`, and whether that was all.
    offset: u64,
    ended: bool,
    /// The window is `text[passed..]`.
    text: String,
    passed: usize,
    /// The line on which `text` begins.
    line: u64,
    /// An offset in `text` that [`Self::line`] has counted to, and the line ends before it.
    counted: (usize, u64),
}

impl<R: Read> TextReader<R> {
    /// Opens the window on the first block.
    pub fn new(source: R, controls: Controls) -> io::Result<Self> {
        let mut reader = Self {
            source,
            // It follows a byte-order mark, and drops it.
            decoder: UTF_8.new_decoder(),
            controls,
            offset: 0,
            ended: false,
            text: String::new(),
            passed: 0,
            line: 1,
            counted: (0, 0),
        };
        reader.read_block()?;
        Ok(reader)
    }

    /// The text in the window.
    pub fn unread(&self) -> &str {
        &self.text[self.passed..]
    }

    /// Moves the start of the window on by `bytes`.
    pub fn pass(&mut self, bytes: usize) {
        self.passed += bytes;
    }

    /// Passes all leading characters that are `blank`. Returns the next one, unless the text ends.
    pub fn pass_while(&mut self, blank: fn(char) -> bool) -> io::Result<Option<char>> {
        loop {
            self.passed = self.text.len() - self.unread().trim_start_matches(blank).len();
            let next = self.unread().chars().next();
            if next.is_some() || !self.extend()? {
                return Ok(next);
            }
        }
    }

    /// Adds text to the window, or returns false at the end. The window at least doubles, so a
    /// parser that starts again after each call takes linear time.
    pub fn extend(&mut self) -> io::Result<bool> {
        // A last CR stays, since it may be half of a line end.
        let dropped = self.passed - usize::from(self.text[..self.passed].ends_with('\r'));
        self.line += line_ends(&self.text, dropped);
        self.text.drain(..dropped);
        self.passed -= dropped;
        self.counted = (0, 0);
        let held = self.unread().len();
        while self.unread().len() <= 2 * held && self.read_block()? {}
        Ok(self.unread().len() > held)
    }

    /// The line of the window's byte `at`. It is counted on each call, so this is for messages.
    pub fn line_at(&self, at: usize) -> u64 {
        self.line + line_ends(&self.text, self.passed + at)
    }

    /// The line on which the window begins. It counts on from the last call, so each row may ask.
    pub fn line(&mut self) -> u64 {
        let (offset, ends) = self.counted;
        self.counted = (self.passed, ends + line_ends(&self.text[offset..], self.passed - offset));
        self.line + self.counted.1
    }

    fn read_block(&mut self) -> io::Result<bool> {
        if self.ended {
            return Ok(false);
        }
        let mut raw = Vec::with_capacity(BLOCK_BYTES);
        self.ended = (&mut self.source).take(BLOCK_BYTES as u64).read_to_end(&mut raw)? == 0;
        let room = self.decoder.max_utf8_buffer_length_without_replacement(raw.len());
        let mut block = String::with_capacity(room.expect("a block is small"));
        let (result, used) =
            self.decoder.decode_to_string_without_replacement(&raw, &mut block, self.ended);
        let (start, is_first) = (self.unread().len(), self.offset == 0);
        self.text.push_str(&block);
        self.offset += used as u64;
        if let Some((at, cause)) = self.controls.check(&block, is_first) {
            return Err(io::Error::other(format!("line {}: {cause}", self.line_at(start + at))));
        }
        let DecoderResult::Malformed(length, after) = result else { return Ok(true) };
        let line = self.line_at(self.unread().len());
        let offset = self.offset - u64::from(length + after);
        let encoding = self.decoder.encoding();
        let cause = match encoding == UTF_8 && raw.iter().any(is_unusual_control) {
            true => NOT_TEXT,
            false => "The file is in another encoding, or cut off; save it as UTF-8",
        };
        Err(io::Error::other(format!(
            "line {line}, byte offset {offset}: not valid {}. {cause}",
            encoding.name()
        )))
    }
}

/// The lines that end in `text` before the offset `end`, with LF, CRLF or CR.
fn line_ends(text: &str, end: usize) -> u64 {
    let before = &text[..(0..=end).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0)];
    let lone = before.match_indices('\r').filter(|(at, _)| !text[at + 1..].starts_with('\n'));
    (before.matches('\n').count() + lone.count()) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(bytes: &[u8]) -> io::Result<String> {
        let (mut reader, mut text) = (TextReader::new(bytes, Controls::Few)?, String::new());
        loop {
            text.push_str(reader.unread());
            reader.pass(reader.unread().len());
            if !reader.extend()? {
                return Ok(text);
            }
        }
    }

    fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(unit).collect()
    }

    #[track_caller]
    fn assert_refused(bytes: &[u8], expected: &str) {
        let message = decoded(bytes).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }

    #[test]
    fn every_encoding_gives_the_same_text_across_blocks() {
        let text = "naïve 🦀 \u{fffd}\x0c\x1b[1m\x08\x01 text\r\n".repeat(20_000);
        let marked = format!("\u{feff}{text}");
        assert!(decoded(text.as_bytes()).unwrap() == text);
        assert!(decoded(marked.as_bytes()).unwrap() == text);
        assert!(decoded(&utf16(&marked, u16::to_le_bytes)).unwrap() == text);
        assert!(decoded(&utf16(&marked, u16::to_be_bytes)).unwrap() == text);
    }

    #[test]
    fn bad_bytes_are_refused_with_line_and_offset() {
        assert_refused(b"one\ncaf\xe9 au lait", "line 2, byte offset 7: not valid UTF-8");
        assert_refused(b"one\rtwo\r\n\xe9 ", "line 3, byte offset 9");
        assert_refused(b"cut \xf0\x9f", "line 1, byte offset 4");
        assert_refused(b"\xff\xfea\0\0\xdcb\0", "byte offset 4: not valid UTF-16");
        assert_refused(b"\xff\xfea\0b", "byte offset 4: not valid UTF-16");
        assert_refused(b"\x9a\x01\x02", "binary");
        assert_refused(b"a stray \0", "tr -d");
        // Some block ends between a CR and its LF.
        let long = "a\r\n".repeat(70_000);
        assert_refused(&[long.as_bytes(), b"\xff"].concat(), "line 70001, byte offset 210000");
        assert_refused(&[long.as_bytes(), b"\0"].concat(), "line 70001: a NUL");
    }

    #[test]
    fn only_a_mark_means_utf16() {
        let message = decoded(&utf16("Добрый день", u16::to_le_bytes)).unwrap_err().to_string();
        assert!(!message.contains("tr -d"), "removing its NULs would ruin it: {message}");
        for text in ["plain words\n", "Добрый день", "Здравствуйте", "สวัสดี", "你好，世界\n"]
        {
            for unit in [u16::to_le_bytes, u16::to_be_bytes] {
                assert_refused(&utf16(text, unit), "UTF-16 without a byte-order mark");
            }
            for (text, unit) in [
                (text.to_owned(), u32::to_le_bytes as fn(u32) -> [u8; 4]),
                (format!("\u{feff}{text}"), u32::to_le_bytes),
                (format!("\u{feff}{text}"), u32::to_be_bytes),
            ] {
                let bytes: Vec<u8> = text.chars().map(u32::from).flat_map(unit).collect();
                assert_refused(&bytes, "UTF-32");
            }
        }
    }
}
