//! Gated DeltaNet, a kind of linear attention.

use paceline_device::kernel::{ConvolutionInputs, DeltaHeads, Function};

use super::linear::OutputRows;
use super::{Branch, Init, Layer, Linear, Module, Norm, NormKind, Start, Visitor};
use crate::cache::{Extension, LayerState, of_another_model};
use crate::ops::{Convolve, DeltaRule, gate};
use crate::tensor::elements;
use crate::tensor::tape::dropping_if;
use crate::{Context, DType, Error, Parameter, Result, Tensor};

const NAME: &str = "delta net";

/// The shape of a [`DeltaNet`]. Start from [`Self::new`], and set what differs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeltaNetConfig {
    /// The last axis of the input and the output.
    pub width: usize,
    /// Value heads, which each have a state.
    pub value_heads: usize,
    /// Query and key heads, which must divide `value_heads`. By default as many.
    pub key_heads: usize,
    /// Elements in a query or a key: at most 128, as by default.
    pub key_dim: usize,
    /// Elements in a value. By default 128.
    pub value_dim: usize,
    /// The tokens that the convolution spans: at most 8, and by default 4.
    pub taps: usize,
    /// The epsilon of the RMSNorm on each head's output. By default 1e-6.
    pub epsilon: f32,
}

impl DeltaNetConfig {
    /// A layer with that many heads of each kind.
    pub fn new(width: usize, heads: usize) -> Self {
        let (key_dim, value_dim) = (128, 128);
        Self {
            width,
            value_heads: heads,
            key_heads: heads,
            key_dim,
            value_dim,
            taps: 4,
            epsilon: 1e-6,
        }
    }

    /// Whether this many tensor ranks can split it. A rank takes whole key heads.
    pub fn splits_over(&self, ranks: usize) -> bool {
        self.key_heads.is_multiple_of(ranks)
    }

    fn check(&self, ranks: usize) -> Result<()> {
        let Self { value_heads, key_heads, key_dim, value_dim, taps, .. } = *self;
        let (most_keys, most_taps) = (DeltaHeads::MOST_KEY_DIM, ConvolutionInputs::MOST_TAPS);
        let reason = if value_heads == 0
            || value_dim == 0
            || value_heads.checked_rem(key_heads) != Some(0)
        {
            format!("{value_heads} heads of size {value_dim} cannot share {key_heads} key heads")
        } else if u32::try_from(value_heads.saturating_mul(value_dim)).is_err() {
            format!("{value_heads} heads of size {value_dim} are too large")
        } else if !(1..=most_keys).contains(&key_dim) {
            format!("takes keys of 1 to {most_keys} elements, not {key_dim}")
        } else if !(1..=most_taps).contains(&taps) {
            format!("its convolution has 1 to {most_taps} taps, not {taps}")
        } else if !self.splits_over(ranks) {
            format!("{key_heads} key heads cannot be split over tensor = {ranks}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(NAME, reason))
    }
}

/// Gated DeltaNet on `[batch, sequence, width]`, as in Qwen3.5. In place of earlier keys and values
/// each head has a state of fixed size, which decays, and which each token corrects along its key:
///
/// ```text
/// q, k, v = silu(convolution(qkv(x)));  b, a = gates(x)
/// state  *= exp(-exp(A_log) * softplus(a + dt_bias))
/// state  += sigmoid(b) * (v - state k) k^T            q and k have a fixed length
/// y       = out(norm(state q) * silu(output_gate(x)))
/// ```
///
/// The state and the convolution restart with each [document](Context::with_documents). Tensor ranks
/// split it by heads. `gates` never multiplies in FP8.
///
/// ```
/// use paceline::nn::{DeltaNet, DeltaNetConfig, Init, Layer};
/// use paceline::{Context, Device, Tensor};
///
/// let device = Device::cpu()?;
/// let layer = DeltaNet::new(&mut Init::new(&device, 0), &DeltaNetConfig::new(16, 2))?;
/// let y = layer.forward(&Tensor::normal(&device, &[1, 6, 16], 1)?, &mut Context::training(0))?;
/// assert_eq!(y.shape(), [1, 6, 16]);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// This rank's heads, for no tokens.
    heads: DeltaHeads,
    qkv: Linear,
    gates: Linear,
    output_gate: Linear,
    convolution: Taps,
    a_log: Parameter,
    dt_bias: Parameter,
    norm: Norm,
    out: Linear,
}

/// The convolution's weight, `[channels, taps]`.
#[derive(Clone, Debug)]
struct Taps(Parameter);

/// What a [`Cache`](crate::Cache) keeps of one sequence: the latest inputs of the convolution, and
/// the heads' states in `f32`.
#[derive(Default)]
struct Carried(Option<[Tensor; 2]>);

impl LayerState for Carried {
    fn rewinds_to(&self, _: usize) -> bool {
        false
    }
}

impl DeltaNet {
    /// A layer with new weights.
    pub fn new(init: &mut Init, config: &DeltaNetConfig) -> Result<Self> {
        let DeltaNetConfig { width, value_heads, key_heads, key_dim, value_dim, taps, epsilon } =
            *config;
        let (rank, ranks) = init.place();
        config.check(ranks)?;
        let (keys, values) = (key_heads * key_dim, value_heads * value_dim);
        let rows = |sections: &[usize]| OutputRows::even_shares(sections, rank, ranks);
        let linear = |init: &mut Init, sections: &[usize]| {
            Linear::computing(init, width, &rows(sections)).map(Linear::without_bias)
        };
        let by_head = rows(&[value_heads]).placement(&[]);
        let (channels, bound) = (rows(&[keys, keys, values]), (taps as f32).sqrt().recip());
        let mut norm =
            Norm::placed(init, NormKind::Rms, init.replicated(&[value_dim], true), epsilon)?;
        norm.0.finds_amax = false;
        let (key_heads, value_heads) = (key_heads / ranks, value_heads / ranks);
        Ok(Self {
            heads: DeltaHeads { batch: 0, sequence: 0, key_heads, value_heads, key_dim, value_dim },
            qkv: linear(init, &channels.sections)?,
            gates: init.without_fp8(|init| linear(init, &[config.value_heads; 2]))?,
            output_gate: linear(init, &[values])?,
            convolution: Taps(init.make(
                channels.placement(&[taps]),
                Start::Uniform(bound),
                false,
            )?),
            a_log: init.make(by_head.clone(), Start::LogOfUniform(0.01, 16.0), false)?,
            dt_bias: init.make(by_head, Start::Constant(1.0), false)?,
            norm,
            out: Linear::row(init, values, width)?.without_bias(),
        })
    }

