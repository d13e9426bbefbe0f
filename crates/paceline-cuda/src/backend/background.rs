//! Start-up work on other threads.

use std::cell::RefCell;
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};

use paceline_device::Result;
use parking_lot::{Mutex, MutexGuard};

use crate::compiler::{self, Variant};

/// Threads that are joined when the thread that started them ends. For the main thread that is
/// before the libraries' destructors run, which would crash a thread still inside a library.
#[derive(Default)]
struct Started(Vec<JoinHandle<()>>);

impl Drop for Started {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}

thread_local!(static STARTED: RefCell<Started> = RefCell::default());

/// Runs `work` on a new thread, if one can be had. Whoever needs its result does it otherwise.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) {
    let _ = STARTED.try_with(|started| {
        let threads = &mut started.borrow_mut().0;
        threads.retain(|thread| !thread.is_finished());
        threads.extend(thread::Builder::new().name("cuda-start".into()).spawn(work));
    });
}

type Maker<T> = Box<dyn FnOnce() -> Result<Mutex<T>> + Send>;

/// A value that another thread is making, and that one thread then uses at a time.
pub(crate) struct Starting<T>(Arc<LazyLock<Result<Mutex<T>>, Maker<T>>>);

impl<T: Send + 'static> Starting<T> {
    pub fn new(make: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        let value = Arc::new(LazyLock::new(Box::new(|| make().map(Mutex::new)) as Maker<T>));
        let shared = Arc::clone(&value);
        spawn(move || _ = LazyLock::force(&shared));
        Self(value)
    }

    pub fn lock(&self) -> Result<MutexGuard<'_, T>> {
        LazyLock::force(&self.0).as_ref().map(Mutex::lock).map_err(Clone::clone)
    }
}

/// Variants that wait to be compiled. Dropping it abandons them.
pub(crate) struct Compiling {
    _queue: Arc<Mutex<std::vec::IntoIter<Variant>>>,
}

/// Compiles `variants` in order, on all cores.
pub(crate) fn compile(variants: Vec<Variant>, architecture: u32) -> Compiling {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(variants.len());
    let queue = Arc::new(Mutex::new(variants.into_iter()));
    for _ in 0..threads {
        let queue = Arc::downgrade(&queue);
        spawn(move || {
            while let Some(variant) = queue.upgrade().and_then(|queue| queue.lock().next()) {
                // An error is kept, and reported to whoever asks for the kernel.
                let _ = compiler::cubin(variant.source, &variant.defines, architecture);
            }
        });
    }
    Compiling { _queue: queue }
}
