//! Ends NCCL's waits, which have no limit of their own.
//!
//! A kernel that waits for a dead rank spins for ever, and the host then hangs in whatever it next
//! asks of the GPU. So threads in the background follow every operation. When one is overdue or the
//! alarm is raised, they mark the device as failed and abort the communicators. The kernels then end
//! without their data, and the mark keeps anything computed from that from being read.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use paceline_device::transport::{Alarm, Wait};
use paceline_device::{Device, Error, Result};
use parking_lot::Mutex;

use super::api::{Communicator, Nccl, Status};
use crate::driver::{Context, Event};

/// How long an abort may take before the process is ended instead.
const GRACE: Duration = Duration::from_secs(5);
/// How long a broken link waits for the news of why the other rank has gone.
const NEWS: Duration = Duration::from_millis(500);

#[derive(Clone)]
struct Watched {
    wait: Wait,
    since: Instant,
}

struct Shared {
    nccl: &'static Nccl,
    device: Device,
    context: Arc<Context>,
    alarm: Alarm,
    /// The live ones. The lock is held during every call into NCCL, so none is aborted under a call.
    communicators: Mutex<Vec<Communicator>>,
    /// The call that the host is in.
    call: Mutex<Option<Watched>>,
    /// Operations on the GPU that have not been seen to end, oldest first.
    flights: Mutex<VecDeque<(Arc<Event>, Watched)>>,
    closing: AtomicBool,
}

/// Watches all communicators of one world.
pub(super) struct Watchdog {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Watchdog {
    pub fn start(
        nccl: &'static Nccl,
        device: &Device,
        context: &Arc<Context>,
        alarm: &Alarm,
    ) -> Result<Self> {
        let shared = Arc::new(Shared {
            nccl,
            device: device.clone(),
            context: Arc::clone(context),
            alarm: alarm.clone(),
            communicators: Mutex::default(),
            call: Mutex::default(),
            flights: Mutex::default(),
            closing: AtomicBool::new(false),
        });
        let mut watchdog = Self { shared, threads: Vec::new() };
        // The clock has a thread to itself, because a question to the driver can block behind the host's.
        for task in [Shared::keep_time, Shared::follow] {
            let shared = Arc::clone(&watchdog.shared);
            let thread = thread::Builder::new()
                .name("nccl watchdog".to_owned())
                .spawn(move || task(&shared));
            watchdog.threads.push(
                thread.map_err(|error| {
                    Error::Unavailable(format!("cannot start a thread: {error}"))
                })?,
            );
        }
        Ok(watchdog)
    }

    /// Calls into NCCL, unless the run has stopped. `call` gets the list of live communicators.
    pub fn call<T>(
        &self,
        wait: &Wait,
        call: impl FnOnce(&mut Vec<Communicator>) -> Result<T, String>,
    ) -> Result<T> {
        let shared = &self.shared;
        shared.context.bind()?;
        let mut communicators = shared.communicators.lock();
        shared.alarm.check(wait, Duration::ZERO)?;
        *shared.call.lock() = Some(Watched { wait: wait.clone(), since: Instant::now() });
        let outcome = call(&mut communicators);
        *shared.call.lock() = None;
        outcome.map_err(|cause| shared.fail(wait, &cause))
    }

    /// Follows the operation that ends with `done`. Call it from within [`Self::call`].
    pub fn follow(&self, done: &Arc<Event>, wait: &Wait) {
        let watched = Watched { wait: wait.clone(), since: Instant::now() };
        self.shared.flights.lock().push_back((Arc::clone(done), watched));
    }

    /// Makes the host wait for `done`, and fails unless the operation has ended by itself.
    pub fn await_event(&self, done: &Event, wait: &Wait) -> Result<()> {
        self.shared.context.bind()?;
        done.synchronize()?;
        self.shared.device.check()?;
        self.shared.alarm.check(wait, Duration::ZERO)
    }

