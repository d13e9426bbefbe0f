//! `paceline tokenize`.

use std::path::PathBuf;

use clap::Args;
use paceline_train::data::{self, Conversion, Format, StartOfDocument, Summary, Token};
use paceline_train::{Error, Result, hub};

use crate::output;
use crate::progress::Progress;

#[derive(Args)]
pub struct Arguments {
    /// Files, folders or globs of text, JSON Lines, JSON arrays, CSV or Parquet, also in gzip or zstd
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// A hub name, a folder, a tokenizer.json, or "bytes"
    #[arg(long)]
    tokenizer: String,
    /// Where to write PREFIX.bin and PREFIX.idx
    #[arg(long, value_name = "PREFIX")]
    out: PathBuf,
    /// What the files hold, whatever they are named: auto, text, jsonl, csv or parquet
    #[arg(long, value_parser = format, default_value = "auto")]
    format: Format,
    /// The key or column that holds a row's text
    #[arg(long, value_name = "NAME", default_value = "text")]
    field: String,
    /// The token, or its id, before each document; auto is the tokenizer's own, and false is none
    #[arg(long, value_name = "TOKEN", default_value = "auto")]
    start_of_document: StartOfDocument,
    /// Take text that spells a special token, such as the EOS, as plain text
    #[arg(long)]
    split_special_tokens: bool,
    /// The token, or its id, that follows each document [default: the tokenizer's EOS]
    #[arg(long, value_name = "TOKEN")]
    end_of_document: Option<Token>,
}

fn format(name: &str) -> serde_json::Result<Format> {
    serde_json::from_value(name.into())
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { inputs, out, format, field, .. } = arguments;
    let mut progress = Progress::default();
    let mut tokenizer = hub::tokenizer(&arguments.tokenizer, &mut |it| progress.download(it))?;
    (tokenizer.set_start(&arguments.start_of_document))
        .map_err(|cause| Error::input(format!("--start-of-document: {cause}")))?;
    if arguments.split_special_tokens {
        tokenizer.split_special_tokens(true);
    }
    let refuse = |cause: &str| Error::input(format!("--end-of-document: {cause}"));
    let end_of_document = match &arguments.end_of_document {
        Some(token) => tokenizer.id_of(token).map_err(|cause| refuse(&cause.to_string()))?,
        None => (tokenizer.end_of_sequence())
            .ok_or_else(|| refuse("no file beside the tokenizer names an EOS, so name a token"))?,
    };
    let conversion = Conversion { tokenizer: &tokenizer, field, end_of_document };
    let Summary { documents, tokens, token_bytes, .. } =
        data::tokenize(inputs, *format, conversion, out, &mut |it| progress.data(it))?;
    let (out, plural) = (out.display(), if documents == 1 { "" } else { "s" });
    output::line(format_args!(
        "wrote {out}.bin and {out}.idx: {documents} document{plural}, {tokens} tokens, \
         {token_bytes} bytes a token"
    ))
}
