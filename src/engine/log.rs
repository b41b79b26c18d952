//! The engine says why a call failed only in its log, so its latest complaints are kept.

use std::ffi::{CStr, c_char, c_void};

use llama_cpp_sys_2 as ffi;
use parking_lot::Mutex;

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