    /// Makes the host wait for every operation so far.
    pub fn drain(&self, wait: &Wait) -> Result<()> {
        let flights: Vec<Arc<Event>> =
            self.shared.flights.lock().iter().map(|(done, _)| Arc::clone(done)).collect();
        flights.iter().try_for_each(|done| self.await_event(done, wait))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.shared.closing.store(true, Ordering::Release);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn is_running(&self) -> bool {
        !self.closing.load(Ordering::Acquire) && self.alarm.reason().is_none()
    }

    fn oldest(&self) -> Option<Watched> {
        let flight = self.flights.lock().front().map(|(_, watched)| watched.clone());
        flight.or_else(|| self.call.lock().clone())
    }

    /// The error for a failure that NCCL reports. It is usually a broken link, so a better reason
    /// may be on its way.
    fn fail(&self, wait: &Wait, cause: &str) -> Error {
        let began = Instant::now();
        while began.elapsed() < NEWS {
            if let Err(error) = self.alarm.check(wait, Duration::ZERO) {
                return error;
            }
            thread::sleep(Alarm::POLL);
        }
        self.alarm.fail(wait, cause)
    }

    /// Forgets operations as they end, and asks NCCL whether a link has broken under the others.
    fn follow(&self) {
        while self.is_running() {
            let oldest = self.flights.lock().front().cloned();
            if let Some((done, watched)) = oldest {
                let state = self
                    .context
                    .bind()
                    .and_then(|()| done.is_done())
                    .map_err(|error| error.to_string());
                match state.and_then(|is_done| {
                    if is_done { Ok(true) } else { self.link_status().map(|()| false) }
                }) {
                    Ok(true) => {
                        self.flights.lock().pop_front();
                        continue;
                    }
                    Ok(false) => {}
                    Err(cause) => self.device.fail(self.fail(&watched.wait, &cause)),
                }
            }
            thread::sleep(Alarm::POLL);
        }
    }

    fn link_status(&self) -> Result<(), String> {
        let Some(communicators) = self.communicators.try_lock() else { return Ok(()) };
        communicators.iter().try_for_each(|&communicator| {
            let mut status = Status::SUCCESS;
            // SAFETY: the communicator is live while it is in the list.
            unsafe { self.nccl.ncclCommGetAsyncError(communicator, &mut status) }
                .check(self.nccl)?;
            status.check(self.nccl)
        })
    }

    /// Raises the alarm when something is overdue, and stops everything once it is raised.
    fn keep_time(&self) {
        let overdue =
            || self.oldest().and_then(|it| self.alarm.check(&it.wait, it.since.elapsed()).err());
        let mut error = None;
        while self.is_running() && error.is_none() {
            thread::sleep(Alarm::POLL);
            error = overdue();
        }
        let Some(reason) = self.alarm.reason() else { return };
        let error = error
            .or_else(overdue)
            .unwrap_or_else(|| Error::Transport(format!("the run stopped: {reason}")));
        let began = Instant::now();
        let Some(mut communicators) = self.communicators.try_lock_for(GRACE) else {
            give_up(&error)
        };
        if !self.flights.lock().is_empty() {
            self.device.fail(error.clone());
        }
        // An abort waits for the whole GPU, so all of them have to be under way at once.
        let abort = |communicator| {
            let (nccl, context) = (self.nccl, Arc::clone(&self.context));
            thread::Builder::new().spawn(move || {
                // SAFETY: it has been taken from the list, and no call begins after the alarm.
                let _ = context.bind().map(|()| unsafe { nccl.ncclCommAbort(communicator) });
            })
        };
        let aborts: Vec<_> = communicators.drain(..).map(abort).collect();
        drop(communicators);
        while !aborts.iter().all(|abort| abort.as_ref().is_ok_and(JoinHandle::is_finished)) {
            if began.elapsed() > GRACE {
                give_up(&error);
            }
            thread::sleep(Alarm::POLL);
        }
    }
}

/// Ends the process, because the host is stuck in NCCL and no error can reach it.
fn give_up(error: &Error) -> ! {
    unsafe extern "C" {
        /// Unlike `exit` it runs no handlers, and the driver's would wait for the GPU.
        safe fn _exit(status: c_int) -> !;
    }
    let _ = io::stderr().write_all(format!("error: {error}\n").as_bytes());
    _exit(1)
}
