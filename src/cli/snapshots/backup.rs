//! Backs up a live store as a folder with one export for each conversation, and loads that again.
//! One conversation's failure does not stop the others.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use indicatif::HumanBytes;
use reqwest::StatusCode;
use serde_json::json;

use super::Session;
use super::transfer::{Export, Import};
use crate::cli::client::Refusal;
use crate::cli::client::Route::Admin;
use crate::cli::terminal::complain;

const EXTENSION: &str = "export";
/// Names come from other people, so a file is named by this many hex digits of a hash.
const NAME_DIGITS: usize = 32;

fn exports_in(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let list = || {
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()
    };
    let mut files =
        list().with_context(|| format!("cannot read the folder {}", folder.display()))?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == EXTENSION));
    files.sort();
    Ok(files)
}

fn is_from_a_backup(file: &Path) -> bool {
    let stem = file.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
    stem.len() == NAME_DIGITS && stem.bytes().all(|digit| digit.is_ascii_hexdigit())
}

impl Session {
    pub(super) fn back_up(&self, export: &Export) -> anyhow::Result<()> {
        let folder = export.output.as_deref().filter(|path| *path != "-");
        let folder = folder.context("--all writes a folder; name it with --output")?;
        let shown = folder.display();
        let conversations =
            self.client.list(Admin("/list_conversations"), "conversations", self.about(None))?;
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {shown}"))?;
        let mut outdated = exports_in(folder)?;
        ensure!(
            export.force || outdated.is_empty(),
            "{shown} has exports; choose another folder, or add --force"
        );

        let (mut written, mut failed, mut bytes) = (0, 0, 0);
        for (number, conversation) in (1..).zip(&conversations) {
            let name = conversation["conversation_id"].as_str().unwrap_or_default();
            let file = folder.join(format!(
                "{:.NAME_DIGITS$}.{EXTENSION}",
                blake3::hash(name.as_bytes()).to_hex()
            ));
            let is_gone = |error: &anyhow::Error| {
                error.downcast_ref().is_some_and(|it: &Refusal| it.status == StatusCode::NOT_FOUND)
            };
            let outcome = match self.download_to(&file, name, export) {
                Err(error) if is_gone(&error) => "was deleted meanwhile".to_owned(),
                Err(error) => {
                    failed += 1;
                    format!("failed: {error:#}")
                }
                Ok(size) => {
                    (written, bytes) = (written + 1, bytes + size);
                    outdated.retain(|other| *other != file);
                    HumanBytes(size).to_string()
                }
            };
            complain(format!("[{number}/{}] {name:?} {outcome}", conversations.len()));
        }
        ensure!(
            failed == 0,
            "{failed} conversations are not backed up; run this again with --force"
        );
        // They would bring deleted conversations back.
        let finish = || {
            outdated.iter().filter(|file| is_from_a_backup(file)).try_for_each(fs::remove_file)?;
            File::open(folder)?.sync_all()
        };
        finish().with_context(|| format!("cannot write {shown}"))?;
        let text = format!("wrote {written} conversations, {}, to {shown}", HumanBytes(bytes));
        self.print(
            &json!({"folder": shown.to_string(), "conversations": written, "bytes": bytes}),
            text,
        )
    }

    pub(super) fn load_backup(&self, import: &Import) -> anyhow::Result<()> {
        ensure!(import.to.is_none(), "--to goes with one file, not with a folder");
        let files = exports_in(&import.file)?;
        ensure!(!files.is_empty(), "{} has no .{EXTENSION} files", import.file.display());
        let mut failed = 0;
        for (number, file) in (1..).zip(&files) {
            let outcome = match self.upload(file, import) {
                Ok(reply) => format!(
                    "{} {}",
                    reply["conversation_id"],
                    reply["message"].as_str().unwrap_or_default()
                ),
                Err(error) => {
                    failed += 1;
                    format!("{} failed: {error:#}", file.display())
                }
            };
            complain(format!("[{number}/{}] {outcome}", files.len()));
        }
        ensure!(failed == 0, "{failed} files are not imported; a repeat adds only what is missing");
        self.print(
            &json!({"conversations": files.len()}),
            format!("imported {} conversations", files.len()),
        )
    }
}
