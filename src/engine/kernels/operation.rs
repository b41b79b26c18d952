//! What a plan is made of.

use std::ptr;

use super::ahead::Fetched;
use super::matmul::{Rounded, Weights};
use super::recurrent::Trial;
use super::team::Thread;

/// One thread does this many numbers of plain work sooner than several that must then meet.
pub const SMALL: usize = 1 << 14;

pub trait Operation {
    /// Every thread calls this once, or only the first if the operation is small.
    ///
    /// # Safety
    /// The operations before it in its plan have finished, and no other is running.
    unsafe fn run(&self, worker: &Worker<'_>);

    fn is_small(&self) -> bool {
        false
    }

    /// The weights that it will read, if they are known before the pass.
    fn weights(&self) -> Option<Weights> {
        None
    }
}

/// What one thread has while it runs an operation.
pub struct Worker<'a> {
    pub thread: Thread<'a>,
    pub pass: &'a Pass<'a>,
    /// Those of the next operation that has any.
    pub next_weights: Option<Weights>,
    /// The weights that this thread has already asked for.
    pub fetched: &'a Fetched,
}

/// What all threads have during one pass.
pub struct Pass<'a> {
    /// Room for the rounded inputs of any product.
    pub rounded: *mut Rounded,
    /// Present in a pass that may be taken back.
    pub trial: Option<Trial<'a>>,
}

impl Default for Pass<'_> {
    fn default() -> Self {
        Self { rounded: ptr::null_mut(), trial: None }
    }
}
