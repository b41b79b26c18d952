//! Forward-pass records as JSON lines: one file for each worker, and at most one older one.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::Serialize;
use tokio::fs::{self, File};
use tokio::io::AsyncWriteExt;

const ROLL_BYTES: usize = 256 << 20;

pub struct Trace {
    path: PathBuf,
    file: File,
    written: usize,
}

impl Trace {
    pub async fn create(folder: &Path, worker_id: &str) -> anyhow::Result<Self> {
        let path = folder.join(format!("{worker_id}.jsonl"));
        let create = async {
            fs::create_dir_all(folder).await?;
            File::create(&path).await
        };
        let file = create.await.with_context(|| {
            format!(
                "cannot write a forward-pass trace in {} (DYN_FPM_OUTPUT_PATH chooses another folder)",
                folder.display()
            )
        })?;
        Ok(Self { path, file, written: 0 })
    }

    pub async fn append(&mut self, record: &impl Serialize) -> io::Result<()> {
        if self.written >= ROLL_BYTES {
            fs::rename(&self.path, self.path.with_extension("old.jsonl")).await?;
            (self.file, self.written) = (File::create(&self.path).await?, 0);
        }
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        self.written += line.len();
        self.file.write_all(&line).await?;
        self.file.flush().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_trace_keeps_only_its_last_two_files() {
        let folder = tempfile::tempdir().unwrap();
        let mut trace = Trace::create(folder.path(), "w").await.unwrap();
        for record in 1..=3 {
            trace.append(&record).await.unwrap();
            trace.written = ROLL_BYTES;
        }
        let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
        assert_eq!([read("w.old.jsonl"), read("w.jsonl")], ["2\n", "3\n"]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 2);
    }
}
