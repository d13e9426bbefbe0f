//! Copies between the host and the card, through a ring of page-locked memory.
//!
//! A copy from ordinary memory would make the host wait for the stream, and is slower.

use std::sync::Arc;
use std::thread;

use paceline_device::{Address, Result};
use parking_lot::Mutex;

use super::{Context, Event, Stream};

const SEGMENTS: usize = 8;
const SEGMENT_BYTES: usize = 4 << 20;

/// Page-locked memory, with the last copy that uses it.
struct Segment {
    context: Arc<Context>,
    start: *mut u8,
    released: Event,
}

// SAFETY: the memory belongs to the segment alone.
unsafe impl Send for Segment {}

impl Segment {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let (released, mut start) = (Event::new(context)?, std::ptr::null_mut());
        // SAFETY: the pointer is valid.
        unsafe { context.driver.cuMemHostAlloc(&mut start, SEGMENT_BYTES, 0) }
            .check("lock host memory")?;
        Ok(Self { context: Arc::clone(context), start, released })
    }

    /// Fills `piece` from the card. The stream runs earlier uploads from this segment first.
    ///
    /// # Safety
    /// `piece` must fit in a segment, and as many bytes must be live at `from`.
    unsafe fn read(&mut self, stream: &Stream, from: Address, piece: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for both sizes.
        unsafe {
            self.context.driver.cuMemcpyDtoHAsync_v2(self.start, from, piece.len(), stream.raw())
        }
        .check("copy from the GPU")?;
        stream.record(&self.released)?;
        self.released.synchronize()?;
        // SAFETY: the copy has just filled that much.
        piece.copy_from_slice(unsafe { std::slice::from_raw_parts(self.start, piece.len()) });
        Ok(())
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: the memory is ours, and the back end has waited for all copies.
        let _ = unsafe { self.context.driver.cuMemFreeHost(self.start) };
    }
}

/// The ring of one stream.
pub(crate) struct Staging {
    segments: Vec<Segment>,
    /// The segment that uploads are filling, and how much of it they have used.
    current: usize,
    used: usize,
}

impl Staging {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let segments = (0..SEGMENTS).map(|_| Segment::new(context)).collect::<Result<_>>()?;
        Ok(Self { segments, current: 0, used: 0 })
    }

    /// Enqueues an upload. It waits only if the whole ring is still in flight.
    ///
    /// # Safety
    /// As many bytes must be live at `to`.
    pub unsafe fn write(&mut self, stream: &Stream, mut to: Address, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(SEGMENT_BYTES) {
            if self.used + piece.len() > SEGMENT_BYTES {
                let next = (self.current + 1) % SEGMENTS;
                stream.record(&self.segments[self.current].released)?;
                self.segments[next].released.synchronize()?;
                (self.current, self.used) = (next, 0);
            }
            let segment = &self.segments[self.current];
            // SAFETY: the piece fits after `used`, where no copy is in flight; the caller vouches
            // for `to`.
            unsafe {
                let staged = segment.start.add(self.used);
                staged.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                segment.context.driver.cuMemcpyHtoDAsync_v2(to, staged, piece.len(), stream.raw())
            }
            .check("copy to the GPU")?;
            self.used += piece.len().next_multiple_of(256);
            to += piece.len() as Address;
        }
        Ok(())
    }

    /// Fills `bytes` once earlier work is done. Each segment has a thread, because one core copies
    /// into fresh pages far more slowly than the link delivers.
    ///
    /// # Safety
    /// As many bytes must be live at `from`.
    pub unsafe fn read(&mut self, stream: &Stream, from: Address, bytes: &mut [u8]) -> Result<()> {
        let threads = bytes.len().div_ceil(SEGMENT_BYTES).clamp(1, SEGMENTS);
        let pieces = Mutex::new(bytes.chunks_mut(SEGMENT_BYTES).enumerate());
        let next = || pieces.lock().next();
        let drain = |segment: &mut Segment| {
            segment.context.bind()?;
            while let Some((index, piece)) = next() {
                // SAFETY: the piece fits, and lies within what the caller vouches for.
                unsafe { segment.read(stream, from + (index * SEGMENT_BYTES) as Address, piece) }?;
            }
            Ok(())
        };
        let (own, others) = self.segments[..threads].split_at_mut(1);
        thread::scope(|scope| {
            // This thread does the share of any that cannot be started.
            let spawn =
                |segment| thread::Builder::new().spawn_scoped(scope, || drain(segment)).ok();
            let spawned: Vec<_> = others.iter_mut().filter_map(spawn).collect();
            drain(&mut own[0])?;
            spawned.into_iter().try_for_each(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }
}
