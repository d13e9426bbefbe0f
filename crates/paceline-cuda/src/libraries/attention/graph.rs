//! Operation graphs, and the plans that cuDNN compiles from them.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::{
    cudnnBackendHeurMode_t, cudnnDataType_t as DataType, cudnnPointwiseMode_t as Pointwise,
    cudnnReduceTensorOp_t as Reduction,
};
use paceline_device::{Address, Error, Result};

use super::cudnn::{Descriptor, Handle, Raw};

pub(super) const BOOL: DataType = DataType::CUDNN_DATA_BOOLEAN;
pub(super) const F32: DataType = DataType::CUDNN_DATA_FLOAT;
pub(super) const I32: DataType = DataType::CUDNN_DATA_INT32;
pub(super) const I64: DataType = DataType::CUDNN_DATA_INT64;

/// The alignment, in bytes, of every tensor in memory.
pub(super) const ALIGNMENT: Address = 16;

/// The type and geometry of a tensor. Strides count elements.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub data_type: DataType,
    pub dims: [i64; 4],
    pub strides: [i64; 4],
    /// A tensor with the offset of each entry of the first axis, which replaces its stride.
    pub starts: Option<Raw>,
}

impl View {
    pub fn dense(data_type: DataType, dims: [i64; 4]) -> Self {
        let strides = [dims[1] * dims[2] * dims[3], dims[2] * dims[3], dims[3], 1];
        Self { data_type, dims, strides, starts: None }
    }

    pub fn transposed(mut self) -> Self {
        self.dims.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }
}

/// A tensor, for as long as its [`Graph`] lives.
#[derive(Clone, Copy)]
pub(super) struct Tensor {
    pub raw: Raw,
    pub view: View,
}

/// The run-time m, n and k of a product, each an `i32` for every entry of the first axis.
pub(super) type Extents = [Option<Tensor>; 3];

#[derive(Clone, Copy, PartialEq)]
enum Storage {
    Device,
    Virtual,
    Host,
}

/// A graph whose tensors in device memory are known by a `Slot`.
pub(super) struct Graph<Slot> {
    operations: Vec<Descriptor>,
    /// What the operations refer to. A tensor is identified by its place here.
    parts: Vec<Descriptor>,
    slots: Vec<(i64, Slot)>,
    scalars: Vec<(i64, f32)>,
}

impl<Slot: Copy> Graph<Slot> {
    pub fn new() -> Self {
        Self { operations: Vec::new(), parts: Vec::new(), slots: Vec::new(), scalars: Vec::new() }
    }

    fn next_id(&self) -> i64 {
        self.parts.len() as i64 + 1
    }

    pub fn memory(&mut self, slot: Slot, view: View) -> Result<Tensor> {
        self.slots.push((self.next_id(), slot));
        self.tensor(view, Storage::Device)
    }

    /// An intermediate that need not be stored.
    pub fn temporary(&mut self, view: View) -> Result<Tensor> {
        self.tensor(view, Storage::Virtual)
    }

    pub fn scalar(&mut self, value: f32) -> Result<Tensor> {
        self.scalars.push((self.next_id(), value));
        self.tensor(View::dense(F32, [1; 4]), Storage::Host)
    }

