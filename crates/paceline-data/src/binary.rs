//! Numbers as binary files store them.

use std::io::{self, Read};

/// How one id is stored, always little-endian.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum IdType {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    I64,
}

impl IdType {
    /// The type of a file that states only a width.
    pub(super) fn of_width(bytes: usize) -> Option<Self> {
        let types = [Self::U8, Self::U16, Self::U32, Self::I64];
        types.into_iter().find(|id_type| id_type.bytes() == bytes)
    }

    pub(super) fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Appends the ids in `stored`.
    pub(super) fn decode(self, stored: &[u8], ids: &mut Vec<i64>) {
        fn each<const N: usize, T: Into<i64>>(
            stored: &[u8],
            id: impl Fn([u8; N]) -> T,
            ids: &mut Vec<i64>,
        ) {
            ids.extend(stored.as_chunks().0.iter().map(|bytes| id(*bytes).into()));
        }
        match self {
            Self::U8 => each(stored, u8::from_le_bytes, ids),
            Self::I8 => each(stored, i8::from_le_bytes, ids),
            Self::U16 => each(stored, u16::from_le_bytes, ids),
            Self::I16 => each(stored, i16::from_le_bytes, ids),
            Self::U32 => each(stored, u32::from_le_bytes, ids),
            Self::I32 => each(stored, i32::from_le_bytes, ids),
            Self::I64 => each(stored, i64::from_le_bytes, ids),
        }
    }
}

pub(super) fn read_bytes<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes)?;
    Ok(bytes)
}
