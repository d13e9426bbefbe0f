//! How processes find each other through a folder that they share, with no open port.
//!
//! Rank 0 writes a `call` with a new random token. Each other rank writes an `answer` that repeats
//! the token and adds its own. Rank 0 checks the answers, and writes a `verdict` that lists their
//! tokens. A file is believed only by a rank that finds its own token in it, so whatever an earlier
//! launch has left behind is passed over, and no clocks have to agree.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use paceline_device::transport::{Alarm, Wait};
use paceline_device::{Error, Result};

use super::Process;
use crate::atomic_file;

/// How long a rank that knows the launch has failed stays, so that the others learn why.
const FAREWELL: Duration = Duration::from_secs(2);

/// The files through which the ranks of a launch talk.
#[derive(Clone, Debug)]
pub(super) struct Folder(pub PathBuf);

impl Folder {
    /// Writes a file such that no reader sees a part of it.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.0.join(name);
        let written = fs::create_dir_all(&self.0)
            .and_then(|()| atomic_file::write(&path, |draft| fs::write(draft, text)));
        written.map_err(|error| Error::File(format!("cannot write {}: {error}", path.display())))
    }

    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.0.join(name)).ok()
    }

    /// What follows `prefix` in the names of the files that begin with it. Listing the folder also
    /// makes a network file system forget that a file was missing.
    pub fn list(&self, prefix: &str) -> Vec<String> {
        let names =
            fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| Some(name.to_str()?.strip_prefix(prefix)?.to_owned())).collect()
    }

    fn path(&self) -> &Path {
        &self.0
    }
}

fn token() -> String {
    let word = || RandomState::new().hash_one((SystemTime::now(), std::process::id()));
    format!("{:016x}{:016x}", word(), word())
}

/// How long a rank sleeps between two looks. A large world goes easy on the file system.
pub(super) fn pause(world_size: usize) -> Duration {
    Duration::from_millis((4 * world_size as u64).clamp(20, 1000))
}

/// What the ranks have agreed on.
#[derive(Debug, PartialEq)]
pub(super) struct Outcome {
    /// Tells this launch from all others.
    pub launch: String,
    /// What rank 0 had to hand out.
    pub secret: String,
}

/// One rank's part in the rendezvous.
pub(super) struct Rendezvous<'a> {
    pub folder: &'a Folder,
    pub process: Process,
    pub alarm: &'a Alarm,
    /// Lines that all ranks must have in common, or why this rank cannot take part.
    pub settings: Result<String>,
}

struct Answer {
    token: String,
    settings: Result<String, String>,
}

