//! What the ranks of one process fetch and open together, before their first step.

use std::sync::{Arc, Mutex, PoisonError};

use paceline::nn::Storage;
use paceline::{Device, Group, Mesh};

use super::basis::Basis;
use super::memory;
use super::reference::{self, Wanted};
use super::waves::in_waves;
use super::{Event, Report, Runner};
use crate::Result;
use crate::checkpoint::{Base, BaseWeights, Checkpoint, Source, Store, check_base};
use crate::data::{self, Corpus, Holds};
use crate::hf::{ModelConfig, Weights};
use crate::hub::Download;
use crate::model::{LogicalTensor, Model};
use crate::pairs::Reference;
use crate::plan::Task;
use crate::run_file::Run;

/// What the ranks of one process share. The first rank to need a part makes it, so progress is
/// reported for the process and not for a rank.
pub(super) struct Setup<'a> {
    pub run: &'a Run,
    task: Task,
    report: Report<'a>,
    basis: Shared<Basis>,
    corpus: Shared<Corpus>,
    /// The weights that the run file names, and those of a checkpoint's base model.
    weights: Shared<BaseWeights>,
    base: Shared<BaseWeights>,
}

/// All that a rank reads, but the weights.
pub(super) struct Inputs {
    pub basis: Arc<Basis>,
    pub corpus: Arc<Corpus>,
    /// The hub's commit of `model.from`.
    pub commit: Option<String>,
    /// The rank's [room](Run::with_room).
    pub room: usize,
}

impl<'a> Setup<'a> {
    /// Refuses a new run whose model cannot work before any rank is started. No weights are fetched.
    pub fn new(run: &'a Run, task: Task, report: Report<'a>) -> Result<Self> {
        let is_new = Store::of(&run.run.dir).steps().unwrap_or_default().is_empty();
        if is_new && run.run.start_from.is_none() {
            let config = run.model_config(&mut |download| report(Event::Download(download)))?;
            run.structure(config.architecture())?;
        }
        Ok(Self::unchecked(run, task, report))
    }

    /// Like [`Self::new`], for a task that may never need the run's own model.
    pub fn unchecked(run: &'a Run, task: Task, report: Report<'a>) -> Self {
        let (basis, corpus, weights, base) = Default::default();
        Self { run, task, report, basis, corpus, weights, base }
    }

    /// Checks that the run fits in memory, and opens its data. All ranks call this.
    pub fn open(
        &self,
        checkpoint: Option<&Checkpoint>,
        device: &Device,
        mesh: &Mesh,
    ) -> Result<Inputs> {
        let Self { run, report, .. } = *self;
        let commit = self.agree_on_commit(checkpoint, mesh)?;
        let basis =
            in_waves(mesh.world(), || self.basis.get(|| Basis::new(run, checkpoint, report)))?;
        // Checked before the data, whose error would give advice that does not work for a resume.
        checkpoint.map_or(Ok(()), |it| it.check_shape(&basis.config))?;
        let (corpus, room) = self.open_for(&basis, device, mesh)?;
        Ok(Inputs { corpus, basis, commit, room })
    }

    /// Checks that the model of `basis` fits in memory, and opens the data. It also returns the
    /// rank's [room](Run::with_room). All ranks call this.
    pub fn open_for(
        &self,
        basis: &Basis,
        device: &Device,
        mesh: &Mesh,
    ) -> Result<(Arc<Corpus>, usize)> {
        let Self { run, task, report, .. } = *self;
        let model = (&basis.config, &basis.structure);
        let room = memory::prepare(run, model, task, (device, mesh), self.report_of(mesh))?;
        let corpus = || self.corpus.get(|| open_corpus(run, basis, task, report));
        Ok((in_waves(mesh.world(), corpus)?, room))
    }

