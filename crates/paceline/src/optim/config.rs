//! Which optimizer, and its settings.

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    Sgd,
    Adam,
    AdamW,
}

/// The algorithm and settings of an [`Optimizer`](super::Optimizer). The arithmetic and the defaults
/// are PyTorch's.
#[derive(Clone, Debug)]
#[must_use]
pub struct OptimizerConfig {
    pub(super) algorithm: Algorithm,
    pub(super) learning_rate: f64,
    pub(super) momentum: f64,
    pub(super) betas: [f64; 2],
    pub(super) epsilon: f64,
    pub(super) weight_decay: f64,
    pub(super) decays_vectors: bool,
    pub(super) clip_norm: f64,
    pub(super) loss_scale: Option<f32>,
    pub(super) skips_non_finite: bool,
}

impl OptimizerConfig {
    /// Stochastic gradient descent.
    pub fn sgd(learning_rate: f64) -> Self {
        Self {
            algorithm: Algorithm::Sgd,
            learning_rate,
            momentum: 0.0,
            betas: [0.9, 0.999],
            epsilon: 1e-8,
            weight_decay: 0.0,
            decays_vectors: true,
            clip_norm: f64::INFINITY,
            loss_scale: None,
            skips_non_finite: false,
        }
    }

    /// Adam, whose weight decay is added to the gradient.
    pub fn adam(learning_rate: f64) -> Self {
        Self { algorithm: Algorithm::Adam, ..Self::sgd(learning_rate) }
    }

    /// AdamW, whose weight decay shrinks the weights directly, by default at 0.01.
    pub fn adamw(learning_rate: f64) -> Self {
        Self { algorithm: Algorithm::AdamW, weight_decay: 0.01, ..Self::sgd(learning_rate) }
    }

    /// SGD's momentum.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Adam's decay rates for the gradient's mean and for that of its square.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// What Adam adds to its denominator.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Whether parameters with one axis, such as biases and norms' weights, decay too, as by default.
    pub fn decay_vectors(self, decays_vectors: bool) -> Self {
        Self { decays_vectors, ..self }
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

    /// Buffers of state for each parameter.
    pub(super) fn moments(&self) -> usize {
        match self.algorithm {
            Algorithm::Sgd => usize::from(self.momentum != 0.0),
            Algorithm::Adam | Algorithm::AdamW => 2,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        const AT_LEAST_ZERO: &str = "finite and at least 0";
        const FRACTION: &str = "at least 0 and below 1";
        let at_least = |least: f64, value: f64| (least..f64::INFINITY).contains(&value);
        let (fraction, scale) =
            (|value| (0.0..1.0).contains(&value), self.loss_scale.map_or(1.0, f64::from));
        let plain = self.momentum == 0.0 || self.algorithm == Algorithm::Sgd;
        let rules = [
            ("learning rate", self.learning_rate, at_least(0.0, self.learning_rate), AT_LEAST_ZERO),
            ("momentum", self.momentum, fraction(self.momentum), FRACTION),
            ("momentum", self.momentum, plain, "0 in Adam, which has betas instead"),
            ("first beta", self.betas[0], fraction(self.betas[0]), FRACTION),
            ("second beta", self.betas[1], fraction(self.betas[1]), FRACTION),
            (
                "epsilon",
                self.epsilon,
                at_least(f32::MIN_POSITIVE.into(), self.epsilon),
                "finite and above 0",
            ),
            ("weight decay", self.weight_decay, at_least(0.0, self.weight_decay), AT_LEAST_ZERO),
            ("clipping norm", self.clip_norm, self.clip_norm > 0.0, "above 0"),
            ("loss scale", scale, at_least(1.0, scale), "finite and at least 1"),
        ];
        match rules.into_iter().find(|&(_, _, holds, _)| !holds) {
            Some((name, value, _, rule)) => Err(Error::invalid(
                "optimizer",
                format!("the {name} is {value}, and must be {rule}"),
            )),
            None => Ok(()),
        }
    }
}
