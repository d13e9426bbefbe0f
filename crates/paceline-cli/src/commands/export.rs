//! `paceline export`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use paceline_train::Result;
use paceline_train::checkpoint::{ADAPTER_FOLDER, SavedModel};
use paceline_train::hf::{Existing, Export, FloatType};
use paceline_train::hub::Download;
use paceline_train::trainer::Event;

use crate::output;
use crate::reporter::Reporter;

#[derive(Args)]
pub struct Arguments {
    /// A run's folder, for its newest checkpoint; or a checkpoint, an adapter or a model
    run_dir: String,
    /// The folder to write, which must be new or empty
    out_dir: PathBuf,
    /// The weights' number type
    #[arg(long, value_enum, default_value_t = Dtype::F32)]
    dtype: Dtype,
    /// Write only the adapter of a LoRA run, for PEFT
    #[arg(long)]
    adapter: bool,
    /// The folder or hub name of the model with the frozen weights, if it has moved
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,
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

pub fn run(Arguments { run_dir, out_dir, dtype, adapter, base }: &Arguments) -> Result<()> {
    let float_type = match dtype {
        Dtype::F32 => FloatType::F32,
        Dtype::Bf16 => FloatType::Bf16,
        Dtype::F16 => FloatType::F16,
    };
    let target = Export::new(out_dir, float_type, Existing::Refuse);
    target.check()?;
    let reporter = Reporter::default();
    let progress = &mut |download: Download<'_>| reporter.report(Event::Download(download));
    let saved = SavedModel::open_on(run_dir, base.as_deref(), progress)?;
    let step = saved.checkpoint().map(|it| format!(" of step {}", it.step())).unwrap_or_default();
    if *adapter {
        saved.export_adapter(&target)?;
        return output::line(format_args!("The adapter{step} is in {}", out_dir.display()));
    }
    saved.export(&target, progress)?;
    output::line(format_args!("The model{step} is in {}", out_dir.display()))?;
    match saved.has_adapter_to_export() {
        true => output::line(format_args!(
            "Its adapter is in {}",
            out_dir.join(ADAPTER_FOLDER).display()
        )),
        false => Ok(()),
    }
}
