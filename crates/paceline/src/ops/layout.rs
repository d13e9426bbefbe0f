//! Ops that move or re-encode elements, and compute nothing.

use std::ops::Range;
use std::sync::Arc;

use paceline_device::Buffer;
use paceline_device::kernel::{Axis, Convert, Rearrange};

use crate::tensor::tape::{Backward, Call, Op, Slot};
use crate::tensor::{Known, elements};
use crate::{DType, Device, Error, Result, Tensor};

impl Tensor {
    /// The same elements in another shape, without a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        if elements(shape) != self.len() {
            let reason = format!("{:?} cannot become {shape:?}", self.shape());
            return Err(Error::invalid("reshape", reason));
        }
        self.moved(Move::Reshape(shape.to_vec()))
    }

    /// Swaps two axes.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        self.around("transpose", first.max(second))?;
        self.moved(Move::Transpose(first, second))
    }

    /// The part of it within `range` along `axis`.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let [_, len, _] = self.around("narrow", axis)?;
        if range.start > range.end || range.end > len {
            let reason = format!("{range:?} is outside axis {axis} of {:?}", self.shape());
            return Err(Error::invalid("narrow", reason));
        }
        if range.len() == len { Ok(self.clone()) } else { self.moved(Move::Narrow(axis, range)) }
    }

    /// Joins tensors that differ only in their length along `axis`.
    pub fn concatenate(parts: &[Self], axis: usize) -> Result<Self> {
        let first = parts.first().ok_or_else(|| Error::invalid("concatenate", "needs a tensor"))?;
        first.around("concatenate", axis)?;
        let fits = |part: &Self| {
            part.dtype() == first.dtype()
                && part.shape().len() == first.shape().len()
                && with_len(part.shape(), axis, 0) == with_len(first.shape(), axis, 0)
        };
        if let Some(part) = parts.iter().find(|part| !fits(part)) {
            let reason = format!("cannot join {first:?} and {part:?} along axis {axis}");
            return Err(Error::invalid("concatenate", reason));
        }
        parts.iter().try_for_each(|part| part.expect_on("concatenate", &first.device()))?;
        let lens = parts.iter().map(|part| part.shape()[axis]).collect();
        Call::new(Concatenate { axis, lens }).run_one(parts.to_vec())
    }

    /// The same values in another float type.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        if !dtype.is_float() || !self.dtype().is_float() {
            let reason =
                format!("converts between f32, bf16 and f16, not {} to {dtype}", self.dtype());
            return Err(Error::invalid("to_dtype", reason));
        }
        self.moved(Move::Cast(dtype))
    }

    /// The same elements on another device. Gradients flow back across.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let from = self.device();
        if from == *device {
            Ok(self.clone())
        } else {
            self.moved(Move::Transfer(from, device.clone()))
        }
    }

    /// The tensor as `[before the axis, the axis, after it]`.
    pub(super) fn around(&self, op: &str, axis: usize) -> Result<[usize; 3]> {
        match self.shape().split_at_checked(axis) {
            Some((outer, [len, inner @ ..])) => Ok([elements(outer), *len, elements(inner)]),
            _ => Err(Error::invalid(op, format!("{:?} has no axis {axis}", self.shape()))),
        }
    }

    /// The result is dropped if this tensor is, since keeping a view or a copy would undo the saving.
    fn moved(&self, how: Move) -> Result<Self> {
        Call::new(how).dropped_if(self.is_dropped()).run_one(vec![self.clone()])
    }
}

/// Repeats two tensors up to one shape, by NumPy's rule.
pub(super) fn broadcast(op: &str, pair: [Tensor; 2]) -> Result<[Tensor; 2]> {
    let [left, right] = [pair[0].shape(), pair[1].shape()];
    let shape = joint_shape(left, right).ok_or_else(|| {
        Error::invalid(op, format!("the shapes {left:?} and {right:?} do not broadcast"))
    })?;
    Ok([expand(&pair[0], &shape)?, expand(&pair[1], &shape)?])
}

