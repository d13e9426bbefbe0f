//! Tests that go from files on disk to token ids, and what they share.

mod caching;
mod encoding;
mod forms;
mod naming;
mod packing;
mod rows;
mod samples;
mod tables;
mod templates;
mod token_files;

use std::fs;
use std::path::PathBuf;

use paceline_files::{Error, Result};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::token_file::TokenFile;
use super::*;

/// The same cases on every run.
fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The ids that the tokenizer `"bytes"` gives these documents.
fn byte_ids<S: AsRef<str>>(documents: &[S]) -> Vec<i64> {
    let ids =
        |text: &S| -> Vec<i64> { text.as_ref().bytes().map(i64::from).chain([256]).collect() };
    documents.iter().flat_map(ids).collect()
}

fn all_ids(file: &TokenFile) -> Vec<i64> {
    let mut ids = Vec::new();
    file.read(0..file.tokens(), &mut ids).unwrap();
    ids
}

fn u16_bytes(ids: impl IntoIterator<Item = u16>) -> Vec<u8> {
    ids.into_iter().flat_map(u16::to_le_bytes).collect()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, expected: &str) {
    match result {
        Err(Error::Input(message)) => assert!(message.contains(expected), "{message}"),
        Err(other) => panic!("not called bad input: {other}"),
        Ok(_) => panic!("accepted, instead of: {expected}"),
    }
}

/// A temporary folder, and the tokenizer that its files are read with.
struct Scratch {
    folder: TempDir,
    tokenizer: Tokenizer,
}

impl Scratch {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), tokenizer: Tokenizer::bytes() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Tokenizes `pattern` into `out.bin`, and reads that back.
    fn tokenize(&self, pattern: &str) -> Result<Vec<i64>> {
        let conversion =
            Conversion { tokenizer: &self.tokenizer, field: "text", end_of_document: 256 };
        tokenize(&[self.path(pattern)], Format::Auto, conversion, &self.path("out"), &mut |_| {})?;
        Ok(all_ids(&TokenFile::open(&self.path("out.bin"), None, Rules::CURRENT)?))
    }

    fn tokenize_new(&self, name: &str, content: impl AsRef<[u8]>) -> Result<Vec<i64>> {
        self.write(name, content);
        self.tokenize(name)
    }

    /// Opens `settings` for a vocabulary of 1000, by default with unshuffled samples of 4 tokens.
    fn open(&self, settings: Value) -> Result<Corpus> {
        self.open_watched(settings, &mut |_| {})
    }

    fn open_watched(
        &self,
        mut settings: Value,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Corpus> {
        let keys = settings.as_object_mut().unwrap();
        keys.entry("sequence_length").or_insert(json!(4));
        keys.entry("shuffle").or_insert(json!(false));
        let context = Context {
            tokenizer: Some(&self.tokenizer),
            vocabulary_size: 1000,
            end_of_sequence: None,
            seed: 7,
            cache_dir: &self.path("cache"),
            rules: Rules::CURRENT,
        };
        Corpus::open(&serde_json::from_value(settings).unwrap(), context, progress)
    }
}

fn next_batch(corpus: &Corpus, position: &mut Position, batch_size: usize) -> Batch {
    corpus.read(&corpus.next_step(position, batch_size)).unwrap()
}

fn first_batch(corpus: &Corpus, batch_size: usize) -> Batch {
    next_batch(corpus, &mut Position::default(), batch_size)
}
