//! Launches a linear layer's product with LoRA's term, on the tiles of the gated products.

use paceline_device::kernel::{AdaptedMatmul, LowRankTerm, Major, Matmul, Operand};
use paceline_device::{Address, DType, Result};

use super::tiling::{
    BLOCK_THREADS, PANEL_ROWS, PATCH_ROWS, TILE_COLUMNS, TILE_ROWS, TILES, Tiling, geometry,
};
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Gpu};
use crate::hopper::tensor_map::Matrix;
use crate::hopper::{ARCHITECTURE, SHARED_BYTES, is_used};
use crate::kernels::address;

const SOURCE: Source = source!("adapted.cu", TILES);
const MOST_SECTIONS: usize = 3;

/// FP8's backward must promote its sums, and cuBLASLt's tiles are faster at that.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    ForwardFp8,
    Backward,
}

impl Pass {
    fn defines(self) -> [String; 3] {
        [
            format!("FP8={}", self == Self::ForwardFp8),
            format!("BACKWARD={}", self == Self::Backward),
            format!("SHARED_BYTES={SHARED_BYTES}"),
        ]
    }
}

pub(super) fn variants() -> [Variant; 3] {
    [Pass::Forward, Pass::ForwardFp8, Pass::Backward].map(|pass| Variant {
        source: SOURCE,
        defines: pass.defines().into(),
        preload: false,
        oldest: ARCHITECTURE,
    })
}

/// Mirrors the kernel's struct.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Term {
    products: u32,
    rank: u32,
    starts: [u32; MOST_SECTIONS],
    ends: [u32; MOST_SECTIONS],
}

impl Term {
    fn new(LowRankTerm { factor, .. }: &LowRankTerm<'_>, width: usize) -> Option<Self> {
        let is_border =
            |column: usize| column.is_multiple_of(TILE_COLUMNS as usize) || column == width;
        let suits = factor.sections.len() <= MOST_SECTIONS
            && factor
                .sections
                .iter()
                .all(|section| is_border(section.start) && is_border(section.end))
            && factor.rank.is_multiple_of(8)
            && factor.rank < 1 << 23
            && !factor.buffer.is_empty();
        let (products, rank) = (factor.rank.div_ceil(16) as u32, factor.rank as u32);
        let mut term = Self { products, rank, ..Self::default() };
        for (index, section) in factor.sections.iter().take(MOST_SECTIONS).enumerate() {
            (term.starts[index], term.ends[index]) = (section.start as u32, section.end as u32);
        }
        suits.then_some(term)
    }
}

/// A product that the kernel takes.
pub(crate) struct Adapted {
    pass: Pass,
    /// The kernel's parameters, each with the rows of its tiles.
    matrices: [(Matrix, u32); 6],
    term: Term,
    has_residual: bool,
    tiling: Tiling,
    clusters: usize,
    /// The operands' scales, and no amax.
    scaling: [Address; 3],
}

impl Adapted {
    pub fn new(gpu: &Gpu, call: &AdaptedMatmul<'_>) -> Option<Self> {
        use DType::{BF16, F8E4M3};
        use Major::{Inner, Outer};
        let Matmul { shape: shape @ [tokens, width, depth], left, right, addend, out, .. } =
            call.product;
        let LowRankTerm { low, factor } = call.term;
        let types = [left.buffer, right.buffer, out].map(|buffer| buffer.dtype());
        let pass = match (types, [left.major, right.major], factor.transposed) {
            ([BF16, BF16, BF16], [Inner, Inner], false) => Pass::Forward,
            ([BF16, BF16, BF16], [Inner, Outer], true) => Pass::Backward,
            ([F8E4M3, F8E4M3, BF16], _, false) if call.product.fast_accumulation => {
                Pass::ForwardFp8
            }
            _ => return None,
        };
        let strided = |operand: Operand<'_>, shape| Matrix {
            stride: operand.stride,
            ..Matrix::dense(operand.buffer, shape)
        };
        let stored = |columns, depth| {
            if pass == Pass::Backward { [depth, columns] } else { [columns, depth] }
        };
        let matrices = [
            (strided(left, [tokens, depth]), TILE_ROWS),
            (strided(right, stored(width, depth)), PANEL_ROWS),
            (Matrix::dense(low, [tokens, factor.low_width()]), TILE_ROWS),
            (Matrix::dense(factor.buffer, stored(factor.covered(), factor.rank)), PANEL_ROWS),
            (Matrix::dense(addend.unwrap_or(out), [tokens, width]), PATCH_ROWS),
            (Matrix::dense(out, [tokens, width]), PATCH_ROWS),
        ];
        let aligned = matrices.iter().all(|(matrix, _)| {
            matrix.start.is_multiple_of(16)
                && (matrix.stride * matrix.dtype.size()).is_multiple_of(16)
        });
        if !is_used(gpu.architecture, gpu.nvrtc) || call.product.bias.is_some() || !aligned {
            return None;
        }
        let (tiling, clusters) = Tiling::new(shape, (TILE_COLUMNS, 1), types[0], gpu.processors)?;
        let (term, scaling) =
            (Term::new(&call.term, width)?, [left.scale, right.scale, None].map(address));
        Some(Self {
            pass,
            matrices,
            term,
            has_residual: addend.is_some(),
            tiling,
            clusters,
            scaling,
        })
    }

    /// Enqueues it.
    ///
    /// # Safety
    /// The device must have checked the call that it was made from, whose buffers are still live.
    pub unsafe fn launch(&self, gpu: &Gpu) -> Result<()> {
        let maps = self.matrices.iter().map(|(matrix, rows)| matrix.tensor_map(gpu, *rows));
        let rest = [
            Argument::of(self.term),
            self.has_residual.into(),
            Argument::of(self.tiling),
            Argument::of(self.scaling),
        ];
        let arguments: Vec<_> = maps.chain(rest.map(Ok)).collect::<Result<_>>()?;
        let function = gpu.function(SOURCE, &self.pass.defines(), "product")?;
        let geometry = geometry(self.clusters, BLOCK_THREADS);
        // SAFETY: these are the kernel's parameters. It reaches memory only through the maps, which
        // span the checked buffers, and the two scales. It begins by following the previous kernel.
        unsafe { gpu.launch_early(function, geometry, &arguments) }
    }
}
