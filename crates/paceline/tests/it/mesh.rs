//! The groups of a mesh, and what every transport does with them.

use std::time::{Duration, Instant};

use paceline::{Axis, DType, Device, Error, Group, Layout, Mesh, Result, Tensor};
use paceline_device::Buffer;
use paceline_device::transport::{Collectives, Operation};

use crate::common::dry_mesh;
use crate::ranks::on_every_transport;

on_every_transport!(
    groups_move_and_combine_buffers,
    Layout::default().data(2).pipeline(3),
    |mesh, device| {
        for group in [mesh.world(), mesh.tensor(), mesh.data(), mesh.pipeline(), mesh.embedding()] {
            check_collectives(group, device)?;
            check_messages(group)?;
        }
        check_transfers(mesh.pipeline(), device)
    }
);

/// Small whole numbers, so that every type holds them and their sums exactly.
fn values(world_rank: usize, len: usize) -> Vec<f32> {
    (0..len).map(|index| ((index * 7 + world_rank * 5) % 23) as f32 - 11.0).collect()
}

/// One bucket with a buffer of each type: an empty one, short ones, and one longer than a cache.
fn bucket(device: &Device, group: &Group) -> Result<Vec<Tensor>> {
    let tensor = |(dtype, part): (DType, usize)| {
        let values = values(group.members()[group.rank()], part * group.size());
        match dtype {
            DType::I32 => Tensor::from_ids(
                device,
                &[values.len()],
                &values.iter().map(|&x| x as i32).collect::<Vec<_>>(),
            ),
            _ => Tensor::new(device, &[values.len()], &values)?.to_dtype(dtype),
        }
    };
    [(DType::F32, 10_001), (DType::F32, 0), (DType::BF16, 3), (DType::F16, 5), (DType::I32, 1)]
        .into_iter()
        .map(tensor)
        .collect()
}

fn buffers(bucket: &[Tensor]) -> Vec<Buffer> {
    bucket.iter().map(|tensor| tensor.buffer().clone()).collect()
}

fn read(tensor: &Tensor) -> Result<Vec<f32>> {
    if tensor.dtype().is_float() {
        tensor.to_vec()
    } else {
        Ok(tensor.to_ids()?.into_iter().map(|id| id as f32).collect())
    }
}

fn check_collectives(group: &Group, device: &Device) -> Result<()> {
    use Operation::{AllGather, AllReduce, ReduceScatter};
    let operations = [AllReduce, ReduceScatter, AllGather];
    let buckets = operations.map(|_| bucket(device, group).unwrap());
    // The first runs in line, and the others are all in flight at once.
    group.run(operations[0], &buffers(&buckets[0]))?;
    let started: Vec<_> =
        (1..3).map(|at| group.start(operations[at], &buffers(&buckets[at]))).collect();
    started.into_iter().try_for_each(|pending| pending?.wait())?;

    for (operation, bucket) in operations.into_iter().zip(buckets) {
        for tensor in bucket {
            let (found, part) = (read(&tensor)?, tensor.len() / group.size());
            let all: Vec<Vec<f32>> =
                group.members().iter().map(|&rank| values(rank, found.len())).collect();
            let own = group.rank() * part..(group.rank() + 1) * part;
            for index in if operation == ReduceScatter { own } else { 0..found.len() } {
                let column = all.iter().map(|values| values[index]);
                let expected = match operation {
                    AllGather => all[index / part][index],
                    _ => column.sum(),
                };
                assert_eq!(
                    found[index], expected,
                    "{operation:?} of {tensor:?} at {index}, {group:?}"
                );
            }
        }
    }
    Ok(())
}

fn check_messages(group: &Group) -> Result<()> {
    let message = |rank: usize| -> Vec<u8> {
        (0..rank * rank * 9_001).map(|index| (index + rank) as u8).collect()
    };
    assert!(
        group.exchange(&message(group.rank()))?
            == (0..group.size()).map(message).collect::<Vec<_>>()
    );
    Ok(())
}

