//! Passes texts through the model, each with a key-value cache, so that a token is computed once.

use paceline::internal::expect_text;
use paceline::pipeline::Stage;
use paceline::{Cache, Context, Result, Tensor, no_grad};

use crate::model::{Model, Pass, Tokens};

/// A long prompt passes in runs of this many tokens, which bounds the memory of its activations.
const PREFILL_TOKENS: usize = 1024;

/// What a model has seen of one text.
#[derive(Debug, Default)]
pub struct Sequence {
    /// The tokens in the cache.
    ids: Vec<u32>,
    cache: Cache,
}

impl Sequence {
    /// For each sequence and its text, the logits `[vocabulary]` of the token that follows the text.
    ///
    /// A text need not continue what its sequence has seen: their common start is reused, and the
    /// rest is computed. The last tokens of all texts pass as one batch. No text may be empty.
    pub fn next_logits(model: &Model, texts: Vec<(&mut Self, &[u32])>) -> Result<Vec<Vec<f32>>> {
        let (mut sequences, mut last_ids) = (Vec::new(), Vec::new());
        for (sequence, text) in texts {
            let (&last, before) = (text.split_last())
                .ok_or_else(|| paceline::Error::invalid("sequence", "has no token to continue"))?;
            sequence.catch_up(model, before)?;
            sequences.push(sequence);
            last_ids.push(last);
        }
        let residual = extend(model, &mut sequences, &last_ids)?;
        let logits = no_grad(|| model.logits(&residual)?.to_vec())?;
        Ok(logits.chunks(logits.len() / last_ids.len()).map(<[f32]>::to_vec).collect())
    }

    /// Makes the cache hold exactly `text`, which one more token will follow.
    fn catch_up(&mut self, model: &Model, text: &[u32]) -> Result<()> {
        self.cache.truncate(self.ids.iter().zip(text).take_while(|(a, b)| a == b).count());
        expect_text(&mut self.cache, text.len() + 1);
        self.ids.truncate(self.cache.len());
        for ids in text[self.ids.len()..].chunks(PREFILL_TOKENS) {
            extend(model, &mut [&mut *self], ids)?;
        }
        Ok(())
    }
}

/// Adds `ids`, which are `[sequences, tokens]`, and gives their residual stream after the last block.
fn extend(model: &Model, sequences: &mut [&mut Sequence], ids: &[u32]) -> Result<Tensor> {
    let shape @ [_, length] = [sequences.len(), ids.len() / sequences.len()];
    let inputs: Vec<i32> = ids.iter().map(|&id| id as i32).collect();
    let starts = sequences.iter().map(|it| it.cache.len() as i32);
    let positions: Vec<i32> = starts.flat_map(|start| (start..).take(length)).collect();
    let tokens = Tokens { shape, inputs: &inputs, positions: None };
    let residual = Context::continuing(sequences.iter_mut().map(|it| &mut it.cache), |context| {
        // Learned positions are looked up here. Attention counts its rotary ones from the cache.
        let x = model.embed(Tokens { positions: Some(&positions), ..tokens }, context)?;
        model.run_blocks(Stage(0), x, tokens, Pass::default(), context)
    })?;
    sequences.iter_mut().zip(ids.chunks(length)).for_each(|(it, ids)| it.ids.extend(ids));
    Ok(residual)
}
