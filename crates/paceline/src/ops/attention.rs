//! Attention with its rotary positions, on merged queries, keys and values.

use paceline_device::Buffer;
use paceline_device::kernel::{self, Heads, Rotation, Visibility, WeightDropout};

use crate::context::Documents;
use crate::tensor::tape::{Backward, Op, Slot, unpack};
use crate::{DType, Result, Tensor};

/// Attention. Its further outputs are for backward: each softmax's logarithmic sum, and with `angles`
/// the rotated input, which takes the input's place where it can.
pub(crate) struct Attend {
    pub heads: Heads,
    pub causal: bool,
    pub window: Option<usize>,
    pub documents: Option<Documents>,
    pub mask: Option<Tensor>,
    pub dropout: Option<WeightDropout>,
    /// `[sequence, head_dim]`: the table of rotary positions, which restart with each document.
    pub angles: Option<Buffer>,
    /// Whether forward, and whether backward, also finds its output's maximum, for an FP8 product
    /// that follows it.
    pub measures_output: bool,
    pub measures_gradient: bool,
}

impl Attend {
    /// Where backward finds the queries, keys and values.
    fn qkv(&self) -> Slot {
        if self.angles.is_some() { Slot::Output(2) } else { Slot::Input(0) }
    }

    fn kernel<'a>(&'a self, [qkv, out, log_sums]: [&'a Tensor; 3]) -> kernel::Attention<'a> {
        let documents = |Documents { positions, count, .. }: &'a Documents| kernel::Documents {
            positions: &positions.buffer,
            count: *count,
        };
        let positions = self.documents.as_ref().map(|documents| &documents.positions.buffer);
        kernel::Attention {
            heads: self.heads,
            visibility: Visibility {
                causal: self.causal,
                window: self.window.filter(|&keys| keys < self.heads.sequence),
                documents: self.documents.as_ref().map(documents),
                bias: self.mask.as_ref().map(Tensor::buffer),
            },
            dropout: self.dropout,
            rotation: self.angles.as_ref().map(|table| Rotation { table, positions }),
            qkv: &qkv.buffer,
            out: &out.buffer,
            log_sums: &log_sums.buffer,
            maximum: out.maximum.as_ref(),
        }
    }
}

impl Op for Attend {
    fn name(&self) -> &str {
        "attention"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [qkv] = unpack(self, inputs)?;
        let qkv = if self.angles.is_some() { qkv.into_unique()? } else { qkv };
        let out = qkv
            .sibling(&qkv.shape_ending(self.heads.out_width()))?
            .measured(self.measures_output)?;
        let log_sums =
            Tensor::empty(&qkv.device(), DType::F32, &[self.heads.tokens(), self.heads.heads])?;
        qkv.launch(self.kernel([&qkv, &out, &log_sums]))?;
        Ok([out, log_sums].into_iter().chain(self.angles.is_some().then_some(qkv)).collect())
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        vec![self.qkv(), Slot::Output(0), Slot::Output(1)]
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (qkv, mixed, log_sums) =
            (pass.take(self.qkv())?.read()?, pass.output(0)?, pass.output(1)?);
        let (gradient, out) =
            (pass.take_gradient()?, qkv.sibling(qkv.shape())?.measured(self.measures_gradient)?);
        let forward = self.kernel([&qkv, &mixed, &log_sums]);
        qkv.launch(kernel::AttentionBackward {
            forward,
            gradient: &gradient.buffer,
            out: &out.buffer,
            maximum: out.maximum.as_ref(),
        })?;
        pass.give(0, out)
    }
}
