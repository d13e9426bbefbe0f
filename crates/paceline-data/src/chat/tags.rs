//! The markup of a rendered chat, such as `<|im_end|>`, `</s>` and `[/INST]`.
//!
//! A tag is known by its shape too, since not every tokenizer has a token for each.

use std::ops::Range;

const LONGEST_TAG: usize = 64;

/// Finds tags.
pub(super) struct Tags {
    /// The tokenizer's added tokens that the template may write, longest first.
    pub known: Vec<String>,
    /// The tokenizer's EOS.
    pub eos: Option<String>,
}

impl Tags {
    /// The length of the tag with which `text` begins.
    fn at_start(&self, text: &str) -> Option<usize> {
        if let Some(token) = self.known.iter().find(|token| text.starts_with(token.as_str())) {
            return Some(token.len());
        }
        let (close, is_inside): (char, fn(char) -> bool) = match text.chars().next()? {
            '<' => ('>', |it| !it.is_whitespace() && !matches!(it, '<' | '>')),
            '[' => (']', |it| it.is_ascii_uppercase() || matches!(it, '/' | '_')),
            _ => return None,
        };
        let (end, last) =
            text.char_indices().take(LONGEST_TAG).skip(1).find(|it| !is_inside(it.1))?;
        (last == close && end > 1).then_some(end + 1)
    }

    /// The tags of `text`, in order.
    pub fn within(&self, text: &str) -> impl Iterator<Item = Range<usize>> {
        let mut passed = 0;
        text.char_indices().filter_map(move |(start, _)| {
            passed = start + (start >= passed).then(|| self.at_start(&text[start..]))??;
            Some(start..passed)
        })
    }

    /// The tag that is next in `text`, but for white space.
    pub fn next(&self, text: &str) -> Option<Range<usize>> {
        let start = text.len() - text.trim_start().len();
        Some(start..start + self.at_start(&text[start..])?)
    }

    /// Whether `text` begins with a tag that opens or closes a model's reasoning.
    pub fn is_reasoning(&self, text: &str) -> bool {
        let Some(length) = self.at_start(text) else { return false };
        let tag = text[..length].to_lowercase();
        // A channel's name follows its tag.
        let is_channel = tag.contains("channel") && text[length..].starts_with("thought");
        is_channel || ["think", "thought", "reason"].iter().any(|word| tag.contains(word))
    }

    /// Where the first such tag begins.
    pub fn reasoning(&self, text: &str) -> Option<usize> {
        self.within(text).map(|tag| tag.start).find(|&start| self.is_reasoning(&text[start..]))
    }

    /// The length of the start that two texts share, short of a tag that they share only in part.
    pub fn shared_start(&self, first: &str, second: &str) -> usize {
        let length = shared_start(first, second);
        let near = first[..length].char_indices().rev().take(LONGEST_TAG).map(|(start, _)| start);
        let is_cut = |&start: &usize| {
            let tag = |text: &str| self.at_start(&text[start..]);
            [tag(first), tag(second)].into_iter().flatten().any(|tag| start + tag > length)
        };
        near.filter(is_cut).last().unwrap_or(length)
    }
}

/// The length of the start that two texts share.
pub(crate) fn shared_start(first: &str, second: &str) -> usize {
    let same = first.chars().zip(second.chars()).take_while(|(a, b)| a == b);
    same.map(|(it, _)| it.len_utf8()).sum()
}
