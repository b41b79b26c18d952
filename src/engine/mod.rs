//! llama.cpp behind a safe wrapper. Only the worker calls it, because it aborts on a failed assertion.

#![allow(unsafe_code)]

mod backend;
mod cache;
mod context;
mod cpu;
mod formats;
mod gpu;
mod grammar;
#[cfg_attr(not(target_arch = "x86_64"), path = "kernels/absent.rs")]
mod kernels;
mod log;
mod model;
mod pieces;
mod projector;
mod rules;
mod sampler;
mod stand_ins;
mod syntax;

pub use context::{
    Chunk, Context, MAX_CHUNK, MAX_EMBEDDED, MAX_TRIED, Part, STATE_VERSION, slot_cells,
};
pub use cpu::{cpu_features, unused_cpu_features};
pub use formats::{Formats, Parser};
pub use gpu::{find_gpus, fit};
pub use grammar::{Grammar, Grammars, Mask};
pub use model::Model;
pub use projector::{Prepared, Projector};
pub use sampler::{Sampler, logprob};
