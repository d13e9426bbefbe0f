//! A table of rows, split by them under tensor parallelism.

use super::{Init, Layer, Linear, Module, Start, Visitor};
use crate::ops::{Lookup, TensorSplit};
use crate::parameter::Placement;
use crate::tensor::tape::Call;
use crate::{Context, Error, Parameter, Result, Tensor};

/// Maps `i32` ids `[..]` to their rows `[.., width]` of a table.
///
/// Tensor ranks hold shares of the rows that differ by at most one, so any vocabulary works and no
/// padding row exists that could take probability.
#[derive(Clone, Debug)]
pub struct Embedding {
    pub(super) weight: Parameter,
    pub(super) split: Option<TensorSplit>,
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
    /// A [`Head`](super::Head) computes the loss from those shares.
    pub fn tied_linear(&self) -> Linear {
        Linear::sharing(self.weight.clone(), self.split.clone())
    }

    pub(super) fn vocabulary(&self) -> i64 {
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
