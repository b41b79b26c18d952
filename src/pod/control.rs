//! Sentinels: files whose presence is the message. Each appears whole, by rename.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};

const READY_FOR_SNAPSHOT: &str = "ready-for-snapshot";
const SNAPSHOT_COMPLETE: &str = "snapshot-complete";
const RESTORE_COMPLETE: &str = "restore-complete";
const RESTORE_FAILED: &str = "restore-failed";
const RESTORE_READY: &str = "snapserve-restore-ready";
pub(super) const RESTORE_CONTEXT: &str = "restore-context.json";

/// Half of this is added to the average restore.
const POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Debug)]
pub struct ControlDir {
    pub(super) path: PathBuf,
}

/// What the agent did with the waiting process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// This is the original, and its work is done.
    Captured,
    /// This is a clone.
    Restored,
}

impl ControlDir {
    /// Removes what an earlier run left, and proves the directory writable before the model loads.
    pub fn prepare(path: &Path) -> anyhow::Result<Self> {
        let dir = Self { path: path.to_owned() };
        let stale = [
            READY_FOR_SNAPSHOT,
            SNAPSHOT_COMPLETE,
            RESTORE_COMPLETE,
            RESTORE_FAILED,
            RESTORE_READY,
            RESTORE_CONTEXT,
        ];
        let clear = || {
            fs::create_dir_all(path)?;
            tempfile::NamedTempFile::new_in(path)?;
            for name in stale {
                if dir.remove(name)? {
                    tracing::info!("removed a stale {name} from the control directory");
                }
            }
            io::Result::Ok(())
        };
        clear().map_err(|error| dir.unwritable(&error))?;
        Ok(dir)
    }

    pub fn announce_ready_for_snapshot(&self) -> anyhow::Result<()> {
        self.write(READY_FOR_SNAPSHOT, b"ready\n")
    }

    pub fn announce_restored(&self) -> anyhow::Result<()> {
        self.write(RESTORE_READY, b"ready\n")
    }

    /// Takes both announcements back, for a process that is about to exit.
    pub fn withdraw(&self) {
        for name in [READY_FOR_SNAPSHOT, RESTORE_READY] {
            if let Err(error) = self.remove(name) {
                tracing::warn!(%error, "cannot remove {name} from the control directory");
            }
        }
    }

    /// Has no deadline, because an image may be restored months later. Safe to cancel.
    pub async fn wait(&self) -> anyhow::Result<Verdict> {
        loop {
            if let Some(verdict) = self.verdict()? {
                return Ok(verdict);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    fn verdict(&self) -> anyhow::Result<Option<Verdict>> {
        let has = |name| self.path.join(name).exists();
        if has(RESTORE_FAILED) {
            bail!("the snapshot agent wrote {RESTORE_FAILED}; its log has the cause");
        }
        // A clone that shares the original's directory sees both sentinels.
        Ok(if has(RESTORE_COMPLETE) {
            Some(Verdict::Restored)
        } else {
            has(SNAPSHOT_COMPLETE).then_some(Verdict::Captured)
        })
    }

    pub(super) fn write(&self, name: &str, content: &[u8]) -> anyhow::Result<()> {
        let publish = || {
            fs::create_dir_all(&self.path)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
            file.write_all(content)?;
            // The agent's probes may run as another user.
            file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
            file.persist(self.path.join(name))?;
            io::Result::Ok(())
        };
        publish().map_err(|error| self.unwritable(&error)).context(format!("cannot write {name}"))
    }

    fn remove(&self, name: &str) -> io::Result<bool> {
        match fs::remove_file(self.path.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            removed => removed.map(|()| true),
        }
    }

    fn unwritable(&self, error: &io::Error) -> anyhow::Error {
        anyhow::anyhow!(
            "the control directory {} is not writable ({}); mount a writable volume there, or \
             unset SNAPSHOT_CONTROL_DIR",
            self.path.display(),
            error.kind()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_runs_sentinels_decide_nothing() {
        let folder = tempfile::tempdir().unwrap();
        for name in [READY_FOR_SNAPSHOT, SNAPSHOT_COMPLETE, RESTORE_COMPLETE, RESTORE_FAILED, "x"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        let dir = ControlDir::prepare(folder.path()).unwrap();
        assert_eq!(dir.verdict().unwrap(), None);
        let left: Vec<_> =
            folder.path().read_dir().unwrap().map(|f| f.unwrap().file_name()).collect();
        assert_eq!(left, ["x"]);
    }

    #[test]
    fn failure_outranks_restore_which_outranks_capture() {
        let folder = tempfile::tempdir().unwrap();
        let dir = ControlDir::prepare(folder.path()).unwrap();
        let after = |name| dir.write(name, b"").and_then(|()| dir.verdict());
        assert_eq!(after(SNAPSHOT_COMPLETE).unwrap(), Some(Verdict::Captured));
        assert_eq!(after(RESTORE_COMPLETE).unwrap(), Some(Verdict::Restored));
        assert!(after(RESTORE_FAILED).unwrap_err().to_string().contains(RESTORE_FAILED));
    }
}
