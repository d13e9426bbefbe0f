//! The arena's address range, which gets memory as it grows and so never moves.

use std::sync::Arc;

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationProp_st__bindgen_ty_1 as AllocationFlags, CUmemAllocationType, CUmemLocation,
    CUmemLocationType,
};
use paceline_device::{Address, Error, Result};

use super::{Context, Status};

/// The range grows by multiples of this, itself a multiple of every card's page size.
pub(crate) const GRANULE: usize = 64 << 20;

/// Reserved addresses, of which the first have memory behind them.
pub(crate) struct Range {
    context: Arc<Context>,
    start: Address,
    reserved: usize,
    /// The sizes of the mappings, which lie end to end.
    mappings: Vec<usize>,
    mapped: usize,
}

impl Range {
    pub fn reserve(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let (reserved, mut start) = (bytes.max(1).next_multiple_of(GRANULE), 0);
        // SAFETY: the pointer is valid.
        unsafe { context.driver.cuMemAddressReserve(&mut start, reserved, 0, 0, 0) }
            .check("reserve addresses for the arena")?;
        Ok(Self { context: Arc::clone(context), start, reserved, mappings: Vec::new(), mapped: 0 })
    }

    /// The bytes that have memory behind them.
    pub fn mapped(&self) -> usize {
        self.mapped
    }

    /// Puts memory behind the first `bytes`, and returns the start. `label` names the device.
    pub fn grow(&mut self, bytes: usize, label: &str) -> Result<Address> {
        if bytes <= self.mapped {
            return Ok(self.start);
        }
        self.context.bind()?;
        let more = bytes.next_multiple_of(GRANULE) - self.mapped;
        let status = self.map(more);
        if status == Status::OUT_OF_MEMORY {
            // Another process has taken what was free when the device was opened.
            let free = self.context.free_bytes()? / GRANULE * GRANULE;
            return Err(Error::out_of_memory(label, bytes, self.mapped + free));
        }
        status.check("map memory")?;
        self.mappings.push(more);
        self.mapped += more;
        Ok(self.start)
    }

    /// Maps `bytes` after the last mapping, or changes nothing.
    fn map(&self, bytes: usize) -> Status {
        let (driver, at) = (self.context.driver, self.start + self.mapped as Address);
        let location = CUmemLocation {
            type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: self.context.hardware.raw,
        };
        let properties = CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location,
            win32HandleMetaData: std::ptr::null_mut(),
            allocFlags: AllocationFlags {
                compressionType: 0,
                gpuDirectRDMACapable: 0,
                usage: 0,
                reserved: [0; 4],
            },
        };
        let access = CUmemAccessDesc {
            location,
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let mut handle = 0;
        // SAFETY: the pointers are valid, and nothing uses the addresses from `at` on. The driver
        // refuses any beyond the reservation. A mapping keeps its memory after the handle has gone.
        unsafe {
            let created = driver.cuMemCreate(&mut handle, bytes, &properties, 0);
            if created != Status::SUCCESS {
                return created;
            }
            let mapped = driver.cuMemMap(at, bytes, 0, handle, 0);
            let _ = driver.cuMemRelease(handle);
            if mapped != Status::SUCCESS {
                return mapped;
            }
            let opened = driver.cuMemSetAccess(at, bytes, &access, 1);
            if opened != Status::SUCCESS {
                let _ = driver.cuMemUnmap(at, bytes);
            }
            opened
        }
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        let (driver, mut at) = (self.context.driver, self.start);
        let _ = self.context.bind();
        for &bytes in &self.mappings {
            // SAFETY: the mapping is ours, and the back end has waited for all work on it.
            let _ = unsafe { driver.cuMemUnmap(at, bytes) };
            at += bytes as Address;
        }
        // SAFETY: the reservation is ours, and now empty.
        let _ = unsafe { driver.cuMemAddressFree(self.start, self.reserved) };
    }
}
