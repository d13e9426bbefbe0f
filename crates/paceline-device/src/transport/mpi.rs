//! Ranks that are MPI processes, with their buffers in the host's memory.
//!
//! Every operation is a non-blocking one that is polled, since a blocking call could neither time
//! out nor notice the alarm. That is also why the C interface is called directly.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use half::{bf16, f16};
use mpi_sys as sys;
use parking_lot::Mutex;

use super::{Alarm, Group, Operation, Request, Started, Transport, Wait};
use crate::{Buffer, DType, Error, Result, Target};

/// The most elements in one message. MPI counts them in an `int`.
const LONGEST: usize = 1 << 28;
/// How long a wait polls without a pause, and the pause after that.
const EAGER: (Duration, Duration) = (Duration::from_millis(2), Duration::from_micros(50));

/// Held during every call, as `MPI_THREAD_SERIALIZED` demands.
static CALLS: Mutex<()> = Mutex::new(());
static JOINED: AtomicBool = AtomicBool::new(false);

/// Makes one call, and turns its status into an error.
fn call(function: impl FnOnce() -> c_int) -> Result<(), String> {
    let _serialized = CALLS.lock();
    match function() {
        0 => Ok(()),
        status => {
            let mut text = [0u8; sys::MPI_MAX_ERROR_STRING as usize];
            let mut len = 0;
            // SAFETY: `text` has the length that MPI asks for.
            unsafe { sys::MPI_Error_string(status, text.as_mut_ptr().cast(), &mut len) };
            Err(String::from_utf8_lossy(&text[..(len as usize).min(text.len())]).into_owned())
        }
    }
}

/// Joins the world that the launcher made, in which this process should be `rank` of `size`.
/// MPI can be joined only once in a process, and is left when the last group is dropped.
pub fn world(rank: usize, size: usize, alarm: Alarm) -> Result<Group> {
    if JOINED.swap(true, Ordering::Relaxed) {
        return Err(Error::Unavailable("MPI can be joined only once in a process".to_owned()));
    }
    let peers = (0..size).filter(|&peer| peer != rank).collect();
    let wait = Wait { rank, peers, purpose: "the start of MPI".to_owned() };
    let (session, found) = Session::start(&alarm, &wait)?;
    if found != (rank, size) {
        return Err(Error::Unavailable(format!(
            "the launcher made this process rank {rank} of {size}, but for MPI it is rank {} of {}; \
             start several CPU processes with mpirun, or with srun and its --mpi option",
            found.0, found.1
        )));
    }
    // SAFETY: a constant of the library.
    let communicator = unsafe { sys::RSMPI_COMM_WORLD };
    Ok(Group::world(rank, size, alarm, Box::new(Mpi { communicator, rank, size, session })))
}

