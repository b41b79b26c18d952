//! Drives a worker through the lifecycle. One operation runs at a time and always to its end, so a
//! worker is never asked for something that its state does not allow.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::admission::{Admission, Admitted};
use super::backend::{Backend, WorkerFacts};
use super::phase::{Change, Lifecycle, MemoryTag, PauseMode, Phase, Tags};
use super::storage::Storage;
use crate::config::Config;
use crate::domain::{ErrorKind, Result};
use crate::service::joined;
use crate::supervisor::Backoff;
use crate::sys::random_bytes;
use crate::telemetry::{Gauges, Metrics};

pub struct Status {
    pub phase: Phase,
    pub paused: bool,
    pub instance_id: String,
    pub restored: bool,
    pub worker: WorkerFacts,
}

#[derive(Clone)]
pub struct Control {
    pub metrics: Arc<Metrics>,
    /// Only `Control` may pause, release, restart or stop it.
    pub backend: Arc<dyn Backend>,
    pub storage: Storage,
    admission: Admission,
    operation: Arc<Mutex<()>>,
    instance_id: Arc<str>,
    /// Replaces `instance_id` once this process has been restored from a pod's snapshot.
    clone_id: Arc<OnceLock<String>>,
    drain: Duration,
    stopped: CancellationToken,
}

pub fn new_instance_id() -> String {
    hex::encode(random_bytes::<8>())
}

impl Control {
    /// Takes charge of a worker that is up. `stop` ends the task that watches it.
    pub fn start(backend: Arc<dyn Backend>, config: &Config, instance_id: String) -> Self {
        let control = Self {
            metrics: Arc::new(Metrics::new()),
            backend,
            storage: Storage::default(),
            admission: Admission::default(),
            operation: Arc::default(),
            instance_id: instance_id.into(),
            clone_id: Arc::default(),
            drain: config.drain,
            stopped: CancellationToken::new(),
        };
        control.admission.change(Change::WorkerUp);
        let supervise = control.clone().supervise();
        tokio::spawn(control.stopped.clone().run_until_cancelled_owned(supervise));
        control
    }

    pub fn status(&self) -> Status {
        let (lifecycle, mut worker) = (self.admission.lifecycle(), self.backend.facts());
        worker.pid.take_if(|_| lifecycle.phase == Phase::Restarting);
        Status {
            phase: lifecycle.phase,
            paused: lifecycle.paused.is_some(),
            instance_id: self.clone_id.get().map_or(&*self.instance_id, |id| id).to_owned(),
            restored: self.clone_id.get().is_some(),
            worker,
        }
    }

    pub fn ready(&self) -> Result<()> {
        self.admission.lifecycle().admits()
    }

    pub fn in_flight(&self) -> usize {
        self.admission.in_flight()
    }

    pub fn admit(&self, limit: usize) -> Result<Admitted> {
        self.admission.admit(limit)
    }

    pub async fn health_generate(&self) -> Result<()> {
        self.backend.health_generate(&self.admission).await
    }

    pub async fn metrics_text(&self) -> String {
        let gauges = Gauges {
            ready: self.ready().is_ok(),
            running: self.in_flight() as u64,
            usage: self.storage.usage(),
            ..Gauges::default()
        };
        self.backend.metrics_text(&self.metrics, gauges).await
    }

    /// Empties the worker's cache and the RAM tier.
    pub async fn flush_cache(&self) -> Result<()> {
        self.backend.flush_cache().await?;
        self.storage.empty_ram().await
    }

