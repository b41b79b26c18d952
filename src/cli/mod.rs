//! The subcommands. This is the only place that reads the arguments or decides an exit code.

mod agent;
mod client;
mod host;
mod launch;
mod probe;
mod sessions;
mod snapshots;
mod terminal;

use std::process::ExitCode;

use clap::error::ContextKind;
use clap::{Parser, Subcommand};

use crate::{app, pod, service, telemetry, worker};
use agent::LaunchAgent;
use client::Connection;
use launch::Launch;
use sessions::Sessions;
use snapshots::Snapshots;

#[derive(Parser)]
#[command(name = "snapserve", version, about, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the service
    Serve(Launch),
    /// Print the settings that `serve` would run with, and where each comes from
    Config(Launch),
    /// Check a running server: generate, save, list, restore, compare and clean up
    Probe(Connection),
    /// Inspect and manage a running server's snapshots
    Snapshots(Snapshots),
    /// List, save and delete the sessions of a running server's clients
    Sessions(Sessions),
    /// Start a coding agent that uses a running server
    Launch(LaunchAgent),
    #[command(hide = true)]
    Worker,
    #[command(hide = true)]
    Keeper,
}

/// Runs the `snapserve` command with this process's arguments and environment.
pub fn run() -> ExitCode {
    let Cli { command } = Cli::try_parse().unwrap_or_else(|mut error| {
        // Beside the flag that was meant, clap would advise passing the mistyped one after `--`.
        if error.get(ContextKind::SuggestedArg).is_some() {
            error.remove(ContextKind::Suggested);
        }
        error.exit()
    });
    telemetry::init_logs();
    let outcome = match command {
        Command::Serve(launch) => {
            pod::stand_by_if_asked().unwrap_or_else(|| app::serve(launch.resolve()?))
        }
        Command::Config(launch) => launch.print(),
        Command::Probe(connection) => probe::run(connection),
        Command::Snapshots(snapshots) => snapshots.run(),
        Command::Sessions(sessions) => sessions.run(),
        Command::Launch(agent) => agent.run(),
        Command::Worker => worker::run(),
        Command::Keeper => service::sglang::keep(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::complain(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
