//! From users' rows to examples: tokens, and which of them are targets.
//!
//! A row's keys give its `forms`: strings or a chat, or two of either for a preference pair. Those
//! are encoded on all cores, and handed on in the order of the files.

mod encoding;
mod forms;

use std::cell::Cell;
use std::fmt::Display;
use std::hash::{Hash, Hasher};
use std::io;
use std::path::Path;

use paceline_files::{Error, Result};
use serde_json::Value;
use twox_hash::XxHash64;

pub(crate) use self::encoding::Example;
use self::encoding::{Doubt, Encoder};
use self::forms::{Form, Keys};
use crate::in_order::{contained, in_order};
use crate::kinds::{Kind, Layout};
use crate::record::{Place, Record, Wanted};
use crate::row_errors::listed;
use crate::tokenize::Input;
use crate::{Format, Holds, Progress, Rows, Rules, Settings, Tokenizer, documents, words};

/// Raised whenever the same rows and settings would give other examples than before.
const VERSION: u64 = 1;
/// Rows go to a worker together until they hold this much.
const JOB_BYTES: usize = 32 << 10;

/// The examples of one row: one, or the chosen and the rejected.
pub(crate) struct Row<'a> {
    pub file: &'a Path,
    pub place: Place,
    pub examples: Vec<Example>,
    /// Whether it went through the chat template.
    pub is_chat: bool,
}

impl Row<'_> {
    /// An error that names this row.
    pub fn error(&self, cause: impl Display) -> Error {
        Error::reading(self.file, format!("{}: {cause}", self.place))
    }
}

/// What the file `path` holds, by its first row. One that cannot be judged is left to the readers
/// of documents, which say what is wrong with it.
pub(crate) fn peek(path: &Path, layout: Layout, settings: &Settings) -> Result<Holds> {
    if settings.rows == Rows::Documents || matches!(layout, Layout::Text | Layout::FirstText) {
        return Ok(Holds::Documents);
    }
    let (keys, field) = (Keys::of(settings), settings.field.as_str());
    let leading = [&[field], &keys.leading()[..]].concat();
    let first_row = |keys: &[&str]| {
        let (wanted, mut first) = (Wanted { leading: &leading, keys }, None);
        let mut take = |record| Ok(first.replace(record).is_some());
        contained(path, || {
            documents::read_records(path, layout, wanted, &Cell::new(0), &mut take)
        })?;
        Ok(first)
    };
    let Record { keys: present, fields, .. } = match first_row(&[field]) {
        Ok(Some(first)) => first,
        // The readers of documents would ask for a field that these files are not meant to have.
        Err(error) if settings.expects_examples() && layout != Layout::Unknown => {
            return Err(error);
        }
        _ => return Ok(Holds::Documents),
    };
    let has = |key: &str| present.iter().any(|it| it == key);
    let is_document = fields.contains_key(field) && !keys.names(field);
    Ok(match keys.holds(&has) {
        Some(_) if is_document && settings.rows == Rows::Auto => Holds::Documents,
        // A table may have the columns of pairs with nothing in them.
        Some(Holds::Pairs) => {
            let filled = first_row(&keys.all())?.map(|first| first.fields).unwrap_or_default();
            keys.holds(&|key| filled.contains_key(key)).unwrap_or(Holds::Pairs)
        }
        Some(holds) => holds,
        None if !has(field) && settings.expects_examples() => Holds::Examples,
        None => Holds::Documents,
    })
}

/// Gives `take` each row of a JSON, CSV or Parquet file, with the keys that a prompt may have,
/// `field` and `id`.
pub fn read_prompts(
    path: &Path,
    field: &str,
    take: &mut dyn FnMut(Place, Value) -> Result<()>,
) -> Result<()> {
    let layout = match Kind::of(path, Format::Auto, Rules::CURRENT)? {
        Kind::Documents(layout) => layout,
        Kind::Tokens => return Err(Error::reading(path, "a token file, and not rows")),
    };
    let (keys, mut result) = (Keys::default(), Ok(()));
    let leading = [&[field][..], &keys.leading()].concat();
    let wanted = Wanted { leading: &leading, keys: &[&["id", field][..], &keys.all()].concat() };
    contained(path, || {
        documents::read_records(path, layout, wanted, &Cell::new(0), &mut |record| {
            result = take(record.place, record.fields.into());
            Ok(result.is_ok())
        })
    })?;
    result
}

