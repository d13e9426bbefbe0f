//! What a template does with a chat, learned by rendering a few small ones.

use serde_json::{Value, json};

use super::conversation::{functions_of, role_of, text_of, unpacked};
use super::jinja::{Arguments, Program};
use super::python::value_of;
use super::tags::Tags;

/// The contents of the turns in these chats. Digits stay as they are in any case.
const QUESTION: &str = "73910001";
const ANSWER: &str = "73910002";
const OTHER: &str = "73910003";
const CALL_ID: &str = "call00001";

/// The forms of content and arguments that a template understands.
pub(super) struct Accepts {
    /// The roles whose typed parts it renders as their text.
    parts: Vec<&'static str>,
    /// Whether it writes arguments that are a string of JSON as they are.
    arguments_as_text: bool,
    /// Whether it renders arguments that are an object.
    arguments_as_object: bool,
}

/// How a template begins and ends an answer.
pub(super) struct Turns {
    /// Whether `add_generation_prompt` adds anything.
    pub has_generation_prompt: bool,
    /// What follows the content of a last answer as a part of that turn. It is empty if only the
    /// next turn's header ends an answer.
    pub closing: String,
    /// What follows that at the end of a chat, and not between turns.
    pub trailer: String,
    /// The tag at which generation must stop.
    pub stop: Option<String>,
}

fn turn(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

fn parts(text: &str) -> Value {
    json!([{"type": "text", "text": text}])
}

fn call(arguments: Value) -> Value {
    let function = json!({"name": "f", "arguments": arguments});
    json!({"role": "assistant", "tool_calls": [{"id": CALL_ID, "type": "function", "function": function}]})
}

/// Renders `messages`, with a system turn or a tool if the template fails without.
fn render(program: &Program, messages: &[Value], add_generation_prompt: bool) -> Option<String> {
    let parameters = json!({"type": "object", "properties": {}, "required": []});
    let function = json!({"name": "f", "description": "f", "parameters": parameters});
    let tools = [("tools", value_of(&json!([{"type": "function", "function": function}])))];
    let system = [turn("system", "s")];
    [(0, 0), (0, 1), (1, 0), (1, 1)].into_iter().find_map(|(systems, lists)| {
        let messages: Vec<_> = system[..systems].iter().chain(messages).map(value_of).collect();
        let variables = &tools[..lists];
        let arguments =
            Arguments { messages: &messages, variables, add_generation_prompt, brackets: None };
        program.render(arguments).ok()
    })
}

impl Accepts {
    pub fn of(program: &Program) -> Self {
        let with_arguments = |arguments: Value| {
            let mut call = call(arguments);
            [None, Some(Value::Null), Some("".into())].into_iter().find_map(|content| {
                content.into_iter().for_each(|content| call["content"] = content);
                render(program, &[turn("user", QUESTION), call.clone()], false)
            })
        };
        let text = format!("{{\"a\":  {OTHER}}}");
        let takes_parts = |role: &&str| {
            [Value::from, parts].into_iter().any(|form: fn(&'static str) -> Value| {
                let mut messages = match *role {
                    "user" => vec![],
                    "assistant" => vec![turn("user", form(QUESTION))],
                    "tool" => vec![turn("user", form(QUESTION)), call(json!({}))],
                    _ => vec![turn("user", form(QUESTION))],
                };
                let mut own = turn(role, parts(OTHER));
                own["tool_call_id"] = CALL_ID.into();
                let is_first = matches!(*role, "system" | "developer");
                messages.insert(if is_first { 0 } else { messages.len() }, own);
                // Others print the list itself, or nothing.
                let is_listed = |text: &str| text.contains("'text'") || text.contains("\"text\"");
                render(program, &messages, false)
                    .is_some_and(|it| it.contains(OTHER) && !is_listed(&it))
            })
        };
        let roles = ["system", "developer", "user", "assistant", "tool"];
        Self {
            parts: roles.into_iter().filter(takes_parts).collect(),
            arguments_as_text: with_arguments(text.as_str().into())
                .is_some_and(|it| it.contains(&text)),
            arguments_as_object: with_arguments(json!({"a": 1})).is_some(),
        }
    }

    /// Whether a user's turn is rendered if it has typed parts.
    pub fn takes_parts(&self) -> bool {
        self.parts.contains(&"user")
    }

    /// Gives `message` the forms that the template understands, where it does not have them.
    pub fn adapt(&self, message: &mut Value) -> Result<(), String> {
        let is_text = |parts: &Vec<Value>| parts.iter().all(|part| part["type"] == "text");
        if message["content"].as_array().is_some_and(is_text)
            && !self.parts.contains(&role_of(message))
        {
            message["content"] = text_of(message).into();
        }
        for arguments in functions_of(message).filter_map(|it| it.get_mut("arguments")) {
            match arguments {
                Value::String(_) if self.arguments_as_text => {}
                Value::String(text) if text.trim().is_empty() => *arguments = json!({}),
                Value::String(_) => *arguments = unpacked("a tool call's arguments", arguments)?,
                _ if self.arguments_as_text && !self.arguments_as_object => {
                    *arguments = arguments.to_string().into();
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Turns {
    /// Is `None` if the template does not show a plain answer after its question.
    pub fn of(program: &Program, tags: &Tags) -> Option<Self> {
        [Value::from, parts].into_iter().find_map(|form| Self::with_content_as(form, program, tags))
    }

    fn with_content_as(
        form: fn(&'static str) -> Value,
        program: &Program,
        tags: &Tags,
    ) -> Option<Self> {
        let chat = [("user", QUESTION), ("assistant", ANSWER), ("user", OTHER)];
        let chat = chat.map(|(role, text)| turn(role, form(text)));
        let after_answer = |count: usize| {
            let text = render(program, &chat[..count], false)?;
            Some(text.split_once(QUESTION)?.1.split_once(ANSWER)?.1.to_owned())
        };
        let last = after_answer(2)?;
        let last = last.trim_end();
        let between = after_answer(3).unwrap_or_else(|| last.to_owned());
        let before_eos = tags.eos.as_ref().and_then(|eos| last.strip_suffix(eos.as_str()));
        let is_closing = |it: &&str| !it.is_empty() && between.starts_with(it);
        let mut closings = [Some(last), before_eos.map(str::trim_end)].into_iter().flatten();
        let closing = closings.find(is_closing).unwrap_or_else(|| {
            let first_tag = tags.within(last).next();
            &last[..first_tag.map_or(tags.shared_start(last, &between), |tag| tag.end)]
        });
        let stop = match closing {
            "" => tags.next(&between).map(|tag| &between[tag]),
            _ => tags.within(closing).last().map(|tag| &closing[tag]),
        };
        let prompts = [false, true].map(|adds| render(program, &chat[..1], adds));
        Some(Self {
            has_generation_prompt: prompts[0] != prompts[1],
            closing: closing.to_owned(),
            trailer: last[closing.len()..].to_owned(),
            stop: stop.map(str::to_owned),
        })
    }
}
