//! What a run is about to do, in a few lines before its first step.

use crate::data::{Corpus, Holds, Position, SourceSummary, counted};
use crate::hf::{ALL_TARGETS, FineTuning, LoraConfig, ModelConfig};
use crate::run_file::{FrozenWeights, Run, State};

/// A longer list of adapted matrices is only counted.
const MOST_TARGETS: usize = 10;

/// From this many on, samples that are always cut alike begin to be learnt by heart.
const SEVERAL_EPOCHS: f64 = 3.0;
const SHIFT: &str = "  Every epoch cuts the documents at the same places. data.shift = true varies them, and overfits less.";

const TOWER: &str = "  only its language model: the vision tower, and any other tensors, go into the export unchanged";

/// The lines for a run that has taken `done` steps, which brought it to `position`.
pub(super) fn lines(
    run: &Run,
    config: &ModelConfig,
    corpus: &Corpus,
    position: &Position,
    done: u64,
) -> Vec<String> {
    let weights = match &run.model.from {
        Some(name) if !run.model.fresh => format!("from {name}"),
        _ => "from new weights".to_owned(),
    };
    let (steps, batch_size) = (run.train.steps, run.train.batch_size);
    let part = match config.trained_parameters() {
        trained if run.lora.is_some() => format!("LoRA adapters of {trained} parameters on "),
        trained if trained < config.parameters() => format!("{trained} of "),
        _ => String::new(),
    };
    let model = format!(
        "Training {part}{} ({}, {}) {weights}, for {} of {} x {} tokens.",
        counted(config.parameters() as u64, "parameter"),
        config.model_type(),
        counted(config.architecture().layers.len() as u64, "layer"),
        counted(steps, "step"),
        run.sequences(batch_size),
        run.data.sequence_length,
    );
    let skipped = run.data.skipped_steps(done + 1..=steps);
    let sources = corpus.summary(position, (steps - done + skipped) as f64 * batch_size as f64);
    let is_repeated =
        |it: &SourceSummary| it.holds() == Holds::Documents && it.epochs >= Some(SEVERAL_EPOCHS);
    let advises_shift = !run.states("data.shift") && sources.iter().any(is_repeated);
    [model]
        .into_iter()
        .chain(config.has_tower().then(|| TOWER.to_owned()))
        .chain(fine_tuning(run, config))
        .chain(rounding(run).map(|it| format!("  with {it}")))
        .chain(sources.iter().map(|source| format!("  {source}")))
        .chain(
            (skipped > 0)
                .then(|| format!("  passing over the samples of {}", counted(skipped, "step"))),
        )
        .chain(advises_shift.then(|| SHIFT.to_owned()))
        .collect()
}

/// The adapters and the frozen weights, a line for each.
fn fine_tuning(run: &Run, config: &ModelConfig) -> impl Iterator<Item = String> {
    let FineTuning { lora, freeze } = config.fine_tuning();
    let adapters = lora.as_ref().map(|LoraConfig { rank, alpha, targets, .. }| {
        let from = run.lora.iter().flat_map(|it| &it.from).map(|it| format!(", continuing {it}"));
        let targets = match &targets[..] {
            [all] if all == ALL_TARGETS => "all matrices of the blocks".to_owned(),
            _ if targets.len() > MOST_TARGETS => format!("{} matrices", targets.len()),
            _ => targets.join(", "),
        };
        format!("  with rank {rank} and alpha {alpha}, for {targets}{}", from.collect::<String>())
    });
    let frozen = (!freeze.is_empty()).then(|| format!("  with {} frozen", freeze.join(", ")));
    adapters.into_iter().chain(frozen)
}

/// What `[memory]` changes of the arithmetic.
fn rounding(run: &Run) -> impl Iterator<Item = &'static str> {
    let frozen = match run.memory.frozen_weights {
        FrozenWeights::Auto => None,
        FrozenWeights::Fp8 => Some("the frozen matrices in FP8"),
        FrozenWeights::Nf4 => Some("the frozen matrices in NF4"),
    };
    frozen.into_iter().chain((run.memory.state == State::Compact).then_some("compact state"))
}
