//! Starts this binary again as a worker, and waits until its model is loaded.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::process::{Child, Command};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::{Link, PassObserver};
use crate::protocol::{Launch, Ready};
use crate::sys::SharedMemory;

/// The worker needs no key, and reads no setting from its environment.
const WITHHELD: [&str; 4] = ["SNAPSERVE_", "AWS_", "HF_", "HUGGING_FACE_"];
const PASSED_ON: &str = "SNAPSERVE_LOG";

/// The one variable of the engine's that changes what a state's bytes mean.
const UNROTATED: &str = "LLAMA_ATTN_ROT_DISABLE";

/// The thread that starts every worker. A worker is killed when the *thread* that started it ends,
/// as the runtime's threads may.
static PARENT: LazyLock<mpsc::Sender<Spawn>> = LazyLock::new(|| {
    let (sender, requests) = mpsc::channel::<Spawn>();
    std::thread::spawn(move || {
        for (mut command, runtime, started) in requests {
            let _runtime = runtime.enter();
            started.send(command.spawn()).ok();
        }
    });
    sender
});

type Spawn = (Command, Handle, oneshot::Sender<std::io::Result<Child>>);

/// Whether the engine stores a quantised cache without its usual rotation.
pub fn is_cache_unrotated() -> bool {
    std::env::var(UNROTATED).is_ok_and(|value| value.trim().parse().is_ok_and(|it: i32| it != 0))
}

pub struct Spawned {
    pub link: Link,
    pub ready: Ready,
    pub memory: SharedMemory,
}

pub async fn spawn(
    launch: &Launch,
    watchdog: Duration,
    on_pass: &PassObserver,
) -> anyhow::Result<Spawned> {
    let (ours, theirs) = UnixStream::pair()?;
    let memory = SharedMemory::offer(&ours).context("cannot make shared memory")?;
    let child = start_again_as("worker", theirs, launch.engine.uses_gpu()).await?;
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
    unless_ready.disarm();
    Ok(Spawned { link, ready, memory })
}

/// The socket becomes the standard input of the new process.
pub(super) async fn start_again_as(
    subcommand: &str,
    socket: UnixStream,
    uses_gpu: bool,
) -> anyhow::Result<Child> {
    // By this name the worker is the same build even after the file has been replaced.
    let mut command = Command::new("/proc/self/exe");
    // Its own process group keeps Ctrl-C from killing it before the server has drained.
    command.arg0("snapserve").arg(subcommand).process_group(0).kill_on_drop(true);
    command.stdin(Stdio::from(OwnedFd::from(socket)));
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if WITHHELD.iter().any(|prefix| text.starts_with(prefix)) && !text.starts_with(PASSED_ON) {
            command.env_remove(name);
        }
    }
    // OpenMP's threads otherwise spin for milliseconds, on a core that the awaited thread may need.
    // This still keeps them awake from one token to the next.
    if ["GOMP_SPINCOUNT", "OMP_WAIT_POLICY"].iter().all(|name| std::env::var_os(name).is_none()) {
        command.env("GOMP_SPINCOUNT", "30000");
    }
    command.env(UNROTATED, if is_cache_unrotated() { "1" } else { "0" });
    // A Vulkan back end that is linked in would load its drivers all the same.
    command.envs((!uses_gpu).then_some(("GGML_DISABLE_VULKAN", "1")));
    let (started, child) = oneshot::channel();
    PARENT.send((command, Handle::current(), started)).ok();
    child.await?.context("cannot start the worker")
}
