//! Chats to prompt text, and replies back to messages.
//!
//! The two directions are inverses wherever the model's template allows it: a reply that comes back
//! as history renders to the bytes that the model produced, so its state can be reused.

mod constraint;
mod dialect;
mod fold;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod jinja;
mod landmarks;
mod probe;
mod reply;
mod schema_size;
mod template;
#[cfg(test)]
mod tests;
#[cfg(fuzzing)]
mod tests {
    pub mod support;
    pub mod templates;
}
mod tojson;
mod tools;

pub use constraint::{OutputFormat, ToolChoice};
pub use dialect::REPLY_MARKERS;
pub use landmarks::Landmarks;
pub use reply::{Fragment, ReplyParser};
pub use template::Template;
pub use tojson::dumps;
