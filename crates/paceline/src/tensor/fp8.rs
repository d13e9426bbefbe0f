//! Tensors in FP8.

use paceline_device::Buffer;
use paceline_device::kernel::{AbsMax, Axis, Dequantize, Major, Operand, Quantize, Rearrange};

use crate::{DType, Device, Error, Result, Tensor};

/// A tensor in eight bits an element, with one scale that maps its largest magnitude to the
/// format's largest value.
///
/// Zeros and tiny values stay finite. An infinity or NaN anywhere makes every element NaN, so that
/// saturation never hides it.
///
/// ```
/// use paceline::{DType, Device, Fp8Tensor, Tensor};
///
/// let x = Tensor::new(&Device::cpu()?, &[3], &[896.0, -3.0, 35.0])?;
/// let small = Fp8Tensor::new(&x, DType::F8E4M3)?;
/// assert_eq!((small.maximum()?, small.scale()?), (896.0, 2.0));
/// assert_eq!(small.to_tensor()?.to_vec()?, [896.0, -3.0, 36.0]);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Fp8Tensor {
    shape: Vec<usize>,
    elements: Buffer,
    amax: Buffer,
    scale: Buffer,
}

impl Fp8Tensor {
    /// Quantizes a float tensor to [`DType::F8E4M3`] or [`DType::F8E5M2`].
    pub fn new(tensor: &Tensor, format: DType) -> Result<Self> {
        tensor.expect_float("fp8")?;
        if format.fp8_limit().is_none() {
            return Err(Error::invalid("fp8", format!("{format} is neither e4m3 nor e5m2")));
        }
        let mut source = tensor.detach();
        let amax = amax(&source)?;
        source.amax = Some(amax.clone());
        let quantized = Quantized::new(&source, format, Layouts { rows: true, columns: false })?;
        let elements = quantized.rows()?.buffer.clone();
        Ok(Self { shape: tensor.shape().to_vec(), elements, amax, scale: quantized.scale })
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its FP8 format.
    pub fn dtype(&self) -> DType {
        self.elements.dtype()
    }

    /// The largest magnitude (amax) in the tensor that it was made from.
    pub fn maximum(&self) -> Result<f32> {
        Tensor::from_buffer(self.amax.clone(), &[]).item()
    }

    /// What each stored element is multiplied by to give its value.
    pub fn scale(&self) -> Result<f32> {
        Tensor::from_buffer(self.scale.clone(), &[]).item()
    }

    /// Its values in `f32`.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let (&columns, leading) = self.shape.split_last().unwrap_or((&1, &[]));
        let rows = super::elements(leading);
        let device = Device(self.elements.device().clone());
        let padded = Tensor::empty(&device, DType::F32, &[rows, columns].map(Quantize::padded))?;
        padded.launch(Dequantize {
            input: &self.elements,
            scale: &self.scale,
            out: &padded.buffer,
        })?;
        padded.narrow(0, 0..rows)?.narrow(1, 0..columns)?.reshape(&self.shape)
    }
}

/// The largest magnitude in `tensor`: the one that its kernel has found, or else a new one.
fn amax(tensor: &Tensor) -> Result<Buffer> {
    if let Some(found) = &tensor.amax {
        return Ok(found.clone());
    }
    let out = tensor.buffer.device().allocate(DType::F32, 1)?;
    tensor.launch(AbsMax { input: &tensor.buffer, out: &out })?;
    Ok(out)
}

/// Which of a matrix's axes products will sum over. Tensor cores need that axis contiguous.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layouts {
    /// Along each row: the matrix as it stands.
    pub rows: bool,
    /// Along each column: its transpose.
    pub columns: bool,
}

/// A matrix in FP8, padded for tensor cores.
#[derive(Clone, Debug)]
pub(crate) struct Quantized {
    pub rows: Option<Tensor>,
    pub columns: Option<Tensor>,
    pub scale: Buffer,
}

impl Quantized {
    /// Quantizes the [matrix](Tensor::matrix) of `tensor`.
    pub fn new(tensor: &Tensor, format: DType, layouts: Layouts) -> Result<Self> {
        let quantized = Self::empty(&tensor.device(), tensor.matrix(), format, layouts)?;
        quantized.refill(tensor)?;
        Ok(quantized)
    }

    pub fn empty(
        device: &Device,
        shape: [usize; 2],
        format: DType,
        layouts: Layouts,
    ) -> Result<Self> {
        let [rows, columns] = shape.map(Quantize::padded);
        let room = |wanted: bool, shape: [usize; 2]| {
            wanted.then(|| Tensor::empty(device, format, &shape)).transpose()
        };
        Ok(Self {
            rows: room(layouts.rows, [rows, columns])?,
            columns: room(layouts.columns, [columns, rows])?,
            scale: device.0.allocate(DType::F32, 1)?,
        })
    }

    /// Overwrites it with `tensor`.
    pub fn refill(&self, tensor: &Tensor) -> Result<()> {
        self.refill_in(tensor, |quantize| tensor.launch(quantize))
    }

    /// Has `launch` do that, perhaps as a part of another kernel.
    pub fn refill_in<T>(
        &self,
        tensor: &Tensor,
        launch: impl FnOnce(Quantize<'_>) -> Result<T>,
    ) -> Result<T> {
        launch(Quantize {
            input: &tensor.buffer,
            shape: tensor.matrix(),
            amax: &amax(tensor)?,
            out: self.rows.as_ref().map(Tensor::buffer),
            transposed: self.columns.as_ref().map(Tensor::buffer),
            scale: &self.scale,
        })
    }

    /// The same matrix in the other layout, made from its rows.
    pub fn transposed(&self) -> Result<Self> {
        let input = Self::layout(self.rows.as_ref())?;
        let [rows, columns] = input.matrix();
        let out = input.sibling(&[columns, rows])?;
        let axes = &[
            Axis { len: columns, input_stride: 1, out_stride: rows },
            Axis { len: rows, input_stride: columns, out_stride: 1 },
        ];
        input.launch(Rearrange { input: &input.buffer, out: &out.buffer, axes })?;
        Ok(Self { rows: None, columns: Some(out), scale: self.scale.clone() })
    }

    /// Takes its columns away, for a weight's gradient.
    pub fn take_columns(&mut self) -> Option<Self> {
        Some(Self { rows: None, columns: Some(self.columns.take()?), scale: self.scale.clone() })
    }

    /// The operand of a product that sums along the rows.
    pub fn rows(&self) -> Result<Operand<'_>> {
        self.operand(self.rows.as_ref())
    }

    /// The operand of a product that sums along the columns.
    pub fn columns(&self) -> Result<Operand<'_>> {
        self.operand(self.columns.as_ref())
    }

    fn layout(layout: Option<&Tensor>) -> Result<&Tensor> {
        layout.ok_or_else(|| Error::invalid("fp8", "a layout was not quantized"))
    }

    fn operand<'a>(&'a self, layout: Option<&'a Tensor>) -> Result<Operand<'a>> {
        let tensor = Self::layout(layout)?;
        let stride = tensor.matrix()[1];
        Ok(Operand {
            buffer: &tensor.buffer,
            major: Major::Inner,
            stride,
            scale: Some(&self.scale),
        })
    }
}
