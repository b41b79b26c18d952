//! Tests through the real binary, worker and engine. One module for each area.

mod config;
mod http;
mod models;
mod openai_package;
mod support;
