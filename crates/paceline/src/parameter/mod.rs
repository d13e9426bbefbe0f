//! Trainable weights. They live outside the tape, in flat buffers that kernels update in place.

mod gradient;
mod placement;
mod storage;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use gradient::Gradient;
use paceline_device::Buffer;
use paceline_device::kernel::{Distribution, Fill, Random, Sum};
use parking_lot::{Mutex, MutexGuard};
pub use placement::{Placement, RowRun};
pub(crate) use storage::Shard;
pub use storage::Storage;
use storage::{Hold, Weights};

use crate::tensor::tape::{Backward, Call, Op, Stamp};
use crate::tensor::{Quantized, elements};
use crate::{Axis, DType, Device, Error, Group, Result, Tensor};

/// Weights with their gradient. A clone is a handle to the same ones, which is how layers are tied.
///
/// Layers compute with a working copy in [`Self::dtype`]. With the default [`Storage`] there are
/// also master weights and a gradient in `f32`, so `f16` and `bf16` mean mixed precision.
#[derive(Clone)]
pub struct Parameter {
    shared: Arc<Shared>,
    /// Whether backward adds to the second accumulator through this handle.
    is_twin: bool,
}

struct Shared {
    identity: u64,
    placement: Placement,
    shape: Vec<usize>,
    device: Device,
    dtype: DType,
    trainable: AtomicBool,
    weights: Mutex<Weights>,
    gradient: Mutex<Gradient>,
    /// The second accumulator, once there is a [twin](Parameter::twin).
    twin_gradient: OnceLock<Mutex<Gradient>>,
}

/// How new weights are drawn.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Start {
    /// All the same.
    Constant(f32),
    /// Normal around zero, with this standard deviation.
    Normal(f32),
    /// Uniform between minus and plus this bound.
    Uniform(f32),
}

impl Parameter {
    /// A parameter with any contents. `fp8` also keeps the quantized copies that FP8 products read.
    pub(crate) fn empty(
        device: &Device,
        dtype: DType,
        placement: Placement,
        storage: Storage,
        fp8: bool,
    ) -> Result<Self> {
        if !dtype.is_float() {
            let reason =
                format!("computes in f32, bf16 or f16, not {dtype}; for FP8 see Init::fp8");
            return Err(Error::invalid("parameter", reason));
        }
        if fp8 {
            device.0.info().expect_fp8()?;
        }
        let shape = placement.local_shape();
        let weights = Mutex::new(Weights::new(device, dtype, &shape, storage, fp8)?);
        static NEXT_IDENTITY: AtomicU64 = AtomicU64::new(0);
        let shared = Arc::new(Shared {
            identity: NEXT_IDENTITY.fetch_add(1, Ordering::Relaxed),
            placement,
            shape,
            device: device.clone(),
            dtype,
            trainable: AtomicBool::new(storage == Storage::Trainable),
            weights,
            gradient: Mutex::default(),
            twin_gradient: OnceLock::new(),
        });
        Ok(Self { shared, is_twin: false })
    }

    /// The shape of what this rank holds.
    pub fn shape(&self) -> &[usize] {
        &self.shared.shape
    }