/// Reads files of examples.
pub(crate) struct Reader<'a> {
    keys: Keys<'a>,
    encoder: Encoder<'a>,
}

/// Some rows of one file.
struct Job<'a, T> {
    file: &'a Path,
    read_bytes: u64,
    rows: Vec<T>,
}

impl<'a> Reader<'a> {
    /// Chats are rendered by the template of `tokenizer`, which has been given `data.chat_template`.
    /// `end_of_document` follows a completion that is a string.
    pub fn new(
        settings: &'a Settings,
        tokenizer: &'a Tokenizer,
        end_of_document: u32,
    ) -> Result<Self> {
        let encoder = Encoder::new(settings, tokenizer, end_of_document)?;
        Ok(Self { keys: Keys::of(settings), encoder })
    }

    /// Changes with anything but the files that could change the examples.
    pub fn digest(&self) -> u64 {
        let mut hasher = XxHash64::with_seed(VERSION);
        self.keys.hash(&mut hasher);
        self.encoder.hash(&mut hasher);
        hasher.finish()
    }

    /// Gives `take` every row of `inputs` in order, and stops at the first error.
    pub fn read(
        &self,
        inputs: &[Input],
        progress: &mut dyn FnMut(Progress),
        take: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let size = |input: &Input| input.path.metadata().map_or(0, |it| it.len());
        let sizes: Vec<u64> = inputs.iter().map(size).collect();
        let (total_bytes, mut tokens, mut tally) = (sizes.iter().sum(), 0, Tally::default());
        let new_worker = || {
            let mut words = words::Encoder::new(self.encoder.tokenizer);
            move |job| self.encode(job, &mut words)
        };
        in_order(|send| self.deal(inputs, &sizes, send), new_worker, &mut |job: Job<_>| {
            for encoded in job.rows {
                let (row, doubts): (Row, _) = encoded?;
                tokens += row.examples.iter().map(|it| it.tokens.len() as u64).sum::<u64>();
                tally.add(&row, doubts);
                take(row)?;
            }
            // The last report alone has all bytes read.
            let read_bytes = job.read_bytes.min(u64::saturating_sub(total_bytes, 1));
            progress(Progress::Tokenizing { file: job.file, read_bytes, total_bytes, tokens });
            Ok(())
        })?;
        if let Some(Input { path: file, .. }) = inputs.last() {
            progress(Progress::Tokenizing { file, read_bytes: total_bytes, total_bytes, tokens });
        }
        tally.warnings().for_each(|warning| progress(Progress::Note(&warning)));
        Ok(())
    }

    fn deal<'b>(
        &self,
        inputs: &'b [Input],
        sizes: &[u64],
        send: &mut dyn FnMut(Job<'b, Record>) -> io::Result<()>,
    ) -> Result<()> {
        let wanted = Wanted { leading: &self.keys.leading(), keys: &self.keys.all() };
        let mut earlier_bytes = 0;
        for (Input { path, layout }, size) in inputs.iter().zip(sizes) {
            let (read_bytes, mut rows, mut bytes) = (Cell::new(0), Vec::new(), 0);
            let mut send =
                |rows| send(Job { file: path, read_bytes: earlier_bytes + read_bytes.get(), rows });
            contained(path, || {
                let read =
                    documents::read_records(path, *layout, wanted, &read_bytes, &mut |row| {
                        bytes += row.bytes + size_of::<Record>();
                        rows.push(row);
                        if bytes >= JOB_BYTES {
                            bytes = 0;
                            send(std::mem::take(&mut rows))?;
                        }
                        Ok(true)
                    });
                // These come before a row that cannot be read, and so do their errors.
                send(rows).and(read)
            })?;
            earlier_bytes += size;
        }
        Ok(())
    }

