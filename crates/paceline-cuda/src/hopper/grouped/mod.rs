//! Launches the experts' products. What they do not take runs on the kernels for every card.

mod gradient;
mod rows;

use paceline_device::kernel::GroupedRows;
use paceline_device::{Address, Result};

pub(crate) use self::gradient::Gradient;
pub(crate) use self::rows::{Rows, shares};
use super::{ARCHITECTURE, HEADER, SHARED_BYTES};
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Geometry, Gpu};
use crate::kernels::{GROUPS, address};

const TILES: Source = source!("grouped_tiles.cuh", GROUPS, HEADER);

const BLOCK_THREADS: usize = 384;
const TILE_ROWS: usize = 128;
const TILE_COLUMNS: usize = 256;
/// The rows that the copy engine loads at once where they count along the summed axis.
const PANEL_ROWS: u32 = 64;
/// Narrower products, such as an adapter's, would leave most of a tile empty.
const LEAST_WIDTH: usize = 64;
/// The kernels count rows, bytes of a row and tiles in 32 bits.
const LARGEST: usize = 1 << 30;

pub(super) fn variants() -> impl Iterator<Item = Variant> {
    let all = rows::variants().chain([(gradient::SOURCE, gradient::defines())]);
    all.map(|(source, defines)| Variant { source, defines, preload: false, oldest: ARCHITECTURE })
}

/// Mirrors the kernels' struct.
#[derive(Clone, Copy)]
#[repr(C)]
struct Gathered {
    buffer: Address,
    tokens: Address,
    height: u32,
    stride: u32,
    width: u32,
}

impl Gathered {
    /// Unless the rows are no whole numbers of aligned runs of 16 bytes.
    fn new(rows: GroupedRows<'_>, width: usize) -> Option<Self> {
        let (buffer, size) = (rows.buffer.address(), rows.buffer.dtype().size());
        let [height, stride, width] = [rows.height(), rows.stride * size, width * size];
        let suits = [buffer as usize, stride, width].iter().all(|it| it.is_multiple_of(16))
            && [height, stride].iter().all(|it| (1..LARGEST).contains(it));
        let [height, stride, width] = [height, stride, width].map(|it| it as u32);
        suits.then_some(Self { buffer, tokens: address(rows.tokens), height, stride, width })
    }
}

/// Enqueues the `product` of a source, for at most so many `tiles`.
///
/// # Safety
/// The arguments must be its parameters, and keep it within live buffers.
unsafe fn launch(
    gpu: &Gpu,
    (source, defines): (Source, &[String]),
    tiles: usize,
    arguments: &[Argument],
) -> Result<()> {
    let blocks = Geometry::new(tiles.min(gpu.processors), BLOCK_THREADS);
    let (function, geometry) = (
        gpu.function(source, defines, "product")?,
        Geometry { shared_bytes: SHARED_BYTES, ..blocks },
    );
    // SAFETY: the caller vouches for the arguments. It begins by following the previous kernel.
    unsafe { gpu.launch_early(function, geometry, arguments) }
}
