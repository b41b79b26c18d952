//! What the server does, in the domain's terms: generate, save, restore, and the lifecycle.
//!
//! A request goes `generate` (admission, queue), `turn` and `prepare` (its prompt), `search` and
//! `resume` (its starting state), `run` (the worker), `capture` and `keep` (its new state).

mod any;
mod builtin;
mod capture;
mod catalog;
mod control;
mod generate;
mod history;
mod keep;
mod keys;
mod ledger;
mod lifecycle;
mod matching;
mod prepare;
mod queue;
mod relay;
mod reply;
mod request;
mod restore;
mod resume;
mod run;
mod save;
mod search;
mod served;
mod sglang;
mod slots;
mod turn;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::config::{Config, ServiceConfig, StoreConfig};
use crate::domain::{Chat, ErrorKind, Result, Tenant, Token};
use crate::model::ModelFile;
pub use crate::store::{ConversationSummary, Damaged};
use crate::store::{Store, TenantStore};
use crate::telemetry::{ForwardPasses, Gauges, Metrics};
pub use any::AnyWorker;
use builtin::Builtin;

pub use control::{Control, new_instance_id};
use ledger::Ledger;
pub use lifecycle::{MemoryTag, PauseMode};
use queue::Queue;
pub use relay::{Relay, Relayed};
pub use reply::*;
pub use request::*;
pub use restore::RestoreRequest;
pub use save::SaveRequest;
pub use served::ModelInfo;

/// A token this recent shows that generation works.
const JUST_NOW: Duration = Duration::from_secs(1);
/// How long a health check waits for a busy worker's next token.
const HEALTH_DEADLINE: Duration = Duration::from_secs(20);

/// Empty until the site is bound, and for good if persistence is off.
type SharedStore = Arc<RwLock<Option<Store>>>;

#[derive(Clone)]
pub struct Service(Arc<Inner>);

struct Inner {
    config: ServiceConfig,
    slots: u32,
    /// Requests that may be running or queued.
    capacity: usize,
    model: Arc<ModelInfo>,
    builtin: Arc<Builtin>,
    control: Control,
    store: SharedStore,
    ledger: Ledger,
    queue: Queue,
    metrics: Arc<Metrics>,
    /// Counts states, for the health check of every Nth.
    captures: AtomicU64,
    last_token: watch::Sender<Option<Instant>>,
}

impl Service {
    /// Starts the worker. The store is opened apart, because a pod is captured without one.
    pub async fn start(
        config: &Config,
        file: ModelFile,
        instance_id: String,
        passes: Option<Arc<ForwardPasses>>,
    ) -> anyhow::Result<Self> {
        let (store, queue, metrics) =
            (SharedStore::default(), Queue::default(), Arc::new(Metrics::new()));
        let waiting = queue.clone();
        let on_pass = Arc::new(move |pass| {
            if let Some(passes) = &passes {
                passes.record(waiting.describe(pass));
            }
        });
        let (builtin, ready) = Builtin::start(file.clone(), config, store.clone(), on_pass).await?;
        let (builtin, model) = (Arc::new(builtin), Arc::new(ModelInfo::new(config, file, ready)?));
        Ok(Self(Arc::new(Inner {
            config: config.service.clone(),
            slots: config.engine.slots,
            capacity: config.engine.slots as usize + config.service.max_queued,
            model,
            control: Control::start(builtin.clone(), instance_id, config.drain, metrics.clone()),
            builtin,
            store,
            ledger: Ledger::default(),
            queue,
            metrics,
            captures: AtomicU64::new(0),
            last_token: watch::Sender::new(None),
        })))
    }

    pub async fn open_store(&self, config: StoreConfig, quotas: Vec<(Tenant, u64)>) -> Result<()> {
        *self.0.store.write() = Some(blocking(move || Store::open(&config, quotas)).await?);
        Ok(())
    }

    /// Fails if any conversation's head could not be written.
    pub async fn close_store(&self) -> Result<()> {
        let store = self.0.store.write().take();
        blocking(move || store.map_or(Ok(()), |store| store.close())).await
    }

    fn shelf(&self, tenant: &Tenant) -> Result<TenantStore> {
        let off = || {
            ErrorKind::Unsupported
                .because("nothing is stored; launch with --enable-snapshot-persistence")
        };
        Ok(self.0.store.read().as_ref().ok_or_else(off)?.tenant(tenant))
    }

    pub fn model(&self) -> &ModelInfo {
        &self.0.model
    }

    pub fn control(&self) -> &Control {
        &self.0.control
    }

    pub fn metrics(&self) -> Arc<Metrics> {
        self.0.metrics.clone()
    }

    pub fn metrics_text(&self) -> String {
        let usage = self.0.store.read().as_ref().map(Store::gauges).unwrap_or_default();
        let running = u64::from(self.0.slots) - self.0.builtin.worker().slots.free() as u64;
        self.0.metrics.encode(Gauges {
            ready: self.control().ready().is_ok(),
            running,
            queued: (self.control().in_flight() as u64).saturating_sub(running),
            usage,
        })
    }

    /// Succeeds once a token has been generated just now: by traffic, or else in a free slot.
    pub async fn health_generate(&self) -> Result<()> {
        let mut tokens = self.0.last_token.subscribe();
        let proof = async {
            loop {
                let admitted = self.control().admit(usize::MAX)?;
                if tokens.borrow_and_update().is_some_and(|at| at.elapsed() < JUST_NOW) {
                    return Ok(());
                }
                let worker = self.0.builtin.worker();
                if let Some(reservation) = worker.slots.try_reserve() {
                    let sample = tokio::spawn(async move {
                        let _admitted = admitted;
                        worker.sample(reservation.take(|_| false), 0.0, 1).await
                    });
                    return joined(sample).await.map(drop);
                }
                drop(admitted);
                tokio::time::timeout(JUST_NOW, tokens.changed()).await.ok();
            }
        };
        let stalled = |_| {
            ErrorKind::Unavailable.because(format!("no token was generated in {HEALTH_DEADLINE:?}"))
        };
        tokio::time::timeout(HEALTH_DEADLINE, proof).await.map_err(stalled)?
    }

    pub async fn tokenize(&self, text: String, add_special_tokens: bool) -> Result<Vec<Token>> {
        self.0.builtin.worker().tokenize(text, add_special_tokens).await
    }

    pub async fn detokenize(
        &self,
        tokens: Vec<Token>,
        skip_special_tokens: bool,
    ) -> Result<String> {
        self.model().vocabulary.check(&tokens)?;
        self.0.builtin.worker().detokenize(tokens, skip_special_tokens).await
    }

    /// The tokens of a cold chat, and the name of the template.
    pub async fn tokenize_chat(
        &self,
        chat: Chat,
        add_generation_prompt: bool,
    ) -> Result<(Vec<Token>, String)> {
        let model = self.0.model.clone();
        let text = blocking(move || model.template()?.render(&chat, add_generation_prompt)).await?;
        Ok((self.tokenize(text, false).await?, self.model().template()?.name().to_owned()))
    }

    pub async fn flush_cache(&self) -> Result<()> {
        self.0.builtin.flush().await
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let span = tracing::Span::current();
    joined(tokio::task::spawn_blocking(move || span.in_scope(work))).await
}

async fn joined<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    task.await.map_err(|error| {
        ErrorKind::Unavailable.because(format!("an internal task failed: {error}"))
    })?
}
