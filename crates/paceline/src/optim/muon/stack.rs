//! The matrices in one parameter, and their ways between the ranks that hold parts of them.

use std::ops::Range;
use std::slice;

use paceline_device::Buffer;
use paceline_device::kernel::Fill;
use paceline_device::transport::Collectives;

use crate::ops::copy_rows;
use crate::optim::update::Update;
use crate::{DType, Group, Placement, Result};

/// The rows of a whole parameter that the tensor ranks hold between them, cut into matrices.
pub(super) struct Stack<'a> {
    pub update: Update<'a>,
    placement: &'a Placement,
    /// The rows of each matrix, one after the other.
    matrices: Vec<Range<usize>>,
}

impl<'a> Stack<'a> {
    pub fn new(update: Update<'a>) -> Self {
        let placement = update.parameter.placement();
        let splits = update.rule.splits_sections || placement.stack.is_some();
        let heights = if splits { &placement.sections[..] } else { &placement.shape[..1] };
        let all =
            heights.iter().scan(0, |end, height| Some(std::mem::replace(end, *end + height)..*end));
        let (rank, ranks) = placement.stack.map_or((0, 1), |(_, place)| place);
        let each = heights.len() / ranks;
        Self { update, placement, matrices: all.skip(rank * each).take(each).collect() }
    }

    fn first_row(&self) -> usize {
        self.matrices.first().map_or(0, |rows| rows.start)
    }

    /// The elements of all its matrices.
    pub fn len(&self) -> usize {
        self.matrices.iter().map(Range::len).sum::<usize>() * self.placement.row_len()
    }

    /// Each matrix's shape, and its place in `whole`.
    pub fn matrices(&self, whole: &Buffer) -> Result<Vec<([usize; 2], Buffer)>> {
        let (width, first) = (self.placement.row_len(), self.first_row());
        let matrix = |rows: &Range<usize>| {
            Ok((
                [rows.len(), width],
                whole.slice((rows.start - first) * width..(rows.end - first) * width)?,
            ))
        };
        self.matrices.iter().map(matrix).collect()
    }

    /// Runs of this tensor rank's elements, each with the longer side of the matrices that it lies in.
    pub fn sides(&self) -> Vec<(Range<usize>, usize)> {
        let (mut runs, mut end) = (Vec::<(Range<usize>, usize)>::new(), 0);
        for rows in &self.matrices {
            let common = |own: &Range<usize>| {
                own.end.min(rows.end).saturating_sub(own.start.max(rows.start))
            };
            let (start, side) = (end, rows.len().max(self.placement.row_len()));
            end += self.placement.rows.iter().map(common).sum::<usize>()
                * self.placement.columns.len();
            match runs.last_mut().filter(|last| last.1 == side) {
                Some(last) => last.0.end = end,
                None => runs.push((start..end, side)),
            }
        }
        runs
    }

    /// `bf16` zeros. A sum over ranks of which all but one give these is that one's values.
    pub fn zeros(&self, len: usize) -> Result<Buffer> {
        let out = self.update.parameter.device().0.allocate(DType::BF16, len)?;
        out.device().launch(Fill { out: &out, value: 0.0 }).map(|()| out)
    }

    /// All its matrices, from each `tensor` rank's `local` part.
    pub fn joined(&self, local: Buffer, tensor: &Group) -> Result<Buffer> {
        if tensor.size() == 1 {
            return Ok(local);
        }
        let whole = self.zeros(self.len())?;
        let is_copy = self.placement.is_whole_over_tensor_ranks() && tensor.rank() > 0;
        let owned =
            if is_copy { 0 } else { self.placement.owned_rows * self.placement.columns.len() };
        self.each_run(owned, &local, &whole, copy_rows)?;
        tensor.all_reduce(slice::from_ref(&whole)).map(|()| whole)
    }

    /// This rank's part of the matrices that one of the `tensor` ranks has as `whole`.
    pub fn parted(&self, whole: Option<Buffer>, tensor: &Group) -> Result<Buffer> {
        let whole = whole.map_or_else(|| self.zeros(self.len()), Ok)?;
        if tensor.size() == 1 {
            return Ok(whole);
        }
        tensor.all_reduce(slice::from_ref(&whole))?;
        let local = self.zeros(self.update.parameter.padded_len())?;
        self.each_run(usize::MAX, &local, &whole, |shape, local, whole| {
            copy_rows(shape, whole, local)
        })?;
        Ok(local)
    }

    /// Gives `copy` each run of rows among the first `len` elements of `local`: its shape, and its
    /// place and stride there and in `whole`.
    fn each_run(
        &self,
        len: usize,
        local: &Buffer,
        whole: &Buffer,
        copy: impl Fn([usize; 2], (&Buffer, usize), (&Buffer, usize)) -> Result<()>,
    ) -> Result<()> {
        let (columns, width) = (&self.placement.columns, self.placement.row_len());
        for run in self.placement.runs().filter(|run| run.elements.start < len) {
            let rows = (run.elements.end.min(len) - run.elements.start) / columns.len();
            let start = (run.rows.start - self.first_row()) * width + columns.start;
            let own = (&local.skip(run.elements.start)?, columns.len());
            copy([rows, columns.len()], own, (&whole.skip(start)?, width))?;
        }
        Ok(())
    }
}
