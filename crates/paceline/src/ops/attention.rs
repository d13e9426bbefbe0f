//! Attention with its rotary positions, on merged queries, keys and values.

use paceline_device::Buffer;
use paceline_device::kernel::{self, Heads, Rotation, Visibility, WeightDropout};

use crate::context::Documents;
use crate::tensor::tape::{Backward, Op, Slot, unpack};
use crate::{DType, Result, Tensor};

/// The rotary angles of some tokens.
pub(crate) struct Angles {
    /// `[rows, width]`.
    pub table: Buffer,
    /// The elements of a head that turn.
    pub width: usize,
    /// Each token's row, unless that is its index in its sequence.
    pub rows: Option<Buffer>,
}

/// Attention. Its second output is each softmax's log-sum-exp, for backward. With `angles` a third
/// is the rotated input, which overwrites the input if nothing else holds that.
pub(crate) struct Attend {
    pub heads: Heads,
    pub scale: f32,
    pub causal: bool,
    pub window: Option<usize>,
    pub documents: Option<Documents>,
    pub mask: Option<Tensor>,
    pub dropout: Option<WeightDropout>,
    pub angles: Option<Angles>,
    /// Whether forward also finds the amax of its output, for an FP8 product that follows.
    pub finds_output_amax: bool,
    /// Likewise for backward and the gradient that it makes.
    pub finds_gradient_amax: bool,
}

impl Attend {
    /// Where backward finds the queries, keys and values.
    fn qkv(&self) -> Slot {
        if self.angles.is_some() { Slot::Output(2) } else { Slot::Input(0) }
    }

    fn kernel<'a>(&'a self, [qkv, out, log_sum_exp]: [&'a Tensor; 3]) -> kernel::Attention<'a> {
        let documents = |Documents { positions, lengths, .. }: &'a Documents| kernel::Documents {
            positions: &positions.buffer,
            lengths,
        };
        let rotation = |Angles { table, width, rows }: &'a Angles| Rotation {
            table,
            width: *width,
            positions: rows.as_ref(),
        };
        kernel::Attention {
            heads: self.heads,
            scale: self.scale,
            visibility: Visibility {
                causal: self.causal,
                window: self.window.filter(|&keys| keys < self.heads.sequence),
                documents: self.documents.as_ref().map(documents),
                bias: self.mask.as_ref().map(Tensor::buffer),
            },
            dropout: self.dropout,
            rotation: self.angles.as_ref().map(rotation),
            qkv: &qkv.buffer,
            out: &out.buffer,
            log_sum_exp: &log_sum_exp.buffer,
            amax: out.amax.as_ref(),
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
            .with_amax(self.finds_output_amax)?;
        let log_sum_exp =
            Tensor::empty(&qkv.device(), DType::F32, &[self.heads.tokens(), self.heads.heads])?;
        qkv.launch(self.kernel([&qkv, &out, &log_sum_exp]))?;
        Ok([out, log_sum_exp].into_iter().chain(self.angles.is_some().then_some(qkv)).collect())
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        vec![self.qkv(), Slot::Output(0), Slot::Output(1)]
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (qkv, mixed, log_sum_exp) =
            (pass.take(self.qkv())?.read()?, pass.output(0)?, pass.output(1)?);
        let (gradient, out) =
            (pass.take_gradient()?, qkv.sibling(qkv.shape())?.with_amax(self.finds_gradient_amax)?);
        let forward = self.kernel([&qkv, &mixed, &log_sum_exp]);
        qkv.launch(kernel::AttentionBackward {
            forward,
            gradient: &gradient.buffer,
            out: &out.buffer,
            amax: out.amax.as_ref(),
        })?;
        pass.give(0, out)
    }
}
