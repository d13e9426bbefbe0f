//! The head's products and its cross-entropy, a slice of rows at a time.

use std::ops::Range;

use paceline_device::kernel::{
    CrossEntropy, Kernel, LogitSummary, Logits, Matmul, MatmulCrossEntropy, Operand, ScaleRows,
};
use paceline_device::transport::Collectives;
use paceline_device::{Buffer, Target};

use crate::ops::embedding::extent;
use crate::ops::linear::add_weight_gradient;
use crate::{DType, Group, Parameter, Result, Tensor};

/// Rows of logits start at multiples of this many elements, whatever the vocabulary.
const ROW_MULTIPLE: usize = 64;
/// Slices end at multiples of this many tokens, which is the height of a matmul's tile.
const CPU_SLICE_MULTIPLE: usize = 128;
const GPU_SLICE_MULTIPLE: usize = 256;
/// A slice's logits should stay near a CPU's caches.
const CPU_SLICE_TOKENS: usize = 512;
/// On a GPU each slice reads and writes the whole weight gradient, so slices are large.
const GPU_SLICE_BYTES: usize = 2 << 30;
const GPU_SLICE_TOKENS: usize = 16384;
/// A GPU plans and times each new shape of a product, so a slice has one of only this many heights.
const GPU_SLICE_HEIGHTS: usize = 8;
/// A CPU takes any shape, in tiles of a few rows.
const CPU_HEIGHT_MULTIPLE: usize = 4;

/// One pass of the head over a micro-batch, with the room for one slice's logits. What it allocates
/// depends on the micro-batch's size, and not on the rows that it computes.
pub(super) struct Slices<'a> {
    weight: &'a Parameter,
    /// The ranks that hold the rest of the vocabulary.
    group: Option<&'a Group>,
    /// The most rows in a slice.
    pub height: usize,
    /// `[tokens]`: each row's loss, once its slice is computed.
    pub losses: Tensor,
    /// A slice's logits, or their gradient. It has room for at least one row of the input too.
    pub scratch: Buffer,
    /// Where a GPU may join the cross-entropy to the product, which leaves each row of the gradient
    /// to be multiplied by a factor.
    joined: Option<Joined>,
}

/// The factors go into the narrow side of the two products that take the gradient.
struct Joined {
    /// `[height]`.
    factors: Buffer,
    /// `[height, width]`: the input times them.
    input: Buffer,
}

impl<'a> Slices<'a> {
    pub fn new(weight: &'a Parameter, group: Option<&'a Group>, x: &Tensor) -> Result<Self> {
        let [tokens, width] = x.matrix();
        let height = slice_height(weight, group, tokens);
        let losses = Tensor::empty(&x.device(), DType::F32, &[tokens])?;
        let logits = height * weight.shape()[0].next_multiple_of(ROW_MULTIPLE);
        let (scratch, device) = (x.sibling(&[logits.max(width)])?.buffer, x.buffer.device());
        let joins =
            device.info().target == Target::Cuda && x.dtype() == DType::BF16 && group.is_none();
        let joined = || -> Result<_> {
            let input = x.sibling(&[height, width])?.buffer;
            Ok(Joined { factors: device.allocate(DType::F32, height)?, input })
        };
        Ok(Self { weight, group, height, losses, scratch, joined: joins.then(joined).transpose()? })
    }

    /// The slices of the first `rows`.
    pub fn over(&self, rows: usize) -> Vec<Range<usize>> {
        (0..rows).step_by(self.height).map(|start| start..rows.min(start + self.height)).collect()
    }

    /// How many rows to compute for `wanted` of them: a few more, so that the last slice has one of
    /// the usual heights. It is never none, so that every micro-batch takes the same workspaces.
    pub fn rounded(&self, wanted: usize) -> usize {
        let multiple = match self.weight.device().0.info().target {
            Target::Cpu => CPU_HEIGHT_MULTIPLE,
            Target::Cuda => {
                self.height.div_ceil(GPU_SLICE_HEIGHTS).next_multiple_of(GPU_SLICE_MULTIPLE)
            }
        };
        let (wanted, tokens) = (wanted.max(1), self.losses.len());
        let rest = wanted % self.height;
        tokens.min(wanted - rest + rest.next_multiple_of(multiple).min(self.height))
    }

    /// These `rows` of `[tokens, width]`.
    pub fn part(&self, whole: &Buffer, rows: &Range<usize>) -> Result<Buffer> {
        let width = self.weight.shape()[1];
        whole.slice(rows.start * width..rows.end * width)
    }

