//! Runs with several ranks: the same bits as one, and no hang when a rank fails.
//!
//! The tests for a GPU may run where they were not built. `PACELINE_BINARY` then names the binary.

#[cfg(feature = "mpi")]
mod mpi;
mod nccl;
mod threads;

use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde_json::Value;
use tempfile::TempDir;

const SCHEDULES: [&str; 5] = ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"];
const POLICIES: [&str; 4] = [
    "",
    "recompute.blocks=all",
    "recompute.norms=all recompute.activations=1",
    "recompute.blocks=1 recompute.norms=1 recompute.micro_batches=except_last",
];
const SHARDED: &str = "parallel.data=3 parallel.shard=weights";
/// No test waits longer for anything.
const PATIENCE: Duration = Duration::from_secs(120);

/// Seven layers, so that they divide over no pipeline; five micro-batches, the last one short; a
/// tied embedding; and a norm that gets clipped.
const RUN_FILE: &str = r#"
[run]
device = "cpu"
threads = 1
deterministic = true
timeout_seconds = 90

[data]
train = "text.txt"
validation = "text.txt"
tokenizer = "bytes"
sequence_length = 16

[train]
steps = 3
batch_size = 9
micro_batch_size = 2
validation_samples = 5

[optimizer]
learning_rate = 0.01
clip_norm = 0.5

[model.config]
vocab_size = 257
tie_word_embeddings = true
"#;
const LLAMA: &str = "model_type = 'llama'\nnum_hidden_layers = 7\nhidden_size = 32\nintermediate_size = 48\n\
                     num_attention_heads = 2\nnum_key_value_heads = 1\nmax_position_embeddings = 16";
/// What turns that Llama into a model with experts.
const EXPERTS: &str = "model.config.model_type=qwen3_moe model.config.num_experts=6 model.config.num_experts_per_tok=2 \
                       model.config.moe_intermediate_size=24 train.balance_weight=0.1";
/// With its three dropouts.
const GPT2: &str = "model_type = 'gpt2'\nn_layer = 7\nn_embd = 32\nn_head = 2\nn_positions = 16";

/// A folder with a run file and its text.
struct Project {
    folder: TempDir,
    runs: AtomicUsize,
}

/// What must not depend on the pipeline.
#[derive(PartialEq)]
struct Trained {
    /// Each line's loss, gradient norm and validation loss.
    metrics: Vec<[Value; 3]>,
    weights: Vec<u8>,
}

impl Project {
    fn new(model: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let text: String =
            (0..300).map(|number| format!("{number} squared is {}. ", number * number)).collect();
        fs::write(folder.path().join("text.txt"), text).unwrap();
        fs::write(folder.path().join("run.toml"), format!("{RUN_FILE}{model}")).unwrap();
        Self { folder, runs: AtomicUsize::new(0) }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `paceline train` into the folder `dir`, after the words of `launcher`, with a `--set` for each word of `sets`.
    fn command(&self, launcher: &[String], dir: &str, sets: &str) -> Command {
        let binary =
            env::var_os("PACELINE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_paceline").into());
        let mut words =
            launcher.iter().map(PathBuf::from).chain([fs::canonicalize(binary).unwrap()]);
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .arg("train")
            .arg(self.path("run.toml"))
            .arg(format!("--set=run.dir={}", self.path(dir).display()));
        command.args(sets.split_whitespace().map(|set| format!("--set={set}")));
        command
            .current_dir(self.folder.path())
            .env("HF_HUB_OFFLINE", "1")
            .env("XDG_CACHE_HOME", self.path("cache"));
        command
    }

    fn start(&self, command: Command) -> Running {
        let log = self.path(&format!("log-{}", self.runs.fetch_add(1, Ordering::Relaxed)));
        Running::start(command, log)
    }

    /// Trains to the end, in a folder of its own.
    #[track_caller]
    fn train(&self, launcher: &[String], sets: &str) -> Trained {
        let dir = format!("run-{}", self.runs.fetch_add(1, Ordering::Relaxed));
        self.train_in(&dir, launcher, sets)
    }

    #[track_caller]
    fn train_in(&self, dir: &str, launcher: &[String], sets: &str) -> Trained {
        self.start(self.command(launcher, dir, sets)).exits(0, &[]);
        assert!(!self.path(&format!("{dir}/.ranks")).exists());
        let lines = fs::read_to_string(self.path(&format!("{dir}/metrics.jsonl"))).unwrap();
        let lines = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let metrics: Vec<_> = lines
            .map(|line| ["loss", "grad_norm", "validation_loss"].map(|key| line[key].clone()))
            .collect();
        assert!(
            metrics.len() == 4 && metrics[2][1].is_f64() && metrics[3][2].is_f64(),
            "{metrics:?}"
        );
        Trained {
            metrics,
            weights: fs::read(self.path(&format!("{dir}/model/model.safetensors"))).unwrap(),
        }
    }

    #[track_caller]
    fn assert_trains_like(&self, expected: &Trained, launcher: &[String], sets: &str) {
        let found = self.train(launcher, sets);
        assert_eq!(found.metrics, expected.metrics, "{sets}");
        assert!(found.weights == expected.weights, "the weights differ with {sets}");
    }

