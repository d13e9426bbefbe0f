//! What a row holds, by its keys: a chat, a prompt with a completion, or a preference pair.

use serde_json::{Map, Value, json};

use crate::chat::conversation::{is_answer, is_blank, messages_in, role_of, unpacked, wrong_type};
use crate::chat::{Chat, shared_start};
use crate::{Holds, Settings};

const CHATS: [&str; 3] = ["messages", "conversations", "conversation"];
const MEDIA: [&str; 6] = ["image", "images", "audio", "audios", "video", "videos"];
/// The other keys that may be read.
const OTHERS: [&str; 7] =
    ["input", "history", "system", "tools", "chat_template_kwargs", "label", "question"];

type Fields = Map<String, Value>;

/// One example before it is encoded.
#[derive(Debug, PartialEq)]
pub(super) enum Form {
    Text {
        prompt: String,
        completion: String,
    },
    /// The assistant's turns are targets from the message `first_target` on.
    Chat {
        chat: Chat,
        first_target: usize,
    },
}

/// The part of the settings that says how rows are read.
#[derive(Clone, Copy, Default, Hash)]
pub(super) struct Keys<'a> {
    prompt: Option<&'a str>,
    completion: Option<&'a str>,
    as_chat: bool,
}

/// What a row's keys say that it is.
#[derive(Clone, Copy)]
enum Kind<'a> {
    Pair,
    Chat(&'a str),
    Completion { key: &'a str },
    Alpaca,
}

/// A prompt, or what follows it.
enum Side {
    Text(String),
    Turns(Vec<Value>),
}

impl<'a> Keys<'a> {
    pub fn of(settings: &'a Settings) -> Self {
        let (prompt, completion) = (&settings.prompt_field, &settings.completion_field);
        Self {
            prompt: prompt.as_deref(),
            completion: completion.as_deref(),
            as_chat: settings.as_chat,
        }
    }

    /// The keys by which a table's header is known.
    pub fn leading(self) -> Vec<&'a str> {
        let usual = ["chosen", "rejected", "prompt", "completion", "instruction", "output"]
            .into_iter()
            .chain(CHATS);
        self.completion.into_iter().chain(self.prompt).chain(usual).collect()
    }

    /// Every key that may be read.
    pub fn all(self) -> Vec<&'a str> {
        self.leading().into_iter().chain(OTHERS).chain(MEDIA).collect()
    }

    /// Whether `key` is one that the user has named.
    pub fn names(self, key: &str) -> bool {
        [self.prompt, self.completion].contains(&Some(key))
    }

    /// What a row with these keys holds, if it is not a document.
    pub fn holds(self, has: &dyn Fn(&str) -> bool) -> Option<Holds> {
        self.kind(has)
            .map(|kind| if let Kind::Pair = kind { Holds::Pairs } else { Holds::Examples })
    }

    fn prompt_key(self, has: &dyn Fn(&str) -> bool) -> Option<&'a str> {
        self.prompt.into_iter().chain(["prompt"]).find(|key| has(key))
    }

    fn kind(self, has: &dyn Fn(&str) -> bool) -> Option<Kind<'a>> {
        let named = self.completion.filter(|key| has(key)).map(|key| Kind::Completion { key });
        let pair = (has("chosen") && has("rejected")).then_some(Kind::Pair);
        let chat = CHATS.into_iter().find(|key| has(key)).map(Kind::Chat);
        let completion = (has("completion") && self.prompt_key(has).is_some())
            .then_some(Kind::Completion { key: "completion" });
        let alpaca = (has("instruction") && has("output")).then_some(Kind::Alpaca);
        match self.prompt.is_some_and(has) {
            true => named.or(pair).or(completion).or(chat).or(alpaca),
            false => named.or(pair).or(chat).or(completion).or(alpaca),
        }
    }

    /// The examples of `row`, which has no nulls. `present` lists all its keys, for messages.
    pub fn forms(self, row: &Fields, present: &dyn Fn() -> String) -> Result<Vec<Form>, String> {
        check_media(row)?;
        let has = &|key: &str| row.contains_key(key);
        let way_out = "name the keys of a prompt and its completion in data.prompt_field and \
                       data.completion_field";
        let kind = self.kind(has).ok_or_else(|| {
            format!(
                "the row holds no example: {}. Give it \"messages\"; \"prompt\" and \
                 \"completion\"; \"instruction\" and \"output\"; or \"chosen\" and \"rejected\". \
                 Or {way_out}",
                present()
            )
        })?;
        let base = Chat::with_tools_of(row)?;
        let form = match kind {
            Kind::Pair => return self.pair(row, &base),
            Kind::Chat(key) => chat(&base, turns_in(row, key)?, 0),
            Kind::Alpaca => {
                let answer = Side::Text(text("output", &row["output"])?);
                self.join(row, &base, &Side::Turns(alpaca(row)?), answer)?
            }
            Kind::Completion { .. } if row.get("label") == Some(&Value::Bool(false)) => {
                let cause = "its \"label\" is false, which marks a completion not to be learned";
                return Err(format!("{cause}; keep only the rows whose label is true"));
            }
            Kind::Completion { key } => match (self.prompt(row)?, side(key, &row[key])?) {
                (Some(prompt), completion) => self.join(row, &base, &prompt, completion)?,
                (None, Side::Turns(turns)) => chat(&base, turns, 0),
                (None, _) => {
                    return Err(format!("the row has no prompt: {}; {way_out}", present()));
                }
            },
        };
        Ok(vec![form])
    }

    /// The row's prompt, if it states one in any form.
    fn prompt(self, row: &Fields) -> Result<Option<Side>, String> {
        if let Some(key) = self.prompt_key(&|key| row.contains_key(key)) {
            return side(key, &row[key]).map(Some);
        }
        let turns = match CHATS.into_iter().find(|key| row.contains_key(*key)) {
            Some(key) => turns_in(row, key)?,
            None if row.contains_key("instruction") => alpaca(row)?,
            None => return Ok(None),
        };
        Ok(Some(Side::Turns(turns)))
    }

    fn join(
        self,
        row: &Fields,
        base: &Chat,
        prompt: &Side,
        completion: Side,
    ) -> Result<Form, String> {
        let (mut turns, completion) = match (prompt, completion) {
            (Side::Text(prompt), Side::Text(completion)) if !self.as_chat => {
                return Ok(Form::Text { prompt: prompt.clone(), completion });
            }
            (prompt, Side::Text(text)) => (as_turns(row, prompt)?, vec![turn("assistant", text)]),
            (prompt, Side::Turns(completion)) => (as_turns(row, prompt)?, completion),
        };
        // Many data sets repeat the prompt at the start of each completion.
        let repeated = match prompt {
            _ if completion.first().is_none_or(is_answer) => None,
            Side::Turns(_) if completion.starts_with(&turns) => Some(turns.len()),
            Side::Turns(_) => None,
            Side::Text(_) => completion.iter().position(is_answer),
        };
        let first_target = repeated.unwrap_or(turns.len());
        turns.truncate(if repeated.is_some() { 0 } else { turns.len() });
        turns.extend(completion);
        Ok(chat(base, turns, first_target))
    }

    fn pair(self, row: &Fields, base: &Chat) -> Result<Vec<Form>, String> {
        let sides = [side("chosen", &row["chosen"])?, side("rejected", &row["rejected"])?];
        let is_whole = |turns: &[Value]| turns.first().is_some_and(|it| !is_answer(it));
        let prompt = self.prompt(row)?;
        match (prompt, sides) {
            (_, [Side::Text(_), Side::Turns(_)] | [Side::Turns(_), Side::Text(_)]) => Err(
                "of \"chosen\" and \"rejected\", one is a string and one is messages; give both \
                 the same form"
                    .to_owned(),
            ),
            (prompt, [Side::Turns(chosen), Side::Turns(rejected)])
                if prompt.is_none() || is_whole(&chosen) && chosen.first() == rejected.first() =>
            {
                let shared = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b).count();
                let shared = shared.min(chosen.len().min(rejected.len()).saturating_sub(1));
                if shared == 0 {
                    return Err(NO_PROMPT.to_owned());
                }
                Ok([chosen, rejected].map(|turns| chat(base, turns, shared)).into())
            }
            (None, [Side::Text(chosen), Side::Text(rejected)]) => {
                let shared = &chosen[..shared_start(&chosen, &rejected)];
                // A space goes with the word after it.
                let prompt = shared.strip_suffix(' ').unwrap_or(shared);
                let is_elsewhere = |key: &&str| {
                    let stated = row.get(*key).and_then(Value::as_str);
                    stated.is_some_and(|stated| !shared.contains(stated.trim()))
                };
                if let Some(key) = ["question", "input"].into_iter().find(is_elsewhere) {
                    return Err(format!(
                        "the pair has no \"prompt\"; set data.prompt_field = {key:?}"
                    ));
                }
                if prompt.is_empty() || self.as_chat || self.prompt.is_some() {
                    return Err(NO_PROMPT.to_owned());
                }
                let form = |text: &String| Form::Text {
                    prompt: prompt.to_owned(),
                    completion: text[prompt.len()..].to_owned(),
                };
                Ok([&chosen, &rejected].map(form).into())
            }
            (prompt, sides) => {
                let prompt = prompt.ok_or(NO_PROMPT)?;
                sides.into_iter().map(|side| self.join(row, base, &prompt, side)).collect()
            }
        }
    }
}

