//! What the tests of one device share.

use paceline::nn::Module;
use paceline::{Device, Layout, Mesh, Parameter, Result, Tensor};
use paceline_device::transport::Movements;

/// Makes the tests `cpu::$body` and `gpu::$body` from functions of a device.
macro_rules! on_both_devices {
    ($($body:ident),* $(,)?) => {
        mod cpu {
            $(#[test]
            fn $body() {
                super::$body(&paceline::Device::cpu_with_threads(1).unwrap()).unwrap();
            })*
        }
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $body() {
                super::$body(&paceline::Device::cuda_deterministic(0).unwrap()).unwrap();
            })*
        }
    };
}
pub(crate) use on_both_devices;

/// The arena counts in multiples of this many bytes.
pub const GRAIN: usize = 256;

/// The mesh as world rank `rank` sees it on a dry run, and the record of what would move.
pub fn dry_mesh(layout: Layout, rank: usize) -> Result<(Mesh, Movements)> {
    let movements = Movements::default();
    Ok((Mesh::new(layout, &movements.world(rank, layout.ranks()))?, movements))
}

/// The elements as bits, for which NaN equals NaN and 0 is not -0.
pub fn bits(tensor: &Tensor) -> Result<Vec<u32>> {
    Ok(tensor.to_vec()?.into_iter().map(f32::to_bits).collect())
}

/// The bits of every parameter's gradient. Each must have one.
pub fn gradient_bits(model: &impl Module) -> Result<Vec<Vec<u32>>> {
    model.parameters().iter().map(|parameter| bits(&parameter.gradient()?.unwrap())).collect()
}

/// The master weights of `parameters`, in a row.
pub fn weights(parameters: &[Parameter]) -> Result<Vec<f32>> {
    let each = parameters.iter().map(|parameter| parameter.weights()?.to_vec());
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

/// Runs backward from `output` under a random gradient.
pub fn backward_at_random(output: &Tensor) -> Result<()> {
    output.backward_with(&Tensor::normal(&output.device(), output.shape(), 99)?)
}

/// What `work` returns, and how many more bytes are alive after it than before.
pub fn with_bytes_held<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, usize)> {
    let before = device.live_bytes();
    let result = work()?;
    Ok((result, device.live_bytes() - before))
}

/// Moves every weight at random, so that no norm's weight is 1 and no bias is 0.
pub fn disturb(model: &impl Module) -> Result<()> {
    (100..).zip(model.parameters()).try_for_each(|(seed, parameter)| {
        let noise = Tensor::normal(parameter.device(), parameter.shape(), seed)?.scale(0.2)?;
        parameter.set(&parameter.weights()?.add(&noise)?)
    })
}

/// Ids that are spread unevenly over `0..count`, with repeats.
pub fn scattered_ids(len: usize, count: usize) -> Vec<i32> {
    (0..len).map(|at| ((at * at + 3 * at + at / 3) % count) as i32).collect()
}

/// `result` is an error whose message has each of `words`.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("it was accepted, though {words:?} was expected") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
