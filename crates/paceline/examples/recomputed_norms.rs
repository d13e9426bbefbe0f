//! Four transformer blocks that recompute their norms, on tensor 2 x pipeline 2 x data 2.
//!
//! Alone it runs the eight ranks as threads. With the feature `mpi`, `mpirun -n 8` makes them
//! processes. With the argument `cuda` each process takes a GPU, and threads share the first.

use paceline::nn::{Block, BlockConfig, Init, Module, Norm, NormKind, Sequential};
use paceline::pipeline::{Pipeline, Schedule};
use paceline::{
    Context, Device, Layout, Meeting, Mesh, Optimizer, OptimizerConfig, Process, Reduce, Result,
    Tensor,
};

pub(crate) fn main() -> Result<()> {
    let on_gpu = std::env::args().any(|argument| argument == "cuda");
    let open = |gpu| if on_gpu { Device::cuda(gpu) } else { Device::cpu_with_threads(1) };
    let layout = Layout::default().tensor(2).pipeline(2).data(2);
    let Some(process) = Process::from_environment()? else {
        return Mesh::on_threads(layout, |mesh| train(mesh, &open(0)?)).map(drop);
    };
    let device = open(process.local_rank)?;
    Mesh::on_processes(layout, process, &device, &Meeting::new("."), |mesh| train(mesh, &device))
}

fn train(mesh: &Mesh, device: &Device) -> Result<()> {
    let (index, row) = (mesh.pipeline().rank(), mesh.data().rank());
    let init =
        &mut Init::new(device, 0).tensor_parallel(mesh.tensor()).scope(&format!("stage {index}"));
    let mut stage = Sequential::new();
    for _ in 0..2 {
        let mut block = Block::new(init, &BlockConfig::new(12, 4))?;
        block.recompute.norms = true;
        stage = stage.then(block);
    }
    if index == 1 {
        stage = stage.then(Norm::new(init, NormKind::Layer, 12, 1e-5)?);
    }
    let mut optimizer =
        Optimizer::distributed(stage.parameters(), OptimizerConfig::adamw(0.01), mesh)?;
    let (pipeline, stages) = (Pipeline::new(mesh, device, Schedule::OneFOneB, 1)?, [stage]);

    // Each data rank takes one of the two rows. Their gradients are summed, so each loss is halved.
    let own_row = |seed| Tensor::normal(device, &[2, 32, 12], seed)?.narrow(0, row..row + 1);
    let (x, target, mut context) =
        ([own_row(1)?], own_row(2)?, Context::training(0).starting_at(row));
    for step in 1..=10 {
        pipeline.step(&stages, &x, &mut context, |y, rows| {
            y[0].squared_error(&target.narrow(0, rows)?, Reduce::Mean)?.scale(0.5)
        })?;
        let norm = optimizer.step()?.gradient_norm;
        if mesh.world().rank() == 0 {
            println!("step {step}: gradient norm {norm:.4}");
        }
    }
    Ok(())
}
