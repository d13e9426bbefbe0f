//! The language model, as mathematics:
//!
//! ```text
//! x = dropout(embedding[ids] + positions)
//! for each block:  x += mixer(norm(x));  x += mlp(norm(x))
//! logits = head(norm(x))
//! ```
//!
//! Some models have norms after the branches, or constant factors on embeddings, branches and logits.
//! Precision and tensor parallelism come from the `Init`, and fusion and recomputation from the
//! `Context`. The names that `visit` gives are those of the checkpoints.

use paceline::nn::{
    Attention, DeltaNet, Dropout, Embedding, Experts, FeedForward, Head, Init, Layer, Module, Norm,
    Residual, Rotary, SubLayer, Visitor,
};
use paceline::{Context, DType, Result, Tensor};

use crate::{Architecture, LayerDescription, Mixer, Mlps, NormPlacement, Tokens};

/// From token ids `[batch, sequence]` to the residual stream `[batch, sequence, hidden]`.
#[derive(Clone)]
pub(crate) struct Input {
    embedding: Embedding,
    multiplier: f32,
    positions: Option<Embedding>,
    dropout: Dropout,
}

impl Input {
    pub fn new(init: &mut Init, model: &Architecture, table: Embedding) -> Result<Self> {
        let positions =
            model.learned_positions.map(|rows| Embedding::new(init, rows, model.hidden));
        let embedding = model.padding_row.into_iter().fold(table, Embedding::with_padding_row);
        let dropout = Dropout::new(model.embedding_dropout);
        // Gemma was trained with its multiplier in the type of the embeddings.
        let multiplier = match embedding.weight().dtype() {
            DType::BF16 => half::bf16::from_f32(model.multipliers.embedding).to_f32(),
            _ => model.multipliers.embedding,
        };
        Ok(Self { embedding, multiplier, positions: positions.transpose()?, dropout })
    }

    pub fn forward(&self, tokens: Tokens<'_>, context: &mut Context) -> Result<Tensor> {
        let device = self.embedding.weight().device();
        let mut x = scaled(
            self.embedding.forward(&tokens.ids(device, context)?, context)?,
            self.multiplier,
        )?;
        if let Some(positions) = &self.positions {
            x = x.add(&positions.forward(&tokens.position_ids(device, context)?, context)?)?;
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
    mixer_name: &'static str,
    mixer: SubLayer<Box<dyn Layer>>,
    mlp: SubLayer<Box<dyn Layer>>,
}

impl Block {
    pub fn new(
        init: &mut Init,
        model: &Architecture,
        layer: &LayerDescription,
        rotary: Option<Rotary>,
    ) -> Result<Self> {
        let (mixer_name, mixer) = match layer.mixer.clone() {
            Mixer::Attention(mut config) => {
                config.rotary = rotary;
                ("attention", sub_layer(init, model, |init| Attention::new(init, &config))?)
            }
            Mixer::Delta(config) => {
                ("delta", sub_layer(init, model, |init| DeltaNet::new(init, &config))?)
            }
        };
        let mlp = match &layer.mlp {
            Mlps::Dense(config) => sub_layer(init, model, |init| FeedForward::new(init, config))?,
            Mlps::Experts(config) => sub_layer(init, model, |init| Experts::new(init, config))?,
        };
        Ok(Self {
            mixer_name,
            mixer: mixer.dropout(layer.dropout),
            mlp: mlp.dropout(layer.dropout),
        })
    }

    pub fn forward(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        let h = self.mixer.add_to(Residual::new(x), context)?;
        self.mlp.add_to(h, context)?.into_tensor()
    }
}

impl Module for Block {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.mixer.visit_as(self.mixer_name, visitor);
        self.mlp.visit_as("mlp", visitor);
    }
}

/// The `branch`, with the model's norms around it and its multiplier.
fn sub_layer<L: Layer + Clone + 'static>(
    init: &mut Init,
    model: &Architecture,
    branch: impl FnOnce(&mut Init) -> Result<L>,
) -> Result<SubLayer<Box<dyn Layer>>> {
    let unless = |init: &mut Init, only| (model.norm_placement != only).then(|| norm(init, model));
    let before = unless(init, NormPlacement::After).transpose()?;
    let branch: Box<dyn Layer> = match model.multipliers.residual {
        1.0 => Box::new(branch(init)?),
        factor => Box::new(Scaled(branch(init)?, factor)),
    };
    Ok(SubLayer::with_norms(before, branch, unless(init, NormPlacement::Before).transpose()?))
}

/// A layer whose output is multiplied by a constant.
#[derive(Clone)]
struct Scaled<L>(L, f32);

impl<L: Layer + Clone> Module for Scaled<L> {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.0.visit(visitor);
    }
}

impl<L: Layer + Clone> Layer for Scaled<L> {
    fn forward(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.0.forward(x, context)?.scale(self.1)
    }
}

/// From the residual stream to the vocabulary.
#[derive(Clone)]
pub(crate) struct Output {
    norm: Norm,
    pub head: Head,
    tied: bool,
    /// That of the logits. The head is linear, so it goes on the hidden states, which are fewer.
    multiplier: f32,
}

impl Output {
    /// `head` makes the head, which is on the embedding's weights if the model is tied.
    pub fn new(
        init: &mut Init,
        model: &Architecture,
        head: impl FnOnce() -> Result<Head>,
    ) -> Result<Self> {
        let (tied, multiplier) = (model.tied, model.multipliers.logits);
        Ok(Self { norm: norm(init, model)?, head: head()?, tied, multiplier })
    }

    /// The last hidden states, which the head maps to logits.
    pub fn forward(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        scaled(self.norm.forward(x, context)?, self.multiplier)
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

fn scaled(x: Tensor, factor: f32) -> Result<Tensor> {
    if factor == 1.0 { Ok(x) } else { x.scale(factor) }
}
