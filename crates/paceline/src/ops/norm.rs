//! LayerNorm and RMSNorm, of whole rows or of attention heads.

use std::slice;

use paceline_device::Buffer;
use paceline_device::kernel::{self, Heads, NormKind, NormSums, Rows};
use paceline_device::transport::Collectives;

use super::layout::copy_rows;
use crate::tensor::tape::{Backward, Call, Op, Slot, dropping_if, unpack};
use crate::{DType, Group, Parameter, Result, Tensor};

/// Some rows, and their sums if other ranks hold the rest of each.
type Extent<'a> = (Rows, Option<&'a Buffer>);

/// A norm over the last axis. It saves only its input, so it can be replayed alone.
#[derive(Clone, Debug)]
pub(crate) struct Normalize {
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: Parameter,
    pub bias: Option<Parameter>,
    /// Both passes also find their output's amax, for the FP8 product that follows.
    pub finds_amax: bool,
}

impl Normalize {
    /// `x` must have the weight's type and width.
    pub fn run(&self, x: Tensor) -> Result<Tensor> {
        self.call().run_one(vec![x])
    }

    /// `(x + branch, norm(x + branch))` from one kernel. The tape sees two ops, so that a dropped
    /// norm is replayed from the sum and does not pin both addends.
    pub fn run_on_sum(
        &self,
        x: Tensor,
        branch: Tensor,
        drop_norm: bool,
    ) -> Result<(Tensor, Tensor)> {
        let (sum, out) = (branch.reused()?, x.sibling(x.shape())?.with_amax(self.finds_amax)?);
        let residual = Some((&branch.buffer, &sum.buffer));
        self.launch((dense(&x), None), &x.buffer, residual, &out.buffer, out.amax.as_ref())?;
        let sum = x.adopt_sum(branch, sum)?;
        let out = dropping_if(drop_norm, || self.call().adopt(vec![sum.clone()], out))?;
        Ok((sum, out))
    }

    fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.bias.iter().chain([&self.weight])
    }

    fn call(&self) -> Call {
        Call::new(self.clone()).using(self.parameters())
    }

    fn launch(
        &self,
        (rows, sums): Extent<'_>,
        input: &Buffer,
        residual: Option<(&Buffer, &Buffer)>,
        out: &Buffer,
        amax: Option<&Buffer>,
    ) -> Result<()> {
        let (weight, bias) =
            (self.weight.hold()?, self.bias.as_ref().map(Parameter::hold).transpose()?);
        let Self { kind, epsilon, .. } = *self;
        let (weight, bias) = (&*weight, bias.as_deref());
        out.device().launch(kernel::Norm {
            kind,
            rows,
            epsilon,
            input,
            residual,
            weight,
            bias,
            sums,
            out,
            amax,
        })
    }

    fn launch_backward(
        &self,
        (rows, sums): Extent<'_>,
        [input, gradient, out]: [&Buffer; 3],
        addend: Option<&Buffer>,
        amax: Option<&Buffer>,
    ) -> Result<()> {
        out.device().launch(kernel::NormBackward {
            kind: self.kind,
            rows,
            epsilon: self.epsilon,
            input,
            weight: &*self.weight.hold()?,
            gradient,
            sums,
            addend,
            out,
            weight_gradient: self.weight.trained_gradient()?.as_ref(),
            bias_gradient: self
                .bias
                .as_ref()
                .map_or(Ok(None), Parameter::trained_gradient)?
                .as_ref(),
            amax,
        })
    }
}

fn dense(x: &Tensor) -> Rows {
    let [tokens, width] = x.matrix();
    Rows::dense(tokens, width)
}

impl Op for Normalize {
    fn name(&self) -> &str {
        "norm"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [x] = unpack(self, inputs)?;
        let out = x.sibling(x.shape())?.with_amax(self.finds_amax)?;
        self.launch((dense(&x), None), &x.buffer, None, &out.buffer, out.amax.as_ref())?;
        Ok(vec![out])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (x, gradient, residual) = (pass.input(0)?, pass.take_gradient()?, pass.take_sum(0));
        let out = gradient.reused()?.with_amax(self.finds_amax)?;
        let buffers = [&x.buffer, &gradient.buffer, &out.buffer];
        self.launch_backward(
            (dense(&x), None),
            buffers,
            residual.as_ref().map(Tensor::buffer),
            out.amax.as_ref(),
        )?;
        pass.give(0, out)
    }
}

