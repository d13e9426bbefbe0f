//! Training data: from users' files to batches of token ids.
//!
//! Documents are tokenized once into Megatron's format (`tokenize`, `cache`), so that training
//! only ever reads token files in place (`token_file`). A source's files are joined into one
//! `stream`, which is cut into `windows`. Rows of `examples` are cached with their targets, and
//! laid whole into sequences (`packing`). Which samples a step takes is a pure function of its
//! [`Position`] (`order`).
//!
//! This crate is internal to the `paceline` command, and its items may change in any release.

mod batch;
mod binary;
mod borders;
mod byte_vocabulary;
mod cache;
mod chat;
mod compression;
mod contents;
mod corpus;
mod csv_cells;
mod csv_header;
mod csv_rows;
mod documents;
mod examples;
mod files;
mod fingerprint;
mod in_order;
mod in_place;
mod json_rows;
mod kinds;
mod loss_mask;
mod megatron;
mod numpy;
mod opening;
mod order;
mod packing;
mod parquet_footer;
mod parquet_rows;
mod pieces;
mod record;
mod row_errors;
mod rules;
mod selection;
mod settings;
mod source;
mod sources;
mod strays;
mod stream;
#[cfg(test)]
mod tests;
mod token_file;
mod tokenize;
mod tokenizer;
mod windows;
mod words;

use std::path::Path;

pub use batch::{Batch, Pair, SampleId};
pub use cache::default_cache_dir;
pub use chat::{Chat, ChatTemplate};
pub use contents::holds;
pub use corpus::{Corpus, ValidationSet};
pub use examples::read_prompts;
pub use fingerprint::Fingerprint;
pub use kinds::{Format, Holds};
pub use megatron::Summary;
pub use opening::Context;
pub use order::Position;
pub use record::Place;
pub use rules::Rules;
pub use settings::{
    LossOn, Rows, Settings, Sources, StartOfDocument, Token, TooLong, WeightedSource,
};
pub use source::{SourceSummary, counted};
pub use tokenize::{Conversion, tokenize};
pub use tokenizer::{Files, Tokenizer};

/// What is happening while data is prepared, for whoever owns the terminal.
#[derive(Clone, Copy, Debug)]
pub enum Progress<'a> {
    /// Sent many times a second while text is tokenized, and last with all bytes read.
    Tokenizing {
        /// The file being read.
        file: &'a Path,
        /// Bytes of the input files read so far, as stored.
        read_bytes: u64,
        /// Bytes of all the input files, as stored.
        total_bytes: u64,
        /// Tokens written so far.
        tokens: u64,
    },
    /// A line that the user should see, such as which files were left out.
    Note(&'a str),
}
