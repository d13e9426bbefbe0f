//! Ranks that are processes with a GPU each, linked by NCCL.
//!
//! Each group has a communicator and a side stream. An operation that overlaps other work runs on
//! the side stream, between two events that order it against the compute stream, and any other on
//! the compute stream itself. The host waits for neither.

mod api;
mod watchdog;

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use paceline_device::transport::{
    Alarm, Group, Operation, Request, Started, Traffic, Transport, Wait,
};
use paceline_device::{Address, Buffer, Device, Error, Result};
use parking_lot::Mutex;

use self::api::{BYTES, Communicator, Config, Id, NO_COLOUR, Nccl, SUM, Status, data_type};
use self::watchdog::Watchdog;
use crate::backend::Cuda;
use crate::driver::{Context, Event, Stream};
use crate::gpu::Gpu;

/// Memory on the card for the host's messages. It lies outside the arena, as NCCL's own buffers
/// do, so that the arena's peak does not depend on the transport.
const SCRATCH_BYTES: usize = 1 << 20;

/// The multiprocessors that a pipeline's transfer may take. A receive spins on them until its peer sends.
const PIPELINE_BLOCKS: c_int = 4;

/// What a communicator of so many `ranks` takes of each card once it is connected, over NVLink.
/// Other links have fewer channels, and take less.
pub fn memory_bytes(ranks: usize, traffic: Traffic) -> usize {
    const CHANNEL_BYTES: usize = 12 << 20;
    const RING_CHANNELS: usize = 24;
    const PEER_CHANNELS: usize = 32;
    let peers = ranks.saturating_sub(1);
    let channels = match traffic {
        Traffic::Collective => RING_CHANNELS,
        Traffic::Pipeline => PIPELINE_BLOCKS as usize * (1 + peers.min(2)),
        // Peers on other machines take little beside the seven of its own.
        Traffic::AllToAll => RING_CHANNELS + PEER_CHANNELS * peers.min(7),
    };
    channels * CHANNEL_BYTES
}

fn gpu_of(device: &Device) -> Result<&Gpu> {
    let cuda = device.backend_as::<Cuda>();
    cuda.map(|cuda| &cuda.gpu)
        .ok_or_else(|| Error::invalid("NCCL", format!("{device:?} is not a GPU")))
}

/// Starts the service through which the ranks of a new world find each other, and returns its id
/// as text. Rank 0 calls it, and hands the text to every rank for [`world`].
pub fn new_id(device: &Device) -> Result<String> {
    let (nccl, mut id) = (Nccl::get()?, Id([0; 128]));
    gpu_of(device)?.context.bind()?;
    // SAFETY: the pointer is valid.
    unsafe { nccl.ncclGetUniqueId(&mut id) }.check(nccl).map_err(Error::Backend)?;
    Ok(id.to_hex())
}

/// Joins the world of `size` ranks with this `id`, as `rank`.
pub fn world(device: &Device, id: &str, rank: usize, size: usize, alarm: Alarm) -> Result<Group> {
    let id = Id::from_hex(id).ok_or_else(|| Error::Transport("NCCL's id is damaged".to_owned()))?;
    let (nccl, context) = (Nccl::get()?, &gpu_of(device)?.context);
    let world = Arc::new(World {
        nccl,
        watchdog: Watchdog::start(nccl, device, context, &alarm)?,
        scratch: Mutex::new(Scratch::new(context)?),
        device: device.clone(),
    });
    let peers = (0..size).filter(|&peer| peer != rank).collect();
    let wait = Wait { rank, peers, purpose: "the start of NCCL".to_owned() };
    // SAFETY: the pointer is valid, and `rank` and `size` are checked by NCCL.
    let communicator = world.create(&wait, |new| unsafe {
        nccl.ncclCommInitRank(new, size as c_int, id, rank as c_int)
    })?;
    let end = End::new(world, communicator, rank, size, wait)?;
    Ok(Group::world(rank, size, alarm, Box::new(end)))
}

