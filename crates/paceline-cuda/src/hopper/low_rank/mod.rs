//! Launches LoRA's thin products as one pass over the wide matrix.

use paceline_device::kernel::{self, LowRankMatmul};
use paceline_device::{Address, Buffer, DType, Result};

use super::tensor_map::Matrix;
use super::{ARCHITECTURE, HEADER, SHARED_BYTES, is_used};
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Geometry, Gpu};
use crate::kernels::cuts::THREADS;
use crate::kernels::{self, address};

const SOURCE: Source = source!("low_rank.cu", HEADER);

// These follow from the constants in that file.
const BLOCK_THREADS: usize = 384;
const MOST_SECTIONS: usize = 3;
const TILE: usize = 128;
const PANEL: u32 = 64;
const RANKS: [usize; 3] = [16, 32, 64];

/// The blocks that an H100 runs at once. The workspace must not depend on the card.
const WAVE: usize = 132;
/// What starting and ending a block costs, in the time that it takes for one tile.
const BLOCK_OVERHEAD: usize = 2;

fn defines(compiled_rank: usize) -> [String; 2] {
    [format!("RANK={compiled_rank}"), format!("SHARED_BYTES={SHARED_BYTES}")]
}

pub(super) fn variants() -> impl Iterator<Item = Variant> {
    RANKS.into_iter().map(|rank| Variant {
        source: SOURCE,
        defines: defines(rank).into(),
        preload: false,
        oldest: ARCHITECTURE,
    })
}

/// Mirrors the kernel's struct.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Section {
    start: u32,
    width: u32,
    before: u32,
    first_strip: u32,
    strips: u32,
}

/// Mirrors the kernel's struct.
#[derive(Clone, Copy)]
#[repr(C)]
struct Cut {
    sections: [Section; MOST_SECTIONS],
    section_count: u32,
    tokens: u32,
    rank: u32,
    covered: u32,
    strip_tiles: u32,
    bands: u32,
    low_sums: Address,
    factor_sums: Address,
}

/// Mirrors the kernel's struct.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Quantize {
    amax: Address,
    out: Address,
    scale: Address,
    stride: usize,
    floor: f32,
}

/// Mirrors the kernel's struct.
#[derive(Clone, Copy)]
#[repr(C)]
struct Outputs {
    low: Address,
    gradient: Address,
    low_stride: usize,
    accumulate: bool,
}

/// A call that the kernel takes, cut into a block for each strip of columns and band of tokens.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    call: &'a LowRankMatmul<'a>,
    function: &'static str,
    compiled_rank: usize,
    strip_tiles: usize,
    strips: usize,
    bands: usize,
}

/// The `f32`s of workspace that a [`Pass`] needs for `call`.
pub(crate) fn partial_sums(call: &LowRankMatmul<'_>) -> usize {
    Pass::of_shapes(call).map_or(0, |pass| pass.partial_sums().iter().sum())
}

impl<'a> Pass<'a> {
    pub fn new(gpu: &Gpu, call: &'a LowRankMatmul<'a>) -> Option<Self> {
        let trained = call.gradient.iter().flat_map(|gradient| [gradient.low, gradient.out]);
        let mut buffers =
            [call.input, call.factor.buffer].into_iter().chain(call.out).chain(trained);
        let aligned = buffers.all(|buffer| buffer.address().is_multiple_of(16));
        (is_used(gpu.architecture, gpu.nvrtc) && aligned).then(|| Self::of_shapes(call))?
    }

