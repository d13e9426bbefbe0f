//! Launches the products that have SwiGLU in their epilogue, those that add LoRA's term, and the head's.

mod adapted;
mod head;
mod quantizing;
mod tiling;

use paceline_device::kernel::{GatedMatmul, GatedMatmulBackward, Gating, LowRankTerm, Scaling};
use paceline_device::{Buffer, DType, Result};

pub(crate) use self::adapted::Adapted;
pub(crate) use self::head::Head;
use self::quantizing::{BOUND, Bounding};
use self::tiling::{
    BLOCK_THREADS, PANEL_ROWS, PATCH_ROWS, PROMOTING_COLUMNS, SLICE_BYTES, TILE_COLUMNS, TILE_ROWS,
    TILES, Tiling, geometry,
};
use super::tensor_map::Matrix;
use super::{ARCHITECTURE, SHARED_BYTES, is_used};
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Gpu};

const FORWARD: Source = source!("gated_forward.cu", TILES, BOUND);
const BACKWARD: Source = source!("gated_backward.cu", TILES);

/// The macros of the kernels beside SwiGLU.
fn defines(gating: Gating, [fp8, adapted, quantizes]: [bool; 3]) -> Vec<String> {
    vec![
        format!("GEGLU={}", gating == Gating::GeluTanh),
        format!("FP8={fp8}"),
        format!("ADAPTED={adapted}"),
        format!("QUANTIZES={quantizes}"),
        format!("SHARED_BYTES={SHARED_BYTES}"),
    ]
}

pub(super) fn variants() -> impl Iterator<Item = Variant> {
    let mut all = Vec::new();
    for gating in [Gating::Silu, Gating::GeluTanh] {
        for source in [FORWARD, BACKWARD] {
            for (fp8, adapted) in [(false, false), (true, false), (false, true), (true, true)] {
                let defines = defines(gating, [fp8, adapted, false]);
                let preload = gating == Gating::Silu && !fp8 && !adapted;
                all.push(Variant { source, defines, preload, oldest: ARCHITECTURE });
            }
        }
    }
    all.into_iter()
        .chain(adapted::variants())
        .chain(quantizing::variants())
        .chain([head::variant()])
}

/// Mirrors the kernel's struct.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct GatedTerm {
    products: u32,
    first_low: [i32; 2],
}

/// A low-rank term that the kernels take.
#[derive(Clone, Copy)]
struct Adapter {
    /// `low`, and the factor of the gates and of the ups, each with the rows of its tiles.
    matrices: [(Matrix, u32); 3],
    term: GatedTerm,
}

impl Adapter {
    fn forward(term: &LowRankTerm<'_>, [tokens, width]: [usize; 2]) -> Option<Self> {
        let factor = Some(term.factor).filter(|factor| !factor.transposed)?;
        let whole = Matrix::dense(factor.buffer, [width, factor.rank]);
        // A half without a pair starts beyond `low`, so that all its tiles are zeros.
        let beyond = factor.low_width().next_multiple_of(SLICE_BYTES as usize);
        let (mut halves, mut rows_before) = ([(whole, beyond); 2], 0);
        for (pair, section) in factor.sections.iter().enumerate() {
            if section.start.checked_rem(width)? + section.end % width != 0 {
                return None;
            }
            for half in &mut halves[section.start / width..section.end / width] {
                let start = whole.start + (rows_before * factor.rank * whole.dtype.size()) as u64;
                *half = (Matrix { start, ..whole }, pair * factor.rank);
                rows_before += width;
            }
        }
        Self::new(term, tokens, halves, TILE_COLUMNS / 2)
    }

    fn backward(term: &LowRankTerm<'_>, [tokens, width]: [usize; 2]) -> Option<Self> {
        let factor = term.factor;
        if !factor.transposed || factor.sections.len() != 1 || factor.covered() != width {
            return None;
        }
        let whole = Matrix::dense(factor.buffer, [factor.rank, width]);
        Self::new(term, tokens, [(whole, 0); 2], PANEL_ROWS)
    }

    fn new(
        LowRankTerm { low, factor }: &LowRankTerm<'_>,
        tokens: usize,
        halves: [(Matrix, usize); 2],
        tile_rows: u32,
    ) -> Option<Self> {
        let low = Matrix::dense(low, [tokens, factor.low_width()]);
        let matrices = [(low, TILE_ROWS), (halves[0].0, tile_rows), (halves[1].0, tile_rows)];
        let term = GatedTerm {
            products: factor.low_width().div_ceil(16) as u32,
            first_low: halves.map(|(_, first)| first as i32),
        };
        let suits = factor.rank.is_multiple_of(8)
            && factor.low_width() < 1 << 23
            && !factor.buffer.is_empty()
            && matrices.iter().all(|(matrix, _)| matrix.start.is_multiple_of(16));
        suits.then_some(Self { matrices, term })
    }
}

/// A product that the kernels take.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    source: Source,
    gating: Gating,
    /// The kernel's parameters, each with the rows of its tiles.
    matrices: [(Matrix, u32); 6],
    tiling: Tiling,
    clusters: usize,
    /// The scales and the amax of an FP8 product.
    scaling: Option<Scaling<'a>>,
    adapter: Option<Adapter>,
}

/// The gates and the ups in `[tokens, 2 * width]`. As two matrices, so that no tile spans both.
fn halves(buffer: &Buffer, [tokens, width]: [usize; 2]) -> [(Matrix, u32); 2] {
    let gates = Matrix { stride: 2 * width, ..Matrix::dense(buffer, [tokens, width]) };
    let ups = Matrix { start: gates.start + (width * gates.dtype.size()) as u64, ..gates };
    [(gates, PATCH_ROWS), (ups, PATCH_ROWS)]
}

