//! `paceline export`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use paceline_train::hf::{Existing, Export, FloatType};
use paceline_train::{Result, checkpoint};

use crate::output;

#[derive(Args)]
pub struct Arguments {
    /// A run's folder, for its newest checkpoint, or the folder of one checkpoint
    run_dir: PathBuf,
    /// The folder to write, which must be new or empty
    out_dir: PathBuf,
    /// The weights' number type
    #[arg(long, value_enum, default_value_t = Dtype::F32)]
    dtype: Dtype,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    #[value(alias = "float32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16")]
    F16,
}

pub fn run(Arguments { run_dir, out_dir, dtype }: &Arguments) -> Result<()> {
    let float_type = match dtype {
        Dtype::F32 => FloatType::F32,
        Dtype::Bf16 => FloatType::Bf16,
        Dtype::F16 => FloatType::F16,
    };
    let target = Export::new(out_dir, float_type, Existing::Refuse);
    let step = checkpoint::export(run_dir, &target, &|line| output::note(line))?;
    output::line(format_args!("The model of step {step} is in {}", out_dir.display()))
}
