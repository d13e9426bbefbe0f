//! What layers keep of a sequence's earlier tokens, for generating text.

use std::any::Any;
use std::fmt;

use crate::{Error, Result};

/// A key-value cache: what a model's layers keep of one sequence's tokens, so that later tokens
/// need not pass through them again. [`Context::continuing`](crate::Context::continuing) fills it.
#[derive(Default)]
pub struct Cache {
    len: usize,
    /// The length that [`expect_text`] has announced.
    text_len: usize,
    /// One for each layer that keeps something, in the order in which a pass calls them.
    states: Vec<Box<dyn LayerState>>,
}

/// What one layer keeps in a [`Cache`]. Each kind of layer has its own type.
pub(crate) trait LayerState: Any + Send {
    /// Whether it can go on from its first `len` tokens, as if it had seen no others. Keys and
    /// values always can, and a recurrent state cannot.
    fn rewinds_to(&self, len: usize) -> bool;

    /// Whether it would be the same in a text of `len` tokens.
    fn suits_text_of(&self, _len: usize) -> bool {
        true
    }
}

/// How far one sequence has come.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    /// The tokens before this pass.
    pub past: usize,
    /// The length of its text, as far as that is known.
    pub text_len: usize,
}

/// Tells `cache` that the next passes bring it to `len` tokens. LongRoPE turns all the tokens of a
/// long text by other angles than those of a short one, so a cache that crosses over is emptied.
pub fn expect_text(cache: &mut Cache, len: usize) {
    if !cache.states.iter().all(|state| state.suits_text_of(len)) {
        *cache = Cache::default();
    }
    cache.text_len = len;
}

impl Cache {
    /// The number of tokens that it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds no token.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets all tokens but the first `len`. If a layer cannot go back to there, it forgets
    /// those too, so go on from [`Self::len`].
    pub fn truncate(&mut self, len: usize) {
        if len >= self.len {
            return;
        }
        match self.states.iter().all(|state| state.rewinds_to(len)) {
            true => self.len = len,
            false => *self = Self::default(),
        }
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a cache of {} tokens in {} layers", self.len, self.states.len())
    }
}

/// The caches of a batch, while a pass adds the same number of tokens to each.
#[derive(Debug, Default)]
pub(crate) struct Extension {
    caches: Vec<Cache>,
    /// The layers that have had their turn, and the tokens that each added.
    layers: usize,
    tokens: usize,
}

impl Extension {
    pub fn new(caches: Vec<Cache>) -> Self {
        Self { caches, layers: 0, tokens: 0 }
    }

    /// The next layer's turn, with an input of `[batch, tokens]`. For each sequence it gets the
    /// progress and its state, to which it must add the new ones.
    pub fn next_layer<S: LayerState + Default>(
        &mut self,
        [batch, tokens]: [usize; 2],
    ) -> Result<Vec<(Progress, &mut S)>> {
        let (layer, sequences) = (self.layers, self.caches.len());
        let expected = [sequences, if layer == 0 { tokens } else { self.tokens }];
        if [batch, tokens] != expected {
            let reason =
                format!("needs tokens of {expected:?}, and a layer got {:?}", [batch, tokens]);
            return Err(Error::invalid("cache", reason));
        }
        (self.layers, self.tokens) = (layer + 1, tokens);
        let states = self.caches.iter_mut().map(|Cache { len, text_len, states }| {
            if *len == 0 && states.len() == layer {
                states.push(Box::new(S::default()));
            }
            let state =
                states.get_mut(layer).and_then(|it| (&mut **it as &mut dyn Any).downcast_mut());
            let progress = Progress { past: *len, text_len: (*len + tokens).max(*text_len) };
            Ok((progress, state.ok_or_else(of_another_model)?))
        });
        states.collect()
    }

    /// Counts the new tokens in, and gives the caches back.
    pub fn finish(mut self) -> Result<Vec<Cache>> {
        for cache in self.caches.iter_mut().filter(|_| self.layers > 0) {
            if cache.states.len() != self.layers {
                return Err(of_another_model());
            }
            cache.len += self.tokens;
        }
        Ok(self.caches)
    }
}

/// For a cache whose layers are not those of the pass.
pub(crate) fn of_another_model() -> Error {
    Error::invalid("cache", "was filled by other layers; each model needs a cache of its own")
}
