//! Requests that SGLang answers. They are admitted, counted and aborted as our own are.

use std::sync::Arc;

use bytes::Bytes;
use reqwest::Response;

use super::backend::{Sglang, unless_aborted};
use super::launch::Launch;
use crate::config::{Config, SglangConfig};
use crate::domain::Result;
use crate::service::lifecycle::{Admitted, Control};

#[derive(Clone)]
pub struct Relay {
    pub control: Control,
    sglang: Arc<Sglang>,
    /// Requests that may be running or queued.
    capacity: usize,
}

/// SGLang's reply, with its body still to come. Dropping it disconnects, which SGLang notices.
pub struct Relayed {
    pub response: Response,
    admitted: Option<Admitted>,
}

impl Relayed {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        unless_aborted(self.admitted.as_ref(), self.response.chunk()).await
    }

    /// Waits for something else, such as a slow client, that must not hold up an abort.
    pub async fn meanwhile<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        unless_aborted(self.admitted.as_ref(), async { Ok(wait.await) }).await
    }
}

impl Relay {
    pub async fn start(
        config: &Config,
        asked: &SglangConfig,
        instance_id: String,
    ) -> anyhow::Result<Self> {
        let sglang = Arc::new(Sglang::start(Launch::new(config, asked)).await?);
        let capacity = config.engine.slots as usize + config.service.max_queued;
        Ok(Self { control: Control::start(sglang.clone(), config, instance_id), sglang, capacity })
    }

    /// A request that `needs_model` is admitted first. SGLang's front end answers any other by
    /// itself, even while paused or released.
    pub async fn send(
        &self,
        path: &'static str,
        body: Option<Vec<u8>>,
        needs_model: bool,
    ) -> Result<Relayed> {
        let admitted = needs_model.then(|| self.control.admit(self.capacity)).transpose()?;
        let request = self.sglang.process().link.request(path, body);
        Ok(Relayed { response: unless_aborted(admitted.as_ref(), request.send()).await?, admitted })
    }
}
