//! Attention over `f16` and `q8_0` caches, with sinks and soft-capped scores. It is several times
//! faster than the engine's for the few tokens of a resumed turn. The engine casts an `f32` cache to
//! `f16` before any attention.

mod block;
mod split;
#[cfg(test)]
mod tests;
mod vector;

use llama_cpp_sys_2 as ffi;

use super::simd::Simd;
use super::tasks::Thread;
use super::{Kernel, Node, Shared, counts, has_rows_of, parameters, row, source, type_name};
use block::{Operands, Rows};
pub use split::Shares;

/// The kernel for an attention node, or what stands in the way.
pub fn choose<S: Simd>(node: Node<'_>) -> Result<Kernel<S>, String> {
    let [queries, keys, values] = [0, 1, 2].map(|index| source(node, index));
    for cache in [keys, values] {
        if !has_rows_of(cache, ffi::GGML_TYPE_F16) && !has_rows_of(cache, ffi::GGML_TYPE_Q8_0) {
            return Err(format!("attention over an {} cache", type_name(cache)));
        }
    }
    let [_scale, alibi, ..] = node.op_params;
    if alibi != 0 {
        return Err("attention with ALiBi".into());
    }
    let mask = (!node.src[3].is_null()).then(|| source(node, 3));
    let suits = has_rows_of(queries, ffi::GGML_TYPE_F32)
        && keys.ne[0] % 16 == 0
        && values.ne[0] % 16 == 0
        // The engine pads a cache to 256 cells.
        && keys.ne[1] % vector::BLOCK as i64 == 0
        && keys.ne[1..] == values.ne[1..]
        && mask.is_some_and(|mask| {
            has_rows_of(mask, ffi::GGML_TYPE_F16) && (mask.ne[2], mask.ne[3]) == (1, queries.ne[3])
        });
    if suits { Ok(run::<S>) } else { Err("attention of an unusual shape".into()) }
}

unsafe fn run<S: Simd>(simd: S, node: Node<'_>, shared: &Shared, thread: Thread) {
    // SAFETY: `choose` checked the sources' types, and the engine that of the sinks. Nothing writes
    // to a node's sources while it runs.
    let operands = unsafe {
        let [scale, _, cap, _] = parameters::<S>(node).own.map(|bits| f32::from_bits(bits as u32));
        Operands {
            queries: rows(source(node, 0)),
            keys: rows(source(node, 1)),
            values: rows(source(node, 2)),
            mask: rows(source(node, 3)),
            sinks: node.src[4].as_ref().map(|sinks| rows(sinks).data),
            scale,
            cap,
        }
    };
    let output = |[slot, token, head]: [usize; 3], result: &[f32]| {
        // SAFETY: the node has a row of this width at that place, and one thread writes each.
        unsafe {
            row(node, [head, token, slot]).cast::<f32>().copy_from(result.as_ptr(), result.len())
        }
    };
    split::work(simd, &operands, shared, thread, &output);
}

/// # Safety
/// The tensor's bytes are valid for `T`, and do not change while it is borrowed.
unsafe fn rows<T>(tensor: Node<'_>) -> Rows<'_, T> {
    // SAFETY: the caller's promise; the engine gives the length that the tensor spans.
    let data = unsafe {
        std::slice::from_raw_parts(tensor.data.cast(), ffi::ggml_nbytes(tensor) / size_of::<T>())
    };
    let [_, strides @ ..] = tensor.nb.map(|bytes| bytes / size_of::<T>());
    let (width, quantised) = (tensor.ne[0] as usize, tensor.type_ == ffi::GGML_TYPE_Q8_0);
    Rows { data, width, quantised, counts: counts(tensor), strides }
}
