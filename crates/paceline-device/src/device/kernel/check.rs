//! Checks a kernel's buffers against its shapes, and counts its work on the way.

use std::fmt::Display;

use super::KernelKind;
use crate::{Buffer, DType, Device, Error, Result};

/// The least work that a kernel can do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Bytes read and written, if each buffer is passed over once.
    pub bytes: usize,
    /// Floating-point operations in matrix products; zero for a kernel that is bound by memory.
    pub flops: f64,
    /// The operands' type in those products.
    pub operands: Option<DType>,
    /// `[m, n, k]` of a matmul, or `[batch * heads, sequence, head_dim]` of attention.
    pub shape: [usize; 3],
}

pub(super) trait Check {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()>;
}

pub(super) struct Checker<'a> {
    kernel: KernelKind,
    pub device: &'a Device,
    pub cost: Cost,
}

/// The elements of a dense tensor. An overflow saturates, and then matches no buffer.
pub(super) fn dense(dims: &[usize]) -> usize {
    dims.iter().fold(1, |len, &dim| len.saturating_mul(dim))
}

impl<'a> Checker<'a> {
    pub fn new(kernel: KernelKind, device: &'a Device) -> Self {
        Self { kernel, device, cost: Cost::default() }
    }

    pub fn require(&self, condition: bool, reason: impl Display) -> Result<()> {
        if condition { Ok(()) } else { Err(Error::invalid(self.kernel, reason)) }
    }

    /// `scale` can multiply attention's scores.
    pub fn scale(&self, scale: f32) -> Result<()> {
        let is_sound = scale.is_normal() && scale > 0.0;
        self.require(is_sound, format_args!("the scale {scale} is not finite and above 0"))
    }

    /// The type of `buffer`, which must be `f32`, `bf16` or `f16`.
    pub fn float(&self, buffer: &Buffer) -> Result<DType> {
        let dtype = buffer.dtype();
        self.require(dtype.is_float(), format_args!("needs f32, bf16 or f16, not {dtype}"))?;
        Ok(dtype)
    }

    /// The type of `buffer`, which must be one of the FP8 types.
    pub fn fp8(&self, buffer: &Buffer) -> Result<DType> {
        let dtype = buffer.dtype();
        self.require(dtype.fp8_limit().is_some(), format_args!("needs FP8, not {dtype}"))?;
        Ok(dtype)
    }

    /// `buffer`, if there is one, has exactly `len` elements of `dtype`.
    pub fn exact<'b>(
        &mut self,
        name: &str,
        buffer: impl Into<Option<&'b Buffer>>,
        dtype: DType,
        len: usize,
    ) -> Result<()> {
        let Some(buffer) = buffer.into() else { return Ok(()) };
        self.require(
            buffer.len() == len,
            format_args!("{name} needs {len} elements, and has {}", buffer.len()),
        )?;
        self.spanning(name, buffer, dtype, len, len)
    }

    /// `buffer`, if there is one, holds `rows` runs of `columns` elements, `stride` apart.
    pub fn strided<'b>(
        &mut self,
        name: &str,
        buffer: impl Into<Option<&'b Buffer>>,
        dtype: DType,
        [rows, columns, stride]: [usize; 3],
    ) -> Result<()> {
        let Some(buffer) = buffer.into() else { return Ok(()) };
        self.require(
            stride >= columns,
            format_args!("{name} has rows of {columns} only {stride} apart"),
        )?;
        let used = dense(&[rows, columns]);
        let span = if used == 0 { 0 } else { dense(&[rows - 1, stride]).saturating_add(columns) };
        self.spanning(name, buffer, dtype, span, used)
    }

    /// `buffer` has at least `span` elements of `dtype`, of which the kernel touches `used`.
    pub fn spanning(
        &mut self,
        name: &str,
        buffer: &Buffer,
        dtype: DType,
        span: usize,
        used: usize,
    ) -> Result<()> {
        let (here, there) = (self.device, buffer.device());
        if !here.can_use(there) {
            let hint = if here.info().label == there.info().label {
                "it was opened twice; open it once and clone the Device"
            } else {
                "move it with to_device"
            };
            let reason = format!("runs on {here:?}, and {name} is on another {there:?}: {hint}");
            return Err(Error::invalid(self.kernel, reason));
        }
        self.require(
            buffer.dtype() == dtype && buffer.len() >= span,
            format_args!("{name} needs {span} x {dtype}, and is {buffer:?}"),
        )?;
        self.cost.bytes = self.cost.bytes.saturating_add(dense(&[used, dtype.size()]));
        Ok(())
    }

    /// Counts an `[m, n, k]` product of operands of `dtype`.
    pub fn multiplies(&mut self, dtype: DType, [m, n, k]: [usize; 3]) {
        self.cost.flops = 2.0 * m as f64 * n as f64 * k as f64;
        (self.cost.operands, self.cost.shape) = (Some(dtype), [m, n, k]);
    }

    /// Counts a buffer that is both read and written a second time.
    pub fn rewritten(&mut self, buffer: &Buffer) {
        self.cost.bytes = self.cost.bytes.saturating_add(buffer.bytes());
    }

    /// `buffer`, if there is one, is a single `f32`.
    pub fn scalar<'b>(&mut self, name: &str, buffer: impl Into<Option<&'b Buffer>>) -> Result<()> {
        self.exact(name, buffer, DType::F32, 1)
    }

    /// `buffer` has exactly `len` elements in a type of gradients, `f32` or `bf16`.
    pub fn gradient(&mut self, name: &str, buffer: &Buffer, len: usize) -> Result<()> {
        let dtype = if buffer.dtype() == DType::BF16 { DType::BF16 } else { DType::F32 };
        self.exact(name, buffer, dtype, len)
    }

    /// All the buffers are floats of the first one's type and length.
    pub fn alike(&mut self, buffers: &[(&str, &Buffer)]) -> Result<()> {
        let (dtype, len) = (self.float(buffers[0].1)?, buffers[0].1.len());
        buffers.iter().try_for_each(|&(name, buffer)| self.exact(name, buffer, dtype, len))
    }
}
