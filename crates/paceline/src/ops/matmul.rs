//! The matrix product of two tensors, alone or in a batch.

use paceline_device::kernel::BatchedMatmul;
use paceline_device::kernel::Major::{self, Inner, Outer};

use super::layout::{expand, joint_shape};
use crate::tensor::elements;
use crate::tensor::tape::{Backward, Call, Op, Slot, unpack};
use crate::{Device, Error, Result, Tensor};

impl Tensor {
    /// The matrix product of `[.., k]` and `[k, n]`, which is `[.., n]`.
    ///
    /// If `right` has more than two axes, this is a batched product: `[.., m, k]` times `[.., k, n]`
    /// is `[.., m, n]`, and the leading axes broadcast as NumPy's do. Both tensors must have the
    /// same float type. Sums are taken in `f32`.
    ///
    /// ```
    /// use paceline::{Device, Tensor};
    ///
    /// let queries = Tensor::normal(&Device::cpu()?, &[2, 4, 16, 8], 1)?;
    /// let scores = queries.matmul(&queries.transpose(2, 3)?)?;
    /// assert_eq!(scores.shape(), [2, 4, 16, 16]);
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn matmul(&self, right: &Self) -> Result<Self> {
        self.expect_float("matmul")?;
        right.expect_on("matmul", &self.device())?;
        let refuse = |why: &str| {
            Error::invalid("matmul", format!("cannot multiply {self:?} by {right:?}: {why}"))
        };
        if self.dtype() != right.dtype() {
            return Err(refuse("their types differ; convert one with to_dtype"));
        }
        let (product, inputs) = match (self.shape(), right.shape()) {
            ([.., k], &[rows, n]) if *k == rows => {
                let product = Multiply { batch: 1, shape: [self.matrix()[0], n, rows] };
                (product, [self.clone(), right.clone()])
            }
            ([left_batch @ .., m, k], [right_batch @ .., rows, n]) if k == rows => {
                let batch = joint_shape(left_batch, right_batch)
                    .ok_or_else(|| refuse("their leading axes do not broadcast"))?;
                let repeated = |x, matrix: [usize; 2]| expand(x, &[&batch[..], &matrix].concat());
                let product = Multiply { batch: elements(&batch), shape: [*m, *n, *k] };
                (product, [repeated(self, [*m, *k])?, repeated(right, [*k, *n])?])
            }
            _ => return Err(refuse("it takes [.., k] by [k, n], or [.., m, k] by [.., k, n]")),
        };
        Call::new(product).run_one(inputs.into())
    }
}

/// `batch` products of `[m, k]` and `[k, n]`.
struct Multiply {
    batch: usize,
    /// `[m, n, k]`.
    shape: [usize; 3],
}

impl Multiply {
    /// A batch of products of `shape`, as a tensor of `out_shape`.
    fn products(
        &self,
        device: &Device,
        shape: [usize; 3],
        [(left, left_major), (right, right_major)]: [(&Tensor, Major); 2],
        out_shape: &[usize],
    ) -> Result<Tensor> {
        let out = Tensor::empty(device, left.dtype(), out_shape)?;
        let kernel = BatchedMatmul {
            batch: self.batch,
            shape,
            majors: [left_major, right_major],
            left: &left.buffer,
            right: &right.buffer,
            out: &out.buffer,
        };
        match self.batch {
            1 => kernel.with_product(0, |&product| out.launch(product))?,
            _ => out.launch(kernel)?,
        }
        Ok(out)
    }
}

impl Op for Multiply {
    fn name(&self) -> &str {
        "matmul"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [left, right] = unpack(self, inputs)?;
        let out_shape = left.shape_ending(self.shape[1]);
        Ok(vec![self.products(
            &left.device(),
            self.shape,
            [(&left, Inner), (&right, Outer)],
            &out_shape,
        )?])
    }

    fn saves(&self, needs: &[bool]) -> Vec<Slot> {
        (0..2).filter(|&input| needs[1 - input]).map(Slot::Input).collect()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, [m, n, k]) = (pass.take_gradient()?, self.shape);
        if pass.needs(0) {
            let right = pass.input(1)?;
            let operands = [(&gradient, Inner), (&right, Inner)];
            pass.give(
                0,
                self.products(&gradient.device(), [m, k, n], operands, &pass.input_shape(0))?,
            )?;
        }
        if pass.needs(1) {
            let left = pass.input(0)?;
            let operands = [(&left, Outer), (&gradient, Outer)];
            pass.give(
                1,
                self.products(&gradient.device(), [k, n, m], operands, &pass.input_shape(1))?,
            )?;
        }
        Ok(())
    }
}