    /// Everything before the output projection.
    fn mix(&self, input: Tensor, context: &mut Context) -> Result<Tensor> {
        if context.spread.is_some() {
            return Err(Error::invalid(NAME, "does not work under context parallelism"));
        }
        self.qkv.weight().expect_input(NAME, &input)?;
        let x = self.qkv.enter(input, context)?;
        let &[batch, sequence, _] = x.shape() else {
            let reason = format!("needs [batch, sequence, width], and got {:?}", x.shape());
            return Err(Error::invalid(NAME, reason));
        };
        context.expect_documents_of(NAME, &x)?;
        let mut project = |linear: &Linear| {
            linear.renew_masks(context);
            linear.project_entered(x.clone(), None, context)
        };
        let (output_gates, gates, qkv) =
            (project(&self.output_gate)?, project(&self.gates)?, project(&self.qkv)?);
        drop(x);
        let (rule, cheap) = (self.rule([batch, sequence], context), context.recompute);
        let mixed = match context.extension() {
            Some(_) if rule.positions.is_some() => {
                return Err(Error::invalid(NAME, "takes a cache only if it has no documents"));
            }
            Some(mut extension) => self.mix_with_caches(rule, [qkv, gates], &mut extension)?,
            None => {
                rule.run(dropping_if(cheap.activation, || self.convolve(&rule, qkv))?, gates)?
            }
        };
        let normed = dropping_if(cheap.norms, || self.norm.0.run(mixed))?;
        dropping_if(cheap.activation, || gate(Function::Silu, output_gates, normed))
    }

    fn rule(&self, [batch, sequence]: [usize; 2], context: &Context) -> DeltaRule {
        DeltaRule {
            heads: DeltaHeads { batch, sequence, ..self.heads },
            a_log: self.a_log.clone(),
            dt_bias: self.dt_bias.clone(),
            positions: context.positions().cloned(),
        }
    }

    fn convolve(&self, rule: &DeltaRule, qkv: Tensor) -> Result<Tensor> {
        Convolve { weight: self.convolution.0.clone(), positions: rule.positions.clone() }.run(qkv)
    }

    /// Each sequence goes on from its own cache.
    fn mix_with_caches(
        &self,
        mut rule: DeltaRule,
        [qkv, gates]: [Tensor; 2],
        extension: &mut Extension,
    ) -> Result<Tensor> {
        let heads @ DeltaHeads { batch, sequence, .. } = rule.heads;
        let caches = extension.next_layer::<Carried>([batch, sequence])?;
        let (past, states) =
            (self.convolution.0.shape()[1] - 1, [heads.out_width(), heads.key_dim]);
        let zeros = |dtype, shape: &[usize]| Tensor::filled(&qkv.device(), dtype, shape, 0.0);
        rule.heads.batch = 1;
        let continued = |(row, (_, carried)): (usize, (_, &mut Carried))| {
            let [latest, state] = match carried.0.take() {
                Some(kept) if kept[1].len() == elements(&states) => kept,
                Some(_) => return Err(of_another_model()),
                None => [
                    zeros(qkv.dtype(), &[1, past, heads.qkv_width()])?,
                    zeros(DType::F32, &states)?,
                ],
            };
            let inputs = Tensor::concatenate(&[latest, qkv.narrow(0, row..row + 1)?], 1)?;
            let latest = inputs.narrow(1, sequence..sequence + past)?;
            let convolved = self.convolve(&rule, inputs)?.narrow(1, past..past + sequence)?;
            let own = [convolved, gates.narrow(0, row..row + 1)?];
            let out = rule.continue_from(Some(&state.buffer), &own);
            carried.0 = Some([latest, state]);
            out
        };
        Tensor::concatenate(
            &caches.into_iter().enumerate().map(continued).collect::<Result<Vec<_>>>()?,
            0,
        )
    }
}

impl Module for Taps {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.parameter("weight", &mut self.0);
    }
}

impl Module for DeltaNet {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("qkv", &mut self.qkv);
        visitor.module("gates", &mut self.gates);
        visitor.module("output_gate", &mut self.output_gate);
        visitor.module("convolution", &mut self.convolution);
        visitor.parameter("A_log", &mut self.a_log);
        visitor.parameter("dt_bias", &mut self.dt_bias);
        visitor.module("norm", &mut self.norm);
        visitor.module("out", &mut self.out);
    }
}

impl Layer for DeltaNet {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.branch(input.clone(), context)?.into_tensor(context)
    }

    fn branch(&self, input: Tensor, context: &mut Context) -> Result<Branch> {
        self.out.branch(self.mix(input, context)?, context)
    }
}
