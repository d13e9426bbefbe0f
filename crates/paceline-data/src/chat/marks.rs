//! Marks that go through a template with the messages, and show where each one lands in the text.
//!
//! A mark is a number between two copies of a character that the chat does not hold. It is trusted
//! only if the text without the marks is exactly the text of the unmarked chat.

use std::collections::HashSet;

use serde_json::Value;

use super::conversation::functions_of;
use super::python::is_space;

/// What a mark stands at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Mark {
    /// The last visible character of this message's content.
    Content(usize),
    /// The end of the name in this message's first tool call.
    Call(usize),
    /// The same in the last of several.
    LastCall(usize),
    BlockStart,
    BlockEnd,
}

impl Mark {
    /// The message that it is in.
    pub fn message(self) -> Option<usize> {
        match self {
            Self::Content(index) | Self::Call(index) | Self::LastCall(index) => Some(index),
            Self::BlockStart | Self::BlockEnd => None,
        }
    }
}

/// Writes marks and reads them back.
#[derive(Clone, Copy)]
pub(super) struct Marker(char);

/// A rendering without its marks, and where they stood.
pub(super) struct Marked {
    pub text: String,
    /// In the order of their offsets. A message that is rendered twice has only its first.
    pub marks: Vec<(Mark, usize)>,
}

impl Marker {
    /// One whose character is in none of `texts`.
    pub fn absent_from(texts: &[&str]) -> Option<Self> {
        // Unicode keeps these for a program's own use.
        let mut characters = ('\u{fdd0}'..='\u{fdef}').chain('\u{f0000}'..='\u{f00ff}');
        characters.find(|&it| !texts.iter().any(|text| text.contains(it))).map(Self)
    }

    pub fn spell(self, mark: Mark) -> String {
        let number = match mark {
            Mark::BlockStart => 0,
            Mark::BlockEnd => 1,
            Mark::Content(index) => 3 + 3 * index,
            Mark::Call(index) => 4 + 3 * index,
            Mark::LastCall(index) => 5 + 3 * index,
        };
        format!("{0}{number}{0}", self.0)
    }

    /// Puts `mark` into `message`. Returns whether that has a place for it.
    pub fn put(self, mark: Mark, message: &mut Value) -> bool {
        let place = match mark {
            Mark::Call(_) => functions_of(message).next().and_then(|it| it.get_mut("name")),
            Mark::LastCall(_) => {
                functions_of(message).skip(1).last().and_then(|it| it.get_mut("name"))
            }
            _ => match message.get_mut("content") {
                Some(Value::Array(parts)) => {
                    let mut texts = parts.iter_mut().filter_map(|part| part.get_mut("text"));
                    texts.rfind(|text| text.as_str().is_some_and(|it| !it.trim().is_empty()))
                }
                content => content,
            },
        };
        let Some(Value::String(text)) = place else { return false };
        // A template may ask whether a text is empty, and may trim it.
        let end = text.trim_end_matches(is_space).len();
        if end > 0 {
            text.insert_str(end, &self.spell(mark));
        }
        end > 0
    }

    pub fn read(self, rendered: &str) -> Marked {
        let mut marked = Marked { text: String::new(), marks: Vec::new() };
        let mut seen = HashSet::new();
        for (index, piece) in rendered.split(self.0).enumerate() {
            let mark = match piece.parse::<usize>().ok().filter(|_| index % 2 == 1) {
                Some(0) => Mark::BlockStart,
                Some(1) => Mark::BlockEnd,
                Some(number @ 3..) => {
                    [Mark::Content, Mark::Call, Mark::LastCall][number % 3](number / 3 - 1)
                }
                _ => {
                    marked.text.push_str(piece);
                    continue;
                }
            };
            if mark.message().is_none() || seen.insert(mark) {
                marked.marks.push((mark, marked.text.len()));
            }
        }
        marked
    }
}

impl Marked {
    pub fn offset_of(&self, mark: Mark) -> Option<usize> {
        self.marks.iter().find(|(it, _)| *it == mark).map(|(_, offset)| *offset)
    }

    /// The last mark that `other` has too, as its offsets here and there, or else both starts.
    pub fn meets(&self, other: &Self) -> (usize, usize) {
        let shared = |&(mark, there): &(Mark, usize)| Some((self.offset_of(mark)?, there));
        other.marks.iter().rev().find_map(shared).unwrap_or_default()
    }
}
