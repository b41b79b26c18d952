//! The built-in worker behind the `Backend` trait: the present process, and what outlives it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::time::timeout;

use super::slots::Demand;
use super::worker::Worker;
use crate::config::Config;
use crate::domain::{Error, ErrorKind, Result, Tenant, Token};
use crate::model::{ModelFile, Note};
use crate::protocol::{Launch, Memory, Signal};
use crate::service::lifecycle::{
    Admission, Backend, Keeps, MemoryTag, PauseMode, SAMPLE_TOKENS, Tags, WorkerFacts,
};
use crate::service::model::chosen_template;
use crate::service::{ModelInfo, blocking, joined};
use crate::supervisor::{PassObserver, Spawned, choose_offload, spawn};
use crate::sys::trim_heap;
use crate::telemetry::{Gauges, Metrics};

/// A token this recent shows that generation works.
const JUST_NOW: Duration = Duration::from_secs(1);
/// How long a health check waits for a busy worker's next token.
const HEALTH_DEADLINE: Duration = Duration::from_secs(20);

pub struct Builtin {
    pub model: Arc<ModelInfo>,
    pub launch: Launch,
    pub last_token: watch::Sender<Option<Instant>>,
    /// The bytes that all replies may take together.
    pub reply_budget: u64,
    pub speculates: bool,
    file: ModelFile,
    device: String,
    batch_variance: Option<String>,
    watchdog: Duration,
    on_pass: PassObserver,
    /// The present process, and the vector instructions that it reported.
    worker: RwLock<(Arc<Worker>, Vec<String>)>,
}

impl Builtin {
    pub async fn start(
        file: ModelFile,
        config: &Config,
        on_pass: PassObserver,
    ) -> anyhow::Result<Self> {
        let (engine, chat_template) = (config.engine.clone(), chosen_template(config)?);
        let projector = file.projector.as_ref().map(|projector| projector.path.clone());
        let mut launch =
            Launch { model: file.path.clone(), projector, engine, chat_template, batching: None };
        launch.engine.offload = choose_offload(&launch, config).await;
        let note = Note::about_running(&file, "batching", &launch.engine, &config.model.cache_dir);
        launch.batching = note.recall();
        let Spawned { link, ready, memory } = spawn(&launch, config.watchdog, &on_pass).await?;
        if launch.batching.is_none() {
            note.keep(&ready.batching);
            launch.batching = Some(ready.batching.clone());
        }
        Ok(Self {
            reply_budget: ready.sizes.reply_budget,
            worker: RwLock::new((Worker::new(link, &memory, &ready)?, ready.cpu_features.clone())),
            speculates: ready.speculates,
            device: ready.device.clone(),
            batch_variance: ready.batching.variance.clone(),
            model: Arc::new(ModelInfo::new(config, file.clone(), ready)?),
            launch,
            last_token: watch::Sender::new(None),
            file,
            watchdog: config.watchdog,
            on_pass,
        })
    }

    pub fn worker(&self) -> Arc<Worker> {
        self.worker.read().0.clone()
    }

    /// States are stamped with the digest taken at launch, so no other weights may be loaded.
    async fn check_model(&self) -> Result<()> {
        let file = self.file.clone();
        let changed = |error| ErrorKind::Incompatible.because(format!("{error:#}"));
        blocking(move || file.check_unchanged().map_err(changed)).await
    }
}

#[async_trait]
impl Backend for Builtin {
    /// `spawn` has checked that the worker runs with the settings of `launch`.
    fn facts(&self) -> WorkerFacts {
        let (worker, cpu_features) = self.worker.read().clone();
        WorkerFacts {
            pid: worker.link.pid,
            served_name: self.model.served_name.clone(),
            context_length: self.model.context_length,
            cpu_features,
            speculates: self.speculates,
            sees: self.model.sees(),
            keeps: Keeps::State,
            device: Some(self.device.clone()),
            batch_variance: self.batch_variance.clone(),
            memory_saver: self.launch.engine.memory_saver,
            forward_pass_metrics: self.launch.engine.forward_pass_metrics,
            // Weights that are mapped from their file are no part of an image, and need no loading again.
            capture_tags: match self.launch.engine.offload {
                None => &[MemoryTag::KvCache, MemoryTag::CudaGraph],
                Some(_) => &MemoryTag::ALL,
            },
        }
    }

    async fn died(&self) -> Error {
        self.worker().link.died().await
    }

    async fn restart(&self) -> anyhow::Result<()> {
        self.worker().link.stop().await;
        self.check_model().await?;
        let Spawned { link, ready, memory } =
            spawn(&self.launch, self.watchdog, &self.on_pass).await?;
        if let Some(Err(error)) = ready.encoded_row_bytes.as_ref().filter(|_| self.model.sees()) {
            link.stop().await;
            return Err(error.clone().into());
        }
        *self.worker.write() = (Worker::new(link, &memory, &ready)?, ready.cpu_features);
        Ok(())
    }

    /// A retracted request could only come back to the state that it has, so it stays in its slot.
    async fn set_paused(&self, mode: Option<PauseMode>) -> Result<()> {
        self.worker().link.signal(Signal::Freeze(mode.is_some()));
        Ok(())
    }

    async fn set_released(&self, from: &Tags, to: &Tags) -> Result<()> {
        // The engine's caches and compute buffers are one object, and it refers to the weights.
        let memory = match to {
            tags if tags.contains(&MemoryTag::Weights) => Memory::Nothing,
            tags if tags.is_empty() => Memory::Everything,
            _ => Memory::Weights,
        };
        if to.is_subset(from) {
            self.check_model().await?;
        } else {
            self.flush_cache().await?;
        }
        self.worker().link.call(memory).next().await.map(|()| trim_heap())
    }

    /// Every resident state is in the store already.
    async fn flush_cache(&self) -> Result<()> {
        let worker = self.worker();
        worker.slots.forget(|_| true);
        worker.blanks.clear();
        Ok(())
    }

    async fn sample(&self, greedy: bool) -> Result<Vec<Token>> {
        let worker = self.worker();
        let lease =
            worker.slots.reserve(&Tenant::default(), Demand::default()).await.take(|_| false);
        worker.sample(lease, if greedy { 1 } else { SAMPLE_TOKENS }).await
    }

    /// A token of another request counts. Without one, a token is generated in a free slot.
    async fn health_generate(&self, admission: &Admission) -> Result<()> {
        let mut tokens = self.last_token.subscribe();
        let proof = async {
            loop {
                let (admitted, worker) = (admission.admit(usize::MAX)?, self.worker());
                if tokens.borrow_and_update().is_some_and(|at| at.elapsed() < JUST_NOW) {
                    return Ok(());
                }
                if let Some(reservation) = worker.slots.try_reserve() {
                    let sample = tokio::spawn(async move {
                        let _admitted = admitted;
                        worker.sample(reservation.take(|_| false), 1).await
                    });
                    return joined(sample).await.map(drop);
                }
                drop(admitted);
                timeout(JUST_NOW, tokens.changed()).await.ok();
            }
        };
        let stalled = format!("no token was generated in {HEALTH_DEADLINE:?}");
        timeout(HEALTH_DEADLINE, proof)
            .await
            .map_err(|_| ErrorKind::Unavailable.because(stalled))?
    }

    async fn metrics_text(&self, metrics: &Metrics, gauges: Gauges) -> String {
        let running = u64::from(self.launch.engine.slots) - self.worker().slots.free() as u64;
        let queued = gauges.running.saturating_sub(running);
        metrics.encode(Gauges { running, queued, ..gauges })
    }

    async fn stop(&self) {
        self.worker().link.stop().await;
    }
}
