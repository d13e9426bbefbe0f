//! The two FP8 layers around SwiGLU or GeGLU, without biases or adapters.
//!
//! Their products quantize the wide tensors themselves, so neither the activation nor the gradient
//! of the gates and ups exists in floats. The activation is not saved: backward makes it again.
//!
//! The tape carries gradients only in floats, so the second op does the backward of both layers.
//! The first is an op of its own so that a replay of the gates and ups stops there.

use paceline_device::kernel::{
    GatedMatmul, GatedMatmulBackward, Gating, Matmul, QuantizedOutput, RemadeActivation, Scaling,
};

use super::fp8_product::{Fp8Input, fp8_product, with_saved};
use crate::tensor::tape::{Backward, Call, Op, Slot, unpack};
use crate::tensor::{Layouts, Quantized};
use crate::{DType, Error, Parameter, Result, Tensor};

// The second op's inputs. Those from `ACTIVATION` on are the first one's outputs. Any residual is last.
const X: usize = 0;
const ACTIVATION: usize = 1;
const SCALE: usize = 2;
const AMAX: usize = 3;
const GATE_UP: usize = 4;
const SAVED_X: [usize; 2] = [5, 6];

/// What the first layer has made, on its way to the second.
pub(crate) struct Fp8Gated {
    first: GateUp,
    tensors: Vec<Tensor>,
}

impl Fp8Gated {
    /// Runs the first layer and SwiGLU. `x` must have the `weight`'s type and width.
    pub fn new(gating: Gating, weight: &Parameter, x: Tensor) -> Result<Self> {
        let trains = weight.is_trainable();
        let saves_fp8 = trains && Fp8Input::is_kept(&x);
        let first = GateUp { gating, weight: weight.clone(), trains, saves_fp8 };
        let outputs = Call::new(first.clone()).using([weight]).run(vec![x.clone()])?;
        let tensors = [x].into_iter().chain(outputs.into_iter().map(Tensor::untracked)).collect();
        Ok(Self { first, tensors })
    }

    /// The first layer's input.
    pub fn input(&self) -> &Tensor {
        &self.tensors[X]
    }

    /// Runs the second layer. `residual` must have the output's type and shape.
    pub fn project(self, weight: &Parameter, residual: Option<Tensor>) -> Result<Tensor> {
        let Self { first, mut tensors } = self;
        if 2 * weight.shape()[1] != first.weight.shape()[0] {
            let reason = format!("{weight:?} does not fit the gates and ups of {:?}", first.weight);
            return Err(Error::invalid("linear", reason));
        }
        let (used, residual_input) = ([first.weight.clone(), weight.clone()], tensors.len());
        let (weight, trains) = (weight.clone(), weight.is_trainable());
        tensors.extend(residual);
        Call::new(Down { first, weight, trains, residual_input }).using(&used).run_one(tensors)
    }
}

#[derive(Clone)]
struct GateUp {
    gating: Gating,
    weight: Parameter,
    trains: bool,
    /// Whether its outputs end with its input in FP8, for backward.
    saves_fp8: bool,
}

impl GateUp {
    /// `[tokens, width, hidden]`.
    fn shape(&self, tokens: usize) -> [usize; 3] {
        [tokens, self.weight.shape()[0] / 2, self.weight.shape()[1]]
    }
}

impl Op for GateUp {
    fn name(&self) -> &str {
        "linear"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [x] = unpack(self, inputs)?;
        let (device, shape @ [tokens, width, _]) = (&x.device(), self.shape(x.matrix()[0]));
        let (weight, rows) = (self.weight.hold_fp8()?, Layouts { rows: true, columns: false });
        let (gate_up, amax) =
            (x.sibling(&x.shape_ending(2 * width))?, Tensor::empty(device, DType::F32, &[])?);
        let input = Quantized::new(&x, DType::F8E4M3, Layouts { columns: self.saves_fp8, ..rows })?;
        let activation = Quantized::empty(device, [tokens, width], DType::F8E4M3, rows)?;
        x.launch(GatedMatmul {
            gating: self.gating,
            shape,
            input: input.rows()?.buffer,
            weight: weight.rows()?.buffer,
            gate_up: &gate_up.buffer,
            out: &x.sibling(&[tokens, width])?.buffer,
            scaling: Some(Scaling {
                left: &input.scale,
                weight: &weight.scale,
                amax: &amax.buffer,
                quantized: Some(output(&activation, None)),
            }),
            term: None,
        })?;
        let scalars = [Tensor::from_buffer(activation.scale, &[]), amax];
        Ok(activation.rows.into_iter().chain(scalars).chain(with_saved(gate_up, input)).collect())
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    fn backward(&self, _: &mut Backward<'_>) -> Result<()> {
        Err(Error::invalid(self.name(), "gets its gradient from the layer after it"))
    }
}

fn output<'a>(out: &'a Quantized, activation: Option<RemadeActivation<'a>>) -> QuantizedOutput<'a> {
    let [rows, columns] = [&out.rows, &out.columns].map(|it| it.as_ref().map(Tensor::buffer));
    QuantizedOutput { out: rows, transposed: columns, scale: &out.scale, activation }
}

struct Down {
    first: GateUp,
    weight: Parameter,
    trains: bool,
    residual_input: usize,
}

impl Down {
    /// Whether more than the residual needs a gradient.
    fn has_backward(&self, x_needs_gradient: bool) -> bool {
        x_needs_gradient || self.trains || self.first.trains
    }