    fn tensor(&mut self, view: View, storage: Storage) -> Result<Tensor> {
        let mut tensor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, self.next_id())?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, view.data_type)?
            .set_all(CUDNN_ATTR_TENSOR_DIMENSIONS, &view.dims)?
            .set_all(CUDNN_ATTR_TENSOR_STRIDES, &view.strides)?
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, ALIGNMENT as i64)?
            .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, storage == Storage::Virtual)?
            .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, storage == Storage::Host)?;
        if let Some(starts) = view.starts {
            tensor = tensor.set(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, starts)?;
        }
        Ok(Tensor { raw: self.keep(tensor)?, view })
    }

    fn keep(&mut self, part: Descriptor) -> Result<Raw> {
        let raw = part.raw;
        self.parts.push(part.finalize()?);
        Ok(raw)
    }

    /// Adds `operation` with those of its `tensors` that exist.
    fn push(
        &mut self,
        mut operation: Descriptor,
        tensors: impl IntoIterator<Item = (Name, Option<Tensor>)>,
    ) -> Result<()> {
        for (name, tensor) in tensors {
            if let Some(tensor) = tensor {
                operation = operation.set(name, tensor.raw)?;
            }
        }
        self.operations.push(operation.finalize()?);
        Ok(())
    }

    /// `out = a b`. If `b` has fewer heads, consecutive heads of `a` share each.
    pub fn matmul(&mut self, a: Tensor, b: Tensor, [m, n, k]: Extents, out: Tensor) -> Result<()> {
        let settings = Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR)?
            .set(CUDNN_ATTR_MATMUL_COMP_TYPE, F32)?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, self.keep(settings)?)?;
        let tensors = [
            (CUDNN_ATTR_OPERATION_MATMUL_ADESC, Some(a)),
            (CUDNN_ATTR_OPERATION_MATMUL_BDESC, Some(b)),
            (CUDNN_ATTR_OPERATION_MATMUL_CDESC, Some(out)),
            (CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, m),
            (CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, n),
            (CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, k),
        ];
        self.push(operation, tensors)
    }

    /// Applies `mode` to one, two or three inputs.
    pub fn pointwise(&mut self, mode: Pointwise, inputs: &[Tensor], out: Tensor) -> Result<()> {
        let precision = if out.view.data_type == BOOL { BOOL } else { F32 };
        self.push_pointwise(pointwise_settings(mode, precision)?, inputs, out)
    }

    /// Like [`Self::pointwise`], into a temporary of the first input's shape.
    pub fn map(
        &mut self,
        mode: Pointwise,
        inputs: &[Tensor],
        data_type: DataType,
    ) -> Result<Tensor> {
        let out = self.temporary(View::dense(data_type, inputs[0].view.dims))?;
        self.pointwise(mode, inputs, out).map(|()| out)
    }

    /// Each element's index along `axis` of `like`.
    pub fn index(&mut self, like: Tensor, axis: i64) -> Result<Tensor> {
        let out = self.temporary(View::dense(I32, like.view.dims))?;
        let settings = pointwise_settings(Pointwise::CUDNN_POINTWISE_GEN_INDEX, I32)?
            .set(CUDNN_ATTR_POINTWISE_AXIS, axis)?;
        self.push_pointwise(settings, &[like], out).map(|()| out)
    }

    fn push_pointwise(
        &mut self,
        settings: Descriptor,
        inputs: &[Tensor],
        out: Tensor,
    ) -> Result<()> {
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, self.keep(settings)?)?;
        let tensors = [
            (CUDNN_ATTR_OPERATION_POINTWISE_YDESC, Some(out)),
            (CUDNN_ATTR_OPERATION_POINTWISE_XDESC, inputs.first().copied()),
            (CUDNN_ATTR_OPERATION_POINTWISE_BDESC, inputs.get(1).copied()),
            (CUDNN_ATTR_OPERATION_POINTWISE_TDESC, inputs.get(2).copied()),
        ];
        self.push(operation, tensors)
    }

    /// Reduces `input` along the axes on which `out` is smaller.
    pub fn reduce(&mut self, operator: Reduction, input: Tensor, out: Tensor) -> Result<()> {
        let settings = Descriptor::new(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)?
            .set(CUDNN_ATTR_REDUCTION_OPERATOR, operator)?
            .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, F32)?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, self.keep(settings)?)?;
        let names = [CUDNN_ATTR_OPERATION_REDUCTION_XDESC, CUDNN_ATTR_OPERATION_REDUCTION_YDESC];
        self.push(operation, names.into_iter().zip([Some(input), Some(out)]))
    }

    /// Swaps the last two axes, and converts to `data_type`.
    pub fn transpose(&mut self, input: Tensor, data_type: DataType) -> Result<Tensor> {
        let out = self.temporary(View { data_type, ..input.view.transposed() })?;
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)?;
        let names = [CUDNN_ATTR_OPERATION_RESHAPE_XDESC, CUDNN_ATTR_OPERATION_RESHAPE_YDESC];
        self.push(operation, names.into_iter().zip([Some(input), Some(out)])).map(|()| out)
    }

    /// Finalizes `whole` as the graph of these operations, and asks `heuristic` for the engine
    /// configurations that can run it, best first.
    pub fn configurations(
        &self,
        whole: Descriptor,
        heuristic: Descriptor,
    ) -> Result<(Descriptor, Vec<Descriptor>)> {
        let operations: Vec<Raw> = self.operations.iter().map(|operation| operation.raw).collect();
        let whole = whole.set_all(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operations)?.finalize()?;
        let configurations = heuristic
            .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, whole.raw)?
            .set(CUDNN_ATTR_ENGINEHEUR_MODE, cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A)?
            .finalize()?
            .children(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 16)?;
        Ok((whole, configurations))
    }

    /// Compiles the first configuration that builds and needs at most `workspace_bytes`.
    pub fn compile(self, handle: &Handle, workspace_bytes: usize) -> Result<Plan<Slot>> {
        let whole = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle.raw)?;
        let (whole, configurations) =
            self.configurations(whole, Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?)?;
        let mut first_failure = None;
        for configuration in configurations {
            match build(handle, &configuration, workspace_bytes) {
                Ok(compiled) => {
                    return Ok(Plan { compiled, _sources: [configuration, whole], graph: self });
                }
                Err(error) => first_failure = first_failure.or(Some(error)),
            }
        }
        Err(first_failure.unwrap_or_else(|| {
            Error::Backend("cuDNN has no kernel for this shape on this card".into())
        }))
    }
}