    /// Computes the losses of these `rows` of `x` and `targets`. With a `gradient_scale` it keeps
    /// the gradient of their logits, until the next call.
    pub fn forward(
        &self,
        rows: &Range<usize>,
        x: &Buffer,
        targets: &Buffer,
        gradient_scale: Option<f32>,
    ) -> Result<()> {
        let (weight, (classes, width, first_class)) = (self.weight.hold()?, extent(self.weight));
        let (x, targets) = (&self.part(x, rows)?, &targets.slice(rows.clone())?);
        let (buffer, stride) = (&self.logits(rows)?, self.stride());
        let logits = Logits { buffer, targets, classes, stride, first_class };
        let losses = &self.losses.buffer.slice(rows.clone())?;
        if let Some(Joined { factors: all, .. }) = &self.joined {
            let (factors, weight) = (&all.slice(0..rows.len())?, &*weight);
            let both = MatmulCrossEntropy {
                input: x,
                weight,
                width,
                logits,
                losses,
                gradient_scale,
                factors,
            };
            // Of a full slice's buffers, only the number of targets decides its workspace.
            let full = MatmulCrossEntropy { logits: Logits { targets: all, ..logits }, ..both };
            return self.launch(both.into(), full.into());
        }
        let (left, right) = (Operand::inner(x, width), Operand::inner(&weight, width));
        let product = Matmul::new([rows.len(), classes, width], left, right, buffer);
        self.multiply(Matmul { out_stride: stride, ..product })?;
        let summaries = self.group.map(|group| self.summaries(group, logits)).transpose()?;
        x.device().launch(CrossEntropy {
            logits,
            summaries: summaries.as_ref(),
            losses,
            gradient_scale,
        })
    }

    /// Adds the share of the last slice, whose input is `x`, to the weight's gradient.
    pub fn add_weight_gradient(&self, rows: &Range<usize>, x: &Buffer) -> Result<()> {
        let (gradient, mut x) = (self.logits(rows)?, x.clone());
        if let Some(Joined { factors, input }) = &self.joined {
            let scaled = input.slice(0..x.len())?;
            self.scale(&factors.slice(0..rows.len())?, &x, &scaled)?;
            x = scaled;
        }
        add_weight_gradient(self.weight, Operand::outer(&gradient, self.stride()), &x, rows.len())
    }

    /// Writes the gradient of the last slice's input into its `rows` of `out`.
    pub fn write_input_gradient(&self, rows: &Range<usize>, out: &Buffer) -> Result<()> {
        let (weight, (classes, width, _)) = (self.weight.hold()?, extent(self.weight));
        let (gradient, out) = (self.logits(rows)?, self.part(out, rows)?);
        let left = Operand::inner(&gradient, self.stride());
        let shape = [rows.len(), width, classes];
        self.multiply(Matmul::new(shape, left, Operand::outer(&weight, width), &out))?;
        let Some(Joined { factors, .. }) = &self.joined else { return Ok(()) };
        self.scale(&factors.slice(0..rows.len())?, &out, &out)
    }

    fn scale(&self, factors: &Buffer, input: &Buffer, out: &Buffer) -> Result<()> {
        out.device().launch(ScaleRows { input, factors, width: self.weight.shape()[1], out })
    }

    fn stride(&self) -> usize {
        self.weight.shape()[0].next_multiple_of(ROW_MULTIPLE)
    }

    fn logits(&self, rows: &Range<usize>) -> Result<Buffer> {
        self.scratch.slice(0..rows.len() * self.stride())
    }

    fn multiply(&self, product: Matmul<'_>) -> Result<()> {
        let [_, columns, depth] = product.shape;
        self.launch(
            product.into(),
            Matmul { shape: [self.height, columns, depth], ..product }.into(),
        )
    }

    /// A lower slice may need a smaller workspace. The arena first gives that of a `full` one, so
    /// that its peak does not depend on the targets.
    fn launch(&self, kernel: Kernel<'_>, full: Kernel<'_>) -> Result<()> {
        let device = self.scratch.device();
        let bytes = device.workspace_bytes(&full);
        drop(device.allocate(DType::F32, bytes.div_ceil(size_of::<f32>()))?);
        device.launch(kernel)
    }

    /// Every rank's summary of its logits, so that none has to see the others' logits.
    fn summaries(&self, group: &Group, logits: Logits<'_>) -> Result<Buffer> {
        let (device, len) = (logits.buffer.device(), logits.rows() * 3);
        let room = device.allocate(DType::F32, group.size() * self.height * 3)?;
        let all = room.slice(0..group.size() * len)?;
        device.launch(LogitSummary {
            logits,
            out: &all.slice(group.rank() * len..(group.rank() + 1) * len)?,
        })?;
        group.all_gather(std::slice::from_ref(&all))?;
        Ok(all)
    }
}

/// Rows in a slice. It must be the same on all ranks, whose shares of the vocabulary differ.
fn slice_height(weight: &Parameter, group: Option<&Group>, tokens: usize) -> usize {
    let classes = weight.placement().shape[0].div_ceil(group.map_or(1, Group::size));
    let (most, multiple) = match weight.device().0.info().target {
        Target::Cpu => (CPU_SLICE_TOKENS, CPU_SLICE_MULTIPLE),
        Target::Cuda => {
            let fitting = GPU_SLICE_BYTES / (classes * weight.dtype().size());
            (fitting.clamp(1, GPU_SLICE_TOKENS), GPU_SLICE_MULTIPLE)
        }
    };
    let even = tokens.div_ceil(tokens.div_ceil(most).max(1));
    even.next_multiple_of(multiple).min(tokens).max(1)
}
