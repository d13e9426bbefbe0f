//! The launch of `grouped_gradient.cu`.

use paceline_device::kernel::GroupedGradient;
use paceline_device::{Address, DType, Result};

use super::{Gathered, LARGEST, LEAST_WIDTH, PANEL_ROWS, TILE_COLUMNS, TILE_ROWS, TILES};
use crate::compiler::{Source, source};
use crate::gpu::{Argument, Gpu};
use crate::hopper::tensor_map::Matrix;
use crate::hopper::{SHARED_BYTES, is_used};
use crate::kernels::grouped::Groups;

pub(super) const SOURCE: Source = source!("grouped_gradient.cu", TILES);

pub(super) fn defines() -> Vec<String> {
    vec!["OPERANDS=bf16".to_owned(), format!("SHARED_BYTES={SHARED_BYTES}")]
}

/// Mirrors the kernel's struct.
#[derive(Clone, Copy)]
#[repr(C)]
struct Problem {
    groups: Groups,
    gathered: Gathered,
    out: Address,
    shape: [u32; 2],
    gathers_left: bool,
    is_f32: bool,
    accumulate: bool,
}

/// A gradient that the kernel takes.
pub(crate) struct Gradient {
    problem: Problem,
    dense: Matrix,
    tiles: usize,
}

impl Gradient {
    pub fn new(gpu: &Gpu, call: &GroupedGradient<'_>) -> Option<Self> {
        let GroupedGradient { groups, shape: [m, n], left, right, out, accumulate } = *call;
        let (gathers_left, is_f32) = (left.tokens.is_some(), out.dtype() == DType::F32);
        let [(gathered, width), (dense, columns)] =
            if gathers_left { [(left, m), (right, n)] } else { [(right, n), (left, m)] };
        let tiles = groups.experts() * m.div_ceil(TILE_ROWS) * n.div_ceil(TILE_COLUMNS);
        let suits = is_used(gpu.architecture, gpu.nvrtc)
            && left.buffer.dtype() == DType::BF16
            && gathered.tokens.is_some()
            && dense.tokens.is_none()
            && Gathered::new(dense, columns).is_some()
            && (is_f32 || !accumulate)
            && out.address().is_multiple_of(16)
            && m.min(n) >= LEAST_WIDTH
            && groups.rows > 0
            && tiles.max(groups.experts() * m) < LARGEST;
        let problem = Problem {
            groups: groups.into(),
            gathered: Gathered::new(gathered, width)?,
            out: out.address(),
            shape: [m as u32, n as u32],
            gathers_left,
            is_f32,
            accumulate,
        };
        let dense =
            Matrix { stride: dense.stride, ..Matrix::dense(dense.buffer, [groups.rows, columns]) };
        suits.then_some(Self { problem, dense, tiles })
    }

    /// Enqueues it.
    ///
    /// # Safety
    /// The device must have checked the call that it was made from, whose buffers are still live.
    pub unsafe fn launch(&self, gpu: &Gpu) -> Result<()> {
        let arguments = [Argument::of(self.problem), self.dense.tensor_map(gpu, PANEL_ROWS)?];
        // SAFETY: these are the kernel's parameters. It bounds the offsets and the tokens itself.
        unsafe { super::launch(gpu, (SOURCE, &defines()), self.tiles, &arguments) }
    }
}