const NO_PROMPT: &str = "the pair has no prompt; give the row \"prompt\", or name its key in \
    data.prompt_field, or begin \"chosen\" and \"rejected\" with the same prompt";

impl Chat {
    /// The chat that a row asks a model to answer: its messages without a last answer, its `prompt`
    /// as a string or as messages, or Alpaca's `instruction` and `input`.
    pub fn from_prompt_row(row: &Value) -> paceline_files::Result<Self> {
        let read = || {
            let row = row.as_object().ok_or_else(|| wrong_type("the row", row, "an object"))?;
            let mut row = row.clone();
            row.retain(|_, value| !value.is_null());
            check_media(&row)?;
            let mut messages = match CHATS.into_iter().find(|key| row.contains_key(*key)) {
                Some(key) => turns_in(&row, key)?,
                None => match Keys::default().prompt(&row)? {
                    Some(prompt) => as_turns(&row, &prompt)?,
                    None => {
                        return Err(
                            "the row has no \"prompt\", \"messages\" or \"instruction\"".to_owned()
                        );
                    }
                },
            };
            messages.pop_if(|last| is_answer(last));
            Ok(Self { messages, ..Self::with_tools_of(&row)? })
        };
        read().map_err(paceline_files::Error::input)
    }
}

fn chat(base: &Chat, messages: Vec<Value>, first_target: usize) -> Form {
    Form::Chat { chat: Chat { messages, ..base.clone() }, first_target }
}