impl Rendezvous<'_> {
    /// Returns once every rank has come with the same settings. Only rank 0 calls `secret`.
    pub fn attend(self, secret: impl FnOnce() -> Result<String>) -> Result<Outcome> {
        let outcome = if self.process.rank == 0 { self.lead(secret) } else { self.follow() };
        self.settings.and(outcome)
    }

    fn lead(&self, secret: impl FnOnce() -> Result<String>) -> Result<Outcome> {
        for stale in self.folder.list("stopped-") {
            let _ = fs::remove_file(self.folder.path().join(format!("stopped-{stale}")));
        }
        let launch = token();
        self.folder.write("call", &launch)?;
        let mut answers = BTreeMap::new();
        let secret = self.collect(&launch, &mut answers).and_then(|()| secret());
        let tokens: Vec<&str> = answers.values().map(|answer| answer.token.as_str()).collect();
        let (kind, text) = match &secret {
            Ok(secret) => ("go", secret.clone()),
            Err(Error::Invalid { reason, .. }) => ("refused", reason.clone()),
            Err(error) => ("failed", error.to_string()),
        };
        self.folder.write("verdict", &format!("{}\n{kind}\n{text}", tokens.join(" ")))?;
        Ok(Outcome { launch, secret: secret? })
    }

    fn collect(&self, launch: &str, answers: &mut BTreeMap<usize, Answer>) -> Result<()> {
        let began = Instant::now();
        let mut refused_at = None;
        loop {
            self.read_answers(launch, answers);
            let refusal = self.refusal(answers);
            let missing: Vec<usize> =
                (1..self.process.world_size).filter(|rank| !answers.contains_key(rank)).collect();
            match refusal {
                Some(reason)
                    if missing.is_empty()
                        || refused_at.get_or_insert_with(Instant::now).elapsed() > FAREWELL =>
                {
                    return Err(Error::invalid("launch", reason));
                }
                Some(_) => {}
                None if missing.is_empty() => return Ok(()),
                None => self.alarm.check(&self.wait(missing), began.elapsed())?,
            }
            thread::sleep(pause(self.process.world_size));
        }
    }

    fn read_answers(&self, launch: &str, answers: &mut BTreeMap<usize, Answer>) {
        for rank in self.folder.list("answer-").iter().filter_map(|rank| rank.parse().ok()) {
            if answers.contains_key(&rank) {
                continue;
            }
            let text = self.folder.read(&format!("answer-{rank}")).unwrap_or_default();
            if let [call, token, kind, rest] = text.splitn(4, '\n').collect::<Vec<_>>()[..]
                && call == launch
            {
                let settings =
                    if kind == "ready" { Ok(rest.to_owned()) } else { Err(rest.to_owned()) };
                answers.insert(rank, Answer { token: token.to_owned(), settings });
            }
        }
    }

    /// Why these ranks cannot run together.
    fn refusal(&self, answers: &BTreeMap<usize, Answer>) -> Option<String> {
        let own = match &self.settings {
            Ok(own) => own,
            Err(error) => return Some(format!("rank 0 cannot start: {error}")),
        };
        answers.iter().find_map(|(rank, answer)| match &answer.settings {
            Err(problem) => Some(format!("rank {rank} cannot start: {problem}")),
            Ok(theirs) if theirs == own => None,
            Ok(theirs) => Some(format!(
                "the ranks were started with different settings: rank 0 has {}, and rank {rank} has {}",
                only_in(own, theirs),
                only_in(theirs, own)
            )),
        })
    }

    fn follow(&self) -> Result<Outcome> {
        let (began, own) = (Instant::now(), token());
        let mut answered = None;
        loop {
            self.folder.list("");
            if let Some(launch) =
                self.folder.read("call").filter(|call| Some(call) != answered.as_ref())
            {
                let body = self
                    .settings
                    .as_ref()
                    .map_or_else(|error| format!("unable\n{error}"), |own| format!("ready\n{own}"));
                self.folder.write(
                    &format!("answer-{}", self.process.rank),
                    &format!("{launch}\n{own}\n{body}"),
                )?;
                answered = Some(launch);
            }
            let verdict = self.folder.read("verdict").unwrap_or_default();
            if let [tokens, kind, text] = verdict.splitn(3, '\n').collect::<Vec<_>>()[..]
                && tokens.contains(&own)
            {
                return match kind {
                    "go" => Ok(Outcome {
                        launch: answered.unwrap_or_default(),
                        secret: text.to_owned(),
                    }),
                    "refused" => Err(Error::invalid("launch", text)),
                    _ => Err(Error::Transport(text.to_owned())),
                };
            }
            if let (Err(error), true) = (&self.settings, began.elapsed() > FAREWELL) {
                return Err(error.clone());
            }
            if self.alarm.reason().is_some() || self.alarm.is_overdue(began.elapsed()) {
                self.alarm.check(&self.wait(self.missing(answered.as_deref())), began.elapsed())?;
            }
            thread::sleep(pause(self.process.world_size));
        }
    }

    /// The ranks that a follower is still waiting for.
    fn missing(&self, launch: Option<&str>) -> Vec<usize> {
        let mut answers = BTreeMap::new();
        self.read_answers(launch.unwrap_or_default(), &mut answers);
        let missing: Vec<usize> =
            (1..self.process.world_size).filter(|rank| !answers.contains_key(rank)).collect();
        if launch.is_none() || missing.is_empty() { vec![0] } else { missing }
    }

    fn wait(&self, peers: Vec<usize>) -> Wait {
        let purpose = format!(
            "the start, through {}, which all ranks must share",
            self.folder.path().display()
        );
        Wait { rank: self.process.rank, peers, purpose }
    }
}

