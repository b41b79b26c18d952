//! What requests share, and the calls that need no slot and no store.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tokio::sync::Semaphore;

use super::any_worker::AnyWorker;
use super::builtin::Builtin;
use super::gaps::Gaps;
use super::lifecycle::Control;
use super::model::ModelInfo;
use super::recent::RecentRequests;
use super::reply_memory::ReplyBudget;
use super::room::Room;
use super::task::blocking;
use super::turn::{ConversationLocks, Queue, Registry};
use crate::config::{Config, ServiceConfig};
use crate::domain::{Chat, ErrorKind, RequestId, Result, Tenant, Token};
use crate::model::ModelFile;
use crate::store::TenantStore;
use crate::telemetry::ForwardPasses;

const TRANSFERS: usize = 16;
const STORE_CALLS: usize = 256;

#[derive(Clone)]
pub struct Service(Arc<Shared>);

pub struct Shared {
    pub control: Control,
    pub(super) config: ServiceConfig,
    pub(super) worker: AnyWorker,
    /// How many requests the worker runs at a time.
    pub(super) slots: u32,
    pub(super) replies: ReplyBudget,
    pub(super) registry: Registry,
    pub(super) recent: RecentRequests,
    pub(super) gaps: Gaps,
    pub(super) locks: ConversationLocks,
    pub(super) queue: Queue,
    /// For requests that run or wait for a slot.
    pub(super) room: Room,
    /// For imports and exports, which hold a thread for as long as their client likes.
    pub(super) transfers: Room,
    /// Leaves threads for generation while calls to the store wait for a disk or a bucket.
    pub(super) store_calls: Arc<Semaphore>,
    /// Counts states, for the health check of every Nth.
    pub(super) captures: AtomicU64,
}

impl Deref for Service {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Service {
    /// Starts the built-in worker. The store is opened later, because a pod is captured without one.
    pub async fn start(
        config: &Config,
        file: ModelFile,
        instance_id: String,
        passes: Option<Arc<ForwardPasses>>,
    ) -> anyhow::Result<Self> {
        let queue = Queue::default();
        let waiting = queue.clone();
        let on_pass = Arc::new(move |pass| {
            if let Some(passes) = &passes {
                passes.record(waiting.describe(pass));
            }
        });
        let builtin = Arc::new(Builtin::start(file, config, on_pass).await?);
        let control = Control::start(builtin.clone(), config, instance_id);
        let replies = ReplyBudget::new(builtin.reply_budget);
        Ok(Self::over(AnyWorker::Builtin(builtin), control, config, replies, queue))
    }

    pub(super) fn over(
        worker: AnyWorker,
        control: Control,
        config: &Config,
        replies: ReplyBudget,
        queue: Queue,
    ) -> Self {
        // A worker that takes no stored state can only compute it again.
        let rebuild_stale_state = config.service.rebuild_stale_state || !worker.keeps_state();
        Self(Arc::new(Shared {
            control,
            config: ServiceConfig { rebuild_stale_state, ..config.service.clone() },
            slots: config.engine.slots,
            replies,
            worker,
            registry: Registry::default(),
            recent: RecentRequests::default(),
            gaps: Gaps::default(),
            locks: ConversationLocks::default(),
            queue,
            room: Room::new(config.engine.slots as usize + config.service.max_queued),
            transfers: Room::new(TRANSFERS),
            store_calls: Arc::new(Semaphore::new(STORE_CALLS)),
            captures: AtomicU64::new(0),
        }))
    }

    pub fn model(&self) -> &Arc<ModelInfo> {
        self.worker.model()
    }

    pub fn has_store(&self) -> bool {
        self.store(&Tenant::default()).is_ok()
    }

    pub(super) fn store(&self, tenant: &Tenant) -> Result<TenantStore> {
        self.control.storage.of(tenant)
    }

    /// Ends a request that runs or waits, as if its client had left.
    pub fn abort(&self, tenant: &Tenant, rid: &RequestId) -> Result<()> {
        let unknown = || {
            ErrorKind::NotFound
                .because(format!("no request {:?} is in flight on this replica", rid.as_str()))
        };
        self.registry.running(tenant, rid).map(|it| it.abort.cancel()).ok_or_else(unknown)
    }

    pub async fn tokenize(&self, text: String, add_special: bool) -> Result<Vec<Token>> {
        self.model().tokenize(&*self.worker.tokenizer(), text, add_special).await
    }

    pub async fn detokenize(&self, tokens: Vec<Token>, skip_special: bool) -> Result<String> {
        self.model().vocabulary.check(&tokens)?;
        self.worker.tokenizer().detokenize(tokens, skip_special).await
    }

    /// The tokens of a cold chat, and the name of the template.
    pub async fn tokenize_chat(
        &self,
        mut chat: Chat,
        for_reply: bool,
    ) -> Result<(Vec<Token>, String)> {
        let tokenizer = self.worker.tokenizer();
        let model = self.model().clone();
        let gallery = model.gallery(&*tokenizer, chat.pictures().collect()).await?;
        let text = blocking(move || {
            let template = model.template()?;
            template.set_date(&mut chat, None);
            template.check(&chat).and_then(|()| template.render(&chat, for_reply))
        });
        let tokens = self.model().tokenize_rendered(&*tokenizer, &text.await?, &gallery).await?;
        Ok((tokens, self.model().template()?.name().to_owned()))
    }
}
