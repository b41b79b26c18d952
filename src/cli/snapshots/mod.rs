//! `snapserve snapshots`: each subcommand is one of the server's snapshot routes.

mod show;
mod transfer;
mod tree;

use std::path::PathBuf;

use anyhow::ensure;
use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};

use super::client::Route::Admin;
use super::client::{Client, Connection};
use super::terminal::say;

#[derive(Args)]
pub struct Snapshots {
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
    /// List a conversation's snapshots, or else every conversation
    List { conversation: Option<String> },
    /// Draw how a conversation's turns and branches descend from each other
    Tree { conversation: String },
    /// Show one snapshot: the highest turn, unless one is named
    Show(Target),
    /// Start a new conversation or a branch from a snapshot, without copying its state
    #[command(group = ArgGroup::new("destination").required(true).multiple(true))]
    Fork {
        #[command(flatten)]
        from: Target,
        /// The new conversation
        #[arg(long, value_name = "CONVERSATION", group = "destination")]
        to: Option<String>,
        /// The new branch
        #[arg(long, value_name = "NAME", group = "destination")]
        to_branch: Option<String>,
    },
    /// Delete a snapshot, or a whole conversation
    #[command(group = ArgGroup::new("what").args(["turn", "branch", "all"]).required(true))]
    Delete {
        #[command(flatten)]
        target: Target,
        /// The whole conversation, its messages included
        #[arg(long)]
        all: bool,
    },
    /// Write a snapshot, or else the whole conversation, to a self-contained file
    Export {
        #[command(flatten)]
        target: Target,
        /// The file to create [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Replace the file if it exists
        #[arg(long)]
        force: bool,
    },
    /// Load an exported file
    Import {
        /// The file, or - for standard input
        file: PathBuf,
        /// The conversation to load it into [default: the one that it came from]
        #[arg(long, value_name = "CONVERSATION")]
        to: Option<String>,
    },
    /// Check the stored bytes of one conversation, or of all; exits with 1 on damage
    Verify { conversation: Option<String> },
}

#[derive(Args)]
struct Target {
    conversation: String,
    /// The snapshot of this turn
    #[arg(long, value_name = "N", conflicts_with = "branch")]
    turn: Option<u32>,
    /// The snapshot with this branch name
    #[arg(long, value_name = "NAME")]
    branch: Option<String>,
}

struct Session {
    client: Client,
    json: bool,
    tenant: Option<String>,
}

impl Snapshots {
    pub fn run(self) -> anyhow::Result<()> {
        let Self { action, json, tenant, connection } = self;
        Session { client: connection.open()?, json, tenant }.run(action)
    }
}

impl Session {
    fn run(&self, action: Action) -> anyhow::Result<()> {
        match action {
            Action::List { conversation: None } => {
                let route = Admin("/list_conversations");
                let all = self.client.list(route, "conversations", self.about(None))?;
                self.print(&json!(all), show::conversations(&all))
            }
            Action::List { conversation: Some(conversation) } => {
                let all = self.snapshots(&conversation)?;
                self.print(&json!(all), show::snapshots(&all))
            }
            Action::Tree { conversation } => {
                let all = self.snapshots(&conversation)?;
                self.print(&json!(all), tree::draw(&all))
            }
            Action::Show(target) => {
                let reply = self.client.call(Admin("/get_snapshot_info"), &self.naming(&target))?;
                self.print(&reply["metadata"], show::fields(&reply["metadata"]))
            }
            Action::Fork { from, to, to_branch } => {
                let mut request = self.naming(&from);
                request["to_conversation_id"] = json!(to);
                request["to_branch_name"] = json!(to_branch);
                let reply = self.client.call(Admin("/fork_snapshot"), &request)?;
                let fork = &reply["metadata"];
                self.print(fork, format!("forked to {}", show::full_name(fork)))
            }
            Action::Delete { target, all } => {
                let route = Admin(if all { "/delete_conversation" } else { "/delete_snapshot" });
                let request = self.naming(&target);
                let reply = self.client.call(route, &request)?;
                let name = &target.conversation;
                ensure!(reply["deleted"] != false, "there is no conversation {name:?} to delete");
                self.print(&reply, show::deleted(&request, &reply))
            }
            Action::Export { target, output, force } => self.export(&target, output, force),
            Action::Import { file, to } => self.import(&file, to.as_deref()),
            Action::Verify { conversation } => {
                let request = self.about(conversation.as_deref());
                let reply = self.client.call(Admin("/verify_snapshots"), &request)?;
                let damaged = show::items(&reply["damaged"]);
                self.print(&reply, show::verified(&reply["checked"], damaged))?;
                ensure!(damaged.is_empty(), "damage found; restore with rebuild: true, or delete");
                Ok(())
            }
        }
    }

    fn snapshots(&self, conversation: &str) -> anyhow::Result<Vec<Value>> {
        self.client.list(Admin("/list_snapshots"), "snapshots", self.about(Some(conversation)))
    }

    /// The server reads null as absent.
    fn about(&self, conversation: Option<&str>) -> Value {
        json!({"conversation_id": conversation, "tenant": self.tenant})
    }

    fn naming(&self, target: &Target) -> Value {
        let mut request = self.about(Some(&target.conversation));
        request["turn_number"] = json!(target.turn);
        request["branch_name"] = json!(target.branch);
        request
    }

    fn print(&self, data: &Value, text: String) -> anyhow::Result<()> {
        say(if self.json { format!("{data:#}") } else { text })
    }
}
