//! Which optimizer, and its settings.

use std::collections::HashSet;

use super::rule::{Algorithm, Rule};
use crate::{Error, Parameter, Result};

const AT_LEAST_ZERO: &str = "finite and at least 0";
const FRACTION: &str = "at least 0 and below 1";

/// The algorithm and settings of an [`Optimizer`](super::Optimizer). The arithmetic and the defaults
/// are PyTorch's.
#[derive(Clone, Debug)]
#[must_use]
pub struct OptimizerConfig {
    /// For the parameters that are in no other group.
    rule: Rule,
    groups: Vec<ParameterGroup>,
    pub(super) clip_norm: f64,
    pub(super) loss_scale: Option<f32>,
    pub(super) skips_non_finite: bool,
}

#[derive(Clone, Debug)]
struct ParameterGroup {
    identities: HashSet<u64>,
    config: OptimizerConfig,
}

impl OptimizerConfig {
    /// Stochastic gradient descent.
    pub fn sgd(learning_rate: f64) -> Self {
        Self::of(Algorithm::Sgd, learning_rate)
    }

    /// Adam, whose weight decay is added to the gradient.
    pub fn adam(learning_rate: f64) -> Self {
        Self::of(Algorithm::Adam, learning_rate)
    }

    /// AdamW, whose weight decay shrinks the weights directly, by default at 0.01.
    pub fn adamw(learning_rate: f64) -> Self {
        Self::of(Algorithm::AdamW, learning_rate).weight_decay(0.01)
    }

    /// Muon, for a [group](Self::group) of matrices, with PyTorch's `match_rms_adamw`: it takes
    /// AdamW's learning rate. Queries, keys, values, gates, ups and experts are matrices of their own.
    pub fn muon(learning_rate: f64) -> Self {
        Self::of(Algorithm::Muon, learning_rate).momentum(0.95).weight_decay(0.1)
    }

    fn of(algorithm: Algorithm, learning_rate: f64) -> Self {
        let rule = Rule {
            algorithm,
            learning_rate,
            momentum: 0.0,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.0,
            decays_vectors: true,
            splits_sections: true,
        };
        Self {
            rule,
            groups: Vec::new(),
            clip_norm: f64::INFINITY,
            loss_scale: None,
            skips_non_finite: false,
        }
    }

