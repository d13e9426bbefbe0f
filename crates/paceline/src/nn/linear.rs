//! The linear layer: whole, or split over tensor ranks by its outputs or its inputs.

use std::ops::Range;

use paceline_device::kernel::{Gating, Matmul};

use super::lora::Adapter;
use super::{Init, Module, Start, Visitor};
use crate::ops::{Fp8Gated, Gated, Project, TensorSplit, expect_tokens_of};
use crate::parameter::Placement;
use crate::{Context, Fp8Tensor, Parameter, Result, Tensor};

/// `y = x W^T + b` over the last axis, with `W` of shape `[outputs, inputs]`.
///
/// Made with [`Init::fp8`], it is an FP8 layer. Any shape works: what is no multiple of 16 is padded.
/// [`Module::add_adapters`] gives it a LoRA adapter.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Parameter,
    bias: Option<Parameter>,
    adapter: Option<Adapter>,
    role: Role,
}

#[derive(Clone, Debug)]
enum Role {
    Whole,
    Column(TensorSplit),
    Row(TensorSplit),
}

/// Which outputs of a column-parallel layer one rank computes; the fields are [`Placement`]'s.
pub(super) struct OutputRows {
    pub sections: Vec<usize>,
    pub rows: Vec<Range<usize>>,
    pub owned_rows: usize,
    pub partial: Option<Range<usize>>,
}

impl OutputRows {
    /// `share` of each of `sections` equal sections that lie one after the other.
    pub fn of_sections(sections: usize, section: usize, share: Range<usize>) -> Self {
        // An overflow saturates, and then no memory can hold the layer.
        let row =
            |index: usize, within: usize| index.saturating_mul(section).saturating_add(within);
        let rows = (0..sections).map(|index| row(index, share.start)..row(index, share.end));
        Self {
            sections: vec![section; sections],
            rows: rows.collect(),
            owned_rows: sections.saturating_mul(share.len()),
            partial: None,
        }
    }

    /// The `rank`th of `ranks` equal shares of each of the `sections`.
    pub fn even_shares(sections: &[usize], rank: usize, ranks: usize) -> Self {
        let share = |end: &mut usize, &len: &usize| {
            let first = std::mem::replace(end, *end + len) + rank * (len / ranks);
            Some(first..first + len / ranks)
        };
        Self {
            sections: sections.to_vec(),
            rows: sections.iter().scan(0, share).collect(),
            owned_rows: sections.iter().sum::<usize>() / ranks,
            partial: None,
        }
    }

    /// Of a parameter with a row of `row_shape` for each output.
    pub fn placement(&self, row_shape: &[usize]) -> Placement {
        let Self { sections, rows, owned_rows, partial } = self;
        let all = sections.iter().copied().fold(0, usize::saturating_add);
        Placement {
            sections: sections.clone(),
            rows: rows.clone(),
            owned_rows: *owned_rows,
            partial: partial.clone(),
            ..Placement::whole(&[&[all], row_shape].concat())
        }
    }
}

impl Linear {
    /// A layer with a bias. Under tensor parallelism each rank holds all of it.
    pub fn new(init: &mut Init, inputs: usize, outputs: usize) -> Result<Self> {
        let placements = [init.whole(&[outputs, inputs]), init.whole(&[outputs])];
        Self::placed(init, placements, Role::Whole)
    }

    /// A layer of which each tensor rank computes a share of the outputs, for a
    /// [`Self::row`] layer to take. Without tensor parallelism it is [`Self::new`].
    pub fn column(init: &mut Init, inputs: usize, outputs: usize) -> Result<Self> {
        let share = init.share("linear", outputs, "outputs")?;
        Self::computing(init, inputs, &OutputRows::of_sections(1, outputs, share))
    }

    /// A layer of which each tensor rank takes a share of the inputs. All get the whole
    /// output. Without tensor parallelism it is [`Self::new`].
    pub fn row(init: &mut Init, inputs: usize, outputs: usize) -> Result<Self> {
        let columns = init.share("linear", inputs, "inputs")?;
        let placements = [
            Placement { columns, ..Placement::whole(&[outputs, inputs]) },
            init.replicated(&[outputs], false),
        ];
        let role = init.split.clone().map_or(Role::Whole, Role::Row);
        Self::placed(init, placements, role)
    }

