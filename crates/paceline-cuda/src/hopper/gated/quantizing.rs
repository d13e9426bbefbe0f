//! Launches the products beside SwiGLU that quantize their output, each three times: see
//! `gated_bound.cuh`.

use paceline_device::kernel::{Gating, Quantize, QuantizedOutput, Scaling};
use paceline_device::{Address, Buffer, DType, Result};

use super::tiling::{BLOCK_THREADS, BLOCKS, PROMOTING_COLUMNS, TILE_ROWS, TILES, geometry};
use super::{FORWARD, Product};
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Geometry, Gpu};
use crate::hopper::ARCHITECTURE;
use crate::hopper::tensor_map::Matrix;
use crate::kernels::cuts::THREADS;
use crate::kernels::{COMMON, PATCHES, address};

pub(super) const BOUND: Source = source!("gated_bound.cuh", COMMON);
const BACKWARD: Source = source!("gated_quantizing.cu", TILES, BOUND, PATCHES);

// These follow from the kernels' constants.
const BACKWARD_THREADS: usize = 512;
const HALF_ROWS: u32 = TILE_ROWS / 2;

/// Enough to fill the card, and few enough to end at once when there is nothing to correct.
const CORRECTING_BLOCKS: usize = 2048;

/// The two amaxes that are found lie in the workspace that the unfused product would take.
const FOUND_BYTES: usize = 2 * size_of::<f32>();

/// The sample is one row of the clusters' tiles.
const SAMPLED_TOKENS: usize = BLOCKS * TILE_ROWS as usize;

fn defines(gating: Gating) -> Vec<String> {
    super::defines(gating, [true, false, true])
}

pub(super) fn variants() -> impl Iterator<Item = Variant> {
    [Gating::Silu, Gating::GeluTanh].into_iter().flat_map(|gating| {
        [FORWARD, BACKWARD].map(|source| Variant {
            source,
            defines: defines(gating),
            preload: gating == Gating::Silu,
            oldest: ARCHITECTURE,
        })
    })
}

/// Whether the kernels can write these outputs. They pad only the tokens.
pub(super) fn suits(output: QuantizedOutput<'_>, [_, width, _]: [usize; 3]) -> bool {
    let all = [output.out, output.transposed, output.activation.map(|it| it.transposed)];
    Quantize::padded(width) == width
        && all.into_iter().flatten().all(|buffer| buffer.address().is_multiple_of(16))
}

/// Mirrors the kernel's enum.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
enum Launch {
    #[default]
    Sample,
    Guess,
    Correct,
}

/// Mirrors the kernel's struct.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Bounding {
    launch: Launch,
    headroom: f32,
    floor: f32,
    found: Address,
    bound: Address,
    scale: Address,
}

/// Mirrors the backward kernel's struct.
#[derive(Clone, Copy)]
#[repr(C)]
struct Outputs {
    activation_bound: Address,
    has_out: bool,
    has_transposed: bool,
}

