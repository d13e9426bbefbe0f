//! From one example's text or chat to its tokens and targets.

use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use paceline_files::Result;

use super::forms::Form;
use crate::chat::conversation::{is_answer, text_of};
use crate::chat::{Chat, ChatTemplate, Rendered};
use crate::{LossOn, Settings, Tokenizer, words};

/// The tokens of one example.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Example {
    pub tokens: Vec<u32>,
    /// Whether each token is to be predicted from those before it. The first never is, and some is.
    pub is_target: Vec<bool>,
}

/// What a user should hear of, with the count of the rows that have it.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Doubt {
    /// Something of a chat that its template leaves out.
    Dropped(String),
    EmptyAnswer,
    NoEnd,
    SkippedReasoning,
    /// The tag that ends an answer, which is not one token.
    SplitEnd(String),
}

/// Encodes the examples of a run.
pub(super) struct Encoder<'a> {
    settings: &'a Settings,
    pub tokenizer: &'a Tokenizer,
    end_of_document: u32,
    /// Compiled for the first chat, since strings need none.
    template: OnceLock<Result<ChatTemplate>>,
    /// The special tokens that are to be plain text in a user's words.
    split_tokens: Vec<String>,
}

impl<'a> Encoder<'a> {
    pub fn new(
        settings: &'a Settings,
        tokenizer: &'a Tokenizer,
        end_of_document: u32,
    ) -> Result<Self> {
        tokenizer.check_readable()?;
        let splits = settings.split_special_tokens == Some(true);
        Ok(Self {
            settings,
            tokenizer,
            end_of_document,
            template: OnceLock::new(),
            split_tokens: if splits { tokenizer.special_tokens() } else { Vec::new() },
        })
    }

    /// Hashes all that the tokens and targets of a form depend on.
    pub fn hash(&self, hasher: &mut impl Hasher) {
        let (tokenizer, settings) = (self.tokenizer, self.settings);
        (tokenizer.digest(), self.end_of_document, settings.loss_on).hash(hasher);
        (self.split_tokens.is_empty(), tokenizer.template_variables()).hash(hasher);
        for template in tokenizer.chat_templates() {
            let day = template.tells_date().then(|| tokenizer.template_time().date_naive());
            (template.name, template.text, day).hash(hasher);
        }
    }

    pub fn encode(
        &self,
        form: &Form,
        words: &mut words::Encoder,
        doubts: &mut Vec<Doubt>,
    ) -> Result<Example, String> {
        let mut example = match form {
            Form::Text { prompt, completion } => {
                doubts.extend(completion.trim().is_empty().then_some(Doubt::EmptyAnswer));
                self.text(prompt, completion, words).map_err(|cause| cause.to_string())?
            }
            Form::Chat { chat, first_target } => self.chat(chat, *first_target, doubts)?,
        };
        if self.settings.loss_on == LossOn::All {
            example.is_target.fill(true);
        }
        example.is_target.iter_mut().take(1).for_each(|first| *first = false);
        match (example.is_target.contains(&true), form) {
            (true, _) => Ok(example),
            (false, Form::Text { .. }) => {
                Err("the example is empty, so it has no target; delete the row".to_owned())
            }
            (false, Form::Chat { .. }) => Err(
                "the example has no target: the chat template's text, or its generation blocks, \
                 hold nothing of the assistant's turns. Name another template in data.chat_template"
                    .to_owned(),
            ),
        }
    }

    fn text(&self, prompt: &str, completion: &str, words: &mut words::Encoder) -> Result<Example> {
        let mut encode = |text: &str| -> Result<Vec<u32>> {
            let mut ids = words.encode(text)?;
            self.tokenizer.add_start(&mut ids);
            Ok(ids)
        };
        let (own, mut tokens) = (encode(prompt)?, encode(&[prompt, completion].concat())?);
        let shared = own.iter().zip(&tokens).take_while(|(a, b)| a == b).count();
        tokens.push(self.end_of_document);
        let is_target = (0..tokens.len()).map(|index| index >= shared).collect();
        Ok(Example { tokens, is_target })
    }

    fn chat(
        &self,
        chat: &Chat,
        first_target: usize,
        doubts: &mut Vec<Doubt>,
    ) -> Result<Example, String> {
        let (tokenizer, messages) = (self.tokenizer, &chat.messages);
        let template =
            self.template.get_or_init(|| ChatTemplate::as_of(tokenizer, tokenizer.template_time()));
        let template = template.as_ref().map_err(|cause| cause.to_string())?;
        self.check_special_tokens(chat)?;
        let wanted = self.wanted(chat, first_target)?;
        let Rendered { text, mut answers, dropped, skips_reasoning } =
            template.render(chat, &wanted)?;
        let is_empty = |&index: &usize| {
            messages[index].get("tool_calls").is_none()
                && text_of(&messages[index]).trim().is_empty()
        };
        doubts.extend(dropped.map(Doubt::Dropped));
        doubts.extend(skips_reasoning.then_some(Doubt::SkippedReasoning));
        doubts.extend(wanted.iter().any(is_empty).then_some(Doubt::EmptyAnswer));
        let ends_open = !template.closes_answers() && messages.last().is_some_and(is_answer);
        doubts.extend(ends_open.then_some(Doubt::NoEnd));
        let split_end = template.end_of_turn_text().filter(|_| template.end_of_turn().is_none());
        doubts.extend(split_end.map(|tag| Doubt::SplitEnd(tag.to_owned())));
        answers.sort_by_key(|answer| answer.start);
        let mut answers = answers.iter().filter(|answer| !answer.is_empty()).peekable();
        let encoded = tokenizer.encode_with_places(&text).map_err(|cause| cause.to_string())?;
        let labelled = encoded.into_iter().map(|(id, place)| {
            while answers.next_if(|answer| answer.end <= place.start).is_some() {}
            (id, answers.peek().is_some_and(|answer| answer.start < place.end))
        });
        let (tokens, is_target) = labelled.unzip();
        Ok(Example { tokens, is_target })
    }

    /// The messages whose answers are to be found.
    fn wanted(&self, chat: &Chat, first_target: usize) -> Result<Vec<usize>, String> {
        let counts = |&index: &usize| {
            let message = &chat.messages[index];
            is_answer(message) && message["weight"].as_f64() != Some(0.0)
        };
        let mut wanted: Vec<usize> = (first_target..chat.messages.len()).filter(counts).collect();
        match self.settings.loss_on {
            LossOn::All => wanted.clear(),
            _ if wanted.is_empty() => {
                let part = if first_target > 0 { "completion" } else { "chat" };
                return Err(format!(
                    "the example has no target, since its {part} has no turn of the assistant to \
                     train on; add the answer, or delete the row"
                ));
            }
            LossOn::LastAnswer => drop(wanted.drain(..wanted.len() - 1)),
            LossOn::Answers => {}
        }
        Ok(wanted)
    }

    /// A template's text is encoded as a whole, so the same spelling is a token everywhere in it.
    fn check_special_tokens(&self, chat: &Chat) -> Result<(), String> {
        let texts = chat.messages.iter().filter(|_| !self.split_tokens.is_empty());
        let spelled = |text: String| self.split_tokens.iter().filter(|it| text.contains(*it)).min();
        match texts.map(|message| message.to_string()).find_map(spelled) {
            Some(token) => Err(format!(
                "a message spells the special token {token:?}, which data.split_special_tokens \
                 cannot make plain text in a chat; change the message, or leave that key out"
            )),
            None => Ok(()),
        }
    }
}
