//! The table of rotary positions, and the part of it that a pass uses.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Visitor;
use crate::cache::Progress;
use crate::context::Documents;
use crate::ops::Angles;
use crate::{DType, Device, Error, Result, Tensor};

/// All that a [`Rotary`] table can be made from.
#[derive(Clone, Debug, PartialEq)]
pub struct RotaryFrequencies {
    /// The size of the heads. Only their first elements turn, two for each frequency.
    pub head_dim: usize,
    /// In radians for each position.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and the sines.
    pub amplitude: f32,
    /// For LongRoPE: a length, and as many other frequencies for the texts that are longer.
    pub long: Option<(usize, Vec<f32>)>,
}

/// The angles of rotary positions, which rotate the two halves of each head. Layers share one.
#[derive(Clone, Debug)]
pub struct Rotary {
    made_from: Arc<RotaryFrequencies>,
    positions: usize,
    /// For each position its cosines, then its sines. The rows of long texts, if there can be any,
    /// come before those of short ones.
    table: Tensor,
}

impl PartialEq for Rotary {
    fn eq(&self, other: &Self) -> bool {
        self.made_from == other.made_from && self.positions == other.positions
    }
}

impl RotaryFrequencies {
    /// The table for sequences of up to `positions` tokens.
    pub fn table(mut self, device: &Device, positions: usize) -> Result<Rotary> {
        self.long.take_if(|(limit, _)| positions <= *limit);
        let parts = match &self.long {
            Some((limit, long)) => [(long, positions), (&self.frequencies, *limit)],
            None => [(&self.frequencies, positions), (&self.frequencies, 0)],
        };
        let shape = [positions.saturating_add(parts[1].1), 2 * self.frequencies.len()];
        let table = Tensor::empty(device, DType::F32, &shape)?;
        // The planner makes hundreds of models on the dry back end, which would discard the angles.
        if !device.0.is_dry() {
            let mut values = Vec::with_capacity(table.len());
            for (frequencies, rows) in parts {
                for position in 0..rows {
                    // The angle is rounded to `f32`, as it was when the published models were trained.
                    let angles = frequencies.iter().map(|it| f64::from(position as f32 * it));
                    let row = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
                    values.extend(row.map(|value| value as f32 * self.amplitude));
                }
            }
            table.buffer.write(&values)?;
        }
        Ok(Rotary { made_from: Arc::new(self), positions, table })
    }
}

impl Rotary {
    /// For sequences of up to `positions` tokens, with `head_dim / 2` frequencies in radians for
    /// each position. The usual ones are `10000^(-2 i / head_dim)`.
    pub fn new(device: &Device, frequencies: &[f32], positions: usize) -> Result<Self> {
        let (head_dim, frequencies) = (2 * frequencies.len(), frequencies.to_vec());
        RotaryFrequencies { head_dim, frequencies, amplitude: 1.0, long: None }
            .table(device, positions)
    }

    /// The size of the heads that it is for.
    pub(super) fn head_dim(&self) -> usize {
        self.made_from.head_dim
    }

    pub(super) fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.constant(&mut self.table);
    }

    /// The lengths of the texts that have the same angles as one of `len` tokens.
    pub(super) fn alike(&self, len: usize) -> RangeInclusive<usize> {
        match self.made_from.long {
            Some((limit, _)) if len <= limit => 0..=limit,
            Some((limit, _)) => limit + 1..=usize::MAX,
            None => 0..=usize::MAX,
        }
    }

    /// The row of position 0 in a text of `len` tokens.
    fn first_row(&self, len: usize) -> usize {
        if *self.alike(len).end() == usize::MAX { 0 } else { self.positions }
    }

    /// The angles of the next `sequence` tokens. Each of the `documents` is a text of its own.
    pub(super) fn angles(
        &self,
        Progress { past, text_len }: Progress,
        sequence: usize,
        documents: Option<&Documents>,
    ) -> Result<Angles> {
        let (tokens, width) = (past + sequence, self.table.shape()[1]);
        if tokens > self.positions {
            let reason = format!("{tokens} tokens exceed the {} rotary positions", self.positions);
            return Err(Error::invalid("attention", reason));
        }
        let first = self.first_row(text_len);
        if let Some(Documents { lengths, positions, .. }) =
            documents.filter(|_| first != self.first_row(0))
        {
            let rows = |&len: &usize| (self.first_row(len) as i32..).take(len);
            let rows: Vec<i32> = lengths.iter().flat_map(rows).collect();
            let rows = Tensor::from_ids(&positions.device(), positions.shape(), &rows)?.buffer;
            return Ok(Angles { table: self.table.buffer.clone(), width, rows: Some(rows) });
        }
        let table = self.table.buffer.slice((first + past) * width..(first + tokens) * width)?;
        Ok(Angles { table, width, rows: documents.map(|it| it.positions.buffer.clone()) })
    }
}