/// The time between `MPI_Init` and `MPI_Finalize`. Both have to be called on one thread and wait
/// for all ranks without a limit, so they get a thread of their own.
struct Session {
    alarm: Alarm,
    finalize: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl Session {
    fn start(alarm: &Alarm, wait: &Wait) -> Result<(Arc<Self>, (usize, usize))> {
        let (report, started) = mpsc::channel();
        let (finalize, told) = mpsc::channel();
        let thread = thread::Builder::new().name("mpi".to_owned()).spawn(move || {
            if report.send(initialize()).is_ok() && told.recv().is_ok() {
                // SAFETY: this thread initialized MPI, and no group is left to use it.
                let _ = call(|| unsafe { sys::MPI_Finalize() });
            }
        });
        let thread = thread.map_err(|error| alarm.fail(wait, error))?;
        let began = Instant::now();
        loop {
            if let Ok(place) = started.recv_timeout(Alarm::POLL) {
                let place = place.map_err(|cause| alarm.fail(wait, cause))?;
                return Ok((Arc::new(Self { alarm: alarm.clone(), finalize, thread }), place));
            }
            alarm.check(wait, began.elapsed())?;
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // After a failure the other ranks may never come, and the launcher cleans up.
        let began = Instant::now();
        let is_healthy = || self.alarm.reason().is_none() && began.elapsed() < self.alarm.timeout();
        if is_healthy() && !thread::panicking() && self.finalize.send(()).is_ok() {
            while is_healthy() && !self.thread.is_finished() {
                thread::sleep(Alarm::POLL);
            }
        }
    }
}

/// Starts MPI, and returns this process's rank and the world's size.
fn initialize() -> Result<(usize, usize), String> {
    let (mut level, mut rank, mut size) = (0, 0, 0);
    // SAFETY: this runs once in the process, MPI allows null arguments, and the rest are locals.
    unsafe {
        let null = std::ptr::null_mut();
        call(|| sys::MPI_Init_thread(null, null.cast(), sys::RSMPI_THREAD_SERIALIZED, &mut level))?;
        if level < sys::RSMPI_THREAD_SERIALIZED {
            return Err("this MPI library was built without support for threads".to_owned());
        }
        call(|| sys::MPI_Comm_set_errhandler(sys::RSMPI_COMM_WORLD, sys::RSMPI_ERRORS_RETURN))?;
        call(|| sys::MPI_Comm_rank(sys::RSMPI_COMM_WORLD, &mut rank))?;
        call(|| sys::MPI_Comm_size(sys::RSMPI_COMM_WORLD, &mut size))?;
    }
    Ok((rank as usize, size as usize))
}

struct Mpi {
    communicator: sys::MPI_Comm,
    rank: usize,
    size: usize,
    session: Arc<Session>,
}

// SAFETY: MPI's handles may be used on any thread while `CALLS` is held.
unsafe impl Send for Mpi {}
// SAFETY: as above.
unsafe impl Sync for Mpi {}

/// The requests of one operation, with all the memory that they read and write.
struct Flight {
    requests: Vec<sys::MPI_Request>,
    buffers: Vec<Buffer>,
    /// Copies on the heap, in words, each with the buffer that is to receive it in the end.
    copies: Vec<(Vec<u32>, Option<Buffer>)>,
    wait: Wait,
    session: Arc<Session>,
}

// SAFETY: as for `Mpi`.
unsafe impl Send for Flight {}

impl Flight {
    /// Starts one request.
    fn begin(&mut self, start: impl FnOnce(*mut sys::MPI_Request) -> c_int) -> Result<()> {
        let mut request = MaybeUninit::uninit();
        call(|| start(request.as_mut_ptr()))
            .map_err(|cause| self.session.alarm.fail(&self.wait, cause))?;
        // SAFETY: a call that succeeds has written the request.
        self.requests.push(unsafe { request.assume_init() });
        Ok(())
    }

    /// Keeps `words` for as long as the requests run, and returns their address.
    fn keep(&mut self, mut words: Vec<u32>, target: Option<Buffer>) -> *mut c_void {
        let address = words.as_mut_ptr().cast();
        self.copies.push((words, target));
        address
    }

    fn count(&self, count: usize) -> Result<c_int> {
        let too_many = |_| {
            self.session
                .alarm
                .fail(&self.wait, format_args!("MPI cannot move {count} elements at once"))
        };
        c_int::try_from(count).map_err(too_many)
    }

    fn finish(&mut self) -> Result<()> {
        let (began, alarm) = (Instant::now(), &self.session.alarm);
        let (count, mut done) = (self.count(self.requests.len())?, 0);
        loop {
            let requests = self.requests.as_mut_ptr();
            // SAFETY: `requests` holds `count` requests that were started and not yet completed.
            call(|| unsafe {
                sys::MPI_Testall(count, requests, &mut done, sys::RSMPI_STATUSES_IGNORE)
            })
            .map_err(|cause| alarm.fail(&self.wait, cause))?;
            if done != 0 {
                self.requests.clear();
                return Ok(());
            }
            alarm.check(&self.wait, began.elapsed())?;
            if began.elapsed() < EAGER.0 { thread::yield_now() } else { thread::sleep(EAGER.1) }
        }
    }
}

impl Started for Flight {
    fn wait(mut self: Box<Self>) -> Result<()> {
        self.finish()?;
        self.copies.iter().try_for_each(|(words, target)| {
            target.as_ref().map_or(Ok(()), |target| narrow(words, target))
        })
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        // A collective cannot be cancelled, so its memory can never be used for anything else.
        if !self.requests.is_empty() {
            std::mem::forget((std::mem::take(&mut self.buffers), std::mem::take(&mut self.copies)));
        }
    }
}

/// The values of `buffer` as `f32` or `i32`, the types that MPI can reduce.
fn widen(buffer: &Buffer) -> Result<Vec<u32>> {
    Ok(match buffer.dtype() {
        DType::BF16 => buffer.read::<bf16>()?.into_iter().map(|x| x.to_f32().to_bits()).collect(),
        DType::F16 => buffer.read::<f16>()?.into_iter().map(|x| x.to_f32().to_bits()).collect(),
        _ => buffer.read()?,
    })
}

fn narrow(words: &[u32], target: &Buffer) -> Result<()> {
    let floats = words.iter().map(|&word| f32::from_bits(word));
    match target.dtype() {
        DType::BF16 => target.write(&floats.map(bf16::from_f32).collect::<Vec<_>>()),
        DType::F16 => target.write(&floats.map(f16::from_f32).collect::<Vec<_>>()),
        _ => target.write(words),
    }
}

fn address(buffer: &Buffer) -> *mut c_void {
    buffer.address() as usize as *mut c_void
}

/// The type as which elements of `size` bytes are copied.
fn plain_type(size: usize) -> sys::MPI_Datatype {
    // SAFETY: constants of the library.
    unsafe {
        match size {
            1 => sys::RSMPI_UINT8_T,
            2 => sys::RSMPI_UINT16_T,
            _ => sys::RSMPI_UINT32_T,
        }
    }
}

impl Mpi {
    fn flight(&self, buffers: &[Buffer], wait: Wait) -> Flight {
        let session = Arc::clone(&self.session);
        Flight {
            requests: Vec::new(),
            buffers: buffers.to_vec(),
            copies: Vec::new(),
            wait,
            session,
        }
    }

    fn own_part(&self, buffer: &Buffer) -> Result<Buffer> {
        let len = buffer.len() / self.size;
        buffer.slice(self.rank * len..(self.rank + 1) * len)
    }

    /// Starts the work on the flight's buffer number `index`.
    fn begin(&self, flight: &mut Flight, operation: Operation, index: usize) -> Result<()> {
        let buffer = &flight.buffers[index].clone();
        let mut messages = (0..buffer.len())
            .step_by(LONGEST)
            .map(|at| buffer.slice(at..buffer.len().min(at + LONGEST)));
        match operation {
            Operation::SendTo(peer) => {
                messages.try_for_each(|message| self.transfer(flight, &message?, peer, true))
            }
            Operation::ReceiveFrom(peer) => {
                messages.try_for_each(|message| self.transfer(flight, &message?, peer, false))
            }
            Operation::AllReduce => {
                messages.try_for_each(|message| self.reduce(flight, &message?, false))
            }
            Operation::ReduceScatter => self.reduce(flight, buffer, true),
            Operation::AllGather => {
                let own = self.own_part(buffer)?;
                let mut words = vec![0; own.bytes().div_ceil(4)];
                own.read_into(&mut bytemuck::cast_slice_mut::<u32, u8>(&mut words)[..own.bytes()])?;
                let source = flight.keep(words, None);
                // SAFETY: `flight` keeps the copy and the buffer, which holds a part for each rank.
                unsafe {
                    self.gather(flight, source, address(buffer), own.len(), own.dtype().size())
                }
            }
            Operation::AllToAll if index > 0 => Ok(()),
            Operation::AllToAll => {
                let (from, to) = (address(buffer), address(&flight.buffers[1]));
                let count = flight.count(buffer.len() / self.size)?;
                let (kind, group) = (plain_type(buffer.dtype().size()), self.communicator);
                // SAFETY: `flight` keeps both buffers, which hold a part for each rank.
                flight.begin(|request| unsafe {
                    sys::MPI_Ialltoall(from, count, kind, to, count, kind, group, request)
                })
            }
        }
    }

    fn transfer(
        &self,
        flight: &mut Flight,
        buffer: &Buffer,
        peer: usize,
        sends: bool,
    ) -> Result<()> {
        let (data, count) = (address(buffer), flight.count(buffer.len())?);
        let (kind, peer) = (plain_type(buffer.dtype().size()), peer as c_int);
        // SAFETY: `flight` keeps the buffer, whose `count` elements are in the host's memory.
        flight.begin(|request| unsafe {
            if sends {
                sys::MPI_Issend(data, count, kind, peer, 0, self.communicator, request)
            } else {
                sys::MPI_Irecv(data, count, kind, peer, 0, self.communicator, request)
            }
        })
    }

    fn reduce(&self, flight: &mut Flight, buffer: &Buffer, scatters: bool) -> Result<()> {
        let target = if scatters { self.own_part(buffer)? } else { buffer.clone() };
        let count = flight.count(target.len())?;
        let source = if buffer.dtype().size() == 4 {
            address(buffer)
        } else {
            flight.keep(widen(buffer)?, None)
        };
        let result = flight.keep(vec![0; target.len()], Some(target));
        let start = if scatters { sys::MPI_Ireduce_scatter_block } else { sys::MPI_Iallreduce };
        // SAFETY: `flight` keeps the source and the result, whose words are as many as MPI is told.
        flight.begin(|request| unsafe {
            let kind =
                if buffer.dtype() == DType::I32 { sys::RSMPI_INT32_T } else { sys::RSMPI_FLOAT };
            start(source, result, count, kind, sys::RSMPI_SUM, self.communicator, request)
        })
    }

    /// # Safety
    /// `flight` must keep `len` elements of `size` bytes at `source`, and as many for each rank at `all`.
    unsafe fn gather(
        &self,
        flight: &mut Flight,
        source: *mut c_void,
        all: *mut c_void,
        len: usize,
        size: usize,
    ) -> Result<()> {
        let (count, kind) = (flight.count(len)?, plain_type(size));
        // SAFETY: by the caller's promise.
        flight.begin(|request| unsafe {
            sys::MPI_Iallgather(source, count, kind, all, count, kind, self.communicator, request)
        })
    }
}

impl Transport for Mpi {
    fn start(
        &self,
        Request { operation, buffers, wait, .. }: Request<'_>,
    ) -> Result<Box<dyn Started>> {
        let device = buffers[0].device();
        if device.info().target != Target::Cpu || device.is_dry() {
            return Err(Error::invalid(wait.purpose, format!("MPI cannot reach {:?}", buffers[0])));
        }
        let mut flight = self.flight(buffers, wait);
        (0..buffers.len()).try_for_each(|index| self.begin(&mut flight, operation, index))?;
        Ok(Box::new(flight))
    }

    fn gather_bytes(&self, bytes: &[u8], wait: Wait) -> Result<Vec<u8>> {
        let mut flight = self.flight(&[], wait);
        let mut words = vec![0; bytes.len().div_ceil(4)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        let all = flight.keep(vec![0; words.len() * self.size], None);
        let source = flight.keep(words, None);
        // SAFETY: `flight` keeps both, and each is long enough.
        unsafe { self.gather(&mut flight, source, all, bytes.len(), 1) }?;
        flight.finish()?;
        Ok(bytemuck::cast_slice(&flight.copies[0].0)[..bytes.len() * self.size].to_vec())
    }

    fn split(&self, members: &[usize], wait: Wait) -> Result<Option<Box<dyn Transport>>> {
        // A split cannot be polled, so first make sure that every rank has come to it.
        self.gather_bytes(&[0], wait.clone())?;
        let mut communicator = self.communicator;
        let (colour, key) = (members[0] as c_int, self.rank as c_int);
        // SAFETY: the communicator lives until `MPI_Finalize`, which also frees the new one.
        call(|| unsafe { sys::MPI_Comm_split(self.communicator, colour, key, &mut communicator) })
            .map_err(|cause| self.session.alarm.fail(&wait, cause))?;
        let rank = members.partition_point(|&rank| rank < self.rank);
        let end =
            Self { communicator, rank, size: members.len(), session: Arc::clone(&self.session) };
        Ok((end.size > 1).then(|| Box::new(end) as Box<dyn Transport>))
    }
}