    /// The quickest cut, if the shapes and types suit the kernel.
    fn of_shapes(call: &'a LowRankMatmul<'a>) -> Option<Self> {
        let LowRankMatmul { shape: [tokens, width], ref factor, low_stride, .. } = *call;
        // One product alone is a single pass in cuBLASLt too, and a little faster there.
        let function = match (call.out, call.gradient, factor.transposed) {
            (Some(_), None, true) if call.quantize.is_some() => "forward",
            (Some(_), Some(_), false) => "backward",
            _ => return None,
        };
        let compiled_rank = RANKS.into_iter().find(|&rank| rank >= factor.rank)?;
        // The copy engine takes rows of whole 16-byte runs, and the kernel counts in 32 bits.
        let is_whole = |len: usize| len.is_multiple_of(8) && (1..1 << 23).contains(&len);
        let suits = call.input.dtype() == DType::BF16
            && (1..1 << 23).contains(&tokens)
            && (1..=MOST_SECTIONS).contains(&factor.sections.len())
            && [width, factor.rank, low_stride].into_iter().all(is_whole)
            && factor.sections.iter().all(|it| it.start.is_multiple_of(8) && is_whole(it.len()));
        if !suits {
            return None;
        }
        let longest = match call.gradient {
            Some(_) if compiled_rank <= 32 => 8,
            Some(_) => 4,
            None => width.div_ceil(TILE),
        };
        let halved = |&tiles: &usize| (tiles > 4).then(|| tiles.div_ceil(2));
        let cuts = std::iter::successors(Some(longest), halved).flat_map(|strip_tiles| {
            let strips =
                factor.sections.iter().map(|it| it.len().div_ceil(strip_tiles * TILE)).sum();
            (1..=4).map(move |waves: usize| {
                let bands = usize::clamp(waves * WAVE / strips, 1, tokens.div_ceil(TILE));
                Self { call, function, compiled_rank, strip_tiles, strips, bands }
            })
        });
        cuts.min_by_key(Self::cost)
    }

    /// The bytes that the card could move in its time. Partial sums are written and read.
    fn cost(&self) -> usize {
        let waves = (self.strips * self.bands).div_ceil(WAVE);
        let tiles = self.call.shape[0].div_ceil(TILE).div_ceil(self.bands) * self.strip_tiles;
        let partial_bytes = self.partial_sums().iter().sum::<usize>() * size_of::<f32>();
        waves * WAVE * (tiles + BLOCK_OVERHEAD) * TILE * TILE * DType::BF16.size()
            + 2 * partial_bytes
    }

    /// Those of the low matrix, and those of the gradient.
    fn partial_sums(&self) -> [usize; 2] {
        let LowRankMatmul { shape: [tokens, _], factor, gradient, .. } = self.call;
        [
            self.strips * tokens * factor.rank,
            gradient.map_or(0, |_| self.bands * factor.buffer.len()),
        ]
    }

    /// The call's quantization, if the pass reads every element and it has no padding or transpose.
    /// A forward pass makes E4M3, and a backward pass E5M2.
    fn quantize(&self) -> Option<Quantize> {
        let LowRankMatmul { shape: [tokens, width], ref factor, .. } = *self.call;
        let kernel::Quantize { amax, out, transposed, scale, .. } = self.call.quantize?;
        let format = if self.call.gradient.is_some() { DType::F8E5M2 } else { DType::F8E4M3 };
        let lengths = factor.sections.iter().map(|section| section.len());
        let suits = transposed.is_none()
            && out?.dtype() == format
            && factor.covered() == width
            && lengths.chain([tokens, address(out) as usize]).all(|it| it.is_multiple_of(16));
        let [amax, out, scale] = [Some(amax), out, Some(scale)].map(address);
        suits.then_some(Quantize {
            amax,
            out,
            scale,
            stride: width,
            floor: kernel::Quantize::FLOOR,
        })
    }

    fn cut(&self, workspace: &Buffer) -> Cut {
        let factor = &self.call.factor;
        let (mut sections, mut before, mut first_strip) = ([Section::default(); _], 0, 0);
        for (section, columns) in sections.iter_mut().zip(factor.sections) {
            let (start, width) = (columns.start as u32, columns.len() as u32);
            let strips = columns.len().div_ceil(self.strip_tiles * TILE) as u32;
            *section = Section { start, width, before, first_strip, strips };
            (before, first_strip) = (before + width, first_strip + strips);
        }
        Cut {
            sections,
            section_count: factor.sections.len() as u32,
            tokens: self.call.shape[0] as u32,
            rank: factor.rank as u32,
            covered: before,
            strip_tiles: self.strip_tiles as u32,
            bands: self.bands as u32,
            low_sums: workspace.address(),
            factor_sums: workspace.address() + (self.partial_sums()[0] * size_of::<f32>()) as u64,
        }
    }

