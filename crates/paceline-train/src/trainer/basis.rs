//! The model's config and tokenizer that a run uses: those of `model.from` and `data.tokenizer`.
//!
//! A resume reads them again only if they are in a local folder, so that it sees an edit there.
//! What is on the hub or is gone comes from the checkpoint.

use std::path::Path;

use super::{Event, Report};
use crate::Result;
use crate::checkpoint::{Checkpoint, SavedModel};
use crate::data::{ChatTemplate, Corpus, Rules, StartOfDocument, Tokenizer};
use crate::hf::{CONFIG_FILE, ModelConfig};
use crate::hub::Download;
use crate::model::Structure;
use crate::run_file::Run;

/// What a run knows before it opens its data.
pub(super) struct Basis {
    pub config: ModelConfig,
    pub structure: Structure,
    pub tokenizer: Option<Tokenizer>,
    pub rules: Rules,
    /// What ends a document if neither the run file nor the tokenizer names a token.
    pub end_of_sequence: Option<u32>,
}

impl Basis {
    pub fn new(run: &Run, checkpoint: Option<&Checkpoint>, report: Report<'_>) -> Result<Self> {
        let progress = &mut |download: Download<'_>| report(Event::Download(download));
        let rules = checkpoint.map_or(Rules::CURRENT, |it| it.identity().rules());
        run.pin_data_rules(rules);
        let stored_config = stored_config(run, checkpoint)?;
        let has_stored_config = stored_config.is_some();
        let mut config = stored_config.map_or_else(|| run.base_config(progress), Ok)?;
        let (mut tokenizer, is_stored) = find_tokenizer(run, checkpoint, rules, progress)?;
        let first_eos = config.eos.first().copied();
        if let Some(tokenizer) = &mut tokenizer {
            let is_settled = is_stored && has_stored_config;
            if run.data.tokenizer.is_some() && run.model.from.is_some() && !is_settled {
                let earlier = match checkpoint.filter(|_| has_stored_config) {
                    Some(checkpoint) => checkpoint.tokenizer()?,
                    // It is only compared with, so one that cannot be read counts as none.
                    None => base_tokenizer(run, progress).ok().flatten(),
                };
                drop_stale_ids(run, rules, &mut config, earlier.as_ref(), tokenizer);
            }
            prepare(run, tokenizer, checkpoint)?;
        }
        // A stored tokenizer may have had its EOS from a file that the checkpoint does not hold.
        let stored_end =
            checkpoint.filter(|_| is_stored).and_then(|it| it.identity().end_of_document());
        let own_end = if rules == Rules::First { first_eos } else { config.eos.first().copied() };
        let continued = checkpoint.and_then(|it| it.identity().continued_adapter(run));
        let config = run.tuned(&config, continued, progress)?;
        let structure = run.structure(config.architecture())?;
        Ok(Self { config, structure, tokenizer, rules, end_of_sequence: stored_end.or(own_end) })
    }

    /// For scoring `saved` in the place of the run's model. The tokenizer is its own, unless it has
    /// none or the run file names one.
    pub fn of_saved(run: &Run, saved: &SavedModel, report: Report<'_>) -> Result<Self> {
        let progress = &mut |download: Download<'_>| report(Event::Download(download));
        let (config, identity) =
            (saved.config().clone(), saved.checkpoint().map(Checkpoint::identity));
        let rules = identity.map_or(Rules::CURRENT, |it| it.rules());
        run.pin_data_rules(rules);
        run.check_model(&config)?;
        let (mut tokenizer, mut stored_end) =
            (saved.tokenizer(progress)?, identity.and_then(|it| it.end_of_document()));
        let is_named_alike = identity.and_then(|it| it.has_tokenizer_of(run)) == Some(true);
        if tokenizer.is_none() || run.data.tokenizer.is_some() && !is_named_alike {
            let named = run.tokenizer(progress)?.map(|it| it.under(rules)).transpose()?;
            if let (Some(own), Some(named)) = (&tokenizer, &named)
                && (0..own.vocabulary_size() as u32).any(|id| own.text_of(id) != named.text_of(id))
            {
                report(Event::Note(
                    "warning: the text is read with data.tokenizer, whose tokens are not those of \
                     the model's own tokenizer",
                ));
            }
            (tokenizer, stored_end) = (named, None);
        }
        tokenizer.iter_mut().try_for_each(|it| prepare(run, it, saved.checkpoint()))?;
        let (structure, end_of_sequence) =
            (run.structure(config.architecture())?, stored_end.or(config.eos.first().copied()));
        Ok(Self { config, structure, tokenizer, rules, end_of_sequence })
    }

