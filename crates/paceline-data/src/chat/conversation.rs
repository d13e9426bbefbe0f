//! A conversation in the form that templates read, from the forms in which people store them.

use paceline_files::json;
use serde_json::{Map, Value, json};

/// Finding the answers renders each beginning of a chat, so its time grows with the square of this.
const MAX_MESSAGES: usize = 2000;
const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
/// The keys of a turn's reasoning. transformers copies the first that it finds to the first two.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// A conversation, as transformers' `apply_chat_template` takes it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    /// Objects with a `role`, and as a rule a `content`.
    pub messages: Vec<Value>,
    /// The JSON schemas of the tools that the assistant may call.
    pub tools: Option<Vec<Value>>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Chat {
    /// Adds a turn.
    pub fn push(&mut self, role: &str, text: &str) {
        self.messages.push(json!({"role": role, "content": text}));
    }

    /// A chat with no turns yet, but with the `tools` and `chat_template_kwargs` of `row`.
    pub(crate) fn with_tools_of(row: &Map<String, Value>) -> Result<Self, String> {
        let stated = |key| row.get(key).filter(|it| !is_blank(it)).map(|it| unpacked(key, it));
        let tools = match stated("tools").transpose()? {
            None | Some(Value::Null) => None,
            Some(Value::Array(tools)) if tools.is_empty() => None,
            Some(Value::Array(tools)) => {
                let tool = |it| object("a tool", it).map(Value::Object);
                Some(tools.iter().map(tool).collect::<Result<_, _>>()?)
            }
            Some(other) => return Err(wrong_type("\"tools\"", &other, "a list of JSON schemas")),
        };
        let variables = stated("chat_template_kwargs").transpose()?;
        let variables = variables.map(|it| object("chat_template_kwargs", &it)).transpose()?;
        Ok(Self { messages: Vec::new(), tools, variables: variables.unwrap_or_default() })
    }

    /// Refuses a chat that no template can be asked to render.
    pub(super) fn check(&self) -> Result<(), String> {
        match self.messages.len() {
            0 => Err("the chat has no messages; delete the row".to_owned()),
            count if count > MAX_MESSAGES => Err(format!(
                "the chat has {count} messages, and the limit is {MAX_MESSAGES}; split it"
            )),
            _ => Ok(()),
        }
    }
}

/// The messages in the row's `key`: a list of them, one alone, or either as a string of JSON.
pub(crate) fn messages_in(key: &str, value: &Value) -> Result<Vec<Value>, String> {
    let items = match unpacked(key, value)? {
        Value::Array(items) => items,
        one @ Value::Object(_) => vec![one],
        other => return Err(wrong_type(&format!("{key:?}"), &other, "a list of messages")),
    };
    let numbered = |(index, item)| {
        message(item).map_err(|cause| format!("message {} of {key:?}: {cause}", index + 1))
    };
    items.iter().enumerate().map(numbered).collect()
}

pub(crate) fn role_of(message: &Value) -> &str {
    message["role"].as_str().unwrap_or_default()
}

pub(crate) fn is_answer(message: &Value) -> bool {
    role_of(message) == "assistant"
}

/// A message's content as one text, whether it is a string or typed parts.
pub(crate) fn text_of(message: &Value) -> String {
    match &message["content"] {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        content => content.as_str().unwrap_or_default().to_owned(),
    }
}

/// The objects with `name` and `arguments` in a message's tool calls.
pub(super) fn functions_of(message: &mut Value) -> impl Iterator<Item = &mut Map<String, Value>> {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter_map(|call| match call.get("function").is_some() {
        true => call["function"].as_object_mut(),
        false => call.as_object_mut(),
    })
}

/// Whether a row's value stands for nothing, as an empty cell of a table does.
pub(crate) fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str().is_some_and(|it| it.trim().is_empty())
}

pub(crate) fn wrong_type(what: &str, value: &Value, expected: &str) -> String {
    let found = match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    };
    format!("{what} is {found}, and must be {expected}")
}

/// `value`, or what it holds if it is a string of JSON.
pub(crate) fn unpacked(what: &str, value: &Value) -> Result<Value, String> {
    let Value::String(text) = value else { return Ok(value.clone()) };
    json::parse(text).map_err(|cause| {
        let start: String = text.chars().take(30).collect();
        let cause = json::reason(&cause);
        format!(
            "{what} is a string that is not JSON ({cause}): {start:?}. Store it as a list or an \
             object, or in a table as the text that json.dumps gives"
        )
    })
}

/// An object without its nulls, which tables add for the keys that only other rows have.
fn object(what: &str, value: &Value) -> Result<Map<String, Value>, String> {
    match unpacked(what, value)? {
        Value::Object(map) => {
            Ok(map.into_iter().filter(|(_, it)| !it.is_null() && !json::is_nan(it)).collect())
        }
        other => Err(wrong_type(what, &other, "an object")),
    }
}

