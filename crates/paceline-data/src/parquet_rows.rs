//! One column of strings from a Parquet file, a page at a time.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::File;
use std::io;

use parquet::basic::{Compression, Type};
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::ByteArrayType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::SchemaDescriptor;

use super::parquet_footer;
use super::row_errors::missing_field;

/// Each value keeps its whole page alive, so few are held at once.
const ROWS_AT_A_TIME: usize = 64;

/// Calls `row` with each value of the column `field`, and moves `read_bytes` along in proportion.
pub(super) fn read(
    file: File,
    field: &str,
    read_bytes: &Cell<u64>,
    row: &mut dyn FnMut(&str) -> io::Result<()>,
) -> io::Result<()> {
    parquet_footer::check(&file)?;
    let file_bytes = file.metadata()?.len();
    let reader = SerializedFileReader::new(file).map_err(|cause| {
        io::Error::other(format!("not a Parquet file, or a cut-off one: {cause}"))
    })?;
    let metadata = reader.metadata().file_metadata();
    let column = find_column(metadata.schema_descr(), field)?;
    let stated_rows = metadata.num_rows();
    let (mut values, mut levels) = (Vec::new(), Vec::new());
    let mut rows = 0;
    for group in 0..reader.num_row_groups() {
        let compression = reader.metadata().row_group(group).column(column).compression();
        if matches!(compression, Compression::BROTLI(_) | Compression::LZO) {
            return Err(after(rows, "compressed with Brotli or LZO; save it with snappy or zstd"));
        }
        let pages = (reader.get_row_group(group))
            .and_then(|group| group.get_column_reader(column))
            .map_err(|cause| after(rows, cause))?;
        let mut pages = get_typed_column_reader::<ByteArrayType>(pages);
        loop {
            values.clear();
            levels.clear();
            let (count, ..) = pages
                .read_records(ROWS_AT_A_TIME, Some(&mut levels), None, &mut values)
                .map_err(|cause| after(rows, cause))?;
            if count == 0 {
                break;
            }
            if let Some(null) = levels.iter().position(|&level| level == 0) {
                let cause = format!("field {field:?} is null, not a string");
                return Err(after(rows + null as i64, cause));
            }
            for value in &values {
                row(str::from_utf8(value.data()).map_err(|cause| after(rows, cause))?)?;
                rows += 1;
            }
            let share = (rows as f64 / stated_rows as f64).min(1.0);
            read_bytes.set((share * file_bytes as f64) as u64);
        }
    }
    if rows != stated_rows {
        let cause = format!("the file is damaged: it states {stated_rows} rows and holds {rows}");
        return Err(io::Error::other(cause));
    }
    Ok(())
}

/// An error in the row that follows `rows` good ones.
fn after(rows: i64, cause: impl Display) -> io::Error {
    io::Error::other(format!("row {}: {cause}", rows + 1))
}

fn find_column(schema: &SchemaDescriptor, field: &str) -> io::Result<usize> {
    let strings = schema.columns().iter().position(|column| {
        column.path().parts() == [field]
            && column.physical_type() == Type::BYTE_ARRAY
            && column.max_rep_level() == 0
    });
    strings.ok_or_else(|| {
        let fields = schema.root_schema().get_fields().iter();
        let present: Vec<String> = fields.map(|field| field.name().to_owned()).collect();
        if present.iter().any(|name| name == field) {
            io::Error::other(format!("field {field:?} is not a column of strings"))
        } else {
            io::Error::other(missing_field(field, &present))
        }
    })
}