    /// Has all ranks take `model.from` from one commit: the checkpoint's, or else the first rank's.
    fn agree_on_commit(
        &self,
        checkpoint: Option<&Checkpoint>,
        mesh: &Mesh,
    ) -> Result<Option<String>> {
        let stored = checkpoint.map(Checkpoint::identity).filter(|it| it.has_base_of(self.run));
        let own = match stored {
            Some(identity) => identity.commit().map(str::to_owned),
            None if mesh.world().rank() == 0 => self.run.model_commit(&mut self.progress())?,
            None => None,
        };
        let first = mesh.world().exchange(own.unwrap_or_default().as_bytes())?.swap_remove(0);
        let commit = String::from_utf8(first).ok().filter(|commit| !commit.is_empty());
        Ok(commit.inspect(|commit| self.run.pin_model_commit(commit)))
    }

    /// Gives `model` the weights of the base model of `checkpoint`, or without one all that the run
    /// starts from. It returns what the run's checkpoints must record of the base. All ranks call it.
    pub fn load(
        &self,
        checkpoint: Option<&Checkpoint>,
        config: &ModelConfig,
        model: &Model,
        mesh: &Mesh,
    ) -> Result<Option<Base>> {
        let Some(checkpoint) = checkpoint else { return self.start(config, model, mesh) };
        let Some(mut base) = checkpoint.identity().base.clone() else { return Ok(None) };
        if checkpoint.identity().moved_base(self.run, None).is_some() {
            base.source = self.source()?;
        }
        let owner = checkpoint.folder();
        let open = || self.base.get(|| base.open(owner, config, &mut self.progress()));
        let weights = in_waves(mesh.world(), open)?;
        base.verify(owner, config, &weights, mesh.world())?;
        weights.fill(model, &|tensor| !tensor.trained).map(|()| Some(base))
    }

    fn start(&self, config: &ModelConfig, model: &Model, mesh: &Mesh) -> Result<Option<Base>> {
        self.start_weights(config, model, mesh)?;
        if !config.architecture().is_tuned() {
            return Ok(None);
        }
        let (run, source, weights) = (self.run, self.source()?, self.named_weights(config)?);
        if let Some(adapter) = run.adapter(&mut self.progress())? {
            let report = self.report_of(mesh);
            let note = &|line: &str| report(Event::Note(line));
            check_base(&adapter, config, (&source, &weights), mesh.world(), note)?;
        }
        if self.task != Task::Train || !run.run.save {
            return Ok(None);
        }
        let fingerprint = weights.fingerprint(config, mesh.world())?;
        Ok(Some(Base::new(source, run.model.config.clone(), fingerprint)))
    }

    /// Gives `model` the weights of `model.from` and `lora.from`, or fresh ones. All ranks call it.
    pub fn start_weights(&self, config: &ModelConfig, model: &Model, mesh: &Mesh) -> Result<()> {
        let is_adapter = |tensor: &LogicalTensor| tensor.place().is_adapter();
        in_waves(mesh.world(), || self.named_weights(config))?
            .fill(model, &|tensor| !is_adapter(tensor))?;
        match self.run.adapter(&mut self.progress())? {
            Some(adapter) => model.load_some(&adapter.weights(config)?, &is_adapter),
            None => model.draw_some(self.run.run.seed, &is_adapter),
        }
    }

    /// The tensors that the run only carries: those of its `checkpoint`, or else of `model.from`.
    pub fn carried(
        &self,
        checkpoint: Option<&Checkpoint>,
        config: &ModelConfig,
    ) -> Result<Option<Vec<u8>>> {
        checkpoint.map_or_else(|| self.named_weights(config)?.carried(), Checkpoint::carried)
    }

    fn named_weights(&self, config: &ModelConfig) -> Result<Arc<BaseWeights>> {
        self.weights.get(|| {
            if let Some(folder) = self.run.base_checkpoint().filter(|_| !self.run.model.fresh) {
                return Ok(BaseWeights::Saved(Box::new(Checkpoint::open(folder)?)));
            }
            let weights = self.run.weights(config, &mut self.progress())?;
            let notes = weights.iter().flat_map(Weights::notes);
            notes.for_each(|line| (self.report)(Event::Note(line)));
            Ok(weights.map_or(BaseWeights::Drawn { seed: self.run.run.seed }, BaseWeights::Files))
        })
    }

