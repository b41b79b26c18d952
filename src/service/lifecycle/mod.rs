//! What the server does alike for every worker: admit, pause, release, restart and stop.

mod admission;
mod backend;
mod control;
mod phase;
mod storage;

pub use admission::{Admission, Admitted, queue_is_full};
pub use backend::{Backend, Keeps, SAMPLE_PROMPT, SAMPLE_TOKENS, WorkerFacts};
pub use control::{Control, new_instance_id};
pub use phase::{MemoryTag, PauseMode, Tags};
