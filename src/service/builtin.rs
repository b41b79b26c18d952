//! The built-in worker, as the lifecycle and the requests see it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use tokio::sync::Mutex;

use super::control::{Backend, SAMPLE_PROMPT, SAMPLE_TOKENS, WorkerFacts};
use super::lifecycle::{MemoryTag, PauseMode, Tags};
use super::slots::{Lease, Slots};
use super::{SharedStore, blocking, joined};
use crate::config::Config;
use crate::domain::{Error, ErrorKind, Result, Sampling, Token};
use crate::model::ModelFile;
use crate::protocol::{
    Call, Command, Decoding, Goal, Job, Launch, Memory, Origin, Ready, Reply, Start,
};
use crate::supervisor::{Link, PassObserver, Spawned, spawn};
use crate::sys::{random_bytes, trim_heap};

/// Bytes or tokens that keep a tokenizer's thread for longer than a forward pass or so.
const LONG_TEXT: usize = 64 << 10;

/// One worker process. Its slots die with it.
pub struct Worker {
    pub link: Link,
    pub slots: Arc<Slots>,
    facts: WorkerFacts,
    long_text: Arc<Mutex<()>>,
}

pub struct Builtin {
    file: ModelFile,
    launch: Launch,
    watchdog: Duration,
    on_pass: PassObserver,
    store: SharedStore,
    worker: RwLock<Arc<Worker>>,
}

impl Worker {
    async fn spawn(
        launch: &Launch,
        watchdog: Duration,
        on_pass: &PassObserver,
    ) -> anyhow::Result<(Arc<Self>, Ready)> {
        let Spawned { link, ready, lanes } = spawn(launch, watchdog, on_pass.clone()).await?;
        let facts = WorkerFacts {
            pid: link.pid,
            cpu_features: ready.cpu_features.clone(),
            memory_saver: ready.engine.memory_saver,
            forward_pass_metrics: ready.engine.forward_pass_metrics,
        };
        Ok((
            Arc::new(Self { link, slots: Slots::new(lanes), facts, long_text: Arc::default() }),
            ready,
        ))
    }

    pub async fn tokenize(&self, text: String, add_special: bool) -> Result<Vec<Token>> {
        match self.translate(text.len(), Call::Tokenize { text, add_special }).await? {
            Reply::Tokens(tokens) => Ok(tokens),
            other => unreachable!("{other:?} does not answer Tokenize"),
        }
    }

    pub async fn detokenize(&self, tokens: Vec<Token>, skip_special: bool) -> Result<String> {
        match self.translate(tokens.len(), Call::Detokenize { tokens, skip_special }).await? {
            Reply::Text(text) => Ok(text),
            other => unreachable!("{other:?} does not answer Detokenize"),
        }
    }

    /// Long texts go one at a time, so the worker has a thread free for short ones, and those whose
    /// callers leave while they wait never reach it.
    async fn translate(&self, length: usize, call: Call) -> Result<Reply> {
        if length < LONG_TEXT {
            return self.link.call(call).next().await;
        }
        let alone = self.long_text.clone().lock_owned().await;
        let mut replies = self.link.call(call);
        joined(tokio::spawn(async move {
            let _alone = alone;
            replies.next().await
        }))
        .await
    }

    /// Generates from a fixed prompt, past the store. The caller must see it to its end.
    pub async fn sample(
        &self,
        mut lease: Lease,
        temperature: f32,
        max_tokens: u32,
    ) -> Result<Vec<Token>> {
        let tokens = self.tokenize(SAMPLE_PROMPT.to_owned(), true).await?;
        let prompt_tokens = tokens.len();
        let decoding = Decoding {
            max_tokens,
            sampling: Sampling { temperature, ..Sampling::default() },
            seed: u64::from_le_bytes(random_bytes()),
            ignore_eos: true,
            ..Decoding::default()
        };
        lease.resident = None;
        let start = Start { slot: lease.index, at: 0, from: Origin::Slot };
        let job = Job {
            start,
            tokens,
            marks: Vec::new(),
            goal: Goal::Generate(decoding),
            capture: false,
        };
        let mut replies = self.link.call(Call::Run(Box::new(job)));
        loop {
            if let Reply::Finished(mut finish) = replies.next().await? {
                return Ok(finish.progress.tokens.split_off(prompt_tokens));
            }
        }
    }
}

impl Builtin {
    pub async fn start(
        file: ModelFile,
        config: &Config,
        store: SharedStore,
        on_pass: PassObserver,
    ) -> anyhow::Result<(Self, Ready)> {
        let launch = Launch { model: file.path.clone(), engine: config.engine.clone() };
        let watchdog = config.watchdog;
        let (worker, ready) = Worker::spawn(&launch, watchdog, &on_pass).await?;
        Ok((Self { file, launch, watchdog, on_pass, store, worker: RwLock::new(worker) }, ready))
    }

    pub fn worker(&self) -> Arc<Worker> {
        self.worker.read().clone()
    }

    /// Empties the slots and the RAM tier. Every resident state is in the store already.
    pub async fn flush(&self) -> Result<()> {
        self.worker().slots.forget(|_| true);
        let store = self.store.read().clone();
        blocking(move || store.map_or(Ok(()), |store| store.empty_ram())).await
    }

    /// States are stamped with the digest taken at launch, so no other weights may be loaded.
    async fn check_model(&self) -> Result<()> {
        let file = self.file.clone();
        blocking(move || {
            file.check_unchanged()
                .map_err(|error| ErrorKind::Incompatible.because(format!("{error:#}")))
        })
        .await
    }
}

impl Backend for Builtin {
    fn facts(&self) -> WorkerFacts {
        self.worker().facts.clone()
    }

    fn capture_tags(&self) -> &'static [MemoryTag] {
        &MemoryTag::ALL
    }

    fn died(&self) -> BoxFuture<'_, Error> {
        Box::pin(async { self.worker().link.died().await })
    }

    fn restart(&self) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async {
            self.stop().await;
            self.check_model().await?;
            let (worker, _) = Worker::spawn(&self.launch, self.watchdog, &self.on_pass).await?;
            *self.worker.write() = worker;
            Ok(())
        })
    }

    /// A retracted request could only come back to the state that it has, so it keeps it.
    fn set_paused(&self, mode: Option<PauseMode>) -> BoxFuture<'_, Result<()>> {
        self.worker().link.send(Command::Freeze(mode.is_some()));
        Box::pin(async { Ok(()) })
    }

    fn set_released<'a>(&'a self, from: &'a Tags, to: &'a Tags) -> BoxFuture<'a, Result<()>> {
        // The engine's caches and compute buffers are one object, and it refers to the weights.
        let memory = match to {
            tags if tags.contains(&MemoryTag::Weights) => Memory::Nothing,
            tags if tags.is_empty() => Memory::Everything,
            _ => Memory::Weights,
        };
        Box::pin(async move {
            if to.is_subset(from) {
                self.check_model().await?;
            } else if let Err(error) = self.flush().await {
                tracing::warn!(%error, "state that cannot be written stays in RAM during the release");
            }
            self.worker().link.call(Call::Keep(memory)).next().await?;
            trim_heap();
            Ok(())
        })
    }

    fn sample(&self, greedy: bool) -> BoxFuture<'_, Result<Vec<Token>>> {
        Box::pin(async move {
            let worker = self.worker();
            let lease = worker.slots.reserve().await.take(|_| false);
            worker.sample(lease, if greedy { 0.0 } else { 1.0 }, SAMPLE_TOKENS).await
        })
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { self.worker().link.stop().await })
    }
}