struct Scratch {
    context: Arc<Context>,
    start: Address,
}

impl Scratch {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let mut start = 0;
        context.bind()?;
        // SAFETY: the pointer is valid.
        unsafe { context.driver.cuMemAlloc_v2(&mut start, SCRATCH_BYTES) }
            .check("allocate memory")?;
        Ok(Self { context: Arc::clone(context), start })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: the memory is ours, and every operation on it has ended or been aborted.
        let _ = unsafe { self.context.driver.cuMemFree_v2(self.start) };
    }
}

/// What all groups of one rank share. The watchdog is dropped first, which finishes any abort.
struct World {
    nccl: &'static Nccl,
    watchdog: Watchdog,
    scratch: Mutex<Scratch>,
    device: Device,
}

impl World {
    /// The communicator that `make` writes, which may be none.
    fn create(
        &self,
        wait: &Wait,
        make: impl FnOnce(*mut Communicator) -> Status,
    ) -> Result<Communicator> {
        self.watchdog.call(wait, |live| {
            let mut new = Communicator::NONE;
            make(&mut new).check(self.nccl)?;
            live.extend((new != Communicator::NONE).then_some(new));
            Ok(new)
        })
    }
}

/// One rank's end of a group.
struct End {
    world: Arc<World>,
    communicator: Communicator,
    side: Stream,
    rank: usize,
    size: usize,
    /// What to say if the others do not take part in closing the group.
    closing: Wait,
}

/// Holds the compute stream back until `done`. That happens when it is dropped too, so the arena
/// can hand its buffers to later kernels either way.
struct InFlight {
    device: Device,
    done: Option<Arc<Event>>,
}

impl InFlight {
    fn join(&mut self) -> Result<()> {
        let Some(done) = self.done.take() else { return Ok(()) };
        let gpu = gpu_of(&self.device)?;
        gpu.context.bind()?;
        gpu.stream.wait(&done)
    }
}

impl Started for InFlight {
    fn wait(mut self: Box<Self>) -> Result<()> {
        self.join()?;
        self.device.check()
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let _ = self.join();
    }
}

impl End {
    fn new(
        world: Arc<World>,
        communicator: Communicator,
        rank: usize,
        size: usize,
        wait: Wait,
    ) -> Result<Self> {
        let side = Stream::urgent(&gpu_of(&world.device)?.context)?;
        let closing = Wait { purpose: "the end of NCCL".to_owned(), ..wait };
        Ok(Self { world, communicator, side, rank, size, closing })
    }

    /// Enqueues `calls` on `stream` as one fused operation, and returns the event of its end.
    fn enqueue(
        &self,
        stream: &Stream,
        wait: &Wait,
        calls: impl FnOnce() -> Vec<Status>,
    ) -> Result<Arc<Event>> {
        let World { nccl, watchdog, device, .. } = &*self.world;
        let done = Arc::new(Event::new(&gpu_of(device)?.context)?);
        watchdog.call(wait, |_| {
            // SAFETY: a group that is started is always ended, on the same thread.
            unsafe { nccl.ncclGroupStart() }.check(nccl)?;
            let enqueued = calls().into_iter().try_for_each(|status| status.check(nccl));
            // SAFETY: as above.
            let ended = unsafe { nccl.ncclGroupEnd() }.check(nccl);
            enqueued.and(ended)?;
            stream.record(&done).map_err(|error| error.to_string())?;
            watchdog.follow(&done, wait);
            Ok(())
        })?;
        Ok(done)
    }