    /// Runs an operation alone, in a task of its own so that a caller who leaves cannot cut it short.
    async fn operate<F>(&self, operation: impl FnOnce(Self, Lifecycle) -> F) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let alone = self.operation.clone().lock_owned().await;
        let lifecycle = self.admission.lifecycle();
        if matches!(lifecycle.phase, Phase::Restarting | Phase::Stopping) {
            return lifecycle.admits();
        }
        let operation = operation(self.clone(), lifecycle);
        joined(tokio::spawn(async move {
            let _alone = alone;
            operation.await
        }))
        .await
    }

    pub async fn pause(&self, mode: PauseMode) -> Result<()> {
        self.operate(|this, _| async move {
            this.admission.change(Change::Pause(mode));
            if mode == PauseMode::Abort {
                this.admission.abort_all().await?;
            }
            this.backend.set_paused(Some(mode)).await
        })
        .await
    }

    pub async fn unpause(&self) -> Result<()> {
        self.operate(|this, _| async move {
            this.backend.set_paused(None).await.map(|()| this.admission.change(Change::Continue))
        })
        .await
    }

    pub async fn release(&self, tags: &[MemoryTag]) -> Result<()> {
        if !self.backend.facts().memory_saver {
            return Err(ErrorKind::MemorySaverDisabled.because(
                "this worker cannot give its memory back; launch with --enable-memory-saver",
            ));
        }
        let tags = or_all(tags);
        self.operate(|this, before| async move {
            this.admission.change(Change::BeginRelease);
            let drained = this.drain().await;
            this.settle(drained, before.released.clone(), &before.released | &tags).await
        })
        .await
    }

    pub async fn release_for_capture(&self) -> Result<()> {
        self.release(self.backend.facts().capture_tags).await?;
        self.admission.change(Change::Capture);
        Ok(())
    }

    pub async fn resume(&self, tags: &[MemoryTag]) -> Result<()> {
        let tags = or_all(tags);
        self.operate(|this, before| async move {
            this.admission.change(Change::BeginResume);
            this.settle(Ok(()), before.released.clone(), &before.released - &tags).await
        })
        .await
    }

    async fn settle(&self, mut outcome: Result<()>, from: Tags, to: Tags) -> Result<()> {
        if outcome.is_ok() && from != to {
            if !to.is_subset(&from)
                && let Err(error) = self.storage.empty_ram().await
            {
                tracing::warn!(%error, "state that cannot be written stays in RAM during the release");
            }
            outcome = self.backend.set_released(&from, &to).await;
        }
        self.admission.change(Change::Settle(if outcome.is_ok() { to } else { from }));
        outcome
    }

    /// Lets the requests in flight finish, paused ones too, and aborts those that outlast the deadline.
    async fn drain(&self) -> Result<()> {
        let paused = self.admission.lifecycle().paused.filter(|_| self.in_flight() > 0);
        if paused.is_some() {
            self.backend.set_paused(None).await?;
        }
        let mut outcome = Ok(());
        if !self.admission.idle_within(self.drain).await {
            let requests = self.in_flight();
            tracing::warn!(requests, "aborting the requests that outlasted --drain-seconds");
            outcome = self.admission.abort_all().await;
        }
        if paused.is_some() {
            self.backend.set_paused(paused).await?;
        }
        outcome
    }

    async fn supervise(self) {
        let mut backoff = Backoff::default();
        loop {
            let born = Instant::now();
            let death = self.backend.died().await;
            self.admission.change(Change::WorkerDied);
            tracing::error!("{death}");
            sleep(backoff.after(born.elapsed())).await;
            while let Err(error) = self.replace_worker().await {
                tracing::error!("cannot restart the worker: {error:#}");
                sleep(backoff.after(Duration::ZERO)).await;
            }
            self.metrics.worker_restarted();
            tracing::info!("the worker is back");
        }
    }

    async fn replace_worker(&self) -> anyhow::Result<()> {
        let _alone = self.operation.lock().await;
        let Lifecycle { paused, released, .. } = self.admission.lifecycle();
        self.backend.restart().await?;
        if paused.is_some() {
            self.backend.set_paused(paused).await?;
        }
        if !released.is_empty() {
            self.backend.set_released(&Tags::new(), &released).await?;
        }
        self.admission.change(Change::WorkerUp);
        Ok(())
    }

    /// Resolves once the worker has died, unless it is back already.
    pub async fn worker_lost(&self) {
        self.admission.reached(Phase::Restarting).await;
    }

    /// This process is a clone, and must not pass for its original or its siblings.
    pub fn restored(&self) {
        self.clone_id.get_or_init(new_instance_id);
    }

    /// Fails readiness for good, and waits for the requests in flight.
    pub async fn wind_down(&self) -> Result<()> {
        self.admission.change(Change::Stop);
        self.stopped.cancel();
        let _alone = self.operation.lock().await;
        self.drain().await
    }

    /// Fails if any conversation's head could not be written.
    pub async fn stop(&self) -> Result<()> {
        self.stopped.cancel();
        self.backend.stop().await;
        self.storage.close().await
    }
}

fn or_all(tags: &[MemoryTag]) -> Tags {
    if tags.is_empty() { MemoryTag::ALL.into() } else { tags.iter().copied().collect() }
}
