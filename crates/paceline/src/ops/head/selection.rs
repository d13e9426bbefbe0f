//! Moves the rows that have a target to the front, and their gradients back to their places.

use paceline_device::Buffer;
use paceline_device::kernel::{Convert, Embedding};

use super::slices::Slices;
use crate::Result;

/// A look-up gives zeros for this row, and cross-entropy leaves this target out.
const NONE: i32 = -1;

/// The rows of a micro-batch that the head computes.
pub(super) struct Selection {
    /// The token of each row, or [`NONE`] for a row that only fills the last slice.
    tokens: Vec<i32>,
    /// The micro-batch's tokens.
    all: usize,
}

impl Selection {
    /// The tokens that have `targets`. If rounding leaves out none, all stay in their places.
    pub fn new(targets: &[i32], slices: &Slices<'_>) -> Self {
        let having = (0..).zip(targets).filter(|(_, target)| **target >= 0);
        let mut tokens: Vec<i32> = having.map(|(token, _)| token).collect();
        match slices.rounded(tokens.len()) {
            rows if rows == targets.len() => tokens = (0..).take(rows).collect(),
            rows => tokens.resize(rows, NONE),
        }
        Self { tokens, all: targets.len() }
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    fn is_whole(&self) -> bool {
        self.rows() == self.all
    }

    /// Each row with its token.
    fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..).zip(&self.tokens).filter_map(|(row, &token)| Some((row, token.try_into().ok()?)))
    }

    /// The values of the tokens, by row. Other rows get `absent`.
    pub fn pick<T: Copy>(&self, by_token: &[T], absent: T) -> Vec<T> {
        let mut by_row = vec![absent; self.rows()];
        self.places().for_each(|(row, token)| by_row[row] = by_token[token]);
        by_row
    }

    /// The values of the rows, by token. Other tokens get `absent`.
    pub fn spread<T: Copy>(&self, by_row: &[T], absent: T) -> Vec<T> {
        let mut by_token = vec![absent; self.all];
        self.places().for_each(|(row, token)| by_token[token] = by_row[row]);
        by_token
    }

    /// The rows of `x`: itself if they are all of it, and else their copy in `room`. `ids` holds
    /// the `targets` by token before, and by row afterwards.
    pub fn gather<'a>(
        &self,
        x: &'a Buffer,
        room: &'a Buffer,
        ids: &Buffer,
        targets: &[i32],
    ) -> Result<&'a Buffer> {
        if self.is_whole() {
            return Ok(x);
        }
        let (ids, width) = (&ids.slice(0..self.rows())?, x.len() / self.all);
        ids.write(&self.tokens)?;
        let out = &room.slice(0..self.rows() * width)?;
        x.device().launch(Embedding { table: x, ids, out, rows: self.all, width, first_id: 0 })?;
        ids.write(&self.pick(targets, NONE))?;
        Ok(room)
    }

    /// Moves each row of `gradient` to its token's place, with zeros in the others. It overwrites
    /// `ids` and `scratch`.
    ///
    /// No row lies after its token, so it can work in place, from the end, a scratchful at a time.
    pub fn scatter(&self, gradient: &Buffer, ids: &Buffer, scratch: &Buffer) -> Result<()> {
        if self.is_whole() {
            return Ok(());
        }
        ids.write(&self.spread(&Vec::from_iter((0..).take(self.rows())), NONE))?;
        let (device, width) = (gradient.device(), gradient.len() / self.all);
        let at_once = scratch.len() / width.max(1);
        for start in (0..self.all).step_by(at_once).rev() {
            let end = self.all.min(start + at_once);
            let (ids, out) = (&ids.slice(start..end)?, &scratch.slice(0..(end - start) * width)?);
            let rows = self.all;
            device.launch(Embedding { table: gradient, ids, out, rows, width, first_id: 0 })?;
            device.launch(Convert {
                input: out,
                out: &gradient.slice(start * width..end * width)?,
            })?;
        }
        Ok(())
    }
}
