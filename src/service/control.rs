//! Drives a worker through the lifecycle: admission, pause, release, restart and stop.
//!
//! One operation runs at a time and always to its end, so a worker is never asked for something
//! that its state does not allow.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::lifecycle::{Change, Lifecycle, MemoryTag, PauseMode, Phase, Tags};
use crate::domain::{Error, ErrorKind, Result, Token};
use crate::supervisor::Backoff;
use crate::sys::random_bytes;
use crate::telemetry::Metrics;

/// An aborted request ends with the forward pass that it is in.
const ABORT_DEADLINE: Duration = Duration::from_secs(60);

pub const SAMPLE_PROMPT: &str = "Once upon a time";
pub const SAMPLE_TOKENS: u32 = 8;

/// What the lifecycle needs of a worker.
pub trait Backend: Send + Sync + 'static {
    fn facts(&self) -> WorkerFacts;
    /// What to release before a pod's capture.
    fn capture_tags(&self) -> &'static [MemoryTag];
    /// Resolves when the present process is gone.
    fn died(&self) -> BoxFuture<'_, Error>;
    /// Starts a new process, with nothing paused or released.
    fn restart(&self) -> BoxFuture<'_, anyhow::Result<()>>;
    fn set_paused(&self, mode: Option<PauseMode>) -> BoxFuture<'_, Result<()>>;
    /// Called only while no request runs.
    fn set_released<'a>(&'a self, from: &'a Tags, to: &'a Tags) -> BoxFuture<'a, Result<()>>;
    /// Generates a few tokens from a fixed prompt, keeping nothing.
    fn sample(&self, greedy: bool) -> BoxFuture<'_, Result<Vec<Token>>>;
    fn stop(&self) -> BoxFuture<'_, ()>;
}

/// As the worker itself reported them.
#[derive(Clone, Debug)]
pub struct WorkerFacts {
    pub pid: Option<u32>,
    pub cpu_features: Vec<String>,
    pub memory_saver: bool,
    pub forward_pass_metrics: bool,
}

pub struct Status {
    pub phase: &'static str,
    pub paused: bool,
    pub instance_id: String,
    pub restored: bool,
    pub worker_pid: Option<u32>,
    pub cpu_features: Vec<String>,
    pub worker_memory_saver: bool,
    pub worker_forward_pass_metrics: bool,
}

#[derive(Clone)]
pub struct Control(Arc<Inner>);

struct Inner {
    backend: Arc<dyn Backend>,
    state: watch::Sender<Shared>,
    operation: Arc<tokio::sync::Mutex<()>>,
    identity: Mutex<Identity>,
    drain: Duration,
    stopped: CancellationToken,
}

/// One value, so that no request slips in between a change of phase and the wait for idleness.
#[derive(Default)]
struct Shared {
    lifecycle: Lifecycle,
    in_flight: usize,
    abort: CancellationToken,
}

struct Identity {
    instance_id: String,
    restored: bool,
}

pub fn new_instance_id() -> String {
    hex::encode(random_bytes::<8>())
}

/// A request's place among those in flight.
pub struct Admitted {
    control: Control,
    pub abort: CancellationToken,
}

impl Admitted {
    /// For the waits before the worker has the request.
    pub async fn unless_aborted<T>(&self, wait: impl Future<Output = Result<T>>) -> Result<T> {
        self.abort.run_until_cancelled(wait).await.unwrap_or_else(|| {
            Err(ErrorKind::Unavailable
                .because("the request was aborted while it waited; send it again"))
        })
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        self.control.0.state.send_modify(|shared| shared.in_flight -= 1);
    }
}

impl Control {
    /// Takes charge of a worker that is up. `stop` ends the task that watches it.
    pub fn start(
        backend: Arc<dyn Backend>,
        instance_id: String,
        drain: Duration,
        metrics: Arc<Metrics>,
    ) -> Self {
        let control = Self(Arc::new(Inner {
            backend,
            state: watch::Sender::default(),
            operation: Arc::default(),
            identity: Mutex::new(Identity { instance_id, restored: false }),
            drain,
            stopped: CancellationToken::new(),
        }));
        control.change(Change::WorkerUp);
        tokio::spawn(
            control.0.stopped.clone().run_until_cancelled_owned(control.clone().supervise(metrics)),
        );
        control
    }

