//! The server's hold on SGLang's processes, through their keeper. Dropping it kills them all.

use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rustix::process::{Pid, Signal, kill_process_group};
use secrecy::SecretString;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedWriteHalf, pipe};
use tokio::process::Command;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use super::keeper::Invocation;
use super::launch::CommandLine;
use super::output::{self, Ending};
use crate::protocol;

/// SGLang looks for SIGTERM only every five seconds.
const GRACE: Duration = Duration::from_secs(10);
/// For the last lines of output, whose pipe a process that escaped would hold open.
const LAST_LINES: Duration = Duration::from_secs(1);

pub struct Tree {
    /// The command's own process.
    pub pid: u32,
    keeper: Mutex<OwnedWriteHalf>,
    ending: watch::Receiver<Option<Ending>>,
}

impl Tree {
    pub(super) async fn spawn(line: CommandLine, key: SecretString) -> anyhow::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let theirs = theirs.into_std()?;
        theirs.set_nonblocking(false)?;
        let (printed, printer) = std::io::pipe()?;
        let mut keeper = Command::new("/proc/self/exe")
            .arg0("snapserve")
            .arg("keeper")
            .env_clear()
            .envs(line.environment)
            // Its own process group keeps Ctrl-C from killing it before the server has drained.
            .process_group(0)
            .stdin(Stdio::from(OwnedFd::from(theirs)))
            .stdout(printer.try_clone()?)
            .stderr(printer)
            .spawn()
            .context("cannot start SGLang's keeper")?;
        let output =
            tokio::spawn(output::relay(pipe::Receiver::from_owned_fd(printed.into())?, key));

        let (mut answers, mut requests) = ours.into_split();
        let invocation = Invocation {
            words: line.words,
            folder: line.folder.path().to_owned(),
            for_capture: line.for_capture,
        };
        requests.write_all(&protocol::encode(&invocation)).await?;
        let started: Result<u32, String> = protocol::read_frame_async(&mut answers).await?;
        let pid = started.map_err(|error| {
            anyhow!("cannot run {:?}: {error}; check --worker-command", invocation.words[0])
        })?;

        let (announce, ending) = watch::channel(None);
        tokio::spawn(async move {
            let status = protocol::read_frame_async(&mut answers).await.unwrap_or_else(|_| {
                if let Some(group) = Pid::from_raw(pid as i32) {
                    kill_process_group(group, Signal::KILL).ok();
                }
                "its keeper was killed".to_owned()
            });
            keeper.wait().await.ok();
            drop(line.folder);
            let last_words = timeout(LAST_LINES, output).await.ok().and_then(Result::ok);
            announce
                .send_replace(Some(Ending { status, last_words: last_words.unwrap_or_default() }));
        });
        Ok(Self { pid, keeper: Mutex::new(requests), ending })
    }

    /// Waits until every process is gone.
    pub async fn ended(&self) -> Ending {
        let mut ending = self.ending.clone();
        let ended = ending.wait_for(Option::is_some).await;
        ended.ok().and_then(|ending| ending.clone()).unwrap_or_default()
    }

    pub async fn kill(&self) {
        self.keeper.lock().await.shutdown().await.ok();
        if timeout(GRACE, self.ended()).await.is_err() {
            tracing::warn!("some of SGLang's processes have not yet ended after SIGKILL");
        }
    }

    /// Gives SGLang the chance to remove its shared memory, and Engram to write its state.
    pub async fn stop(&self) {
        self.keeper.lock().await.write_all(&[0]).await.ok();
        timeout(GRACE, self.ended()).await.ok();
        self.kill().await;
    }
}