    /// # Safety
    /// Only within [`Self::enqueue`], and `buffers` must be on this card until the operation has ended.
    unsafe fn calls(
        &self,
        operation: Operation,
        buffers: &[Buffer],
        stream: &Stream,
    ) -> Vec<Status> {
        let (nccl, group, stream) = (self.world.nccl, self.communicator, stream.raw());
        let share = |buffer: &Buffer| buffer.bytes() / self.size;
        let part =
            |buffer: &Buffer, rank: usize| buffer.address() + (rank * share(buffer)) as Address;
        // NCCL works in place when a rank's part lies at its own position within the whole.
        let own = |buffer: &Buffer| part(buffer, self.rank);
        let kind = |buffer: &Buffer| data_type(buffer.dtype());
        let each = |call: &dyn Fn(&Buffer) -> Status| buffers.iter().map(call).collect();
        // SAFETY: each call stays within its buffers, whose lengths `Group` has checked.
        unsafe {
            let send =
                |from, bytes, peer| nccl.ncclSend(from, bytes, BYTES, peer as c_int, group, stream);
            let receive =
                |to, bytes, peer| nccl.ncclRecv(to, bytes, BYTES, peer as c_int, group, stream);
            match operation {
                Operation::SendTo(peer) => each(&|it| send(it.address(), it.bytes(), peer)),
                Operation::ReceiveFrom(peer) => each(&|it| receive(it.address(), it.bytes(), peer)),
                Operation::AllReduce => each(&|it| {
                    nccl.ncclAllReduce(
                        it.address(),
                        it.address(),
                        it.len(),
                        kind(it),
                        SUM,
                        group,
                        stream,
                    )
                }),
                Operation::ReduceScatter => each(&|it| {
                    let len = it.len() / self.size;
                    nccl.ncclReduceScatter(it.address(), own(it), len, kind(it), SUM, group, stream)
                }),
                Operation::AllGather => each(&|it| {
                    nccl.ncclAllGather(own(it), it.address(), share(it), BYTES, group, stream)
                }),
                Operation::AllToAll => {
                    let (from, to, bytes) = (&buffers[0], &buffers[1], share(&buffers[0]));
                    let with = |peer| {
                        [send(part(from, peer), bytes, peer), receive(part(to, peer), bytes, peer)]
                    };
                    (0..self.size).flat_map(with).collect()
                }
            }
        }
    }

    /// Its end of the subgroup of `members`. Without a `config`, that inherits this group's.
    fn subgroup(
        &self,
        members: &[usize],
        wait: Wait,
        config: Option<&Config>,
    ) -> Result<Option<Box<dyn Transport>>> {
        // NCCL allows no operation in flight on a communicator that is being split.
        self.world.watchdog.drain(&wait)?;
        let colour = if members.len() > 1 { members[0] as c_int } else { NO_COLOUR };
        let (nccl, config) = (self.world.nccl, config.map_or(ptr::null(), ptr::from_ref));
        // SAFETY: the parent is live, and the configuration is copied.
        let communicator = self.world.create(&wait, |new| unsafe {
            nccl.ncclCommSplit(self.communicator, colour, self.rank as c_int, new, config)
        })?;
        if communicator == Communicator::NONE {
            return Ok(None);
        }
        let (world, rank) =
            (Arc::clone(&self.world), members.partition_point(|&it| it < self.rank));
        Ok(Some(Box::new(Self::new(world, communicator, rank, members.len(), wait)?)))
    }

    /// Every rank's `piece`, joined. All of them together must fit in the scratch memory.
    fn gather_piece(&self, piece: &[u8], wait: &Wait) -> Result<Vec<u8>> {
        let (scratch, stream) = (self.world.scratch.lock(), self.side.raw());
        let (driver, own) =
            (scratch.context.driver, scratch.start + (self.rank * piece.len()) as Address);
        let mut all = vec![0; piece.len() * self.size];
        scratch.context.bind()?;
        // SAFETY: it fits, and the driver has read ordinary host memory by the time it returns.
        unsafe { driver.cuMemcpyHtoDAsync_v2(own, piece.as_ptr(), piece.len(), stream) }
            .check("copy to the GPU")?;
        let done = self.enqueue(&self.side, wait, || {
            // SAFETY: it fits, and the lock on the scratch memory is held until the end.
            vec![unsafe {
                self.world.nccl.ncclAllGather(
                    own,
                    scratch.start,
                    piece.len(),
                    BYTES,
                    self.communicator,
                    stream,
                )
            }]
        })?;
        self.world.watchdog.await_event(&done, wait)?;
        // SAFETY: both sides have that many bytes, and `all` outlives the copy.
        unsafe { driver.cuMemcpyDtoHAsync_v2(all.as_mut_ptr(), scratch.start, all.len(), stream) }
            .check("copy from the GPU")?;
        self.side.synchronize().map(|()| all)
    }
}

