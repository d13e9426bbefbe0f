//! The tensor type: making one, and reading it back. Its [`tape`] records how it was computed.

mod fp8;
pub(crate) mod tape;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use fp8::Fp8Tensor;
pub(crate) use fp8::{Layouts, Quantized};
use paceline_device::kernel::{self, Convert, Distribution, Fill, Operator, Random};
use paceline_device::{Buffer, random};

use self::tape::{Edge, Value};
use crate::{DType, Device, Error, Result};

/// A dense array on a device. Its elements never change, and a clone shares them.
///
/// ```
/// use paceline::{Device, Tensor};
///
/// let x = Tensor::new(&Device::cpu()?, &[2, 2], &[1.0, 2.0, 3.0, 4.0])?.tracked();
/// x.mul(&x)?.sum()?.backward()?;
/// assert_eq!(x.gradient().unwrap().to_vec()?, [2.0, 4.0, 6.0, 8.0]);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) buffer: Buffer,
    shape: Vec<usize>,
    /// Where its gradient goes, if it carries one.
    pub(crate) edge: Option<Edge>,
    /// If it was made in a recomputed region: what the tape saves in its stead.
    pub(crate) value: Option<Arc<Value>>,
    /// Its amax, the largest magnitude, if the kernel that made it found that for an FP8 product.
    pub(crate) amax: Option<Buffer>,
    /// Whether the op that made it has saved it for backward, so that saving it again costs nothing.
    pub(crate) is_saved: bool,
    pub(crate) known: Known,
}

/// What the host knows about a tensor's elements without waiting for the device.
#[derive(Clone)]
pub(crate) enum Known {
    Nothing,
    /// They are ids within these bounds.
    IdsWithin(RangeInclusive<i32>),
    /// They are `f32`, and all have this value.
    Constant(f32),
}

/// The number of elements in a shape. An overflow saturates, and then no memory can hold it. So
/// does one among the other axes of an empty shape, whose strides could not be computed.
pub(crate) fn elements(shape: &[usize]) -> usize {
    let span = shape.iter().fold(1, |len: usize, &dim| len.saturating_mul(dim.max(1)));
    if shape.contains(&0) && isize::try_from(span).is_ok() { 0 } else { span }
}

/// Combines two tensors of one shape and type off the tape, over whichever nothing else holds.
pub(crate) fn combine(operator: Operator, left: Tensor, right: Tensor) -> Result<Tensor> {
    // The result is on the left one's device, whoever else holds the two.
    let takes_right = right.buffer.is_unique() && right.buffer.device() == left.buffer.device();
    let out = if takes_right { right.reused() } else { left.reused() }?;
    left.launch(kernel::Binary {
        operator,
        left: &left.buffer,
        right: &right.buffer,
        out: &out.buffer,
    })?;
    Ok(out)
}

impl Tensor {
    /// An `f32` tensor with the given elements, the last axis running fastest.
    pub fn new(device: &Device, shape: &[usize], values: &[f32]) -> Result<Self> {
        Self::upload(device, DType::F32, shape, values)
    }

    /// An `i32` tensor of token ids or class indices.
    pub fn from_ids(device: &Device, shape: &[usize], ids: &[i32]) -> Result<Self> {
        let bounds = ids.iter().min().zip(ids.iter().max());
        let known = bounds.map_or(Known::Nothing, |(&low, &high)| Known::IdsWithin(low..=high));
        Ok(Self { known, ..Self::upload(device, DType::I32, shape, ids)? })
    }

    /// An `f32` tensor with `value` in every element.
    pub fn full(device: &Device, shape: &[usize], value: f32) -> Result<Self> {
        Self::filled(device, DType::F32, shape, value)
    }

    /// An `f32` tensor of standard normal numbers, which are a function of `seed`.
    pub fn normal(device: &Device, shape: &[usize], seed: u64) -> Result<Self> {
        let tensor = Self::empty(device, DType::F32, shape)?;
        let key = random::derive_named(seed, "tensor");
        device.0.launch(Random::flat(&tensor.buffer, key, Distribution::Normal(1.0)))?;
        Ok(tensor)
    }

