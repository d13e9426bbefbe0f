//! The linear layer's three products, in floats or in FP8.

use paceline_device::Buffer;
use paceline_device::kernel::{LowRankTerm, Matmul, Operand, Quantize};

use super::fp8_product::{Fp8Input, fp8_product, with_saved};
use super::lora::{LowRank, Shrunk, launch_with_term};
use crate::tensor::tape::{Backward, Call, Op, Saved, Slot};
use crate::tensor::{Layouts, Quantized};
use crate::{DType, Parameter, Result, Tensor};

/// `x W^T + bias`, plus an adapter's term, plus a residual if it is given one as a second input.
pub(crate) struct Project {
    weight: Parameter,
    bias: Option<Parameter>,
    /// Of the ranks whose outputs are summed, only one adds the bias. All get its gradient.
    adds_bias: bool,
    adapter: Option<LowRank>,
    /// Where the adapter's tensors start, which follow all other inputs. The first is `low`.
    low_input: usize,
    fp8: bool,
    trains_weight: bool,
    trains_bias: bool,
    /// Saves the input in FP8, as two more outputs. One that backward has in floats is instead
    /// quantized again then, to the same bits.
    saves_fp8: bool,
}

impl Project {
    /// The op for `x`, which must have the weight's type and width.
    pub fn new(
        weight: &Parameter,
        bias: Option<&Parameter>,
        adds_bias: bool,
        adapter: Option<LowRank>,
        x: &Tensor,
    ) -> Self {
        let (fp8, trains_weight) = (weight.is_fp8(), weight.is_trainable());
        Self {
            weight: weight.clone(),
            bias: bias.cloned(),
            adds_bias,
            adapter,
            low_input: 0,
            fp8,
            trains_weight,
            trains_bias: bias.is_some_and(Parameter::is_trainable),
            saves_fp8: fp8 && trains_weight && Fp8Input::is_kept(x),
        }
    }

    /// `residual` must have the output's type and shape.
    pub fn run(self, x: Tensor, residual: Option<Tensor>) -> Result<Tensor> {
        Ok(self.run_as(|op| op, [x].into_iter().chain(residual).collect())?.swap_remove(0))
    }

    /// Runs an op that `wrap` builds around this one. The first of its `inputs` is `x`.
    pub(super) fn run_as<Outer: Op>(
        self,
        wrap: impl FnOnce(Self) -> Outer,
        mut inputs: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let low_input = inputs.len();
        let mut used: Vec<_> = self.bias.iter().chain([&self.weight]).cloned().collect();
        if let Some(adapter) = &self.adapter {
            used.extend(adapter.parameters());
            inputs.extend(adapter.shrink(&inputs[0], self.fp8 && !self.saves_fp8)?);
        }
        Call::new(wrap(Self { low_input, ..self })).using(&used).run(inputs)
    }

    pub(super) fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// Takes the adapter's tensors from the end of the op's `inputs`.
    pub(super) fn take_shrunk(&self, inputs: &mut Vec<Tensor>) -> Option<Shrunk> {
        Shrunk::new(inputs.split_off(self.low_input))
    }

    /// The input as the FP8 product takes it, and as backward does if that is saved.
    pub(super) fn quantize(&self, x: &Tensor, shrunk: Option<&Shrunk>) -> Result<Quantized> {
        match shrunk.and_then(|shrunk| shrunk.quantized.clone()) {
            Some(quantized) => Ok(quantized),
            None => {
                Quantized::new(x, DType::F8E4M3, Layouts { rows: true, columns: self.saves_fp8 })
            }
        }
    }

