//! Setting a rank's weights: from files, or drawn fresh.

use std::ops::Range;

use paceline::Parameter;
use paceline::internal::Managed;
use paceline::nn::Start;
use paceline_device::random;
use paceline_files::Result;

use crate::{Architecture, Held, LogicalTensor, Model, TensorName};

/// Where whole parameters can be read, some rows at a time.
pub trait WeightSource {
    /// `rows` of the logical tensor `name`.
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>>;
}

impl<S: WeightSource + ?Sized> WeightSource for &S {
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        S::read(self, name, rows)
    }
}

/// Says whether a tensor is among those that are meant.
pub type Chosen<'a> = &'a dyn Fn(&LogicalTensor) -> bool;

impl Model {
    /// Reads this rank's part of the weights, and no more.
    pub fn load(&self, source: &dyn WeightSource) -> Result<()> {
        self.load_some(source, &|_| true)
    }

    /// Like [`Self::load`], for the `chosen` tensors only.
    pub fn load_some(&self, source: &dyn WeightSource, chosen: Chosen<'_>) -> Result<()> {
        for Held { tensor, parameter, .. } in self.held.iter().filter(|it| chosen(&it.tensor)) {
            let values =
                parameter.source_placement().gather(|rows| source.read(&tensor.name, rows))?;
            parameter.load(&values)?;
        }
        Ok(())
    }

    /// Draws the weights as transformers and PEFT do. They depend on the seed and their names alone.
    pub fn draw(&self, seed: u64) -> Result<()> {
        self.draw_some(seed, &|_| true)
    }

    /// Like [`Self::draw`], for the `chosen` tensors only.
    pub fn draw_some(&self, seed: u64, chosen: Chosen<'_>) -> Result<()> {
        let mut held = self.held.iter().filter(|it| chosen(&it.tensor));
        held.try_for_each(|it| Draw::of(&it.tensor, self.padding_row, seed).fill(&it.parameter))
    }
}

/// All that a fresh tensor's values depend on, beside its shape.
pub(crate) struct Draw {
    key: u64,
    start: Start,
    zero_row: Option<usize>,
}

impl Draw {
    pub fn of(tensor: &LogicalTensor, padding_row: Option<usize>, seed: u64) -> Self {
        Self {
            key: random::derive_named(random::derive_named(seed, "weights"), &tensor.name),
            start: tensor.initial,
            zero_row: padding_row.filter(|_| tensor.place().module == TensorName::EMBEDDING),
        }
    }

    pub fn fill(&self, parameter: &Parameter) -> Result<()> {
        Ok(parameter.draw(self.key, self.start, self.zero_row)?)
    }
}

impl Architecture {
    /// A digest of what `tensor` is drawn from with `seed`. Unlike one of its values, it is the
    /// same on every device.
    pub fn digest_of_draw(&self, tensor: &LogicalTensor, seed: u64) -> u32 {
        let Draw { key, start, zero_row } = Draw::of(tensor, self.padding_row, seed);
        let spread = match start {
            Start::Normal(spread) | Start::Uniform(spread) => spread,
            Start::LogOfUniform(_, high) => high,
            _ => return 0,
        };
        let key = random::derive(key, spread.to_bits().into());
        zero_row.map_or(key, |row| random::derive(key, row as u64)) as u32
    }
}
