//! A language model's head with its loss, a slice of tokens at a time.
//!
//! This is the one op that is not a pure function. The logits are the largest tensor of a step, so
//! it makes both its gradients during forward, while each slice of them exists. Replaying it or
//! deferring its weight gradient would cost a fourth product with the vocabulary.

use paceline_device::kernel::{CrossEntropy, LogitSummary, Logits, Matmul, Operand};
use paceline_device::{Buffer, Target};

use super::embedding::extent;
use super::linear::add_weight_gradient;
use crate::tape::{Backward, Call, Mode, Op, Slot, unpack};
use crate::{DType, Error, Group, Parameter, Result, Tensor};

/// Rows of logits start at multiples of this many elements, whatever the vocabulary.
const ROW_MULTIPLE: usize = 64;
/// Slices end at multiples of this many tokens, which is the height of a matmul's tile.
const SLICE_MULTIPLE: usize = 128;
/// A slice's logits should stay near a CPU's caches.
const CPU_SLICE_TOKENS: usize = 512;
/// On a GPU each slice reads and writes the whole weight gradient, so slices are large.
const GPU_SLICE_BYTES: usize = 2 << 30;
const GPU_SLICE_TOKENS: usize = 16384;

pub(crate) struct HeadLoss {
    weight: Parameter,
    /// The ranks that hold the rest of the vocabulary.
    group: Option<Group>,
    gradient_scale: f32,
    trains_weight: bool,
    trains_input: bool,
}

impl HeadLoss {
    /// The sum of all tokens' losses. Its gradients are those of `gradient_scale` times that sum.
    pub fn run(
        weight: &Parameter,
        group: Option<Group>,
        x: Tensor,
        targets: Tensor,
        gradient_scale: f32,
    ) -> Result<Tensor> {
        let recording = Mode::current() != Mode::NoGrad;
        let (trains_weight, trains_input) =
            (recording && weight.is_trainable(), recording && x.is_tracked());
        let op =
            Self { weight: weight.clone(), group, gradient_scale, trains_weight, trains_input };
        Call::new(op).using([weight]).kept().run_one(vec![x, targets])
    }

    /// Tokens in a slice. It must be the same on all ranks, whose shares of the vocabulary differ.
    fn slice_tokens(&self, tokens: usize) -> usize {
        let classes =
            self.weight.placement().shape[0].div_ceil(self.group.as_ref().map_or(1, Group::size));
        let most = match self.weight.device().0.info().target {
            Target::Cpu => CPU_SLICE_TOKENS,
            Target::Cuda => (GPU_SLICE_BYTES / (classes * self.weight.dtype().size()))
                .clamp(1, GPU_SLICE_TOKENS),
        };
        tokens
            .div_ceil(tokens.div_ceil(most).max(1))
            .next_multiple_of(SLICE_MULTIPLE)
            .min(tokens)
            .max(1)
    }

    /// Every rank's summary of its logits, so that none has to see the others' logits.
    fn summaries(group: &Group, logits: Logits<'_>) -> Result<Buffer> {
        let (device, len) = (logits.buffer.device(), logits.rows() * 3);
        let all = device.allocate(DType::F32, group.size() * len)?;
        device.launch(LogitSummary {
            logits,
            out: &all.slice(group.rank() * len..(group.rank() + 1) * len)?,
        })?;
        group.all_gather(std::slice::from_ref(&all))?;
        Ok(all)
    }

    fn run_slice(
        &self,
        [x, targets, scratch, losses]: [&Buffer; 4],
        x_gradient: Option<&Buffer>,
    ) -> Result<()> {
        let (device, weight, rows) = (x.device(), self.weight.working()?, targets.len());
        let (classes, width, first_class) = extent(&self.weight);
        let stride = classes.next_multiple_of(ROW_MULTIPLE);
        let buffer = &scratch.slice(0..rows * stride)?;

        let product = Matmul::new(
            [rows, classes, width],
            Operand::inner(x, width),
            Operand::inner(&weight, width),
            buffer,
        );
        device.launch(Matmul { out_stride: stride, ..product })?;
        let logits = Logits { buffer, targets, classes, stride, first_class };
        let summaries =
            self.group.as_ref().map(|group| Self::summaries(group, logits)).transpose()?;
        let gradient_scale =
            (self.trains_weight || self.trains_input).then_some(self.gradient_scale);
        device.launch(CrossEntropy {
            logits,
            summaries: summaries.as_ref(),
            losses,
            gradient_scale,
        })?;

        if let Some(out) = x_gradient {
            let (left, right) = (Operand::inner(buffer, stride), Operand::outer(&weight, width));
            device.launch(Matmul::new([rows, width, classes], left, right, out))?;
        }
        if self.trains_weight {
            add_weight_gradient(&self.weight, Operand::outer(buffer, stride), x, rows)?;
        }
        Ok(())
    }
}

impl Op for HeadLoss {
    fn name(&self) -> &str {
        "head"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [x, targets] = unpack(self, inputs)?;
        let ([tokens, width], classes) = (x.matrix(), self.weight.shape()[0]);
        let slice_tokens = self.slice_tokens(tokens);
        let x_gradient = self.trains_input.then(|| x.sibling(x.shape())).transpose()?;
        let losses = Tensor::empty(&x.device(), DType::F32, &[tokens])?;
        let scratch = x.sibling(&[slice_tokens, classes.next_multiple_of(ROW_MULTIPLE)])?;
        for start in (0..tokens).step_by(slice_tokens) {
            let end = tokens.min(start + slice_tokens);
            let part =
                |whole: &Tensor, width: usize| whole.buffer.slice(start * width..end * width);
            let gradient = x_gradient.as_ref().map(|whole| part(whole, width)).transpose()?;
            self.run_slice(
                [&part(&x, width)?, &part(&targets, 1)?, &scratch.buffer, &part(&losses, 1)?],
                gradient.as_ref(),
            )?;
        }
        drop(scratch);
        Ok([losses.sum()?].into_iter().chain(x_gradient).collect())
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        self.trains_input.then_some(Slot::Output(1)).into_iter().collect()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        if pass.take_gradient()?.bounds != Some(1..=1) {
            return Err(Error::invalid(
                "head",
                "made its gradients during forward, so backward must start at its loss",
            ));
        }
        if self.trains_input {
            let gradient = pass.take(Slot::Output(1))?.read()?;
            pass.give(0, gradient)?;
        }
        Ok(())
    }
}
