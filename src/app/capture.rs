//! Snapshot mode: warm up, release memory, wait to be captured, and come back as a clone.
//!
//! While it waits, the process holds no listener, store, key or outside connection.

use anyhow::{Context, bail, ensure};

use crate::config::Resolved;
use crate::pod::{ControlDir, Verdict};
use crate::service::Control;

/// Gives the restored pod's configuration, or nothing in the original, whose work is done.
pub async fn until_restored(
    control: &Control,
    dir: &ControlDir,
    captured: &Resolved,
) -> anyhow::Result<Option<Resolved>> {
    let expected = control.backend.sample(true).await.context("the warm-up failed")?;
    control.backend.sample(false).await.context("the warm-up failed")?;
    control.release_for_capture().await.context("cannot release memory for the snapshot")?;
    dir.announce_ready_for_snapshot()?;
    tracing::info!("ready for a snapshot");

    let verdict = tokio::select! {
        verdict = dir.wait() => verdict?,
        // The agent could otherwise freeze its replacement half loaded.
        () = control.worker_lost() => bail!("the worker died while waiting for the snapshot"),
    };
    if verdict == Verdict::Captured {
        tracing::info!("the snapshot is complete");
        return Ok(None);
    }
    control.restored();
    let resolved = captured.rebound(&dir.restored_env()?)?;
    super::warn(&resolved);
    control.resume(&[]).await.context("cannot resume memory after the restore")?;
    let actual = control.backend.sample(true).await.context("cannot generate after the restore")?;
    ensure!(
        actual == expected,
        "the restored model chooses {actual:?}, but chose {expected:?} before its capture; \
         restore on the same kind of CPU, with the same build"
    );
    Ok(Some(resolved))
}
