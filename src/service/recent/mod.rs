//! Each tenant's latest requests, with what they reused and why not more. It is all in memory.

mod causes;
mod change;
mod excerpts;
mod likeness;
mod list;

pub use causes::{describe, rank};
pub use change::{Blame, Change, Part, SentPrompt};
pub use list::{KEPT, RecentRequest, RecentRequests, Totals};
