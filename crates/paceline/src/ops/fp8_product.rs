//! What linear layers in FP8 share: padded products, and the input that a weight's gradient needs.

use paceline_device::Buffer;
use paceline_device::kernel::{self, Convert, LowRankTerm, Matmul, Operator, Quantize};

use super::layout::copy_rows;
use super::lora::launch_with_term;
use crate::tensor::tape::{Backward, Mode, Saved, Slot};
use crate::tensor::{Layouts, Quantized};
use crate::{DType, Parameter, Result, Tensor};

/// An FP8 layer's outputs: `out`, and what it saves of its input `x`.
pub(super) fn with_saved(out: Tensor, x: Quantized) -> Vec<Tensor> {
    let saved = x.columns.map(|columns| [columns, Tensor::from_buffer(x.scale, &[])]);
    [out].into_iter().chain(saved.into_iter().flatten()).collect()
}

/// A layer's input, as backward finds it.
pub(super) enum Fp8Input {
    /// It is quantized when it is needed, to the bits that forward had.
    Float(Saved),
    Quantized(Quantized),
}

impl Fp8Input {
    /// Whether `x` is saved in FP8: backward would not have it in floats anyway.
    pub fn is_kept(x: &Tensor) -> bool {
        Mode::current() == Mode::Keep && !x.is_dropped() && !x.is_saved
    }

    /// The `float` input if that was saved, and else what [`with_saved`] put in those `slots`.
    pub fn take(pass: &mut Backward<'_>, float: Option<Saved>, slots: [Slot; 2]) -> Result<Self> {
        if let Some(x) = float {
            return Ok(Self::Float(x));
        }
        let (columns, scale) = (pass.take(slots[0])?.read()?, pass.take(slots[1])?.read()?);
        Ok(Self::Quantized(Quantized { rows: None, columns: Some(columns), scale: scale.buffer }))
    }

    /// Leaves the `weight`'s gradient to a job, given the columns of the output's `gradient`.
    pub fn defer_training(
        self,
        pass: &mut Backward<'_>,
        weight: &Parameter,
        gradient: Quantized,
        tokens: usize,
    ) {
        let float = if let Self::Float(x) = &self { Some(x.clone()) } else { None };
        let (shape, weight) = ([weight.shape()[0], weight.shape()[1], tokens], weight.clone());
        pass.defer_reading(float, move || {
            let x = self.read()?;
            weight.contribute_product(|out, present| {
                let product = Matmul::new(shape, gradient.columns()?, x.columns()?, out);
                fp8_product(Matmul { addend: present.then_some(out), ..product }, None)
            })
        });
    }

    fn read(self) -> Result<Quantized> {
        match self {
            Self::Float(x) => {
                Quantized::new(&x.read()?, DType::F8E4M3, Layouts { rows: false, columns: true })
            }
            Self::Quantized(x) => Ok(x),
        }
    }
}

/// Runs a product of padded FP8 operands that is stated in its true shape, into a dense output.
pub(super) fn fp8_product(product: Matmul<'_>, term: Option<LowRankTerm<'_>>) -> Result<()> {
    let Matmul { shape: [m, n, k], out, bias, addend, .. } = product;
    let (device, width) = (out.device(), Quantize::padded(n));
    let shape = [m, width, Quantize::padded(k)];
    if width == n {
        return launch_with_term(Matmul { shape, ..product }, term);
    }
    let padded = |bias: &Buffer| {
        let wide = device.allocate(out.dtype(), width)?;
        device.launch(kernel::Fill { out: &wide.skip(n)?, value: 0.0 })?;
        device.launch(Convert { input: bias, out: &wide.slice(0..n)? }).map(|()| wide)
    };
    let (wide, bias) = (device.allocate(out.dtype(), m * width)?, bias.map(padded).transpose()?);
    let bias = bias.as_ref();
    launch_with_term(
        Matmul { shape, bias, addend: None, out: &wide, out_stride: width, ..product },
        term,
    )?;
    let Some(addend) = addend else { return copy_rows([m, n], (&wide, width), (out, n)) };
    let dense = device.allocate(out.dtype(), m * n)?;
    copy_rows([m, n], (&wide, width), (&dense, n))?;
    device.launch(kernel::Binary { operator: Operator::Add, left: addend, right: &dense, out })
}
