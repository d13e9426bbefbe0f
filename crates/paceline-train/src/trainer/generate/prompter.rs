//! Turns what a user asks into the tokens that a model is given, before its weights are fetched.

use std::path::Path;

use serde_json::Value;

use super::sampling::{Sampling, SamplingChoices, unfollowed_keys};
use crate::checkpoint::SavedModel;
use crate::data::{Chat, ChatTemplate, StartOfDocument, Tokenizer};
use crate::hf::ModelConfig;
use crate::hub;
use crate::model::Model;
use crate::trainer::{Event, Report};
use crate::{Error, Result};

/// A conversation ends here at the latest, since the table of rotary angles is made beforehand.
const LONGEST_CONVERSATION: usize = 1 << 17;

/// What a prompt is.
#[derive(Clone, Copy, Debug)]
pub enum Style<'a> {
    /// A text to continue, with what goes before it.
    Text(&'a StartOfDocument),
    /// A user's turn.
    Chat {
        /// A Jinja file, in place of the model's template.
        template: Option<&'a Path>,
        /// The system's turn, for chats that have none.
        system: Option<&'a str>,
    },
}

/// All of a model but its weights, with the settings for sampling from it.
pub struct Prompter {
    pub(super) saved: SavedModel,
    pub(super) tokenizer: Tokenizer,
    pub(super) sampling: Sampling,
    /// The tokens that end an answer.
    pub(super) stops: Vec<u32>,
    /// For chats.
    template: Option<ChatTemplate>,
    system: Option<String>,
}

impl Prompter {
    /// For any model that [`SavedModel`] opens.
    pub fn open(
        name: &str,
        style: Style<'_>,
        choices: &SamplingChoices,
        report: Report<'_>,
    ) -> Result<Self> {
        let progress = &mut |download: hub::Download<'_>| report(Event::Download(download));
        let saved = SavedModel::open(name, progress)?;
        let config = saved.config();
        let mut tokenizer = saved.tokenizer(progress)?.ok_or_else(|| {
            Error::input(format!(
                "{name} has no tokenizer.json, so there is no way to turn text into its tokens"
            ))
        })?;
        let mut stops = config.stop_tokens();
        stops.extend(tokenizer.end_of_sequence());
        let (sampling, template, system) = match style {
            Style::Text(start) => {
                (tokenizer.set_start(start))
                    .map_err(|cause| Error::input(format!("--start-of-document: {cause}")))?;
                (choices.for_text(), None, None)
            }
            Style::Chat { template, system } => {
                let template = match template {
                    Some(path) => ChatTemplate::from_file(path, &tokenizer)?,
                    None => ChatTemplate::of(&tokenizer).map_err(with_option)?,
                };
                stops.extend(template.end_of_turn());
                let sampling = chat_sampling(name, config, choices, report)?;
                (sampling, Some(template), system.map(str::to_owned))
            }
        };
        Ok(Self { saved, tokenizer, sampling, stops, template, system })
    }

    /// Whether prompts are turns of a chat.
    pub fn is_chat(&self) -> bool {
        self.template.is_some()
    }

    /// The most tokens that a prompt and its answer have together.
    pub(super) fn positions(&self) -> usize {
        self.saved.config().max_positions()
    }

    /// The most tokens of a conversation's prompt, which leaves room for an answer.
    pub fn longest_conversation(&self) -> usize {
        let positions = self.positions().min(LONGEST_CONVERSATION);
        positions - self.sampling.max_tokens.clamp(1, positions.div_ceil(4))
    }

    /// The prompt for `text`.
    pub fn of_text(&self, text: &str) -> Result<Vec<u32>> {
        if self.is_chat() {
            let mut chat = Chat::default();
            chat.push("user", text);
            return self.of_chat(&chat);
        }
        let mut ids = self.tokenizer.encode(text)?;
        self.tokenizer.add_start(&mut ids);
        self.checked(ids)
    }

