//! Our own attention for half-precision caches on x86-64, several times faster than the engine's
//! for the few tokens of a resumed turn.
//!
//! The engine shows each node of its graph to a callback before it runs. An attention node that
//! suits the kernel is rewritten there into a custom operation, which the engine's own threads
//! then run. Whether a node suits depends on the model alone, never on what is in the batch.

mod block;
mod split;
#[cfg(test)]
mod tests;
mod vector;

use std::ffi::{c_int, c_void};
use std::ptr;

use llama_cpp_sys_2 as ffi;

use block::{Operands, Rows};
use split::WorkSplit;

/// Must outlive the context that it is installed in.
#[derive(Default)]
pub struct Attention(Box<WorkSplit>);

/// The engine's private `ggml_custom_op_params`, and after it what the node's own parameters held.
#[repr(C)]
struct Parameters {
    run: ffi::ggml_custom_op_t,
    tasks: c_int,
    split: *const WorkSplit,
    scale: f32,
}

/// `GGML_N_TASKS_MAX`.
const EVERY_THREAD: c_int = -1;

impl Attention {
    pub fn install(params: &mut ffi::llama_context_params) -> Self {
        let attention = Self::default();
        // With a GPU present the callback could not tell which device a node is meant for.
        // SAFETY: takes no argument.
        if !cfg!(unoptimised) && !unsafe { ffi::llama_supports_gpu_offload() } {
            params.cb_eval = Some(inspect);
            params.cb_eval_user_data = attention.split();
        }
        attention
    }

    fn split(&self) -> *mut c_void {
        ptr::from_ref(&*self.0).cast_mut().cast()
    }
}

/// Always answers that the node's result is not wanted, so the graph still runs in one piece.
unsafe extern "C" fn inspect(node: *mut ffi::ggml_tensor, _ask: bool, split: *mut c_void) -> bool {
    // SAFETY: the engine passes a live node, and nothing else uses its graph until this returns.
    let node = unsafe { &mut *node };
    // SAFETY: as above.
    if node.op == ffi::GGML_OP_FLASH_ATTN_EXT && vector::is_supported() && unsafe { suits(node) } {
        let scale = f32::from_bits(node.op_params[0] as u32);
        let parameters =
            Parameters { run: Some(run), tasks: EVERY_THREAD, split: split.cast(), scale };
        // SAFETY: the node has room for 64 bytes of parameters.
        unsafe { node.op_params.as_mut_ptr().cast::<Parameters>().write_unaligned(parameters) };
        node.op = ffi::GGML_OP_CUSTOM;
    }
    false
}

/// # Safety
/// The node's sources are live.
unsafe fn suits(node: &ffi::ggml_tensor) -> bool {
    // SAFETY: the caller's promise.
    let sources = node.src.map(|source| unsafe { source.as_ref() });
    // The fifth source would be attention sinks.
    let [Some(queries), Some(keys), Some(values), Some(mask), None, ..] = sources else {
        return false;
    };
    let [_scale, alibi, softcap, ..] = node.op_params;
    let plain =
        |tensor: &ffi::ggml_tensor, kind, size| tensor.type_ == kind && tensor.nb[0] == size;
    (alibi, softcap) == (0, 0)
        && plain(queries, ffi::GGML_TYPE_F32, 4)
        && [keys, values, mask].iter().all(|tensor| plain(tensor, ffi::GGML_TYPE_F16, 2))
        && keys.ne[0] % 8 == 0
        && values.ne[0] % 16 == 0
        // The engine pads a cache to 256 cells.
        && keys.ne[1] % vector::BLOCK as i64 == 0
        && keys.ne[1..] == values.ne[1..]
        && (mask.ne[2], mask.ne[3]) == (1, queries.ne[3])
}

/// The engine calls this once on each of its threads, and waits for all before the next node.
unsafe extern "C" fn run(
    node: *mut ffi::ggml_tensor,
    _: c_int,
    threads: c_int,
    split: *mut c_void,
) {
    // SAFETY: `inspect` checked the sources' types and wrote these parameters, the split outlives
    // the context, and nothing writes to a node's sources while it runs.
    let (node, split, operands) = unsafe {
        let node = &*node;
        let operands = Operands {
            queries: rows(&*node.src[0]),
            keys: rows(&*node.src[1]),
            values: rows(&*node.src[2]),
            mask: rows(&*node.src[3]),
            scale: node.op_params.as_ptr().cast::<Parameters>().read_unaligned().scale,
        };
        (node, &*split.cast::<WorkSplit>(), operands)
    };
    let sink = |[slot, token, head]: [usize; 3], row: &[f32]| {
        let offset = head * node.nb[1] + token * node.nb[2] + slot * node.nb[3];
        // SAFETY: the result has a row of this width at that place, and one thread writes each.
        unsafe { node.data.byte_add(offset).cast::<f32>().copy_from(row.as_ptr(), row.len()) }
    };
    // SAFETY: `inspect` checked that the CPU has the instructions.
    unsafe { split.work(&operands, threads as usize, &sink) }
}

/// # Safety
/// The tensor holds numbers of type `T`, which do not change while it is borrowed.
unsafe fn rows<T>(tensor: &ffi::ggml_tensor) -> Rows<'_, T> {
    // SAFETY: the caller's promise; the engine gives the length that the tensor spans.
    let data = unsafe {
        std::slice::from_raw_parts(tensor.data.cast(), ffi::ggml_nbytes(tensor) / size_of::<T>())
    };
    let [width, counts @ ..] = tensor.ne.map(|count| count as usize);
    let [_, strides @ ..] = tensor.nb.map(|bytes| bytes / size_of::<T>());
    Rows { data, width, counts, strides }
}
