//! cuDNN's handle, and the descriptors of its back-end interface.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Debug;
use std::ptr::null_mut;
use std::sync::{Arc, Once};

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Kind, *};
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendDescriptorType_t as Class,
    cudnnBackendHeurMode_t, cudnnDataType_t, cudnnHandle_t, cudnnPointwiseMode_t,
    cudnnReduceTensorOp_t,
};
use cudarc::driver::sys::CUstream;
use paceline_device::{Address, Error, Result};

use crate::driver::{self, Context, Stream};
use crate::loader::{CUDNN, NVRTC, api, dotted};

/// A descriptor that something else owns.
pub(super) type Raw = *mut c_void;

/// Earlier versions need workarounds in attention's graphs, or have a faulty backward.
const OLDEST: usize = 91002;

api! {
    /// NVIDIA's library of fused kernels.
    Cudnn: CUDNN;
    fn cudnnGetVersion() -> usize;
    fn cudnnGetCudartVersion() -> usize;
    fn cudnnGetErrorString(status: c_int) -> *const c_char;
    fn cudnnGetLastErrorString(text: *mut u8, room: usize);
    fn cudnnCreate(handle: *mut cudnnHandle_t) -> c_int;
    fn cudnnDestroy(handle: cudnnHandle_t) -> c_int;
    fn cudnnSetStream(handle: cudnnHandle_t, stream: CUstream) -> c_int;
    fn cudnnBackendCreateDescriptor(class: Class, descriptor: *mut Raw) -> c_int;
    fn cudnnBackendDestroyDescriptor(descriptor: Raw) -> c_int;
    fn cudnnBackendSetAttribute(descriptor: Raw, name: Name, kind: Kind, count: i64, values: *const c_void) -> c_int;
    fn cudnnBackendGetAttribute(
        descriptor: Raw,
        name: Name,
        kind: Kind,
        room: i64,
        count: *mut i64,
        values: *mut c_void,
    ) -> c_int;
    fn cudnnBackendFinalize(descriptor: Raw) -> c_int;
    fn cudnnBackendExecute(handle: cudnnHandle_t, plan: Raw, addresses: Raw) -> c_int;
}

impl Cudnn {
    /// The library, if it is new enough for us and not too new for the driver.
    pub fn usable() -> Result<&'static Self> {
        let api = Self::get()?;
        if api.version() < OLDEST {
            let (found, oldest) = (dotted(api.version()), dotted(OLDEST));
            return Err(
                CUDNN.unusable(format!("version {found} was found, and {oldest} is needed"))
            );
        }
        // SAFETY: it has no preconditions.
        let cuda = unsafe { api.cudnnGetCudartVersion() } / 1000;
        if driver::version().is_ok_and(|driver| cuda > driver as usize / 1000) {
            return Err(
                CUDNN.unusable(format!("it is built for CUDA {cuda}, and the driver is older"))
            );
        }
        // cuDNN opens the NVRTC of its own CUDA by name alone, and ours may be a newer one. If
        // there is none, cuDNN says so itself.
        static ITS_COMPILER: Once = Once::new();
        ITS_COMPILER.call_once(|| _ = NVRTC.open_for(cuda as u32));
        Ok(api)
    }

    /// Such as 91900 for 9.19.0.
    pub fn version(&self) -> usize {
        // SAFETY: it has no preconditions.
        unsafe { self.cudnnGetVersion() }
    }

    /// An error with cuDNN's own explanation, unless `status` is success.
    fn check(&self, status: c_int, subject: impl Debug) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut detail = [0_u8; 1024];
        // SAFETY: there is room for that much and a NUL; every status has a static string.
        let name = unsafe {
            self.cudnnGetLastErrorString(detail.as_mut_ptr(), detail.len() - 1);
            CStr::from_ptr(self.cudnnGetErrorString(status)).to_string_lossy()
        };
        let detail = CStr::from_bytes_until_nul(&detail).unwrap_or_default().to_string_lossy();
        let detail = detail.lines().next().unwrap_or_default();
        Err(Error::Backend(format!("cuDNN failed at {subject:?}: {name} {detail}")))
    }
}

/// The library's state for one card. One thread uses it at a time.
pub(super) struct Handle {
    pub api: &'static Cudnn,
    pub raw: cudnnHandle_t,
    context: Arc<Context>,
}

// SAFETY: a handle belongs to no thread.
unsafe impl Send for Handle {}