    /// Data ranks with that `layout` must train as one rank does, but for rounding. They have unequal
    /// shares of a batch, and in the validation's last batch one has no sample.
    #[track_caller]
    fn assert_data_ranks_agree(&self, launcher: &[String], common: &str, layout: &str) {
        let common =
            format!("{common} train.precision=f32 train.batch_size=7 train.validation_samples=9");
        let sets = format!("{common} {layout}");
        let (whole, sharded) = (self.train(&[], &common), self.train(launcher, &sets));
        for (found, expected) in sharded.metrics.concat().iter().zip(whole.metrics.concat()) {
            let [found, expected] = [found, &expected].map(|it| it.as_f64().unwrap_or(0.0));
            assert!((found - expected).abs() <= 1e-4 * expected, "{found} against {expected}");
        }
    }

    /// Starts a run that would take hours, and returns once it has made a step.
    fn start_endless(&self, launcher: &[String], sets: &str) -> Running {
        let mut running = self.start(self.command(
            launcher,
            "endless",
            &format!("train.steps=10000000 run.save=false {sets}"),
        ));
        wait_until("the first step", || {
            assert!(running.child.try_wait().unwrap().is_none(), "{}", running.log());
            fs::metadata(self.path("endless/metrics.jsonl")).is_ok_and(|file| file.len() > 0)
        });
        running
    }
}

fn layout(schedule: &str, depth: usize) -> String {
    format!("parallel.schedule={schedule} parallel.pipeline={depth}")
}

/// Open MPI's launcher for `ranks` processes, kept to this machine.
fn mpirun(ranks: usize) -> Vec<String> {
    let flags =
        "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader";
    format!("mpirun {flags} --mca oob_tcp_if_include lo -n {ranks}")
        .split(' ')
        .map(str::to_owned)
        .collect()
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A command that a test has started. It is ended if the test fails first.
pub struct Running {
    pub child: Child,
    log: PathBuf,
}

impl Running {
    /// Starts `command`, with both its streams going to the file `log`.
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        let file = fs::File::create(&log).unwrap();
        let child = command.stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}")), log }
    }

    pub fn signal(&self, name: &str) {
        RankProcess(self.child.id()).signal(name);
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Waits for the end, by which the output must have every one of `parts`. Returns the exit status.
    #[track_caller]
    pub fn ends(&mut self, parts: &[&str]) -> Option<i32> {
        wait_until("the end of the run", || self.child.try_wait().unwrap().is_some());
        let log = self.log();
        assert!(parts.iter().all(|part| log.contains(part)), "{log}\nlacks some of {parts:?}");
        assert!(!log.contains("a bug in"), "{log}");
        self.child.wait().unwrap().code()
    }

    #[track_caller]
    pub fn exits(&mut self, code: i32, parts: &[&str]) {
        assert_eq!(self.ends(parts), Some(code), "{}", self.log());
    }

    /// The processes that it has started, in the order of the variable `rank` in their environment.
    fn ranks(&self, rank: &str) -> Vec<RankProcess> {
        let ids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let mut ranks: Vec<RankProcess> = ids.map(RankProcess).collect();
        ranks
            .retain(|process| process.state().is_some_and(|(_, parent)| parent == self.child.id()));
        ranks.sort_by_key(|process| {
            let variables = fs::read(format!("/proc/{}/environ", process.0)).unwrap();
            let variables = String::from_utf8_lossy(&variables).into_owned();
            variables
                .split('\0')
                .find_map(|pair| pair.strip_prefix(&format!("{rank}="))?.parse::<usize>().ok())
        });
        ranks
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
        // A launcher needs a moment to take its ranks with it.
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            RankProcess(self.child.id()).signal("TERM");
            thread::sleep(Duration::from_secs(3));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The id of a process that a test's command has started.
struct RankProcess(u32);

impl RankProcess {
    fn signal(&self, name: &str) {
        Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.0)).status().unwrap();
    }

    /// The letter of its state, and its parent.
    fn state(&self) -> Option<(char, u32)> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0)).ok()?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
    }

    fn is_gone(&self) -> bool {
        self.state().is_none_or(|(state, _)| state == 'Z')
    }
}

/// Sends `signal` to the second of two ranks. The run must fail within `limit`, saying every one of
/// `parts`, and leave no process behind.
fn assert_fault_ends_the_run(
    mut running: Running,
    rank: &str,
    signal: &str,
    limit: Duration,
    parts: &[&str],
) {
    let ranks = running.ranks(rank);
    assert_eq!(ranks.len(), 2);
    let began = Instant::now();
    ranks[1].signal(signal);
    assert_ne!(running.ends(parts), Some(0));
    wait_until("the end of all ranks", || ranks.iter().all(RankProcess::is_gone));
    assert!(began.elapsed() < limit, "it took {:?}\n{}", began.elapsed(), running.log());
}

/// Sends SIGTERM to the second of two ranks alone. Both must save the same step, and carry on from
/// it to the bits of a run that was left in peace.
fn assert_a_signal_saves_the_run(launcher: &[String], sets: &str, rank: &str) {
    let (project, sets) =
        (Project::new(GPT2), format!("{sets} run.save=true train.steps=10000000"));
    let mut running = project.start_endless(launcher, &sets);
    running.ranks(rank)[1].signal("TERM");
    running.exits(0, &["which is saved"]);
    let steps = fs::read_to_string(project.path("endless/metrics.jsonl")).unwrap().lines().count();
    let manifests = [("endless", "Resuming"), ("whole", "")].map(|(dir, news)| {
        let (mut command, last) = (project.command(launcher, dir, &sets), steps + 2);
        command.arg(format!("--stop-after={last}"));
        project.start(command).exits(0, &[news]);
        fs::read_to_string(project.path(&format!("{dir}/checkpoints/step-{last:08}/manifest.json")))
    });
    // They hold the checksum of every other file.
    let [resumed, whole] = manifests.map(Result::unwrap);
    assert_eq!(resumed, whole);
}
