//! One worker process. Its slots die with it.

use std::sync::Arc;

use tokio::sync::Mutex;

use super::slots::{Lease, Resident, Slots};
use crate::domain::{Result, Sampling, Tenant, Token};
use crate::protocol::{
    Call, Decoding, Detokenize, Goal, Job, JobEvent, Origin, Signal, Start, Tokenize,
};
use crate::service::joined;
use crate::service::lifecycle::SAMPLE_PROMPT;
use crate::store::TenantStore;
use crate::supervisor::Link;
use crate::sys::{Window, random_bytes};

/// Bytes or tokens that occupy a tokenizer's thread for longer than a forward pass or so.
const LONG_TEXT: usize = 64 << 10;

pub struct Worker {
    pub link: Link,
    pub slots: Arc<Slots>,
    long_text: Arc<Mutex<()>>,
}

impl Worker {
    pub fn new(link: Link, lanes: Vec<Window>) -> Arc<Self> {
        Arc::new(Self { link, slots: Slots::new(lanes), long_text: Arc::default() })
    }

    /// Empties the idle slots whose state is `gone`, here and in the engine.
    pub fn forget(&self, gone: impl Fn(&Resident) -> bool) {
        self.slots.forget(gone, |slot| self.link.signal(Signal::Clear(slot)));
    }

    /// Empties the idle slots whose state the store no longer has. This blocks.
    pub fn forget_deleted(&self, tenant: &Tenant, store: &TenantStore) {
        let mut gone = self.slots.residents(tenant);
        gone.retain(|state| store.pin(state.id).is_err());
        self.forget(|it| it.tenant == *tenant && gone.iter().any(|state| state.id == it.state.id));
    }

    pub async fn tokenize(&self, text: String, add_special: bool) -> Result<Vec<Token>> {
        self.translate(text.len(), Tokenize { text, add_special }).await
    }

    pub async fn detokenize(&self, tokens: Vec<Token>, skip_special: bool) -> Result<String> {
        self.translate(tokens.len(), Detokenize { tokens, skip_special }).await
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

    /// Generates from a fixed prompt, without the store. The caller must not cancel it.
    pub async fn sample(&self, mut lease: Lease, greedy: bool, count: u32) -> Result<Vec<Token>> {
        let tokens = self.tokenize(SAMPLE_PROMPT.to_owned(), true).await?;
        let prompt_tokens = tokens.len();
        let goal = Goal::Generate(Box::new(Decoding {
            max_tokens: count,
            sampling: Sampling { temperature: f32::from(!greedy), ..Sampling::default() },
            seed: u64::from_le_bytes(random_bytes()),
            ignore_eos: true,
            ..Decoding::default()
        }));
        lease.resident = None;
        let start = Start { slot: lease.index, at: 0, from: Origin::Slot };
        let job = Job { start, tokens, checkpoints: Vec::new(), goal, capture: false };
        let mut events = self.link.call(job);
        loop {
            if let JobEvent::Finished(mut finish) = events.next().await? {
                return Ok(finish.progress.tokens.split_off(prompt_tokens));
            }
        }
    }
}