    /// The type that layers compute in.
    pub fn dtype(&self) -> DType {
        self.shared.dtype
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    /// The axes along which other ranks hold the same weights: always data, tensor unless it is
    /// split, and pipeline if it is [tied across](crate::nn::Init::tied_across) the two ends.
    pub fn replicated_over(&self) -> &[Axis] {
        &self.placement().replicated_over
    }

    /// Whether backward computes its gradient.
    pub fn is_trainable(&self) -> bool {
        self.shared.trainable.load(Ordering::Relaxed)
    }

    /// Freezes it or lets it train, from the next forward on. It keeps its memory either way. One
    /// that was made with [`Storage::Frozen`] cannot train: backward and optimizers refuse it.
    pub fn set_trainable(&self, trainable: bool) {
        self.shared.trainable.store(trainable, Ordering::Relaxed);
    }

    /// The weights in [`Self::dtype`], for use in any op: their gradient comes back to this parameter.
    pub fn tensor(&self) -> Result<Tensor> {
        Call::new(Read(self.clone())).using([self]).run_one(Vec::new())
    }

    /// A copy of the weights in `f32`, as exact as they are stored. Under data parallelism the
    /// master weights are sharded, and all its ranks must call this together.
    pub fn weights(&self) -> Result<Tensor> {
        Ok(Tensor::from_buffer(self.shared.weights.lock().gathered()?, self.shape()))
    }

    /// Overwrites the weights with a float tensor of the same shape, from any device.
    pub fn set(&self, values: &Tensor) -> Result<()> {
        if values.shape() != self.shape() || !values.dtype().is_float() {
            let reason = format!("cannot set weights of shape {:?} from {values:?}", self.shape());
            return Err(Error::invalid("parameter", reason));
        }
        let values = values.detach().to_device(self.device())?;
        self.shared.weights.lock().assign(&values.buffer)
    }

    /// A copy of the gradient that this rank has collected. It is absent, which is not zero, until a backward has reached it.
    pub fn gradient(&self) -> Result<Option<Tensor>> {
        let mut sum = None::<Tensor>;
        for handle in self.handles() {
            sum = match (sum, handle.accumulated()?) {
                (Some(first), Some(second)) => Some(first.add(&second)?),
                (first, second) => first.or(second),
            };
        }
        Ok(sum)
    }

    /// Makes the gradient absent.
    pub fn clear_gradient(&self) {
        self.handles().for_each(|handle| handle.accumulator().clear());
    }

    /// Which part of the whole parameter this rank holds.
    pub fn placement(&self) -> &Placement {
        &self.shared.placement
    }

    /// Overwrites the weights from the host. Unlike [`Self::set`] it needs no tensor beside them.
    pub fn load(&self, values: &[f32]) -> Result<()> {
        if values.len() != self.len() {
            let reason =
                format!("{} values do not fill the shape {:?}", values.len(), self.shape());
            return Err(Error::invalid("parameter", reason));
        }
        self.shared.weights.lock().load(values)
    }

    /// Draws new weights. Each is a function of `key` and of its index in the whole parameter, so
    /// the split over ranks changes none. Row `zero_row` of the whole parameter is zeros instead.
    pub fn draw(&self, key: u64, start: Start, zero_row: Option<usize>) -> Result<()> {
        let (device, placement) = (&self.device().0, self.placement());
        self.shared.weights.lock().rewrite(|master| {
            let distribution = match start {
                Start::Constant(value) => return device.launch(Fill { out: master, value }),
                Start::Normal(deviation) => Distribution::Normal(deviation),
                Start::Uniform(bound) => Distribution::Uniform(bound),
            };
            placement.runs().try_for_each(|part| {
                let (out, width) = (&master.slice(part.elements)?, placement.columns.len());
                device.launch(Random {
                    out,
                    rows: part.rows.len(),
                    columns: width,
                    key,
                    first_index: (part.rows.start * placement.row_len() + placement.columns.start)
                        as u64,
                    index_stride: placement.row_len() as u64,
                    distribution,
                })?;
                let Some(row) = zero_row.filter(|row| part.rows.contains(row)) else {
                    return Ok(());
                };
                let start = (row - part.rows.start) * width;
                device.launch(Fill { out: &out.slice(start..start + width)?, value: 0.0 })
            })
        })
    }

    /// The same weights with a gradient of their own. A tied embedding and head collect theirs
    /// apart, so that the sum has the same bits on one pipeline stage as on two.
    pub(crate) fn twin(&self) -> Self {
        self.shared.twin_gradient.get_or_init(Mutex::default);
        Self { is_twin: true, ..self.clone() }
    }

    /// The handle that is no twin.
    pub(crate) fn original(&self) -> Self {
        Self { is_twin: false, ..self.clone() }
    }

    /// Its twin, if one has been made.
    pub(crate) fn existing_twin(&self) -> Option<Self> {
        self.shared.twin_gradient.get().map(|_| self.twin())
    }

    /// A handle for each of its accumulators.
    pub(crate) fn handles(&self) -> impl Iterator<Item = Self> {
        self.existing_twin().into_iter().chain([self.original()])
    }

    /// A handle to these weights that is a twin if `other` is one.
    pub(crate) fn handle_like(&self, other: &Self) -> Self {
        if other.is_twin { self.twin() } else { self.original() }
    }

    fn accumulator(&self) -> MutexGuard<'_, Gradient> {
        let twin = self.shared.twin_gradient.get().filter(|_| self.is_twin);
        twin.unwrap_or(&self.shared.gradient).lock()
    }

    /// A copy of what this handle's accumulator holds.
    pub(crate) fn accumulated(&self) -> Result<Option<Tensor>> {
        let Some(buffer) = self.accumulator().present() else { return Ok(None) };
        Tensor::from_buffer(buffer.slice(0..self.len())?, self.shape()).copied(DType::F32).map(Some)
    }

    /// A parameter of its own with the same weights, and no gradient.
    pub(crate) fn copied(&self, device: &Device, dtype: DType) -> Result<Self> {
        let storage = self.shared.weights.lock().storage();
        let copy = Self::empty(device, dtype, self.placement().clone(), storage, self.is_fp8())?;
        copy.set(&self.weights()?)?;
        copy.set_trainable(self.is_trainable());
        Ok(copy)
    }

