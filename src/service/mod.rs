//! What the server does, in the domain's terms. No file here imports another in a circle.

mod any_worker;
mod builtin;
mod gallery;
mod gaps;
mod handle;
mod lifecycle;
mod model;
pub mod recent;
mod reply;
mod reply_memory;
mod request;
mod reuse;
mod room;
pub mod sglang;
mod snapshots;
mod task;
mod tokenizer;
mod turn;

pub use handle::Service;
pub use lifecycle::{Control, Keeps, MemoryTag, PauseMode, WorkerFacts, new_instance_id};
pub use model::ModelInfo;
pub use reply::*;
pub use reply_memory::ReplyMemory;
pub use request::*;
pub use snapshots::{
    OpenConversation, RestoreRequest, SaveRequest, Skips, Snapshots, StoredResponse,
};
pub use task::{blocking, joined};
pub use turn::{count_tokens, generate};

pub use crate::store::{
    Contents, ConversationSummary, Damaged, DeletedTurn, Fork, ForkTo, Imported, ListOrder,
    NameFilter, SaveAs, SessionState, SessionSummary, key_reused,
};
