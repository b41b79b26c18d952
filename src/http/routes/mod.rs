//! One file for each resource. A handler only turns a request into a service call, and the result
//! into a reply.

pub mod chat;
pub mod completions;
pub mod conversations;
pub mod docs;
pub mod embeddings;
pub mod encode;
pub mod generate;
pub mod health;
pub mod info;
pub mod lifecycle;
pub mod responses;
pub mod restore;
pub mod snapshots;
pub mod storage;
pub mod tokenize;
pub mod transfer;

use std::sync::Arc;

use axum::extract::FromRef;
use bytes::Bytes;
use serde_json::{Map, Value};

use super::error::ApiResult;
use crate::domain::Timestamp;
use crate::prompt::Fragment;
use crate::service::{AnyWorker, Completion, GenerateRequest, Service};

#[derive(Clone)]
pub struct App {
    pub worker: AnyWorker,
    pub settings: Arc<Map<String, Value>>,
    pub spec: Bytes,
    pub started: Timestamp,
}

impl FromRef<App> for AnyWorker {
    fn from_ref(app: &App) -> Self {
        app.worker.clone()
    }
}

async fn complete(service: &Service, request: GenerateRequest) -> ApiResult<Completion> {
    Ok(service.generate(request).await?.completion().await?)
}

/// The text of a step whose prompt was not a chat.
fn plain_text(fragments: Vec<Fragment>) -> String {
    let content = |fragment| if let Fragment::Content(text) = fragment { Some(text) } else { None };
    fragments.into_iter().filter_map(content).collect()
}