    fn change(&self, change: Change) {
        self.0
            .state
            .send_modify(|shared| shared.lifecycle = shared.lifecycle.clone().after(change));
    }

    fn lifecycle(&self) -> Lifecycle {
        self.0.state.borrow().lifecycle.clone()
    }

    pub fn status(&self) -> Status {
        let (lifecycle, facts, identity) =
            (self.lifecycle(), self.0.backend.facts(), self.0.identity.lock());
        Status {
            phase: lifecycle.phase.name(),
            paused: lifecycle.paused.is_some(),
            instance_id: identity.instance_id.clone(),
            restored: identity.restored,
            worker_pid: facts.pid.filter(|_| lifecycle.phase != Phase::Restarting),
            cpu_features: facts.cpu_features,
            worker_memory_saver: facts.memory_saver,
            worker_forward_pass_metrics: facts.forward_pass_metrics,
        }
    }

    pub fn ready(&self) -> Result<()> {
        self.0.state.borrow().lifecycle.admits()
    }

    pub fn in_flight(&self) -> usize {
        self.0.state.borrow().in_flight
    }

    /// Lets a request in, unless the phase forbids it or `limit` are in flight.
    pub fn admit(&self, limit: usize) -> Result<Admitted> {
        let mut outcome = Err(ErrorKind::Overloaded.because(format!(
            "{limit} requests are running or queued; retry, or raise --max-queued-requests"
        )));
        self.0.state.send_if_modified(|shared| {
            match shared.lifecycle.admits() {
                Err(refusal) => outcome = Err(refusal),
                Ok(()) if shared.in_flight < limit => {
                    shared.in_flight += 1;
                    outcome = Ok(shared.abort.clone());
                }
                Ok(()) => {}
            }
            false
        });
        outcome.map(|abort| Admitted { control: self.clone(), abort })
    }

