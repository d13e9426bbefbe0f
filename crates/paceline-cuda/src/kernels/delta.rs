//! Launches of the delta rule's kernels, and what lies where in their workspace.

use paceline_device::kernel::{DeltaHeads, DeltaInputs, DeltaRule, DeltaRuleBackward, Sum};
use paceline_device::{ALIGNMENT, Address, Buffer, DType, Result};

use super::delta_phase::{CHUNK, FACTORS_BYTES, KEY, Phase};
use super::family::Module;
use super::plan::{Plan, address, is_whole};
use super::sum;
use crate::gpu::{Argument, Geometry, arguments};

/// The most blocks in `f32`, where each has its matrices in the workspace.
const F32_BLOCKS: usize = 256;

#[derive(Clone, Copy)]
#[repr(C)]
struct Problem {
    /// `qkv`, `gates`, `a_log`, `dt_bias` and `positions`.
    inputs: [Address; 5],
    /// `factors`, `squares` and `block_memory`.
    workspace: [Address; 3],
    /// In the order of [`DeltaHeads`].
    sizes: [i32; 6],
    query_scale: f32,
    epsilon: f32,
    whole: bool,
}

/// The chunks of all sequences.
fn chunks(heads: DeltaHeads) -> usize {
    heads.batch * heads.sequence.div_ceil(CHUNK)
}

/// The blocks of one scan.
fn scan_jobs(heads: DeltaHeads) -> usize {
    heads.batch * heads.value_heads * heads.value_dim.div_ceil(CHUNK)
}

/// Where the workspace's parts start, in the order of the kernels' `Problem` and then of their
/// `Gradients`, and where the last one ends.
fn offsets(inputs: &DeltaInputs<'_>) -> [usize; 9] {
    let (heads, dtype) = (inputs.heads, inputs.qkv.dtype());
    let slots = chunks(heads) * heads.value_heads;
    let by_value =
        |columns| slots * heads.value_dim.next_multiple_of(CHUNK) * columns * dtype.size();
    let blocks =
        if dtype == DType::F32 { slots.max(2 * scan_jobs(heads)).min(F32_BLOCKS) } else { 0 };
    let mut end = 0;
    [
        slots * FACTORS_BYTES,
        slots * 2 * CHUNK * CHUNK * dtype.size(),
        blocks * Phase::Gradients.memory_bytes(dtype),
        by_value(KEY),
        by_value(KEY),
        by_value(CHUNK),
        by_value(CHUNK),
        2 * slots * size_of::<f32>(),
        0,
    ]
    .map(|bytes| {
        let start = end;
        end += bytes.next_multiple_of(ALIGNMENT);
        start
    })
}

pub(crate) fn forward_workspace_bytes(inputs: &DeltaInputs<'_>) -> usize {
    offsets(inputs)[3]
}

pub(crate) fn backward_workspace_bytes(inputs: &DeltaInputs<'_>) -> usize {
    offsets(inputs)[8]
}

/// What the launches of one pass share.
struct Pass {
    dtype: DType,
    problem: Argument,
    /// The chunks that a scan has room for at once.
    stages: u32,
}

impl Pass {
    /// Plans the first kernel. `others` are the pass's buffers with rows of heads, beside `qkv`.
    fn start(
        plan: &mut Plan,
        inputs: &DeltaInputs<'_>,
        others: [&Buffer; 2],
        (workspace, shared_bytes_limit): (&Buffer, usize),
    ) -> Result<Self> {
        let DeltaInputs { heads, positions, qkv, gates, a_log, dt_bias } = *inputs;
        let DeltaHeads { batch, sequence, key_heads, value_heads, key_dim, value_dim } = heads;
        plan.axis("the sequence length", sequence)?;
        plan.axis("a token's width", heads.qkv_width())?;
        plan.axis("the number of chunks", (chunks(heads) * value_heads).max(scan_jobs(heads)))?;
        let (dtype, offsets) = (qkv.dtype(), offsets(inputs));
        let problem = Argument::of(Problem {
            inputs: [Some(qkv), Some(gates), Some(a_log), Some(dt_bias), positions].map(address),
            workspace: [0, 1, 2].map(|part| workspace.address() + offsets[part] as Address),
            sizes: [batch, sequence, key_heads, value_heads, key_dim, value_dim]
                .map(|it| it as i32),
            query_scale: heads.query_scale(),
            epsilon: DeltaHeads::EPSILON,
            whole: is_whole(
                dtype,
                &[qkv, others[0], others[1]].map(address),
                &[key_dim, value_dim],
            ),
        });
        let has_room = dtype != DType::F32 && Phase::Scan.memory_bytes(dtype) <= shared_bytes_limit;
        let pass = Self { dtype, problem, stages: 1 + u32::from(has_room) };
        pass.run(plan, (Phase::Prepare, "prepare"), chunks(heads) * key_heads, &[problem]);
        Ok(pass)
    }

    fn run(
        &self,
        plan: &mut Plan,
        (phase, name): (Phase, &str),
        jobs: usize,
        arguments: &[Argument],
    ) {
        let bytes = phase.memory_bytes(self.dtype);
        let (blocks, shared_bytes) = match (self.dtype, phase) {
            (DType::F32, _) => (jobs.min(F32_BLOCKS), 0),
            (_, Phase::Scan) => (jobs, bytes / 2 * self.stages as usize),
            _ => (jobs, bytes),
        };
        let geometry = Geometry { shared_bytes, ..Geometry::new(blocks, phase.threads()) };
        plan.run(Module::Delta(self.dtype, phase), name, geometry, arguments);
    }
}

/// `room` is the workspace, and the most shared memory that a block can have.
pub(super) fn forward(
    plan: &mut Plan,
    &DeltaRule { inputs, state, out }: &DeltaRule<'_>,
    room: (&Buffer, usize),
) -> Result<()> {
    let pass = Pass::start(plan, &inputs, [out; 2], room)?;
    let arguments = arguments![pass.problem, pass.stages, state, out];
    pass.run(plan, (Phase::Scan, "forward"), scan_jobs(inputs.heads), &arguments);
    Ok(())
}

pub(super) fn backward(
    plan: &mut Plan,
    kernel: &DeltaRuleBackward<'_>,
    room @ (workspace, _): (&Buffer, usize),
) -> Result<()> {
    let DeltaRuleBackward { inputs, gradient, qkv_gradient, gates_gradient, .. } = *kernel;
    let pass @ Pass { problem, stages, .. } =
        Pass::start(plan, &inputs, [gradient, qkv_gradient], room)?;
    let (heads, offsets) = (inputs.heads, offsets(&inputs));
    // The fields of `Gradients`.
    let gradients = Argument::of(std::array::from_fn::<_, 8, _>(|field| match field {
        0..3 => [gradient, qkv_gradient, gates_gradient][field].address(),
        _ => workspace.address() + offsets[field] as Address,
    }));
    let arguments = arguments![problem, stages, gradients];
    pass.run(plan, (Phase::Scan, "backward"), 2 * scan_jobs(heads), &arguments);
    let jobs = chunks(heads) * heads.key_heads;
    pass.run(plan, (Phase::Gradients, "gradients"), jobs, &[problem, gradients]);

    let shape = [1, chunks(heads), heads.value_heads];
    for (which, out) in [kernel.a_log_gradient, kernel.dt_bias_gradient].into_iter().enumerate() {
        let input = &workspace.skip(offsets[7] / size_of::<f32>() + which * shape[1] * shape[2])?;
        if let Some(out) = out {
            sum::at_once(plan, &Sum { input, out, shape, scale: 1.0, accumulate: true });
        }
    }
    Ok(())
}
