//! A language-model server that saves, restores and branches conversation state.
//!
//! The product is the `snapserve` binary and its HTTP API; `docs/architecture.md` maps the modules.

mod app;
mod cli;
mod config;
mod domain;
mod engine;
mod http;
mod model;
mod pod;
mod prompt;
mod protocol;
mod service;
mod store;
mod supervisor;
mod sys;
mod telemetry;
mod worker;

pub use cli::run;
