//! The language model, as mathematics:
//!
//! ```text
//! x = dropout(embedding[ids] + positions)
//! for each block:  x += attention(norm(x));  x += mlp(norm(x))
//! logits = head(norm(x))
//! ```
//!
//! Precision and tensor parallelism come from the `Init`, and fusion and recomputation from the
//! `Context`. The names that `visit` gives are those of the checkpoints.

use paceline::nn::{
    Attention, Dropout, Embedding, FeedForward, Head, Init, Layer, Module, Norm, Residual, Rotary,
    SubLayer, Visitor,
};
use paceline::{Context, Result, Tensor};

use crate::{Architecture, LayerDescription, Tokens};

/// From token ids `[batch, sequence]` to the residual stream `[batch, sequence, hidden]`.
#[derive(Clone)]
pub(crate) struct Input {
    embedding: Embedding,
    positions: Option<Embedding>,
    dropout: Dropout,
}

impl Input {
    pub fn new(init: &mut Init, model: &Architecture, table: Embedding) -> Result<Self> {
        let positions =
            model.learned_positions.map(|rows| Embedding::new(init, rows, model.hidden));
        let embedding = model.padding_row.into_iter().fold(table, Embedding::with_padding_row);
        let dropout = Dropout::new(model.embedding_dropout);
        Ok(Self { embedding, positions: positions.transpose()?, dropout })
    }

    pub fn forward(&self, tokens: Tokens<'_>, context: &mut Context) -> Result<Tensor> {
        let device = self.embedding.weight().device();
        let mut x = self.embedding.forward(&tokens.ids(device)?, context)?;
        if let Some(positions) = &self.positions {
            x = x.add(&positions.forward(&tokens.position_ids(device)?, context)?)?;
        }
        self.dropout.forward(&x, context)
    }
}

impl Module for Input {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("embedding", &mut self.embedding);
        visitor.module("positions", &mut self.positions);
    }
}

/// One layer of the model.
#[derive(Clone)]
pub(crate) struct Block {
    attention: SubLayer<Attention>,
    mlp: SubLayer<FeedForward>,
}

impl Block {
    pub fn new(
        init: &mut Init,
        model: &Architecture,
        layer: &LayerDescription,
        rotary: Option<Rotary>,
    ) -> Result<Self> {
        let mut attention = layer.attention.clone();
        attention.rotary = rotary;
        let attention = SubLayer::new(norm(init, model)?, Attention::new(init, &attention)?);
        let mlp = SubLayer::new(norm(init, model)?, FeedForward::new(init, &layer.mlp)?);
        Ok(Self { attention: attention.dropout(layer.dropout), mlp: mlp.dropout(layer.dropout) })
    }

    pub fn forward(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        let h = self.attention.add_to(Residual::new(x), context)?;
        self.mlp.add_to(h, context)?.into_tensor()
    }
}

impl Module for Block {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.attention.visit_as("attention", visitor);
        self.mlp.visit_as("mlp", visitor);
    }
}

/// From the residual stream to the vocabulary.
#[derive(Clone)]
pub(crate) struct Output {
    norm: Norm,
    pub head: Head,
    tied: bool,
}

impl Output {
    /// `head` makes the head, which is on the embedding's weights if the model is tied.
    pub fn new(
        init: &mut Init,
        model: &Architecture,
        head: impl FnOnce() -> Result<Head>,
    ) -> Result<Self> {
        Ok(Self { norm: norm(init, model)?, head: head()?, tied: model.tied })
    }

    /// The last hidden states, which the head maps to logits.
    pub fn forward(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.norm.forward(x, context)
    }
}

impl Module for Output {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("final_norm", &mut self.norm);
        visitor.module(if self.tied { "embedding" } else { "head" }, &mut self.head);
    }
}

fn norm(init: &mut Init, model: &Architecture) -> Result<Norm> {
    Norm::new(init, model.norm, model.hidden, model.norm_epsilon)
}
