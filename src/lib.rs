//! A language-model server that saves, restores and branches conversation state.
//!
//! The product is the `snapserve` binary and its HTTP API; `docs/architecture.md` maps the modules.

mod cli;

mod config;

mod domain;

mod prompt;

mod model;
mod pod;

mod store;

mod sys;

mod telemetry;

pub use cli::run;
