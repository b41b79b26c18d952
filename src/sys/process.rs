//! Two things that a process needs from the C library.

#![allow(unsafe_code)]

/// glibc keeps freed pages for reuse, and a process image would hold them all.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer and may be called from any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Exits without C++ destructors, which would free tables that other threads still compute with.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: it ends the process at once.
    unsafe { libc::_exit(code) }
}
