//! `snapserve sessions`: each subcommand is one of the server's routes for sessions.

use anyhow::ensure;
use clap::{Args, Subcommand};
use serde_json::json;

use super::client::Connection;
use super::client::Route::Admin;
use super::snapshots::show::{full_name, items, listing, time};
use super::terminal::{cell, say};

#[derive(Args)]
pub struct Sessions {
    #[command(subcommand)]
    action: Action,
    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
    /// Act within this tenant (takes the admin key)
    #[arg(long, global = true, value_name = "NAME")]
    tenant: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Action {
    /// List the sessions that have a cached state, the one used last first
    List,
    /// Save a session's longest recent state durably
    Save {
        session: String,
        /// The conversation to save it in [default: one with the session's name]
        #[arg(long, value_name = "CONVERSATION")]
        to: Option<String>,
        /// The branch to list it as
        #[arg(long, value_name = "NAME")]
        branch: Option<String>,
    },
    /// Erase a session's cached states and stored responses
    Delete { session: String },
}

impl Sessions {
    pub fn run(self) -> anyhow::Result<()> {
        let (client, tenant) = (self.connection.open()?, self.tenant);
        let (data, text) = match self.action {
            Action::List => {
                let all =
                    client.call(
                        Admin("/list_sessions"),
                        &json!({"tenant": tenant, "limit": 10_000}),
                    )?["sessions"]
                        .take();
                let text = match items(&all) {
                    [] => "no sessions".to_owned(),
                    all => listing(["LAST USED", "STATES", "TOKENS", "SESSION"], all, |it| {
                        [
                            time(&it["timestamp"]),
                            cell(&it["state_count"]),
                            cell(&it["token_count"]),
                            cell(&it["session_id"]),
                        ]
                    }),
                };
                (all, text)
            }
            Action::Save { session, to, branch } => {
                let request = json!({"tenant": tenant, "session_id": session, "conversation_id": to, "branch_name": branch});
                let saved = client.call(Admin("/save_snapshot"), &request)?;
                let text = format!(
                    "saved {} tokens as {}",
                    cell(&saved["token_count"]),
                    full_name(&saved)
                );
                (saved, text)
            }
            Action::Delete { session } => {
                let reply = client.call(
                    Admin("/delete_session"),
                    &json!({"tenant": tenant, "session_id": session}),
                )?;
                ensure!(reply["deleted"] != false, "there is no session {session:?} to delete");
                (reply, format!("deleted {}", cell(&session.into())))
            }
        };
        say(if self.json { format!("{data:#}") } else { text })
    }
}
