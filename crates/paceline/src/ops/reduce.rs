//! Sums and means. They are `f32` whatever they sum, since 16 bits would overflow or round them away.

use paceline_device::kernel;

use super::layout::expand;
use crate::tensor::tape::{Backward, Call, Op, Slot};
use crate::{DType, Result, Tensor};

impl Tensor {
    /// The sum of all elements, as an `f32` scalar.
    pub fn sum(&self) -> Result<Self> {
        self.reduced("sum", None, 1.0)
    }

    /// The mean of all elements, as an `f32` scalar.
    pub fn mean(&self) -> Result<Self> {
        self.reduced("mean", None, 1.0 / self.len() as f32)
    }

    /// The sums along `axis` in `f32`, without that axis.
    pub fn sum_along(&self, axis: usize) -> Result<Self> {
        self.reduced("sum", Some(axis), 1.0)
    }

    /// The means along `axis` in `f32`, without that axis.
    pub fn mean_along(&self, axis: usize) -> Result<Self> {
        self.reduced("mean", Some(axis), 1.0 / self.around("mean", axis)?[1] as f32)
    }

    fn reduced(&self, name: &'static str, axis: Option<usize>, scale: f32) -> Result<Self> {
        self.expect_float(name)?;
        let (layout, shape) = match axis {
            Some(axis) => (self.around(name, axis)?, without(self.shape(), axis)),
            None => ([1, self.len(), 1], Vec::new()),
        };
        Call::new(Sum { name, layout, shape, scale }).run_one(vec![self.clone()])
    }
}

fn without(shape: &[usize], axis: usize) -> Vec<usize> {
    [&shape[..axis], &shape[axis + 1..]].concat()
}

struct Sum {
    name: &'static str,
    /// The input as `[outer, summed, inner]`.
    layout: [usize; 3],
    shape: Vec<usize>,
    scale: f32,
}

impl Op for Sum {
    fn name(&self) -> &str {
        self.name
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let x = &inputs[0];
        let out = Tensor::empty(&x.device(), DType::F32, &self.shape)?;
        let (shape, scale) = (self.layout, self.scale);
        x.launch(kernel::Sum {
            input: &x.buffer,
            out: &out.buffer,
            shape,
            scale,
            accumulate: false,
        })?;
        Ok(vec![out])
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let [outer, _, inner] = self.layout;
        let share = pass.take_gradient()?.scale(self.scale)?.viewed(&[outer, 1, inner]);
        pass.give(0, expand(&share, &self.layout)?.viewed(&pass.input_shape(0)))
    }
}
