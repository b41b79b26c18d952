//! SGLang as the worker under our conversations.

use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::backend::{Sglang, unanswered};
use super::model::study;
use super::process::Process;
use crate::config::Config;
use crate::domain::{Digest, Owner, Result, Tenant, Token};
use crate::service::ModelInfo;
use crate::service::tokenizer::Tokenizer;
use crate::sys::random_bytes;
use crate::worker::Workshop;

/// How many states may be on their way in, and how many out. Each is whole in memory meanwhile.
const MOVES: usize = 4;

pub struct SglangWorker {
    pub model: Arc<ModelInfo>,
    pub workshop: Arc<Workshop>,
    pub puts: Semaphore,
    pub takes: Arc<Semaphore>,
    sglang: Arc<Sglang>,
    /// Keeps a caller from working out another's salt, and sending it as its own.
    secret: [u8; 32],
}

impl SglangWorker {
    /// Nothing, unless the plug-in has described the model.
    pub(super) fn new(sglang: Arc<Sglang>, config: &Config) -> Option<Self> {
        let process = sglang.process();
        let (model, workshop) = study(config, &process, process.findings.model.as_ref()?);
        Some(Self {
            model: model.into(),
            workshop,
            puts: Semaphore::new(MOVES),
            takes: Semaphore::new(MOVES).into(),
            sglang,
            secret: random_bytes(),
        })
    }

    pub fn process(&self) -> Arc<Process> {
        self.sglang.process()
    }

    pub fn keeps_state(&self) -> bool {
        self.process().findings.state.is_some()
    }

    /// The part of SGLang's cache that a request uses. An imported state could hold anything, so it
    /// is `confined` to a part of its owner's.
    pub fn salt(
        &self,
        tenant: &Tenant,
        asked: Option<Digest>,
        confined: Option<&Owner>,
    ) -> Option<String> {
        let scope = (tenant, asked, confined);
        let is_common = scope == (&Tenant::default(), None, None);
        let salt = blake3::keyed_hash(&self.secret, format!("{scope:?}").as_bytes());
        (!is_common).then(|| salt.to_hex().to_string())
    }

    async fn translate<T: DeserializeOwned>(&self, path: &'static str, body: Value) -> Result<T> {
        let process = self.process();
        let sending = process.link.send(path, Some(body.to_string().into()));
        let answer = async { sending.await?.error_for_status()?.json().await };
        answer.await.map_err(unanswered)
    }
}

#[async_trait]
impl Tokenizer for SglangWorker {
    async fn tokenize(&self, text: String, add_special: bool) -> Result<Vec<Token>> {
        #[derive(Deserialize)]
        struct Tokenized {
            tokens: Vec<Token>,
        }

        let body = json!({"prompt": text, "add_special_tokens": add_special});
        let Tokenized { tokens } = self.translate("/tokenize", body).await?;
        // A tokenizer may have tokens that its model lacks.
        self.model.vocabulary.check(&tokens).map(|()| tokens)
    }

    async fn detokenize(&self, tokens: Vec<Token>, skip_special: bool) -> Result<String> {
        #[derive(Deserialize)]
        struct Detokenized {
            text: String,
        }

        let body = json!({"tokens": tokens, "skip_special_tokens": skip_special});
        self.translate("/detokenize", body).await.map(|Detokenized { text }| text)
    }
}