fn turn(role: &str, text: String) -> Value {
    json!({"role": role, "content": text})
}

/// A string, or a whole number, as which the answer to a sum is often stored.
fn text(key: &str, value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
        other => Err(wrong_type(&format!("{key:?}"), other, "a string")),
    }
}

fn side(key: &str, value: &Value) -> Result<Side, String> {
    match value {
        Value::Array(_) | Value::Object(_) => messages_in(key, value).map(Side::Turns),
        _ => text(key, value).map(Side::Text),
    }
}

fn as_turns(row: &Fields, prompt: &Side) -> Result<Vec<Value>, String> {
    match prompt {
        Side::Text(text) => with_system(row, vec![turn("user", text.clone())]),
        Side::Turns(turns) => Ok(turns.clone()),
    }
}

/// The messages in `key`. ShareGPT keeps the system turn in a key of its own.
fn turns_in(row: &Fields, key: &str) -> Result<Vec<Value>, String> {
    let turns = messages_in(key, &row[key])?;
    if key == "messages" { Ok(turns) } else { with_system(row, turns) }
}

fn with_system(row: &Fields, mut turns: Vec<Value>) -> Result<Vec<Value>, String> {
    if let Some(system) = row.get("system").filter(|it| !is_blank(it))
        && turns.first().is_some_and(|first| role_of(first) != "system")
    {
        turns.insert(0, turn("system", text("system", system)?));
    }
    Ok(turns)
}

/// The turns before an Alpaca row's output.
fn alpaca(row: &Fields) -> Result<Vec<Value>, String> {
    let stated = |key| row.get(key).filter(|it| !is_blank(it));
    let mut turns = Vec::new();
    if let Some(history) = stated("history") {
        let history = serde_json::from_value::<Vec<[String; 2]>>(unpacked("history", history)?);
        let wrong = "\"history\" must be a list of pairs of an instruction and its output";
        for [question, answer] in history.or(Err(wrong))? {
            turns.extend([turn("user", question), turn("assistant", answer)]);
        }
    }
    let pieces =
        ["instruction", "input"].into_iter().filter_map(|key| Some(text(key, stated(key)?)));
    turns.push(turn("user", pieces.collect::<Result<Vec<_>, _>>()?.join("\n\n")));
    with_system(row, turns)
}

fn check_media(row: &Fields) -> Result<(), String> {
    let is_empty = |it: &Value| is_blank(it) || *it == json!([]) || *it == "[]" || it.is_boolean();
    match MEDIA.into_iter().find(|key| row.get(*key).is_some_and(|it| !is_empty(it))) {
        Some(key) => Err(format!(
            "the row has {key:?}, and only text can be trained on; take out such rows, or that key \
             if the text makes sense without it"
        )),
        None => Ok(()),
    }
}
