//! Runs one Jinja template as transformers does, under limits, and with no way to read a file.

use std::fmt::Write;
use std::io;

use chrono::{DateTime, Local};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;
use serde_json::{Map, Value as Json};

use super::python::{self, Exponential, invalid, is_space};
use super::rewrite::{GENERATION, SHALLOW, rewritten};

/// Instructions in one rendering. Each 64 bytes that the template makes count as one more.
const MAX_STEPS: u64 = 10_000_000;
/// In minijinja's units, of which a call of a macro takes about six.
const MAX_RECURSION: usize = 200;
const MAX_OUTPUT_BYTES: usize = 32 << 20;
const MAX_SOURCE_BYTES: usize = 1 << 20;

const NAME: &str = "chat";
/// The variable with the two texts that go around each such block.
const BRACKETS: &str = "__brackets";

/// A compiled template.
pub(super) struct Program {
    environment: Environment<'static>,
    /// Whether it has `generation` blocks.
    pub has_blocks: bool,
}

/// What a template is given, beside the tokenizer's special tokens.
#[derive(Clone)]
pub(super) struct Arguments<'a> {
    pub messages: &'a [Value],
    /// `tools`, and the row's own variables.
    pub variables: &'a [(&'a str, Value)],
    pub add_generation_prompt: bool,
    /// What goes before and after each `generation` block.
    pub brackets: Option<[String; 2]>,
}

impl Program {
    /// `now` is the time that `strftime_now` tells.
    pub fn new(
        source: &str,
        special_tokens: &Map<String, Json>,
        now: DateTime<Local>,
    ) -> Result<Self, String> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("it is longer than the limit of {} MiB", MAX_SOURCE_BYTES >> 20));
        }
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let syntax = syntax.map_err(explain)?;
        // Jinja reads every line end as LF.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let (source, has_blocks) = rewritten(&source, &syntax).map_err(explain)?;
        let mut environment = python_like();
        environment.set_syntax(syntax);
        environment.set_debug(false);
        environment.set_fuel(Some(MAX_STEPS));
        environment.set_recursion_limit(MAX_RECURSION);
        environment.add_function(GENERATION, generation);
        environment.add_function(SHALLOW, |state: &State, value: Value| {
            check_depth(state, &value, 0).map(|()| value)
        });
        environment.add_function("raise_exception", |cause: Value| -> Result<Value, Error> {
            Err(invalid(cause.to_string()))
        });
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            let written = write!(text, "{}", now.format(format));
            written.map(|()| text).map_err(|_| invalid(format!("{format:?} is no format of time")))
        });
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), python::value_of(token));
        }
        for name in ["tools", "documents"] {
            environment.add_global(name, ());
        }
        environment.add_template_owned(NAME, source).map_err(explain)?;
        Ok(Self { environment, has_blocks })
    }

    /// The same with few steps, for chats of a few words. A template that never ends fails on those
    /// as quickly as on the user's.
    pub fn for_probes(&self) -> Self {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(MAX_STEPS / 200));
        Self { environment, has_blocks: self.has_blocks }
    }

    pub fn render(&self, arguments: Arguments) -> Result<String, String> {
        let own = [
            ("messages", Value::from(arguments.messages)),
            ("add_generation_prompt", arguments.add_generation_prompt.into()),
            (BRACKETS, arguments.brackets.map(Value::from_iter).into()),
        ];
        let context = Value::from_pairs(arguments.variables.iter().cloned().chain(own));
        let template = self.environment.get_template(NAME).map_err(explain)?;
        let mut output = Bounded(Vec::new());
        template.render_captured_to(context, &mut output).map_err(explain)?;
        String::from_utf8(output.0).map_err(|cause| cause.to_string())
    }
}

/// An environment in which what differs between minijinja and Jinja is as in Jinja.
fn python_like() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.remove_global("debug");
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&python::to_str(value))?));
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        match (value.as_str(), method, arguments) {
            (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
            (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
            (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
            _ => pycompat::unknown_method_callback(state, value, method, arguments),
        }
    });
    environment.add_filter("tojson", python::tojson);
    environment.add_filter("string", |value: &Value| python::to_str(value));
    environment.add_filter("trim", |value: &Value, characters: Option<&str>| {
        let goes = |it| characters.map_or(is_space(it), |characters| characters.contains(it));
        python::to_str(value).trim_matches(goes).to_owned()
    });
    for name in ["sequence", "iterable"] {
        environment.add_test(name, |value: &Value| {
            use ValueKind::{Iterable, Map, Seq, String, Undefined};
            matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
        });
    }
    let is_exponential = |value: &Value| value.downcast_object_ref::<Exponential>().is_some();
    environment.add_test("number", move |value: &Value| {
        is_exponential(value) || minijinja::tests::is_number(value)
    });
    environment.add_test("float", move |value: &Value| {
        is_exponential(value) || minijinja::tests::is_float(value)
    });
    environment
}

/// Refuses a value that is nested too deep.
fn check_depth(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    if value.as_object().is_none() || value.len().is_none() {
        return Ok(());
    }
    python::enter(state, depth)?;
    let is_map = value.kind() == ValueKind::Map;
    value.try_iter()?.try_for_each(|item| match is_map {
        true => check_depth(state, &value.get_item(&item)?, depth + 1),
        false => check_depth(state, &item, depth + 1),
    })
}

fn generation(state: &mut State, options: Kwargs) -> Result<Value, Error> {
    let body = options.get::<Value>("caller")?.call(state, &[])?;
    let Some(brackets) = state.lookup(BRACKETS).filter(Value::is_true) else { return Ok(body) };
    Ok(format!("{}{body}{}", brackets.get_item_by_index(0)?, brackets.get_item_by_index(1)?).into())
}

/// The cause of `error` and its line, in a user's words.
fn explain(error: Error) -> String {
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => format!("it passes the limit of {MAX_STEPS} steps"),
        (ErrorKind::WriteFailure, _) => {
            format!("its text passes the limit of {} MiB", MAX_OUTPUT_BYTES >> 20)
        }
        (ErrorKind::TemplateNotFound | ErrorKind::BadInclude, _) => {
            "it includes another file, and a chat template may read none".to_owned()
        }
        (ErrorKind::InvalidOperation, Some(detail)) => detail.chars().take(500).collect(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    match error.line() {
        Some(line) => format!("{} (its line {line})", cause.trim_end_matches('.')),
        None => cause,
    }
}

/// Output up to the limit.
struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