    /// What the user should know about the exported model, one line each.
    pub fn warnings(&self, run: &Run, corpus: &Corpus) -> Vec<String> {
        let (mut lines, length) = (Vec::new(), run.data.sequence_length);
        let config = &self.config;
        if let Some(stated) = config.clone().allow_length(length) {
            lines.push(format!(
                "Sequences of {length} tokens are longer than the model's max_position_embeddings \
                 of {stated}. The trained model will state {length}."
            ));
        }
        if run.lora.is_some() && !run.model.is_drawn() && !run.model.config.is_empty() {
            lines.push(
                "warning: PEFT knows nothing of [model.config]. To use adapter/ there, make the \
                 same changes to the base model; model/ has them already"
                    .to_owned(),
            );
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
        if tokenizer.withholds_start() && corpus.has_text() {
            lines.push(
                "This run began without start tokens, and goes on without. The exported tokenizer \
                 puts one before a text, unless data.start_of_document = false."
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

/// Whether `name` is a local file, or a local folder that holds `file`.
fn is_local(name: Option<&String>, file: &str) -> bool {
    name.map(Path::new).is_some_and(|path| path.is_file() || path.join(file).exists())
}

/// The config of `checkpoint` under the run's overrides, unless the base model's is to be read.
fn stored_config(run: &Run, checkpoint: Option<&Checkpoint>) -> Result<Option<ModelConfig>> {
    let checkpoint = checkpoint.filter(|_| !is_local(run.model.from.as_ref(), CONFIG_FILE));
    let overridden =
        |it: &Checkpoint| Some(it.config().overridden(&it.identity().overrides_for(run)?));
    let Some(config) = checkpoint.and_then(overridden) else { return Ok(None) };
    let config = config.map_err(|problem| {
        run.error_at(&format!("model.config.{}", problem.key), problem.message)
    })?;
    run.check_model(&config).map(|()| Some(config))
}

/// The run's tokenizer, if it has one, and whether that is the checkpoint's.
fn find_tokenizer(
    run: &Run,
    checkpoint: Option<&Checkpoint>,
    rules: Rules,
    progress: &mut dyn FnMut(Download),
) -> Result<(Option<Tokenizer>, bool)> {
    let mut named = || run.tokenizer(progress)?.map(|it| it.under(rules)).transpose();
    let is_same = checkpoint.map_or(Some(false), |it| it.identity().has_tokenizer_of(run));
    let name = run.data.tokenizer.as_ref().or(run.model.from.as_ref());
    let must_be_read = is_same == Some(false) || is_local(name, "tokenizer.json");
    let Some(checkpoint) = checkpoint.filter(|_| !must_be_read) else {
        return Ok((named()?, false));
    };
    // If the checkpoint does not say what its tokenizer was named, the run may name another.
    if let (None, Some(_)) = (is_same, &run.data.tokenizer)
        && let Ok(tokenizer) = named()
    {
        return Ok((tokenizer, false));
    }
    Ok((checkpoint.tokenizer()?, true))
}

fn base_tokenizer(run: &Run, progress: &mut dyn FnMut(Download)) -> Result<Option<Tokenizer>> {
    let mut base = run.clone();
    base.data.tokenizer = None;
    base.tokenizer(progress)
}

/// Drops the config's special ids that mean something else to the run's `tokenizer` than to the
/// `earlier` one, which the config came with.
fn drop_stale_ids(
    run: &Run,
    rules: Rules,
    config: &mut ModelConfig,
    earlier: Option<&Tokenizer>,
    tokenizer: &Tokenizer,
) {
    let has_changed = |id| match earlier.filter(|it| it.is_readable()) {
        Some(earlier) => earlier.text_of(id) != tokenizer.text_of(id),
        None => run.model.fresh || !tokenizer.is_added(id),
    };
    // The padding row is part of the arithmetic, which a stored run keeps.
    let stays = |key: &str| {
        run.model.config.contains_key(key) || rules == Rules::First && key == "pad_token_id"
    };
    config.drop_special_ids(&|key, id| !stays(key) && has_changed(id));
}

/// Applies the run file's choices.
fn prepare(run: &Run, tokenizer: &mut Tokenizer, checkpoint: Option<&Checkpoint>) -> Result<()> {
    if let Some(path) = &run.data.chat_template {
        let checked =
            tokenizer.set_chat_template(path).and_then(|()| match tokenizer.is_readable() {
                true => ChatTemplate::of(tokenizer).map(drop),
                false => Ok(()),
            });
        checked.map_err(|error| run.error_at("data.chat_template", error.to_string()))?;
    }
    if tokenizer.template_tells_date() {
        let stored = checkpoint.map(Checkpoint::tokenizer).transpose()?.flatten();
        tokenizer.pin_template_date(stored.as_ref());
    }
    if let Some(splits) = run.data.split_special_tokens {
        tokenizer.split_special_tokens(splits);
    }
    tokenizer.allow_length(run.data.sequence_length);
    let started = tokenizer.set_start(&run.data.start_of_document);
    started.map_err(|error| run.error_at("data.start_of_document", error.to_string()))
}
