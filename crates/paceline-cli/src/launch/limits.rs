//! Living within `ulimit -v`, as login nodes and some schedulers set it.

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
