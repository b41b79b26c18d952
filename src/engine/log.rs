//! The engine says why a call failed only in its log, so its latest complaints are kept.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use llama_cpp_sys_2 as ffi;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::domain::{ErrorKind, Result};

const KEPT: usize = 3;

thread_local! {
    static COMPLAINTS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

pub fn install() {
    // SAFETY: the callbacks are plain functions that take no user data.
    unsafe {
        ffi::llama_log_set(Some(record), std::ptr::null_mut());
        ffi::ggml_set_abort_callback(Some(last_words));
    }
}

/// The errors that this thread logged since the last call. The first ones name the cause.
pub fn complaints() -> String {
    let lines = COMPLAINTS.take();
    if lines.is_empty() { "the engine gave no reason".to_owned() } else { lines.join("; ") }
}

/// Runs a call that bypasses the engine's log and prints a request's text to standard error. Drops
/// what it prints, and tells whether there was any.
pub fn hushed<T>(call: impl FnOnce() -> T) -> Result<(T, bool)> {
    let attempt = || {
        // Other threads' log lines wait for this lock, so none is lost.
        let stderr = io::stderr().lock();
        let real = stderr.as_fd().try_clone_to_owned()?;
        let sink = File::from(memfd_create("snapserve-hush", MemfdFlags::CLOEXEC)?);
        print_to(sink.as_fd())?;
        let value = call();
        print_to(real.as_fd())?;
        io::Result::Ok((value, sink.metadata()?.len() > 0))
    };
    attempt().map_err(|error| {
        ErrorKind::Unavailable.because(format!("cannot redirect the engine's output: {error}"))
    })
}

fn print_to(file: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: both descriptors are open, and standard error stays so.
    let status = unsafe { libc::dup2(file.as_raw_fd(), libc::STDERR_FILENO) };
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

unsafe extern "C" fn record(level: ffi::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: the engine passes a terminated string that outlives this call.
    let line = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    tracing::trace!(target: "engine", "{}", line.trim_end());
    if level == ffi::GGML_LOG_LEVEL_ERROR {
        COMPLAINTS.with_borrow_mut(|kept| {
            if kept.len() < KEPT {
                kept.push(line.trim().chars().take(300).collect());
            }
        });
    }
}

/// Waits for standard error, where the engine's own print would be lost to a hushed call.
unsafe extern "C" fn last_words(text: *const c_char) {
    // SAFETY: the engine passes a terminated string that outlives this call.
    _ = writeln!(io::stderr(), "{}", unsafe { CStr::from_ptr(text) }.to_string_lossy());
}
