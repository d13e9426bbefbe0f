//! The two linear layers around SwiGLU or GeGLU, whose products also compute it and its backward.
//!
//! The activation between them carries no gradient: the second layer's backward goes straight to the
//! gates and ups. It is still a value of its own, kept or dropped as if SwiGLU had made it. FP8
//! layers come here only with adapters, which read floats; see [`Fp8Gated`](super::Fp8Gated).

use paceline_device::Buffer;
use paceline_device::kernel::{GatedMatmul, GatedMatmulBackward, Gating, Scaling};

use super::Project;
use super::elementwise::adopt_swiglu;
use super::fp8_product::with_saved;
use super::linear::Prepared;
use crate::tensor::tape::{Backward, Op, Slot, dropping_if, unpack};
use crate::{Result, Tensor};

/// SwiGLU's input and output, on their way from the first layer to the second.
pub(crate) struct Gated {
    gating: Gating,
    gate_up: Tensor,
    pub activation: Tensor,
}

impl Gated {
    /// Runs `first`, which has no bias, and SwiGLU. With `drops_activation`, that is made again
    /// from the gates and ups when backward needs it.
    pub fn new(gating: Gating, first: Project, x: Tensor, drops_activation: bool) -> Result<Self> {
        let mut outputs = first.run_as(|op| GateUpProjection(op, gating), vec![x])?;
        let mut activation = outputs.swap_remove(outputs.len() - 1).untracked();
        let gate_up = outputs.swap_remove(0);
        if drops_activation && !activation.is_dropped() {
            let source = gate_up.clone().untracked();
            activation = dropping_if(true, || adopt_swiglu(gating, source, activation))?;
        }
        Ok(Self { gating, gate_up, activation })
    }

    /// Runs `second`, a layer of the same type and precision and without dropout, on the activation.
    pub fn project(self, second: Project, residual: Option<Tensor>) -> Result<Tensor> {
        let Self { gating, gate_up, activation } = self;
        let inputs = [activation, gate_up].into_iter().chain(residual).collect();
        Ok(second.run_as(|op| DownProjection(op, gating), inputs)?.swap_remove(0))
    }
}

/// The first layer, with the activation as one more output after its own.
struct GateUpProjection(Project, Gating);

impl Op for GateUpProjection {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn forward(&self, mut inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let shrunk = self.0.take_shrunk(&mut inputs);
        let [x] = unpack(self, inputs)?;
        let ([tokens, hidden], weight) = (x.matrix(), self.0.weight());
        let width = weight.shape()[0] / 2;
        let empty = |width| Tensor::empty(weight.device(), x.dtype(), &x.shape_ending(width));
        let (gate_up, activation) = (empty(2 * width)?, empty(width)?.with_amax(weight.is_fp8())?);
        let shape = [tokens, width, hidden];
        let launch = |input: &Buffer, weight: &Buffer, scaling: Option<Scaling<'_>>| {
            let (gate_up, out) = (&gate_up.buffer, &activation.buffer);
            self.0.with_term(shrunk.as_ref(), |term| {
                x.launch(GatedMatmul {
                    gating: self.1,
                    shape,
                    input,
                    weight,
                    gate_up,
                    out,
                    scaling,
                    term,
                })
            })
        };
        // Only an FP8 layer's activation has an amax.
        let Some(amax) = &activation.amax else {
            launch(&x.buffer, &*weight.hold()?, None)?;
            return Ok(vec![gate_up, activation]);
        };
        let (weight, x) = (weight.hold_fp8()?, self.0.quantize(&x, shrunk.as_ref())?);
        let scaling = Scaling { left: &x.scale, weight: &weight.scale, amax, quantized: None };
        launch(x.rows()?.buffer, weight.rows()?.buffer, Some(scaling))?;
        Ok(with_saved(gate_up, x).into_iter().chain([activation]).collect())
    }

    fn saves(&self, needs: &[bool]) -> Vec<Slot> {
        self.0.saves(needs)
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        self.0.backward(pass)
    }
}

/// From `[activation, gate_up]`, and perhaps a residual, to the second layer's output.
struct DownProjection(Project, Gating);

const GATE_UP: usize = 1;
const RESIDUAL: usize = 2;

impl DownProjection {
    fn gate_up_gradient(
        &self,
        gradient: &Tensor,
        prepared: Prepared,
        gate_up: Tensor,
    ) -> Result<Tensor> {
        let ([tokens, hidden], weight) = (gradient.matrix(), self.0.weight());
        let shape = [tokens, gate_up.matrix()[1] / 2, hidden];
        let result = gate_up.reused()?.with_amax(prepared.quantized.is_some())?;
        let launch = |gradient: &Buffer, weight: &Buffer, scaling: Option<Scaling<'_>>| {
            let (gate_up, out) = (&gate_up.buffer, &result.buffer);
            self.0.with_gradient_term(&prepared, |term| {
                result.launch(GatedMatmulBackward {
                    gating: self.1,
                    shape,
                    gradient,
                    weight,
                    gate_up,
                    out,
                    scaling,
                    term,
                })
            })
        };
        if let Some((gradient, amax)) = prepared.quantized.as_ref().zip(result.amax.as_ref()) {
            let weight = weight.hold_fp8()?.transposed()?;
            let scaling =
                Scaling { left: &gradient.scale, weight: &weight.scale, amax, quantized: None };
            launch(gradient.rows()?.buffer, weight.columns()?.buffer, Some(scaling))?;
        } else {
            launch(&gradient.buffer, &*weight.hold()?, None)?;
        }
        Ok(result)
    }
}

impl Op for DownProjection {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn forward(&self, mut inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let shrunk = self.0.take_shrunk(&mut inputs);
        inputs.remove(GATE_UP);
        self.0.multiply(&inputs, shrunk.as_ref())
    }

    fn saves(&self, needs: &[bool]) -> Vec<Slot> {
        let mut slots = self.0.saves(needs);
        slots.extend(needs[GATE_UP].then_some(Slot::Input(GATE_UP)));
        slots
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = pass.take_gradient()?;
        let prepared = self.0.train(pass, &gradient, pass.needs(GATE_UP))?;
        // The weight's job may make the activation again. After it, the gates and ups are free to
        // be overwritten.
        pass.run_jobs_unless_deferred()?;
        if pass.needs(GATE_UP) {
            let gate_up = pass.take(Slot::Input(GATE_UP))?.read()?;
            pass.give(GATE_UP, self.gate_up_gradient(&gradient, prepared, gate_up)?)?;
        }
        if pass.needs(RESIDUAL) { pass.give(RESIDUAL, gradient) } else { Ok(()) }
    }
}
