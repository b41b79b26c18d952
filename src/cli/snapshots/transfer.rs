//! Export and import stream, so a conversation of any size moves in constant memory. An exported
//! file appears only once it is whole.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use indicatif::HumanBytes;
use reqwest::blocking::Body;
use reqwest::header::CONTENT_TYPE;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{Session, Target, show};
use crate::cli::client::{self, Route::Admin};

impl Session {
    pub(super) fn export(
        &self,
        target: &Target,
        output: Option<PathBuf>,
        force: bool,
    ) -> anyhow::Result<()> {
        let request = self.naming(target);
        let download = |sink: &mut dyn io::Write| {
            let mut response = self.client.send(Admin("/export_snapshot"), |r| r.json(&request))?;
            io::copy(&mut response, sink).context("the export was cut short")
        };
        let Some(path) = output.filter(|path| path != "-") else {
            ensure!(!io::stdout().is_terminal(), "an export is binary; name a file with --output");
            return download(&mut io::stdout().lock()).map(drop);
        };
        let shown = path.display();
        // A rename would replace a device or a pipe instead of writing to it.
        ensure!(!path.exists() || path.is_file(), "{shown} is not a file; use --output - instead");
        ensure!(force || !path.exists(), "{shown} exists; choose another name, or add --force");
        let unwritable = || format!("cannot write {shown}");
        let folder = path.parent().unwrap_or(&path);
        let mut file = NamedTempFile::new_in(folder).with_context(unwritable)?;
        let bytes = download(&mut file)?;
        file.as_file().sync_all().with_context(unwritable)?;
        file.persist(&path).with_context(unwritable)?;
        let text = format!("wrote {} to {shown}", HumanBytes(bytes));
        self.print(&json!({"file": shown.to_string(), "bytes": bytes}), text)
    }

    pub(super) fn import(&self, path: &Path, to: Option<&str>) -> anyhow::Result<()> {
        let body = if path == "-" {
            Body::new(io::stdin())
        } else {
            ensure!(!path.is_dir(), "{} is a folder, not an exported file", path.display());
            // No length is sent, because a pipe has none.
            Body::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?)
        };
        let query = [("conversation_id", to), ("tenant", self.tenant.as_deref())];
        let response = self.client.send(Admin("/import_snapshot"), |request| {
            request.query(&query).header(CONTENT_TYPE, "application/octet-stream").body(body)
        })?;
        let imported = &client::json(response)?["snapshots"];
        let lines =
            show::items(imported).iter().map(|s| format!("imported {}", show::full_name(s)));
        let text = lines.collect::<Vec<_>>().join("\n");
        self.print(imported, if text.is_empty() { "imported no snapshots".into() } else { text })
    }
}
