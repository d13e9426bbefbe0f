//! Train neural networks on a CPU or an NVIDIA GPU, with activation recomputation, FP8, and
//! pipeline, tensor and data parallelism.
//!
//! ```
//! use paceline::nn::{Activation, Init, Layer, Linear, Module, Sequential};
//! use paceline::{Context, Device, Optimizer, OptimizerConfig, Reduce, Tensor};
//!
//! let device = Device::cpu()?; // or Device::cuda(0)?
//! let init = &mut Init::new(&device, 0);
//! let model = Sequential::new()
//!     .then(Linear::new(init, 4, 32)?)
//!     .then(Activation::Relu)
//!     .then(Linear::new(init, 32, 4)?);
//! let mut optimizer = Optimizer::new(model.parameters(), OptimizerConfig::adam(0.01))?;
//! let mut context = Context::training(0);
//!
//! let x = Tensor::normal(&device, &[64, 4], 1)?;
//! let target = x.tanh()?;
//! let mut losses = Vec::new();
//! for _ in 0..100 {
//!     let loss = model.forward(&x, &mut context)?.squared_error(&target, Reduce::Mean)?;
//!     loss.backward()?;
//!     optimizer.step()?;
//!     losses.push(loss.item()?);
//! }
//! assert!(losses[99] < losses[0] / 20.0);
//! # Ok::<(), paceline::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | Build a model | [`nn`], [`nn::SubLayer`], [`Tensor`] |
//! | Save memory | [`recompute`], [`drop_output`], [`nn::Recomputed`], [`Context::recomputing`] |
//! | Train in 16 or 8 bits | [`nn::Init::dtype`], [`OptimizerConfig::loss_scaling`], [`nn::Init::fp8`] |
//! | Split layers or the batch over ranks | [`Mesh`], [`nn::Init::tensor_parallel`], [`Optimizer::distributed`] |
//! | Cut a model into stages | [`pipeline::Pipe`], [`pipeline::Pipeline`] |
//! | Save and load weights and optimizers | [`StateDict`], [`Optimizer::state_dict`] |
//! | Train a language model | [`nn::Head`], [`Context::with_documents`], [`nn::Init::tied_across`] |
//! | Generate text | [`Cache`], [`Context::continuing`] |
//! | Add an op | [`Op`] |
//!
//! Items that these pages do not show serve the `paceline` command, and may change in any release.

mod atomic_file;
mod balance;
mod cache;
mod context;
mod device;
mod mesh;
pub mod nn;
mod ops;
mod optim;
mod parameter;
pub mod pipeline;
mod state_dict;
mod tensor;

pub use cache::Cache;
pub use context::Context;
pub use device::Device;
pub use mesh::{Axis, Layout, Meeting, Mesh, Process};
pub use ops::Reduce;
pub use optim::{Optimizer, OptimizerConfig, Step};
pub use paceline_device::transport::Group;
pub use paceline_device::{DType, Error, Result};
pub use parameter::{Parameter, Placement, RowRun};
pub use state_dict::StateDict;
pub use tensor::tape::{Backward, Op, Outputs, Slot, apply, drop_output, no_grad, recompute};
pub use tensor::{Fp8Tensor, Tensor};

/// What the `paceline` command needs that cannot be promised yet: the executor of any program of
/// actions, the optimizer's own buffers, a launch's alarm, and the decoding of stored floats.
#[doc(hidden)]
pub mod internal {
    pub use crate::cache::expect_text;
    pub use crate::context::{of_all_tokens, tiling_mlp};
    pub use crate::mesh::{Communicator, alarm_of};
    pub use crate::nn::init::deferred;
    pub use crate::nn::rotary::RotaryFrequencies;
    pub use crate::ops::Offloader;
    pub use crate::optim::{LossScale, ShardState, ShardValues, Shards, of_whole_matrices};
    pub use crate::parameter::{Itinerary, Loader, Managed, Residence};
    pub use crate::pipeline::boundary::Boundary;
    pub use crate::pipeline::executor::{Stages, execute};
    pub use crate::state_dict::decode_floats;
}

/// Runs the manual's programs as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/library.md")]
#[doc = include_str!("../../../docs/recomputation.md")]
#[doc = include_str!("../../../docs/fp8.md")]
struct Manual;
