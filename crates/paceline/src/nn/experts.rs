//! A mixture of experts.

use paceline_device::kernel::Router;

use super::linear::OutputRows;
use super::lora::Adapter;
use super::{FeedForward, FeedForwardConfig, Init, Layer, Linear, Mlp, Module, Start, Visitor};
use crate::ops::{Route, Sizes, Stacked, TensorSplit, sort, through_experts};
use crate::parameter::Placement;
use crate::tensor::tape::dropping_if;
use crate::{Context, Error, Group, Parameter, Result, Tensor};

const NAME: &str = "experts";

/// The shape and options of a layer of [`Experts`]. Start from [`Self::new`], and set what differs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExpertsConfig {
    /// The last axis of the input and the output.
    pub width: usize,
    /// The width within each expert.
    pub inner_width: usize,
    /// The number of experts: at most 1,024.
    pub experts: usize,
    /// How many of them each token chooses: at most 32.
    pub top_k: usize,
    /// Whether a token's routing weights are scaled to a sum of 1, as by default. Otherwise they are
    /// the router's softmax over all experts.
    pub renormalize: bool,
    /// The width within one more expert, which all tokens share. By default there is none.
    pub shared_width: Option<usize>,
    /// Whether its output is multiplied by the sigmoid of a linear function of the token. By default not.
    pub shared_gate: bool,
}

impl ExpertsConfig {
    /// A layer without a shared expert.
    pub fn new(width: usize, inner_width: usize, experts: usize, top_k: usize) -> Self {
        Self {
            width,
            inner_width,
            experts,
            top_k,
            renormalize: true,
            shared_width: None,
            shared_gate: false,
        }
    }

    fn check(&self, ranks: usize) -> Result<()> {
        let (&Self { experts, top_k, .. }, most) = (self, Router::MOST_EXPERTS);
        let most_choices = experts.min(Router::MOST_CHOICES);
        let reason = if !(1..=most).contains(&experts) {
            format!("their number is {experts}, and must be from 1 to {most}")
        } else if !(1..=most_choices).contains(&top_k) {
            format!("top_k is {top_k}, and must be from 1 to {most_choices}")
        } else if !experts.is_multiple_of(ranks) {
            let degrees: Vec<_> = (1..=experts).filter(|&it| experts.is_multiple_of(it)).collect();
            format!("{ranks} ranks cannot share out {experts}; use one of {degrees:?}")
        } else {
            return Ok(());
        };
        Err(Error::invalid(NAME, reason))
    }
}

/// MLPs with SwiGLU and without biases, of which a router chooses a few for each token of
/// `[batch, sequence, width]`. The output is the weighted sum of theirs.
///
/// No token is dropped, nothing waits for the device, and the memory does not depend on the choices.
/// [`Init::expert_parallel`] shares the experts out over ranks, and tensor ranks split each one's
/// inner width. [`Context::balancing`] adds a loss that keeps their loads even.
///
/// `experts.up.weight` is `[experts * 2 * inner_width, width]`, with each expert's gate before its
/// up, and `experts.down.weight` is `[experts * width, inner_width]`. An adapter on either has a pair
/// for each expert, and no dropout.
///
/// ```
/// use paceline::nn::{Balance, Experts, ExpertsConfig, Init, Layer};
/// use paceline::{Context, Device, Tensor};
///
/// let device = Device::cpu()?;
/// let layer = Experts::new(&mut Init::new(&device, 0), &ExpertsConfig::new(16, 24, 8, 2))?;
/// let (x, balance) = (Tensor::normal(&device, &[3, 10, 16], 1)?, Balance::new(&device, 8)?);
/// // The mean balancing loss of the three sequences, with a weight of 0.01.
/// let context = &mut Context::training(0).balancing(&balance, 0.01 / 3.0);
/// layer.forward(&x, context)?.sum()?.backward()?;
/// assert_eq!(balance.take()?.1.iter().sum::<u64>(), 3 * 10 * 2);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Experts {
    config: ExpertsConfig,
    router: Linear,
    up: Stack,
    down: Stack,
    shared: Option<FeedForward>,
    shared_gate: Option<Linear>,
    split: Option<TensorSplit>,
    /// The ranks that share the experts out.
    group: Group,
}

/// One linear layer of all experts.
#[derive(Clone, Debug)]
struct Stack {
    weight: Parameter,
    adapter: Option<Adapter>,
}

impl Stack {
    fn new(init: &mut Init, placement: Placement) -> Result<Self> {
        let start = Start::Uniform((placement.row_len().max(1) as f32).sqrt().recip());
        Ok(Self { weight: init.make(placement, start, init.fp8)?, adapter: None })
    }

    fn op(&self) -> Stacked {
        Stacked::new(&self.weight, self.adapter.as_ref().map(|it| ([&it.a, &it.b], it.scale)))
    }
}

impl Module for Stack {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.parameter("weight", &mut self.weight);
        visitor.adapter(&self.weight, &mut self.adapter);
    }
}

