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

use axum::extract::{FromRef, FromRequest, Request};
use bytes::Bytes;
use serde_json::{Map, Value};

use super::body::{Call, FromFields};
use super::error::{ApiError, ApiResult};
use crate::domain::Timestamp;
use crate::prompt::Fragment;
use crate::service::{self, Completion, Control, GenerateRequest, Service, Snapshots};

#[derive(Clone)]
pub struct App {
    pub control: Control,
    pub settings: Arc<Map<String, Value>>,
    pub spec: Bytes,
    pub started: Timestamp,
}

impl FromRef<App> for Control {
    fn from_ref(app: &App) -> Self {
        app.control.clone()
    }
}

/// A request's fields, and the snapshots of the tenant for whom it runs.
pub struct SnapshotCall<T>(pub Snapshots, pub T);

impl<T: FromFields> FromRequest<Service> for SnapshotCall<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, service: &Service) -> ApiResult<Self> {
        let Call(caller, fields) = Call::from_request(request, service).await?;
        Ok(Self(Snapshots { service: service.clone(), tenant: caller.tenant }, fields))
    }
}

async fn complete(service: &Service, request: GenerateRequest) -> ApiResult<Completion> {
    Ok(service::generate(service, request).await?.completion().await?)
}

/// The text of a step whose prompt was not a chat.
fn plain_text(fragments: Vec<Fragment>) -> String {
    let content = |fragment| if let Fragment::Content(text) = fragment { Some(text) } else { None };
    fragments.into_iter().filter_map(content).collect()
}
