//! Requests that SGLang answers. They are admitted, counted and aborted as our own are.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reqwest::Response;

use super::control::{Admitted, Control};
use super::sglang::{Sglang, unanswered};
use crate::config::{Config, SglangConfig};
use crate::domain::{ErrorKind, Result};
use crate::supervisor::sglang::{Launch, Model};
use crate::telemetry::{Gauges, Metrics};

/// A scrape should show our own figures even while SGLang is stuck.
const SCRAPE_DEADLINE: Duration = Duration::from_secs(2);
const END_OF_METRICS: &str = "# EOF\n";

#[derive(Clone)]
pub struct Relay {
    sglang: Arc<Sglang>,
    pub(super) control: Control,
    pub(super) metrics: Arc<Metrics>,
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

async fn unless_aborted<T>(
    admitted: Option<&Admitted>,
    work: impl Future<Output = reqwest::Result<T>>,
) -> Result<T> {
    let outcome = match admitted {
        Some(admitted) => admitted.abort.run_until_cancelled(work).await,
        None => Some(work.await),
    };
    let aborted = || {
        ErrorKind::Unavailable
            .because("a pause, a release or a shutdown aborted the request; send it again")
    };
    outcome.ok_or_else(aborted)?.map_err(unanswered)
}

impl Relay {
    pub async fn start(
        config: &Config,
        asked: &SglangConfig,
        instance_id: String,
    ) -> anyhow::Result<Self> {
        let sglang = Arc::new(Sglang::start(Launch::new(config, asked)).await?);
        let metrics = Arc::new(Metrics::new());
        Ok(Self {
            control: Control::start(sglang.clone(), instance_id, config.drain, metrics.clone()),
            capacity: config.engine.slots as usize + config.service.max_queued,
            sglang,
            metrics,
        })
    }

    /// For a request that may reach the model or its memory.
    pub async fn run(&self, path: &'static str, body: Option<Vec<u8>>) -> Result<Relayed> {
        self.send(Some(self.control.admit(self.capacity)?), path, body).await
    }

    /// For one that SGLang's front end answers by itself, even while paused or released.
    pub async fn look_up(&self, path: &'static str, body: Option<Vec<u8>>) -> Result<Relayed> {
        self.send(None, path, body).await
    }

    async fn send(
        &self,
        admitted: Option<Admitted>,
        path: &'static str,
        body: Option<Vec<u8>>,
    ) -> Result<Relayed> {
        let request = self.sglang.process().link.request(path, body);
        Ok(Relayed { response: unless_aborted(admitted.as_ref(), request.send()).await?, admitted })
    }

    pub(super) fn model(&self) -> Model {
        self.sglang.process().model.clone()
    }

    pub(super) async fn flush_cache(&self) -> Result<()> {
        self.sglang.flush().await
    }

    pub(super) async fn health_generate(&self) -> Result<()> {
        let (admitted, process) = (self.control.admit(usize::MAX)?, self.sglang.process());
        unless_aborted(Some(&admitted), process.link.call("/health_generate", None)).await.map(drop)
    }

    /// Ours, and then SGLang's if it keeps any: nobody else can reach them.
    pub(super) async fn metrics_text(&self) -> String {
        let mut page = self.metrics.encode(Gauges {
            ready: self.control.ready().is_ok(),
            running: self.control.in_flight() as u64,
            ..Gauges::default()
        });
        let process = self.sglang.process();
        let scrape = async { process.link.call("/metrics", None).await?.text().await };
        if process.report.enable_metrics
            && let Ok(Ok(theirs)) = tokio::time::timeout(SCRAPE_DEADLINE, scrape).await
        {
            page.insert_str(page.len() - END_OF_METRICS.len(), &theirs);
        }
        page
    }
}
