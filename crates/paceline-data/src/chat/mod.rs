//! Chat templates: a conversation's text as transformers renders it, and the answers in that text.

mod answers;
pub(crate) mod conversation;
mod jinja;
mod marks;
mod probe;
mod python;
mod rendering;
mod rewrite;
mod tags;

use std::ops::Range;
use std::path::Path;

use chrono::{DateTime, Local};
use paceline_files::{Error, Result};

use self::answers::Finder;
pub use self::conversation::Chat;
use self::jinja::Program;
use self::probe::{Accepts, Turns};
use self::rendering::{Prepared, Rendering};
use self::tags::Tags;
pub(crate) use self::tags::shared_start;
use crate::tokenizer::{TemplateSource, Tokenizer};

/// A model's chat template, with the one for tools if it has two.
pub struct ChatTemplate {
    default: Variant,
    tool_use: Option<Variant>,
    end_of_turn: Option<u32>,
}

/// One Jinja template, and what is known of its ways.
struct Variant {
    /// Its file, for messages.
    origin: String,
    program: Program,
    tags: Tags,
    accepts: Accepts,
    turns: Option<Turns>,
}

/// A chat as a template renders it.
pub(crate) struct Rendered {
    pub text: String,
    /// The bytes of the text that are answers.
    pub answers: Vec<Range<usize>>,
    /// Something of the chat that is not in the text, such as "a tool call".
    pub dropped: Option<String>,
    /// Whether the text has reasoning that is no answer, since the generation prompt allows none.
    pub skips_reasoning: bool,
}

impl ChatTemplate {
    /// The template that came with `tokenizer`. It is an error if there is none.
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        Self::as_of(tokenizer, Local::now())
    }

    /// The template in the Jinja file `path`, with the special tokens of `tokenizer`.
    pub fn from_file(path: &Path, tokenizer: &Tokenizer) -> Result<Self> {
        Self::new(TemplateSource::read(path)?, None, tokenizer, Local::now())
    }

    /// The tokenizer's template, for which the time is always `now`.
    pub(crate) fn as_of(tokenizer: &Tokenizer, now: DateTime<Local>) -> Result<Self> {
        let mut named = tokenizer.chat_templates();
        let names: Vec<String> = named.iter().map(|it| it.name.clone()).collect();
        let mut take =
            |name| named.iter().position(|it| it.name == name).map(|at| named.remove(at));
        let way_out = "name a Jinja file in data.chat_template, such as the chat_template.jinja \
                       of this model's instruct version";
        let default = take("default").ok_or_else(|| match &names[..] {
            [] => Error::input(format!("the tokenizer has no chat template; {way_out}")),
            names => Error::input(format!(
                "none of the tokenizer's chat templates {names:?} is its default; {way_out}"
            )),
        })?;
        Self::new(default, take("tool_use"), tokenizer, now)
    }

    pub(crate) fn new(
        default: TemplateSource,
        tool_use: Option<TemplateSource>,
        tokenizer: &Tokenizer,
        now: DateTime<Local>,
    ) -> Result<Self> {
        let variant = |source| Variant::new(source, tokenizer, now);
        let (default, tool_use) = (variant(default)?, tool_use.map(variant).transpose()?);
        let stop = default.turns.as_ref().and_then(|turns| turns.stop.as_ref());
        let end_of_turn = match stop.map(|text| tokenizer.encode_chat(text)).transpose()?.as_deref()
        {
            // Some tokenizers put a token for a space before any text.
            Some(&[.., id]) if tokenizer.text_of(id).as_ref() == stop => Some(id),
            _ => None,
        };
        Ok(Self { default, tool_use, end_of_turn })
    }

    /// The text after which the model answers `chat`. Encode it with [`Tokenizer::encode_chat`].
    pub fn prompt(&self, chat: &Chat) -> Result<String> {
        self.variant_for(chat).prepare(chat, true).map(|it| it.text).map_err(Error::input)
    }

    /// The token that ends an answer, at which generation must stop, if it is a single one.
    pub fn end_of_turn(&self) -> Option<u32> {
        self.end_of_turn
    }

    /// The text that ends an answer, which the tokenizer may cut into several tokens.
    pub fn end_of_turn_text(&self) -> Option<&str> {
        self.default.turns.as_ref()?.stop.as_deref()
    }

    /// Whether a chat's last answer is followed by a tag, from which the model learns to stop.
    pub(crate) fn closes_answers(&self) -> bool {
        self.default.turns.as_ref().is_none_or(|it| it.stop.is_some() && !it.closing.is_empty())
    }

    /// The text of `chat`, and the answers of the assistant's messages with the indices `wanted`.
    pub(crate) fn render(&self, chat: &Chat, wanted: &[usize]) -> Result<Rendered, String> {
        let variant = self.variant_for(chat);
        let rendering = Rendering::new(variant.prepare(chat, false)?)?;
        let (answers, skips_reasoning) = variant.answers(&rendering, wanted).map_err(|cause| {
            let has_strings = chat.messages.iter().any(|it| it["content"].is_string());
            let way_out = match variant.accepts.takes_parts() && has_strings && rendering.whole.marks.is_empty() {
                true => "This template wants each content as a list: [{\"type\": \"text\", \"text\": ...}]",
                false => "Put {% generation %} and {% endgeneration %} around the answers in a copy \
                    of it, and name that in data.chat_template; or set data.loss_on = \"all\"",
            };
            format!("the answers cannot be found in the chat template of {}: {cause}. {way_out}", variant.origin)
        })?;
        Ok(Rendered {
            dropped: rendering.dropped(),
            answers,
            skips_reasoning,
            text: rendering.whole.text,
        })
    }

    fn variant_for(&self, chat: &Chat) -> &Variant {
        self.tool_use.as_ref().filter(|_| chat.tools.is_some()).unwrap_or(&self.default)
    }
}

