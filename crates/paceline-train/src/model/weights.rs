//! Setting a rank's weights: from files, or drawn fresh.

use std::ops::Range;

use paceline::nn::Start;
use paceline_device::random;

use super::{Held, Model};
use crate::Result;
use crate::hf::{Initial, Role, Weights};

/// Where whole parameters can be read, some rows at a time.
pub trait WeightSource {
    /// `rows` of the logical tensor `name`.
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>>;
}

impl WeightSource for Weights {
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        Weights::read(self, name, rows)
    }
}

impl Model {
    /// Reads this rank's part of the weights, and no more.
    pub fn load(&self, source: &dyn WeightSource) -> Result<()> {
        self.held.iter().try_for_each(|Held { tensor, parameter, .. }| {
            let values = parameter.placement().gather(|rows| source.read(&tensor.name, rows))?;
            Ok(parameter.load(&values)?)
        })
    }

    /// Draws the weights as transformers does. They depend on the seed and their names alone.
    pub fn draw(&self, seed: u64) -> Result<()> {
        let key = random::derive_named(seed, "weights");
        for Held { tensor, parameter, .. } in &self.held {
            let start = match tensor.initial {
                Initial::Normal(deviation) => Start::Normal(deviation),
                Initial::Ones => Start::Constant(1.0),
                Initial::Zeros => Start::Constant(0.0),
            };
            let zero_row = self.config.padding_row.filter(|_| tensor.role == Role::Embedding);
            parameter.draw(random::derive_named(key, &tensor.name), start, zero_row)?;
        }
        Ok(())
    }
}
