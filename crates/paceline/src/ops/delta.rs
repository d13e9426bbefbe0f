//! The two ops of gated DeltaNet: its convolution, and the delta rule.

use paceline_device::Buffer;
use paceline_device::kernel::{self, ConvolutionInputs, DeltaHeads, DeltaInputs};

use crate::tensor::tape::{Backward, Call, Op, Slot, unpack};
use crate::{Parameter, Result, Tensor};

/// A causal convolution of each channel of `[batch, sequence, channels]`, and SiLU.
pub(crate) struct Convolve {
    /// `[channels, taps]`.
    pub weight: Parameter,
    /// Each token's index within its document, if there are documents.
    pub positions: Option<Tensor>,
}

impl Convolve {
    pub fn run(self, x: Tensor) -> Result<Tensor> {
        let weight = self.weight.clone();
        Call::new(self).using([&weight]).run_one(vec![x])
    }

    fn inputs<'a>(&'a self, x: &'a Tensor, weight: &'a Buffer) -> ConvolutionInputs<'a> {
        ConvolutionInputs {
            shape: [0, 1, 2].map(|axis| x.shape()[axis]),
            taps: self.weight.shape()[1],
            positions: self.positions.as_ref().map(Tensor::buffer),
            input: &x.buffer,
            weight,
        }
    }
}

impl Op for Convolve {
    fn name(&self) -> &str {
        "convolution"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [x] = unpack(self, inputs)?;
        let (weight, out) = (self.weight.hold()?, x.sibling(x.shape())?);
        x.launch(kernel::Convolution { inputs: self.inputs(&x, &weight), out: &out.buffer })?;
        Ok(vec![out])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (x, gradient) = (pass.take(Slot::Input(0))?.read()?, pass.take_gradient()?);
        let (weight, out) = (self.weight.hold()?, x.sibling(x.shape())?);
        x.launch(kernel::ConvolutionBackward {
            inputs: self.inputs(&x, &weight),
            gradient: &gradient.buffer,
            out: &out.buffer,
            weight_gradient: self.weight.trained_gradient()?.as_ref(),
        })?;
        pass.give(0, out)
    }
}

/// From `[qkv, gates]` to `[batch, sequence, value_heads, value_dim]`. It saves only its inputs.
#[derive(Clone)]
pub(crate) struct DeltaRule {
    pub heads: DeltaHeads,
    pub a_log: Parameter,
    pub dt_bias: Parameter,
    /// Each token's index within its document, if there are documents.
    pub positions: Option<Tensor>,
}

impl DeltaRule {
    pub fn run(&self, qkv: Tensor, gates: Tensor) -> Result<Tensor> {
        Call::new(self.clone()).using([&self.a_log, &self.dt_bias]).run_one(vec![qkv, gates])
    }

    /// The output, off the tape. With a `state` it goes on from that, and leaves the new one there.
    pub fn continue_from(&self, state: Option<&Buffer>, inputs: &[Tensor; 2]) -> Result<Tensor> {
        let DeltaHeads { batch, sequence, value_heads, value_dim, .. } = self.heads;
        let out = inputs[0].sibling(&[batch, sequence, value_heads, value_dim])?;
        self.with_inputs(inputs, |inputs| {
            out.launch(kernel::DeltaRule { inputs, state, out: &out.buffer })
        })?;
        Ok(out)
    }

    fn with_inputs(
        &self,
        [qkv, gates]: &[Tensor; 2],
        launch: impl FnOnce(DeltaInputs<'_>) -> Result<()>,
    ) -> Result<()> {
        launch(DeltaInputs {
            heads: self.heads,
            positions: self.positions.as_ref().map(Tensor::buffer),
            qkv: &qkv.buffer,
            gates: &gates.buffer,
            a_log: &*self.a_log.hold()?,
            dt_bias: &*self.dt_bias.hold()?,
        })
    }
}

impl Op for DeltaRule {
    fn name(&self) -> &str {
        "delta_rule"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        Ok(vec![self.continue_from(None, &unpack(self, inputs)?)?])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = pass.take_gradient()?;
        let inputs = [pass.take(Slot::Input(0))?.read()?, pass.take(Slot::Input(1))?.read()?];
        let (of_qkv, of_gates) =
            (gradient.sibling(inputs[0].shape())?, gradient.sibling(inputs[1].shape())?);
        self.with_inputs(&inputs, |inputs| {
            gradient.launch(kernel::DeltaRuleBackward {
                inputs,
                gradient: &gradient.buffer,
                qkv_gradient: &of_qkv.buffer,
                gates_gradient: &of_gates.buffer,
                a_log_gradient: self.a_log.trained_gradient()?.as_ref(),
                dt_bias_gradient: self.dt_bias.trained_gradient()?.as_ref(),
            })
        })?;
        pass.give(0, of_qkv)?;
        pass.give(1, of_gates)
    }
}
