//! Describes a matrix to Hopper's copy engine, the tensor memory accelerator (TMA).

use std::ffi::c_uint;

use paceline_device::{Address, Buffer, DType, Result};

use crate::gpu::{Argument, Gpu};

/// The bytes in a row of a tile in shared memory.
const ROW_BYTES: usize = 128;

/// A row-major matrix on the card.
#[derive(Clone, Copy, Debug)]
pub(super) struct Matrix {
    /// A multiple of 16.
    pub start: Address,
    pub dtype: DType,
    /// Rows and columns.
    pub shape: [usize; 2],
    /// Elements from one row to the next: a multiple of 16 bytes.
    pub stride: usize,
}

#[repr(C, align(64))]
struct TensorMap([u64; 16]);

impl Matrix {
    /// The start of `buffer`, with no gaps between the rows.
    pub fn dense(buffer: &Buffer, shape: [usize; 2]) -> Self {
        Self { start: buffer.address(), dtype: buffer.dtype(), shape, stride: shape[1] }
    }

    /// A kernel's `TensorMap` for swizzled tiles of `tile_rows` rows, at most 256, of 128 bytes.
    /// What lies outside the matrix is read as zeros, and is not written.
    pub fn tensor_map(&self, gpu: &Gpu, tile_rows: u32) -> Result<Argument> {
        self.map_of_tiles(gpu, tile_rows, ROW_BYTES)
    }

    /// The same for tiles whose rows have `row_bytes`. Only those of 128 are swizzled.
    pub fn map_of_tiles(&self, gpu: &Gpu, tile_rows: u32, row_bytes: usize) -> Result<Argument> {
        const NO_SWIZZLE: c_uint = 0;
        const NOT_INTERLEAVED: c_uint = 0;
        const SWIZZLE_128: c_uint = 3;
        const FETCH_128: c_uint = 2;
        const FILL_WITH_ZEROS: c_uint = 0;
        let element: c_uint = match self.dtype {
            DType::F16 => 6,
            DType::F32 => 7,
            DType::BF16 => 9,
            DType::I32 => 3,
            _ => 0,
        };
        let ([rows, columns], size) = (self.shape, self.dtype.size());
        let (sizes, strides) = ([columns as u64, rows as u64], [(self.stride * size) as u64]);
        let (tile, steps) = ([(row_bytes / size) as u32, tile_rows], [1; 2]);
        let mut map = TensorMap([0; 16]);
        // SAFETY: the map has the driver's size and alignment, and the lists suit two axes.
        let status = unsafe {
            gpu.context.driver.cuTensorMapEncodeTiled(
                map.0.as_mut_ptr(),
                element,
                2,
                self.start,
                sizes.as_ptr(),
                strides.as_ptr(),
                tile.as_ptr(),
                steps.as_ptr(),
                NOT_INTERLEAVED,
                if row_bytes == ROW_BYTES { SWIZZLE_128 } else { NO_SWIZZLE },
                FETCH_128,
                FILL_WITH_ZEROS,
            )
        };
        status.check("describe a matrix to the copy engine").map(|()| Argument::of(map.0))
    }
}
