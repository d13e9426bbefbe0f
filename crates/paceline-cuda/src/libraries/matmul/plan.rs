//! Our row-major product in cuBLASLt's column-major terms: A is the right operand and B the left.

use cudarc::cublaslt::sys::cublasLtEpilogue_t;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtReductionScheme_t::*;
use paceline_device::kernel::{Major, Matmul, Operand};
use paceline_device::{Address, Buffer, DType, Result};

use super::cublaslt::{Candidate, CublasLt, Handle, Object, Settings, data_type};
use crate::driver::Stream;

/// No algorithm needs more. Counting no further keeps the choice, and so the bits, independent of
/// where the arena puts a buffer.
const FULL_ALIGNMENT: u32 = 16;

/// Multiprocessors that a product leaves to NCCL, unless it is clearly faster with them. cuBLASLt
/// deals its tiles out in advance, so one block that finds no room can double a product's time.
const SPARED_PROCESSORS: usize = 4;

/// What cuBLASLt gets for an `[m, n, k]` product: room to split the sum 32 ways, up to the size
/// that NVIDIA recommends.
pub(crate) fn workspace_bytes([m, n, k]: [usize; 3]) -> usize {
    const MIB: usize = 1 << 20;
    if m == 0 || n == 0 || k == 0 {
        return 0;
    }
    m.saturating_mul(n).saturating_mul(32 * size_of::<f32>()).clamp(MIB, 32 * MIB)
}

fn alignment(buffer: &Buffer) -> u32 {
    alignment_of(buffer.address())
}

fn alignment_of(address: Address) -> u32 {
    1 << address.trailing_zeros().min(FULL_ALIGNMENT.ilog2())
}

/// A matrix without its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Matrix {
    dtype: DType,
    major: Major,
    stride: usize,
    alignment: u32,
}

impl Matrix {
    /// The first of `batch` matrices of `len` elements, with the alignment that all of them have.
    fn new(Operand { buffer, major, stride, .. }: Operand<'_>, len: usize, batch: usize) -> Self {
        let step = if batch > 1 { len * buffer.dtype().size() } else { 0 };
        let alignment = alignment_of(buffer.address() | step as Address);
        Self { dtype: buffer.dtype(), major, stride, alignment }
    }

    fn layout(self, api: &'static CublasLt, [batch, outer, inner]: [usize; 3]) -> Result<Object> {
        let extent = match self.major {
            Major::Inner => [inner, outer, self.stride],
            Major::Outer => [outer, inner, self.stride],
        };
        Object::layout(api, self.dtype, extent, batch)
    }
}

/// All that the choice of an algorithm depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub shape: [usize; 3],
    /// How many such products lie end to end.
    batch: usize,
    left: Matrix,
    right: Matrix,
    out: Matrix,
    /// The addend's alignment, or else the output's: a weight gradient that overwrites and one that
    /// adds share an algorithm, which is timed once.
    addend: u32,
    /// The alignment of the bias.
    bias: Option<u32>,
    /// For FP8: the scales' alignment, and whether partial sums may lose precision.
    fp8: Option<(u32, bool)>,
}

impl Problem {
    pub fn new(product: &Matmul<'_>, batch: usize) -> Self {
        let [m, n, k] = product.shape;
        let out = Matrix::new(Operand::inner(product.out, product.out_stride), m * n, batch);
        let scales = product.left.scale.zip(product.right.scale);
        Self {
            shape: product.shape,
            batch,
            left: Matrix::new(product.left, m * k, batch),
            right: Matrix::new(product.right, n * k, batch),
            out,
            addend: product.addend.map_or(out.alignment, alignment),
            bias: product.bias.map(alignment),
            fp8: scales.map(|(left, right)| {
                (alignment(left).min(alignment(right)), product.fast_accumulation)
            }),
        }
    }

    /// Why cuBLASLt has no algorithm, as far as can be told.
    pub fn refusal(&self) -> String {
        let (left, right, out) = (self.left.dtype, self.right.dtype, self.out.dtype);
        let bias = if self.bias.is_some() { " with a bias" } else { "" };
        format!(
            "cuBLASLt has no algorithm for {left} by {right} into {out}{bias} at these sizes; \
             multiples of 16 suit it best"
        )
    }
}

/// An algorithm, and whether it counts on all multiprocessors.
#[derive(Clone, Copy)]
pub(super) struct Way {
    candidate: Candidate,
    pub takes_all: bool,
}

/// A product's descriptors, with the algorithms that can compute it, best first.
pub(super) struct Plan {
    operation: Settings,
    /// Of A, B, and both C and D.
    layouts: [Object; 3],
    pub candidates: Vec<Way>,
}

