//! Chats to prompt text, and replies back to messages.
//!
//! The two directions are inverses wherever the model's template allows it: a reply that comes back
//! as history renders to the bytes that the model produced, so its state can be reused.

mod constraint;
mod dialect;
mod escape;
mod fold;
mod forms;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod grammar;
mod jinja;
mod landmarks;
mod list;
mod marks;
mod probe;
mod repair;
mod reply;
mod replying;
mod schema;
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
mod trials;

pub use constraint::{OutputFormat, ToolChoice};
pub use escape::Escaper;
pub use landmarks::Landmarks;
pub use marks::{mark, split_at_mark};
pub use reply::{Fragment, Reading, ReplyParser, Spelling, Stop};
pub use replying::Turn;
pub use template::{Markers, Template};
pub use tojson::dumps;
