//! Trainable weights. They live outside the tape, in flat buffers that kernels update in place.

mod accumulation;
mod arrival;
mod gradient;
mod loader;
mod managed;
mod placement;
mod residence;
mod storage;
mod writing;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

pub(crate) use arrival::Arrival;
use gradient::Gradient;
use loader::WeakLoader;
pub use loader::{Itinerary, Loader};
pub use managed::Managed;
use paceline_device::kernel::{Distribution, Fill, Function, Map, Random};
use paceline_device::{Buffer, Stored, random};
use parking_lot::Mutex;
pub use placement::{Placement, RowRun};
pub use residence::Residence;
pub use storage::Storage;
use storage::{Hold, Weights};
pub(crate) use storage::{Phase, Shard};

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
    /// For the handle that is no twin, and for the twin.
    units: [OnceLock<(WeakLoader, usize)>; 2],
    rounding_key: AtomicU64,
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
    /// The logarithm of a number that is uniform between these two.
    LogOfUniform(f32, f32),
}

impl Parameter {
    /// A parameter with any contents. `fp8` also keeps the quantized copy that FP8 products read.
    pub(crate) fn empty(
        device: &Device,
        dtype: DType,
        placement: Placement,
        (storage, phase): (Storage, Phase),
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
        let weights = Mutex::new(Weights::new(device, dtype, &shape, (storage, phase), fp8)?);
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
            units: Default::default(),
            rounding_key: AtomicU64::default(),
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
    /// split, and pipeline if it is [tied across](crate::nn::Init::tied_across) the two ends. Of the
    /// data ranks, only those with the same [experts](crate::Mesh::experts) hold the same of these.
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
        Ok(Tensor::from_buffer(
            self.shared.weights.lock().gathered(self.placement())?,
            self.shape(),
        ))
    }

    /// Overwrites the weights with a float tensor of the same shape, from any device.
    pub fn set(&self, values: &Tensor) -> Result<()> {
        if values.shape() != self.shape() || !values.dtype().is_float() {
            let reason = format!("cannot set weights of shape {:?} from {values:?}", self.shape());
            return Err(Error::invalid("parameter", reason));
        }
        let values = values.detach().to_device(self.device())?;
        self.shared.weights.lock().assign(self.placement(), &values.buffer)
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
        self.handles().for_each(|handle| handle.accumulator().is_present = false);
    }

    /// Which part of the whole parameter this rank holds.
    pub fn placement(&self) -> &Placement {
        &self.shared.placement
    }

    /// Overwrites the weights from the host. Unlike [`Self::set`] it needs no tensor beside them.
    pub fn load(&self, values: &[f32]) -> Result<()> {
        if values.len() != elements(&self.source_placement().local_shape()) {
            let reason =
                format!("{} values do not fill the shape {:?}", values.len(), self.shape());
            return Err(Error::invalid("parameter", reason));
        }
        self.shared.weights.lock().load(self.placement(), values)
    }

    /// Draws new weights. Each is a function of `key` and of its index in the whole parameter, so
    /// the split over ranks changes none. Row `zero_row` of the whole parameter is zeros instead.
    pub fn draw(&self, key: u64, start: Start, zero_row: Option<usize>) -> Result<()> {
        let (device, placement) = (&self.device().0, self.source_placement());
        let (width, row_len) = (placement.columns.len(), placement.row_len());
        self.shared.weights.lock().rewrite(self.placement(), &|RowRun { rows, .. }, out| {
            let distribution = match start {
                Start::Constant(value) => return device.launch(Fill { out, value }),
                Start::Normal(deviation) => Distribution::Normal(deviation),
                Start::Uniform(bound) => Distribution::Uniform(bound),
                Start::LogOfUniform(low, high) => Distribution::Uniform((high - low) / 2.0),
            };
            device.launch(Random {
                out,
                rows: rows.len(),
                columns: width,
                key,
                first_index: (rows.start * row_len + placement.columns.start) as u64,
                index_stride: row_len as u64,
                distribution,
            })?;
            if let Start::LogOfUniform(low, high) = start {
                let centred = Function::Affine { scale: 1.0, shift: low.midpoint(high) };
                for function in [centred, Function::Log] {
                    device.launch(Map { function, input: out, out })?;
                }
            }
            let Some(row) = zero_row.filter(|row| rows.contains(row)) else { return Ok(()) };
            let start = (row - rows.start) * width;
            device.launch(Fill { out: &out.slice(start..start + width)?, value: 0.0 })
        })
    }

