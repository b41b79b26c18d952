//! Generation that picks up where it left off: exactly, unasked, and among many others.

mod concurrency;
mod drafts;
mod exact;
mod fairness;
mod isolation;
mod memory;
mod parking;
mod reuse;
mod windows;
mod worker;

use crate::support::Model;

/// Its state is not understood, and so is stored whole.
const OPAQUE: Model = Model::Generated("opaque.gguf");
/// Attention, recurrent, both, attention that forgets, and the unknown.
const EVERY_KIND: [Model; 5] =
    [Model::Llama, Model::Mamba2, Model::Hybrid, Model::SlidingWindow, OPAQUE];
