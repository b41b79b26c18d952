//! Generation that picks up where it left off: exactly, unasked, and among many others.

mod concurrency;
mod exact;
mod reuse;
mod worker;

use crate::support::Model;

/// Attention, recurrent, both, and attention that forgets.
const EVERY_KIND: [Model; 4] = [Model::Llama, Model::Mamba2, Model::Hybrid, Model::SlidingWindow];
