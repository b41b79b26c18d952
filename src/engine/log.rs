//! The engine says why a call failed only in its log, so its latest complaints are kept.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_void};

use llama_cpp_sys_2 as ffi;

const KEPT: usize = 3;

thread_local! {
    static COMPLAINTS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

pub fn install() {
    // SAFETY: the callback is a plain function that takes no user data.
    unsafe {
        ffi::llama_log_set(Some(record), std::ptr::null_mut());
        ffi::mtmd_log_set(Some(record), std::ptr::null_mut());
    }
}

/// The errors that this thread logged since the last call. The first ones name the cause.
pub fn complaints() -> String {
    let lines = COMPLAINTS.take();
    if lines.is_empty() { "the engine gave no reason".to_owned() } else { lines.join("; ") }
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