    /// The maps of the sections, the factor and `low`. Those that the call lacks are never read.
    fn maps(&self, gpu: &Gpu) -> Result<Vec<Argument>> {
        let LowRankMatmul { shape: [tokens, width], input, ref factor, low_stride, .. } =
            *self.call;
        let sections = (0..MOST_SECTIONS).map(|index| {
            let columns = factor.sections.get(index)?;
            let start = input.address() + (columns.start * input.dtype().size()) as u64;
            let own = Matrix::dense(input, [tokens, columns.len()]);
            Some((Matrix { start, stride: width, ..own }, TILE as u32))
        });
        let thin = match factor.transposed {
            true => {
                let shape = [factor.rank, factor.covered()];
                (Matrix::dense(factor.buffer, shape), self.compiled_rank as u32)
            }
            false => (Matrix::dense(factor.buffer, [factor.covered(), factor.rank]), PANEL),
        };
        let low = self.call.gradient.map(|gradient| {
            let low = Matrix::dense(gradient.low, [tokens, factor.low_width()]);
            (Matrix { stride: low_stride, ..low }, TILE as u32)
        });
        let map = |tiled: Option<(Matrix, u32)>| {
            tiled.map_or(Ok(Argument::of(0)), |(matrix, rows)| matrix.tensor_map(gpu, rows))
        };
        sections.chain([Some(thin), low]).map(map).collect()
    }

    /// Enqueues it.
    ///
    /// # Safety
    /// The device must have checked the call, and `workspace` must hold its [`partial_sums`].
    pub unsafe fn launch(&self, gpu: &Gpu, workspace: &Buffer) -> Result<()> {
        let LowRankMatmul { shape: [tokens, _], ref factor, low_stride, gradient, .. } = *self.call;
        let (cut, quantize) = (Argument::of(self.cut(workspace)), self.quantize());
        let mut arguments = self.maps(gpu)?;
        arguments.extend([cut, Argument::of(quantize.unwrap_or_default())]);
        let function = |name| gpu.function(SOURCE, &defines(self.compiled_rank), name);
        let blocks = Geometry {
            grid: [self.strips, self.bands, 1],
            block: [BLOCK_THREADS, 1, 1],
            shared_bytes: SHARED_BYTES,
        };
        // SAFETY: these are the kernel's parameters. It reads through maps of the checked buffers,
        // and writes the partial sums and the quantized matrix. It follows the previous kernel.
        unsafe { gpu.launch_early(function(self.function)?, blocks, &arguments) }?;

        let outputs = Outputs {
            low: address(self.call.out),
            gradient: address(gradient.map(|it| it.out)),
            low_stride,
            accumulate: gradient.is_some_and(|it| it.accumulate),
        };
        let rows = tokens.max(gradient.map_or(0, |_| factor.covered()));
        let outputs_across = factor.sections.len() + usize::from(gradient.is_some());
        let grid = [(rows * factor.rank).div_ceil(4 * THREADS), outputs_across, 1];
        let blocks = Geometry { grid, ..Geometry::new(1, THREADS) };
        // SAFETY: these are the kernel's parameters, and it stays within the checked outputs.
        unsafe { gpu.launch_early(function("finish")?, blocks, &[cut, Argument::of(outputs)]) }?;
        let apart = self.call.quantize.filter(|_| quantize.is_none());
        apart.map_or(Ok(()), |quantize| kernels::launch(gpu, &quantize.into(), workspace))
    }
}