    fn source(&self) -> Result<Source> {
        Ok(Source::of(self.run, self.run.model_commit(&mut self.progress())?.as_deref()))
    }

    /// For DPO, the reference's scores of the `wanted` pairs. What lies in `run.dir` is this run's
    /// only if it `has_checkpoint`. All ranks call this, before they make their model.
    pub fn reference<'b>(
        &self,
        wanted: impl FnOnce() -> Wanted<'b>,
        (Basis { config, structure, .. }, room): (&Basis, usize),
        has_checkpoint: bool,
        device: &Device,
        mesh: &Mesh,
    ) -> Result<Reference> {
        let run = &self.run.with_room(room);
        if run.holds() != Holds::Pairs {
            return Ok(Reference::new());
        }
        let start = || {
            let runner = Runner::with_storage(Storage::Frozen, run, structure, device, mesh)?;
            self.start_weights(config, &runner.model, mesh).map(|()| runner)
        };
        let mut scores = if has_checkpoint { reference::stored(run) } else { Reference::new() };
        let has_grown = wanted().complete(&mut scores, mesh, start, self.report_of(mesh))?;
        if has_grown && self.task == Task::Train && run.run.save && mesh.world().rank() == 0 {
            reference::store(run, &scores)?;
        }
        Ok(scores)
    }

    /// Drops what was made for a checkpoint that has turned out to be damaged. All ranks call this.
    pub fn forget(&self, world: &Group) -> Result<()> {
        world.barrier()?;
        self.basis.forget();
        self.corpus.forget();
        self.base.forget();
        Ok(world.barrier()?)
    }

    /// The process's report for the first rank, and silence for the others.
    pub fn report_of(&self, mesh: &Mesh) -> Report<'a> {
        if mesh.world().rank() == 0 { self.report } else { &|_| {} }
    }

    fn progress(&self) -> impl FnMut(Download<'_>) {
        |download| (self.report)(Event::Download(download))
    }
}

/// The data that `task` reads.
pub(super) fn open_corpus(
    run: &Run,
    basis: &Basis,
    task: Task,
    report: Report<'_>,
) -> Result<Corpus> {
    let context = data::Context {
        tokenizer: basis.tokenizer.as_ref(),
        vocabulary_size: basis.config.architecture().vocabulary,
        end_of_sequence: basis.end_of_sequence,
        seed: run.run.seed,
        cache_dir: &data::default_cache_dir(),
        rules: basis.rules,
    };
    let progress = &mut |progress: data::Progress<'_>| report(Event::Data(progress));
    let corpus = match task {
        Task::Train => Corpus::open(&run.data, context, progress)?,
        Task::Evaluate => Corpus::open_validation(&run.data, context, progress)?,
    };
    if corpus.holds() != Holds::Pairs && (run.states("dpo") || run.states("dpo.beta")) {
        let cause = "is for rows with prompt, chosen and rejected, and the data has none; \
                     remove [dpo], or name files of such pairs";
        return Err(run.error_at("dpo.beta", cause));
    }
    if task == Task::Train && run.data.shift && !corpus.has_documents() {
        let cause = "is for documents, and examples are never cut; remove the key";
        return Err(run.error_at("data.shift", cause));
    }
    Ok(corpus)
}

/// Something that the first rank to want it makes for all ranks of the process.
struct Shared<T>(Mutex<Option<Arc<T>>>);

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T> Shared<T> {
    fn forget(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn get(&self, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let value = slot.take().map_or_else(|| make().map(Arc::new), Ok)?;
        Ok(Arc::clone(slot.insert(value)))
    }
}
