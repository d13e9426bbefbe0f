//! A whole step of a pipeline, as one of its ranks runs it.

use std::ops::Range;

use paceline_schedule::{MicroBatch, Program, Rank, Schedule, Stage, StageMap};

use super::batch::Batch;
use super::{Recompute, execute, refused};
use crate::nn::Layer;
use crate::tensor::tape::backward;
use crate::{Context, DType, Device, Error, Group, Mesh, Result, Tensor};

/// One rank of a pipeline: which stages it holds, and in which order it works on micro-batches.
///
/// The stages act as a [`Sequential`](crate::nn::Sequential) of them would on one device, dropout
/// included.
///
/// ```
/// use paceline::nn::{Init, Linear};
/// use paceline::pipeline::{Pipeline, Schedule};
/// use paceline::{Context, Device, Layout, Mesh, Result, Tensor};
///
/// let losses = Mesh::on_threads(Layout::default().pipeline(2), |mesh| -> Result<_> {
///     let device = Device::cpu_with_threads(1)?;
///     let pipeline = Pipeline::new(mesh, &device, Schedule::Interleaved, 2)?.micro_batches(4);
///     let init = Init::new(&device, 0);
///     let build = |stage| Linear::new(&mut init.scope(&format!("{stage}")), 4, 4);
///     let stages = pipeline.stages().map(build).collect::<Result<Vec<_>>>()?;
///
///     let batch = Tensor::normal(&device, &[12, 4], 1)?;
///     pipeline.step(&stages, &[batch], &mut Context::training(0), |outputs, _rows| {
///         outputs[0].mul(&outputs[0])?.mean()
///     })
/// })?;
/// assert!(losses[0].is_none() && losses[1].is_some());
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pipeline {
    group: Group,
    device: Device,
    schedule: Schedule,
    map: StageMap,
    micro_batches: usize,
    recompute: Recompute,
}

impl Pipeline {
    /// This rank of `mesh`'s pipeline axis, with `stages_per_rank` stages on `device`. It starts
    /// with one micro-batch for each rank, and no recomputation.
    pub fn new(
        mesh: &Mesh,
        device: &Device,
        schedule: Schedule,
        stages_per_rank: usize,
    ) -> Result<Self> {
        let (group, device) = (mesh.pipeline().clone(), device.clone());
        let map = schedule.stage_map(group.size(), stages_per_rank).map_err(refused)?;
        Ok(Self {
            micro_batches: group.size(),
            group,
            device,
            schedule,
            map,
            recompute: Recompute::Never,
        })
    }

    /// Cuts each batch into this many parts, or into single rows if it has fewer. Their sizes may differ by a row.
    #[must_use]
    pub fn micro_batches(self, micro_batches: usize) -> Self {
        Self { micro_batches, ..self }
    }

    /// Makes each stage a recomputed region for these micro-batches.
    #[must_use]
    pub fn recompute(self, recompute: Recompute) -> Self {
        Self { recompute, ..self }
    }

    /// Which rank holds which stage, and which stages are the first and the last.
    pub fn stage_map(&self) -> StageMap {
        self.map
    }

    /// The stages of this rank, in the order in which [`Self::step`] takes them.
    pub fn stages(&self) -> impl ExactSizeIterator<Item = Stage> + use<> {
        self.map.stages_of(Rank(self.group.rank()))
    }

    /// Runs forward and backward over a batch, and adds to the gradients of this rank's `stages`.
    /// All ranks call it together. The rank of the last stage gets the loss, as an `f32` scalar.
    ///
    /// `inputs` have the samples along their first axis. Only the rank of the first stage reads them,
    /// and sends gradients to those that are tracked; the others need just the same number of rows.
    /// `criterion` is given the last stage's outputs for some rows of the batch, and returns their
    /// *mean* loss. Each mean counts by its share of the rows.
    pub fn step<L: Layer>(
        &self,
        stages: &[L],
        inputs: &[Tensor],
        context: &mut Context,
        mut criterion: impl FnMut(&[Tensor], Range<usize>) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        let mut batch = Batch::new("pipeline", inputs, self.micro_batches)?;
        let program =
            Program::new(self.schedule, self.map, batch.micro_batches()).map_err(refused)?;
        let loss = self.run(&program, stages, &mut batch, context, &mut criterion)?;
        let reached = inputs
            .iter()
            .zip(batch.gradients()?)
            .filter_map(|(input, gradient)| Some((input.clone(), gradient?)));
        backward(reached.collect(), None).map(|()| loss)
    }

    /// Like [`Self::step`] with forwards alone: it keeps no activations and touches no gradient.
    pub fn evaluate<L: Layer>(
        &self,
        stages: &[L],
        inputs: &[Tensor],
        context: &mut Context,
        mut criterion: impl FnMut(&[Tensor], Range<usize>) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        let mut batch = Batch::new("pipeline", inputs, self.micro_batches)?;
        let program = Program::forward_only(self.map, batch.micro_batches()).map_err(refused)?;
        self.run(&program, stages, &mut batch, context, &mut criterion)
    }

    fn run<L: Layer>(
        &self,
        program: &Program,
        stages: &[L],
        batch: &mut Batch,
        context: &mut Context,
        criterion: &mut impl FnMut(&[Tensor], Range<usize>) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        if stages.len() != self.map.stages_per_rank() {
            let reason = format!(
                "this rank has {} stages, and was given {}",
                self.map.stages_per_rank(),
                stages.len()
            );
            return Err(Error::invalid("pipeline", reason));
        }
        let pass = context.advance();
        let mut forward = |stage: Stage, micro_batch: MicroBatch, inputs: Vec<Tensor>| {
            let inputs = if stage == self.map.first() {
                batch.feed(micro_batch, &self.device)?
            } else {
                inputs
            };
            let rows = batch.rows(micro_batch);
            let context = &mut pass.fork(stage.0 as u64).for_rows(rows.clone(), &self.device)?;
            let layer = || stages[self.map.slot_of(stage)].forward_many(inputs, context);
            let outputs = self.recompute.run(micro_batch, program.micro_batches(), layer)?;
            if stage != self.map.last() {
                return Ok(outputs);
            }
            let mean = criterion(&outputs, rows)?;
            if mean.len() != 1 {
                return Err(Error::invalid(
                    "pipeline",
                    format!("the criterion must give a scalar, not {mean:?}"),
                ));
            }
            Ok(vec![mean.to_dtype(DType::F32)?.reshape(&[])?.scale(batch.weight(micro_batch))?])
        };
        let mut losses = execute(program, &self.group, &self.device, &mut forward)?.into_iter();
        losses.next().map(|first| losses.try_fold(first, |sum, loss| sum.add(&loss))).transpose()
    }
}
