//! cuBLASLt's handle and descriptors.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{cublasComputeType_t, cublasLtMatmulAlgo_t, cudaDataType_t};
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::sys::CUstream;
use paceline_device::{Address, DType, Error, Result};

use crate::driver::Context;
use crate::loader::{CUBLASLT, api};

type Raw = *mut c_void;

/// An algorithm that the heuristic offers.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Candidate {
    pub algorithm: cublasLtMatmulAlgo_t,
    workspace_bytes: usize,
    status: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

api! {
    /// NVIDIA's matrix products.
    CublasLt: CUBLASLT;
    fn cublasLtGetVersion() -> usize;
    fn cublasLtGetStatusString(status: c_int) -> *const c_char;
    fn cublasLtCreate(handle: *mut Raw) -> c_int;
    fn cublasLtDestroy(handle: Raw) -> c_int;
    fn cublasLtMatmulDescCreate(operation: *mut Raw, compute: cublasComputeType_t, scale: cudaDataType_t) -> c_int;
    fn cublasLtMatmulDescSetAttribute(operation: Raw, name: u32, value: *const c_void, bytes: usize) -> c_int;
    fn cublasLtMatmulDescDestroy(operation: Raw) -> c_int;
    fn cublasLtMatrixLayoutCreate(layout: *mut Raw, kind: cudaDataType_t, rows: u64, columns: u64, stride: i64) -> c_int;
    fn cublasLtMatrixLayoutSetAttribute(layout: Raw, name: u32, value: *const c_void, bytes: usize) -> c_int;
    fn cublasLtMatrixLayoutDestroy(layout: Raw) -> c_int;
    fn cublasLtMatmulPreferenceCreate(preference: *mut Raw) -> c_int;
    fn cublasLtMatmulPreferenceSetAttribute(preference: Raw, name: u32, value: *const c_void, bytes: usize) -> c_int;
    fn cublasLtMatmulPreferenceDestroy(preference: Raw) -> c_int;
    fn cublasLtMatmulAlgoGetHeuristic(
        handle: Raw,
        operation: Raw,
        a: Raw,
        b: Raw,
        c: Raw,
        d: Raw,
        preference: Raw,
        room: c_int,
        candidates: *mut Candidate,
        count: *mut c_int,
    ) -> c_int;
    fn cublasLtMatmul(
        handle: Raw,
        operation: Raw,
        alpha: *const f32,
        a: Address,
        a_layout: Raw,
        b: Address,
        b_layout: Raw,
        beta: *const f32,
        c: Address,
        c_layout: Raw,
        d: Address,
        d_layout: Raw,
        algorithm: *const cublasLtMatmulAlgo_t,
        workspace: Address,
        workspace_bytes: usize,
        stream: CUstream,
    ) -> c_int;
}

impl CublasLt {
    pub fn version(&self) -> usize {
        // SAFETY: it has no preconditions.
        unsafe { self.cublasLtGetVersion() }
    }

    /// An error unless `status` is success; `action` completes "cuBLASLt failed to".
    pub fn check(&self, status: c_int, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: every status, known or not, has a static string.
        let text = unsafe { CStr::from_ptr(self.cublasLtGetStatusString(status)) };
        Err(Error::Backend(format!("cuBLASLt failed to {action}: {}", text.to_string_lossy())))
    }
}

pub(super) fn data_type(dtype: DType) -> cudaDataType_t {
    match dtype {
        DType::F32 => cudaDataType_t::CUDA_R_32F,
        DType::BF16 => cudaDataType_t::CUDA_R_16BF,
        DType::F16 => cudaDataType_t::CUDA_R_16F,
        DType::F8E4M3 => cudaDataType_t::CUDA_R_8F_E4M3,
        DType::F8E5M2 => cudaDataType_t::CUDA_R_8F_E5M2,
        _ => cudaDataType_t::CUDA_R_32I,
    }
}

/// One of the library's objects, with the function that destroys it.
pub(super) struct Object {
    pub api: &'static CublasLt,
    pub raw: Raw,
    destroy: unsafe extern "C" fn(Raw) -> c_int,
}

// SAFETY: the library's objects belong to no thread.
unsafe impl Send for Object {}

impl Object {
    fn new(
        api: &'static CublasLt,
        destroy: unsafe extern "C" fn(Raw) -> c_int,
        create: impl FnOnce(&mut Raw) -> c_int,
    ) -> Result<Self> {
        let mut raw = null_mut();
        api.check(create(&mut raw), "set itself up")?;
        Ok(Self { api, raw, destroy })
    }