impl Variant {
    fn new(source: TemplateSource, tokenizer: &Tokenizer, now: DateTime<Local>) -> Result<Self> {
        let TemplateSource { origin, text, .. } = source;
        let special_tokens = tokenizer.template_variables();
        let program = Program::new(&text, &special_tokens, now).map_err(|cause| {
            Error::input(format!(
                "{origin}: the chat template is not valid: {cause}. Mend it, or name another in \
                 data.chat_template"
            ))
        })?;
        let eos = special_tokens.get("eos_token").and_then(|it| it.as_str()).map(str::to_owned);
        let mut known = tokenizer.special_tokens();
        known.retain(|token| text.contains(token.as_str()));
        known.extend(eos.clone());
        known.retain(|token| !token.trim().is_empty());
        known.sort_by_key(|token| std::cmp::Reverse(token.len()));
        let tags = Tags { known, eos };
        let probed = program.for_probes();
        let (accepts, turns) = (Accepts::of(&probed), Turns::of(&probed, &tags));
        Ok(Self { origin, program, tags, accepts, turns })
    }

    fn prepare<'a>(&'a self, chat: &'a Chat, prompts: bool) -> Result<Prepared<'a>, String> {
        Prepared::new(&self.program, &self.accepts, chat, prompts, |cause| {
            format!(
                "the chat template of {} fails: {cause}. Change the chat to suit it, or name \
                 another in data.chat_template",
                self.origin
            )
        })
    }

    /// The answers, and whether reasoning was left out of them.
    fn answers(
        &self,
        rendering: &Rendering,
        wanted: &[usize],
    ) -> Result<(Vec<Range<usize>>, bool), String> {
        if wanted.is_empty() {
            return Ok((Vec::new(), false));
        }
        if self.program.has_blocks {
            let blocks =
                rendering.blocks()?.into_iter().filter(|(owner, _)| wanted.contains(owner));
            return Ok((blocks.map(|(_, range)| range).collect(), false));
        }
        let turns = self.turns.as_ref().ok_or("it shows no plain answer after its question")?;
        let finder = Finder { rendering, turns, tags: &self.tags, skips_reasoning: false.into() };
        let mut answers = Vec::new();
        for &index in wanted {
            let found = finder.answer(index);
            answers.extend(found.map_err(|cause| format!("for message {}, {cause}", index + 1))?);
        }
        Ok((answers, finder.skips_reasoning.get()))
    }
}
