//! The two layers whose size is the vocabulary's, split by it under tensor parallelism.

use super::{Init, Layer, Linear, Module, Start, Visitor};
use crate::ops::{HeadLoss, Lookup, TensorSplit};
use crate::parameter::Placement;
use crate::tape::Call;
use crate::{Context, Error, Parameter, Result, Tensor};

/// Maps `i32` ids `[..]` to their rows `[.., width]` of a table.
///
/// Tensor ranks hold shares of the rows that differ by at most one, so any vocabulary works and no
/// padding row exists that could take probability.
#[derive(Clone, Debug)]
pub struct Embedding {
    weight: Parameter,
    split: Option<TensorSplit>,
    padding_row: Option<usize>,
}

impl Embedding {
    /// A table of `vocabulary` standard normal rows.
    pub fn new(init: &mut Init, vocabulary: usize, width: usize) -> Result<Self> {
        let rows = init.share("embedding", vocabulary, "rows")?;
        let placement = Placement {
            owned_rows: rows.len(),
            rows: vec![rows],
            ..Placement::whole(&[vocabulary, width])
        };
        let weight = init.make(placement, Start::Normal(1.0), false)?;
        Ok(Self { weight, split: init.split.clone(), padding_row: None })
    }

    /// The same layer, in which looking `row` up sends it no gradient, as with PyTorch's
    /// `padding_idx`.
    #[must_use]
    pub fn with_padding_row(self, row: usize) -> Self {
        Self { padding_row: Some(row), ..self }
    }

    /// `[vocabulary, width]`, or this rank's rows of that.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }

    /// A linear layer from `width` to the vocabulary, on the same weights. Under tensor parallelism
    /// it is a [column](Linear::column) layer, whose output is only this rank's share of the logits.
    pub fn tied_linear(&self) -> Linear {
        Linear::sharing(self.weight.clone(), self.split.clone())
    }

    fn vocabulary(&self) -> i64 {
        self.weight.placement().shape[0] as i64
    }
}

impl Module for Embedding {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.parameter("weight", &mut self.weight);
    }
}

impl Layer for Embedding {
    fn forward(&self, ids: &Tensor, context: &mut Context) -> Result<Tensor> {
        let vocabulary = self.vocabulary();
        if let Some(row) = self.padding_row.filter(|&row| row as u64 >= vocabulary as u64) {
            let reason = format!("the padding row {row} is not among its {vocabulary} rows");
            return Err(Error::invalid("embedding", reason));
        }
        ids.expect_on("embedding", self.weight.device())?;
        ids.expect_ids_within("embedding", 0..=vocabulary - 1)?;
        let rows = Call::new(Lookup { table: self.weight.clone(), padding_row: self.padding_row })
            .using([&self.weight])
            .run_one(vec![ids.clone()])?;
        match &self.split {
            Some(split) => split.leave(rows, context),
            None => Ok(rows),
        }
    }
}

/// A language model's head with its loss, which never holds all logits.
#[derive(Clone, Debug)]
pub struct Head(Embedding);

impl Head {
    /// A head with weights of its own.
    pub fn new(init: &mut Init, vocabulary: usize, width: usize) -> Result<Self> {
        Embedding::new(init, vocabulary, width).map(Self)
    }

    /// A head on the [twin](Parameter::twin) of an embedding's weights.
    pub fn tied(embedding: &Embedding) -> Self {
        Self(Embedding { weight: embedding.weight.twin(), ..embedding.clone() })
    }

    /// `[vocabulary, width]`, or this rank's rows of that.
    pub fn weight(&self) -> &Parameter {
        &self.0.weight
    }

    /// This rank's logits.
    pub fn logits(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.0.tied_linear().forward(x, context)
    }

    /// The sum of the losses of all tokens whose target is not negative.
    ///
    /// The weights get their gradient here, and not in backward, which must start at the result.
    /// All gradients are those of `gradient_scale` times the result.
    pub fn loss(
        &self,
        x: Tensor,
        targets: &Tensor,
        gradient_scale: f32,
        context: &Context,
    ) -> Result<Tensor> {
        let Embedding { weight, split, .. } = &self.0;
        weight.expect_input("head", &x)?;
        targets.expect_ids_within("head", i64::MIN..=self.0.vocabulary() - 1)?;
        let x = match split {
            Some(split) => split.enter(x, context)?,
            None => x,
        };
        if x.matrix()[0] != targets.len() {
            return Err(Error::invalid(
                "head",
                format!("{x:?} does not fit the targets {targets:?}"),
            ));
        }
        HeadLoss::run(
            weight,
            split.as_ref().map(|split| split.group.clone()),
            x,
            targets.clone(),
            gradient_scale,
        )
    }
}