    /// The momentum of SGD or Muon.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { rule: Rule { momentum, ..self.rule }, ..self }
    }

    /// Adam's decay rates for the gradient's mean and for that of its square.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { rule: Rule { betas: [first, second], ..self.rule }, ..self }
    }

    /// What Adam adds to its denominator.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { rule: Rule { epsilon, ..self.rule }, ..self }
    }

    /// The weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { rule: Rule { weight_decay, ..self.rule }, ..self }
    }

    /// Whether parameters with one axis, such as biases and norms' weights, decay too, as by default.
    pub fn decay_vectors(self, decays_vectors: bool) -> Self {
        Self { rule: Rule { decays_vectors, ..self.rule }, ..self }
    }

    /// A parameter group: these of the optimizer's `parameters` take their algorithm, learning rate
    /// and weight decay from `config`. Clipping, loss scaling and skipping concern all groups at once.
    ///
    /// ```
    /// use paceline::nn::{Init, Linear, Module};
    /// use paceline::{Device, Optimizer, OptimizerConfig};
    ///
    /// let init = &mut Init::new(&Device::cpu()?, 0);
    /// let layers = vec![Linear::new(init, 4, 4)?, Linear::new(init, 4, 2)?];
    /// let config = OptimizerConfig::adamw(1e-3).group(&layers[1].parameters(), OptimizerConfig::sgd(0.1));
    /// let mut optimizer = Optimizer::new(layers.parameters(), config.clip_norm(1.0))?;
    /// optimizer.set_learning_rates(&[5e-4, 0.05])?;
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn group(mut self, parameters: &[Parameter], config: Self) -> Self {
        let identities = parameters.iter().map(Parameter::identity).collect();
        self.groups.push(ParameterGroup { identities, config });
        self
    }

    /// Scales the gradient down where the norm of all of it, on all ranks, exceeds this.
    pub fn clip_norm(self, clip_norm: f64) -> Self {
        Self { clip_norm, ..self }
    }

    /// Dynamic loss scaling for `f16`, from this scale on; 65,536 is usual. See
    /// [`Optimizer::scaled`](super::Optimizer::scaled).
    ///
    /// An overflow skips the step and halves the scale, down to 1. It doubles after 2,000 steps
    /// without one.
    pub fn loss_scaling(self, initial_scale: f32) -> Self {
        Self { loss_scale: Some(initial_scale), ..self }
    }

    /// Whether a gradient that is infinite or NaN only skips its step. By default it is also an error.
    pub fn skip_non_finite(self, skips_non_finite: bool) -> Self {
        Self { skips_non_finite, ..self }
    }

    /// The names of the `f32` values that its algorithm keeps for each weight, such as
    /// `first_moment`. A [group](Self::group) has those of its own config.
    pub fn state_names(&self) -> &'static [&'static str] {
        self.rule.state_names()
    }

    /// The rule of each group, starting with that of the parameters in none.
    pub(super) fn rules(&self) -> Vec<Rule> {
        let others = self.groups.iter().map(|group| &group.config);
        [self].into_iter().chain(others).map(|config| config.rule.clone()).collect()
    }

    /// The place of a parameter's rule among [`Self::rules`].
    pub(super) fn group_of(&self, parameter: &Parameter) -> usize {
        let holds = |group: &ParameterGroup| group.identities.contains(&parameter.identity());
        self.groups.iter().position(holds).map_or(0, |index| index + 1)
    }

    /// Checks it for an optimizer of the parameters with these identities.
    pub(super) fn check(&self, identities: &HashSet<u64>) -> Result<()> {
        self.rules().iter().try_for_each(check_rule)?;
        require("clipping norm", self.clip_norm, self.clip_norm > 0.0, "above 0")?;
        let scale = self.loss_scale.map_or(1.0, f64::from);
        require("loss scale", scale, at_least(1.0, scale), "finite and at least 1")?;
        let mut grouped = HashSet::new();
        for ParameterGroup { identities: own, config } in &self.groups {
            let reason = if config.sets_more_than_a_rule() {
                "clipping, loss scaling, skipping and groups belong to the whole optimizer's \
                 config, and not to a group's"
            } else if !own.is_subset(identities) {
                "a group has a parameter that the optimizer was not given"
            } else if !own.iter().all(|&identity| grouped.insert(identity)) {
                "a parameter is in two groups"
            } else {
                continue;
            };
            return Err(Error::invalid("optimizer", reason));
        }
        Ok(())
    }

    fn sets_more_than_a_rule(&self) -> bool {
        !self.groups.is_empty()
            || self.clip_norm != f64::INFINITY
            || self.loss_scale.is_some()
            || self.skips_non_finite
    }
}

/// Muon's `config`, for parameters that are one matrix each, whatever is merged in them.
pub fn of_whole_matrices(config: OptimizerConfig) -> OptimizerConfig {
    OptimizerConfig { rule: Rule { splits_sections: false, ..config.rule }, ..config }
}

pub(super) fn check_rule(rule: &Rule) -> Result<()> {
    let Rule { algorithm, learning_rate, momentum, betas, epsilon, weight_decay, .. } = *rule;
    let fraction = |value| (0.0..1.0).contains(&value);
    require("learning rate", learning_rate, at_least(0.0, learning_rate), AT_LEAST_ZERO)?;
    require("momentum", momentum, fraction(momentum), FRACTION)?;
    let is_plain = momentum == 0.0 || matches!(algorithm, Algorithm::Sgd | Algorithm::Muon);
    require("momentum", momentum, is_plain, "0 in Adam, which has betas instead")?;
    require("first beta", betas[0], fraction(betas[0]), FRACTION)?;
    require("second beta", betas[1], fraction(betas[1]), FRACTION)?;
    require("epsilon", epsilon, at_least(f32::MIN_POSITIVE.into(), epsilon), "finite and above 0")?;
    require("weight decay", weight_decay, at_least(0.0, weight_decay), AT_LEAST_ZERO)
}

fn at_least(least: f64, value: f64) -> bool {
    (least..f64::INFINITY).contains(&value)
}

fn require(name: &str, value: f64, holds: bool, wanted: &str) -> Result<()> {
    if holds {
        return Ok(());
    }
    Err(Error::invalid("optimizer", format!("the {name} is {value}, and must be {wanted}")))
}
