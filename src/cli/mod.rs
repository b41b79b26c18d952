//! The subcommands. This is the only place that reads the arguments or decides an exit code.

mod host;
mod launch;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::telemetry;
use launch::Launch;

#[derive(Parser)]
#[command(name = "snapserve", version, about, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print the settings that `serve` would run with, and where each comes from
    Config(Launch),
}

/// Runs the `snapserve` command with this process's arguments and environment.
pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    telemetry::init_logs();
    let outcome = match command {
        Command::Config(launch) => launch.print(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Not eprintln!, which panics on the broken pipe that a restored pod may have.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Writes a line to stdout. A reader that has seen enough, as `head` does, is no failure.
fn say(text: impl std::fmt::Display) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
