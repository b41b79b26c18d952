//! The server's end of the process boundary: starts the worker, talks to it, and replaces it.

mod backoff;
mod link;
mod offload;
mod spawn;

pub use backoff::Backoff;
pub use link::{Link, PassObserver, Replies};
pub use offload::choose_offload;
pub use spawn::{Spawned, is_cache_unrotated, spawn};
