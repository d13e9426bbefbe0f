//! Eight layers on four ranks under interleaved 1F1B.
//!
//! Alone it runs the ranks as threads. With the feature `mpi`, `mpirun -n 4` makes them processes.
//! With the argument `cuda` each process takes a GPU, and threads share the first.

use paceline::nn::{Init, Linear, Module};
use paceline::pipeline::{Pipeline, Schedule};
use paceline::{
    Context, Device, Layout, Meeting, Mesh, Optimizer, OptimizerConfig, Process, Result, Tensor,
};

pub(crate) fn main() -> Result<()> {
    let on_gpu = std::env::args().any(|argument| argument == "cuda");
    let open = |gpu| if on_gpu { Device::cuda(gpu) } else { Device::cpu_with_threads(1) };
    let layout = Layout::default().pipeline(4);
    let Some(process) = Process::from_environment()? else {
        return Mesh::on_threads(layout, |mesh| train(mesh, &open(0)?)).map(drop);
    };
    let device = open(process.local_rank)?;
    Mesh::on_processes(layout, process, &device, &Meeting::new("."), |mesh| train(mesh, &device))
}

fn train(mesh: &Mesh, device: &Device) -> Result<()> {
    let pipeline = Pipeline::new(mesh, device, Schedule::Interleaved, 2)?.micro_batches(4);
    let layers =
        pipeline.stages().map(|stage| Linear::new(&mut Init::new(device, stage.0 as u64), 4, 4));
    let layers: Vec<Linear> = layers.collect::<Result<_>>()?;
    let mut optimizer = Optimizer::new(layers.parameters(), OptimizerConfig::sgd(0.1))?;

    let (batch, mut context) = ([Tensor::normal(device, &[12, 4], 1)?], Context::training(0));
    for step in 1..=10 {
        let loss = pipeline.step(&layers, &batch, &mut context, |outputs, _rows| {
            outputs[0].mul(&outputs[0])?.mean()
        })?;
        optimizer.step()?;
        if let Some(loss) = loss {
            println!("step {step}: loss {:.5}", loss.item()?);
        }
    }
    Ok(())
}