    /// Shows `work` what an adapter adds to the output.
    pub(super) fn with_term(
        &self,
        shrunk: Option<&Shrunk>,
        work: impl FnOnce(Option<LowRankTerm<'_>>) -> Result<()>,
    ) -> Result<()> {
        match self.adapter.as_ref().zip(shrunk) {
            Some((adapter, shrunk)) => adapter.with_term(&shrunk.low, |term| work(Some(term))),
            None => work(None),
        }
    }

    /// Shows `work` what an adapter without dropout adds to the input's gradient.
    pub(super) fn with_gradient_term(
        &self,
        prepared: &Prepared,
        work: impl FnOnce(Option<LowRankTerm<'_>>) -> Result<()>,
    ) -> Result<()> {
        let adapter = self.adapter.as_ref().filter(|adapter| !adapter.has_dropout());
        match adapter.zip(prepared.low_gradient.as_ref()) {
            Some((adapter, low)) => adapter.with_gradient_term(low, |term| work(Some(term))),
            None => work(None),
        }
    }

    /// The part of backward that concerns the parameters. The input's gradient may be `wanted`.
    pub(super) fn train(
        &self,
        pass: &mut Backward<'_>,
        gradient: &Tensor,
        wanted: bool,
    ) -> Result<Prepared> {
        if let Some(bias) = self.bias.as_ref().filter(|_| self.trains_bias) {
            bias.add_gradient(&gradient.buffer)?;
        }
        let x = self.saves_input().then(|| pass.take(Slot::Input(0))).transpose()?;
        let mut prepared = self.prepare(pass, gradient, wanted)?;
        let adapter = self.adapter.as_ref().filter(|adapter| adapter.trains_a);
        if let (Some(adapter), Some(low), Some(x)) = (adapter, &prepared.low_gradient, &x) {
            adapter.train_a(low, &x.clone().read()?)?;
        }
        let x = x.filter(|_| self.trains_weight && !self.saves_fp8);
        match &mut prepared.quantized {
            Some(quantized) => {
                if let Some(columns) = quantized.take_columns() {
                    let x = Fp8Input::take(pass, x, [Slot::Output(1), Slot::Output(2)])?;
                    x.defer_training(pass, &self.weight, columns, gradient.matrix()[0]);
                }
            }
            None => x.into_iter().for_each(|x| self.train_float(pass, gradient, x)),
        }
        prepared.quantized.take_if(|_| !wanted);
        Ok(prepared)
    }

    /// Quantizes the output's gradient and takes it through the adapter's `B`, in one pass.
    fn prepare(
        &self,
        pass: &mut Backward<'_>,
        gradient: &Tensor,
        wanted: bool,
    ) -> Result<Prepared> {
        let saves_low = self.adapter.as_ref().is_some_and(|adapter| adapter.trains_b);
        let low = saves_low.then(|| pass.take(Slot::Input(self.low_input))?.read()).transpose()?;
        let launch = |quantize: Option<Quantize<'_>>| match &self.adapter {
            Some(adapter) => adapter.train_b(gradient, low.as_ref(), quantize).map(Some),
            None => quantize.map_or(Ok(()), |quantize| gradient.launch(quantize)).map(|()| None),
        };
        if !self.fp8 || !wanted && !self.trains_weight {
            return Ok(Prepared { quantized: None, low_gradient: launch(None)? });
        }
        let layouts = Layouts { rows: wanted, columns: self.trains_weight };
        let quantized =
            Quantized::empty(&gradient.device(), gradient.matrix(), DType::F8E5M2, layouts)?;
        let low_gradient = quantized.refill_in(gradient, |quantize| launch(Some(quantize)))?;
        Ok(Prepared { quantized: Some(quantized), low_gradient })
    }

    /// Whether backward reads `x` as it came.
    fn saves_input(&self) -> bool {
        self.trains_weight && !self.saves_fp8 || self.adapter.as_ref().is_some_and(|it| it.trains_a)
    }

    /// `[outputs, inputs]`.
    fn widths(&self) -> [usize; 2] {
        [self.weight.shape()[0], self.weight.shape()[1]]
    }

    fn input_gradient(&self, gradient: &Tensor, prepared: Prepared) -> Result<Tensor> {
        let ([rows, _], [outputs, inputs]) = (gradient.matrix(), self.widths());
        let (shape, out) =
            ([rows, inputs, outputs], gradient.sibling(&gradient.shape_ending(inputs))?);
        self.with_gradient_term(&prepared, |term| {
            if let Some(gradient) = &prepared.quantized {
                let weight = self.weight.hold_fp8()?.transposed()?;
                let product = Matmul::new(shape, gradient.rows()?, weight.columns()?, &out.buffer);
                return fp8_product(product, term);
            }
            let weight = self.weight.hold()?;
            let (left, right) =
                (Operand::inner(&gradient.buffer, outputs), Operand::outer(&weight, inputs));
            launch_with_term(Matmul::new(shape, left, right, &out.buffer), term)
        })?;
        match self.adapter.as_ref().zip(prepared.low_gradient) {
            Some((adapter, low_gradient)) => adapter.add_masked_terms(&low_gradient, out),
            None => Ok(out),
        }
    }

    fn train_float(&self, pass: &mut Backward<'_>, gradient: &Tensor, x: Saved) {
        let [rows, outputs] = gradient.matrix();
        let (weight, gradient) = (self.weight.clone(), gradient.clone());
        pass.defer_reading(Some(x.clone()), move || {
            add_weight_gradient(
                &weight,
                Operand::outer(&gradient.buffer, outputs),
                &x.read()?.buffer,
                rows,
            )
        });
    }

    /// The op's outputs, given its inputs before the adapter's: `x`, and perhaps a residual.
    pub(super) fn multiply(
        &self,
        given: &[Tensor],
        shrunk: Option<&Shrunk>,
    ) -> Result<Vec<Tensor>> {
        let (x, residual) = (&given[0], given.get(1).map(Tensor::buffer));
        let ([rows, _], [outputs, inputs]) = (x.matrix(), self.widths());
        let bias =
            self.bias.as_ref().filter(|_| self.adds_bias).map(Parameter::hold).transpose()?;
        let out = Tensor::empty(self.weight.device(), x.dtype(), &x.shape_ending(outputs))?;
        let product = |left, right| Matmul {
            bias: bias.as_deref(),
            addend: residual,
            fast_accumulation: self.fp8,
            ..Matmul::new([rows, outputs, inputs], left, right, &out.buffer)
        };
        if !self.fp8 {
            let weight = self.weight.hold()?;
            let product =
                product(Operand::inner(&x.buffer, inputs), Operand::inner(&weight, inputs));
            self.with_term(shrunk, |term| launch_with_term(product, term))?;
            return Ok(vec![out]);
        }
        let weight = self.weight.hold_fp8()?;
        let x = self.quantize(x, shrunk)?;
        self.with_term(shrunk, |term| fp8_product(product(x.rows()?, weight.rows()?), term))?;
        Ok(with_saved(out, x))
    }
}

/// What [`Project::train`] has made of the output's gradient, for the input's gradient.
pub(super) struct Prepared {
    /// As an FP8 layer's product takes it.
    pub quantized: Option<Quantized>,
    /// What [`LowRank::train_b`] returned.
    low_gradient: Option<Tensor>,
}

impl Op for Project {
    fn name(&self) -> &str {
        "linear"
    }

