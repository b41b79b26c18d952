//! Sees each node of the engine's graph before it runs, on any device.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::ptr;

use llama_cpp_sys_2 as ffi;

use super::kernels::Kernels;

/// LongRoPE has two sets of factors, and the engine chooses one by the context's length.
const ROPE_FACTORS: [&str; 2] = ["rope_factors_short", "rope_factors_long"];

/// Must outlive the context that it is installed in.
pub struct Inspector {
    pub kernels: Kernels,
    /// The set that the passes so far have used, if the model has two.
    pub rope_factors: Cell<Option<&'static str>>,
}

impl Inspector {
    pub fn install(params: &mut ffi::llama_context_params) -> Box<Self> {
        let inspector = Box::new(Self { kernels: Kernels::new(), rope_factors: Cell::new(None) });
        params.cb_eval = Some(inspect);
        params.cb_eval_user_data = ptr::from_ref(&*inspector).cast_mut().cast();
        inspector
    }

    fn note_rope_factors(&self, factors: &ffi::ggml_tensor) {
        // SAFETY: a tensor's name is terminated.
        let name = unsafe { CStr::from_ptr(factors.name.as_ptr()) }.to_string_lossy();
        if let Some(set) = ROPE_FACTORS.into_iter().find(|set| name.contains(set)) {
            self.rope_factors.set(Some(set));
        }
    }
}

/// Always answers that the node's result is not wanted, so the graph still runs in one piece.
unsafe extern "C" fn inspect(node: *mut ffi::ggml_tensor, _: bool, inspector: *mut c_void) -> bool {
    // SAFETY: the engine passes a live node, whose sources live as long, and the pointer that
    // `install` made. No thread runs the graph until all its nodes have been shown.
    unsafe {
        let node = &mut *node;
        let inspector = &*inspector.cast::<Inspector>();
        match node.op {
            // The engine clears a recurrent state by scaling it by zero. That keeps the last owner's
            // signs, and its NaNs. A fill has its value where a scale has its factor.
            ffi::GGML_OP_SCALE if node.op_params.starts_with(&[0, 0]) => {
                node.op = ffi::GGML_OP_FILL
            }
            ffi::GGML_OP_ROPE if let Some(factors) = node.src[2].as_ref() => {
                inspector.note_rope_factors(factors)
            }
            _ => {}
        }
        inspector.kernels.substitute(node);
    }
    false
}
