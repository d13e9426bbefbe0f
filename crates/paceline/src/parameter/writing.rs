//! Overwriting a parameter's weights, in whichever form they are kept.

use std::ops::Range;

use half::{bf16, f16};
use paceline_device::kernel::QuantizeBlocks;
use paceline_device::{Buffer, Stored, compact};

use super::storage::{Phase, Shard, Weights, convert};
use super::{Placement, RowRun, Storage};
use crate::{DType, Result};

/// Settled weights are written in pieces of about this many, so that the device never holds them
/// whole.
const PIECE: usize = 1 << 22;

/// Puts some rows of the weights into an `f32` buffer.
type Source<'a> = &'a dyn Fn(RowRun, &Buffer) -> Result<()>;

impl Weights {
    /// Overwrites all the weights with the floats in `values`.
    pub fn assign(&mut self, placement: &Placement, values: &Buffer) -> Result<()> {
        if self.phase != Phase::Immediate {
            return self.rewrite(placement, &|run, out| convert(&values.slice(run.elements)?, out));
        }
        self.version.advance();
        if self.storage() == Storage::Trainable {
            let Shard { range, master, .. } = self.shard()?;
            master.edit(|master| convert(&values.slice(range)?, master))?;
        }
        convert(values, &self.resident_room()?)
    }

    /// Overwrites all the weights from the host. Frozen and compact ones are rounded there.
    pub fn load(&mut self, placement: &Placement, values: &[f32]) -> Result<()> {
        self.arrival.wait()?;
        let working = match (self.storage(), self.working.dtype()) {
            (Storage::Frozen, DType::BF16 | DType::F16) => self.rounded(&values[self.held()]),
            _ if self.residence.is_compact => {
                self.master()?.write(&compact::pack(&values[self.range()], None))?;
                compact::working_copies(&values[self.held()])
            }
            _ => return self.rewrite(placement, &|run, out| out.write(&values[run.elements])),
        };
        self.version.advance();
        self.working.slice(0..working.len())?.write(&working)
    }

    /// Overwrites this rank's shard from the host. Compact weights take their `moments` with them.
    pub fn load_shard(&mut self, values: &[f32], moments: Option<[&[f32]; 2]>) -> Result<()> {
        let Shard { master, working, .. } = self.shard()?;
        self.version.advance();
        if self.residence.is_compact {
            master.write(&compact::pack(values, moments))?;
            return working.write(&compact::working_copies(values));
        }
        master.write(values)?;
        if self.works_in_f32() { Ok(()) } else { working.write(&self.rounded(values)) }
    }

    /// The bits of `values` in a working copy of 16 bits.
    fn rounded(&self, values: &[f32]) -> Vec<u16> {
        match self.dtype {
            DType::F16 => values.iter().map(|&value| f16::from_f32(value).to_bits()).collect(),
            _ => values.iter().map(|&value| bf16::from_f32(value).to_bits()).collect(),
        }
    }

    /// Overwrites all the weights with what `source` gives for the rows of [`Self::source`]. Compact
    /// ones start as their working copy.
    pub fn rewrite(&mut self, placement: &Placement, source: Source<'_>) -> Result<()> {
        self.arrival.wait()?;
        self.version.advance();
        let device = self.working.device().clone();
        if self.phase != Phase::Immediate {
            return device.outside_peak(|| self.rewrite_in_pieces(&self.source(placement), source));
        }
        let write = |all: &Buffer| {
            placement.runs().try_for_each(|run| source(run.clone(), &all.slice(run.elements)?))
        };
        if self.works_in_f32() {
            write(&self.resident_room()?)
        } else if let (Storage::Trainable, None) = (self.storage(), &self.data) {
            self.master()?
                .edit(|master| write(master).and_then(|()| convert(master, &self.resident_room()?)))
        } else {
            let values = device.allocate(DType::F32, self.len)?;
            write(&values)?;
            self.assign(placement, &values)
        }
    }

    fn rewrite_in_pieces(&self, placement: &Placement, source: Source<'_>) -> Result<()> {
        let (device, width) = (self.working.device(), placement.columns.len());
        let stored_width = self.residence.format.map_or(width, |format| format.row_words(width));
        let master = match self.storage() {
            Storage::Trainable if self.residence.is_compact => {
                self.master()?.clear().map(|()| None)?
            }
            Storage::Trainable if !self.works_in_f32() => Some(self.master()?),
            _ => None,
        };
        let (height, held, mut done) = (PIECE.div_ceil(width.max(1)), self.held(), 0);
        let cut = |rows: &Range<usize>| {
            let end = rows.end;
            rows.clone().step_by(height).map(move |start| start..end.min(start + height))
        };
        for rows in placement.rows.iter().flat_map(cut) {
            let (shape, first) = ([rows.len(), width], done * stored_width);
            let elements = done * width..(done + rows.len()) * width;
            done += rows.len();
            if first >= held.end || done * stored_width <= held.start {
                continue;
            }
            let input = &device.allocate(DType::F32, elements.len())?;
            let out = &device.allocate(self.working.dtype(), rows.len() * stored_width)?;
            source(RowRun { rows, elements }, input)?;
            match self.residence.format {
                Some(format) => device.launch(QuantizeBlocks { input, shape, format, out })?,
                None => convert(input, out)?,
            }
            store_overlap((out, first), (&self.working, &held))?;
            master
                .map_or(Ok(()), |master| store_overlap((input, first), (master, &self.range())))?;
        }
        Ok(())
    }
}

/// Of a `piece` that starts at element `first`, stores what lies in the `range` that `home` keeps.
fn store_overlap(
    (piece, first): (&Buffer, usize),
    (home, range): (&Stored, &Range<usize>),
) -> Result<()> {
    let (start, end) = (first.max(range.start), (first + piece.len()).min(range.end));
    if start >= end {
        return Ok(());
    }
    let target = home.slice(start - range.start..end - range.start)?;
    target.start_storing(&piece.slice(start - first..end - first)?)?.wait()
}
