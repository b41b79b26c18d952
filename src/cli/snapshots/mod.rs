//! `snapserve snapshots`: each subcommand is one of the server's snapshot routes.

mod backup;
pub mod show;
mod transfer;
mod tree;

use anyhow::ensure;
use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};

use super::client::Route::Admin;
use super::client::{Client, Connection, Refusal};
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
    /// Draw how a conversation's turns, branches and forks descend from each other
    Tree { conversation: String },
    /// Show one snapshot and its text: the latest on the main line, unless one is named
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
    /// Delete a turn, a branch, or a whole conversation
    #[command(group = ArgGroup::new("what").args(["turn", "branch", "id", "state", "head", "all"]).required(true))]
    Delete {
        #[command(flatten)]
        target: Target,
        /// The whole conversation, its messages included
        #[arg(long)]
        all: bool,
        /// Also the turns that continue this one, and so hold its text
        #[arg(long, conflicts_with = "all")]
        recursive: bool,
    },
    /// Write a snapshot, a whole conversation, or all of them, to self-contained files
    Export(transfer::Export),
    /// Load an exported file, or a folder that `export --all` wrote
    Import(transfer::Import),
    /// Check the stored bytes of one conversation, or of all; exits with 1 on damage
    Verify { conversation: Option<String> },
}

#[derive(Args)]
struct Target {
    conversation: String,
    #[command(flatten)]
    choice: Choice,
}

#[derive(Args)]
struct Choice {
    /// The turn with this number
    #[arg(long, value_name = "N", conflicts_with = "branch")]
    turn: Option<u32>,
    /// The snapshot with this branch name
    #[arg(long, value_name = "NAME")]
    branch: Option<String>,
    /// The snapshot with this snapshot_id
    #[arg(long)]
    id: Option<String>,
    /// The turn with this state_id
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
                let mut request = self.naming(&target);
                let mut record =
                    self.client.call(Admin("/get_snapshot_info"), &request)?["metadata"].take();
                request["state_id"] = record["state_id"].clone();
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
            Action::Delete { target, all, recursive } => {
                let route = Admin(if all { "/delete_conversation" } else { "/delete_snapshot" });
                let mut request = self.naming(&target);
                request["recursive"] = json!(recursive.then_some(true));
                let reply = self.client.call(route, &request)?;
                let name = &target.conversation;
                ensure!(reply["deleted"] != false, "there is no conversation {name:?} to delete");
                self.print(&reply, show::deleted(&request, &reply))
            }
            Action::Export(export) if export.all => self.back_up(&export),
            Action::Export(export) => self.export(&export),
            Action::Import(import) if import.file.is_dir() => self.load_backup(&import),
            Action::Import(import) => self.import(&import),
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
        let snapshots = self.snapshots(conversation)?;
        if self.json {
            return self.print(&json!(snapshots), String::new());
        }
        let mut about = self.about(Some(conversation));
        let turns = match self.client.list(Admin("/list_turns"), "turns", about.clone()) {
            // An SGLang worker has only snapshots.
            Err(error) if error.is::<Refusal>() => return say(show::snapshots(&snapshots)),
            turns => turns?,
        };
        about["forks"] = true.into();
        about["limit"] = 1.into();
        let listing = self.client.call(Admin("/list_snapshots"), &about)?;
        say(tree::draw(&turns, show::items(&listing["forks"])))
    }

    fn snapshots(&self, conversation: &str) -> anyhow::Result<Vec<Value>> {
        self.client.list(Admin("/list_snapshots"), "snapshots", self.about(Some(conversation)))
    }

    /// The server reads null as absent.
    fn about(&self, conversation: Option<&str>) -> Value {
        json!({"conversation_id": conversation, "tenant": self.tenant})
    }

    fn naming(&self, target: &Target) -> Value {
        self.choosing(&target.conversation, &target.choice)
    }

    fn choosing(&self, conversation: &str, choice: &Choice) -> Value {
        let mut request = self.about(Some(conversation));
        request["turn_number"] = json!(choice.turn);
        request["branch_name"] = json!(choice.branch);
        request["snapshot_id"] = json!(choice.id);
        request["state_id"] = json!(choice.state);
        request["head"] = json!(choice.head.then_some(true));
        request
    }

    fn print(&self, data: &Value, text: String) -> anyhow::Result<()> {
        say(if self.json { format!("{data:#}") } else { text })
    }
}