    /// Runs an operation alone, in a task of its own so that a caller who leaves cannot cut it short.
    async fn operate<F>(&self, operation: impl FnOnce(Self, Lifecycle) -> F) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let alone = self.0.operation.clone().lock_owned().await;
        let lifecycle = self.lifecycle();
        if matches!(lifecycle.phase, Phase::Restarting | Phase::Stopping) {
            return lifecycle.admits();
        }
        let operation = operation(self.clone(), lifecycle);
        super::joined(tokio::spawn(async move {
            let _alone = alone;
            operation.await
        }))
        .await
    }

    pub async fn pause(&self, mode: PauseMode) -> Result<()> {
        self.operate(|this, _| async move {
            this.change(Change::Pause(mode));
            if mode == PauseMode::Abort {
                this.abort_all().await?;
            }
            this.0.backend.set_paused(Some(mode)).await
        })
        .await
    }

    pub async fn unpause(&self) -> Result<()> {
        self.operate(|this, _| async move {
            this.0.backend.set_paused(None).await?;
            this.change(Change::Continue);
            Ok(())
        })
        .await
    }

    pub async fn release(&self, tags: &[MemoryTag]) -> Result<()> {
        if !self.0.backend.facts().memory_saver {
            return Err(ErrorKind::MemorySaverDisabled.because(
                "this worker cannot give its memory back; launch with --enable-memory-saver",
            ));
        }
        let tags = or_all(tags);
        self.operate(|this, before| async move {
            this.change(Change::BeginRelease);
            let drained = this.drain().await;
            this.settle(drained, before.released.clone(), &before.released | &tags).await
        })
        .await
    }

    pub async fn release_for_capture(&self) -> Result<()> {
        self.release(self.0.backend.capture_tags()).await
    }

    pub async fn resume(&self, tags: &[MemoryTag]) -> Result<()> {
        let tags = or_all(tags);
        self.operate(|this, before| async move {
            this.change(Change::BeginResume);
            this.settle(Ok(()), before.released.clone(), &before.released - &tags).await
        })
        .await
    }

    async fn settle(&self, mut outcome: Result<()>, from: Tags, to: Tags) -> Result<()> {
        if outcome.is_ok() && from != to {
            outcome = self.0.backend.set_released(&from, &to).await;
        }
        self.change(Change::Settle(if outcome.is_ok() { to } else { from }));
        outcome
    }

    async fn idle_within(&self, deadline: Duration) -> bool {
        let mut state = self.0.state.subscribe();
        timeout(deadline, state.wait_for(|shared| shared.in_flight == 0)).await.is_ok()
    }

    async fn abort_all(&self) -> Result<()> {
        self.0.state.send_modify(|shared| std::mem::take(&mut shared.abort).cancel());
        let stuck =
            || ErrorKind::Unavailable.because("requests did not stop when they were aborted");
        self.idle_within(ABORT_DEADLINE).await.then_some(()).ok_or_else(stuck)
    }

    /// Lets the requests in flight finish, paused ones too, and aborts those that outlast the deadline.
    async fn drain(&self) -> Result<()> {
        let paused = self.lifecycle().paused.filter(|_| self.in_flight() > 0);
        if paused.is_some() {
            self.0.backend.set_paused(None).await?;
        }
        let mut outcome = Ok(());
        if !self.idle_within(self.0.drain).await {
            tracing::warn!(
                requests = self.in_flight(),
                "aborting the requests that outlasted --drain-seconds"
            );
            outcome = self.abort_all().await;
        }
        if paused.is_some() {
            self.0.backend.set_paused(paused).await?;
        }
        outcome
    }

    async fn supervise(self, metrics: Arc<Metrics>) {
        let mut backoff = Backoff::default();
        loop {
            let born = Instant::now();
            let death = self.0.backend.died().await;
            self.change(Change::WorkerDied);
            tracing::error!("{death}");
            sleep(backoff.after(born.elapsed())).await;
            while let Err(error) = self.replace_worker().await {
                tracing::error!("cannot restart the worker: {error:#}");
                sleep(backoff.after(Duration::ZERO)).await;
            }
            metrics.worker_restarted();
            tracing::info!("the worker is back");
        }
    }

    async fn replace_worker(&self) -> anyhow::Result<()> {
        let _alone = self.0.operation.lock().await;
        let Lifecycle { paused, released, .. } = self.lifecycle();
        self.0.backend.restart().await?;
        if paused.is_some() {
            self.0.backend.set_paused(paused).await?;
        }
        if !released.is_empty() {
            self.0.backend.set_released(&Tags::new(), &released).await?;
        }
        self.change(Change::WorkerUp);
        Ok(())
    }

    pub async fn sample(&self, greedy: bool) -> Result<Vec<Token>> {
        self.0.backend.sample(greedy).await
    }

    pub fn captured(&self) {
        self.change(Change::Capture);
    }

    /// Resolves once the worker has died, unless it is back already.
    pub async fn worker_lost(&self) {
        let mut state = self.0.state.subscribe();
        state.wait_for(|shared| shared.lifecycle.phase == Phase::Restarting).await.ok();
    }

    /// This process is a clone, and must not pass for its original or its siblings.
    pub fn restored(&self) {
        *self.0.identity.lock() = Identity { instance_id: new_instance_id(), restored: true };
    }

    /// Fails readiness for good, and waits for the requests in flight.
    pub async fn wind_down(&self) -> Result<()> {
        self.change(Change::Stop);
        self.0.stopped.cancel();
        let _alone = self.0.operation.lock().await;
        self.drain().await
    }

    pub async fn stop(&self) {
        self.0.stopped.cancel();
        self.0.backend.stop().await;
    }
}

fn or_all(tags: &[MemoryTag]) -> Tags {
    if tags.is_empty() { MemoryTag::ALL.into() } else { tags.iter().copied().collect() }
}
