//! Fuzz targets for prompts and replies.

pub mod escapes;
pub mod tool_calls;