impl Plan {
    /// Asks for up to `most` algorithms, and may get none. The last third take the whole card.
    pub fn new(&Call { handle, product, batch, .. }: &Call<'_>, most: usize) -> Result<Self> {
        let (api, problem) = (handle.object.api, Problem::new(product, batch));
        let Problem { shape: [m, n, k], left, right, out, .. } = problem;
        let layouts = [
            right.layout(api, [batch, n, k])?,
            left.layout(api, [batch, m, k])?,
            out.layout(api, [batch, m, n])?,
        ];
        let mut plan =
            Self { operation: operation(api, &problem)?, layouts, candidates: Vec::new() };
        // The heuristic reads the alignments of the bias and the scales from their addresses.
        plan.point_at(product)?;
        let on_whole_card = most / 3;
        for (takes_all, most) in [(false, most - on_whole_card), (true, on_whole_card)] {
            if most > 0 {
                plan.aim(handle, takes_all)?;
                let found = handle.candidates(
                    &plan.operation,
                    &plan.layouts,
                    &preference(api, &problem)?,
                    most,
                )?;
                plan.candidates
                    .extend(found.into_iter().map(|candidate| Way { candidate, takes_all }));
            }
        }
        Ok(plan)
    }

    fn aim(&self, handle: &Handle, takes_all: bool) -> Result<()> {
        let spared = if takes_all { 0 } else { SPARED_PROCESSORS };
        let processors = handle.processors.saturating_sub(spared).max(1);
        self.operation.set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET as u32, processors as i32)
    }

    fn point_at(&self, product: &Matmul<'_>) -> Result<()> {
        let pointers = [
            (CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias),
            (CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product.right.scale),
            (CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product.left.scale),
        ];
        pointers.into_iter().try_for_each(|(name, buffer)| {
            buffer.map_or(Ok(()), |buffer| self.operation.set(name as u32, buffer.address()))
        })
    }
}

/// Where a product runs, and on what.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub handle: &'a Handle,
    pub stream: &'a Stream,
    pub product: &'a Matmul<'a>,
    /// How many such products lie end to end in its buffers.
    pub batch: usize,
    /// Takes the place of the product's output.
    pub out: Address,
    pub workspace: &'a Buffer,
}

impl Call<'_> {
    /// Enqueues the product.
    ///
    /// # Safety
    /// `plan` must be for the product's [`Problem`], `way` one of its own, and `out` as large
    /// and as aligned as the product's output.
    pub unsafe fn run(&self, plan: &Plan, way: &Way) -> Result<()> {
        let (api, product, [a, b, d]) = (self.handle.object.api, self.product, &plan.layouts);
        let (beta, addend) =
            product.addend.map_or((0.0, self.out), |addend| (1.0, addend.address()));
        plan.point_at(product)?;
        plan.aim(self.handle, way.takes_all)?;
        // SAFETY: the device has checked the buffers against the shape that the layouts describe.
        let status = unsafe {
            api.cublasLtMatmul(
                self.handle.object.raw,
                plan.operation.object.raw,
                &1.0,
                product.right.buffer.address(),
                a.raw,
                product.left.buffer.address(),
                b.raw,
                &beta,
                addend,
                d.raw,
                self.out,
                d.raw,
                &way.candidate.algorithm,
                self.workspace.address(),
                self.workspace.bytes(),
                self.stream.raw(),
            )
        };
        api.check(status, "multiply")
    }
}

fn operation(api: &'static CublasLt, problem: &Problem) -> Result<Settings> {
    let operation = Settings::operation(api)?;
    operation
        .set(CUBLASLT_MATMUL_DESC_TRANSA as u32, i32::from(problem.right.major == Major::Inner))?;
    operation
        .set(CUBLASLT_MATMUL_DESC_TRANSB as u32, i32::from(problem.left.major == Major::Outer))?;
    if problem.bias.is_some() {
        operation.set(
            CUBLASLT_MATMUL_DESC_EPILOGUE as u32,
            cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
        )?;
        // With FP8 operands the default is not always the output's type.
        operation.set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE as u32, data_type(problem.out.dtype))?;
    }
    if let Some((_, fast)) = problem.fp8 {
        operation.set(CUBLASLT_MATMUL_DESC_FAST_ACCUM as u32, i8::from(fast))?;
    }
    Ok(operation)
}

fn preference(api: &'static CublasLt, problem: &Problem) -> Result<Settings> {
    // A split sum keeps its parts in `f32`, in the workspace, and adds them in a fixed order.
    let mut splits = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    if problem.out.dtype == DType::F32 {
        splits |= CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE as u32;
    }
    let preference = Settings::preference(api)?;
    preference
        .set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as u32, workspace_bytes(problem.shape))?;
    for (name, value) in [
        (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, splits),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.right.alignment),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.left.alignment),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.addend),
        (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.out.alignment),
    ] {
        preference.set(name as u32, value)?;
    }
    Ok(preference)
}
