//! The subcommands. This is the only place that reads the arguments or decides an exit code.

mod agent;
mod chat;
mod client;
mod host;
mod launch;
mod probe;
mod sessions;
mod snapshots;
mod terminal;
mod why;

use std::process::ExitCode;

use clap::error::ContextKind;
use clap::{Parser, Subcommand};

use crate::{app, pod, service, telemetry, worker};
use agent::LaunchAgent;
use chat::Chat;
use client::Connection;
use launch::Launch;
use sessions::Sessions;
use snapshots::Snapshots;
use why::Why;

const EXAMPLES: &str = "\
Examples:
  snapserve serve --model-path HuggingFaceTB/SmolLM2-135M-Instruct
                            Serve a model, with a console at http://127.0.0.1:30000
  snapserve chat            Talk to it, and go on after a restart
  snapserve launch claude   Run a coding agent on it; or codex, or opencode
  snapserve why             See what was reused, and what broke the cache";

#[derive(Parser)]
#[command(name = "snapserve", version, about, before_help = EXAMPLES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the service
    Serve(Launch),
    /// Talk to a running server in the terminal
    Chat(Chat),
    /// Say what reuse saved, and rank what broke the cache by the tokens that it cost
    Why(Why),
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
    Fit,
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
        Command::Chat(chat) => chat.run(),
        Command::Why(why) => why.run(),
        Command::Config(launch) => launch.print(),
        Command::Probe(connection) => probe::run(connection),
        Command::Snapshots(snapshots) => snapshots.run(),
        Command::Sessions(sessions) => sessions.run(),
        Command::Launch(agent) => agent.run(),
        Command::Worker => worker::run(),
        Command::Fit => worker::fit(),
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
