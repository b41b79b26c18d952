//! Logs go to stderr, one line for each event whatever its fields hold. A line that cannot be
//! written is dropped: a restored pod's pipe may be broken.

use std::env;
use std::io::{self, IsTerminal, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::config::settings::TABLE;
use crate::sys::printable;

/// Reads the environment itself, because the worker has no configuration yet when it starts to log.
pub fn init_logs() {
    let filter =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(|| Line)
        .with_ansi(false)
        // Otherwise a failed write is reported with eprintln!, which panics for the same reason.
        .log_internal_errors(false);
    if is_json() {
        logs.json().flatten_event(true).with_span_list(false).init();
    } else {
        logs.with_target(false).init();
    }
}

fn is_json() -> bool {
    let format = TABLE.log_format.variables().iter().find_map(|name| env::var(name).ok());
    format.is_some_and(|format| format.trim().eq_ignore_ascii_case("json"))
}

/// Shows labelled rows as a block to a person at a terminal, and otherwise logs each as an event.
pub fn announce(rows: &[(&str, String)]) {
    if is_json() || !io::stderr().is_terminal() {
        return rows.iter().for_each(|(label, text)| tracing::info!("{label}: {text}"));
    }
    let lines = rows.iter().map(|(label, text)| format!("  {label:<9}{}\n", printable(text)));
    writeln!(io::stderr(), "\n{}", lines.collect::<String>()).ok();
}

/// The formatter writes each event whole, so this sees everything that any module logs.
struct Line;

impl Write for Line {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = printable(String::from_utf8_lossy(event).trim_end_matches('\n')) + "\n";
        io::stderr().write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
