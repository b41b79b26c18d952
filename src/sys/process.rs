//! Ending a process whose threads are still at work.

#![allow(unsafe_code)]

/// Exits without C++ destructors, which would free tables that other threads still compute with.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: it ends the process at once.
    unsafe { libc::_exit(code) }
}
