//! Rotary positions and attention, on merged queries, keys and values.

use paceline_device::kernel::{self, Documents, Heads, Visibility, WeightDropout};

use crate::tape::{Backward, Op, Slot, unpack};
use crate::{DType, Result, Tensor};

/// Rotates queries and keys by their positions, in place where it can.
pub(crate) struct Rotate {
    pub heads: Heads,
    /// `[at least the sequence, head_dim]`.
    pub table: Tensor,
    pub positions: Option<Tensor>,
}

impl Rotate {
    fn apply(&self, qkv: Tensor, inverse: bool) -> Result<Tensor> {
        let qkv = qkv.into_unique()?;
        qkv.launch(kernel::Rope {
            heads: self.heads,
            qkv: &qkv.buffer,
            table: &self.table.buffer.slice(0..self.heads.sequence * self.heads.head_dim)?,
            positions: self.positions.as_ref().map(Tensor::buffer),
            inverse,
        })?;
        Ok(qkv)
    }
}

impl Op for Rotate {
    fn name(&self) -> &str {
        "rope"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        inputs.into_iter().map(|qkv| self.apply(qkv, false)).collect()
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = self.apply(pass.take_gradient()?, true)?;
        pass.give(0, gradient)
    }
}

/// Attention. Its second output is each softmax's logarithmic sum, which backward needs.
pub(crate) struct Attend {
    pub heads: Heads,
    pub causal: bool,
    pub window: Option<usize>,
    pub documents: Option<(Tensor, usize)>,
    pub mask: Option<Tensor>,
    pub dropout: Option<WeightDropout>,
}

impl Attend {
    fn kernel<'a>(&'a self, [qkv, out, log_sums]: [&'a Tensor; 3]) -> kernel::Attention<'a> {
        let documents = |(positions, count): &'a (Tensor, usize)| Documents {
            positions: &positions.buffer,
            count: *count,
        };
        kernel::Attention {
            heads: self.heads,
            visibility: Visibility {
                causal: self.causal,
                window: self.window.filter(|&keys| keys < self.heads.sequence),
                documents: self.documents.as_ref().map(documents),
                bias: self.mask.as_ref().map(Tensor::buffer),
            },
            dropout: self.dropout,
            qkv: &qkv.buffer,
            out: &out.buffer,
            log_sums: &log_sums.buffer,
        }
    }
}

impl Op for Attend {
    fn name(&self) -> &str {
        "attention"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [qkv] = unpack(self, inputs)?;
        let out = qkv.sibling(&qkv.shape_ending(self.heads.out_width()))?;
        let log_sums =
            Tensor::empty(&qkv.device(), DType::F32, &[self.heads.tokens(), self.heads.heads])?;
        qkv.launch(self.kernel([&qkv, &out, &log_sums]))?;
        Ok(vec![out, log_sums])
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        vec![Slot::Input(0), Slot::Output(0), Slot::Output(1)]
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (qkv, mixed, log_sums) = (pass.input(0)?, pass.output(0)?, pass.output(1)?);
        let (gradient, out) = (pass.take_gradient()?, qkv.sibling(qkv.shape())?);
        let forward = self.kernel([&qkv, &mixed, &log_sums]);
        qkv.launch(kernel::AttentionBackward {
            forward,
            gradient: &gradient.buffer,
            out: &out.buffer,
        })?;
        pass.give(0, out)
    }
}
