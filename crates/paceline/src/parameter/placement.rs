//! Which part of a whole parameter one tensor-parallel rank holds.

use std::ops::Range;

use crate::tensor::elements;
use crate::{Axis, Group, Mesh};

/// Which rows and columns of a whole parameter one tensor-parallel rank holds. The first axis counts
/// the rows, and all others together the columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The whole parameter's shape.
    pub shape: Vec<usize>,
    /// The rows of each of the matrices that are merged in it, such as queries, keys and values.
    pub sections: Vec<usize>,
    /// The runs of its rows that are held here, one after the other.
    pub rows: Vec<Range<usize>>,
    /// The columns that are held of each of those rows.
    pub columns: Range<usize>,
    /// How many of the first local rows count in the gradient's norm and go into checkpoints. The
    /// rest are key and value heads that an earlier tensor rank holds too.
    pub(crate) owned_rows: usize,
    /// Rows of the whole whose copies each see a part of the work, so that their gradients must be
    /// summed over the tensor ranks. Each run of `rows` lies wholly inside or outside them.
    pub(crate) partial: Option<Range<usize>>,
    /// The tensor degree that it was made for.
    pub(crate) ranks: usize,
    /// If it is the matrices of experts one below the other: their number, and the `(rank, ranks)` of
    /// those that share them out.
    pub(crate) stack: Option<(usize, (usize, usize))>,
    /// The axes along which other ranks hold this same part.
    pub(crate) replicated_over: Vec<Axis>,
}

/// Consecutive rows of the whole parameter, and where their columns lie among the local elements.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RowRun {
    /// The rows of the whole parameter.
    pub rows: Range<usize>,
    /// The local elements.
    pub elements: Range<usize>,
}

impl Placement {
    /// All of a tensor.
    pub fn whole(shape: &[usize]) -> Self {
        let (&rows, rest) = shape.split_first().unwrap_or((&1, &[]));
        let (shape, columns) = (shape.to_vec(), 0..elements(rest));
        Self {
            shape,
            sections: vec![rows],
            rows: std::iter::once(0..rows).collect(),
            columns,
            owned_rows: rows,
            partial: None,
            ranks: 1,
            stack: None,
            replicated_over: vec![Axis::Tensor, Axis::Data],
        }
    }

    /// One matrix like this for each of the `experts`, of which this rank of several holds its share.
    pub(crate) fn stacked(&self, experts: usize, (rank, ranks): (usize, usize)) -> Self {
        let (height, own) = (self.shape[0], rank * experts / ranks..(rank + 1) * experts / ranks);
        // An overflow saturates, and then no memory can hold the layer.
        let row =
            |expert: usize, within: usize| expert.saturating_mul(height).saturating_add(within);
        let mut rows: Vec<Range<usize>> = Vec::new();
        for expert in own.clone() {
            for run in self.rows.iter().map(|run| row(expert, run.start)..row(expert, run.end)) {
                match rows.last_mut().filter(|last| last.end == run.start) {
                    Some(last) => last.end = run.end,
                    None => rows.push(run),
                }
            }
        }
        Self {
            shape: vec![row(experts, 0), self.shape[1]],
            sections: self.sections.repeat(experts),
            rows,
            owned_rows: self.owned_rows.saturating_mul(own.len()),
            partial: self.partial.as_ref().map(|_| row(own.start, 0)..row(own.end, 0)),
            stack: Some((experts, (rank, ranks))),
            ..self.clone()
        }
    }

    /// The ranks that share out its experts.
    pub(crate) fn expert_ranks(&self) -> usize {
        self.stack.map_or(1, |(_, (_, ranks))| ranks)
    }

    /// The data and context ranks that hold this same part.
    pub(crate) fn replicas<'a>(&self, mesh: &'a Mesh) -> &'a Group {
        if self.expert_ranks() > 1 { mesh.expert_replicas() } else { mesh.replicas() }
    }

    /// Whether every tensor rank holds the same part.
    pub(crate) fn is_whole_over_tensor_ranks(&self) -> bool {
        let mut shape = self.local_shape();
        shape.iter_mut().take(1).for_each(|rows| *rows *= self.expert_ranks());
        shape == self.shape
    }

    /// Elements in a row of the whole parameter.
    pub fn row_len(&self) -> usize {
        elements(self.shape.get(1..).unwrap_or_default())
    }

    /// The shape of what is held here.
    pub(crate) fn local_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        if let Some(rows) = shape.first_mut() {
            *rows = self.rows.iter().map(Range::len).sum();
        }
        if let [_, columns] = &mut shape[..] {
            *columns = self.columns.len();
        }
        shape
    }

    /// Each run of `rows`, with where it lies locally.
    pub fn runs(&self) -> impl Iterator<Item = RowRun> {
        self.rows.iter().scan(0, |end, rows| {
            let start = std::mem::replace(end, *end + rows.len() * self.columns.len());
            Some(RowRun { rows: rows.clone(), elements: start..*end })
        })
    }

    /// Picks what is held here out of the whole rows that `read` returns, for [`Parameter::load`](crate::Parameter::load).
    pub fn gather<E>(
        &self,
        mut read: impl FnMut(Range<usize>) -> Result<Vec<f32>, E>,
    ) -> Result<Vec<f32>, E> {
        let row_len = self.row_len();
        if let ([rows], true) = (&self.rows[..], self.columns.len() == row_len) {
            return read(rows.clone());
        }
        let mut local = Vec::with_capacity(elements(&self.local_shape()));
        for rows in &self.rows {
            for row in read(rows.clone())?.chunks_exact(row_len.max(1)) {
                local.extend_from_slice(&row[self.columns.clone()]);
            }
        }
        Ok(local)
    }
}
