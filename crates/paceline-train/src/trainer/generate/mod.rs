//! Sampling text, to see what a model has learned.

mod generator;
mod prompter;
mod sampling;
mod sequence;

use std::path::Path;

use paceline::nn::Storage;
use paceline::pipeline::Stage;
use paceline::{Context, Device, Mesh, no_grad};

pub use self::generator::{Answer, Generator};
pub use self::prompter::{Prompter, Style};
pub use self::sampling::SamplingChoices;
pub use self::sequence::Sequence;
use crate::Result;
use crate::hf::{ModelConfig, Weights};
use crate::model::{Model, Pass, Tokens};
use crate::run_file::{ParallelSettings, Precision};

/// The whole model on one device, without its weights, for texts of up to `length` tokens.
fn whole_model(config: &ModelConfig, length: usize, device: &Device) -> Result<Model> {
    let structure = ParallelSettings::default().structure(config.architecture(), length)?;
    let arithmetic = Precision::Auto.arithmetic(device)?;
    Model::new(&structure, arithmetic, Storage::Frozen, device, &Mesh::single())
}

/// The logits `[ids, vocabulary]` that the model in `folder` gives, in `f32` on the CPU.
pub fn logits(folder: &Path, ids: &[u32]) -> Result<Vec<f32>> {
    let config = ModelConfig::open(folder)?;
    let model = whole_model(&config, ids.len(), &Device::cpu()?)?;
    model.load(&Weights::open(folder, &config)?)?;
    let inputs: Vec<i32> = ids.iter().map(|&id| id as i32).collect();
    let tokens = Tokens { shape: [1, ids.len()], inputs: &inputs, positions: None };
    let context = &Context::evaluation();
    Ok(no_grad(|| {
        let x = model.embed(tokens, context)?;
        model.logits(&model.run_blocks(Stage(0), x, tokens, Pass::default(), context)?)?.to_vec()
    })?)
}
