//! Requests that SGLang answers. They are admitted, counted and aborted as our own are.

use std::sync::Arc;

use bytes::Bytes;
use reqwest::Response;

use super::backend::{Sglang, unless_aborted};
use super::launch::Launch;
use super::worker::SglangWorker;
use crate::config::{Config, SglangConfig};
use crate::domain::{Result, Tenant};
use crate::service::Service;
use crate::service::any_worker::AnyWorker;
use crate::service::lifecycle::{Admitted, Control};
use crate::service::reply_memory::ReplyBudget;
use crate::service::turn::Queue;

/// What the replies of all conversations may take together.
const REPLY_BUDGET: u64 = 1 << 30;

#[derive(Clone)]
pub struct Relay {
    pub control: Control,
    /// Absent where conversations cannot stand on this worker.
    pub service: Option<Service>,
    /// A request that names no conversation may yet be saved.
    pub single_user: bool,
    pub has_tenants: bool,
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
        let control = Control::start(sglang.clone(), config, instance_id);
        let service = SglangWorker::new(sglang.clone(), config).map(|worker| {
            let worker = AnyWorker::Sglang(worker.into());
            let replies = ReplyBudget::new(REPLY_BUDGET);
            Service::over(worker, control.clone(), config, replies, Queue::default())
        });
        let single_user = config.service.single_user;
        Ok(Self { control, service, single_user, has_tenants: asked.has_tenants, sglang, capacity })
    }

    /// The `cache_salt` with which a tenant's request is passed on.
    pub fn salt(&self, tenant: &Tenant, asked: Option<&str>) -> Option<String> {
        let AnyWorker::Sglang(worker) = &self.service.as_ref()?.worker else { return None };
        worker.salt(tenant, asked.map(|salt| blake3::hash(salt.as_bytes()).into()), None)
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
        let process = self.sglang.process();
        let sending = process.link.send(path, body);
        Ok(Relayed { response: unless_aborted(admitted.as_ref(), sending).await?, admitted })
    }
}
