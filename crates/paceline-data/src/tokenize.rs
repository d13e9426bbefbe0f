//! Turns documents into a token file, on all cores and in bounded memory.

use std::cell::Cell;
use std::hash::Hasher;
use std::path::{self, Path, PathBuf};
use std::{fs, io};

use paceline_files::{Error, Result};
use twox_hash::XxHash64;

use super::documents::{self, Sink};
use super::files;
use super::in_order::{contained, in_order};
use super::kinds::{Kind, Layout};
use super::pieces::{Cutter, PIECE_BYTES, Piece, boundary_before};
use super::words::Encoder;
use super::{Format, Progress, Rules, Summary, Tokenizer, megatron, sources};

/// How documents become tokens.
#[derive(Clone, Copy)]
pub struct Conversion<'a> {
    /// Encodes each document, and gives the token that goes before it.
    pub tokenizer: &'a Tokenizer,
    /// The key or column that holds a row's text.
    pub field: &'a str,
    /// The id that follows each document.
    pub end_of_document: u32,
}

/// A file of documents.
pub(super) struct Input {
    pub(super) path: PathBuf,
    pub(super) layout: Layout,
}

/// Writes the documents of files, folders and globs to Megatron's `prefix.bin` and `prefix.idx`.
/// An earlier pair is replaced only once the new one is complete.
pub fn tokenize(
    patterns: &[PathBuf],
    format: Format,
    conversion: Conversion,
    prefix: &Path,
    progress: &mut dyn FnMut(Progress),
) -> Result<Summary> {
    if prefix.to_string_lossy().ends_with(path::is_separator) || prefix.file_name().is_none() {
        let example = prefix.join("tokens");
        let way_out = format!("add a name for the files, as in {}", example.display());
        return Err(Error::reading(prefix, format!("the output is only a folder; {way_out}")));
    }
    let earlier_output = fs::canonicalize(files::with_suffix(prefix, ".bin")).ok();
    let mut inputs = Vec::new();
    let files = sources::resolve(patterns, format, Rules::CURRENT, progress)?;
    sources::check_field("--field", conversion.field, &files)?;
    for (path, kind) in files {
        match kind {
            Kind::Documents(layout) => inputs.push(Input { path, layout }),
            Kind::Tokens
                if earlier_output.is_some() && path.canonicalize().ok() == earlier_output => {}
            Kind::Tokens => {
                let cause = "a token file, which needs no tokenizing: name it in data.train";
                return Err(Error::reading(&path, cause));
            }
        }
    }
    convert(&inputs, conversion, prefix, progress)
}

pub(super) fn convert(
    inputs: &[Input],
    conversion: Conversion,
    prefix: &Path,
    progress: &mut dyn FnMut(Progress),
) -> Result<Summary> {
    let sizes = stored_sizes(inputs, progress)?;
    let total_bytes = sizes.iter().sum();
    let ids = (conversion.tokenizer.vocabulary_size()).max(conversion.end_of_document as usize + 1);
    let mut writer = megatron::Writer::create(prefix, ids)?;
    let mut digest = XxHash64::default();
    let mut report = |file: &Path, read_bytes: u64, tokens| {
        progress(Progress::Tokenizing {
            file,
            read_bytes: read_bytes.min(total_bytes),
            total_bytes,
            tokens,
        });
    };
    let mut begins_document = true;
    encode_in_order(inputs, &sizes, conversion, &mut |job| {
        for (mut ids, ends_document) in job.parts {
            if std::mem::replace(&mut begins_document, ends_document) {
                conversion.tokenizer.add_start(&mut ids);
            }
            ids.extend(ends_document.then_some(conversion.end_of_document));
            digest.write(bytemuck::cast_slice(&ids));
            writer.write(&ids, ends_document)?;
        }
        report(job.file, job.read_bytes, writer.summary().tokens);
        Ok(())
    })?;
    let summary = writer.summary();
    let Some(last) = inputs.last().filter(|_| summary.documents > 0) else {
        let first = inputs.first().map_or(prefix, |input| &input.path);
        return Err(Error::reading(first, "there are no documents to tokenize"));
    };
    writer.finish()?;
    report(&last.path, total_bytes, summary.tokens);
    Ok(Summary { digest: digest.finish(), ..summary })
}