/// The first few lines of `ours` that `theirs` lacks.
fn only_in(ours: &str, theirs: &str) -> String {
    let lines = ours.lines().filter(|line| !theirs.lines().any(|other| other == *line));
    let quoted: Vec<String> = lines.take(3).map(|line| format!("`{line}`")).collect();
    if quoted.is_empty() { "nothing of the kind".to_owned() } else { quoted.join(", ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each given rank's result, in a world of three. Rank 0 comes last.
    fn launch(
        folder: &Folder,
        ranks: &[(usize, Result<&str>)],
        secret: &str,
        timeout: f64,
    ) -> Vec<Result<Outcome>> {
        let attend = |(rank, settings): &(usize, Result<&str>)| {
            thread::sleep(Duration::from_millis(if *rank == 0 { 60 } else { 0 }));
            let process = Process { rank: *rank, world_size: 3, local_rank: 0 };
            let (alarm, settings) =
                (Alarm::new(Duration::from_secs_f64(timeout)), settings.clone().map(str::to_owned));
            Rendezvous { folder, process, alarm: &alarm, settings }.attend(|| Ok(secret.to_owned()))
        };
        thread::scope(|scope| {
            let threads: Vec<_> =
                ranks.iter().map(|rank| scope.spawn(move || attend(rank))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    fn messages(ranks: &[(usize, Result<&str>)], timeout: f64) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        let results = launch(&Folder(dir.path().to_owned()), ranks, "id", timeout);
        results.into_iter().map(|result| result.unwrap_err().to_string()).collect()
    }

    #[test]
    fn what_an_earlier_launch_left_is_never_taken() {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder(dir.path().to_owned());
        let all = [0, 1, 2].map(|rank| (rank, Ok("a = 1")));
        for secret in ["old id", "new id"] {
            let outcomes: Vec<Outcome> =
                launch(&folder, &all, secret, 30.0).into_iter().map(Result::unwrap).collect();
            assert!(
                outcomes.iter().all(|outcome| outcome.secret == secret && *outcome == outcomes[0])
            );
        }
        let alone = launch(&folder, &all[1..2], "", 0.2).remove(0).unwrap_err().to_string();
        assert!(alone.starts_with("rank 1 was waiting for rank 0"), "{alone}");
        let alone = launch(&folder, &all[..1], "", 0.2).remove(0).unwrap_err().to_string();
        assert!(alone.starts_with("rank 0 was waiting for ranks 1, 2"), "{alone}");
    }

    #[test]
    fn every_rank_learns_which_one_never_started() {
        for message in messages(&[(0, Ok("")), (2, Ok(""))], 1.0) {
            assert!(message.contains("was waiting for rank 1 (the start"), "{message}");
        }
    }

    #[test]
    fn every_rank_learns_which_setting_differs() {
        for message in messages(
            &[(0, Ok("a = 1\nb = 2")), (1, Ok("a = 1\nb = 2")), (2, Ok("a = 1\nb = 3"))],
            30.0,
        ) {
            assert!(message.ends_with("rank 0 has `b = 2`, and rank 2 has `b = 3`"), "{message}");
        }
    }

    #[test]
    fn every_rank_learns_why_one_cannot_start() {
        for message in messages(
            &[(0, Ok("")), (1, Err(Error::Unavailable("no GPU".into()))), (2, Ok(""))],
            30.0,
        ) {
            assert!(message.ends_with("no GPU"), "{message}");
        }
    }
}
