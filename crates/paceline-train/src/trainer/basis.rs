//! The model's config and tokenizer that a run goes by: those of `model.from` and `data.tokenizer`,
//! or on a resume those of its checkpoint, so that the checkpoint is enough.

use super::{Event, Report};
use crate::checkpoint::Checkpoint;
use crate::data::{Rules, StartOfDocument, Tokenizer};
use crate::hf::ModelConfig;
use crate::hub::Download;
use crate::model::Structure;
use crate::run_file::Run;
use crate::{Result, hub};

/// What a run knows before it opens its data.
pub(super) struct Basis {
    pub config: ModelConfig,
    pub structure: Structure,
    pub tokenizer: Option<Tokenizer>,
    pub rules: Rules,
}

impl Basis {
    pub fn new(run: &Run, checkpoint: Option<&Checkpoint>, report: Report<'_>) -> Result<Self> {
        let progress = &mut |download: Download<'_>| report(Event::Download(download));
        let rules = checkpoint.map_or(Rules::CURRENT, |it| it.identity().rules());
        let stored_config = checkpoint.filter(|it| it.identity().describes_model_of(run));
        let mut config = match stored_config {
            Some(checkpoint) => overridden(run, checkpoint.config())?,
            None => run.model_config(progress)?,
        };
        let (mut tokenizer, is_stored) = match stored_tokenizer(run, checkpoint, progress)? {
            Some(stored) => (stored, true),
            None => (run.tokenizer(progress)?, false),
        };
        if let Some(tokenizer) = &mut tokenizer {
            let is_settled = is_stored && stored_config.is_some() || rules == Rules::First;
            if run.data.tokenizer.is_some() && run.model.from.is_some() && !is_settled {
                let earlier = match stored_config {
                    Some(checkpoint) => tokenizer_of(checkpoint)?,
                    // The base tokenizer is needed only for this comparison, so an unreadable one
                    // is ignored.
                    None => base_tokenizer(run, progress).ok().flatten(),
                };
                drop_stale_ids(run, &mut config, earlier.as_ref(), tokenizer);
            }
            prepare(run, tokenizer)?;
        }
        let structure = run.structure(config.architecture())?;
        Ok(Self { config, structure, tokenizer, rules })
    }

    /// What the user should know about the exported model, one line each.
    pub fn warnings(&self, run: &Run) -> Vec<String> {
        let (mut lines, length) = (Vec::new(), run.data.sequence_length);
        let config = &self.config;
        if let Some(stated) = config.clone().allow_length(length) {
            lines.push(format!(
                "Sequences of {length} tokens are longer than the model's max_position_embeddings \
                 of {stated}. The trained model will state {length}."
            ));
        }
        let Some(tokenizer) = self.tokenizer.as_ref().filter(|it| it.is_readable()) else {
            return lines;
        };
        let is_auto = run.data.start_of_document == StartOfDocument::Auto;
        if is_auto && self.rules != Rules::First && tokenizer.lacks_stated_start() {
            lines.push(
                "warning: tokenizer_config.json has add_bos_token, but tokenizer.json puts no token \
                 before a text, so documents get none; data.start_of_document adds one"
                    .to_owned(),
            );
        }
        if config.model_type() == "qwen2" && !tokenizer.cuts_as_qwen() {
            lines.push(
                "warning: for model_type qwen2, transformers 5's AutoTokenizer cuts text by Qwen's \
                 rules, which are not this tokenizer's; load the trained model's tokenizer with \
                 PreTrainedTokenizerFast"
                    .to_owned(),
            );
        }
        lines
    }
}

fn overridden(run: &Run, stored: &ModelConfig) -> Result<ModelConfig> {
    let config = stored.overridden(&run.model.config).map_err(|problem| {
        run.error_at(&format!("model.config.{}", problem.key), problem.message)
    })?;
    run.check_model(&config).map(|()| config)
}

/// The tokenizer that `checkpoint` holds, or its lack of one, unless the run names another.
fn stored_tokenizer(
    run: &Run,
    checkpoint: Option<&Checkpoint>,
    progress: &mut dyn FnMut(Download),
) -> Result<Option<Option<Tokenizer>>> {
    let Some(checkpoint) = checkpoint else { return Ok(None) };
    let stored = || tokenizer_of(checkpoint);
    match (checkpoint.identity().has_tokenizer_of(run), &run.data.tokenizer) {
        (Some(is_same), _) => is_same.then(stored).transpose(),
        (None, None) => stored().map(Some),
        // The checkpoint does not record the tokenizer's name, so the contents are compared.
        (None, Some(name)) => Ok(match (stored()?, hub::tokenizer(name, progress)) {
            (Some(stored), Ok(named)) if !named.has_definition_of(&stored) => None,
            (stored, _) => stored.map(Some),
        }),
    }
}

fn base_tokenizer(run: &Run, progress: &mut dyn FnMut(Download)) -> Result<Option<Tokenizer>> {
    let mut base = run.clone();
    base.data.tokenizer = None;
    base.tokenizer(progress)
}

fn tokenizer_of(checkpoint: &Checkpoint) -> Result<Option<Tokenizer>> {
    let rules = checkpoint.identity().rules();
    Tokenizer::stored(checkpoint.folder(), checkpoint.tokenizer_files()?, rules)
}

/// Drops the config's special ids that mean something else to the run's `tokenizer` than to the
/// `earlier` one, which the config came with.
fn drop_stale_ids(
    run: &Run,
    config: &mut ModelConfig,
    earlier: Option<&Tokenizer>,
    tokenizer: &Tokenizer,
) {
    let has_changed = |id| match earlier.filter(|it| it.is_readable()) {
        Some(earlier) => earlier.text_of(id) != tokenizer.text_of(id),
        None => run.model.fresh || !tokenizer.is_added(id),
    };
    config.drop_special_ids(&|key, id| !run.model.config.contains_key(key) && has_changed(id));
}

/// Applies the run file's choices.
fn prepare(run: &Run, tokenizer: &mut Tokenizer) -> Result<()> {
    if let Some(splits) = run.data.split_special_tokens {
        tokenizer.split_special_tokens(splits);
    }
    tokenizer.allow_length(run.data.sequence_length);
    let started = tokenizer.set_start(&run.data.start_of_document);
    started.map_err(|error| run.error_at("data.start_of_document", error.to_string()))
}
