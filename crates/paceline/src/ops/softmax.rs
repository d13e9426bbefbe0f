//! Softmax along an axis.

use paceline_device::kernel;

use crate::tensor::tape::{Backward, Call, Op, Slot, unpack};
use crate::{Result, Tensor};

impl Tensor {
    /// `exp(x) / sum(exp(x))` along `axis`, in the tensor's own type. It computes in `f32`, and does
    /// not overflow. It is fastest along the last axis, and transposes for any other.
    ///
    /// Minus infinity gets a weight of zero, so add that to mask an element. As in PyTorch, a row
    /// with nothing else in it becomes NaN.
    ///
    /// ```
    /// use paceline::{Device, Tensor};
    ///
    /// let scores = Tensor::new(&Device::cpu()?, &[1, 3], &[900.0, f32::NEG_INFINITY, 900.0])?;
    /// assert_eq!(scores.softmax(1)?.to_vec()?, [0.5, 0.0, 0.5]);
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn softmax(&self, axis: usize) -> Result<Self> {
        self.expect_float("softmax")?;
        self.around("softmax", axis)?;
        let last = self.shape().len() - 1;
        if axis != last {
            return self.transpose(axis, last)?.softmax(last)?.transpose(axis, last);
        }
        Call::new(Softmax).run_one(vec![self.clone()])
    }
}

/// Along the last axis.
struct Softmax;

impl Op for Softmax {
    fn name(&self) -> &str {
        "softmax"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [x] = unpack(self, inputs)?;
        let out = x.reused()?;
        x.launch(kernel::Softmax { shape: x.matrix(), input: &x.buffer, out: &out.buffer })?;
        Ok(vec![out])
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        vec![Slot::Output(0)]
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, softmax) = (pass.take_gradient()?, pass.output(0)?);
        let out = gradient.reused()?;
        out.launch(kernel::SoftmaxBackward {
            shape: softmax.matrix(),
            softmax: &softmax.buffer,
            gradient: &gradient.buffer,
            out: &out.buffer,
        })?;
        pass.give(0, out)
    }
}