fn pointwise_settings(mode: Pointwise, precision: DataType) -> Result<Descriptor> {
    Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
        .set(CUDNN_ATTR_POINTWISE_MODE, mode)?
        .set(CUDNN_ATTR_POINTWISE_MATH_PREC, precision)
}

fn build(
    handle: &Handle,
    configuration: &Descriptor,
    workspace_bytes: usize,
) -> Result<Descriptor> {
    let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
        .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle.raw)?
        .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration.raw)?
        .finalize()?;
    let wanted = plan.size(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
    if wanted > workspace_bytes {
        return Err(Error::Backend(format!(
            "cuDNN wants a workspace of {wanted} bytes, and Paceline plans for {workspace_bytes}"
        )));
    }
    Ok(plan)
}

/// A compiled graph.
pub(super) struct Plan<Slot> {
    compiled: Descriptor,
    _sources: [Descriptor; 2],
    graph: Graph<Slot>,
}

impl<Slot: Copy> Plan<Slot> {
    /// Enqueues the graph.
    ///
    /// # Safety
    /// Each slot's address must be aligned and cover its tensor, and `workspace` must have the size
    /// that the plan was compiled for.
    pub unsafe fn execute(
        &self,
        handle: &Handle,
        address: impl Fn(Slot) -> Address,
        workspace: Address,
    ) -> Result<()> {
        let on_device = self.graph.slots.iter().map(|&(id, slot)| (id, address(slot)));
        let on_host = self
            .graph
            .scalars
            .iter()
            .map(|(id, value)| (*id, std::ptr::from_ref(value) as Address));
        let (ids, addresses): (Vec<i64>, Vec<Address>) = on_device.chain(on_host).unzip();
        let pack = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .set_all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
            .set_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &addresses)?
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace)?
            .finalize()?;
        // SAFETY: the caller vouches for the device's addresses, and the scalars are ours.
        unsafe { handle.execute(&self.compiled, &pack) }
    }
}
