//! The rows of a Parquet file, a page at a time: one column of strings, or several of any shape.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::sync::Arc;

use paceline_files::json;
use parquet::basic::{Compression, ConvertedType, Type};
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::ByteArrayType;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::TreeBuilder;
use parquet::schema::types::{self, SchemaDescriptor};
use serde_json::{Map, Value, json};

use super::parquet_footer;
use super::record::{Place, Record, Take, Wanted};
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
    let (file_bytes, reader) = (file.metadata()?.len(), open(file)?);
    let metadata = reader.metadata().file_metadata();
    let column = find_column(metadata.schema_descr(), field)?;
    let stated_rows = metadata.num_rows();
    let (mut values, mut levels) = (Vec::new(), Vec::new());
    let mut rows = 0;
    for group in 0..reader.num_row_groups() {
        check_compression(reader.metadata().row_group(group).column(column), rows)?;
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
            read_bytes.set(share_of(file_bytes, rows, stated_rows));
        }
    }
    check_count(rows, stated_rows)
}

/// Gives `take` the wanted columns of each row, and moves `read_bytes` along in proportion.
pub(super) fn read_records(
    file: File,
    wanted: Wanted,
    read_bytes: &Cell<u64>,
    take: Take,
) -> io::Result<()> {
    let (file_bytes, reader) = (file.metadata()?.len(), open(file)?);
    let metadata = reader.metadata().file_metadata();
    let all = metadata.schema().get_fields().iter();
    let keys: Arc<[String]> = all.clone().map(|column| column.name().to_owned()).collect();
    let columns = all.filter(|column| wanted.keys.contains(&column.name())).cloned().collect();
    let schema = types::Type::group_type_builder(metadata.schema().name()).with_fields(columns);
    let schema = Arc::new(SchemaDescriptor::new(Arc::new(schema.build()?)));
    let mut rows = 0;
    for group in 0..reader.num_row_groups() {
        let group = reader.get_row_group(group).map_err(|cause| after(rows, cause))?;
        for column in group.metadata().columns() {
            if wanted.keys.contains(&column.column_path().parts()[0].as_str()) {
                check_compression(column, rows)?;
            }
        }
        let records = TreeBuilder::new().with_batch_size(ROWS_AT_A_TIME);
        for record in records.as_iter(schema.clone(), &*group).map_err(|it| after(rows, it))? {
            let (record, mut bytes) = (record.map_err(|cause| after(rows, cause))?, 0);
            let fields = object_of(&record, schema.root_schema(), &mut bytes);
            rows += 1;
            read_bytes.set(share_of(file_bytes, rows, metadata.num_rows()));
            let place = Place { line: None, row: rows as u64 };
            if !take(Record { place, fields, keys: keys.clone(), bytes })? {
                return Ok(());
            }
        }
    }
    check_count(rows, metadata.num_rows())
}

/// A group without its nulls: Parquet gives each object the keys of all the others.
fn object_of(
    group: &parquet::record::Row,
    kind: &types::Type,
    bytes: &mut usize,
) -> Map<String, Value> {
    let members = group.get_column_iter().zip(kind.get_fields());
    let values = members.map(|((key, field), kind)| (key.clone(), value_of(field, kind, bytes)));
    values.filter(|(_, value)| !value.is_null()).collect()
}

fn value_of(field: &Field, kind: &types::Type, bytes: &mut usize) -> Value {
    *bytes += size_of::<Value>();
    match field {
        Field::Null => Value::Null,
        Field::Bool(value) => (*value).into(),
        Field::Str(text) => {
            *bytes += text.len();
            let is_json = kind.get_basic_info().converted_type() == ConvertedType::JSON;
            is_json
                .then(|| json::parse(text).ok())
                .flatten()
                .unwrap_or_else(|| text.as_str().into())
        }
        Field::Bytes(data) => {
            *bytes += data.len();
            data.as_utf8()
                .map_or_else(|_| json!({"bytes that are not UTF-8": data.len()}), Value::from)
        }
        Field::Group(group) => object_of(group, kind, bytes).into(),
        Field::ListInternal(list) => {
            let kind = item_of(kind, 0);
            list.elements().iter().map(|item| value_of(item, kind, bytes)).collect()
        }
        Field::MapInternal(map) => {
            let entry = |(key, value): &(Field, Field)| {
                let key = if let Field::Str(key) = key { key.clone() } else { key.to_string() };
                (key, value_of(value, item_of(kind, 1), bytes))
            };
            map.entries().iter().map(entry).collect()
        }
        Field::Float(number) => json::parse(&format!("{number:?}")).unwrap_or_default(),
        Field::Double(number) => (*number).into(),
        // Whole numbers, and else the text of a date or the like.
        other => other.to_string().parse().unwrap_or_else(|_| other.to_string().into()),
    }
}

/// The type of a list's items or of a map's values, which is the `member` of a repeated group.
/// Older writers leave that group out, or the one around it.
fn item_of(kind: &types::Type, member: usize) -> &types::Type {
    let is_wrapped = matches!(
        kind.get_basic_info().converted_type(),
        ConvertedType::LIST | ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE
    );
    let repeated = if is_wrapped { &kind.get_fields()[0] } else { return kind };
    let is_item = repeated.name() == "array" || repeated.name().ends_with("_tuple");
    match repeated.is_group() && repeated.get_fields().len() == member + 1 && !is_item {
        true => &repeated.get_fields()[member],
        false => repeated,
    }
}

fn open(file: File) -> io::Result<SerializedFileReader<File>> {
    parquet_footer::check(&file)?;
    SerializedFileReader::new(file)
        .map_err(|cause| io::Error::other(format!("not a Parquet file, or a cut-off one: {cause}")))
}

fn check_compression(column: &ColumnChunkMetaData, rows: i64) -> io::Result<()> {
    match column.compression() {
        Compression::BROTLI(_) | Compression::LZO => {
            Err(after(rows, "compressed with Brotli or LZO; save it with snappy or zstd"))
        }
        _ => Ok(()),
    }
}

fn share_of(file_bytes: u64, rows: i64, stated_rows: i64) -> u64 {
    ((rows as f64 / stated_rows as f64).min(1.0) * file_bytes as f64) as u64
}

fn check_count(rows: i64, stated_rows: i64) -> io::Result<()> {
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
