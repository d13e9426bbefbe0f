//! Sorts the ranks into kinds that allocate alike, so that one dry run stands for many ranks.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use paceline::internal::{Managed, Shards};
use paceline::nn::Storage;
use paceline::{Axis, Layout};
use paceline_device::Info;
use rayon::prelude::*;

use super::dry_run::rehearse;
use crate::Result;
use crate::model::{Mlps, Structure};
use crate::run_file::Run;
use crate::step::Trainer;

/// What can make a rank allocate differently from others that run the same stages.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Signature {
    samples: usize,
    /// Each parameter's shape on this rank, and the columns that it keeps: whole blocks, if it is quantized.
    shapes: Vec<(Vec<usize>, usize)>,
    /// The length of the shard of each that trains.
    shards: Vec<usize>,
    /// Of the tensor ranks whose outputs are summed, the first adds the bias.
    adds_biases: bool,
}

/// For each world rank, the first rank of its kind.
pub(super) fn representatives(run: &Run, structure: &Structure, info: &Info) -> Result<Vec<usize>> {
    let layout @ Layout { tensor, pipeline, .. } = run.parallel.layout();
    // Context ranks lie next within the data ranks, and count as such here.
    let data = layout.data * layout.context;
    if layout.ranks() == pipeline {
        return Ok((0..pipeline).collect());
    }
    // A rank's distance from the first one of its pipeline rank.
    let offset = |data_rank: usize, tensor_rank: usize| {
        data_rank * layout.stride(Axis::Context) + tensor_rank * layout.stride(Axis::Tensor)
    };
    let of_stages = |pipeline_rank: usize| {
        let world_rank = |data_rank, tensor_rank| {
            pipeline_rank * layout.stride(Axis::Pipeline) + offset(data_rank, tensor_rank)
        };
        let (mut firsts, mut slice) = (HashMap::new(), vec![0; layout.stride(Axis::Pipeline)]);
        for tensor_rank in 0..tensor {
            let sign =
                |data_rank| signature(run, structure, info, world_rank(data_rank, tensor_rank));
            let own = sign(0)?;
            // Tensor ranks with equal shapes are sharded alike over the data ranks.
            let twin = *firsts.entry(own.clone()).or_insert(tensor_rank);
            let mut starts = vec![0];
            if twin == tensor_rank {
                find_changes(0..=data - 1, [&own, &sign(data - 1)?], &sign, &mut starts)?;
            }
            for data_rank in 0..data {
                let start = starts[starts.partition_point(|&start| start <= data_rank) - 1];
                slice[offset(data_rank, tensor_rank)] = match twin == tensor_rank {
                    true => world_rank(start, tensor_rank),
                    false => slice[offset(data_rank, twin)],
                };
            }
        }
        Ok(slice)
    };
    let slices = (0..pipeline).into_par_iter().map(of_stages);
    Ok(slices.collect::<Result<Vec<_>>>()?.concat())
}

/// Finds by bisection the data ranks in `ranks` whose signature differs from the previous rank's.
/// Sizes never grow with the rank, so if both `ends` are equal, so is everything between them.
fn find_changes(
    ranks: RangeInclusive<usize>,
    ends: [&Signature; 2],
    sign: &dyn Fn(usize) -> Result<Signature>,
    changes: &mut Vec<usize>,
) -> Result<()> {
    let (first, last) = ranks.into_inner();
    if ends[0] == ends[1] {
        return Ok(());
    }
    if last == first + 1 {
        changes.push(last);
        return Ok(());
    }
    let middle = first.midpoint(last);
    let between = sign(middle)?;
    find_changes(first..=middle, [ends[0], &between], sign, changes)?;
    find_changes(middle..=last, [&between, ends[1]], sign, changes)
}

fn signature(run: &Run, structure: &Structure, info: &Info, rank: usize) -> Result<Signature> {
    rehearse(run, structure, (info, rank), Storage::Trainable, |runner, _| {
        let (samples, layers) =
            (runner.share(run.train.batch_size).len(), &structure.architecture.layers);
        let has_biases = layers.iter().any(|layer| {
            layer.mixer.attention().is_some_and(|it| it.out_bias)
                || matches!(&layer.mlp, Mlps::Dense(it) if it.bias)
        });
        let adds_biases = has_biases && runner.mesh.tensor().rank() == 0;
        let parameters = runner.model.held().iter().map(|it| &it.parameter);
        let shapes = parameters
            .map(|it| (it.shape().to_vec(), it.source_placement().columns.len()))
            .collect();
        let states = Trainer::new(runner)?.optimizer.shard_states()?;
        let shards = states.iter().map(|state| state.range.len()).collect();
        Ok(Signature { samples, shapes, shards, adds_biases })
    })
}
