//! Draws a model's answers token by token: one as it comes, or many side by side.

use std::collections::BTreeMap;

use paceline::Device;

use super::{Prompter, Sequence, whole_model};
use crate::Result;
use crate::model::Model;
use crate::trainer::Report;

/// What a model has added to a prompt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Answer {
    /// Without special tokens.
    pub text: String,
    /// Without a special token that ended it.
    pub tokens: usize,
    /// Whether the model ended it, and not a limit on its length.
    pub has_ended: bool,
}

/// A model that is loaded to answer the prompts of a [`Prompter`].
pub struct Generator<'a> {
    prompter: &'a Prompter,
    model: Model,
    /// The most tokens that the model sees. A longer text loses its start.
    length: usize,
    /// The last single answer, with which a conversation's next prompt begins.
    last: Sequence,
}

/// An answer in the making.
struct Draft<'a> {
    /// Each answer of one command has a number of its own, and with it its own draws.
    number: u64,
    /// The prompt's, and then the answer's.
    ids: Vec<u32>,
    sequence: Sequence,
    text_of: Box<dyn FnMut(u32) -> String + 'a>,
    answer: Answer,
    most_tokens: usize,
}

impl Draft<'_> {
    fn is_done(&self) -> bool {
        self.answer.has_ended || self.answer.tokens == self.most_tokens
    }

    /// The text so far, without an end that may be the start of the `stop` text.
    fn settled(&self, stop: Option<&str>) -> &str {
        let (text, stop) =
            (&self.answer.text, stop.filter(|_| !self.is_done()).unwrap_or_default());
        let mut starts = stop.char_indices().rev().map(|(at, _)| &stop[..at]);
        starts.find_map(|start| text.strip_suffix(start)).unwrap_or(text)
    }
}

impl<'a> Generator<'a> {
    /// Loads the weights, for prompts of up to `longest` tokens.
    pub fn load(
        prompter: &'a Prompter,
        longest: usize,
        device: &Device,
        report: Report<'_>,
    ) -> Result<Self> {
        let length = longest.saturating_add(prompter.sampling.max_tokens).min(prompter.positions());
        let model = whole_model(prompter.saved.config(), length, device)?;
        prompter.load_weights(&model, report)?;
        Ok(Self { prompter, model, length, last: Sequence::default() })
    }

    /// Answers `prompt`, and gives `write` the text piece by piece. Equal prompts with another
    /// `number` get other draws.
    pub fn answer(
        &mut self,
        prompt: Vec<u32>,
        number: u64,
        write: &mut dyn FnMut(&str) -> Result<()>,
    ) -> Result<Answer> {
        let sequence = std::mem::take(&mut self.last);
        let mut drafts = [Draft { sequence, ..self.begin(prompt, number)? }];
        let mut written = 0;
        while !drafts[0].is_done() {
            self.advance(&mut drafts)?;
            let text = drafts[0].settled(self.prompter.stop_text());
            write(&text[written..])?;
            written = text.len();
        }
        let [Draft { sequence, answer, .. }] = drafts;
        self.last = sequence;
        Ok(answer)
    }

    /// Answers `prompts`, up to `batch_size` at a time, and gives `take` the answers in their order.
    pub fn answer_all(
        &self,
        prompts: impl IntoIterator<Item = Vec<u32>>,
        batch_size: usize,
        take: &mut dyn FnMut(Answer) -> Result<()>,
    ) -> Result<()> {
        let (mut waiting, mut drafts) = (prompts.into_iter().zip(0..), Vec::new());
        let (mut done, mut next) = (BTreeMap::new(), 0);
        loop {
            for (prompt, number) in waiting.by_ref().take(batch_size - drafts.len()) {
                drafts.push(self.begin(prompt, number)?);
            }
            if drafts.is_empty() {
                return Ok(());
            }
            if !drafts.iter().any(Draft::is_done) {
                self.advance(&mut drafts)?;
            }
            done.extend(drafts.extract_if(.., |it| it.is_done()).map(|it| (it.number, it.answer)));
            while let Some(answer) = done.remove(&next) {
                take(answer)?;
                next += 1;
            }
        }
    }

    fn begin(&self, ids: Vec<u32>, number: u64) -> Result<Draft<'a>> {
        let prompter = self.prompter;
        // A chat that lost its start would no longer be in its template's form.
        let room =
            if prompter.is_chat() { self.length.saturating_sub(ids.len()) } else { usize::MAX };
        let text_of = Box::new(prompter.tokenizer.decoder(prompter.read_on_from(&ids))?);
        let (sequence, answer) = Default::default();
        let most_tokens = prompter.sampling.max_tokens.min(room);
        Ok(Draft { number, ids, sequence, text_of, answer, most_tokens })
    }

    /// Adds a token to each of `drafts`, or ends it.
    fn advance(&self, drafts: &mut [Draft<'_>]) -> Result<()> {
        let Prompter { tokenizer, sampling, stops, .. } = self.prompter;
        let texts = drafts.iter_mut().map(|Draft { sequence, ids, .. }| {
            (sequence, &ids[ids.len().saturating_sub(self.length)..])
        });
        let all_logits = Sequence::next_logits(&self.model, texts.collect())?;
        for (draft, mut logits) in drafts.iter_mut().zip(all_logits) {
            // Rows that pad the vocabulary stand for no text.
            logits.truncate(tokenizer.vocabulary_size());
            let draw = draft.number << 32 | draft.answer.tokens as u64;
            let id = sampling.choose(logits, &draft.ids, draw)?;
            draft.answer.has_ended = stops.contains(&id);
            if !draft.answer.has_ended {
                draft.ids.push(id);
                draft.answer.tokens += 1;
                draft.answer.text += &(draft.text_of)(id);
            }
            if let Some(end) = self.prompter.stop_text().and_then(|it| draft.answer.text.find(it)) {
                draft.answer.text.truncate(end);
                draft.answer.has_ended = true;
            } else if draft.is_done() {
                let rest = self.held_back(draft)?;
                draft.answer.text += &rest;
            }
        }
        Ok(())
    }

    /// Decoding holds text back while it ends in what may be the start of a character. This is that
    /// text at the end of `draft`, without a character that a limit has cut in two.
    fn held_back(&self, Draft { ids, answer, .. }: &Draft<'_>) -> Result<String> {
        let (prompt, added) = ids.split_at(ids.len() - answer.tokens);
        let (tokenizer, before) = (&self.prompter.tokenizer, self.prompter.read_on_from(prompt));
        let whole = tokenizer.decode(&[before, added].concat())?;
        let rest =
            whole.strip_prefix(&(tokenizer.decode(before)? + &answer.text)).unwrap_or_default();
        let cut = rest.strip_suffix(char::REPLACEMENT_CHARACTER).filter(|_| !answer.has_ended);
        Ok(cut.unwrap_or(rest).to_owned())
    }
}
