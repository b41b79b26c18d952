//! The one way to a slot and back, for a generation, a restore and a recomputation alike:
//! `start` takes a request through `plan`, `acquire`, `execute` and `commit`.

mod acquire;
mod commit;
mod execute;
mod history;
mod lock;
mod plan;
mod prompt;
mod queue;
mod record;
mod registry;
mod seams;
mod start;

pub use acquire::Ticket;
pub use execute::load;
pub use lock::ConversationLocks;
pub use plan::{Request, no_head};
pub use queue::Queue;
pub use registry::{Finished, Registry, mint};
pub use start::{generate, plan_and_acquire, start};
