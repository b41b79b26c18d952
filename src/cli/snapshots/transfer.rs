//! Export and import stream, so a conversation of any size moves in constant memory. An exported
//! file appears only once it is whole.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use indicatif::HumanBytes;
use reqwest::blocking::Body;
use reqwest::header::CONTENT_TYPE;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{Choice, Session, show};
use crate::cli::client::{self, Route::Admin};
use crate::cli::terminal::cell;

#[derive(Args)]
pub struct Export {
    #[arg(required_unless_present = "all")]
    conversation: Option<String>,
    #[command(flatten)]
    choice: Choice,
    /// Every conversation, each to a file of its own in the folder --output
    #[arg(long, requires = "output", conflicts_with_all = ["conversation", "turn", "branch", "id", "state", "head"])]
    pub all: bool,
    /// Leave out the computed state. The export is then small, and imports under any model
    #[arg(long)]
    text_only: bool,
    /// The file to create [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Replace the file, or the earlier backup in the folder
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct Import {
    /// The file, a folder of them, or - for standard input
    pub file: PathBuf,
    /// The conversation to load it into [default: the one that it came from]
    #[arg(long, value_name = "CONVERSATION")]
    pub to: Option<String>,
    /// Take only the text of another model's states
    #[arg(long)]
    rebuild: bool,
}

impl Session {
    pub(super) fn export(&self, export: &Export) -> anyhow::Result<()> {
        let conversation = export.conversation.as_deref().unwrap_or_default();
        let Some(path) = export.output.as_ref().filter(|path| *path != "-") else {
            ensure!(!io::stdout().is_terminal(), "an export is binary; name a file with --output");
            return self.download(conversation, export, &mut io::stdout().lock()).map(drop);
        };
        let shown = path.display();
        // A rename would replace a device or a pipe instead of writing to it.
        ensure!(!path.exists() || path.is_file(), "{shown} is not a file; use --output - instead");
        ensure!(
            export.force || !path.exists(),
            "{shown} exists; choose another name, or add --force"
        );
        let bytes = self.download_to(path, conversation, export)?;
        let text = format!("wrote {} to {shown}", HumanBytes(bytes));
        self.print(&json!({"file": shown.to_string(), "bytes": bytes}), text)
    }

    fn download(
        &self,
        conversation: &str,
        export: &Export,
        to: &mut dyn io::Write,
    ) -> anyhow::Result<u64> {
        let mut body = self.choosing(conversation, &export.choice);
        body["text_only"] = json!(export.text_only.then_some(true));
        let mut response =
            self.client.send(Admin("/export_snapshot"), |request| request.json(&body))?;
        io::copy(&mut response, to).context("the export was cut short")
    }

    pub(super) fn download_to(
        &self,
        path: &Path,
        conversation: &str,
        export: &Export,
    ) -> anyhow::Result<u64> {
        let unwritable = || format!("cannot write {}", path.display());
        let mut file =
            NamedTempFile::new_in(path.parent().unwrap_or(path)).with_context(unwritable)?;
        let bytes = self.download(conversation, export, &mut file)?;
        file.as_file().sync_all().with_context(unwritable)?;
        file.persist(path).with_context(unwritable)?;
        Ok(bytes)
    }

    pub(super) fn import(&self, import: &Import) -> anyhow::Result<()> {
        let reply = self.upload(&import.file, import)?;
        let snapshots = show::items(&reply["snapshots"]).iter();
        let mut lines =
            Vec::from_iter(snapshots.map(|it| format!("imported {}", show::full_name(it))));
        if lines.is_empty() || !reply["branch_name"].is_null() {
            lines.push(cell(&reply["message"]));
        }
        self.print(&reply["snapshots"], lines.join("\n"))
    }

    pub(super) fn upload(&self, path: &Path, import: &Import) -> anyhow::Result<Value> {
        let unreadable = || format!("cannot read {}", path.display());
        let body = match path == "-" {
            true => Body::new(io::stdin()),
            // No length is sent, because a pipe has none.
            false => Body::new(File::open(path).with_context(unreadable)?),
        };
        let query = [
            ("conversation_id", import.to.as_deref()),
            ("tenant", self.tenant.as_deref()),
            ("rebuild", import.rebuild.then_some("true")),
        ];
        client::json(self.client.send(Admin("/import_snapshot"), |request| {
            request.query(&query).header(CONTENT_TYPE, "application/octet-stream").body(body)
        })?)
    }
}