/// Normalizes the queries and the keys of a merged buffer, and passes the values on. Each weight
/// spans one head, or all of them.
pub(crate) struct NormalizeHeads {
    pub heads: Heads,
    pub query: Normalize,
    pub key: Normalize,
    /// The tensor ranks, if a norm spans all of their heads.
    pub across: Option<Group>,
}

impl NormalizeHeads {
    pub fn run(self, qkv: Tensor) -> Result<Tensor> {
        let parameters: Vec<Parameter> =
            self.query.parameters().chain(self.key.parameters()).cloned().collect();
        Call::new(self).using(&parameters).run_one(vec![qkv])
    }

    /// Each norm, with its rows and the offset of the first.
    fn parts(&self) -> [(&Normalize, Rows, usize); 2] {
        let Heads { heads, kv_heads, head_dim, .. } = self.heads;
        let rows = |norm: &Normalize, heads: usize| Rows {
            tokens: self.heads.tokens(),
            groups: heads * head_dim / norm.weight.len(),
            width: norm.weight.len(),
            stride: self.heads.qkv_width(),
        };
        let (query, key) = (&self.query, &self.key);
        [(query, rows(query, heads), 0), (key, rows(key, kv_heads), heads * head_dim)]
    }

    /// The mean of the ranks' [`NormSums`], for each part. A mean is right too where several ranks
    /// hold a key head, since each of them has only its own share of that head's gradient.
    fn sums(&self, qkv: &Tensor, gradient: Option<&Tensor>) -> Result<[Option<Buffer>; 2]> {
        let Some(group) = &self.across else { return Ok([None, None]) };
        let (len, scale) = (2 * self.heads.tokens(), (group.size() as f32).recip());
        let all = qkv.buffer.device().allocate(DType::F32, 2 * len)?;
        let halves = [all.slice(0..len)?, all.skip(len)?];
        for ((norm, rows, start), out) in self.parts().into_iter().zip(&halves) {
            let (input, weight) = (&qkv.buffer.skip(start)?, norm.weight.hold()?);
            let gradient = gradient.map(|it| it.buffer.skip(start)).transpose()?;
            let backward = gradient.as_ref().map(|gradient| (gradient, &*weight));
            qkv.launch(NormSums { rows, input, backward, scale, out })?;
        }
        group.all_reduce(slice::from_ref(&all)).map(|()| halves.map(Some))
    }
}

impl Op for NormalizeHeads {
    fn name(&self) -> &str {
        "head_norm"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [qkv] = unpack(self, inputs)?;
        let out = qkv.sibling(qkv.shape())?;
        for ((norm, rows, start), sums) in self.parts().into_iter().zip(self.sums(&qkv, None)?) {
            let (input, out) = (&qkv.buffer.skip(start)?, &out.buffer.skip(start)?);
            norm.launch((rows, sums.as_ref()), input, None, out, None)?;
        }
        let (stride, width) = (self.heads.qkv_width(), self.heads.kv_heads * self.heads.head_dim);
        let (values, copy) = (qkv.buffer.skip(stride - width)?, out.buffer.skip(stride - width)?);
        copy_rows([self.heads.tokens(), width], (&values, stride), (&copy, stride))?;
        Ok(vec![out])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (qkv, gradient) =
            (pass.take(Slot::Input(0))?.read()?, pass.take_gradient()?.into_unique()?);
        let sums = self.sums(&qkv, Some(&gradient))?;
        for ((norm, rows, start), sums) in self.parts().into_iter().zip(sums) {
            let (input, part) = (&qkv.buffer.skip(start)?, &gradient.buffer.skip(start)?);
            norm.launch_backward((rows, sums.as_ref()), [input, part, part], None, None)?;
        }
        pass.give(0, gradient)
    }
}
