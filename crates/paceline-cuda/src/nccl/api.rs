//! NCCL's functions and constants, as `nccl.h` declares them. All are as old as NCCL 2.18.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;
use paceline_device::{Address, DType};

use crate::loader::{NCCL, api};

/// `ncclComm_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Communicator(*mut c_void);

impl Communicator {
    pub const NONE: Self = Self(null_mut());
}

// SAFETY: a communicator may be used on any thread, by one at a time, which the watchdog's lock ensures.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

/// `ncclUniqueId`: the address of rank 0's bootstrap service, and a random number.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Id(pub [u8; 128]);

impl Id {
    pub fn to_hex(self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        let byte = |pair: &[u8]| u8::from_str_radix(std::str::from_utf8(pair).ok()?, 16).ok();
        let bytes: Vec<u8> = text.as_bytes().chunks(2).map(byte).collect::<Option<_>>()?;
        bytes.try_into().ok().map(Self)
    }
}

/// `ncclConfig_t` as of 2.18. Later releases give their own fields their defaults.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
    fewest_blocks: c_int,
    most_blocks: c_int,
    network: *const c_char,
    split_share: c_int,
}

impl Config {
    /// The defaults, but for `maxCTAs`.
    pub fn with_most_blocks(most_blocks: c_int) -> Self {
        const UNSET: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21800,
            blocking: UNSET,
            cluster_size: UNSET,
            fewest_blocks: 1,
            most_blocks,
            network: std::ptr::null(),
            split_share: UNSET,
        }
    }
}

/// `ncclResult_t`.
#[must_use]
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Status(c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    const IN_PROGRESS: Self = Self(7);

    /// NCCL's own words for a failure.
    pub fn check(self, nccl: &Nccl) -> Result<(), String> {
        if self == Self::SUCCESS || self == Self::IN_PROGRESS {
            return Ok(());
        }
        let text = |pointer: *const c_char| match pointer.is_null() {
            true => String::new(),
            // SAFETY: NCCL's strings are static, and end with a NUL.
            false => unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned(),
        };
        // SAFETY: the first takes any status, and the second ignores its argument.
        let (kind, detail) =
            unsafe { (nccl.ncclGetErrorString(self), nccl.ncclGetLastError(Communicator::NONE)) };
        let detail = text(detail);
        let hint = if detail.contains("Duplicate GPU") {
            "; to share a GPU, name it for each rank in run.gpus"
        } else {
            ""
        };
        Err(format!("NCCL: {}: {}{hint}", text(kind), detail.trim()))
    }
}

/// `NCCL_SPLIT_NOCOLOR`.
pub(super) const NO_COLOUR: c_int = -1;
/// `ncclUint8`, as which everything is moved that is not reduced.
pub(super) const BYTES: c_int = 1;

/// The `ncclDataType_t` of a type that can be reduced.
pub(super) fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::I32 => 2,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::BF16 => 9,
        _ => BYTES,
    }
}

/// The `ncclRedOp_t` of a sum.
pub(super) const SUM: c_int = 0;

api! {
    /// What the transport calls.
    Nccl: NCCL;
    fn ncclGetErrorString(status: Status) -> *const c_char;
    fn ncclGetLastError(communicator: Communicator) -> *const c_char;
    fn ncclGetUniqueId(id: *mut Id) -> Status;
    fn ncclCommInitRank(new: *mut Communicator, ranks: c_int, id: Id, rank: c_int) -> Status;
    fn ncclCommSplit(parent: Communicator, colour: c_int, key: c_int, new: *mut Communicator, config: *const Config) -> Status;
    fn ncclCommGetAsyncError(communicator: Communicator, status: *mut Status) -> Status;
    fn ncclCommAbort(communicator: Communicator) -> Status;
    fn ncclCommDestroy(communicator: Communicator) -> Status;
    fn ncclGroupStart() -> Status;
    fn ncclGroupEnd() -> Status;
    fn ncclSend(from: Address, count: usize, kind: c_int, peer: c_int, communicator: Communicator, stream: CUstream) -> Status;
    fn ncclRecv(to: Address, count: usize, kind: c_int, peer: c_int, communicator: Communicator, stream: CUstream) -> Status;
    fn ncclAllReduce(from: Address, to: Address, count: usize, kind: c_int, operator: c_int, communicator: Communicator, stream: CUstream) -> Status;
    fn ncclReduceScatter(from: Address, to: Address, part: usize, kind: c_int, operator: c_int, communicator: Communicator, stream: CUstream) -> Status;
    fn ncclAllGather(from: Address, to: Address, part: usize, kind: c_int, communicator: Communicator, stream: CUstream) -> Status;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_survives_being_written_down() {
        let id = Id(std::array::from_fn(|index| (index * 37) as u8));
        assert_eq!(Id::from_hex(&id.to_hex()), Some(id));
        assert_eq!(Id::from_hex(&id.to_hex()[2..]), None);
    }
}
