//! Sampling text, to see what a model has learned.

mod sequence;

use std::path::Path;

use paceline::nn::Storage;
use paceline::pipeline::Stage;
use paceline::{Context, Device, Mesh, Tensor, no_grad};
use paceline_device::random;

pub use self::sequence::Sequence;
use super::{Event, Report};
use crate::data::StartOfDocument;
use crate::hf::{ModelConfig, Weights};
use crate::hub::{self, FileSet};
use crate::model::{Model, Pass, Tokens};
use crate::run_file::{ParallelSettings, Precision};
use crate::{Error, Result};

/// How tokens are chosen.
#[derive(Clone, Debug)]
pub struct Sampling {
    /// The most tokens to add.
    pub max_tokens: usize,
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f32,
    /// How many of the likeliest tokens can be taken; 0 is all.
    pub top_k: usize,
    /// Decides the draws.
    pub seed: u64,
}

/// The text to continue.
#[derive(Clone, Copy, Debug)]
pub struct Prompt<'a> {
    /// As the user wrote it.
    pub text: &'a str,
    /// What goes before it.
    pub start: &'a StartOfDocument,
}

impl Sampling {
    fn choose(&self, logits: &[f32], turn: usize) -> Result<u32> {
        if logits.iter().any(|logit| !logit.is_finite()) {
            return Err(Error::failure(
                "the model's logits are not finite; its weights are damaged or it has diverged",
            ));
        }
        let mut ranked: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let (best, largest) =
            *ranked.first().ok_or_else(|| Error::input("the tokenizer has no tokens"))?;
        if self.temperature == 0.0 {
            return Ok(best);
        }
        ranked.truncate(if self.top_k == 0 { usize::MAX } else { self.top_k });
        let weight = |&(_, logit): &(u32, f32)| {
            (f64::from(logit - largest) / f64::from(self.temperature)).exp()
        };
        let [word, ..] = random::block(random::derive_named(self.seed, "sampling"), turn as u64);
        let mut rest = f64::from(random::unit(word)) * ranked.iter().map(weight).sum::<f64>();
        let chosen = ranked.iter().find(|entry| {
            rest -= weight(entry);
            rest <= 0.0
        });
        Ok(chosen.map_or(best, |&(id, _)| id))
    }
}

/// The whole model on one device, for texts of up to `length` tokens.
fn load(config: ModelConfig, weights: &Weights, length: usize, device: &Device) -> Result<Model> {
    let structure = ParallelSettings::default().structure(config.architecture(), length)?;
    let arithmetic = Precision::Auto.arithmetic(device)?;
    let model = Model::new(&structure, arithmetic, Storage::Frozen, device, &Mesh::single())?;
    model.load(weights).map(|()| model)
}

/// The residual stream after the last block, for `ids` padded to `length`.
fn residual(model: &Model, ids: &[u32], length: usize) -> paceline::Result<Tensor> {
    let mut inputs: Vec<i32> = ids.iter().map(|&id| id as i32).collect();
    inputs.resize(length, 0);
    let (tokens, context) =
        (Tokens { shape: [1, length], inputs: &inputs, positions: None }, Context::evaluation());
    model.run_blocks(Stage(0), model.embed(tokens, &context)?, tokens, Pass::default(), &context)
}

/// The logits `[ids, vocabulary]` that the model in `folder` gives, in `f32` on the CPU.
pub fn logits(folder: &Path, ids: &[u32]) -> Result<Vec<f32>> {
    let config = ModelConfig::open(folder)?;
    let weights = Weights::open(folder, &config)?;
    let model = load(config, &weights, ids.len(), &Device::cpu()?)?;
    Ok(no_grad(|| model.logits(&residual(&model, ids, ids.len())?)?.to_vec())?)
}

/// Continues `prompt` with the model of a hub name or a folder, and gives `write` the new text piece
/// by piece. It ends at an end-of-text token. A text longer than the model's positions loses its start.
pub fn generate(
    name: &str,
    prompt: Prompt<'_>,
    sampling: &Sampling,
    device: &Device,
    report: Report<'_>,
    write: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<()> {
    let progress = &mut |download: hub::Download<'_>| report(Event::Download(download));
    let source = hub::Model::new(name);
    let config = ModelConfig::open(&source.folder(FileSet::Config, progress)?)?;
    let mut tokenizer = source.tokenizer(progress)?;
    (tokenizer.set_start(prompt.start))
        .map_err(|cause| Error::input(format!("--start-of-document: {cause}")))?;
    let stops: Vec<u32> =
        config.stop_tokens().into_iter().chain(tokenizer.end_of_sequence()).collect();
    let mut ids = tokenizer.encode(prompt.text)?;
    tokenizer.add_start(&mut ids);
    if ids.is_empty() {
        // In training, each document but the first follows the end of another.
        ids.push(*stops.first().ok_or_else(|| {
            Error::input("the prompt is empty, and the model has no token to start from")
        })?);
    }
    if let Some(id) = ids.iter().find(|&&id| id as usize >= config.architecture().vocabulary) {
        return Err(Error::input(format!(
            "the prompt has the token {:?}, whose id {id} is outside the model's vocabulary of {}",
            tokenizer.text_of(*id).unwrap_or_default(),
            config.architecture().vocabulary
        )));
    }
    let longest = ids.len().saturating_add(sampling.max_tokens).min(config.max_positions());
    let weights = Weights::open(&source.folder(FileSet::Weights, progress)?, &config)?;
    weights.notes().iter().for_each(|line| report(Event::Note(line)));
    let model = load(config, &weights, longest, device)?;
    drop(weights);

    let mut text_of = tokenizer.decoder(&ids)?;
    let mut sequence = Sequence::default();
    for turn in 0..sampling.max_tokens {
        let seen = &ids[ids.len().saturating_sub(longest)..];
        let mut logits = Sequence::next_logits(&model, vec![(&mut sequence, seen)])?.concat();
        // Rows that pad the vocabulary stand for no text.
        logits.truncate(tokenizer.vocabulary_size());
        let id = sampling.choose(&logits, turn)?;
        if stops.contains(&id) {
            break;
        }
        ids.push(id);
        write(&text_of(id))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_drawn_by_their_probability_among_the_top_k() {
        let logits = [1_f32, 6.0, 0.5, 3.0].map(f32::ln);
        let share = |temperature, top_k, id| {
            let sampling = Sampling { max_tokens: 0, temperature, top_k, seed: 1 };
            (0..4000).filter(|&turn| sampling.choose(&logits, turn).unwrap() == id).count() as f64
                / 4000.0
        };
        assert_eq!(share(0.0, 0, 1), 1.0);
        assert_eq!(share(1.0, 3, 2), 0.0);
        assert!((share(1.0, 3, 3) - 0.3).abs() < 0.03);
        assert!((share(0.5, 2, 1) - 0.8).abs() < 0.03);
    }
}
