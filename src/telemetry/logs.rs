//! Logs go to stderr. A line that cannot be written is dropped: a restored pod's pipe may be broken.

use std::env;
use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::config::settings::LOG_FORMAT;

/// Reads the environment itself, because the worker has no configuration yet when it starts to log.
pub fn init_logs() {
    let filter =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        // Otherwise a failed write is reported with eprintln!, which panics for the same reason.
        .log_internal_errors(false);
    let format = LOG_FORMAT.variables().iter().find_map(|name| env::var(name).ok());
    if format.is_some_and(|format| format.trim().eq_ignore_ascii_case("json")) {
        logs.json().flatten_event(true).with_span_list(false).init();
    } else {
        let colour = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
        logs.with_ansi(colour).with_target(false).init();
    }
}
