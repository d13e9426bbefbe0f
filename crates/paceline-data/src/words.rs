//! Remembers the ids of words, for tokenizers that are known to encode each word alone.
//!
//! Nearly all of the library's time goes into cutting text up, before its own cache is asked.
//! The patterns of GPT-2, Llama 3 and Qwen never match a visible character together with a space
//! after it, and never look back. So the text between two such places has the same ids anywhere.

use std::collections::HashMap;

use paceline_files::Result;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior};

use super::Tokenizer;

/// These two keep a thread's table under about 20 MiB.
const MAX_WORDS: usize = 100_000;
const MAX_WORD_BYTES: usize = 40;

/// Llama 3's and Qwen's, which differ only in how many digits go together.
pub(super) const PATTERNS: [&str; 2] = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

/// One thread's way to [`Tokenizer::encode`], with the same results.
pub(super) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    /// `None` if words are not known to be independent.
    known: Option<HashMap<Box<str>, Box<[u32]>>>,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        let by_word = tokenizer.library().is_some_and(encodes_words_alone);
        Self { tokenizer, known: by_word.then(HashMap::new) }
    }

    pub(super) fn encode(&mut self, text: &str) -> Result<Vec<u32>> {
        let Some(known) = &mut self.known else {
            return self.tokenizer.encode(text);
        };
        let (mut ids, mut start) = (Vec::new(), 0);
        for end in word_ends(text).chain([text.len()]) {
            let word = &text[start..end];
            start = end;
            if let Some(remembered) = known.get(word) {
                ids.extend_from_slice(remembered);
                continue;
            }
            let encoded = self.tokenizer.encode(word)?;
            ids.extend_from_slice(&encoded);
            if word.len() <= MAX_WORD_BYTES {
                if known.len() == MAX_WORDS {
                    known.clear();
                }
                known.insert(word.into(), encoded.into());
            }
        }
        Ok(ids)
    }
}

/// The offsets of the spaces that follow a visible character.
fn word_ends(text: &str) -> impl Iterator<Item = usize> {
    let after_visible = |&space: &usize| text[..space].ends_with(|c: char| !c.is_whitespace());
    (text.match_indices(' ').map(|(space, _)| space)).filter(after_visible)
}

fn encodes_words_alone(library: &tokenizers::Tokenizer) -> bool {
    use PreTokenizerWrapper::{ByteLevel, Digits, Split};

    let cuts_at_words = match steps(library) {
        [ByteLevel(level)] | [Digits(_), ByteLevel(level)] => level.use_regex,
        [Split(split), ByteLevel(_)] => {
            matches!(&split.pattern, SplitPattern::Regex(it) if PATTERNS.contains(&it.as_str()))
                && split.behavior == SplitDelimiterBehavior::Isolated
                && !split.invert
        }
        _ => false,
    };
    let mut added = (library.get_added_vocabulary().get_added_tokens_decoder()).values();
    cuts_at_words
        && matches!(library.get_normalizer(), None | Some(NormalizerWrapper::NFC(_)))
        && added.all(|token| !token.rstrip && word_ends(&token.content).next().is_none())
}

impl Tokenizer {
    /// Whether it cuts text up as Qwen's does.
    pub fn cuts_as_qwen(&self) -> bool {
        let steps = self.library().map(steps).unwrap_or_default();
        matches!(steps, [PreTokenizerWrapper::Split(split), _]
            if split.pattern == SplitPattern::Regex(PATTERNS[1].into()))
    }
}

fn steps(library: &tokenizers::Tokenizer) -> &[PreTokenizerWrapper] {
    match library.get_pre_tokenizer() {
        Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref(),
        Some(step) => std::slice::from_ref(step),
        None => &[],
    }
}