impl<'a> Product<'a> {
    pub fn forward(gpu: &Gpu, call: &GatedMatmul<'a>) -> Option<Self> {
        let ([tokens, width, hidden], tile_width) = (call.shape, TILE_COLUMNS / 2);
        let gate_weights = Matrix::dense(call.weight, [width, hidden]);
        let start = gate_weights.start + (width * hidden * gate_weights.dtype.size()) as u64;
        let [gates, ups] = halves(call.gate_up, [tokens, width]);
        let matrices = [
            (Matrix::dense(call.input, [tokens, hidden]), TILE_ROWS),
            (gate_weights, tile_width),
            (Matrix { start, ..gate_weights }, tile_width),
            gates,
            ups,
            (Matrix::dense(call.out, [tokens, width]), PATCH_ROWS),
        ];
        let product = Self::new(
            gpu,
            (FORWARD, call.gating),
            matrices,
            call.shape,
            (tile_width, 2),
            call.scaling,
        )?;
        let Some(term) = &call.term else { return Some(product) };
        Some(Self { adapter: Some(Adapter::forward(term, [tokens, width])?), ..product })
    }

    pub fn backward(gpu: &Gpu, call: &GatedMatmulBackward<'a>) -> Option<Self> {
        let [tokens, width, hidden] = call.shape;
        let [gates, ups] = halves(call.gate_up, [tokens, width]);
        let [gate_gradients, up_gradients] = halves(call.out, [tokens, width]);
        let (weight_shape, tile_width) = match call.scaling {
            Some(_) => ([width, hidden], PROMOTING_COLUMNS),
            None => ([hidden, width], TILE_COLUMNS),
        };
        let matrices = [
            (Matrix::dense(call.gradient, [tokens, hidden]), TILE_ROWS),
            (Matrix::dense(call.weight, weight_shape), PANEL_ROWS),
            gates,
            ups,
            gate_gradients,
            up_gradients,
        ];
        let product = Self::new(
            gpu,
            (BACKWARD, call.gating),
            matrices,
            call.shape,
            (tile_width, 1),
            call.scaling,
        )?;
        let Some(term) = &call.term else { return Some(product) };
        Some(Self { adapter: Some(Adapter::backward(term, [tokens, width])?), ..product })
    }

    fn new(
        gpu: &Gpu,
        (source, gating): (Source, Gating),
        matrices: [(Matrix, u32); 6],
        shape: [usize; 3],
        tile: (u32, usize),
        scaling: Option<Scaling<'a>>,
    ) -> Option<Self> {
        let [(left, _), .., (out, _)] = matrices;
        let aligned = matrices.iter().all(|(matrix, _)| matrix.start.is_multiple_of(16))
            && scaling.and_then(|all| all.quantized).is_none_or(|it| quantizing::suits(it, shape));
        if !is_used(gpu.architecture, gpu.nvrtc) || out.dtype != DType::BF16 || !aligned {
            return None;
        }
        let (tiling, clusters) = Tiling::new(shape, tile, left.dtype, gpu.processors)?;
        Some(Self { source, gating, matrices, tiling, clusters, scaling, adapter: None })
    }

    /// Enqueues it.
    ///
    /// # Safety
    /// The device must have checked the call that it was made from, whose buffers are still live,
    /// and sized the `workspace` for it.
    pub unsafe fn launch(&self, gpu: &Gpu, workspace: &Buffer) -> Result<()> {
        if let Some(scaling @ Scaling { amax, quantized, .. }) = self.scaling {
            if let Some(output) = quantized {
                // SAFETY: the caller vouches for the same.
                return unsafe { self.launch_quantizing(gpu, (scaling, output), workspace) };
            }
            // SAFETY: the range is the buffer's.
            unsafe { gpu.memset(amax.address(), 0, amax.bytes()) }?;
        }
        let defines = defines(self.gating, [self.scaling.is_some(), self.adapter.is_some(), false]);
        let function = gpu.function(self.source, &defines, "product")?;
        let arguments = self.arguments(gpu, Bounding::default())?;
        // SAFETY: these are the kernel's parameters. It reaches memory only through the maps, which
        // span the checked buffers, and the three scalars. It begins by following the previous kernel.
        unsafe { gpu.launch_early(function, geometry(self.clusters, BLOCK_THREADS), &arguments) }
    }

    fn scaling_argument(&self) -> Argument {
        let scaling = self.scaling.map(|all| [all.left, all.weight, all.amax].map(Buffer::address));
        Argument::of(scaling.unwrap_or_default())
    }

    /// Those of either kernel. Only the forward one has the last.
    fn arguments(&self, gpu: &Gpu, bounding: Bounding) -> Result<Vec<Argument>> {
        let map = |(matrix, rows): (Matrix, u32)| matrix.tensor_map(gpu, rows);
        let (term_maps, term) = match &self.adapter {
            Some(adapter) => (adapter.matrices.map(map), adapter.term),
            None => ([(); 3].map(|()| Ok(Argument::of(0))), GatedTerm::default()),
        };
        let maps = self.matrices.into_iter().map(map).chain(term_maps);
        let rest = [
            Argument::of(term),
            Argument::of(self.tiling),
            self.scaling_argument(),
            Argument::of(bounding),
        ];
        maps.chain(rest.map(Ok)).collect()
    }
}
