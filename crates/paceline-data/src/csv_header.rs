//! Finds a table's header, and with it the separator: the row that names the wanted column.

use std::cmp::Reverse;

use super::csv_cells::{Splitter, is_between_rows};

const SEPARATORS: [char; 3] = [',', ';', '\t'];
/// How many rows are searched for the header, without empty lines.
const SEARCHED_ROWS: usize = 30;

/// One of a file's first rows, under one of the separators.
pub(super) struct Header {
    /// Its offset in the text.
    pub start: usize,
    pub separator: u8,
    pub names: Vec<String>,
    /// A space follows each separator.
    pub padded: bool,
    /// The lines above it are no rows of a table.
    pub is_first_row: bool,
}

impl Header {
    /// The row that has `field` among `head`'s first, or else the one that most looks like a header.
    pub(super) fn find(head: &str, field: &str) -> Option<Self> {
        let rows = first_rows(head);
        let (named, others): (Vec<_>, _) = rows.into_iter().partition(|it| it.has(field));
        let rank = |row: &Self| {
            let exact = row.names.iter().any(|name| name == field);
            (!row.is_first_row, !exact, row.start, Reverse(row.names.len()))
        };
        named.into_iter().min_by_key(rank).or_else(|| {
            let first = others.into_iter().filter(|row| row.is_first_row);
            first.max_by_key(|row| (row.names.len(), row.start))
        })
    }

    /// The header of `head`, if most rows below it bear out a table of several columns.
    pub(super) fn of_a_table(head: &str, field: &str) -> Option<Self> {
        // Most text is told from a table without parsing it.
        let (wanted, mut lines) =
            (field.to_ascii_lowercase(), head.lines().take(2 * SEARCHED_ROWS));
        lines.find(|line| line.to_ascii_lowercase().contains(&wanted))?;
        let header = Self::find(head, field).filter(|it| it.has(field) && it.is_first_row)?;
        let below: Vec<_> = (first_rows(head).into_iter())
            .filter(|row| row.separator == header.separator && row.start > header.start)
            .collect();
        let alike = below.iter().filter(|row| row.names.len() == header.names.len()).count();
        let columns = header.names.iter().filter(|name| !name.is_empty()).count();
        (columns > 1 && 2 * alike > below.len()).then_some(header)
    }

    pub(super) fn has(&self, field: &str) -> bool {
        self.names.iter().any(|name| is_named(name, field))
    }
}

/// Whether a header's `cell` stands for `field`, whatever its case and the spaces around it.
pub(super) fn is_named(cell: &str, field: &str) -> bool {
    cell.trim().eq_ignore_ascii_case(field.trim())
}

/// The first rows that are not empty, under each separator that the file may have.
fn first_rows(head: &str) -> Vec<Header> {
    // A first line such as `sep=;` tells Excel the separator.
    let separators = match head.trim_start_matches('"').as_bytes() {
        [b's', b'e', b'p', b'=', stated @ 1..128, b'"' | b'\r' | b'\n', ..] => vec![*stated],
        _ => SEPARATORS.map(|it| it as u8).to_vec(),
    };
    let mut rows = Vec::new();
    for separator in separators {
        let (mut splitter, mut rest) = (Splitter::new(separator), head);
        splitter.drops_padding = true;
        for _ in 0..SEARCHED_ROWS {
            rest = rest.trim_start_matches(is_between_rows);
            if rest.is_empty() {
                break;
            }
            let (start, shape) = (head.len() - rest.len(), splitter.split(rest));
            let names: Vec<_> = splitter.cells().map(|cell| cell.trim().to_owned()).collect();
            if names.iter().any(|name| !name.trim_matches(SEPARATORS).is_empty()) {
                let is_first_row = holds_only_titles(&head[..start], names.len());
                rows.push(Header { start, separator, names, padded: shape.padded, is_first_row });
            }
            rest = &rest[shape.length..];
        }
    }
    rows
}

/// Whether the text `above` a header of so many `columns` can be left out. If it could be rows,
/// the header may be a row too, which happens to hold the field's name.
fn holds_only_titles(above: &str, columns: usize) -> bool {
    let lines = || {
        let lines = above.strip_suffix('\r').unwrap_or(above).lines().flat_map(|it| it.split('\r'));
        lines.map(|line| line.trim_end_matches(|it| it == ' ' || SEPARATORS.contains(&it)))
    };
    let is_one_cell = |line: &str| {
        let quoted = line.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
        quoted.map_or(!line.contains(SEPARATORS), |inside| !inside.contains('"'))
    };
    // The rows of one column look like titles, so there a title must be set apart.
    let sets_apart =
        |line: &str| matches!(line, "" | "\"\"") || line.starts_with('#') || line.contains("sep=");
    lines().all(is_one_cell) && (columns > 1 || lines().next_back().is_none_or(sets_apart))
}
