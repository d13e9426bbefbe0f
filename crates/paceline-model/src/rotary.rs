//! The frequencies of rotary positions.

/// Rotary position embedding. It rotates the two halves of a head, not adjacent pairs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rotary {
    /// The base of the frequencies.
    pub theta: f64,
    /// How they are stretched for long sequences.
    pub scaling: RotaryScaling,
}

/// A change to the rotary frequencies.
#[derive(Clone, Copy, Debug, PartialEq)]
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
}

impl Rotary {
    /// The angle per position of each of a head's `head_dim / 2` pairs.
    ///
    /// Every intermediate is rounded to f32 where transformers rounds it: an angle is a frequency
    /// times a position in the thousands, which magnifies a difference in the last bit.
    pub fn inverse_frequencies(&self, head_dim: usize) -> Vec<f32> {
        let theta = f64::from(self.theta as f32);
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / head_dim as f32;
            (theta.powf(f64::from(exponent)) as f32).recip()
        };
        (0..head_dim / 2).map(|pair| self.scaling.apply(frequency(pair))).collect()
    }
}

impl RotaryScaling {
    fn apply(self, frequency: f32) -> f32 {
        match self {
            Self::None => frequency,
            Self::Linear(factor) => frequency / factor as f32,
            Self::Llama3 { factor, low, high, original_positions } => {
                // PyTorch divides a number by a tensor as a product with the reciprocal.
                let wavelength = frequency.recip() * std::f32::consts::TAU;
                let positions = original_positions as f64;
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
        }
    }
}