    /// Checks that `x` holds floats on this parameter's device, and that their last axes are alike.
    pub(crate) fn expect_input(&self, op: &str, x: &Tensor) -> Result<()> {
        x.expect_float(op)?;
        x.expect_on(op, self.device())?;
        let width = self.shape().last().unwrap_or(&1);
        if x.shape().last() == Some(width) {
            return Ok(());
        }
        Err(Error::invalid(op, format!("needs a last axis of {width}, and got {:?}", x.shape())))
    }

    /// The same for all handles to these weights.
    pub(crate) fn identity(&self) -> u64 {
        self.shared.identity
    }

    pub(crate) fn len(&self) -> usize {
        elements(self.shape())
    }

    pub(crate) fn is_fp8(&self) -> bool {
        self.shared.weights.lock().is_fp8()
    }

    /// Holds the working copy, for kernels to read.
    pub(crate) fn hold(&self) -> Result<Hold<'_, Buffer>> {
        self.shared.weights.lock().working().map(Hold::new)
    }

    /// Holds the working copy in E4M3, which is quantized at most once for each change.
    pub(crate) fn hold_fp8(&self) -> Result<Hold<'_, Quantized>> {
        self.shared.weights.lock().quantized(self.shape()).map(Hold::new)
    }

    /// Keeps only this rank's share of the master weights.
    pub(crate) fn shard_over(&self, data: &Group) -> Result<()> {
        self.shared.weights.lock().shard_over(data)
    }

    /// A copy of all of something of which each data rank holds the `shard` that it updates.
    pub(crate) fn gather(&self, shard: &Buffer) -> Result<Tensor> {
        Ok(Tensor::from_buffer(self.shared.weights.lock().gather(shard)?, self.shape()))
    }

    /// What this rank updates.
    pub(crate) fn shard(&self) -> Result<Shard> {
        self.shared.weights.lock().shard()
    }

    /// Notes that a kernel has written the [`Shard`].
    pub(crate) fn touch(&self) {
        self.shared.weights.lock().version.advance();
    }

    pub(crate) fn has_gradient(&self) -> bool {
        self.handles().any(|handle| handle.accumulator().present().is_some())
    }

    /// The gradient's memory, padded like the working copy, whether or not it holds a gradient.
    pub(crate) fn gradient_room(&self) -> Result<Buffer> {
        let padded = {
            let weights = self.shared.weights.lock();
            weights.master().map(|_| weights.padded_len())?
        };
        self.accumulator().room(self.device(), self.len(), padded)
    }

    /// Lets `write` contribute to the gradient: it must add to the buffer if it is told that the
    /// gradient is present, and otherwise overwrite it. That spares a pass of zeroing.
    pub(crate) fn contribute(&self, write: impl FnOnce(&Buffer, bool) -> Result<()>) -> Result<()> {
        let buffer = self.gradient_room()?.slice(0..self.len())?;
        self.accumulator().contribute(|present| write(&buffer, present))
    }

    /// While it is sealed, other ranks are summing the gradient, and adding to it is an error.
    pub(crate) fn seal_gradient(&self, sealed: bool) {
        self.accumulator().sealed = sealed;
    }

    /// The gradient for a kernel that can only add to it: zeros if it was absent.
    pub(crate) fn gradient_or_zeros(&self) -> Result<Buffer> {
        self.contribute(|out, present| {
            if present { Ok(()) } else { self.device().0.launch(Fill { out, value: 0.0 }) }
        })?;
        self.gradient_room()?.slice(0..self.len())
    }

    /// Adds to the gradient each run of [`Self::len`] elements in `rows`.
    pub(crate) fn add_gradient(&self, rows: &Buffer) -> Result<()> {
        let shape = [1, rows.len().checked_div(self.len()).unwrap_or(0), self.len()];
        self.contribute(|out, accumulate| {
            self.device().0.launch(Sum { input: rows, out, shape, scale: 1.0, accumulate })
        })
    }
}

impl fmt::Debug for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "parameter {} {:?} on {}", self.dtype(), self.shape(), self.device())
    }
}

impl From<&Parameter> for Stamp {
    fn from(parameter: &Parameter) -> Self {
        parameter.shared.weights.lock().version.stamp(parameter.is_trainable())
    }
}

/// Brings a parameter onto the tape. It copies, since a tensor's elements never change.
struct Read(Parameter);

impl Op for Read {
    fn name(&self) -> &str {
        "parameter"
    }

    fn forward(&self, _: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let weights = self.0.hold()?;
        Ok(vec![Tensor::from_buffer(weights.clone(), self.0.shape()).copied(self.0.dtype())?])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (parameter, gradient) = (self.0.clone(), pass.take_gradient()?);
        pass.defer(move || parameter.add_gradient(&gradient.buffer));
        Ok(())
    }
}