    /// The same layer without its bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        self.biased(false)
    }

    /// `[outputs, inputs]`, or this rank's share of that.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// `[outputs]`, or this rank's share of that.
    pub fn bias(&self) -> Option<&Parameter> {
        self.bias.as_ref()
    }

    /// Sets the weight to the values of an FP8 tensor. For floats, use [`Parameter::set`].
    pub fn set_weight_fp8(&self, weight: &Fp8Tensor) -> Result<()> {
        self.weight.set(&weight.to_tensor()?)
    }

    pub(super) fn computing(init: &mut Init, inputs: usize, outputs: &OutputRows) -> Result<Self> {
        let placements = [outputs.placement(&[inputs]), outputs.placement(&[])];
        let role = init.split.clone().map_or(Role::Whole, Role::Column);
        Self::placed(init, placements, role)
    }

    /// A layer without a bias on another layer's `[outputs, inputs]` weight, split by its rows.
    pub(super) fn sharing(weight: Parameter, split: Option<TensorSplit>) -> Self {
        Self { weight, bias: None, adapter: None, role: split.map_or(Role::Whole, Role::Column) }
    }

    pub(super) fn biased(self, bias: bool) -> Self {
        Self { bias: self.bias.filter(|_| bias), ..self }
    }

    fn placed(init: &mut Init, [weight, bias]: [Placement; 2], role: Role) -> Result<Self> {
        let start = Start::Uniform((weight.row_len().max(1) as f32).sqrt().recip());
        Ok(Self {
            weight: init.make(weight, start, init.fp8)?,
            bias: Some(init.make(bias, start, false)?),
            adapter: None,
            role,
        })
    }

    /// Whether [`Self::project`] can add `residual` within its product of `x`.
    pub(super) fn takes_residual(&self, x: &Tensor, residual: &Tensor) -> bool {
        matches!(self.role, Role::Whole)
            && residual.shape() == x.shape_ending(self.weight.shape()[0])
            && residual.dtype() == self.weight.dtype()
            && residual.device() == *self.weight.device()
    }

    /// Advances the stream if the adapter has dropout, so that each call has masks of its own. The
    /// product itself only reads the stream, since a [`Branch`](super::Branch) runs it later.
    pub(super) fn renew_masks(&self, context: &mut Context) {
        if self.has_dropout() {
            context.advance();
        }
    }

    pub(super) fn has_dropout(&self) -> bool {
        self.adapter.as_ref().is_some_and(Adapter::has_dropout)
    }

    pub(super) fn project(
        &self,
        x: Tensor,
        residual: Option<Tensor>,
        context: &Context,
    ) -> Result<Tensor> {
        self.project_entered(self.enter(x, context)?, residual, context)
    }

    /// [`Self::project`] of what [`Self::enter`] gave, which layers that are split alike can share.
    pub(super) fn project_entered(
        &self,
        x: Tensor,
        residual: Option<Tensor>,
        context: &Context,
    ) -> Result<Tensor> {
        self.leave(self.op(&x, context).run(x, residual)?, context)
    }

    /// Whether this layer and `second` can take the SwiGLU between them into their products.
    pub(super) fn gates_in_products(&self, second: &Self) -> bool {
        // A mask lies between the two parts of the activation's gradient.
        if second.has_dropout() {
            return false;
        }
        let (first, second) = (&self.weight, &second.weight);
        let alike = first.is_fp8() == second.is_fp8() && first.dtype() == second.dtype();
        let mut lengths = first.shape().iter().chain(second.shape());
        let unpadded = lengths.all(|len| len.is_multiple_of(Matmul::FP8_MULTIPLE));
        self.bias.is_none() && alike && (unpadded || !first.is_fp8())
    }

    /// [`Self::project`] and SwiGLU, where [`Self::gates_in_products`] holds.
    pub(super) fn gate(&self, gating: Gating, x: Tensor, context: &Context) -> Result<Gated> {
        let x = self.enter(x, context)?;
        Gated::new(gating, self.op(&x, context), x, context.recompute.activation)
    }

    /// [`Self::project`] of what [`Self::gate`] made.
    pub(super) fn project_gated(
        &self,
        gated: Gated,
        residual: Option<Tensor>,
        context: &Context,
    ) -> Result<Tensor> {
        self.weight.expect_input("linear", &gated.activation)?;
        let op = self.op(&gated.activation, context);
        self.leave(gated.project(op, residual)?, context)
    }

    /// Whether their products can also quantize what lies between them.
    pub(super) fn gates_in_fp8(&self, second: &Self) -> bool {
        let is_plain = |layer: &Self| layer.bias.is_none() && layer.adapter.is_none();
        self.gates_in_products(second) && self.weight.is_fp8() && is_plain(self) && is_plain(second)
    }

    /// [`Self::gate`], where [`Self::gates_in_fp8`] holds.
    pub(super) fn gate_fp8(
        &self,
        gating: Gating,
        x: Tensor,
        context: &Context,
    ) -> Result<Fp8Gated> {
        Fp8Gated::new(gating, &self.weight, self.enter(x, context)?)
    }

    /// [`Self::project`] of what [`Self::gate_fp8`] made.
    pub(super) fn project_fp8(
        &self,
        gated: Fp8Gated,
        residual: Option<Tensor>,
        context: &Context,
    ) -> Result<Tensor> {
        self.leave(gated.project(&self.weight, residual)?, context)
    }

    /// `x` as this rank's product takes it.
    pub(super) fn enter(&self, x: Tensor, context: &Context) -> Result<Tensor> {
        self.weight.expect_input("linear", &x)?;
        let input = x.to_dtype(self.weight.dtype())?;
        drop(x);
        match &self.role {
            Role::Whole => {
                expect_tokens_of("linear", &self.weight, &input, context).map(|()| input)
            }
            Role::Column(split) => split.enter(input, context),
            Role::Row(_) => Ok(input),
        }
    }

    fn op(&self, x: &Tensor, context: &Context) -> Project {
        let adds_bias = !matches!(&self.role, Role::Row(split) if split.group.rank() != 0);
        let adapter = self.adapter.as_ref().map(|adapter| adapter.op(x, context));
        Project::new(&self.weight, self.bias.as_ref(), adds_bias, adapter, x)
    }

    /// The layer's output, from this rank's product.
    fn leave(&self, product: Tensor, context: &Context) -> Result<Tensor> {
        match &self.role {
            Role::Row(split) => split.leave(product, context),
            Role::Whole | Role::Column(_) => Ok(product),
        }
    }
}

impl Module for Linear {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.parameter("weight", &mut self.weight);
        self.bias.iter_mut().for_each(|bias| visitor.parameter("bias", bias));
        visitor.adapter(&self.weight, &mut self.adapter);
    }
}
