//! Looking rows up by id.

use paceline_device::{Buffer, kernel};

use crate::tensor::tape::{Backward, Op, unpack};
use crate::{Parameter, Result, Tensor};

/// The table's row for each id, and zeros for ids whose rows another rank holds.
pub(crate) struct Lookup {
    pub table: Parameter,
    /// A row that gets no gradient.
    pub padding_row: Option<usize>,
}

/// `(rows, width, first id)` of the part of a table that is held here.
pub(super) fn extent(table: &Parameter) -> (usize, usize, usize) {
    let first_id = table.placement().rows.first().map_or(0, |rows| rows.start);
    (table.shape()[0], table.shape()[1], first_id)
}

impl Op for Lookup {
    fn name(&self) -> &str {
        "embedding"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let ([ids], (rows, width, first_id)) = (unpack(self, inputs)?, extent(&self.table));
        let out = Tensor::empty(
            self.table.device(),
            self.table.dtype(),
            &[ids.shape(), &[width]].concat(),
        )?;
        let table = &*self.table.hold()?;
        out.launch(kernel::Embedding {
            table,
            ids: &ids.buffer,
            out: &out.buffer,
            rows,
            width,
            first_id,
        })?;
        Ok(vec![out])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (table, ids, gradient) = (self.table.clone(), pass.input(0)?, pass.take_gradient()?);
        let (rows, width, first_id) = extent(&table);
        let gap =
            self.padding_row.and_then(|row| row.checked_sub(first_id)).unwrap_or(rows).min(rows);
        let add = move |all: &Buffer| {
            let mut parts = [0..gap, gap + 1..rows].into_iter().filter(|part| !part.is_empty());
            parts.try_for_each(|part| {
                all.device().launch(kernel::EmbeddingBackward {
                    gradient: &gradient.buffer,
                    ids: &ids.buffer,
                    out: &all.slice(part.start * width..part.end * width)?,
                    rows: part.len(),
                    width,
                    first_id: first_id + part.start,
                })
            })
        };
        pass.defer(move || table.contribute_by_adding(add));
        Ok(())
    }
}
