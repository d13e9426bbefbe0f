//! Cuts a batch into micro-batches, and joins their gradients again.

use std::ops::Range;

use paceline_schedule::MicroBatch;

use super::executor::handle;
use crate::{Device, Error, Result, Tensor};

/// The inputs of one step, all with the samples along their first axis.
#[derive(Clone)]
pub(super) struct Batch {
    inputs: Vec<Tensor>,
    rows: usize,
    micro_batches: usize,
    /// For each micro-batch that has been fed, where the gradients of its inputs collect.
    leaves: Vec<Vec<Tensor>>,
}

impl Batch {
    /// Plans `micro_batches`, or one for each row if there are fewer rows than that.
    pub fn new(op: &str, inputs: &[Tensor], micro_batches: usize) -> Result<Self> {
        let rows = inputs.first().and_then(|input| input.shape().first().copied()).unwrap_or(0);
        if rows == 0 || inputs.iter().any(|input| input.shape().first() != Some(&rows)) {
            let reason = format!(
                "needs inputs with the same number of rows, at least one, and got {inputs:?}"
            );
            return Err(Error::invalid(op, reason));
        }
        Ok(Self {
            inputs: inputs.to_vec(),
            rows,
            micro_batches: micro_batches.min(rows),
            leaves: Vec::new(),
        })
    }

    pub fn micro_batches(&self) -> usize {
        self.micro_batches
    }

    /// The rows of a micro-batch. The first ones take a row more where the batch does not divide.
    pub fn rows(&self, micro_batch: MicroBatch) -> Range<usize> {
        let (each, spare) = (self.rows / self.micro_batches, self.rows % self.micro_batches);
        let start = |index: usize| index * each + index.min(spare);
        start(micro_batch.0)..start(micro_batch.0 + 1)
    }

    /// The share of the batch's rows that a micro-batch has.
    pub fn weight(&self, micro_batch: MicroBatch) -> f32 {
        (self.rows(micro_batch).len() as f64 / self.rows as f64) as f32
    }

    /// The next micro-batch's inputs on `device`, each at the start of a tape of its own.
    pub fn feed(&mut self, micro_batch: MicroBatch, device: &Device) -> Result<Vec<Tensor>> {
        let cut = |input: &Tensor| {
            let part = input.detach().narrow(0, self.rows(micro_batch))?.to_device(device)?;
            Ok(if input.is_tracked() { part.tracked() } else { part })
        };
        let parts: Vec<Tensor> = self.inputs.iter().map(cut).collect::<Result<_>>()?;
        self.leaves.push(parts.iter().map(handle).collect::<Result<_>>()?);
        Ok(parts)
    }

    /// After backward: each input's gradient, on its device, unless none has reached it.
    pub fn gradients(&self) -> Result<Vec<Option<Tensor>>> {
        let join = |(index, input): (usize, &Tensor)| {
            let parts: Vec<Option<Tensor>> =
                self.leaves.iter().map(|leaves| leaves[index].gradient()).collect();
            let Some(any) = parts.iter().flatten().next().cloned() else { return Ok(None) };
            let or_zeros = |(micro_batch, part): (usize, Option<Tensor>)| {
                let shape =
                    [&[self.rows(MicroBatch(micro_batch)).len()], &input.shape()[1..]].concat();
                part.map_or_else(|| Tensor::filled(&any.device(), any.dtype(), &shape, 0.0), Ok)
            };
            let parts: Vec<Tensor> =
                parts.into_iter().enumerate().map(or_zeros).collect::<Result<_>>()?;
            Tensor::concatenate(&parts, 0)?.to_device(&input.device()).map(Some)
        };
        self.inputs.iter().enumerate().map(join).collect()
    }
}