impl Transport for End {
    fn start(
        &self,
        Request { operation, buffers, overlaps, wait }: Request<'_>,
    ) -> Result<Box<dyn Started>> {
        let device = &self.world.device;
        if buffers[0].device() != device {
            let reason =
                format!("{:?} is not on the device that this rank joined with", buffers[0]);
            return Err(Error::invalid(wait.purpose, reason));
        }
        let gpu = gpu_of(device)?;
        let stream = if overlaps { &self.side } else { &gpu.stream };
        if overlaps {
            // A receive waits too: earlier kernels may still use the memory under its buffers.
            let ready = Event::new(&gpu.context)?;
            gpu.stream.record(&ready)?;
            self.side.wait(&ready)?;
        }
        // SAFETY: the buffers are on this card, and are not reused before `InFlight` has joined.
        let done =
            self.enqueue(stream, &wait, || unsafe { self.calls(operation, buffers, stream) })?;
        Ok(Box::new(InFlight { device: device.clone(), done: overlaps.then_some(done) }))
    }

    fn gather_bytes(&self, bytes: &[u8], wait: Wait) -> Result<Vec<u8>> {
        let mut messages = vec![Vec::new(); self.size];
        for piece in bytes.chunks(SCRATCH_BYTES / self.size) {
            for (message, part) in
                messages.iter_mut().zip(self.gather_piece(piece, &wait)?.chunks(piece.len()))
            {
                message.extend_from_slice(part);
            }
        }
        Ok(messages.concat())
    }

    fn split(&self, members: &[usize], wait: Wait) -> Result<Option<Box<dyn Transport>>> {
        self.subgroup(members, wait, None)
    }

    fn split_pipeline(&self, members: &[usize], wait: Wait) -> Result<Option<Box<dyn Transport>>> {
        self.subgroup(members, wait, Some(&Config::with_most_blocks(PIPELINE_BLOCKS)))
    }

    fn connect_neighbours(&self, wait: Wait) -> Result<()> {
        const LEN: usize = 256;
        let (nccl, scratch, stream) = (self.world.nccl, self.world.scratch.lock(), self.side.raw());
        let [next, previous] =
            [1, self.size - 1].map(|step| ((self.rank + step) % self.size) as c_int);
        let slot = |index: usize| scratch.start + (index * LEN) as Address;
        // SAFETY: the slots lie in the scratch memory, whose lock is held until the end.
        let done = self.enqueue(&self.side, &wait, || unsafe {
            vec![
                nccl.ncclSend(slot(0), LEN, BYTES, next, self.communicator, stream),
                nccl.ncclRecv(slot(1), LEN, BYTES, previous, self.communicator, stream),
                nccl.ncclSend(slot(2), LEN, BYTES, previous, self.communicator, stream),
                nccl.ncclRecv(slot(3), LEN, BYTES, next, self.communicator, stream),
            ]
        })?;
        self.world.watchdog.await_event(&done, &wait)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        // Once the run has stopped neither call goes ahead, and the watchdog aborts the communicator.
        let World { nccl, watchdog, .. } = &*self.world;
        let _ = watchdog.drain(&self.closing).and_then(|()| {
            watchdog.call(&self.closing, |live| {
                live.retain(|&other| other != self.communicator);
                // SAFETY: its operations have ended, and it is in no list any more.
                unsafe { nccl.ncclCommDestroy(self.communicator) }.check(nccl)
            })
        });
    }
}