    /// The stream from which its update's roundings are drawn.
    pub(crate) fn update_key(&self) -> u64 {
        random::derive(self.shared.rounding_key.load(Ordering::Relaxed), 0)
    }

    pub(crate) fn residence(&self) -> Residence {
        self.shared.weights.lock().residence
    }

    /// The loader that brings its weights and takes its gradient, with this handle's unit there.
    fn loader(&self) -> Option<(Loader, usize)> {
        let (loader, unit) = self.shared.units[usize::from(self.is_twin)].get()?;
        Some((loader.upgrade()?, *unit))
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

    /// A parameter of its own with the same weights, and no gradient.
    pub(crate) fn copied(&self, device: &Device, dtype: DType) -> Result<Self> {
        let storage = self.shared.weights.lock().storage();
        let copy = self.copied_as(storage, device, dtype)?;
        copy.set_trainable(self.is_trainable());
        Ok(copy)
    }

    /// The same with another storage. The copy of a deferred parameter is deferred too.
    pub(crate) fn copied_as(
        &self,
        storage: Storage,
        device: &Device,
        dtype: DType,
    ) -> Result<Self> {
        let is_deferred = self.shared.weights.lock().phase == Phase::Deferred;
        let phase = if is_deferred { Phase::Deferred } else { Phase::Immediate };
        let copy =
            Self::empty(device, dtype, self.placement().clone(), (storage, phase), self.is_fp8())?;
        if !is_deferred {
            copy.set(&self.weights()?)?;
        }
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

    /// The same with the zeros that make the data ranks' shards equal.
    pub(crate) fn padded_len(&self) -> usize {
        self.shared.weights.lock().padded_len
    }

    /// Whether its products are in FP8.
    pub(crate) fn is_fp8(&self) -> bool {
        self.shared.weights.lock().is_fp8
    }

    /// Holds the working copy, for kernels to read. An FP8 matrix may have to make it anew.
    pub(crate) fn hold(&self) -> Result<Hold<'_, Buffer>> {
        let loaded = self.loader().map_or(Ok(None), |(loader, unit)| loader.working(unit, self))?;
        loaded.map_or_else(|| self.shared.weights.lock().resident(), Ok).map(Hold::new)
    }

    /// Holds the working copy in E4M3, which is quantized at most once for each change.
    pub(crate) fn hold_fp8(&self) -> Result<Hold<'_, Quantized>> {
        let loaded = self.loader().map_or(Ok(None), |(loader, unit)| loader.fp8(unit, self))?;
        loaded.map_or_else(|| self.shared.weights.lock().quantized(self.shape()), Ok).map(Hold::new)
    }

    /// The working copy outside a pass, wherever it is kept. All data ranks call it together.
    pub(crate) fn fetch(&self) -> Result<Buffer> {
        self.shared.weights.lock().fetch(self.placement())
    }

    /// What this rank keeps of the working copy, with its padding.
    pub(crate) fn working_room(&self) -> Stored {
        self.shared.weights.lock().working.clone()
    }

    /// Has whatever next touches the working copy wait for `arrival`.
    pub(crate) fn expect(&self, arrival: &Arrival) {
        self.shared.weights.lock().arrival = arrival.clone();
    }

    /// Overwrites the [`Shard`] with these `values`, and with compact state also its `moments`.
    pub(crate) fn load_shard(&self, values: &[f32], moments: Option<[&[f32]; 2]>) -> Result<()> {
        self.shared.weights.lock().load_shard(values, moments)
    }

    /// Keeps only this rank's share of the master weights.
    pub(crate) fn shard_over(&self, data: &Group) -> Result<()> {
        self.shared.weights.lock().shard_over(self.placement(), data)
    }

    /// A copy of all of something of which each data rank holds the `shard` that it updates.
    pub(crate) fn gather(&self, shard: &Stored) -> Result<Tensor> {
        Ok(Tensor::from_buffer(self.shared.weights.lock().gather(&shard.fetch()?)?, self.shape()))
    }

    /// What this rank updates.
    pub(crate) fn shard(&self) -> Result<Shard> {
        self.shared.weights.lock().shard()
    }

    /// Notes that a kernel has written the [`Shard`].
    pub(crate) fn touch(&self) {
        self.shared.weights.lock().version.advance();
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
