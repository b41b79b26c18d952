//! The convolution and the scan of Mamba2 layers and of gated delta nets.
//!
//! The engine copies a state out of its cache, computes a new one, and copies that back. These
//! kernels update it where it lies. In a pass that may be taken back they leave it as it is, and
//! write a tape from which any number of the pass's tokens can be applied later.

mod convolution;
mod scan;
mod states;
mod tape;
#[cfg(test)]
mod tests;

use llama_cpp_sys_2 as ffi;

use super::plan::Planner;
use super::simd::Simd;
pub use tape::{Tapes, Trial};

/// Takes the node, with the copies of its state, if the graph has a shape that is known here.
pub fn plan<S: Simd>(simd: S, planner: &mut Planner<'_>, index: usize) {
    match planner.graph.nodes[index].op {
        ffi::GGML_OP_SSM_CONV => convolution::plan(simd, planner, index),
        ffi::GGML_OP_SSM_SCAN => scan::plan_mamba2(simd, planner, index),
        _ => scan::plan_delta_net(simd, planner, index),
    };
}
