//! The copies and sums behind an operation between threads.
//!
//! Values pass through a small piece of host memory that stays in the cache, so the same code
//! serves buffers on the host and on any GPU.

use std::ops::{Add, Range};

use bytemuck::Pod;
use half::{bf16, f16};

use super::Posted;
use crate::transport::Operation;
use crate::{Buffer, DType, Result, Target};

/// Some elements of each buffer of a bucket, read from `sources` and written to `targets`.
pub(super) struct Job {
    /// Whether it adds up the sources. Otherwise it copies a single one.
    sums: bool,
    pieces: Vec<Piece>,
}

struct Piece {
    sources: Vec<Buffer>,
    targets: Vec<Buffer>,
    range: Range<usize>,
}

/// Whether two ranks have posted their sides of the same operation.
fn agree(first: &Posted, second: &Posted) -> bool {
    use Operation::{ReceiveFrom, SendTo};
    match (first, second) {
        (Posted::Bytes(first), Posted::Bytes(second)) => first.len() == second.len(),
        (Posted::Buffers(first, ours), Posted::Buffers(second, theirs)) => {
            let form = |buffer: &Buffer| (buffer.dtype(), buffer.len());
            let fit = match (first, second) {
                (SendTo(_), ReceiveFrom(_)) | (ReceiveFrom(_), SendTo(_)) => true,
                _ => first == second && first.peer().is_none(),
            };
            fit && ours.iter().map(form).eq(theirs.iter().map(form))
        }
        _ => false,
    }
}

fn describe(posted: &Posted) -> String {
    match posted {
        Posted::Buffers(operation, buffers) => format!("{} of {buffers:?}", operation.name()),
        Posted::Bytes(bytes) => format!("a message of {} bytes", bytes.len()),
    }
}

/// The jobs of what the ranks of one operation have posted, or else their messages joined.
pub(super) fn cut(posted: Vec<Posted>) -> Result<(Vec<Job>, Vec<u8>), String> {
    if let Some(other) = posted.iter().skip(1).find(|other| !agree(&posted[0], other)) {
        return Err(format!(
            "one rank started {} and another {}",
            describe(&posted[0]),
            describe(other)
        ));
    }
    let (mut buckets, mut gathered, mut operation) = (Vec::new(), Vec::new(), None);
    for posted in posted {
        match posted {
            Posted::Bytes(bytes) => gathered.extend(bytes),
            Posted::Buffers(own, buffers) => {
                operation.get_or_insert(own);
                buckets.push(buffers);
            }
        }
    }
    let jobs = |operation| (0..buckets.len()).map(|part| job(operation, &buckets, part)).collect();
    let jobs: Result<Vec<Job>> = operation.map_or(Ok(Vec::new()), jobs);
    Ok((jobs.map_err(|error| error.to_string())?, gathered))
}

/// The work on one part of each buffer. `operation` is as the owner of `buckets[0]` sees it.
fn job(operation: Operation, buckets: &[Vec<Buffer>], part: usize) -> Result<Job> {
    let all = || (0..buckets.len()).collect::<Vec<_>>();
    let (sums, sources, targets) = match operation {
        Operation::SendTo(_) => (false, vec![0], vec![1]),
        Operation::ReceiveFrom(_) => (false, vec![1], vec![0]),
        Operation::AllReduce => (true, all(), all()),
        Operation::ReduceScatter => (true, all(), vec![part]),
        Operation::AllGather => {
            (false, vec![part], all().into_iter().filter(|&rank| rank != part).collect())
        }
        Operation::AllToAll => return deliveries(buckets, part),
    };
    let piece = |(index, buffer): (usize, &Buffer)| {
        let of = |ranks: &[usize]| ranks.iter().map(|&rank| buckets[rank][index].clone()).collect();
        let start = |part: usize| buffer.len() * part / buckets.len();
        Piece { sources: of(&sources), targets: of(&targets), range: start(part)..start(part + 1) }
    };
    Ok(Job { sums, pieces: buckets[0].iter().enumerate().map(piece).collect() })
}

/// What all ranks have for `receiver` in an all-to-all.
fn deliveries(buckets: &[Vec<Buffer>], receiver: usize) -> Result<Job> {
    let len = buckets[0][0].len() / buckets.len();
    let part = |buffer: &Buffer, rank: usize| buffer.slice(rank * len..(rank + 1) * len);
    let piece = |sender: usize| {
        let sources = vec![part(&buckets[sender][0], receiver)?];
        Ok(Piece { sources, targets: vec![part(&buckets[receiver][1], sender)?], range: 0..len })
    };
    Ok(Job { sums: false, pieces: (0..buckets.len()).map(piece).collect::<Result<_>>()? })
}

impl Job {
    pub(super) fn run(self) -> Result<()> {
        self.pieces.iter().try_for_each(|piece| match piece.sources[0].dtype() {
            _ if !self.sums => piece.copy(),
            DType::I32 => piece.sum(|x: i32| x, i32::wrapping_add, |x| x),
            DType::BF16 => piece.sum(bf16::to_f32, f32::add, bf16::from_f32),
            DType::F16 => piece.sum(f16::to_f32, f32::add, f16::from_f32),
            _ => piece.sum(|x: f32| x, f32::add, |x| x),
        })
    }
}

impl Piece {
    /// The range in steps that fit the cache, or on a GPU that are worth a round trip.
    fn steps(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let on_host = self.sources[0].device().info().target == Target::Cpu;
        let (step, end) = (if on_host { 1 << 13 } else { 1 << 22 }, self.range.end);
        self.range.clone().step_by(step).map(move |start| start..end.min(start + step))
    }

    fn read<T: Pod>(source: &Buffer, step: &Range<usize>, values: &mut Vec<T>) -> Result<()> {
        let source = source.slice(step.clone())?;
        values.resize(source.bytes() / size_of::<T>(), T::zeroed());
        source.read_into(values)
    }

    fn write<T: Pod>(&self, step: &Range<usize>, values: &[T]) -> Result<()> {
        self.targets.iter().try_for_each(|target| target.slice(step.clone())?.write(values))
    }

    fn copy(&self) -> Result<()> {
        let mut bytes: Vec<u8> = Vec::new();
        self.steps().try_for_each(|step| {
            Self::read(&self.sources[0], &step, &mut bytes)?;
            self.write(&step, &bytes)
        })
    }

    /// Adds the sources in rank order in the wide type, and rounds once.
    fn sum<T: Pod, W: Copy>(
        &self,
        widen: impl Fn(T) -> W,
        add: impl Fn(W, W) -> W,
        narrow: impl Fn(W) -> T,
    ) -> Result<()> {
        let (mut values, mut totals): (Vec<T>, Vec<W>) = (Vec::new(), Vec::new());
        for step in self.steps() {
            Self::read(&self.sources[0], &step, &mut values)?;
            totals.clear();
            totals.extend(values.iter().map(|&value| widen(value)));
            for source in &self.sources[1..] {
                Self::read(source, &step, &mut values)?;
                for (total, &value) in totals.iter_mut().zip(&values) {
                    *total = add(*total, widen(value));
                }
            }
            for (value, &total) in values.iter_mut().zip(&totals) {
                *value = narrow(total);
            }
            self.write(&step, &values)?;
        }
        Ok(())
    }
}
