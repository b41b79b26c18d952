//! CRIU brings back the environment of the capture. A clone gets its own pod's from the agent's
//! proxy, or from a file that the pod's entry point wrote while standing by.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use super::control::{ControlDir, RESTORE_CONTEXT};
use crate::config::settings::TABLE;
use crate::config::{RestoredEnv, parse_switch};
use crate::sys;

const STANDBY: [&str; 2] = ["SNAPSHOT_RESTORE_STANDBY", "DYN_SNAPSHOT_RESTORE_STANDBY"];
const PROXY: &str = "snapshot-restore-proxy";

type Variables = BTreeMap<String, Option<String>>;

#[derive(Serialize, Deserialize)]
struct ContextFile {
    env: Variables,
}

/// In a pod that waits to be restored into, hands its environment over and sleeps until it is told
/// to stop. In any other, returns `None` at once.
pub fn stand_by_if_asked() -> Option<anyhow::Result<()>> {
    let asked = first_set(STANDBY).and_then(|text| parse_switch(&text))?;
    asked.then(stand_by)
}

#[tokio::main(flavor = "current_thread")]
async fn stand_by() -> anyhow::Result<()> {
    let path = first_set(TABLE.snapshot_control_dir.variables())
        .context("standby needs SNAPSHOT_CONTROL_DIR, where it leaves this pod's environment")?;
    // As process 1 of a container, it would ignore a signal that has no handler.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut child_ended = signal(SignalKind::child())?;
    let context = ContextFile { env: allowed(|name| env::var(name).ok()) };
    ControlDir { path: path.into() }.write(RESTORE_CONTEXT, &serde_json::to_vec(&context)?)?;
    tracing::info!("standing by for the snapshot agent to restore into this pod");

    // The clone is left to process 1, whose exit would kill it before it had drained.
    let (mut stopping, mut clean) = (false, true);
    loop {
        tokio::select! {
            _ = terminate.recv() => signal_children(Signal::TERM),
            _ = interrupt.recv() => signal_children(Signal::INT),
            _ = child_ended.recv(), if stopping => {}
        }
        stopping = true;
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((_, status))) => clean &= status.exit_status() == Some(0),
                Ok(None) => break,
                // No child is left.
                Err(_) => {
                    ensure!(
                        clean,
                        "the restored server did not stop cleanly; its log has the cause"
                    );
                    return Ok(());
                }
            }
        }
    }
}

/// Not the whole container: the clone needs its worker while it drains.
fn signal_children(signal: Signal) {
    let children = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    for child in children.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?)) {
        kill_process(child, signal).ok();
    }
}

fn first_set(names: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Option<String> {
    names.into_iter().find_map(|name| env::var(name).ok().filter(|text| !text.is_empty()))
}

/// Every allowed name, so that one which the new pod lacks is unset.
fn allowed(value: impl Fn(&str) -> Option<String>) -> Variables {
    RestoredEnv::allowed_names().into_iter().map(|name| (name.clone(), value(&name))).collect()
}

impl ControlDir {
    /// Empty under plain CRIU, which keeps the captured settings.
    pub fn restored_env(&self) -> anyhow::Result<RestoredEnv> {
        self.restored_env_under(Path::new("/proc/1"))
    }

    fn restored_env_under(&self, init: &Path) -> anyhow::Result<RestoredEnv> {
        let variables = if self.is_proxy(init) { environ(init)? } else { self.context_file()? };
        let (restored, skipped) = RestoredEnv::new(variables);
        if !skipped.is_empty() {
            tracing::warn!(
                ?skipped,
                "{RESTORE_CONTEXT} names variables that a restore cannot change"
            );
        }
        Ok(restored)
    }

    /// The executable is the better witness, but only its owner may look at it.
    fn is_proxy(&self, init: &Path) -> bool {
        let folder = self.path.canonicalize().unwrap_or_else(|_| self.path.clone());
        let command = fs::read(init.join("cmdline")).unwrap_or_default();
        let named = command.split(|&byte| byte == 0).next().map(OsStr::from_bytes);
        let mut programs =
            fs::read_link(init.join("exe")).into_iter().chain(named.map(PathBuf::from));
        programs.any(|program| program == folder.join(PROXY) || program == self.path.join(PROXY))
    }

    fn context_file(&self) -> anyhow::Result<Variables> {
        let path = self.path.join(RESTORE_CONTEXT);
        let text = match sys::read_text(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Variables::new()),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let file: ContextFile = serde_json::from_str(&text).with_context(|| {
            let shape = r#"{"env": {"NAME": "text or null"}}"#;
            format!("{} is malformed (expected {shape})", path.display())
        })?;
        Ok(file.env)
    }
}

fn environ(process: &Path) -> anyhow::Result<Variables> {
    let path = process.join("environ");
    let bytes = fs::read(&path)
        .with_context(|| format!("cannot read the restore proxy's {}", path.display()))?;
    Ok(allowed(|name| {
        let mut entries = bytes.split(|&byte| byte == 0).filter_map(|e| str::from_utf8(e).ok());
        entries.find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A control directory, and a stand-in for `/proc/1` that runs `program` from it.
    fn restored_env(program: &str, context: Option<&str>) -> anyhow::Result<RestoredEnv> {
        let (control, init) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let dir = ControlDir::prepare(control.path())?;
        std::os::unix::fs::symlink(control.path().join(program), init.path().join("exe"))?;
        fs::write(init.path().join("environ"), "POD_NAMESPACE=b\0POD_NAME=a=1\0DYN_FPM_TRACE=1\0")?;
        if let Some(context) = context {
            dir.write(RESTORE_CONTEXT, context.as_bytes())?;
        }
        dir.restored_env_under(init.path())
    }

    #[test]
    fn the_context_file_sets_and_unsets_only_allowed_names() {
        let context = r#"{"env": {"SNAPSERVE_PORT": "1", "POD_UID": null, "DYN_FPM_TRACE": "1"}}"#;
        let expected = [("SNAPSERVE_PORT".into(), Some("1".into())), ("POD_UID".into(), None)];
        assert_eq!(restored_env("sleep", Some(context)).unwrap(), RestoredEnv::new(expected).0);
    }

    #[test]
    fn the_proxys_environment_replaces_any_context_file() {
        let expected = allowed(|name| match name {
            "POD_NAME" => Some("a=1".into()),
            "POD_NAMESPACE" => Some("b".into()),
            _ => None,
        });
        assert_eq!(
            restored_env(PROXY, Some("not even JSON")).unwrap(),
            RestoredEnv::new(expected).0
        );
    }

    #[test]
    fn plain_criu_changes_nothing() {
        assert_eq!(restored_env("sleep", None).unwrap(), RestoredEnv::default());
    }

    #[test]
    fn a_malformed_context_file_is_fatal() {
        for context in ["", "{", "{}", r#"{"env": []}"#, r#"{"env": {"SNAPSERVE_PORT": 1}}"#] {
            let error = restored_env("sleep", Some(context)).unwrap_err();
            assert!(error.to_string().contains("restore-context.json is malformed"), "{error}");
        }
    }
}
