//! The one way to a slot and back, for a generation, a restore and a recomputation alike:
//! `start` takes a request through `plan`, `prepare`, `acquire`, `execute`, `commit` and `record`.

mod acquire;
mod checkpoints;
mod commit;
mod dispatch;
mod execute;
mod explain;
mod finish;
mod guesses;
mod history;
mod in_slot;
mod keyed;
mod lock;
mod on_sglang;
mod parking;
mod plan;
mod prepare;
mod prompt;
mod queue;
mod record;
mod registry;
mod relay;
mod run;
mod seams;
mod start;
mod ticket;
mod truncate;
mod viewing;

pub use execute::load;
pub use history::without_instructions;
pub use keyed::KeyedCall;
pub use lock::{ConversationLock, ConversationLocks};
pub use plan::{Request, no_head};
pub use queue::Queue;
pub use registry::{Finished, Registry, mint};
pub use start::{count_tokens, generate, plan_and_acquire, replay, start};
pub use ticket::Ticket;