/// The size of each file. An empty one is allowed, but is more likely a failed export.
fn stored_sizes(inputs: &[Input], progress: &mut dyn FnMut(Progress)) -> Result<Vec<u64>> {
    let size = |Input { path, .. }: &Input| {
        let metadata = fs::metadata(path).map_err(|cause| Error::reading(path, cause))?;
        if metadata.is_file() && metadata.len() == 0 {
            progress(Progress::Note(&format!("warning: {} is empty", path.display())));
        }
        Ok(metadata.len())
    };
    inputs.iter().map(size).collect()
}

/// Some pieces of one file, as text or as ids, each with whether it ends a document.
struct Job<'a, T> {
    file: &'a Path,
    read_bytes: u64,
    parts: Vec<(T, bool)>,
}

fn encode_in_order<'a>(
    inputs: &'a [Input],
    sizes: &[u64],
    conversion: Conversion,
    collect: &mut dyn FnMut(Job<'a, Vec<u32>>) -> Result<()>,
) -> Result<()> {
    let new_worker = || {
        let mut encoder = Encoder::new(conversion.tokenizer);
        move |job| encode(job, &mut encoder)
    };
    in_order(|send| read_all(inputs, sizes, conversion, send), new_worker, collect)
}

fn encode<'a>(job: Job<'a, Piece>, encoder: &mut Encoder) -> Result<Job<'a, Vec<u32>>> {
    let encode = |(piece, ends_document): &(Piece, bool)| {
        Ok((piece.encode(encoder).map_err(io::Error::other)?, *ends_document))
    };
    let parts = contained(job.file, || job.parts.iter().map(encode).collect())?;
    Ok(Job { file: job.file, read_bytes: job.read_bytes, parts })
}

fn read_all<'a>(
    inputs: &'a [Input],
    sizes: &[u64],
    conversion: Conversion,
    send: &mut dyn FnMut(Job<'a, Piece>) -> io::Result<()>,
) -> Result<()> {
    let mut earlier_bytes = 0;
    for (Input { path, layout }, size) in inputs.iter().zip(sizes) {
        let read_bytes = Cell::new(0);
        let send =
            |parts| send(Job { file: path, read_bytes: earlier_bytes + read_bytes.get(), parts });
        let mut dealer = Dealer {
            cutter: Cutter::new(conversion.tokenizer, PIECE_BYTES),
            parts: Vec::new(),
            bytes: 0,
            send,
        };
        contained(path, || {
            documents::read(path, *layout, conversion.field, &read_bytes, &mut dealer)?;
            dealer.flush()
        })?;
        earlier_bytes += size;
    }
    Ok(())
}

/// Cuts long documents and gathers short ones, so that all jobs are about as long as a piece.
struct Dealer<'a, F> {
    cutter: Cutter<'a>,
    parts: Vec<(Piece, bool)>,
    bytes: usize,
    send: F,
}

impl<F: FnMut(Vec<(Piece, bool)>) -> io::Result<()>> Dealer<'_, F> {
    fn add(&mut self, piece: Piece, ends_document: bool) -> io::Result<()> {
        self.bytes += piece.text.len() + size_of::<Piece>();
        self.parts.push((piece, ends_document));
        if self.bytes >= PIECE_BYTES / 2 {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.bytes = 0;
        (self.send)(std::mem::take(&mut self.parts))
    }
}

impl<F: FnMut(Vec<(Piece, bool)>) -> io::Result<()>> Sink for Dealer<'_, F> {
    fn text(&mut self, mut text: &str) -> io::Result<()> {
        while !text.is_empty() {
            let (now, later) = text.split_at(boundary_before(text, PIECE_BYTES));
            if let Some(piece) = self.cutter.push(now)? {
                self.add(piece, false)?;
            }
            text = later;
        }
        Ok(())
    }

    fn end_document(&mut self) -> io::Result<()> {
        let piece = self.cutter.finish();
        self.add(piece, true)
    }
}