    /// The gradient of the gates and ups, from the output's. It leaves this layer's weight job.
    fn gate_up_gradient(&self, pass: &mut Backward<'_>, gradient: &Tensor) -> Result<Quantized> {
        let (device, [tokens, hidden]) = (&gradient.device(), gradient.matrix());
        let width = self.weight.shape()[1];
        let mut take = |input| pass.take(Slot::Input(input))?.read();
        let (gate_up, amax, scale) = (take(GATE_UP)?, take(AMAX)?, take(SCALE)?.buffer);
        let layouts = Layouts { rows: true, columns: self.trains };
        let mut gradient = Quantized::new(gradient, DType::F8E5M2, layouts)?;
        let layouts =
            Layouts { rows: pass.needs(X) || !self.first.trains, columns: self.first.trains };
        let result = Quantized::empty(device, [tokens, 2 * width], DType::F8E5M2, layouts)?;
        let layouts = Layouts { rows: false, columns: self.trains };
        let activation = Quantized {
            scale,
            ..Quantized::empty(device, [tokens, width], DType::F8E4M3, layouts)?
        };
        let remade = activation.columns.as_ref().map(Tensor::buffer);
        let remade = remade.map(|transposed| RemadeActivation { amax: &amax.buffer, transposed });
        let weight = self.weight.hold_fp8()?.transposed()?;
        gate_up.launch(GatedMatmulBackward {
            gating: self.first.gating,
            shape: [tokens, width, hidden],
            gradient: gradient.rows()?.buffer,
            weight: weight.columns()?.buffer,
            gate_up: &gate_up.buffer,
            out: &gate_up.reused()?.buffer,
            scaling: Some(Scaling {
                left: &gradient.scale,
                weight: &weight.scale,
                amax: &device.0.allocate(DType::F32, 1)?,
                quantized: Some(output(&result, remade)),
            }),
            term: None,
        })?;
        if let Some(columns) = gradient.take_columns() {
            Fp8Input::Quantized(activation).defer_training(pass, &self.weight, columns, tokens);
        }
        Ok(result)
    }

    /// The backward of the first layer, whose output's gradient is `wide`.
    fn first_backward(
        &self,
        pass: &mut Backward<'_>,
        mut wide: Quantized,
        tokens: usize,
    ) -> Result<()> {
        let GateUp { weight, saves_fp8, .. } = &self.first;
        if let Some(columns) = wide.take_columns() {
            let float = (!saves_fp8).then(|| pass.take(Slot::Input(X))).transpose()?;
            let x = Fp8Input::take(pass, float, SAVED_X.map(Slot::Input))?;
            x.defer_training(pass, weight, columns, tokens);
        }
        if !pass.needs(X) {
            return Ok(());
        }
        let out = Tensor::empty(weight.device(), weight.dtype(), &pass.input_shape(X))?;
        let shape = [tokens, weight.shape()[1], weight.shape()[0]];
        let weight = weight.hold_fp8()?.transposed()?;
        fp8_product(Matmul::new(shape, wide.rows()?, weight.columns()?, &out.buffer), None)?;
        pass.give(X, out)
    }
}

impl Op for Down {
    fn name(&self) -> &str {
        "linear"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (x, [hidden, width]) = (&inputs[X], [0, 1].map(|axis| self.weight.shape()[axis]));
        let (rows, scale) = (Some(inputs[ACTIVATION].clone()), inputs[SCALE].buffer.clone());
        let activation = Quantized { rows, columns: None, scale };
        let (weight, out) = (self.weight.hold_fp8()?, x.sibling(&x.shape_ending(hidden))?);
        let shape = [x.matrix()[0], hidden, width];
        let product = Matmul::new(shape, activation.rows()?, weight.rows()?, &out.buffer);
        let addend = inputs.get(self.residual_input).map(Tensor::buffer);
        fp8_product(Matmul { addend, fast_accumulation: true, ..product }, None)?;
        Ok(vec![out])
    }

    fn saves(&self, needs: &[bool]) -> Vec<Slot> {
        let x: &[usize] = match self.first {
            GateUp { saves_fp8: true, .. } => &SAVED_X,
            GateUp { trains: true, .. } => &[X],
            _ => &[],
        };
        let all = [SCALE, AMAX, GATE_UP].into_iter().chain(x.iter().copied()).map(Slot::Input);
        all.filter(|_| self.has_backward(needs[X])).collect()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = pass.take_gradient()?;
        if self.has_backward(pass.needs(X)) {
            let wide = self.gate_up_gradient(pass, &gradient)?;
            pass.run_jobs_unless_deferred()?;
            self.first_backward(pass, wide, gradient.matrix()[0])?;
        }
        if pass.needs(self.residual_input) {
            pass.give(self.residual_input, gradient)
        } else {
            Ok(())
        }
    }
}
