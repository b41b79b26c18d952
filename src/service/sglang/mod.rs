//! An SGLang or Engram server as the worker.

mod backend;
mod keeper;
mod launch;
mod output;
mod process;
mod relay;
mod tree;

pub use keeper::keep;
pub use relay::{Relay, Relayed};
