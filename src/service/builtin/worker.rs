//! One worker process. Its slots die with it.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use tokio::sync::Mutex;

use super::blanks::Blanks;
use super::memory::SlotMemory;
use super::slots::{Demand, Lease, Slots};
use crate::domain::{Picture, Result, Stretch, Tenant, Token};
use crate::protocol::{
    Arrange, Call, CallId, Decoding, Detokenize, Encode, Goal, Guide, Job, JobEvent, Origin, Ready,
    Sampled, Signal, Start, Tokenize,
};
use crate::service::lifecycle::{SAMPLE_PROMPT, SAMPLE_TOKENS};
use crate::service::room::Place;
use crate::service::tokenizer::Tokenizer;
use crate::service::{blocking, joined};
use crate::store::TenantStore;
use crate::supervisor::Link;
use crate::sys::{SharedMemory, random_bytes};

/// Bytes or tokens that occupy a tokenizer's thread for longer than a forward pass or so.
const LONG_TEXT: usize = 64 << 10;

pub struct Worker {
    pub link: Link,
    pub slots: Arc<Slots>,
    pub blanks: Arc<Blanks>,
    long_text: Arc<Mutex<()>>,
    /// A picture's pixels can take hundreds of megabytes, so each process has those of one at a time.
    decoding: Arc<Mutex<()>>,
    encoding: Arc<Mutex<()>>,
    /// Held by the request whose guides are being built.
    guiding: parking_lot::Mutex<HashMap<Tenant, Arc<Mutex<()>>>>,
}

/// What the worker has built for a reply. It keeps that until a job takes it, or this is dropped.
pub struct Guided {
    pub id: CallId,
    link: Link,
}

impl Drop for Guided {
    fn drop(&mut self) {
        self.link.signal(Signal::Forget(self.id));
    }
}

/// Stops an `Encode` call when it is dropped.
struct Encoder {
    id: CallId,
    link: Link,
}

impl Drop for Encoder {
    fn drop(&mut self) {
        self.link.signal(Signal::Abandon(self.id));
    }
}

impl Worker {
    pub fn new(link: Link, memory: &SharedMemory, ready: &Ready) -> anyhow::Result<Arc<Self>> {
        let blanks = Blanks::new(&ready.footprint);
        let memory = SlotMemory::map(memory, ready, &blanks).context("cannot map shared memory")?;
        let slots = Slots::new(link.clone(), memory, ready.footprint, ready.sizes.budget);
        Ok(Arc::new(Self {
            link,
            slots,
            blanks,
            long_text: Arc::default(),
            decoding: Arc::default(),
            encoding: Arc::default(),
            guiding: Default::default(),
        }))
    }

    /// Empties the idle slots whose state the store no longer has. This blocks.
    pub fn forget_deleted(&self, tenant: &Tenant, store: &TenantStore) {
        let mut gone = self.slots.residents(tenant);
        gone.retain(|state| store.pin(state.id).is_err());
        self.slots
            .forget(|it| it.tenant == *tenant && gone.iter().any(|state| state.id == it.state.id));
    }

    /// Long texts go one at a time, so the worker has a thread free for short ones, and those whose
    /// callers leave while they wait never reach it.
    async fn translate<C: Call>(&self, length: usize, call: C) -> Result<C::Reply> {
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

    /// Fails if the picture's file is broken.
    pub async fn check_picture(&self, picture: Picture) -> Result<()> {
        let alone = self.decoding.clone().lock_owned().await;
        blocking(move || {
            let _alone = alone;
            picture.pixels().map(drop)
        })
        .await
    }

    /// A caller that leaves stops the encoder, and holds its turn until that has stopped.
    pub async fn encode(&self, picture: &Picture) -> Result<Vec<u8>> {
        let alone = self.encoding.clone().lock_owned().await;
        let mut replies = self.link.call(Encode { file: picture.file.to_vec().into() });
        let _encoder = Encoder { id: replies.id, link: self.link.clone() };
        joined(tokio::spawn(async move {
            let _alone = alone;
            replies.next().await.map(|encoding| encoding.into_vec())
        }))
        .await
    }

    /// A tenant's guides are built one at a time, so it waits only for its own. A caller that leaves
    /// holds its `place` and its turn until the worker is done.
    pub async fn guide(
        &self,
        tenant: &Tenant,
        guide: Guide,
        place: Place,
    ) -> Result<(Guided, Place)> {
        let turn = {
            let mut tenants = self.guiding.lock();
            tenants.retain(|_, turn| Arc::strong_count(turn) > 1);
            tenants.entry(tenant.clone()).or_default().clone()
        };
        let alone = turn.lock_owned().await;
        let mut replies = self.link.call(guide);
        let guided = Guided { id: replies.id, link: self.link.clone() };
        joined(tokio::spawn(async move {
            let _alone = alone;
            replies.next().await.map(|()| (guided, place))
        }))
        .await
    }

    /// Generates from a fixed prompt, without the store, and gives the likeliest first tokens: one
    /// pass then says as much of the model as a greedy reply would. The caller must not cancel it.
    pub async fn sample(&self, mut lease: Lease, count: u32) -> Result<Vec<Token>> {
        let tokens = self.tokenize(SAMPLE_PROMPT.to_owned(), true).await?;
        let prompt_tokens = tokens.len();
        let goal = Goal::Generate(Box::new(Decoding {
            max_tokens: count,
            logprobs: Some(SAMPLE_TOKENS),
            seed: u64::from_le_bytes(random_bytes()),
            ignore_eos: true,
            ..Decoding::default()
        }));
        let allowed = prompt_tokens as u32 + count;
        lease.begin(Demand::exactly(allowed));
        let start = Start { slot: lease.index, at: 0, from: Origin::Slot };
        let job = Job { start, tokens, checkpoints: Vec::new(), goal, allowed, capture: false };
        let (mut events, mut likeliest) = (self.link.call(job), None);
        loop {
            match events.next().await? {
                JobEvent::Sampled(Sampled { logprob, .. }) => likeliest = likeliest.or(logprob),
                JobEvent::Finished(_) => break,
                _ => {}
            }
        }
        Ok(likeliest.into_iter().flat_map(|it| it.top).map(|(token, _)| token).collect())
    }
}

#[async_trait]
impl Tokenizer for Worker {
    async fn tokenize(&self, text: String, add_special: bool) -> Result<Vec<Token>> {
        self.translate(text.len(), Tokenize { text, add_special }).await
    }

    async fn detokenize(&self, tokens: Vec<Token>, skip_special: bool) -> Result<String> {
        self.translate(tokens.len(), Detokenize { tokens, skip_special }).await
    }

    async fn arrange(&self, &Picture { width, height, .. }: &Picture) -> Result<Vec<Stretch>> {
        self.link.call(Arrange { width, height }).next().await
    }
}
