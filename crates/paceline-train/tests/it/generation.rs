//! Decoding with a key-value cache gives the logits of a forward pass over the whole text.

use paceline::nn::Storage;
use paceline::pipeline::Stage;
use paceline::{Context, DType, Device, Mesh, no_grad};
use paceline_train::Result;
use paceline_train::hf::{ModelConfig, Weights};
use paceline_train::model::{Arithmetic, Model, Pass, RotaryScaling, Tokens};
use paceline_train::run_file::ParallelSettings;
use paceline_train::trainer::Sequence;

use crate::fixtures;

/// One of the small models, and how near two ways to its logits must come.
struct Case {
    name: &'static str,
    model: Model,
    /// The longest text. With rotary positions it takes two runs of a prompt, and the cache grows.
    length: usize,
    /// The longest text that LongRoPE takes for a short one, or else 1.
    short: usize,
    vocabulary: usize,
    /// As a share of the largest logit.
    tolerance: f32,
}

/// Token ids, and their logits `[length, vocabulary]`.
type Text = (Vec<u32>, Vec<f32>);

impl Case {
    fn new(name: &'static str, device: &Device, dtype: DType, tolerance: f32) -> Result<Self> {
        let config = ModelConfig::open(&fixtures::path(name))?;
        let (architecture, stages) = (config.architecture(), ParallelSettings::default());
        let length = architecture.learned_positions.unwrap_or(1040);
        let (structure, arithmetic) = (
            stages.structure(architecture, length)?,
            Arithmetic { dtype, fp8: false, without_fp8: [0; 2] },
        );
        let model = Model::new(&structure, arithmetic, Storage::Frozen, device, &Mesh::single())?;
        model.load(&Weights::open(&fixtures::path(name), &config)?)?;
        let short = match architecture.layers[0].rotary.as_ref().map(|it| &it.scaling) {
            Some(&RotaryScaling::LongRope { original_positions, .. }) => original_positions,
            _ => 1,
        };
        Ok(Self { name, model, length, short, vocabulary: architecture.vocabulary, tolerance })
    }

    /// A text of the full length, and its logits by the training kernels.
    fn text(&self, id_at: impl Fn(usize) -> usize) -> Result<Text> {
        let ids: Vec<u32> =
            (0..self.length).map(|at| (id_at(at) % self.vocabulary) as u32).collect();
        let (mut logits, short) = (self.logits(&ids)?, self.logits(&ids[..self.short])?);
        logits[..short.len()].copy_from_slice(&short);
        Ok((ids, logits))
    }

    fn logits(&self, ids: &[u32]) -> Result<Vec<f32>> {
        let inputs: Vec<i32> = ids.iter().map(|&id| id as i32).collect();
        let tokens = Tokens { shape: [1, ids.len()], inputs: &inputs, positions: None };
        let (model, context) = (&self.model, &Context::evaluation());
        Ok(no_grad(|| {
            let x = model.embed(tokens, context)?;
            model
                .logits(&model.run_blocks(Stage(0), x, tokens, Pass::default(), context)?)?
                .to_vec()
        })?)
    }

    /// Brings each sequence to the first `len` tokens of its text, all in one batch.
    fn check(&self, batch: Vec<(&mut Sequence, &Text, usize)>) -> Result<()> {
        let expected: Vec<_> = (batch.iter())
            .map(|&(_, (_, logits), len)| {
                (len, &logits[(len - 1) * self.vocabulary..len * self.vocabulary])
            })
            .collect();
        let texts = batch.into_iter().map(|(sequence, (ids, _), len)| (sequence, &ids[..len]));
        let found = Sequence::next_logits(&self.model, texts.collect())?;
        assert_eq!(found.len(), expected.len());
        for (found, (len, expected)) in found.iter().zip(expected) {
            let most = self.tolerance * expected.iter().fold(0.0, |most, it| it.abs().max(most));
            let is_near = found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= most);
            let (name, dtype) = (self.name, self.model.dtype());
            assert!(
                is_near && found.len() == expected.len(),
                "{name} in {dtype} after {len}: {found:?}, not {expected:?}"
            );
        }
        Ok(())
    }

    fn run(&self) -> Result<()> {
        let (end, fork) = (self.length, self.length / 4);
        let first = &self.text(|at| at * at / 3 + at)?;
        let second = &self.text(|at| at * at / 3 + at + usize::from(at >= fork))?;
        let (one, other) = (&mut Sequence::default(), &mut Sequence::default());
        // Token by token, past the windows. Then runs of tokens, and the same text again.
        for len in (1..fork.min(20)).chain([fork - 1, fork, fork + 1, end / 2, end, end]) {
            self.check(vec![(&mut *one, first, len)])?;
        }
        // One goes back to where the texts part, beside another that starts with a long prompt.
        for step in 0..4 {
            self.check(vec![
                (&mut *one, second, fork + 3 + step),
                (&mut *other, first, end - 3 + step),
            ])?;
        }
        self.check(vec![(one, first, self.short)])
    }
}

#[test]
fn cached_decoding_gives_the_logits_of_a_full_forward_in_every_family() -> Result<()> {
    let device = &Device::cpu()?;
    fixtures::MODELS
        .into_iter()
        .try_for_each(|name| Case::new(name, device, DType::F32, 1e-5)?.run())
}

#[test]
#[ignore = "needs a GPU"]
fn cached_decoding_gives_the_logits_of_a_full_forward_on_a_gpu() -> Result<()> {
    let device = &Device::cuda(0)?;
    for name in fixtures::MODELS {
        Case::new(name, device, DType::F32, 1e-5)?.run()?;
        // Eight of bf16's steps, since the two ways round at other places.
        let case = Case::new(name, device, DType::BF16, 1.0 / 16.0)?;
        // Such rounding can give a token other experts, and then no bound holds.
        if case.model.balances().is_empty() {
            case.run()?;
        }
    }
    Ok(())
}
