//! The planner: its bytes against real runs, its times against known answers, and its search.

mod fine_tuning;
mod peaks;
mod search;
mod times;

use std::path::Path;

use paceline_train::plan::{Machine, Plan};
use paceline_train::run_file::Run;

/// Llama 3.2 1B, on sequences of 2,048.
const LLAMA_1B: &str = r#"
[model.config]
model_type = "llama"
num_hidden_layers = 16
hidden_size = 2048
num_attention_heads = 32
num_key_value_heads = 8
intermediate_size = 8192
vocab_size = 128256
tie_word_embeddings = true

[data]
train = "unused.bin"
sequence_length = 2048

[train]
steps = 10
batch_size = 32
"#;

/// `text` with `sets`, which are separated by white space.
fn run_file(text: &str, sets: &str) -> Run {
    let sets: Vec<String> = sets.split_whitespace().map(String::from).collect();
    Run::parse(Path::new("plan.toml"), text, &sets).unwrap()
}

fn h100() -> Machine {
    Machine::named("H100").unwrap()
}

fn plan(run: &Run, machine: &Machine) -> Plan {
    Plan::new(run, &run.model_config(&mut |_| {}).unwrap(), machine).unwrap()
}
