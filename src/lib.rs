//! A language-model server that saves, restores and branches conversation state.
//!
//! The product is the `snapserve` binary and its HTTP API; `docs/architecture.md` maps the modules.

// A fuzzer needs only the parsers, and builds sooner without the rest.
#![cfg_attr(fuzzing, allow(dead_code, unused_imports))]

mod app;
mod cli;
mod config;
mod domain;
mod engine;
#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;
mod http;
mod layout;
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

#[cfg(not(fuzzing))]
pub use cli::run;
