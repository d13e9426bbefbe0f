//! The frequencies of rotary positions.

use std::f64::consts::TAU;

use paceline::internal::RotaryFrequencies;

/// Rotary position embedding. It rotates the two halves of a head, not adjacent pairs.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// The base of the frequencies.
    pub theta: f64,
    /// How they are stretched for long sequences.
    pub scaling: RotaryScaling,
    /// The share of each head that is rotated, from its start.
    pub share: f64,
}

/// A change to the rotary frequencies.
#[derive(Clone, Debug, PartialEq)]
pub enum RotaryScaling {
    /// They stay as they are.
    None,
    /// All are divided by this factor.
    Linear(f64),
    /// Long wavelengths are stretched, short ones kept, and those between blended.
    Llama3 {
        /// What the low frequencies are divided by.
        factor: f64,
        /// Wavelengths above `original_positions / low` are stretched in full.
        low: f64,
        /// Wavelengths below `original_positions / high` are kept.
        high: f64,
        /// The sequence length before the stretch.
        original_positions: usize,
    },
    /// YaRN: the same idea, by the turns that a pair makes within the original length.
    Yarn {
        /// What the low frequencies are divided by.
        factor: f64,
        /// Pairs with more turns than this are kept.
        beta_fast: f64,
        /// Pairs with fewer are stretched in full.
        beta_slow: f64,
        /// Whether those two borders are rounded outwards, to whole pairs.
        truncate: bool,
        /// The sequence length before the stretch.
        original_positions: usize,
        /// Multiplies the cosines and the sines.
        amplitude: f64,
    },
    /// LongRoPE: each frequency has a divisor of its own.
    LongRope {
        /// The divisors for texts of up to `original_positions` tokens.
        short: Vec<f64>,
        /// Those for longer texts.
        long: Vec<f64>,
        /// The sequence length before the stretch.
        original_positions: usize,
        /// Multiplies the cosines and the sines.
        amplitude: f64,
    },
}

impl Rotary {
    /// The elements that it rotates in a head of `head_dim`.
    pub fn width(&self, head_dim: usize) -> usize {
        (head_dim as f64 * self.share) as usize
    }

    /// The angle per position of each rotated pair, and all else that a table is made from.
    ///
    /// Every intermediate is rounded to f32 where transformers rounds it: an angle is a frequency
    /// times a position in the thousands, which magnifies a difference in the last bit.
    pub fn frequencies(&self, head_dim: usize) -> RotaryFrequencies {
        let (theta, width) = (f64::from(self.theta as f32), self.width(head_dim));
        let power = |pair: usize| theta.powf(f64::from((2 * pair) as f32 / width as f32)) as f32;
        let powers = || (0..width / 2).map(power);
        let divided = |divisors: &[f64]| {
            powers()
                .zip(divisors)
                .map(|(power, &divisor)| (divisor as f32 * power).recip())
                .collect()
        };
        let plain =
            |frequencies| RotaryFrequencies { head_dim, frequencies, amplitude: 1.0, long: None };
        let usual = powers().map(f32::recip);
        match self.scaling {
            RotaryScaling::None => plain(usual.collect()),
            RotaryScaling::Linear(factor) => plain(usual.map(|it| it / factor as f32).collect()),
            RotaryScaling::Llama3 { factor, low, high, original_positions } => {
                plain(usual.map(|it| llama3(it, factor, [low, high], original_positions)).collect())
            }
            RotaryScaling::Yarn {
                factor,
                beta_fast,
                beta_slow,
                truncate,
                original_positions,
                amplitude,
            } => {
                let [low, high] = [beta_fast, beta_slow].map(|turns| {
                    width as f64 * (original_positions as f64 / (turns * TAU)).ln()
                        / (2.0 * self.theta.ln())
                });
                let [low, high] = if truncate { [low.floor(), high.ceil()] } else { [low, high] };
                let borders = [low.max(0.0), high.min(width as f64 - 1.0)];
                let blended =
                    powers().enumerate().map(|(pair, it)| yarn(pair, it, factor, borders));
                RotaryFrequencies { amplitude: amplitude as f32, ..plain(blended.collect()) }
            }
            RotaryScaling::LongRope { ref short, ref long, original_positions, amplitude } => {
                let long = Some((original_positions, divided(long)));
                RotaryFrequencies { amplitude: amplitude as f32, long, ..plain(divided(short)) }
            }
        }
    }
}

fn llama3(frequency: f32, factor: f64, [low, high]: [f64; 2], original_positions: usize) -> f32 {
    // PyTorch divides a number by a tensor as a product with the reciprocal.
    let (wavelength, positions) = (frequency.recip() * TAU as f32, original_positions as f64);
    if wavelength < (positions / high) as f32 {
        frequency
    } else if wavelength > (positions / low) as f32 {
        frequency / factor as f32
    } else {
        let turns = wavelength.recip() * positions as f32;
        let kept = (turns - low as f32) / (high - low) as f32;
        (1.0 - kept) * frequency / factor as f32 + kept * frequency
    }
}

/// The frequency of `pair`, which is `1 / power` up to pair `low` and stretched from `high` on.
fn yarn(pair: usize, power: f32, factor: f64, [low, high]: [f64; 2]) -> f32 {
    let span = if low == high { 0.001 } else { high - low };
    let kept = 1.0 - ((pair as f32 - low as f32) / span as f32).clamp(0.0, 1.0);
    (factor as f32 * power).recip() * (1.0 - kept) + power.recip() * kept
}
