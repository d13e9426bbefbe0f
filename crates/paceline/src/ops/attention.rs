//! Attention with the norms of its heads and its rotary positions, on merged queries, keys and values.

use paceline_device::Buffer;
use paceline_device::kernel::{self, HeadNorms, Heads, Rotation, Visibility, WeightDropout};

use super::Normalize;
use crate::context::Documents;
use crate::tensor::tape::{Backward, Call, Op, Slot, unpack};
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

/// Attention. Its second output is each softmax's log-sum-exp, for backward. With `norms` or
/// `angles` a third is the input after those. A rotation alone overwrites an input that nothing else holds.
pub(crate) struct Attend {
    pub heads: Heads,
    pub scale: f32,
    pub causal: bool,
    pub window: Option<usize>,
    pub documents: Option<Documents>,
    pub mask: Option<Tensor>,
    pub dropout: Option<WeightDropout>,
    /// RMSNorms of one kind and epsilon, for each query head and each key head.
    pub norms: Option<[Normalize; 2]>,
    pub angles: Option<Angles>,
    /// Whether forward also finds the amax of its output, for an FP8 product that follows.
    pub finds_output_amax: bool,
    /// Likewise for backward and the gradient that it makes.
    pub finds_gradient_amax: bool,
}

impl Attend {
    pub fn run(self, qkv: Tensor) -> Result<Tensor> {
        let weights = Vec::from_iter(self.norms.iter().flatten().map(|it| it.weight.clone()));
        Call::new(self).using(&weights).run_one(vec![qkv])
    }

    fn changes_input(&self) -> bool {
        self.norms.is_some() || self.angles.is_some()
    }

    /// Where backward finds the queries, keys and values.
    fn qkv(&self) -> Slot {
        if self.changes_input() { Slot::Output(2) } else { Slot::Input(0) }
    }

    /// Calls `launch` with the norms of `input`, if there are any, while their weights are held.
    fn with_norms(
        &self,
        input: Option<&Tensor>,
        launch: impl FnOnce(Option<HeadNorms<'_>>) -> Result<()>,
    ) -> Result<()> {
        let Some(([query, key], input)) = self.norms.as_ref().zip(input) else {
            return launch(None);
        };
        let weights = [&*query.weight.hold()?, &*key.weight.hold()?];
        let (kind, epsilon, input) = (query.kind, query.epsilon, &input.buffer);
        launch(Some(HeadNorms { kind, epsilon, input, weights }))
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
            norms: None,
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
        let [input] = unpack(self, inputs)?;
        let (qkv, unnormed) = match (&self.norms, &self.angles) {
            (Some(_), _) => (input.sibling(input.shape())?, Some(input)),
            (None, Some(_)) => (input.into_unique()?, None),
            (None, None) => (input, None),
        };
        let out = qkv
            .sibling(&qkv.shape_ending(self.heads.out_width()))?
            .with_amax(self.finds_output_amax)?;
        let log_sum_exp =
            Tensor::empty(&qkv.device(), DType::F32, &[self.heads.tokens(), self.heads.heads])?;
        let alone = self.kernel([&qkv, &out, &log_sum_exp]);
        self.with_norms(unnormed.as_ref(), |norms| {
            qkv.launch(kernel::Attention { norms, ..alone })
        })?;
        Ok([out, log_sum_exp].into_iter().chain(self.changes_input().then_some(qkv)).collect())
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        let unnormed = self.norms.as_ref().map(|_| Slot::Input(0));
        [self.qkv(), Slot::Output(0), Slot::Output(1)].into_iter().chain(unnormed).collect()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (qkv, mixed, log_sum_exp) =
            (pass.take(self.qkv())?.read()?, pass.output(0)?, pass.output(1)?);
        let (gradient, out) =
            (pass.take_gradient()?, qkv.sibling(qkv.shape())?.with_amax(self.finds_gradient_amax)?);
        let unnormed =
            self.norms.as_ref().map(|_| pass.take(Slot::Input(0))?.read()).transpose()?;
        let weight_gradients = match &self.norms {
            Some([query, key]) => {
                [query.weight.trained_gradient()?, key.weight.trained_gradient()?]
            }
            None => [None, None],
        };
        self.with_norms(unnormed.as_ref(), |norms| {
            qkv.launch(kernel::AttentionBackward {
                forward: kernel::Attention { norms, ..self.kernel([&qkv, &mixed, &log_sum_exp]) },
                gradient: &gradient.buffer,
                out: &out.buffer,
                norm_gradients: weight_gradients.each_ref().map(Option::as_ref),
                amax: out.amax.as_ref(),
            })
        })?;
        pass.give(0, out)
    }
}
