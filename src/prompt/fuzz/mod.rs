//! Fuzz targets for prompts and replies.

pub mod escapes;
pub mod patterns;
pub mod tool_calls;
