//! What a run is about to do, in a few lines before its first step.

use crate::data::{Corpus, Position, SourceSummary};
use crate::hf::ModelConfig;
use crate::run_file::Run;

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
    let model = format!(
        "Training {} ({}, {}) {weights}, for {} of {batch_size} x {} tokens.",
        counted(config.parameters() as u64, "parameter"),
        config.model_type(),
        counted(config.architecture().layers.len() as u64, "layer"),
        counted(steps, "step"),
        run.data.sequence_length,
    );
    let sources = corpus.summary(position, (steps - done) as f64 * batch_size as f64);
    [model].into_iter().chain(sources.iter().map(describe)).collect()
}

fn describe(source: &SourceSummary<'_>) -> String {
    let SourceSummary { name, files, documents, tokens, epochs } = *source;
    let files = counted(files as u64, "file");
    let documents =
        documents.map_or("no index of documents".to_owned(), |it| counted(it, "document"));
    let contents = format!("{name}: {files}, {documents}, {}", counted(tokens, "token"));
    match epochs {
        Some(epochs) if epochs > 0.0 && epochs < 0.1 => {
            let digits = 1 - epochs.log10().floor() as i32;
            format!("  on {contents}, {epochs:.*} epochs", digits as usize)
        }
        Some(epochs) => format!("  on {contents}, {epochs:.2} epochs"),
        None => format!("  validating on {contents}"),
    }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
