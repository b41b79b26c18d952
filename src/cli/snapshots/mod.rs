//! `snapserve snapshots`: each subcommand is one of the server's snapshot routes.

pub mod show;
mod transfer;
mod tree;

use std::path::PathBuf;

use anyhow::ensure;
use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};

use super::client::Route::Admin;
use super::client::{Client, Connection, Refusal};
use super::terminal::{cell, say};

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
    /// Draw how a conversation's turns, branches and forks descend from each other
    Tree { conversation: String },
    /// Show one snapshot and its text: the highest turn, unless one is named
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
    #[command(group = ArgGroup::new("what").args(["turn", "branch", "id", "state", "head", "all"]).required(true))]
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
    /// The snapshot with this snapshot_id
    #[arg(long)]
    id: Option<String>,
    /// The state with this state_id
    #[arg(long, value_name = "ID")]
    state: Option<String>,
    /// The conversation's head
    #[arg(long)]
    head: bool,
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
            Action::Tree { conversation } => self.tree(&conversation),
            Action::Show(target) => {
                let request = self.naming(&target);
                let mut record =
                    self.client.call(Admin("/get_snapshot_info"), &request)?["metadata"].take();
                let (fields, mut said) = (show::fields(&record), self.said(&request)?);
                let text = format!("{fields}\n\n{}", show::transcript(&said));
                ["messages", "tools", "text"]
                    .into_iter()
                    .for_each(|name| record[name] = said[name].take());
                self.print(&record, text.trim_end().to_owned())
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

    /// Null where the server cannot say: its worker has no such route, or the tokens are another model's.
    fn said(&self, request: &Value) -> anyhow::Result<Value> {
        match self.client.call(Admin("/get_messages"), request) {
            Err(error) if error.is::<Refusal>() => Ok(Value::Null),
            reply => reply,
        }
    }

    fn tree(&self, conversation: &str) -> anyhow::Result<()> {
        let (mut all, about) = (self.snapshots(conversation)?, self.about(Some(conversation)));
        if self.json {
            return self.print(&json!(all), String::new());
        }
        let ask = |extra: Value| {
            Value::from_iter(
                [&about, &extra]
                    .into_iter()
                    .filter_map(Value::as_object)
                    .flatten()
                    .map(|(name, it)| (name.clone(), it.clone())),
            )
        };
        for snapshot in &mut all {
            let own = json!({"turn_number": snapshot["turn_number"], "branch_name": snapshot["branch_name"], "last": 2});
            snapshot["said"] = self.said(&ask(own))?;
        }
        if all.iter().all(|snapshot| snapshot["head"] != true)
            && let mut head @ Value::Object(_) =
                self.said(&ask(json!({"head": true, "last": 2})))?
        {
            (head["said"], head["title"]) = (head.clone(), "unlisted".into());
            all.push(head);
        }
        let first =
            self.client.call(Admin("/list_snapshots"), &ask(json!({"forks": true, "limit": 1})))?;
        all.extend(show::items(&first["forks"]).iter().map(|fork| {
            json!({"title": format!("fork {}", cell(&fork["conversation_id"])), "parent_snapshot": fork["parent_snapshot"]})
        }));
        say(tree::draw(&all))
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
        request["snapshot_id"] = json!(target.id);
        request["state_id"] = json!(target.state);
        request["head"] = json!(target.head.then_some(true));
        request
    }

    fn print(&self, data: &Value, text: String) -> anyhow::Result<()> {
        say(if self.json { format!("{data:#}") } else { text })
    }
}