    fn encode<'b>(
        &self,
        Job { file, read_bytes, rows }: Job<'b, Record>,
        words: &mut words::Encoder,
    ) -> Result<Job<'b, Encoded<'b>>> {
        let mut encode = |Record { place, fields, keys, .. }: Record| {
            let present = || {
                let empty = |key: &&String| {
                    self.keys.all().contains(&key.as_str()) && !fields.contains_key(*key)
                };
                match keys.iter().filter(empty).cloned().collect::<Vec<_>>() {
                    nulls if nulls.is_empty() => format!("its keys are {}", listed(&keys)),
                    nulls => format!(
                        "its keys are {}, of which {} are null",
                        listed(&keys),
                        listed(&nulls)
                    ),
                }
            };
            let (mut row, mut doubts) =
                (Row { file, place, examples: Vec::new(), is_chat: false }, Vec::new());
            let forms = self.keys.forms(&fields, &present).map_err(|cause| row.error(cause))?;
            let names = if forms.len() == 2 { ["chosen: ", "rejected: "] } else { [""; 2] };
            for (form, name) in forms.iter().zip(names) {
                let example = self.encoder.encode(form, words, &mut doubts);
                let example = example.map_err(|cause| row.error(format!("{name}{cause}")))?;
                row.examples.push(example);
                row.is_chat = matches!(form, Form::Chat { .. });
            }
            Ok((row, doubts))
        };
        // Nothing after a bad row is used, and a template may take long to fail on each.
        let mut is_good = true;
        let encoded = rows.into_iter().map_while(|row| {
            is_good.then(|| encode(row)).inspect(|it: &Encoded| is_good = it.is_ok())
        });
        Ok(Job { file, read_bytes, rows: contained(file, || Ok(encoded.collect()))? })
    }
}

type Encoded<'a> = Result<(Row<'a>, Vec<Doubt>)>;

/// Each kind of doubt, with how many rows have it and the first of them.
#[derive(Default)]
struct Tally(Vec<(Doubt, u64, String)>);

impl Tally {
    fn add(&mut self, row: &Row, doubts: Vec<Doubt>) {
        for (index, doubt) in doubts.iter().enumerate() {
            match self.0.iter_mut().find(|(known, ..)| known == doubt) {
                Some((_, count, _)) => *count += u64::from(!doubts[..index].contains(doubt)),
                None => self.0.push((
                    doubt.clone(),
                    1,
                    format!("{}, {}", row.file.display(), row.place),
                )),
            }
        }
    }

    fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(doubt, count, first)| {
            let rows = if *count == 1 {
                format!("1 row ({first})")
            } else {
                format!("{count} rows (first in {first})")
            };
            match doubt {
                Doubt::Dropped(what) => format!(
                    "warning: the chat template leaves out {what} in {rows}; to train on it, name \
                     a template that renders it in data.chat_template"
                ),
                Doubt::EmptyAnswer => format!("warning: an answer is empty in {rows}"),
                Doubt::SplitEnd(tag) => format!(
                    "warning: the chat template ends an answer with {tag:?}, which is not one token, \
                     so other programs must be told to stop at that text; or end it with eos_token"
                ),
                Doubt::SkippedReasoning => format!(
                    "warning: reasoning is not trained on in {rows}, since the chat template's \
                     prompt turns it off; as a rule, \"chat_template_kwargs\": \
                     {{\"enable_thinking\": true}} in each row turns it on"
                ),
                Doubt::NoEnd => format!(
                    "warning: the chat template puts no end token after the last answer in {rows}, \
                     so the model may not learn to stop; add one in a copy of it, and name that in \
                     data.chat_template"
                ),
            }
        })
    }
}
