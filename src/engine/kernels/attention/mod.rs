//! Attention over `f16` and `q8_0` caches, with sinks and soft-capped scores. The engine casts an `f32`
//! cache to `f16` before any attention.

mod block;
mod fixed;
mod softmax;
mod split;
mod sums;
#[cfg(test)]
mod tests;

use llama_cpp_sys_2 as ffi;

use super::node::{float_parameter, has_rows_of, optional_source, source, type_name};
use super::plan::Planner;
use super::simd::Simd;
use block::Operands;
use split::Attention;

/// Takes an attention node, or says what stands in the way.
pub fn plan<S: Simd>(simd: S, planner: &mut Planner<'_>, index: usize) -> Result<(), String> {
    let node = planner.graph.nodes[index];
    let [queries, keys, values] = [0, 1, 2].map(|index| source(node, index));
    for cache in [keys, values] {
        if !has_rows_of(cache, ffi::GGML_TYPE_F16) && !has_rows_of(cache, ffi::GGML_TYPE_Q8_0) {
            return Err(format!("attention over an {} cache", type_name(cache)));
        }
    }
    let [scale, alibi, cap] = [0, 1, 2].map(|index| float_parameter(node, index));
    if alibi != 0.0 {
        return Err("attention with ALiBi".into());
    }
    let suits = has_rows_of(queries, ffi::GGML_TYPE_F32)
        && keys.ne[0] % 16 == 0
        && values.ne[0] % 16 == 0
        // The engine pads a cache to 256 cells.
        && keys.ne[1] % fixed::BLOCK as i64 == 0
        && keys.ne[1..] == values.ne[1..];
    let mask = optional_source(node, 3);
    let mask_suits = mask.is_none_or(|mask| {
        has_rows_of(mask, ffi::GGML_TYPE_F16) && mask.ne[2..] == [1, queries.ne[3]]
    });
    if !suits || !mask_suits {
        return Err("attention of an unusual shape".into());
    }
    let sinks = optional_source(node, 4);
    let operands = Operands { queries, keys, values, mask, sinks, scale, cap };
    planner.put(index, Attention::new(simd, operands, node));
    Ok(())
}
