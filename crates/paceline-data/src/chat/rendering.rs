//! One chat's text, with the place of each message in it.

use std::ops::Range;

use minijinja::Value as Variable;
use serde_json::Value;

use super::conversation::{Chat, is_answer, role_of};
use super::jinja::{Arguments, Program};
use super::marks::{Mark, Marked, Marker};
use super::probe::Accepts;
use super::python::value_of;

/// A chat in the form that its template takes, and its text.
pub(super) struct Prepared<'a> {
    program: &'a Program,
    variables: Vec<(&'a str, Variable)>,
    pub messages: Vec<Value>,
    pub text: String,
}

impl<'a> Prepared<'a> {
    /// The error is the template's, or else one of `chat` itself.
    pub fn new(
        program: &'a Program,
        accepts: &Accepts,
        chat: &'a Chat,
        add_generation_prompt: bool,
        explain: impl Fn(String) -> String,
    ) -> Result<Self, String> {
        chat.check()?;
        let mut messages = chat.messages.clone();
        messages.iter_mut().try_for_each(|message| accepts.adapt(message))?;
        let tools = chat.tools.iter().map(|tools| ("tools", tools.iter().map(value_of).collect()));
        let own = chat.variables.iter().map(|(name, it)| (name.as_str(), value_of(it)));
        let variables = own.chain(tools).collect();
        let mut prepared = Self { program, variables, messages, text: String::new() };
        let lacks_content = |index: &usize| chat.messages[*index].get("content").is_none();
        let without: Vec<usize> = (0..chat.messages.len()).filter(lacks_content).collect();
        let render =
            |it: &Self| it.render(&variables_of(&it.messages), add_generation_prompt, None);
        let mut text = render(&prepared);
        // Templates differ in how a turn that only calls a tool must say that it has no content.
        for content in [Value::Null, "".into()] {
            if text.is_err() && !without.is_empty() {
                without.iter().for_each(|&it| prepared.messages[it]["content"] = content.clone());
                text = render(&prepared).or(text);
            }
        }
        prepared.text = text.map_err(explain)?;
        Ok(prepared)
    }

    fn render(
        &self,
        messages: &[Variable],
        add_generation_prompt: bool,
        brackets: Option<[String; 2]>,
    ) -> Result<String, String> {
        let variables = &self.variables;
        self.program.render(Arguments { messages, variables, add_generation_prompt, brackets })
    }
}

fn variables_of(messages: &[Value]) -> Vec<Variable> {
    messages.iter().map(value_of).collect()
}

/// A prepared chat with as many marks as leave its text unchanged.
pub(super) struct Rendering<'a> {
    pub prepared: Prepared<'a>,
    pub marker: Marker,
    /// The marks that were put in. One that `whole` lacks is in something that the template drops.
    put: Vec<Mark>,
    /// The messages with those marks.
    pub marked: Vec<Variable>,
    pub whole: Marked,
}

impl<'a> Rendering<'a> {
    pub fn new(prepared: Prepared<'a>) -> Result<Self, String> {
        let stored = serde_json::to_string(&prepared.messages).unwrap_or_default();
        let marker = Marker::absent_from(&[&prepared.text, &stored])
            .ok_or("the chat holds every noncharacter of Unicode; take them out")?;
        let whole = Marked { text: prepared.text.clone(), marks: Vec::new() };
        let marked = variables_of(&prepared.messages);
        let indices = 0..marked.len();
        let mut rendering = Self { prepared, marker, put: Vec::new(), marked, whole };
        let marks = [Mark::Content, Mark::Call, Mark::LastCall]
            .into_iter()
            .flat_map(|it| indices.clone().map(it));
        let has_place = |mark: &Mark| {
            let message = mark.message().map(|index| &rendering.prepared.messages[index]);
            message.is_some_and(|message| marker.put(*mark, &mut message.clone()))
        };
        let marks: Vec<Mark> = marks.filter(has_place).collect();
        rendering.add(&marks);
        Ok(rendering)
    }