    /// The length of each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.buffer.dtype()
    }

    /// The device that holds it.
    pub fn device(&self) -> Device {
        Device(self.buffer.device().clone())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// The elements of a float tensor. It waits for the device.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        self.expect_float("to_vec")?;
        self.converted(DType::F32)?.buffer.read()
    }

    /// The elements of an `i32` tensor. It waits for the device.
    pub fn to_ids(&self) -> Result<Vec<i32>> {
        self.expect_ids("to_ids")?;
        self.buffer.read()
    }

    /// The one element of a float tensor. It waits for the device.
    pub fn item(&self) -> Result<f32> {
        if self.len() != 1 {
            return Err(Error::invalid("item", format!("needs one element, not {self:?}")));
        }
        Ok(self.to_vec()?[0])
    }

    /// The same elements, cut off from the tape.
    #[must_use]
    pub fn detach(&self) -> Self {
        self.clone().into_detached()
    }

    pub(crate) fn into_detached(self) -> Self {
        Self { edge: None, value: None, is_saved: false, ..self }
    }

    /// `buffer`, which must have the elements of `shape`, as a tensor.
    pub(crate) fn from_buffer(buffer: Buffer, shape: &[usize]) -> Self {
        debug_assert_eq!(buffer.len(), elements(shape));
        Self {
            buffer,
            shape: shape.to_vec(),
            edge: None,
            value: None,
            amax: None,
            is_saved: false,
            known: Known::Nothing,
        }
    }

    /// Its memory, for a kernel of the catalogue.
    #[doc(hidden)]
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// A tensor with any contents, for a kernel to write.
    pub(crate) fn empty(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        Ok(Self::from_buffer(device.0.allocate(dtype, elements(shape))?, shape))
    }

    /// Like [`Self::empty`], with this one's device and type.
    pub(crate) fn sibling(&self, shape: &[usize]) -> Result<Self> {
        Self::empty(&self.device(), self.dtype(), shape)
    }

    /// Where an elementwise kernel can put its result: over this tensor if nothing else sees it.
    pub(crate) fn reused(&self) -> Result<Self> {
        if self.buffer.is_unique() {
            return Ok(Self::from_buffer(self.buffer.clone(), &self.shape));
        }
        self.sibling(&self.shape)
    }

    /// The same elements in another shape, off the tape.
    pub(crate) fn viewed(self, shape: &[usize]) -> Self {
        debug_assert_eq!(self.len(), elements(shape));
        Self { shape: shape.to_vec(), ..self.into_detached() }
    }

    /// The same elements in memory that nothing else sees, off the tape.
    pub(crate) fn into_unique(self) -> Result<Self> {
        if self.buffer.is_unique() { self.reused() } else { self.copied(self.dtype()) }
    }

    /// A copy in `dtype`, off the tape.
    pub(crate) fn copied(&self, dtype: DType) -> Result<Self> {
        let out = Self::empty(&self.device(), dtype, &self.shape)?;
        self.launch(Convert { input: &self.buffer, out: &out.buffer })?;
        Ok(out)
    }

    /// Like [`Self::copied`], but shares the elements if they already have that type.
    pub(crate) fn converted(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() { Ok(self.detach()) } else { self.copied(dtype) }
    }

    pub(crate) fn filled(
        device: &Device,
        dtype: DType,
        shape: &[usize],
        value: f32,
    ) -> Result<Self> {
        let tensor = Self::empty(device, dtype, shape)?;
        device.0.launch(Fill { out: &tensor.buffer, value })?;
        Ok(tensor)
    }

    /// The gradient that a backward from this loss starts with.
    pub(crate) fn seed(&self, value: f32) -> Result<Self> {
        let known =
            if self.dtype() == DType::F32 { Known::Constant(value) } else { Known::Nothing };
        Ok(Self { known, ..Self::filled(&self.device(), self.dtype(), &self.shape, value)? })
    }

    /// Like [`Self::item`], but waits for the device only if it must.
    pub(crate) fn known_item(&self) -> Result<f32> {
        if let Known::Constant(value) = self.known { Ok(value) } else { self.item() }
    }

    /// A tensor with the bytes of `values`.
    pub(crate) fn upload<T: bytemuck::Pod>(
        device: &Device,
        dtype: DType,
        shape: &[usize],
        values: &[T],
    ) -> Result<Self> {
        let given = size_of_val(values) / dtype.size();
        if given != elements(shape) {
            let reason = format!("{given} values do not fill the shape {shape:?}");
            return Err(Error::invalid("tensor", reason));
        }
        let tensor = Self::empty(device, dtype, shape)?;
        tensor.buffer.write(values)?;
        Ok(tensor)
    }

    /// Gives a tensor that is about to be written room for its amax, if `wanted`.
    pub(crate) fn with_amax(self, wanted: bool) -> Result<Self> {
        let amax = wanted.then(|| self.buffer.device().allocate(DType::F32, 1)).transpose()?;
        Ok(Self { amax, ..self })
    }

    /// Runs a kernel on this tensor's device.
    pub(crate) fn launch<'a>(&self, kernel: impl Into<kernel::Kernel<'a>>) -> Result<()> {
        self.buffer.device().launch(kernel)
    }

    /// The tensor as a matrix: the product of the leading axes, and the last axis.
    pub(crate) fn matrix(&self) -> [usize; 2] {
        self.shape.split_last().map_or([1, 1], |(&last, leading)| [elements(leading), last])
    }

    /// This shape with another last axis.
    pub(crate) fn shape_ending(&self, width: usize) -> Vec<usize> {
        [&self.shape[..self.shape.len().saturating_sub(1)], &[width]].concat()
    }

    pub(crate) fn expect_float(&self, op: &str) -> Result<()> {
        if self.dtype().is_float() {
            return Ok(());
        }
        Err(Error::invalid(op, format!("needs f32, bf16 or f16, not {self:?}")))
    }

    pub(crate) fn expect_ids(&self, op: &str) -> Result<()> {
        if self.dtype() == DType::I32 {
            return Ok(());
        }
        Err(Error::invalid(op, format!("needs i32 ids (see Tensor::from_ids), not {self:?}")))
    }

    /// Checks that kernels of `device` can read it.
    pub(crate) fn expect_on(&self, op: &str, device: &Device) -> Result<()> {
        if device.0.can_use(self.buffer.device()) {
            return Ok(());
        }
        let hint = if device.to_string() == self.device().to_string() {
            "that was opened twice; open it once and clone the Device"
        } else {
            "move it with to_device"
        };
        Err(Error::invalid(op, format!("runs on {device}, and got {self:?}: {hint}")))
    }

    /// Checks that it holds ids within `allowed`, waiting for the device only if it must.
    pub(crate) fn expect_ids_within(&self, op: &str, allowed: RangeInclusive<i64>) -> Result<()> {
        self.expect_ids(op)?;
        let fits = |id: &i32| allowed.contains(&i64::from(*id));
        if matches!(&self.known, Known::IdsWithin(ids) if fits(ids.start()) && fits(ids.end())) {
            return Ok(());
        }
        match self.to_ids()?.iter().enumerate().find(|(_, id)| !fits(id)) {
            None => Ok(()),
            Some((at, id)) => Err(Error::invalid(
                op,
                format!("id {id}, at element {at}, is outside 0 to {}", allowed.end()),
            )),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} on {}", self.dtype(), self.shape, self.device())
    }
}
