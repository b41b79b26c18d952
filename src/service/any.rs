//! What the server does alike, whichever worker runs the model.

use std::sync::Arc;

use super::{Control, Relay, Service};
use crate::domain::Result;
use crate::telemetry::Metrics;

#[derive(Clone)]
pub enum AnyWorker {
    Builtin(Service),
    Sglang(Relay),
}

impl AnyWorker {
    /// Only this one has a store of ours.
    pub fn builtin(&self) -> Option<&Service> {
        match self {
            Self::Builtin(service) => Some(service),
            Self::Sglang(_) => None,
        }
    }

    pub fn control(&self) -> &Control {
        match self {
            Self::Builtin(service) => service.control(),
            Self::Sglang(relay) => &relay.control,
        }
    }

    pub fn metrics(&self) -> Arc<Metrics> {
        match self {
            Self::Builtin(service) => service.metrics(),
            Self::Sglang(relay) => relay.metrics.clone(),
        }
    }

    pub fn served_name(&self) -> String {
        match self {
            Self::Builtin(service) => service.model().served_name.clone(),
            Self::Sglang(relay) => relay.model().id,
        }
    }

    pub fn context_length(&self) -> u32 {
        match self {
            Self::Builtin(service) => service.model().context_length,
            Self::Sglang(relay) => relay.model().max_model_len,
        }
    }

    pub async fn metrics_text(&self) -> String {
        match self {
            Self::Builtin(service) => service.metrics_text(),
            Self::Sglang(relay) => relay.metrics_text().await,
        }
    }

    pub async fn health_generate(&self) -> Result<()> {
        match self {
            Self::Builtin(service) => service.health_generate().await,
            Self::Sglang(relay) => relay.health_generate().await,
        }
    }

    pub async fn flush_cache(&self) -> Result<()> {
        match self {
            Self::Builtin(service) => service.flush_cache().await,
            Self::Sglang(relay) => relay.flush_cache().await,
        }
    }
}
