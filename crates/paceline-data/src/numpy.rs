//! The header of a NumPy `.npy` file: a magic string, a version, a length and a Python dictionary.

use super::binary::IdType;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// An array of integers, row after row.
pub(super) struct Header {
    pub id_type: IdType,
    pub bytes: u64,
    pub elements: u64,
}

/// Reads the header at the `start` of a file that begins with [`MAGIC`].
pub(super) fn read_header(start: &[u8]) -> Result<Header, String> {
    let (bytes, descr, is_by_columns, shape) =
        fields(start).ok_or("a NumPy array whose header is cut off or damaged")?;
    let id_type = match descr {
        "|u1" => IdType::U8,
        "|i1" => IdType::I8,
        "<u2" => IdType::U16,
        "<i2" => IdType::I16,
        "<u4" => IdType::U32,
        "<i4" => IdType::I32,
        "<u8" | "<i8" => IdType::I64,
        _ => {
            return Err(format!(
                "a NumPy array of type {descr:?}, and token ids must be little-endian integers; \
                 save one flat array of them, as with astype(numpy.uint32)"
            ));
        }
    };
    if is_by_columns && shape.len() > 1 {
        return Err("a NumPy array in Fortran's order; save numpy.ascontiguousarray of it".into());
    }
    Ok(Header { id_type, bytes, elements: shape.into_iter().fold(1, u64::saturating_mul) })
}

/// The header's length, and its `descr`, `fortran_order` and `shape`.
fn fields(start: &[u8]) -> Option<(u64, &str, bool, Vec<u64>)> {
    let (offset, length) = match *start.get(MAGIC.len()..)? {
        [1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([a, b]))),
        [_, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return None,
    };
    let text = str::from_utf8(start.get(offset..offset + length)?).ok()?;
    let after = |key: &str| Some(text.split_once(&format!("'{key}':"))?.1.trim_start());
    let descr = after("descr")?.split('\'').nth(1)?;
    let sizes = after("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
    let shape = sizes.filter(|size| !size.is_empty()).map(|size| size.parse().ok());
    let is_by_columns = after("fortran_order")?.starts_with("True");
    Some(((offset + length) as u64, descr, is_by_columns, shape.collect::<Option<_>>()?))
}
