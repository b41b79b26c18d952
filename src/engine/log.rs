//! The engine says why a call failed only in its log, so its latest complaints are kept.

use std::ffi::{CStr, c_char, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use llama_cpp_sys_2 as ffi;
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::domain::{ErrorKind, Result};

const KEPT: usize = 3;

static COMPLAINTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn install() {
    // SAFETY: the callback is a plain function that takes no user data.
    unsafe { ffi::llama_log_set(Some(record), std::ptr::null_mut()) }
}

/// The errors logged since the last call. The first ones name the cause; the rest follow from it.
pub fn complaints() -> String {
    let lines = std::mem::take(&mut *COMPLAINTS.lock());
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
        let mut kept = COMPLAINTS.lock();
        if kept.len() < KEPT {
            kept.push(line.trim().chars().take(300).collect());
        }
    }
}