/// The shape that both broadcast to, if there is one.
pub(super) fn joint_shape(left: &[usize], right: &[usize]) -> Option<Vec<usize>> {
    let rank = left.len().max(right.len());
    let joint = |(left_len, right_len)| match (left_len, right_len) {
        (1, len) | (len, 1) => Some(len),
        _ => (left_len == right_len).then_some(left_len),
    };
    with_rank(left, rank).into_iter().zip(with_rank(right, rank)).map(joint).collect()
}

/// Repeats `x` along the axes that it lacks, or on which its length is 1.
pub(super) fn expand(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    if x.shape() == shape {
        return Ok(x.clone());
    }
    Call::new(Move::Expand(shape.to_vec())).dropped_if(true).run_one(vec![x.clone()])
}

/// Passes `x` on. Backward runs `job` after the weight gradients of all layers that follow `x`.
pub(crate) fn after_backward(
    x: &Tensor,
    job: impl Fn() -> Result<()> + Send + Sync + 'static,
) -> Result<Tensor> {
    x.moved(Move::Mark(Arc::new(job)))
}

fn with_rank(shape: &[usize], rank: usize) -> Vec<usize> {
    [&vec![1; rank - shape.len()], shape].concat()
}

pub(super) fn with_len(shape: &[usize], axis: usize, len: usize) -> Vec<usize> {
    [&shape[..axis], &[len], &shape[axis + 1..]].concat()
}

fn strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|after| elements(&shape[after..])).collect()
}

/// A dense tensor of `shape`, read from `x` at the given strides.
fn read_strided(x: &Tensor, shape: &[usize], input_strides: &[usize]) -> Result<Tensor> {
    let mut axes = vec![Axis { len: 1, input_stride: 0, out_stride: 0 }];
    for ((&len, &input_stride), out_stride) in shape.iter().zip(input_strides).zip(strides(shape)) {
        match axes.last_mut() {
            _ if len == 1 => {}
            Some(last) if last.len == 1 || last.input_stride == len * input_stride => {
                *last = Axis { len: last.len * len, input_stride, out_stride };
            }
            _ => axes.push(Axis { len, input_stride, out_stride }),
        }
    }
    let out = x.sibling(shape)?;
    x.launch(Rearrange { input: &x.buffer, out: &out.buffer, axes: &axes })?;
    Ok(out)
}

/// Repeats `x` up to `shape`. If that has more axes than one copy can, the later ones go first.
fn repeat(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let own = with_rank(x.shape(), shape.len());
    let mut repeated = (0..shape.len()).filter(|&axis| own[axis] != shape[axis]);
    if let Some(third) = repeated.nth(2).filter(|_| shape.len() > Rearrange::MAX_AXES) {
        return repeat(&repeat(x, &[&own[..third], &shape[third..]].concat())?, shape);
    }
    let step = |(&len, stride): (&usize, usize)| if len == 1 { 0 } else { stride };
    read_strided(x, shape, &own.iter().zip(strides(&own)).map(step).collect::<Vec<_>>())
}

/// Copies `[rows, columns]` between two buffers, each given with its row stride.
pub(crate) fn copy_rows(
    [rows, columns]: [usize; 2],
    input: (&Buffer, usize),
    out: (&Buffer, usize),
) -> Result<()> {
    let axes = [
        Axis { len: rows, input_stride: input.1, out_stride: out.1 },
        Axis { len: columns, input_stride: 1, out_stride: 1 },
    ];
    out.0.device().launch(Rearrange { input: input.0, out: out.0, axes: &axes })
}

/// Copies `part` into `whole`, from `start` on along `axis`.
fn insert(part: &Tensor, whole: &Tensor, axis: usize, start: usize) -> Result<()> {
    if part.is_empty() {
        return Ok(());
    }
    let [outer, len, inner] = part.around("insert", axis)?;
    let out = (&whole.buffer.skip(start * inner)?, whole.shape()[axis] * inner);
    copy_rows([outer, len * inner], (&part.buffer, len * inner), out)
}

