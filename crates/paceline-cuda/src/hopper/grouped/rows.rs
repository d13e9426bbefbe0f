//! The launches of `grouped_rows.cu`.

use paceline_device::kernel::{GroupedGated, GroupedGatedBackward, GroupedMatmul, Major, Stack};
use paceline_device::{Address, Buffer, DType, Result};

use super::{Gathered, LARGEST, LEAST_WIDTH, PANEL_ROWS, TILE_COLUMNS, TILE_ROWS, TILES};
use crate::compiler::{Source, source};
use crate::gpu::{Argument, Geometry, Gpu, arguments};
use crate::hopper::tensor_map::Matrix;
use crate::hopper::{SHARED_BYTES, is_used};
use crate::kernels::address;
use crate::kernels::cuts::THREADS;
use crate::kernels::grouped::{Groups, most_tiles};

const SOURCE: Source = source!("grouped_rows.cu", TILES);

/// An epilogue, the type of the left operand, and the layout of the matrices.
type Form = (&'static str, DType, Major);

const FORMS: [Form; 8] = [
    ("PLAIN", DType::BF16, Major::Inner),
    ("PLAIN", DType::BF16, Major::Outer),
    ("PLAIN", DType::F8E4M3, Major::Inner),
    ("PLAIN", DType::F8E5M2, Major::Inner),
    ("GATED", DType::BF16, Major::Inner),
    ("GATED", DType::F8E4M3, Major::Inner),
    ("GATED_BACKWARD", DType::BF16, Major::Outer),
    ("GATED_BACKWARD", DType::F8E5M2, Major::Inner),
];

fn defines((epilogue, operands, major): Form) -> Vec<String> {
    vec![
        format!("EPILOGUE={epilogue}"),
        format!("OPERANDS={operands}"),
        format!("MATRICES={}", if major == Major::Inner { "INNER" } else { "OUTER" }),
        format!("SHARED_BYTES={SHARED_BYTES}"),
    ]
}

pub(super) fn variants() -> impl Iterator<Item = (Source, Vec<String>)> {
    FORMS.into_iter().map(|form| (SOURCE, defines(form)))
}

/// The floats that the backward needs in its workspace.
pub(crate) fn shares(call: &GroupedGatedBackward<'_>) -> usize {
    call.inputs.groups.rows * call.inputs.width.div_ceil(TILE_COLUMNS)
}

/// Mirrors the kernel's struct.
#[derive(Clone, Copy)]
#[repr(C)]
struct Problem {
    groups: Groups,
    left: Gathered,
    scales: [Address; 2],
    weights: Address,
    out: Address,
    other: Address,
    shares: Address,
    amax: Address,
    width: u32,
    slices: u32,
    /// From one expert's matrix to the next, in rows and in columns.
    steps: [u32; 2],
}

/// A product that the kernel takes.
pub(crate) struct Rows {
    form: Form,
    problem: Problem,
    operands: [Matrix; 2],
    tiles: usize,
    /// In backward: the gradient of the routing weights, and its length.
    weights_gradient: Option<(Address, usize)>,
}

impl Rows {
    pub fn plain(gpu: &Gpu, call: &GroupedMatmul<'_>) -> Option<Self> {
        Self::new(gpu, "PLAIN", call, call.shape[0]).filter(|_| !call.accumulate)
    }

    pub fn gated(gpu: &Gpu, call: &GroupedGated<'_>) -> Option<Self> {
        let (inputs, activation) = (call.activation.inputs, call.activation);
        let rows = Self::new(gpu, "GATED", &call.product(), inputs.width)?;
        rows.beside_swiglu(inputs.weights, activation.out, activation.amax)
    }

    pub fn gated_backward(
        gpu: &Gpu,
        call: &GroupedGatedBackward<'_>,
        workspace: &Buffer,
    ) -> Option<Self> {
        let GroupedGatedBackward { inputs, out, .. } = *call;
        let mut rows =
            Self::new(gpu, "GATED_BACKWARD", &call.product(inputs.gate_up), inputs.width)?;
        rows.problem.shares = workspace.address();
        rows.weights_gradient = Some((out.weights.address(), out.weights.len()));
        rows.beside_swiglu(inputs.weights, out.gate_up, out.amax)
    }

    /// Only the kernels for FP8 find an amax.
    fn beside_swiglu(
        self,
        weights: &Buffer,
        other: &Buffer,
        amax: Option<&Buffer>,
    ) -> Option<Self> {
        let suits =
            other.address().is_multiple_of(16) && (amax.is_none() || self.form.1 != DType::BF16);
        let (weights, other, amax) = (weights.address(), other.address(), address(amax));
        suits.then_some(Self { problem: Problem { weights, other, amax, ..self.problem }, ..self })
    }

    fn new(
        gpu: &Gpu,
        epilogue: &'static str,
        call: &GroupedMatmul<'_>,
        width: usize,
    ) -> Option<Self> {
        let GroupedMatmul {
            groups, shape: [n, k], left, right: Stack { first, step }, out, ..
        } = *call;
        let ([rows, columns], experts) = (call.stored_shape(), groups.experts());
        // The matrices lie one below the other, or as the transposes of such side by side.
        let (shape, steps) = match step {
            _ if step == rows * first.stride => ([experts * rows, columns], [rows, 0]),
            _ if step == k && first.major == Major::Inner && experts * k <= first.stride => {
                ([rows, experts * k], [0, k])
            }
            _ => return None,
        };
        let (form, size) =
            ((epilogue, left.buffer.dtype(), first.major), left.buffer.dtype().size());
        let tiles = most_tiles(groups, TILE_ROWS) * n.div_ceil(TILE_COLUMNS);
        let aligned = [
            first.buffer.address() as usize,
            out.address() as usize,
            first.stride * size,
            2 * width,
        ];
        let suits = is_used(gpu.architecture, gpu.nvrtc)
            && FORMS.contains(&form)
            && out.dtype() == DType::BF16
            && aligned.iter().all(|it| it.is_multiple_of(16))
            && width.min(k) >= LEAST_WIDTH
            && [tiles, shape[0], shape[1]].iter().all(|it| (1..LARGEST).contains(it));
        let problem = Problem {
            groups: groups.into(),
            left: Gathered::new(left, k)?,
            scales: [left.scale, first.scale].map(address),
            weights: 0,
            out: out.address(),
            other: 0,
            shares: 0,
            amax: 0,
            width: width as u32,
            slices: (k * size).div_ceil(128) as u32,
            steps: steps.map(|it| it as u32),
        };
        let operands = [
            Matrix { stride: left.stride, ..Matrix::dense(left.buffer, [left.height(), k]) },
            Matrix { stride: first.stride, ..Matrix::dense(first.buffer, shape) },
        ];
        suits.then_some(Self { form, problem, operands, tiles, weights_gradient: None })
    }

    /// Enqueues it.
    ///
    /// # Safety
    /// The device must have checked the call that it was made from and sized the workspace for it, and
    /// those buffers must still be live.
    pub unsafe fn launch(&self, gpu: &Gpu) -> Result<()> {
        let ([left, right], problem, defines) =
            (self.operands, Argument::of(self.problem), defines(self.form));
        let right_rows =
            if self.form.2 == Major::Inner { TILE_COLUMNS as u32 / 2 } else { PANEL_ROWS };
        let arguments =
            [problem, left.tensor_map(gpu, TILE_ROWS as u32)?, right.tensor_map(gpu, right_rows)?];
        if self.problem.amax != 0 {
            // SAFETY: it is the address of one `f32`.
            unsafe { gpu.memset(self.problem.amax, 0, size_of::<f32>()) }?;
        }
        // SAFETY: these are the kernel's parameters. It bounds the offsets and the tokens itself.
        unsafe { super::launch(gpu, (SOURCE, &defines), self.tiles, &arguments) }?;
        let Some((out, rows)) = self.weights_gradient else { return Ok(()) };
        let (function, geometry) = (
            gpu.function(SOURCE, &defines, "sum_shares")?,
            Geometry::new(rows.div_ceil(THREADS), THREADS),
        );
        // SAFETY: likewise, and it begins by following the previous kernel.
        unsafe { gpu.launch_early(function, geometry, &arguments![problem, out]) }
    }
}