/// The first rank's bucket goes down the line.
fn check_transfers(group: &Group, device: &Device) -> Result<()> {
    let (bucket, rank) = (bucket(device, group)?, group.rank());
    if rank > 0 {
        group.start(Operation::ReceiveFrom(rank - 1), &buffers(&bucket))?.wait()?;
    }
    if rank + 1 < group.size() {
        group.start(Operation::SendTo(rank + 1), &buffers(&bucket))?.wait()?;
    }
    for tensor in bucket {
        assert_eq!(read(&tensor)?, values(group.members()[0], tensor.len()));
    }
    Ok(())
}

#[test]
fn the_tensor_axis_is_innermost_and_the_pipeline_outermost() -> Result<()> {
    let layout = Layout::default().tensor(2).data(2).pipeline(3);
    let members = |mesh: &Mesh| {
        [mesh.tensor(), mesh.data(), mesh.pipeline(), mesh.embedding()]
            .map(|group| group.members().to_vec())
    };
    let real = Mesh::on_threads(layout, |mesh| Ok::<_, Error>(members(mesh)))?;
    assert_eq!(real[3], [vec![2, 3], vec![1, 3], vec![3, 7, 11], vec![3, 11]]);
    assert_eq!(real[6], [vec![6, 7], vec![4, 6], vec![2, 6, 10], vec![6]]);
    assert_eq!(members(&dry_mesh(layout, 6)?.0), real[6]);
    Ok(())
}

#[test]
fn coordinates_and_strides_are_those_of_the_groups() -> Result<()> {
    let layout = Layout::default().tensor(2).data(3).pipeline(2);
    Mesh::on_threads(layout, |mesh| {
        for axis in [Axis::Tensor, Axis::Data, Axis::Pipeline] {
            let (group, rank) = (mesh.group(axis), mesh.world().rank());
            assert_eq!(group.size(), layout.degree(axis));
            assert_eq!(group.rank(), layout.coordinate(rank, axis));
            assert_eq!(group.members()[1] - group.members()[0], layout.stride(axis));
        }
        Ok::<_, Error>(())
    })
    .map(drop)
}

#[test]
fn a_dry_mesh_notes_what_would_move() -> Result<()> {
    let (mesh, movements) = dry_mesh(Layout::default().tensor(8).pipeline(128), 9)?;
    let buffers = buffers(&[Tensor::full(&Device::cpu_with_threads(1)?, &[16], 1.0)?]);
    mesh.tensor().all_reduce(&buffers)?;
    mesh.data().all_gather(&buffers)?;
    let [movement] = &movements.take()[..] else { panic!("a group of one moves nothing") };
    assert_eq!((movement.bytes, &movement.members[..]), (64, &[8, 9, 10, 11, 12, 13, 14, 15][..]));
    Ok(())
}

#[test]
fn a_rank_that_fails_or_panics_stops_the_others_at_once() {
    let began = Instant::now();
    let run = |fault: fn() -> Result<()>| {
        Mesh::on_threads(Layout::default().data(3), |mesh| match mesh.world().rank() {
            2 => fault(),
            rank => mesh.data().barrier().inspect_err(|error| {
                let message = error.to_string();
                assert!(message.starts_with(&format!("rank {rank} was waiting for")), "{message}");
                assert!(message.contains("when the run stopped: rank 2 failed"), "{message}");
            }),
        })
    };
    assert_eq!(
        run(|| Err(Error::invalid("test", "on purpose"))).unwrap_err().to_string(),
        "test: on purpose"
    );
    let panic = std::panic::catch_unwind(|| run(|| panic!("on purpose"))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"on purpose"));
    assert!(began.elapsed() < Duration::from_secs(60));
}

#[test]
fn a_layout_without_ranks_is_refused() {
    let error = Mesh::on_threads(Layout::default().data(0), |_| Ok::<_, Error>(())).unwrap_err();
    assert!(error.to_string().contains("each degree must be at least 1"), "{error}");
}
