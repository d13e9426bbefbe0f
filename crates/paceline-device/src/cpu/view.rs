//! The kernels' access to buffers: checked copies to and from `f32`.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::math::{update, vectorized};
use super::scratch::Scratch;
use crate::fp8::{E4M3, E5M2};
use crate::{Buffer, DType};

/// A buffer in the host's memory. Offsets count its elements, and are checked.
///
/// No reference into the memory outlives a safe call, so views may overlap. Within a kernel, what one
/// task writes is neither read nor written by another.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    address: usize,
    bytes: usize,
    pub dtype: DType,
    buffer: PhantomData<&'a Buffer>,
}

impl<'a> View<'a> {
    pub fn new(buffer: &'a Buffer) -> Self {
        let address = buffer.address() as usize;
        Self { address, bytes: buffer.bytes(), dtype: buffer.dtype(), buffer: PhantomData }
    }

    /// A pointer to `len` of `T` that lie within the buffer, from element `start` on.
    #[inline(always)]
    pub fn pointer<T: Pod>(self, start: usize, len: usize) -> *mut T {
        let offset = start * self.dtype.size();
        assert!(
            offset + len * size_of::<T>() <= self.bytes && align_of::<T>() <= self.dtype.size()
        );
        (self.address + offset) as *mut T
    }

    /// The memory itself.
    ///
    /// # Safety
    /// Nothing may write to these elements while the slice lives.
    #[inline(always)]
    pub unsafe fn slice<T: Pod>(self, start: usize, len: usize) -> &'a [T] {
        // SAFETY: the range is inside a live buffer and aligned, and any bits are a `T`.
        unsafe { std::slice::from_raw_parts(self.pointer(start, len), len) }
    }

    /// The memory itself.
    ///
    /// # Safety
    /// Nothing else may read or write these elements while the slice lives.
    #[inline(always)]
    pub unsafe fn slice_mut<T: Pod>(self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: as in `slice`.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(start, len), len) }
    }

    #[inline(always)]
    fn inspect<T: Pod>(self, start: usize, len: usize, look: impl FnOnce(&[T])) {
        // SAFETY: the callers below only copy it to scratch, and no other task writes here.
        look(unsafe { self.slice(start, len) });
    }

    #[inline(always)]
    fn overwrite<T: Pod>(self, start: usize, len: usize, write: impl FnOnce(&mut [T])) {
        // SAFETY: the callers below only fill it from other memory, and no other task comes here.
        write(unsafe { self.slice_mut(start, len) });
    }

    /// Copies bits out, without conversion.
    #[inline(always)]
    pub fn load_bits<T: Pod>(self, start: usize, out: &mut [T]) {
        self.inspect(start, out.len(), |bits| out.copy_from_slice(bits));
    }

    /// Copies bits in, without conversion.
    #[inline(always)]
    pub fn store_bits<T: Pod>(self, start: usize, bits: &[T]) {
        self.overwrite(start, bits.len(), |out| out.copy_from_slice(bits));
    }

    /// One element, without conversion.
    #[inline(always)]
    pub fn get<T: Pod>(self, index: usize) -> T {
        let mut value = [T::zeroed()];
        self.load_bits(index, &mut value);
        value[0]
    }

    /// Clears every bit of some elements.
    pub fn zero(self, range: Range<usize>) {
        self.overwrite(range.start, range.len() * self.dtype.size(), |out| out.fill(0_u8));
    }

    /// Copies `len` elements of the same type from `source`.
    #[inline(always)]
    pub fn copy_from(self, start: usize, source: View<'_>, source_start: usize, len: usize) {
        let bytes = len * self.dtype.size();
        let (from, to) = (source.pointer::<u8>(source_start, bytes), self.pointer(start, bytes));
        // SAFETY: both ranges are inside live buffers, and `copy` lets them overlap.
        unsafe { std::ptr::copy(from, to, bytes) };
    }

    /// Fills `out` with the elements from `start` on.
    pub fn load(self, start: usize, out: &mut [f32]) {
        let len = out.len();
        match self.dtype {
            DType::F32 | DType::I32 => self.load_bits(start, out),
            DType::BF16 => self.widen(start, out, from_bf16),
            DType::F16 => self.inspect(start, len, |from: &[f16]| from.convert_to_f32_slice(out)),
            DType::F8E4M3 => self.widen(start, out, |bits| E4M3.decode(bits)),
            DType::F8E5M2 => self.widen(start, out, |bits| E5M2.decode(bits)),
        }
    }

    /// Rounds `values` to nearest even, into the elements from `start` on. FP8 saturates.
    pub fn store(self, start: usize, values: &[f32]) {
        match self.dtype {
            DType::F32 | DType::I32 => self.store_bits(start, values),
            DType::BF16 => self.narrow(start, values, to_bf16),
            DType::F16 => self.overwrite(start, values.len(), |out: &mut [f16]| {
                out.convert_from_f32_slice(values);
            }),
            DType::F8E4M3 => self.narrow(start, values, |value| E4M3.encode(value)),
            DType::F8E5M2 => self.narrow(start, values, |value| E5M2.encode(value)),
        }
    }

    fn widen<T: Pod>(self, start: usize, out: &mut [f32], decode: impl Fn(T) -> f32) {
        self.inspect(start, out.len(), |from: &[T]| {
            vectorized!(for (out, &bits) in out.iter_mut().zip(from) {
                *out = decode(bits);
            });
        });
    }

    fn narrow<T: Pod>(self, start: usize, values: &[f32], encode: impl Fn(f32) -> T) {
        self.overwrite(start, values.len(), |out: &mut [T]| {
            vectorized!(for (out, &value) in out.iter_mut().zip(values) {
                *out = encode(value);
            });
        });
    }

    /// Some elements, in new scratch.
    pub fn read(self, range: Range<usize>) -> Scratch {
        let mut values = Scratch::new(range.len());
        self.load(range.start, &mut values);
        values
    }

    /// Fills `out` with rows of `width` that lie `stride` apart.
    pub fn load_rows(self, start: usize, stride: usize, width: usize, out: &mut [f32]) {
        for (index, row) in out.chunks_exact_mut(width).enumerate() {
            self.load(start + index * stride, row);
        }
    }

    /// Stores `values` as rows of `width` that lie `stride` apart.
    pub fn store_rows(self, start: usize, stride: usize, width: usize, values: &[f32]) {
        for (index, row) in values.chunks_exact(width).enumerate() {
            self.store(start + index * stride, row);
        }
    }

    /// Makes `values` what storing and loading them would.
    pub fn round(self, values: &mut [f32]) {
        match self.dtype {
            DType::BF16 => vectorized!(update(values, |value| from_bf16(to_bf16(value)))),
            DType::F16 => {
                for values in values.chunks_mut(64) {
                    let halves = &mut [f16::ZERO; 64][..values.len()];
                    halves.convert_from_f32_slice(values);
                    halves.convert_to_f32_slice(values);
                }
            }
            _ => {}
        }
    }
}

#[inline(always)]
fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds to nearest even without a branch; the `half` crate's branches are not vectorized.
#[inline(always)]
fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
    (if value.is_nan() { f32::NAN.to_bits() } else { rounded } >> 16) as u16
}

/// The value of a buffer that holds one `f32`.
pub(super) fn scalar(buffer: &Buffer) -> f32 {
    View::new(buffer).get(0)
}
