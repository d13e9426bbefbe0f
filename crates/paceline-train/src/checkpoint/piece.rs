//! Rectangles of logical tensors, and their names in a checkpoint's files.

use std::fmt::Write;
use std::ops::Range;

use paceline::Placement;

/// Which of a parameter's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind<'a> {
    /// The master weights.
    Weights,
    /// What the optimizer keeps under this name, such as `first_moment`.
    State(&'a str),
}

impl Kind<'_> {
    /// The name of these values of the logical tensor `tensor`.
    pub(super) fn of(self, tensor: &str) -> String {
        match self {
            Self::Weights => format!("weights/{tensor}"),
            Self::State(name) => format!("{name}/{tensor}"),
        }
    }
}

/// Some rows and columns of a logical tensor. A vector has one column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rectangle {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

impl Rectangle {
    /// All of a tensor.
    pub fn whole(shape: &[usize]) -> Self {
        let extent = |axis: usize| 0..shape.get(axis).copied().unwrap_or(1);
        Self { rows: extent(0), columns: extent(1) }
    }

    /// Maps a range of a rank's local `elements` to rectangles of the logical tensor, in order.
    /// Each run of rows gives at most three: the end of a row, whole rows, and the start of a row.
    pub fn covering(placement: &Placement, elements: &Range<usize>) -> Vec<Self> {
        let (width, left) = (placement.columns.len(), placement.columns.start);
        let mut rectangles = Vec::new();
        for part in placement.runs() {
            let mut rest = overlap(&part.elements, elements);
            while !rest.is_empty() {
                let offset = rest.start - part.elements.start;
                let (row, column) = (part.rows.start + offset / width, offset % width);
                let (rows, columns) = match rest.len() / width {
                    rows @ 1.. if column == 0 => (rows, width),
                    _ => (1, rest.len().min(width - column)),
                };
                let column = left + column;
                rectangles.push(Self { rows: row..row + rows, columns: column..column + columns });
                rest.start += rows * columns;
            }
        }
        rectangles
    }

    pub fn area(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    pub fn within(&self, other: &Self) -> Self {
        Self {
            rows: overlap(&self.rows, &other.rows),
            columns: overlap(&self.columns, &other.columns),
        }
    }

    /// The row-major index, within this rectangle, of an element of the logical tensor.
    pub fn index(&self, row: usize, column: usize) -> usize {
        (row - self.rows.start) * self.columns.len() + column - self.columns.start
    }

    /// Its name and shape in a file, as a part of the tensor `name` of `shape`.
    pub fn stored_as(&self, mut name: String, shape: &[usize]) -> (String, Vec<usize>) {
        let axes = [&self.rows, &self.columns].into_iter().take(shape.len());
        if *self != Self::whole(shape) {
            let starts: Vec<_> = axes.clone().map(|axis| axis.start.to_string()).collect();
            let _ = write!(name, "@{}", starts.join(","));
        }
        (name, axes.map(Range::len).collect())
    }

    /// The inverse of [`Self::stored_as`].
    pub fn parse<'a>(stored: &'a str, shape: &[usize]) -> Option<(&'a str, Self)> {
        let Some((name, starts)) = stored.split_once('@') else {
            return Some((stored, Self::whole(shape)));
        };
        let mut axes = starts.split(',').zip(shape).map(|(start, &len)| {
            let start: usize = start.parse().ok()?;
            Some(start..start.checked_add(len)?)
        });
        Some((name, Self { rows: axes.next()??, columns: axes.next().unwrap_or(Some(0..1))? }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flat_range_is_covered_in_order_and_its_names_read_back() {
        let shape = [9, 8];
        let mut placement = Placement::whole(&shape);
        (placement.rows, placement.columns) = (vec![1..4, 6..8], 2..5);
        let cells = |Rectangle { rows, columns }: Rectangle| {
            rows.flat_map(move |row| columns.clone().map(move |column| (row, column)))
        };
        let held =
            placement.rows.iter().map(|rows| Rectangle { rows: rows.clone(), columns: 2..5 });
        let held: Vec<_> = held.flat_map(cells).collect();
        for (start, end) in (0..=15).flat_map(|end| (0..=end).map(move |start| (start, end))) {
            let rectangles = Rectangle::covering(&placement, &(start..end));
            assert!(rectangles.len() <= 4);
            for rectangle in &rectangles {
                let (name, stored) = rectangle.stored_as("w".into(), &shape);
                assert_eq!(Rectangle::parse(&name, &stored), Some(("w", rectangle.clone())));
            }
            assert_eq!(
                rectangles.into_iter().flat_map(cells).collect::<Vec<_>>(),
                held[start..end]
            );
        }
    }
}
