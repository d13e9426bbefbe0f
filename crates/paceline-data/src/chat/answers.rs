//! Finds the assistant's turns in the text of a template that has no `generation` blocks.
//!
//! An answer is what the model would generate: it begins after the generation prompt for the turns
//! before it, and ends where the chat that stops with it ends. The texts of those shorter chats need
//! not be beginnings of the whole, since templates drop earlier reasoning and move system turns. So
//! each is compared with the whole only from the last mark that both have.

use std::cell::Cell;
use std::ops::Range;

use serde_json::{Value, json};

use super::conversation::{role_of, text_of};
use super::marks::{Mark, Marked};
use super::probe::Turns;
use super::python::{is_space, value_of};
use super::rendering::Rendering;
use super::tags::Tags;

/// Finds the answers of one chat.
pub(super) struct Finder<'a> {
    pub rendering: &'a Rendering<'a>,
    pub turns: &'a Turns,
    pub tags: &'a Tags,
    /// Whether some answer's reasoning was left out, since the generation prompt allows none.
    pub skips_reasoning: Cell<bool>,
}

impl Finder<'_> {
    /// The text of the assistant's message `index`, which is in two pieces if a template puts the
    /// results of its calls inside it.
    pub fn answer(&self, index: usize) -> Result<Vec<Range<usize>>, String> {
        let Rendering { whole, marked, .. } = self.rendering;
        let (content, call) = (Mark::Content(index), Mark::Call(index));
        if self.rendering.drops(content) && whole.offset_of(call).is_none() {
            return Err("it leaves out the content".to_owned());
        }
        let start = self.past_empty_reasoning(self.start(index)?);
        let is_foreign = |mark: Mark| mark.message() != Some(index);
        let has_foreign = |range: &Range<usize>| {
            let is_inside = |offset: usize| range.start < offset && offset <= range.end;
            whole.marks.iter().any(|&(mark, offset)| is_foreign(mark) && is_inside(offset))
        };
        let pieces = match (whole.offset_of(call), whole.offset_of(content)) {
            (Some(call), Some(content)) if has_foreign(&(call..content)) => {
                self.around_results(index, start, content)?
            }
            _ => Vec::from_iter(Some(start..self.end(index, start, &marked[..=index])?)),
        };
        let is_held = |offset: usize| pieces.iter().any(|it| it.start < offset && offset <= it.end);
        let is_right = whole.marks.iter().all(|&(mark, at)| is_foreign(mark) != is_held(at));
        match is_right && pieces.iter().all(|it| it.start <= it.end) {
            true => Ok(pieces),
            false => Err("it does not keep that turn's text together, after its header".to_owned()),
        }
    }

    fn message(&self, index: usize) -> &Value {
        &self.rendering.prepared.messages[index]
    }

    /// Where `other` meets the whole text, and the rest of each from there.
    fn align<'b>(&'b self, other: &'b Marked) -> (usize, &'b str, &'b str) {
        let whole = &self.rendering.whole;
        let (here, there) = whole.meets(other);
        (here, &whole.text[here..], &other.text[there..])
    }

    /// The line ends inside empty reasoning are one token, which the generation prompt has begun.
    fn past_empty_reasoning(&self, start: usize) -> usize {
        let (before, after) = self.rendering.whole.text.split_at(start);
        let rest = after.trim_start_matches('\n');
        let closes = rest.starts_with("</") && self.tags.is_reasoning(rest);
        if before.ends_with('\n') && closes { start + after.len() - rest.len() } else { start }
    }

    fn start(&self, index: usize) -> Result<usize, String> {
        let before = &self.rendering.marked[..index];
        let prompt = self.rendering.render(before, true).ok().filter(|_| index > 0);
        let after_prompt = prompt.as_ref().and_then(|prompt| {
            let (at, text, rest) = self.align(prompt);
            text.starts_with(rest).then_some(at + rest.len())
        });
        if let Some(start) = after_prompt
            && self.turns.has_generation_prompt
            && role_of(self.message(index - 1)) == "user"
        {
            return Ok(start);
        }
        let history = self.rendering.render(before, false).ok().filter(|_| index > 0);
        let is_prompted = prompt.as_ref().map(|it| &it.text) != history.as_ref().map(|it| &it.text);
        if let Some(start) = after_prompt.filter(|_| is_prompted) {
            return Ok(start);
        }
        let after_header = self.past_question(index, self.after_header(index, history.as_ref())?);
        if let Some(start) =
            prompt.and_then(|it| self.past_reasoning(index, after_header, &it.text))
        {
            self.skips_reasoning.set(true);
            return Ok(start);
        }
        // White space alone is no header: the model must generate it.
        let is_blank = |start: &usize| {
            let between = self.rendering.whole.text.get(*start..after_header);
            between.is_none_or(|it| it.trim().is_empty())
        };
        Ok(after_prompt.filter(is_blank).unwrap_or(after_header))
    }

    /// The end of the header that a plain answer gets in this place. It serves if there is no
    /// generation prompt, or if that goes on to open reasoning which this answer lacks.
    fn after_header(&self, index: usize, history: Option<&Marked>) -> Result<usize, String> {
        let Rendering { marker, marked, .. } = self.rendering;
        let mark = Mark::Content(marked.len());
        let content = match self.message(index)["content"].is_array() {
            true => json!([{"type": "text", "text": marker.spell(mark)}]),
            false => marker.spell(mark).into(),
        };
        let plain = value_of(&json!({"role": "assistant", "content": content}));
        let mut plain = self.rendering.render(&[&marked[..index], &[plain]].concat(), false)?;
        let end = plain.offset_of(mark).ok_or("it leaves out the content")?;
        plain.text.truncate(end);
        plain.marks.retain(|(_, offset)| *offset <= end);
        let (at, text, lead) = self.align(&plain);
        let history = history.map_or(0, |it| self.tags.shared_start(lead, self.align(it).2));
        let header = self.tags.reasoning(&lead[history..]).map_or(lead.len(), |it| history + it);
        let shared = self.tags.shared_start(&lead[..header], text);
        // It may end early, as where a call names its tool in the header, but must have begun.
        match shared == header || shared > history {
            true => Ok(at + shared),
            false => Err("the text before that turn changes with the turns after it".to_owned()),
        }
    }

    /// The end of the reasoning at `start`, if `prompt` closes the reasoning itself, so that the
    /// model never generates any.
    fn past_reasoning(&self, index: usize, start: usize, prompt: &str) -> Option<usize> {
        let whole = &self.rendering.whole;
        let (closing, text) = (&prompt[prompt.rfind("</")?..], &whole.text[start..]);
        let is_closed = self.tags.is_reasoning(closing)
            && self.tags.next(closing)?.end == closing.trim_end().len();
        let opens = !text.starts_with("</") && self.tags.is_reasoning(text);
        let end = start + text.find(closing).filter(|_| is_closed && opens)? + closing.len();
        let (_, own) = whole.marks.iter().find(|(mark, _)| mark.message() == Some(index))?;
        (end < *own).then_some(end)
    }

    /// A tag of reasoning that follows a question even if no answer does is a part of the header.
    fn past_question(&self, index: usize, start: usize) -> usize {
        let Rendering { whole, marked, .. } = self.rendering;
        let end = self.through_tag(start).filter(|_| self.tags.is_reasoning(&whole.text[start..]));
        // DeepSeek's templates close a question only before an answer or a reminder.
        let sequels = [&["user"][..], &["system"], &["latest_reminder", "user"]];
        let reached = sequels.into_iter().filter_map(|roles| {
            let next = roles.iter().map(|role| value_of(&json!({"role": role, "content": "?"})));
            let messages: Vec<_> = marked[..index].iter().cloned().chain(next).collect();
            let other = self.rendering.render(&messages, false).ok()?;
            let (at, text, rest) = self.align(&other);
            Some(at + self.tags.shared_start(text, rest))
        });
        end.filter(|&end| reached.max() >= Some(end)).unwrap_or(start)
    }

    /// The end of the message `index`, which is the last of `messages` and begins at `start`.
    fn end(
        &self,
        index: usize,
        start: usize,
        messages: &[minijinja::Value],
    ) -> Result<usize, String> {
        let Rendering { whole, marked, .. } = self.rendering;
        let is_last = index + 1 == marked.len();
        let shorter = (!is_last).then(|| self.rendering.render(messages, false)).transpose()?;
        let (at, text, rest) = self.align(shorter.as_ref().unwrap_or(whole));
        let turn = rest.trim_end();
        let turn = turn.strip_suffix(&self.turns.trailer).unwrap_or(turn).trim_end();
        let end = match text.starts_with(turn) {
            true if self.turns.closing.is_empty() => {
                let blank = self.tags.shared_start(&rest[turn.len()..], &text[turn.len()..]);
                self.through_tag(at + turn.len()).or(Some(at + turn.len() + blank))
            }
            true => Some(at + turn.len()),
            // An earlier turn may end with another tag than the last one does, or with none.
            false => match self.tags.within(turn).last().map(|tag| turn[..tag.start].trim_end()) {
                Some(open) if text.starts_with(open) => {
                    self.through_tag(at + open.len()).or(Some(at + open.len()))
                }
                _ if at <= start => self.through_closing(start),
                _ => None,
            },
        };
        let end = end.ok_or("the end of that turn changes with the turns after it")?;
        // Some templates put the EOS after the last turn's own end.
        let after = whole.text[end..].trim_end();
        let has_eos = is_last && Some(after.trim_start()) == self.tags.eos.as_deref();
        Ok(if has_eos { end + after.len() } else { end })
    }

    /// The end of the tag that is next at `offset`.
    fn through_tag(&self, offset: usize) -> Option<usize> {
        Some(offset + self.tags.next(&self.rendering.whole.text[offset..])?.end)
    }

    /// The end of an answer's usual closing, if that is next at `offset`.
    fn through_closing(&self, offset: usize) -> Option<usize> {
        let text = &self.rendering.whole.text;
        match self.turns.closing.trim_start() {
            "" => self.through_tag(offset),
            closing => Some(text.len() - text[offset..].trim_start().strip_prefix(closing)?.len()),
        }
    }

    /// The calls of a message, and its content, which ends at `content_end` after their results.
    fn around_results(
        &self,
        index: usize,
        start: usize,
        content_end: usize,
    ) -> Result<Vec<Range<usize>>, String> {
        let Rendering { whole, marked, marker, .. } = self.rendering;
        let mut calls = self.message(index).clone();
        calls["content"] = "".into();
        marker.put(Mark::Call(index), &mut calls);
        let calls_end =
            self.end(index, start, &[&marked[..index], &[value_of(&calls)]].concat())?;
        let content = text_of(self.message(index));
        let before = whole.text[..content_end].strip_suffix(content.trim_matches(is_space));
        let before = before.ok_or("it alters the content, and puts it after the tools' results")?;
        let end = self.through_closing(content_end).unwrap_or(content_end);
        Ok(vec![start..calls_end, before.len()..end])
    }
}
