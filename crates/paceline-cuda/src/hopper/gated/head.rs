//! Launches `head.cu`: the head's product with its cross-entropy.

use paceline_device::kernel::{Logits, MatmulCrossEntropy};
use paceline_device::{Address, Buffer, DType, Result};

use super::tiling::{
    BLOCK_THREADS, PANEL_ROWS, PATCH_ROWS, TILE_COLUMNS, TILE_ROWS, TILES, Tiling, geometry,
};
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Geometry, Gpu};
use crate::hopper::tensor_map::Matrix;
use crate::hopper::{ARCHITECTURE, SHARED_BYTES, is_used};
use crate::kernels::cuts::THREADS;

const SOURCE: Source = source!("head.cu", TILES);

pub(super) fn variant() -> Variant {
    let defines = vec![format!("SHARED_BYTES={SHARED_BYTES}")];
    Variant { source: SOURCE, defines, preload: true, oldest: ARCHITECTURE }
}

/// Mirrors the kernel's `Head`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Job {
    /// The call's, from the input to the factors.
    buffers: [Address; 6],
    /// The parts of the workspace.
    scratch: [Address; 4],
    stride: usize,
    rows: u32,
    classes: u32,
    width: u32,
    columns: u32,
    gradient_scale: f32,
}

/// A call that the kernels take.
pub(crate) struct Head<'a> {
    call: MatmulCrossEntropy<'a>,
    tiling: Tiling,
    clusters: usize,
}

fn columns(logits: &Logits<'_>) -> usize {
    logits.classes.div_ceil(TILE_COLUMNS as usize)
}

/// The floats in each part of the workspace.
fn scratch(logits: &Logits<'_>) -> [usize; 4] {
    let rows = logits.rows();
    [2 * rows * columns(logits), rows, rows, 1]
}

impl<'a> Head<'a> {
    pub fn workspace_floats(call: &MatmulCrossEntropy<'_>) -> usize {
        scratch(&call.logits).iter().sum()
    }

    pub fn new(gpu: &Gpu, call: &MatmulCrossEntropy<'a>) -> Option<Self> {
        let MatmulCrossEntropy { input, weight, width, logits, .. } = *call;
        let suits = is_used(gpu.architecture, gpu.nvrtc)
            && input.dtype() == DType::BF16
            && logits.stride.is_multiple_of(8)
            && [input, weight, logits.buffer].iter().all(|it| it.address().is_multiple_of(16));
        let shape = [logits.rows(), logits.classes.next_multiple_of(8), width];
        let (tiling, clusters) =
            Tiling::new(shape, (TILE_COLUMNS, 1), DType::BF16, gpu.processors)?;
        suits.then_some(Self { call: *call, tiling, clusters })
    }

    fn job(&self, workspace: &Buffer) -> Job {
        let MatmulCrossEntropy { input, weight, width, logits, losses, factors, .. } = self.call;
        let mut next = workspace.address();
        let take = |floats: usize| {
            let end = next + (floats * size_of::<f32>()) as u64;
            std::mem::replace(&mut next, end)
        };
        Job {
            buffers: [input, weight, logits.buffer, logits.targets, losses, factors]
                .map(Buffer::address),
            scratch: scratch(&logits).map(take),
            stride: logits.stride,
            rows: logits.rows() as u32,
            classes: logits.classes as u32,
            width: width as u32,
            columns: columns(&logits) as u32,
            gradient_scale: self.call.gradient_scale.unwrap_or(0.0),
        }
    }

    /// Enqueues it.
    ///
    /// # Safety
    /// The device must have checked the call that it was made from, and sized `workspace` for it.
    pub unsafe fn launch(&self, gpu: &Gpu, workspace: &Buffer) -> Result<()> {
        let MatmulCrossEntropy { input, weight, width, logits, .. } = self.call;
        let (rows, classes, job) =
            (logits.rows(), logits.classes, Argument::of(self.job(workspace)));
        let out = Matrix { stride: logits.stride, ..Matrix::dense(logits.buffer, [rows, classes]) };
        let operands = [
            Matrix::dense(input, [rows, width]).tensor_map(gpu, TILE_ROWS)?,
            Matrix::dense(weight, [classes, width]).tensor_map(gpu, PANEL_ROWS)?,
            out.tensor_map(gpu, PATCH_ROWS)?,
            Argument::of(self.tiling),
        ];
        let (defines, by_rows) =
            (variant().defines, Geometry::new(rows.div_ceil(THREADS / 32), THREADS));
        let by_tiles = geometry(self.clusters, BLOCK_THREADS);
        let launch = |name, geometry, arguments: &[Argument]| {
            // SAFETY: these are the kernels' parameters, with the shapes of the checked buffers. Each
            // begins by following the previous kernel.
            unsafe { gpu.launch_early(gpu.function(SOURCE, &defines, name)?, geometry, arguments) }
        };
        launch("begin", by_rows, &[job])?;
        for is_repeat in [false, true] {
            let round = [job, is_repeat.into()];
            launch("product", by_tiles, &[&operands[..], &round].concat())?;
            launch("end", by_rows, &round)?;
        }
        Ok(())
    }
}