fn transfer(x: &Tensor, device: &Device) -> Result<Tensor> {
    if !device.0.can_use(x.buffer.device()) {
        return Tensor::upload(device, x.dtype(), x.shape(), &x.buffer.read::<u8>()?);
    }
    let out = Tensor::empty(device, x.dtype(), x.shape())?;
    out.launch(Convert { input: &x.buffer, out: &out.buffer })?;
    Ok(out)
}

enum Move {
    Reshape(Vec<usize>),
    Transpose(usize, usize),
    Narrow(usize, Range<usize>),
    Expand(Vec<usize>),
    Cast(DType),
    Transfer(Device, Device),
    Mark(Arc<dyn Fn() -> Result<()> + Send + Sync>),
}

impl Move {
    fn apply(&self, x: Tensor) -> Result<Tensor> {
        let known = if matches!(self, Self::Cast(_)) { Known::Nothing } else { x.known.clone() };
        let mut out = match self {
            Self::Reshape(shape) => x.viewed(shape),
            &Self::Transpose(first, second) => {
                let (mut shape, mut steps) = (x.shape().to_vec(), strides(x.shape()));
                shape.swap(first, second);
                steps.swap(first, second);
                read_strided(&x, &shape, &steps)?
            }
            Self::Narrow(axis, range) => {
                let [outer, len, inner] = x.around("narrow", *axis)?;
                let (out, run) =
                    (x.sibling(&with_len(x.shape(), *axis, range.len()))?, range.len() * inner);
                let input = x.buffer.skip((range.start * inner).min(x.len()))?;
                copy_rows([outer, run], (&input, len * inner), (&out.buffer, run))?;
                out
            }
            Self::Expand(shape) => repeat(&x, shape)?,
            Self::Cast(dtype) => x.copied(*dtype)?,
            Self::Transfer(_, to) => transfer(&x, to)?,
            Self::Mark(_) => x,
        };
        out.known = known;
        Ok(out)
    }
}

impl Op for Move {
    fn name(&self) -> &str {
        match self {
            Self::Reshape(_) => "reshape",
            Self::Transpose(..) => "transpose",
            Self::Narrow(..) => "narrow",
            Self::Expand(_) => "broadcast",
            Self::Cast(_) => "to_dtype",
            Self::Transfer(..) => "to_device",
            Self::Mark(_) => "after_backward",
        }
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        inputs.into_iter().map(|x| self.apply(x)).collect()
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, shape) = (pass.take_gradient()?, pass.input_shape(0));
        let gradient = match self {
            Self::Reshape(_) => gradient.viewed(&shape),
            Self::Transpose(..) => self.apply(gradient)?,
            Self::Narrow(axis, range) => {
                let whole = Tensor::filled(&gradient.device(), gradient.dtype(), &shape, 0.0)?;
                insert(&gradient, &whole, *axis, range.start)?;
                whole
            }
            Self::Expand(wide) => {
                let own = with_rank(&shape, wide.len());
                let mut repeated = (0..wide.len()).rev().filter(|&axis| own[axis] != wide[axis]);
                repeated.try_fold(gradient, |sum, axis| sum.sum_along(axis))?.viewed(&shape)
            }
            // The tape converts a gradient to its tensor's type.
            Self::Cast(_) => gradient,
            Self::Transfer(from, _) => transfer(&gradient, from)?,
            Self::Mark(job) => {
                let job = Arc::clone(job);
                pass.defer(move || job());
                gradient
            }
        };
        pass.give(0, gradient)
    }
}

struct Concatenate {
    axis: usize,
    lens: Vec<usize>,
}

impl Concatenate {
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end))
    }
}

impl Op for Concatenate {
    fn name(&self) -> &str {
        "concatenate"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let whole =
            inputs[0].sibling(&with_len(inputs[0].shape(), self.axis, self.lens.iter().sum()))?;
        for (part, range) in inputs.iter().zip(self.ranges()) {
            insert(part, &whole, self.axis, range.start)?;
        }
        Ok(vec![whole])
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = pass.take_gradient()?;
        for (input, range) in self.ranges().enumerate() {
            if pass.needs(input) {
                pass.give(input, gradient.narrow(self.axis, range)?)?;
            }
        }
        Ok(())
    }
}