    /// Adds all of `marks` if that leaves the text as it is, and else tries each half.
    fn add(&mut self, marks: &[Mark]) {
        let (put, mut messages) = ([&self.put, marks].concat(), self.prepared.messages.clone());
        for &mark in &put {
            mark.message().map(|index| self.marker.put(mark, &mut messages[index]));
        }
        let marked = variables_of(&messages);
        match self.render(&marked, false) {
            Ok(whole) if whole.text == self.whole.text => {
                (self.put, self.marked, self.whole) = (put, marked, whole);
            }
            _ if marks.len() > 1 => {
                marks.chunks(marks.len().div_ceil(2)).for_each(|it| self.add(it))
            }
            _ => {}
        }
    }

    /// Renders other messages, with the chat's tools and variables.
    pub fn render(&self, messages: &[Variable], prompts: bool) -> Result<Marked, String> {
        self.prepared.render(messages, prompts, None).map(|text| self.marker.read(&text))
    }

    /// Whether the template drops what `mark` stands in.
    pub fn drops(&self, mark: Mark) -> bool {
        self.put.contains(&mark) && self.whole.offset_of(mark).is_none()
    }

    /// What the template drops of the chat, if anything, such as "a system turn".
    pub fn dropped(&self) -> Option<String> {
        self.put.iter().filter(|mark| self.drops(**mark)).find_map(|&mark| {
            let message = &self.prepared.messages[mark.message()?];
            match mark {
                Mark::Call(_) | Mark::LastCall(_) => Some("a tool call".to_owned()),
                // Templates take the text beside a call for reasoning, and drop that by design.
                _ if message.get("tool_calls").is_some() => None,
                _ => Some(format!("a turn of the role {:?}", role_of(message))),
            }
        })
    }

    /// What the `generation` blocks hold, each with the assistant's message that it belongs to.
    pub fn blocks(&self) -> Result<Vec<(usize, Range<usize>)>, String> {
        let brackets = [Mark::BlockStart, Mark::BlockEnd].map(|mark| self.marker.spell(mark));
        let rendered = self.prepared.render(&self.marked, false, Some(brackets))?;
        let Marked { text, marks } = self.marker.read(&rendered);
        if text != self.whole.text {
            return Err("it alters the text of a generation block after the block".to_owned());
        }
        let messages = &self.prepared.messages;
        let answers: Vec<usize> =
            (0..messages.len()).filter(|&it| is_answer(&messages[it])).collect();
        // Each block, with the last message that was seen by its end, and where.
        let (mut blocks, mut starts, mut seen) = (Vec::new(), Vec::new(), None);
        for (mark, offset) in marks {
            match mark {
                Mark::BlockStart => starts.push(offset),
                Mark::BlockEnd => blocks.extend(starts.pop().map(|start| (seen, start..offset))),
                _ => seen = mark.message().map(|message| (message, offset)),
            }
        }
        blocks.retain(|(_, range)| !range.is_empty());
        let is_one_each = blocks.len() == answers.len();
        let mut owned: Vec<(usize, Range<usize>)> = Vec::new();
        for (seen, range) in blocks {
            let held = seen.filter(|(message, at)| *at > range.start && answers.contains(message));
            let counted = answers.get(owned.len()).copied().filter(|_| is_one_each);
            let goes_on = |(_, last): &&(usize, Range<usize>)| {
                text.get(last.end..range.start).is_some_and(|between| between.trim().is_empty())
            };
            let continued = owned.last().filter(goes_on).map(|(owner, _)| *owner);
            let passed = seen.map(|it| it.0).max(owned.last().map(|it| it.0));
            let next = answers.iter().find(|&&it| Some(it) > passed).or(answers.last()).copied();
            let owner = held.map(|it| it.0).or(counted).or(continued).or(next);
            owned.extend(owner.map(|owner| (owner, range)));
        }
        Ok(owned)
    }
}
