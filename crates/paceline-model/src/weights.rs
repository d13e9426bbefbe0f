//! Setting a rank's weights: from files, or drawn fresh.

use std::ops::Range;

use paceline_device::random;
use paceline_files::Result;

use crate::{Held, Model, TensorName};

/// Where whole parameters can be read, some rows at a time.
pub trait WeightSource {
    /// `rows` of the logical tensor `name`.
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>>;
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
            let is_embedding = tensor.place().module == TensorName::EMBEDDING;
            let zero_row = self.padding_row.filter(|_| is_embedding);
            parameter.draw(random::derive_named(key, &tensor.name), tensor.initial, zero_row)?;
        }
        Ok(())
    }
}
