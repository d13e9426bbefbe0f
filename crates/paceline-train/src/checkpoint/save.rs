//! Asynchronous checkpoints: each rank copies its part and writes it on another thread while
//! training goes on. The first rank publishes the checkpoint once all have finished.

use std::fs;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use paceline::Group;
use paceline::internal::Shards;
use paceline_device::Bytes;

use super::job::Job;
use super::manifest::{self, LossScale, Manifest, Skips, StateNames};
use super::pruning::Pruning;
use super::publish::{Publisher, RankFile, Warning};
use super::snapshot::Snapshot;
use super::store::{is_part, part_name};
use super::{Identity, Store};
use crate::data::Position;
use crate::ranks::{from_all, on_any_rank};
use crate::run_file::Run;
use crate::step::Trainer;
use crate::{Error, Note, Result, thread_pool};

/// How often a rank that waits for its disk tells the others so, or they would take it for dead.
const HEARTBEAT: Duration = Duration::from_millis(200);

/// One rank's side of saving. All ranks make the same calls at the same points of the run.
pub(crate) struct Saver<'a> {
    run: &'a Run,
    world: Group,
    note: Note<'a>,
    identity: Identity,
    publisher: Arc<Publisher>,
    snapshot: Arc<Mutex<Snapshot>>,
    /// The size of this rank's file.
    own_bytes: usize,
    /// Whether some rank writes its file from offloaded state itself.
    borrows_state: bool,
    /// Faults the snapshot's pages in, during the first steps.
    preparation: Job<()>,
    pending: Option<Save>,
    /// The step of the newest checkpoint, or 0.
    newest: u64,
    /// The longest that a save of this start has taken.
    slowest: Option<Duration>,
    pruning: Pruning,
    /// Whether the last pruning kept more than the settings ask for.
    has_spares: bool,
}

struct Save {
    step: u64,
    began: Instant,
    stage: Stage,
}

enum Stage {
    Writing(Job<RankFile>, Box<Manifest>),
    /// With the checkpoint's size, and the longest that a rank's training waited.
    Publishing(Job<Warning>, Bytes, Duration),
}

