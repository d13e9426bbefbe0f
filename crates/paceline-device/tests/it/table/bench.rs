//! Makes a row's buffers, launches its kernels, and keeps what they wrote.

use paceline_device::kernel::{
    AbsMax, Convert, Distribution, Kernel, KernelKind, Quantize, Random,
};
use paceline_device::{Buffer, DType, Device, Error, Result, cpu};

use super::Placement;
use super::compare::Agreement;
use super::outputs::{Output, outputs};

/// All bits set: NaN in every float type.
const POISON: u8 = u8::MAX;

/// Computes a kernel's outputs from its inputs, in the order of `outputs`.
pub type Reference = fn(&Kernel<'_>) -> Vec<Vec<f64>>;

/// What a kernel left in one of its outputs.
pub struct Outcome {
    pub kernel: KernelKind,
    pub name: &'static str,
    pub dtype: DType,
    pub bytes: Vec<u8>,
    pub agreement: Agreement,
    /// The reference's values, if one was given.
    #[allow(dead_code, reason = "the GPU's tests have no reference")]
    pub expected: Vec<f64>,
}

/// A buffer with poison on both sides.
struct Guarded {
    whole: Buffer,
    buffer: Buffer,
    /// The first bytes of `whole`.
    before: Vec<u8>,
    is_output: bool,
}

pub struct Bench {
    pub device: Device,
    pub placement: Placement,
    /// Makes the inputs, so that every device gets the same ones.
    host: Device,
    reference: Option<Reference>,
    buffers: Vec<Guarded>,
    outcomes: Vec<Outcome>,
}

fn fault(reason: String) -> Error {
    Error::Backend(reason)
}

impl Bench {
    pub fn new(
        device: &Device,
        placement: Placement,
        reference: Option<Reference>,
    ) -> Result<Self> {
        let (device, host) = (device.clone(), cpu::open(1)?);
        Ok(Self { device, placement, host, reference, buffers: Vec::new(), outcomes: Vec::new() })
    }

    /// A buffer with these bytes.
    pub fn bytes(&mut self, dtype: DType, bytes: &[u8]) -> Result<Buffer> {
        // Under a memory checker a buffer ends where its allocation does.
        let guard = if std::env::var_os("PACELINE_CHECK_MEMORY").is_some() { 0 } else { 32 };
        let (start, len) =
            (usize::from(self.placement == Placement::Shifted), bytes.len() / dtype.size());
        let mut before = vec![POISON; (start + len + guard) * dtype.size()];
        before[start * dtype.size()..][..bytes.len()].copy_from_slice(bytes);
        let whole = self.device.allocate(dtype, start + len + guard)?;
        whole.write(&before)?;
        let buffer = whole.slice(start..start + len)?;
        self.buffers.push(Guarded { whole, buffer: buffer.clone(), before, is_output: false });
        Ok(buffer)
    }

    /// A buffer that holds only poison.
    pub fn output(&mut self, dtype: DType, len: usize) -> Result<Buffer> {
        self.bytes(dtype, &vec![POISON; len * dtype.size()])
    }

    /// Room for one `f32`.
    pub fn scalar(&mut self) -> Result<Buffer> {
        self.output(DType::F32, 1)
    }

    /// `len` seeded numbers between `-bound` and `bound`, different for each buffer of a row.
    pub fn numbers(&self, len: usize, bound: f32) -> Result<Vec<f32>> {
        let (out, key) = (&self.host.allocate(DType::F32, len)?, self.buffers.len() as u64);
        self.host.launch(Random::flat(out, key, Distribution::Uniform(bound)))?;
        out.read()
    }

    /// `values`, rounded to `dtype`.
    pub fn floats(&mut self, dtype: DType, values: &[f32]) -> Result<Buffer> {
        let input = &self.host.allocate(DType::F32, values.len())?;
        let out = &self.host.allocate(dtype, values.len())?;
        input.write(values)?;
        self.host.launch(Convert { input, out })?;
        self.bytes(dtype, &out.read()?)
    }

    /// Seeded numbers between `-bound` and `bound`.
    pub fn within(&mut self, dtype: DType, len: usize, bound: f32) -> Result<Buffer> {
        self.floats(dtype, &self.numbers(len, bound)?)
    }

    /// Seeded numbers with a variance of about one.
    pub fn input(&mut self, dtype: DType, len: usize) -> Result<Buffer> {
        self.within(dtype, len, 1.75)
    }

    /// Seeded numbers up to `bound` in an FP8 `format`, and their scale.
    pub fn quantized(
        &mut self,
        format: DType,
        shape: [usize; 2],
        bound: f32,
    ) -> Result<(Buffer, Buffer)> {
        let input = &self.within(DType::F32, shape[0] * shape[1], bound)?;
        let amax = &self.floats(DType::F32, &[bound])?;
        let (out, scale) =
            (self.output(format, Quantize::padded(shape[0]) * shape[1])?, self.scalar()?);
        self.prepare(Quantize {
            input,
            shape,
            amax,
            out: Some(&out),
            transposed: None,
            scale: &scale,
        })?;
        Ok((out, scale))
    }

    /// Like [`Self::input`], if it is `wanted`.
    pub fn input_if(&mut self, wanted: bool, dtype: DType, len: usize) -> Result<Option<Buffer>> {
        wanted.then(|| self.input(dtype, len)).transpose()
    }

    pub fn integers(&mut self, values: impl IntoIterator<Item = i32>) -> Result<Buffer> {
        self.bytes(DType::I32, &values.into_iter().flat_map(i32::to_ne_bytes).collect::<Vec<_>>())
    }

    /// A new buffer with the present contents of `buffer`.
    pub fn copy(&mut self, buffer: &Buffer) -> Result<Buffer> {
        self.bytes(buffer.dtype(), &buffer.read()?)
    }

    /// `buffer` itself if `in_place`, or else a poisoned buffer like it.
    pub fn output_or(&mut self, in_place: bool, buffer: &Buffer) -> Result<Buffer> {
        if in_place { Ok(buffer.clone()) } else { self.output(buffer.dtype(), buffer.len()) }
    }

    /// Launches a kernel whose outputs are only checked through what is made of them.
    pub fn prepare<'a>(&mut self, kernel: impl Into<Kernel<'a>>) -> Result<()> {
        let kernel = kernel.into();
        for Output { buffer, .. } in outputs(&kernel) {
            for guarded in &mut self.buffers {
                let start = guarded.whole.address();
                let inside =
                    (start..start + guarded.whole.bytes() as u64).contains(&buffer.address());
                guarded.is_output |= inside;
            }
        }
        // The workspace is the next allocation, and gets this one's place.
        let floats = self.device.workspace_bytes(&kernel).div_ceil(4);
        self.device.allocate(DType::F32, floats)?.write(&vec![POISON; 4 * floats])?;
        self.device.launch(kernel)
    }

    /// Launches a kernel, and keeps its outputs.
    pub fn launch<'a>(&mut self, kernel: impl Into<Kernel<'a>>) -> Result<()> {
        let kernel = kernel.into();
        let mut expected =
            self.reference.map_or(Vec::new(), |reference| reference(&kernel)).into_iter();
        self.prepare(kernel)?;
        for Output { name, buffer, agreement, rows } in outputs(&kernel) {
            let (dtype, mut bytes) = (buffer.dtype(), buffer.read::<u8>()?);
            if let Some([width, stride]) = rows {
                let rows = bytes.chunks_exact_mut(stride * dtype.size());
                rows.for_each(|row| row[width * dtype.size()..].fill(0));
            }
            let expected = expected.next().unwrap_or_default();
            self.outcomes.push(Outcome {
                kernel: kernel.kind(),
                name,
                dtype,
                bytes,
                agreement,
                expected,
            });
        }
        Ok(())
    }

    /// Demands the same bits of two buffers.
    pub fn same(&self, what: &str, left: &Buffer, right: &Buffer) -> Result<()> {
        let equal = left.read::<u8>()? == right.read::<u8>()?;
        if equal { Ok(()) } else { Err(fault(format!("{what} changes the bits"))) }
    }

    /// Demands that a kernel's `amax` is what [`AbsMax`] finds in its dense `output`.
    pub fn is_amax(&mut self, amax: &Buffer, output: &Buffer) -> Result<()> {
        let out = &self.scalar()?;
        self.prepare(AbsMax { input: output, out })?;
        let both_nan = amax.read::<f32>()?[0].is_nan() && out.read::<f32>()?[0].is_nan();
        if both_nan { Ok(()) } else { self.same("fusing the amax", amax, out) }
    }

    /// The outcomes, if nothing else was written to.
    pub fn finish(self) -> Result<Vec<Outcome>> {
        for (index, Guarded { whole, buffer, before, is_output }) in self.buffers.iter().enumerate()
        {
            let after = whole.read::<u8>()?;
            let start = (buffer.address() - whole.address()) as usize;
            let end = start + if *is_output { buffer.bytes() } else { 0 };
            if before[..start] != after[..start] || before[end..] != after[end..] {
                let place = if *is_output { "around output" } else { "in or around input" };
                return Err(fault(format!("a stray write {place} number {index}, {buffer:?}")));
            }
        }
        Ok(self.outcomes)
    }
}
