//! A language model's head with its loss, a slice of tokens at a time.
//!
//! The logits are the largest tensor of a step, so only a slice of them exists at a time. If the
//! caller knows which gradient backward will bring, both gradients are made during forward, while
//! each slice exists. That is the one op that is not a pure function. Otherwise backward makes the
//! logits again, which is a fourth product with the vocabulary.

use paceline_device::kernel::{CrossEntropy, LogitSummary, Logits, Matmul, Operand};
use paceline_device::transport::Collectives;
use paceline_device::{Buffer, Target};

use super::embedding::extent;
use super::linear::add_weight_gradient;
use crate::tensor::tape::{Backward, Call, Mode, Op, Slot, unpack};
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
/// How far the gradient may be from the expected one: a few roundings of a product of factors.
const GRADIENT_TOLERANCE: f32 = 1e-6;

pub(crate) struct HeadLoss {
    weight: Parameter,
    /// The ranks that hold the rest of the vocabulary.
    group: Option<Group>,
    /// The gradient that backward will bring, if the caller has stated it.
    expected_gradient: Option<f32>,
    trains_weight: bool,
    trains_input: bool,
}

impl HeadLoss {
    /// The sum of all tokens' losses.
    pub fn run(
        weight: &Parameter,
        group: Option<Group>,
        x: Tensor,
        targets: Tensor,
        expected_gradient: Option<f32>,
    ) -> Result<Tensor> {
        let recording = Mode::current() != Mode::NoGrad;
        let (trains_weight, trains_input) =
            (recording && weight.is_trainable(), recording && x.is_tracked());
        let op =
            Self { weight: weight.clone(), group, expected_gradient, trains_weight, trains_input };
        Call::new(op).using([weight]).kept().run_one(vec![x, targets])
    }

    /// Each token's loss. Given the `gradient` of their sum, it also adds to the weight's gradient
    /// and returns that of `x`, where those are needed.
    fn run_slices(
        &self,
        x: &Tensor,
        targets: &Tensor,
        gradient: Option<f32>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let gradient = gradient.filter(|_| self.trains_weight || self.trains_input);
        let ([tokens, width], classes) = (x.matrix(), self.weight.shape()[0]);
        let slice_tokens = self.slice_tokens(tokens);
        let x_gradient =
            gradient.filter(|_| self.trains_input).map(|_| x.sibling(x.shape())).transpose()?;
        let losses = Tensor::empty(&x.device(), DType::F32, &[tokens])?;
        let scratch = x.sibling(&[slice_tokens, classes.next_multiple_of(ROW_MULTIPLE)])?;
        for start in (0..tokens).step_by(slice_tokens) {
            let end = tokens.min(start + slice_tokens);
            let part =
                |whole: &Tensor, width: usize| whole.buffer.slice(start * width..end * width);
            self.run_slice(
                [&part(x, width)?, &part(targets, 1)?, &scratch.buffer, &part(&losses, 1)?],
                gradient,
                x_gradient.as_ref().map(|whole| part(whole, width)).transpose()?.as_ref(),
            )?;
        }
        Ok((losses, x_gradient))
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
        gradient_scale: Option<f32>,
        x_gradient: Option<&Buffer>,
    ) -> Result<()> {
        let (device, weight, rows) = (x.device(), self.weight.hold()?, targets.len());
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
        if self.trains_weight && gradient_scale.is_some() {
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
        let (losses, x_gradient) = self.run_slices(&x, &targets, self.expected_gradient)?;
        Ok([losses.sum()?].into_iter().chain(x_gradient).collect())
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        match self.expected_gradient {
            Some(_) => self.trains_input.then_some(Slot::Output(1)).into_iter().collect(),
            None => vec![Slot::Input(0), Slot::Input(1)],
        }
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = pass.take_gradient()?.known_item()?;
        let x_gradient = match self.expected_gradient {
            None => self.run_slices(&pass.input(0)?, &pass.input(1)?, Some(gradient))?.1,
            Some(expected)
                if (gradient - expected).abs() <= GRADIENT_TOLERANCE * expected.abs() =>
            {
                self.trains_input.then(|| pass.take(Slot::Output(1))?.read()).transpose()?
            }
            Some(expected) => {
                let reason = format!(
                    "made its gradients for a loss whose own gradient is {expected}, and backward \
                     brings {gradient}; state that, or use Head::loss"
                );
                return Err(Error::invalid(self.name(), reason));
            }
        };
        x_gradient.map_or(Ok(()), |gradient| pass.give(0, gradient))
    }
}