/// A kernel's name, and how it is launched.
type Call = (&'static str, Geometry, Vec<Argument>);

impl Product<'_> {
    fn is_forward(&self) -> bool {
        self.source.name == FORWARD.name
    }

    /// The same product on tokens at even distances, from the first on.
    fn sampled(mut self, gpu: &Gpu) -> Self {
        // The matrices with a row for each token that it reads.
        for &index in if self.is_forward() { &[0][..] } else { &[0, 2, 3] } {
            let Matrix { shape: [tokens, _], stride, .. } = &mut self.matrices[index].0;
            *stride *= (*tokens / SAMPLED_TOKENS).max(1);
            *tokens = SAMPLED_TOKENS.min(*tokens);
        }
        (self.tiling, self.clusters) = self.tiling.first_row(gpu.processors);
        self
    }

    /// # Safety
    /// As for [`Self::launch`].
    pub(super) unsafe fn launch_quantizing(
        &self,
        gpu: &Gpu,
        (scaling, output): (Scaling<'_>, QuantizedOutput<'_>),
        workspace: &Buffer,
    ) -> Result<()> {
        let format = if self.is_forward() { DType::F8E4M3 } else { DType::F8E5M2 };
        let found = workspace.slice(0..FOUND_BYTES / workspace.dtype().size())?;
        // SAFETY: the range is the buffer's.
        unsafe { gpu.memset(found.address(), 0, found.bytes()) }?;
        for launch in [Launch::Sample, Launch::Guess, Launch::Correct] {
            let bounding = Bounding {
                launch,
                headroom: QuantizedOutput::headroom(format),
                floor: Quantize::FLOOR,
                found: found.address(),
                bound: scaling.amax.address(),
                scale: output.scale.address(),
            };
            let product = if launch == Launch::Sample { self.sampled(gpu) } else { *self };
            let (source, (name, geometry, arguments)) = match self.is_forward() {
                true => (FORWARD, product.forward_launch(gpu, output, bounding)?),
                false => (BACKWARD, product.backward_launch(gpu, output, bounding)?),
            };
            let function = gpu.function(source, &defines(self.gating), name)?;
            // SAFETY: these are the kernel's parameters, and the shapes are those of the checked
            // buffers. It begins by following the previous kernel.
            unsafe { gpu.launch_early(function, geometry, &arguments) }?;
        }
        Ok(())
    }

    fn forward_launch(
        mut self,
        gpu: &Gpu,
        output: QuantizedOutput<'_>,
        bounding: Bounding,
    ) -> Result<Call> {
        let [.., (gates, _), _, (out, _)] = &mut self.matrices;
        let ([tokens, width], start) = (out.shape, address(output.out));
        if bounding.launch == Launch::Correct {
            let geometry = Geometry::new(CORRECTING_BLOCKS, THREADS);
            let arguments = [gates.start, start, tokens as u64, width as u64].map(Argument::of);
            return Ok(("correct", geometry, [&arguments[..], &[Argument::of(bounding)]].concat()));
        }
        let shape = [Quantize::padded(tokens), width];
        *out = Matrix { start, dtype: DType::F8E4M3, shape, stride: width };
        Ok(("product", geometry(self.clusters, BLOCK_THREADS), self.arguments(gpu, bounding)?))
    }

    fn backward_launch(
        self,
        gpu: &Gpu,
        output: QuantizedOutput<'_>,
        bounding: Bounding,
    ) -> Result<Call> {
        let [(gradient, gradient_rows), (weights, weight_rows), (gates, _), (ups, _), ..] =
            self.matrices;
        let (tokens, width) = (Quantize::padded(gates.shape[0]), gates.shape[1]);
        let QuantizedOutput { out, transposed, activation, .. } = match bounding.launch {
            Launch::Sample => {
                QuantizedOutput { out: None, transposed: None, activation: None, ..output }
            }
            Launch::Guess | Launch::Correct => output,
        };
        // `side` is 0 for the gates and 1 for the ups.
        let rows = |out: &Buffer, side: usize| {
            let start = out.address() + (side * width) as u64;
            let matrix = Matrix { start, stride: 2 * width, ..Matrix::dense(out, [tokens, width]) };
            matrix.tensor_map(gpu, HALF_ROWS)
        };
        let columns = |out: &Buffer, side: usize| {
            let start = out.address() + (side * width * tokens) as u64;
            let matrix = Matrix { start, ..Matrix::dense(out, [width, tokens]) };
            matrix.map_of_tiles(gpu, PROMOTING_COLUMNS, HALF_ROWS as usize)
        };
        let maps = [
            Some(gradient.tensor_map(gpu, gradient_rows)),
            Some(weights.tensor_map(gpu, weight_rows)),
            Some(gates.tensor_map(gpu, HALF_ROWS)),
            Some(ups.tensor_map(gpu, HALF_ROWS)),
            out.map(|out| rows(out, 0)),
            out.map(|out| rows(out, 1)),
            transposed.map(|out| columns(out, 0)),
            transposed.map(|out| columns(out, 1)),
            activation.map(|it| columns(it.transposed, 0)),
        ];
        let outputs = Outputs {
            activation_bound: address(activation.map(|it| it.amax)),
            has_out: out.is_some(),
            has_transposed: transposed.is_some(),
        };
        let rest = [
            Argument::of(outputs),
            Argument::of(self.tiling),
            self.scaling_argument(),
            Argument::of(bounding),
        ];
        let maps = maps.into_iter().map(|map| map.unwrap_or(Ok(Argument::of(0))));
        let arguments = maps.chain(rest.map(Ok)).collect::<Result<_>>()?;
        Ok(("product", geometry(self.clusters, BACKWARD_THREADS), arguments))
    }
}
