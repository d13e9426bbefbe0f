//! Living within `ulimit -v` and `ulimit -u`, as login nodes and some schedulers set them.

use std::error::Error as _;
use std::sync::OnceLock;

use crate::{Error, Result};

/// Starts the threads of rayon's global pool, whose first use would panic if they cannot start.
pub fn start_thread_pool() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let start = || match rayon::ThreadPoolBuilder::new().build_global() {
        // The error that has no source says that the pool is running already.
        Err(error) if error.source().is_some() => Err(Error::no_thread(error)),
        _ => Ok(()),
    };
    STARTED.get_or_init(start).clone()
}

/// glibc sets 64 MiB of address space aside for the heap of each thread. Where that space is
/// limited, this makes the threads share a few heaps.
pub(super) fn spare_address_space() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        const HEAPS: libc::c_int = 4;
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the first call only fills the struct, and the second takes the allocator's lock.
        unsafe {
            if libc::getrlimit(libc::RLIMIT_AS, &raw mut limit) == 0
                && limit.rlim_cur != libc::RLIM_INFINITY
            {
                libc::mallopt(libc::M_ARENA_MAX, HEAPS);
            }
        }
    }
}