    fn forward(&self, mut inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let shrunk = self.take_shrunk(&mut inputs);
        self.multiply(&inputs, shrunk.as_ref())
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        let slots = [
            (Slot::Input(0), self.saves_input()),
            (Slot::Input(self.low_input), self.adapter.as_ref().is_some_and(|it| it.trains_b)),
            (Slot::Output(1), self.saves_fp8),
            (Slot::Output(2), self.saves_fp8),
        ];
        slots.into_iter().filter_map(|(slot, saved)| saved.then_some(slot)).collect()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = pass.take_gradient()?;
        let prepared = self.train(pass, &gradient, pass.needs(0))?;
        if pass.needs(0) {
            pass.give(0, self.input_gradient(&gradient, prepared)?)?;
        }
        if pass.needs(1) { pass.give(1, gradient) } else { Ok(()) }
    }
}

/// Adds `gradient^T x`, summed over `rows`, straight into the weight's gradient.
pub(super) fn add_weight_gradient(
    weight: &Parameter,
    gradient: Operand<'_>,
    x: &Buffer,
    rows: usize,
) -> Result<()> {
    let (outputs, inputs) = (weight.shape()[0], weight.shape()[1]);
    weight.contribute_product(|out, present| {
        let product =
            Matmul::new([outputs, inputs, rows], gradient, Operand::outer(x, inputs), out);
        out.device().launch(Matmul { addend: present.then_some(out), ..product })
    })
}