impl Experts {
    /// A layer with new weights.
    pub fn new(init: &mut Init, config: &ExpertsConfig) -> Result<Self> {
        let (&ExpertsConfig { width, inner_width, experts, .. }, group) =
            (config, init.experts.clone());
        config.check(group.size())?;
        // Each tensor rank routes all tokens, and sees its part of the routing weights' gradient.
        let partial = init.split.is_some().then_some(0..experts);
        let logits = OutputRows { partial, ..OutputRows::of_sections(1, experts, 0..experts) };
        let router =
            init.without_fp8(|init| Linear::computing(init, width, &logits))?.without_bias();

        let (share, place) =
            (init.share(NAME, inner_width, "units in an expert")?, (group.rank(), group.size()));
        let up = OutputRows::of_sections(2, inner_width, share.clone()).placement(&[width]);
        let down = Placement { columns: share, ..Placement::whole(&[width, inner_width]) };
        let up = Stack::new(init, up.stacked(experts, place))?;
        let down = Stack::new(init, down.stacked(experts, place))?;

        let mlp = |inner| FeedForwardConfig {
            bias: false,
            ..FeedForwardConfig::new(width, inner, Mlp::SwiGlu)
        };
        let shared =
            config.shared_width.map(|inner| FeedForward::new(init, &mlp(inner))).transpose()?;
        let gate =
            || init.without_fp8(|init| Linear::new(init, width, 1)).map(Linear::without_bias);
        let shared_gate = (config.shared_gate && shared.is_some()).then(gate).transpose()?;
        let (config, split) = (config.clone(), init.split.clone());
        Ok(Self { config, router, up, down, shared, shared_gate, split, group })
    }

    /// The routing weights and the choices of the tokens `x`.
    fn route(&self, x: &Tensor, context: &mut Context) -> Result<[Tensor; 2]> {
        self.router.renew_masks(context);
        let mut logits = self.router.project_entered(x.clone(), None, context)?;
        // The balancing loss is one of whole sequences, so each context rank routes all their tokens.
        if let Some(spread) = &context.spread {
            logits = spread.join(logits.reshape(&logits.matrix())?)?;
        }
        // The tensor ranks' gradients are summed, so one of them adds that of the balancing loss.
        let adds = self.split.as_ref().is_none_or(|split| split.group.rank() == 0);
        let lengths =
            context.lengths.as_ref().map(|it| Tensor::from_ids(&x.device(), &[it.len()], it));
        let route = Route {
            top_k: self.config.top_k,
            renormalizes: self.config.renormalize,
            lengths: lengths.transpose()?,
            balance_gradient: context.balance.as_ref().filter(|_| adds).map_or(0.0, |it| it.1),
        };
        let [weights, choices, loads, terms] = route.run(logits)?;
        context.balance.iter().try_for_each(|(balance, _)| balance.add(&terms, &loads))?;
        let Some(spread) = &context.spread else { return Ok([weights, choices]) };
        let weights = weights.reshape(&[spread.batch, spread.sequence, self.config.top_k])?;
        Ok([spread.share(weights)?, spread.share_ids(&choices)?])
    }

    /// The part of the output that this tensor rank's share of the routed experts gives.
    fn routed(&self, mut x: Tensor, context: &mut Context) -> Result<Tensor> {
        let ([mut weights, mut choices], group) = (self.route(&x, context)?, &self.group);
        // A message of fixed size that drops no token must have room for all of them. So every rank
        // gets all tokens, and takes the choices of its own experts.
        if group.size() > 1 {
            (weights, choices) = (weights.all_gather(group)?, choices.all_gather(group)?);
            x = dropping_if(true, || x.all_gather(group))?;
        }
        let sizes = Sizes {
            tokens: x.matrix()[0],
            top_k: self.config.top_k,
            experts: self.config.experts / group.size(),
            place: (group.rank(), group.size()),
        };
        let sorted = (sizes, sort(sizes, weights, choices)?);
        let sums = through_experts([self.up.op(), self.down.op()], x, sorted, context.recompute)?;
        if group.size() > 1 { sums.reduce_scatter(group) } else { Ok(sums) }
    }
}

impl Module for Experts {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("router", &mut self.router);
        visitor.module("experts.up", &mut self.up);
        visitor.module("experts.down", &mut self.down);
        visitor.module("shared", &mut self.shared);
        visitor.module("shared_gate", &mut self.shared_gate);
    }
}

impl Layer for Experts {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        let mut out = self.routed(self.router.enter(input.clone(), context)?, context)?;
        if let Some(split) = &self.split {
            out = split.leave(out, context)?;
        }
        let Some(shared) = &self.shared else { return Ok(out) };
        let shared = shared.forward(input, context)?;
        match &self.shared_gate {
            Some(gate) => out.add(&gate.forward(input, context)?.sigmoid()?.mul(&shared)?),
            None => out.add(&shared),
        }
    }
}