impl Handle {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (api, mut raw) = (Cudnn::usable()?, null_mut());
        context.bind()?;
        // SAFETY: the pointer is valid.
        api.check(unsafe { api.cudnnCreate(&mut raw) }, "start-up")?;
        Ok(Self { api, raw, context: Arc::clone(context) })
    }

    /// Sends later work to `stream`, which must outlive that work.
    pub fn set_stream(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live.
        self.api.check(unsafe { self.api.cudnnSetStream(self.raw, stream.raw()) }, "the stream")
    }

    /// Enqueues `plan`.
    ///
    /// # Safety
    /// Each address in the variant pack `addresses` must cover its tensor.
    pub unsafe fn execute(&self, plan: &Descriptor, addresses: &Descriptor) -> Result<()> {
        // SAFETY: the caller vouches for the addresses.
        let status = unsafe { self.api.cudnnBackendExecute(self.raw, plan.raw, addresses.raw) };
        self.api.check(status, "attention")
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: the handle is ours.
        unsafe { self.api.cudnnDestroy(self.raw) };
    }
}

/// A Rust type with the layout of one of cuDNN's attribute types.
pub(super) trait Attribute: Copy {
    const KIND: Kind;
}

macro_rules! attribute_types {
    ($($rust:ty => $kind:ident,)*) => { $(impl Attribute for $rust { const KIND: Kind = $kind; })* };
}

attribute_types! {
    bool => CUDNN_TYPE_BOOLEAN,
    u8 => CUDNN_TYPE_CHAR,
    i64 => CUDNN_TYPE_INT64,
    Address => CUDNN_TYPE_VOID_PTR,
    Raw => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
    cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    cudnnHandle_t => CUDNN_TYPE_HANDLE,
    cudnnPointwiseMode_t => CUDNN_TYPE_POINTWISE_MODE,
    cudnnReduceTensorOp_t => CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
}

/// An object of the back-end interface: created, given attributes, and then finalized.
pub(super) struct Descriptor {
    api: &'static Cudnn,
    pub raw: Raw,
    class: Class,
}

// SAFETY: a descriptor belongs to no thread.
unsafe impl Send for Descriptor {}

impl Descriptor {
    pub fn new(class: Class) -> Result<Self> {
        let (api, mut raw) = (Cudnn::get()?, null_mut());
        // SAFETY: the pointer is valid.
        api.check(unsafe { api.cudnnBackendCreateDescriptor(class, &mut raw) }, class)?;
        Ok(Self { api, raw, class })
    }

    pub fn set<T: Attribute>(self, name: Name, value: T) -> Result<Self> {
        self.set_all(name, &[value])
    }

    pub fn set_all<T: Attribute>(self, name: Name, values: &[T]) -> Result<Self> {
        let (count, values) = (values.len() as i64, values.as_ptr().cast());
        // SAFETY: that many values of that kind are there, and descriptors among them are live.
        let status =
            unsafe { self.api.cudnnBackendSetAttribute(self.raw, name, T::KIND, count, values) };
        self.api.check(status, name).map(|()| self)
    }

    pub fn finalize(self) -> Result<Self> {
        // SAFETY: the descriptor is live.
        let status = unsafe { self.api.cudnnBackendFinalize(self.raw) };
        self.api.check(status, self.class).map(|()| self)
    }

    /// Fills the start of `values`, and says how many it filled.
    fn get<T: Attribute>(&self, name: Name, values: &mut [T]) -> Result<usize> {
        let (room, values, mut count) = (values.len() as i64, values.as_mut_ptr().cast(), 0);
        // SAFETY: there is room for that many of that kind. Only integers and descriptors are read.
        let status = unsafe {
            self.api.cudnnBackendGetAttribute(self.raw, name, T::KIND, room, &mut count, values)
        };
        self.api.check(status, name).map(|()| count.clamp(0, room) as usize)
    }

    pub fn size(&self, name: Name) -> Result<usize> {
        let mut value = [0_i64];
        self.get(name, &mut value).map(|_| value[0] as usize)
    }

    /// Up to `most` results, which cuDNN writes into descriptors of ours.
    pub fn children(&self, name: Name, class: Class, most: usize) -> Result<Vec<Self>> {
        let mut children: Vec<Self> = (0..most).map(|_| Self::new(class)).collect::<Result<_>>()?;
        let mut raws: Vec<Raw> = children.iter().map(|child| child.raw).collect();
        children.truncate(self.get(name, &mut raws)?);
        Ok(children)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { self.api.cudnnBackendDestroyDescriptor(self.raw) };
    }
}