fn locked(snapshot: &Mutex<Snapshot>) -> MutexGuard<'_, Snapshot> {
    snapshot.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'a> Saver<'a> {
    /// Each checkpoint will hold `side_files`: paths from its folder, with their content.
    pub fn new(
        trainer: &Trainer<'a>,
        identity: Identity,
        side_files: Vec<(String, Vec<u8>)>,
        note: Note<'a>,
    ) -> Result<Self> {
        let (run, world) = (trainer.runner.run, trainer.runner.mesh.world().clone());
        let fits = |name| manifest::stays_inside(name) && !is_part(name) && name != manifest::FILE;
        if let Some((name, _)) = side_files.iter().find(|(name, _)| !fits(name.as_str())) {
            return Err(Error::input(format!(
                "a checkpoint cannot hold a tokenizer file with the name {name:?}; rename it"
            )));
        }
        let structure = trainer.runner.structure;
        let publisher = Arc::new(Publisher {
            store: Store::of(&run.run.dir),
            side_files: if world.rank() == 0 { side_files } else { Vec::new() },
            values: run.optimizer.saved_values(&structure.tensors),
            parameters: structure.parameters(),
        });
        thread_pool::start()?;
        let snapshot = Snapshot::of(trainer)?;
        let borrows_state = on_any_rank(&world, snapshot.borrows_state())?;
        let (own_bytes, snapshot) = (snapshot.bytes(), Arc::new(Mutex::new(snapshot)));
        let shared = Arc::clone(&snapshot);
        let preparation = Job::start(move || {
            locked(&shared).fault_in();
            Ok(())
        });
        let settings = run.checkpoint.clone();
        Ok(Self {
            run,
            world,
            note,
            identity,
            publisher,
            snapshot,
            own_bytes,
            borrows_state,
            preparation,
            pending: None,
            newest: 0,
            slowest: None,
            pruning: Pruning { settings, last_update: 0, skips: Skips::default() },
            has_spares: false,
        })
    }

    /// Prunes what the checkpoint of step `done` has replaced, if the run resumes from one. Then it
    /// refuses, on all ranks, a disk that has no room for the next.
    pub fn begin_after(&mut self, done: u64, skips: Skips) -> Result<()> {
        (self.newest, self.pruning.skips) = (done, skips);
        if done > 0 {
            self.prune();
        }
        let tensor_bytes = from_all(&self.world, &self.own_bytes)?.into_iter().sum();
        let check = || self.publisher.check_room(self.run, done, tensor_bytes);
        let warning = if self.world.rank() == 0 { check() } else { Ok(None) };
        for warning in from_all(&self.world, &warning)? {
            warning?.iter().for_each(|it| (self.note)(&format!("warning: {it}.")));
        }
        Ok(())
    }

    /// Takes note that `step` is done, with `skips` at its end. A step that was not skipped shows
    /// that the checkpoints before it are sound.
    pub fn follow(&mut self, step: u64, skips: Skips) {
        self.pruning.skips = skips;
        if skips.steps == 0 {
            self.pruning.last_update = step;
        }
        self.prune_if_due();
    }

    /// The step of the newest checkpoint that is published, or 0.
    pub fn newest(&self) -> u64 {
        self.newest
    }

    /// The time to allow for the save that is under way, if any, and for one more.
    pub fn time_needed(&self) -> Duration {
        /// What a rank is taken to write in a second, until a save has been timed.
        const SLOW_DISK_BYTES: f64 = 2e8;
        let guess = || Duration::from_secs_f64(self.own_bytes as f64 / SLOW_DISK_BYTES);
        let each = self.slowest.map_or_else(guess, |took| took.mul_f64(1.5));
        each + self
            .pending
            .as_ref()
            .map_or(Duration::ZERO, |it| each.saturating_sub(it.began.elapsed()))
    }

    /// Whether older checkpoints are kept only until the newest is known to be sound.
    pub fn has_spares(&self) -> bool {
        self.has_spares
    }

    /// Removes those older checkpoints. Call it after a finite trial step on the newest weights.
    pub fn prune_spares(&mut self) {
        self.follow(self.newest + 1, Skips::default());
    }

    fn prune_if_due(&mut self) {
        if self.has_spares && self.pending.is_none() && !self.pruning.keeps_spares(self.newest) {
            self.prune();
        }
    }

    fn prune(&mut self) {
        self.has_spares = self.pruning.keeps_spares(self.newest);
        if self.world.rank() == 0
            && let Some(warning) = self.pruning.apply(&self.publisher.store, self.newest)
        {
            (self.note)(&format!("warning: {warning}"));
        }
    }

    /// Starts to save the state after `step`, once the save before it is done.
    pub fn save(&mut self, step: u64, trainer: &Trainer<'_>, position: &Position) -> Result<()> {
        let began = Instant::now();
        self.finish()?;
        self.preparation.wait(Duration::MAX);
        locked(&self.snapshot).take()?;
        let scale = trainer.optimizer.loss_scale_state();
        // A rank whose stages are all frozen counts no updates.
        let updates = from_all(&self.world, &trainer.optimizer.updates())?.into_iter().max();
        let manifest = Manifest {
            step,
            updates: updates.unwrap_or(0),
            skips: self.pruning.skips,
            loss_scale: scale
                .map(|it| LossScale { scale: it.scale, steady_steps: it.steady_steps }),
            state: StateNames::new(&self.run.optimizer.state_names()),
            position: position.clone(),
            run: self.identity.clone(),
            files: Default::default(),
        };
        let (folder, snapshot) = (self.publisher.store.partial(step), Arc::clone(&self.snapshot));
        let (name, held_up) = (part_name(self.world.rank()), began.elapsed());
        let job = Job::start(move || {
            fs::create_dir_all(&folder).map_err(|cause| Error::writing(&folder, cause))?;
            let snapshot = locked(&snapshot);
            Ok(RankFile {
                seal: snapshot.write(&folder.join(name))?,
                values: snapshot.values(),
                held_up,
            })
        });
        self.pending = Some(Save { step, began, stage: Stage::Writing(job, Box::new(manifest)) });
        Ok(())
    }

    /// Whether a save must be [finished](Self::finish) before the next step, since it has no copy.
    pub fn holds_training_up(&self) -> bool {
        self.borrows_state
    }

    /// Advances the save in progress, without blocking.
    pub fn poll(&mut self) -> Result<()> {
        self.advance(Duration::ZERO)
    }

    /// Returns once the last save is published.
    pub fn finish(&mut self) -> Result<()> {
        while self.pending.is_some() {
            self.advance(HEARTBEAT)?;
        }
        Ok(())
    }

    /// Gives up a save that has just begun, since its weights have turned out to be ruined.
    pub fn abandon(&mut self) -> Result<()> {
        let Some(Save { stage: Stage::Writing(mut job, _), .. }) = self.pending.take() else {
            return Ok(());
        };
        while on_any_rank(&self.world, job.wait(HEARTBEAT).is_none())? {}
        self.sweep();
        Ok(())
    }

    /// Frees the disk of a partial save. The next start does the same, so a failure changes nothing.
    fn sweep(&self) {
        if self.world.rank() == 0 {
            let _ = self.publisher.store.sweep();
        }
    }

    fn advance(&mut self, patience: Duration) -> Result<()> {
        let Some(mut save) = self.pending.take() else { return Ok(()) };
        let is_done = self.is_done(&mut save, patience).map_err(|cause| {
            self.sweep();
            let step = save.step;
            Error::failure(format!(
                "step {step} was not saved, and earlier checkpoints stand: {cause}"
            ))
        })?;
        self.pending = (!is_done).then_some(save);
        self.prune_if_due();
        Ok(())
    }

    fn is_done(&mut self, save: &mut Save, patience: Duration) -> Result<bool> {
        match &mut save.stage {
            Stage::Writing(job, manifest) => {
                let Some(parts) = job.agreed(&self.world, patience)? else { return Ok(false) };
                let bytes = Bytes(parts.iter().map(|part| part.seal.bytes as usize).sum());
                let held_up = parts.iter().map(|part| part.held_up).max().unwrap_or_default();
                let publisher = (self.world.rank() == 0).then(|| Arc::clone(&self.publisher));
                let (manifest, pruning) = (Manifest::clone(manifest), self.pruning.clone());
                self.has_spares = pruning.keeps_spares(save.step);
                let publish =
                    move || publisher.map_or(Ok(None), |it| it.publish(manifest, &parts, &pruning));
                save.stage = Stage::Publishing(Job::start(publish), bytes, held_up);
                Ok(false)
            }
            Stage::Publishing(job, bytes, held_up) => {
                let Some(warnings) = job.agreed(&self.world, patience)? else { return Ok(false) };
                let took = save.began.elapsed();
                self.slowest = self.slowest.max(Some(took));
                (self.note)(&format!(
                    "Saved {} ({bytes}) in {:.1} s; it held training up for {:.2} s.",
                    self.publisher.store.folder(save.step).display(),
                    took.as_secs_f64(),
                    if self.borrows_state { took } else { *held_up }.as_secs_f64(),
                ));
                warnings.iter().flatten().for_each(|it| (self.note)(&format!("warning: {it}")));
                self.newest = save.step;
                Ok(true)
            }
        }
    }
}
