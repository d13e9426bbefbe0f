//! Looking rows up by id.

use paceline_device::kernel;

use crate::tape::{Backward, Op, unpack};
use crate::{Parameter, Result, Tensor};

/// The table's row for each id, and zeros for ids whose rows another rank holds.
pub(crate) struct Lookup(pub Parameter);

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
        let ([ids], (rows, width, first_id)) = (unpack(self, inputs)?, extent(&self.0));
        let out =
            Tensor::empty(self.0.device(), self.0.dtype(), &[ids.shape(), &[width]].concat())?;
        let table = &self.0.working()?;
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
        let (table, ids, gradient) = (self.0.clone(), pass.input(0)?, pass.take_gradient()?);
        pass.defer(move || {
            let ((rows, width, first_id), out) = (extent(&table), &table.gradient_or_zeros()?);
            let (gradient, ids) = (&gradient.buffer, &ids.buffer);
            out.device().launch(kernel::EmbeddingBackward {
                gradient,
                ids,
                out,
                rows,
                width,
                first_id,
            })
        });
        Ok(())
    }
}
