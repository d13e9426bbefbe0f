//! Picking elements along an axis by index.

use paceline_device::kernel::{self, GatherShape};

use super::layout::{expand, joint_shape, with_len};
use crate::tensor::tape::{Backward, Call, Op, Slot, unpack};
use crate::{DType, Error, Result, Tensor};

impl Tensor {
    /// The elements of a float tensor that `indices` name along `axis`, as `torch.gather` picks
    /// them: along axis 1 of a matrix, `out[i, j] = self[i, indices[i, j]]`.
    ///
    /// `indices` is an [`i32` tensor](Self::from_ids) with as many axes as this one. Its length
    /// along `axis` is free. Along each other axis it has this tensor's length, or else 1 and is
    /// repeated, as in NumPy's `take_along_axis`; so `[n, 1]` indices pick whole rows of a matrix.
    /// An index outside the axis is an error. An element that is picked several times gets the sum
    /// of their gradients, added in `f32` in a fixed order.
    ///
    /// ```
    /// use paceline::{Device, Tensor};
    ///
    /// let device = Device::cpu()?;
    /// let x = Tensor::new(&device, &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])?;
    /// let indices = Tensor::from_ids(&device, &[2, 1], &[2, 0])?;
    /// assert_eq!(x.gather(1, &indices)?.to_vec()?, [3.0, 4.0]);
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn gather(&self, axis: usize, indices: &Self) -> Result<Self> {
        self.expect_float("gather")?;
        indices.expect_ids("gather")?;
        indices.expect_on("gather", &self.device())?;
        let [outer, len, inner] = self.around("gather", axis)?;
        let picks = indices.shape().get(axis).copied().unwrap_or(1);
        let out_shape = with_len(self.shape(), axis, picks);
        if indices.shape().len() != out_shape.len()
            || joint_shape(indices.shape(), &out_shape).as_ref() != Some(&out_shape)
        {
            let reason = format!(
                "indices of {:?} do not suit {:?} along axis {axis}: they need as many axes, and \
                 on each other axis the same length or 1",
                indices.shape(),
                self.shape()
            );
            return Err(Error::invalid("gather", reason));
        }
        if len == 0 && !indices.is_empty() {
            let reason = format!("axis {axis} of {:?} has nothing to pick", self.shape());
            return Err(Error::invalid("gather", reason));
        }
        indices.expect_ids_within("gather", 0..=len as i64 - 1)?;
        Call::new(Gather(GatherShape { outer, len, picks, inner }))
            .run_one(vec![self.clone(), expand(indices, &out_shape)?])
    }
}

struct Gather(GatherShape);

impl Op for Gather {
    fn name(&self) -> &str {
        "gather"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [x, indices] = unpack(self, inputs)?;
        let out = x.sibling(indices.shape())?;
        x.launch(kernel::Gather {
            shape: self.0,
            input: &x.buffer,
            indices: &indices.buffer,
            out: &out.buffer,
        })?;
        Ok(vec![out])
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        vec![Slot::Input(1)]
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, indices) = (pass.take_gradient()?, pass.input(1)?);
        // The tape converts these sums to the input's type.
        let out = Tensor::empty(&gradient.device(), DType::F32, &pass.input_shape(0))?;
        out.launch(kernel::GatherBackward {
            shape: self.0,
            gradient: &gradient.buffer,
            indices: &indices.buffer,
            out: &out.buffer,
        })?;
        pass.give(0, out)
    }
}