    /// The prompt for a row of a file: a text under `field`, or a chat.
    pub fn of_row(&self, row: &Value, field: &str) -> Result<Vec<u32>> {
        match (row[field].as_str(), self.is_chat()) {
            (Some(text), false) => self.of_text(text),
            (_, true) => {
                let mut row = row.clone();
                if !row[field].is_null() {
                    row["prompt"] = row[field].clone();
                }
                self.of_chat(&Chat::from_prompt_row(&row)?)
            }
            (None, false) => Err(Error::input(format!(
                "the row has no text under {field:?}; name its key with --prompt-field, or add \
                 --chat for rows of messages"
            ))),
        }
    }

    /// The prompt for the assistant's next turn in `chat`.
    pub fn of_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let ids = self.tokens_of(chat)?;
        if ids.len() >= self.positions() {
            return Err(Error::input(format!(
                "the chat has {} tokens, which leaves none of the model's {} for an answer",
                ids.len(),
                self.positions()
            )));
        }
        self.checked(ids)
    }

    /// Like [`Self::of_chat`], however long it is.
    pub fn tokens_of(&self, chat: &Chat) -> Result<Vec<u32>> {
        let template = self.template.as_ref().ok_or_else(|| Error::input("this needs --chat"))?;
        let mut chat = chat.clone();
        let has_system = chat.messages.first().is_some_and(|it| it["role"] == "system");
        if let Some(text) = self.system.as_ref().filter(|_| !has_system) {
            chat.push("system", text);
            chat.messages.rotate_right(1);
        }
        self.tokenizer.encode_chat(&template.prompt(&chat).map_err(with_option)?)
    }

    fn checked(&self, mut ids: Vec<u32>) -> Result<Vec<u32>> {
        if ids.is_empty() {
            // In training, each document but the first follows the end of another.
            ids.push(*self.stops.first().ok_or_else(|| {
                Error::input("the prompt is empty, and the model has no token to start from")
            })?);
        }
        let vocabulary = self.saved.config().architecture().vocabulary;
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            None => Ok(ids),
            Some(&id) => Err(Error::input(format!(
                "the prompt has the token {:?}, whose id {id} is outside the model's vocabulary of \
                 {vocabulary}",
                self.tokenizer.text_of(id).unwrap_or_default(),
            ))),
        }
    }

    /// The tag that ends an answer, if that is not one token.
    pub(super) fn stop_text(&self) -> Option<&str> {
        self.template.as_ref().filter(|it| it.end_of_turn().is_none())?.end_of_turn_text()
    }

    /// The part of `prompt` that its answer's text goes on from. A chat's answer stands alone.
    pub(super) fn read_on_from<'a>(&self, prompt: &'a [u32]) -> &'a [u32] {
        if self.is_chat() { &[] } else { prompt }
    }

    pub(super) fn load_weights(&self, model: &Model, report: Report<'_>) -> Result<()> {
        let progress = &mut |download: hub::Download<'_>| report(Event::Download(download));
        model.load(&self.saved.weights(progress)?)
    }
}

/// `choices`, with the model's own settings behind them.
fn chat_sampling(
    name: &str,
    config: &ModelConfig,
    choices: &SamplingChoices,
    report: Report<'_>,
) -> Result<Sampling> {
    let file = format!("{name}: generation_config.json");
    if let keys @ [_, ..] = &unfollowed_keys(&config.generation)[..] {
        report(Event::Note(&format!(
            "warning: {file}: Paceline does not follow {}",
            keys.join(", ")
        )));
    }
    choices.for_chat(&config.generation).map_err(|problem| {
        let way_out = "correct it, or give the option of that meaning";
        Error::input(format!("{file}: {}: {}; {way_out}", problem.key, problem.message))
    })
}

/// A template's errors name the run file's key, and here an option takes its place.
fn with_option(error: Error) -> Error {
    Error::input(error.to_string().replace("data.chat_template", "--chat-template"))
}
