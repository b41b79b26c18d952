//! Starts this binary again as a worker, and waits until its model is loaded.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::process::Command;

use super::{Link, PassObserver};
use crate::protocol::{Launch, Ready};
use crate::sys::{SharedMemory, Window};

/// The worker needs no key, and reads no setting from its environment.
const WITHHELD: [&str; 3] = ["SNAPSERVE_", "AWS_", "HF_"];
const PASSED_ON: &str = "SNAPSERVE_LOG";

pub struct Spawned {
    pub link: Link,
    pub ready: Ready,
    /// One for each slot.
    pub lanes: Vec<Window>,
}

pub async fn spawn(
    launch: &Launch,
    watchdog: Duration,
    on_pass: &PassObserver,
) -> anyhow::Result<Spawned> {
    let (ours, theirs) = UnixStream::pair()?;
    let memory = SharedMemory::offer(&ours).context("cannot make shared memory")?;
    // By this name the worker is the same build even after the file has been replaced.
    let mut command = Command::new("/proc/self/exe");
    // Its own process group keeps Ctrl-C from killing it before the server has drained.
    command.arg0("snapserve").arg("worker").process_group(0).kill_on_drop(true);
    command.stdin(Stdio::from(OwnedFd::from(theirs)));
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if WITHHELD.iter().any(|prefix| text.starts_with(prefix)) && !text.starts_with(PASSED_ON) {
            command.env_remove(name);
        }
    }
    // OpenMP's threads otherwise spin for milliseconds, on a core that the awaited thread may need.
    if ["GOMP_SPINCOUNT", "OMP_WAIT_POLICY"].iter().all(|name| std::env::var_os(name).is_none()) {
        command.env("GOMP_SPINCOUNT", "10000");
    }
    let child = command.spawn().context("cannot start the worker")?;
    // It holds the worker's end of the socket, which must close when the worker dies.
    drop(command);

    ours.set_nonblocking(true)?;
    let link =
        Link::open(child, tokio::net::UnixStream::from_std(ours)?, watchdog, on_pass.clone());
    let unless_ready = link.kill_on_drop();
    let ready = match (link.call(launch.clone()).next().await, link.fate()) {
        (Ok(ready), _) => ready,
        (Err(_), Some(fate)) => bail!("the worker {fate} while loading {}", launch.model.display()),
        (Err(refusal), None) => bail!(refusal),
    };
    ensure!(
        ready.engine == launch.engine,
        "the worker runs with {:?}, not {:?}",
        ready.engine,
        launch.engine
    );
    let lanes = memory
        .windows(launch.engine.slots as usize, ready.lane_bytes)
        .context("cannot map shared memory")?;
    unless_ready.disarm();
    Ok(Spawned { link, ready, lanes })
}
