//! Takes `run.dir` for one run: locks it, protects the user's files in it, and writes `model/`
//! and `adapter/`.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{ADAPTER_FOLDER, Checkpoint, SavedModel, Store};
use crate::hf::{Existing, Export, FloatType, RECORD_FILE};
use crate::run_file::Run;
use crate::{Error, Note, Result, record};

const LOCK_FILE: &str = ".paceline-lock";
/// Says which checkpoint `model/` was made from, once that is done.
const ORIGIN_FILE: &str = ".paceline-model";

/// The folder of a run, which no other run can take while this lives. The system releases the
/// lock when the process ends, however it does.
pub struct RunDir {
    path: PathBuf,
    /// The folders that had to be made for it, innermost first.
    made: Vec<PathBuf>,
    _lock: File,
}

impl RunDir {
    /// Locks the folder, and refuses one in which the run would overwrite what is not its own.
    pub fn take(path: &Path, note: Note<'_>) -> Result<Self> {
        let absent = path.ancestors().take_while(|it| !it.exists() && *it != Path::new(""));
        let made = absent.map(Path::to_owned).collect();
        let taken = Self { _lock: lock(path, note)?, path: path.to_owned(), made };
        let model = Self::model(path);
        model.check()?;
        let is_fresh = Store::of(path).steps()?.is_empty();
        let has_model = fs::read_dir(&model.folder).is_ok_and(|mut it| it.next().is_some());
        let way_out = "move it or choose another run.dir";
        if is_fresh && has_model {
            let cause = "an earlier run wrote this model, and left no checkpoint to carry on from";
            return Err(Error::reading(&model.folder, format!("{cause}; {way_out}")));
        }
        if let Some(file) = record::foreign_file(path).filter(|_| is_fresh) {
            let cause = "the run would overwrite this file, which Paceline did not write";
            return Err(Error::reading(&file, format!("{cause}; {way_out}")));
        }
        Ok(taken)
    }

    fn model(run_dir: &Path) -> Export {
        Export::new(run_dir.join("model"), FloatType::F32, Existing::ReplaceOwn)
    }

    fn adapter(run_dir: &Path) -> Export {
        Export::new(run_dir.join(ADAPTER_FOLDER), FloatType::F32, Existing::ReplaceOwn)
    }

    /// Refuses an `adapter/` that `run` would overwrite, unless it is the run's own.
    pub(crate) fn check_adapter(run: &Run) -> Result<()> {
        let adapter = Self::adapter(&run.run.dir);
        if run.lora.is_none() || !run.run.save {
            return Ok(());
        }
        adapter.check()?;
        if adapter.folder.join(RECORD_FILE).exists() && Store::of(&run.run.dir).steps()?.is_empty()
        {
            let cause = "an earlier run wrote this adapter, and left no checkpoint to carry on \
                         from; move it or choose another run.dir";
            return Err(Error::reading(&adapter.folder, cause));
        }
        Ok(())
    }

    /// The folder `model/` in `run_dir`, if it is there and was made from `checkpoint`.
    pub(crate) fn model_of(run_dir: &Path, checkpoint: &Checkpoint) -> Option<PathBuf> {
        let is_from_it = fs::read_to_string(run_dir.join(ORIGIN_FILE)).ok()? == origin(checkpoint);
        let folder = Self::model(run_dir).folder;
        let lacks_adapter = !checkpoint.config().adapters().is_empty()
            && !Self::adapter(run_dir).folder.join(RECORD_FILE).exists();
        (is_from_it && !lacks_adapter && folder.join(crate::hf::CONFIG_FILE).exists())
            .then_some(folder)
    }

    /// Makes `model/` from the checkpoint of `step`, and returns its path. The `adapter/` of a LoRA
    /// run comes first, since it is written even if the base model has gone meanwhile.
    pub(crate) fn write_model(run: &Run, step: u64, note: Note<'_>) -> Result<PathBuf> {
        let run_dir = &run.run.dir;
        let checkpoint =
            Checkpoint::open(&Store::of(run_dir).folder(step)).map_err(Error::failure)?;
        let (model, path) = (Self::model(run_dir), run_dir.join(ORIGIN_FILE));
        let note_origin = |text| fs::write(&path, text).map_err(|it| Error::writing(&path, it));
        note_origin(String::new())?;
        let origin = origin(&checkpoint);
        let base = checkpoint.identity().moved_base(run, None);
        let saved = SavedModel::of_checkpoint(checkpoint, base);
        if saved.has_adapter_to_export() {
            let adapter = Self::adapter(run_dir);
            saved.export_adapter(&adapter)?;
            note(&format!("The adapter is in {}.", adapter.folder.display()));
        }
        saved.export_model(&model, &mut |_| {}, |_| Ok(()))?;
        note_origin(origin)?;
        Ok(model.folder)
    }
}

impl Drop for RunDir {
    /// A run that was refused leaves nothing behind. Folders that hold anything stay.
    fn drop(&mut self) {
        let _ = fs::remove_file(self.path.join(LOCK_FILE));
        let _ = self.made.iter().try_for_each(fs::remove_dir);
    }
}

fn origin(checkpoint: &Checkpoint) -> String {
    format!("step {}, checksum {}\n", checkpoint.step(), checkpoint.checksum)
}

fn lock(run_dir: &Path, note: Note<'_>) -> Result<File> {
    let path = run_dir.join(LOCK_FILE);
    let unusable = |cause: io::Error| match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::writing(&path, cause),
        _ => Error::reading(run_dir, format!("it cannot serve as run.dir: {cause}")),
    };
    loop {
        fs::create_dir_all(run_dir).map_err(unusable)?;
        let file = File::options().append(true).create(true).open(&path).map_err(unusable)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                let cause = "another run is using this folder and holds its lock; \
                             stop that run, or choose another run.dir";
                return Err(Error::reading(run_dir, cause));
            }
            Err(TryLockError::Error(cause)) => {
                let path = path.display();
                note(&format!("warning: cannot lock {path} ({cause}); start no second run there."));
                return Ok(file);
            }
        }
        // A run that has just ended may have removed the lock file, and a lock on a removed file
        // excludes nobody.
        let locked = file.metadata().map_err(unusable)?.ino();
        if fs::metadata(&path).is_ok_and(|named| named.ino() == locked) {
            return Ok(file);
        }
    }
}