fn message(value: &Value) -> Result<Value, String> {
    let mut message = object("it", value)?;
    if !message.contains_key("role") {
        message = from_share_gpt(message)?;
    }
    let stated = message["role"].to_string();
    let role = match message["role"].as_str().unwrap_or_default().trim().to_lowercase().as_str() {
        "human" => "user",
        "gpt" | "chatgpt" | "model" => "assistant",
        "observation" | "function" | "function_response" => "tool",
        "function_call" => {
            let content = message.shift_remove("content").unwrap_or_default();
            message.insert("tool_calls".into(), unpacked("the function call", &content)?);
            "assistant"
        }
        name => ROLES.into_iter().find(|role| *role == name).ok_or_else(|| {
            format!("unknown role {stated}; use \"system\", \"user\", \"assistant\" or \"tool\"")
        })?,
    };
    message["role"] = role.into();
    // OpenAI's older name for a single call.
    let calls = message.get("tool_calls").or(message.get("function_call"));
    match calls.filter(|it| !is_blank(it)).map(tool_calls).transpose()? {
        Some(calls) if !calls.is_empty() => drop(message.insert("tool_calls".into(), calls.into())),
        _ => drop(message.shift_remove("tool_calls")),
    }
    if let Some(reasoning) = REASONING.into_iter().find_map(|key| message.get(key)).cloned() {
        message.entry(REASONING[1]).or_insert(reasoning.clone());
        message.insert(REASONING[0].into(), reasoning);
    }
    let says_more = ["tool_calls", REASONING[0]].into_iter().any(|key| message.contains_key(key));
    match message.get_mut("content") {
        Some(Value::String(_)) => {}
        Some(Value::Array(parts)) if role != "tool" || parts.iter().any(is_part) => {
            *parts = parts.iter().map(part).collect::<Result<_, _>>()?;
        }
        Some(_) if role == "tool" => {}
        Some(other) => return Err(wrong_type("its content", other, "a string or a list of parts")),
        None if says_more => {}
        None => return Err("it has no content; give it one, or delete it".to_owned()),
    }
    match message.get("weight") {
        Some(weight) if !matches!(weight.as_f64(), Some(0.0 | 1.0)) => {
            Err(format!("its weight is {weight}; use 1, or 0 for an answer not to be trained on"))
        }
        _ => Ok(message.into()),
    }
}

fn from_share_gpt(message: Map<String, Value>) -> Result<Map<String, Value>, String> {
    if !message.contains_key("from") {
        let keys: Vec<_> = message.keys().take(10).collect();
        return Err(format!(
            "it has the keys {keys:?}; give it \"role\" and \"content\", or \"from\" and \"value\""
        ));
    }
    let renamed = |(key, value): (String, Value)| match key.as_str() {
        "from" => ("role".to_owned(), value),
        "value" => ("content".to_owned(), value),
        _ => (key, value),
    };
    Ok(message.into_iter().map(renamed).collect())
}

/// The calls in `value`, each in OpenAI's form, which every template reads.
fn tool_calls(value: &Value) -> Result<Vec<Value>, String> {
    let call = |value: &Value| {
        let mut call = object("a tool call", value)?;
        if !call.contains_key("function") {
            let own = ["name", "arguments"].map(|key| Some((key, call.shift_remove(key)?)));
            call.insert("function".into(), Value::from_iter(own.into_iter().flatten()));
        }
        let mut function = object("a tool call's function", &call["function"])?;
        if !function.get("name").is_some_and(Value::is_string) {
            return Err("a tool call has no name; give it \"name\" and \"arguments\"".to_owned());
        }
        function.entry("arguments").or_insert(json!({}));
        call["function"] = function.into();
        call.entry("type").or_insert("function".into());
        Ok(call.into())
    };
    match unpacked("tool_calls", value)? {
        Value::Null => Ok(Vec::new()),
        Value::Array(calls) => calls.iter().map(call).collect(),
        one => Ok(vec![call(&one)?]),
    }
}

/// Whether an item of a tool's result is a typed part, and not the result's own data.
fn is_part(value: &Value) -> bool {
    let kinds = ["text", "image", "image_url", "audio", "input_audio", "video"];
    value["type"].as_str().is_some_and(|kind| kinds.contains(&kind))
}

fn part(value: &Value) -> Result<Value, String> {
    if let Value::String(text) = value {
        return Ok(json!({"type": "text", "text": text}));
    }
    let part = object("a part of its content", value)?;
    match (part.get("type").and_then(Value::as_str), part.get("text")) {
        (None | Some("text" | "input_text" | "output_text"), Some(text @ Value::String(_))) => {
            Ok(json!({"type": "text", "text": text}))
        }
        (None | Some("text"), _) => Err("a part of its content has no \"text\"".to_owned()),
        (Some(kind), _) => Err(format!(
            "its content has a part of type {kind:?}, and only text can be trained on; take out \
             such rows. Reasoning goes in \"reasoning_content\", and calls in \"tool_calls\""
        )),
    }
}
