//! An SGLang or Engram server as the worker.

mod backend;
mod channel;
mod job;
mod keeper;
mod launch;
mod model;
mod output;
mod plugin;
mod process;
mod relay;
mod states;
mod stream;
mod tree;
mod worker;

pub(super) use job::{Events, Job, progress};
pub use keeper::keep;
pub(super) use process::Process;
pub use relay::{Relay, Relayed};
pub(super) use states::Mover;
pub(super) use worker::SglangWorker;