    /// `batch` column-major matrices, end to end.
    pub fn layout(
        api: &'static CublasLt,
        dtype: DType,
        [rows, columns, stride]: [usize; 3],
        batch: usize,
    ) -> Result<Self> {
        // SAFETY: the pointer is valid.
        let object = Self::new(api, api.cublasLtMatrixLayoutDestroy, |raw| unsafe {
            api.cublasLtMatrixLayoutCreate(
                raw,
                data_type(dtype),
                rows as u64,
                columns as u64,
                stride as i64,
            )
        })?;
        let layout = Settings { object, set: api.cublasLtMatrixLayoutSetAttribute };
        if batch > 1 {
            layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT as u32, batch as i32)?;
            layout.set(
                CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET as u32,
                (columns * stride) as i64,
            )?;
        }
        Ok(layout.object)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and this is its destructor.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// An object with attributes.
pub(super) struct Settings {
    pub object: Object,
    set: unsafe extern "C" fn(Raw, u32, *const c_void, usize) -> c_int,
}

impl Settings {
    /// A product that is summed in `f32`, and never in TF32.
    pub fn operation(api: &'static CublasLt) -> Result<Self> {
        // SAFETY: the pointer is valid.
        let object = Object::new(api, api.cublasLtMatmulDescDestroy, |raw| unsafe {
            api.cublasLtMatmulDescCreate(
                raw,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                data_type(DType::F32),
            )
        })?;
        Ok(Self { object, set: api.cublasLtMatmulDescSetAttribute })
    }

    /// Limits on the algorithms that the heuristic offers.
    pub fn preference(api: &'static CublasLt) -> Result<Self> {
        // SAFETY: the pointer is valid.
        let object = Object::new(api, api.cublasLtMatmulPreferenceDestroy, |raw| unsafe {
            api.cublasLtMatmulPreferenceCreate(raw)
        })?;
        Ok(Self { object, set: api.cublasLtMatmulPreferenceSetAttribute })
    }

    pub fn set<T: Copy>(&self, name: u32, value: T) -> Result<()> {
        // SAFETY: the library checks the size against the attribute's, and copies the value.
        let status =
            unsafe { (self.set)(self.object.raw, name, from_ref(&value).cast(), size_of::<T>()) };
        self.object.api.check(status, "describe a product")
    }
}

/// The library's state for one card.
pub(super) struct Handle {
    pub object: Object,
    /// The card's multiprocessors.
    pub processors: usize,
    context: Arc<Context>,
}

impl Handle {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let api = CublasLt::get()?;
        context.bind()?;
        // SAFETY: the pointer is valid.
        let object =
            Object::new(api, api.cublasLtDestroy, |raw| unsafe { api.cublasLtCreate(raw) })?;
        let processors = context.hardware.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Self { object, processors, context: Arc::clone(context) })
    }

    /// Up to `most` algorithms, best first, for `operation` on the layouts of A, B, and C and D.
    pub fn candidates(
        &self,
        operation: &Settings,
        [a, b, d]: &[Object; 3],
        preference: &Settings,
        most: usize,
    ) -> Result<Vec<Candidate>> {
        const INVALID_VALUE: c_int = 7;
        const NOT_SUPPORTED: c_int = 15;
        let algorithm = cublasLtMatmulAlgo_t { data: [0; 8] };
        let blank =
            Candidate { algorithm, workspace_bytes: 0, status: 0, waves: 0.0, reserved: [0; 4] };
        let (api, mut candidates, mut count) = (self.object.api, vec![blank; most], 0);
        // SAFETY: the objects are live, and there is room for `most` results.
        let status = unsafe {
            api.cublasLtMatmulAlgoGetHeuristic(
                self.object.raw,
                operation.object.raw,
                a.raw,
                b.raw,
                d.raw,
                d.raw,
                preference.object.raw,
                most as c_int,
                candidates.as_mut_ptr(),
                &mut count,
            )
        };
        if [INVALID_VALUE, NOT_SUPPORTED].contains(&status) {
            return Ok(Vec::new());
        }
        api.check(status, "choose an algorithm")?;
        candidates.truncate(count as usize);
        candidates.retain(|candidate| candidate.status == 0);
        Ok(candidates)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.context.bind();
    }
}
