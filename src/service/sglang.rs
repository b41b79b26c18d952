//! SGLang as the lifecycle sees it.
//!
//! SGLang dies of a release while it is busy and of a resume of what it holds, and hangs on an
//! abort while it is frozen. So its state is mirrored here, it is asked only for legal steps, and a
//! step whose outcome is unknown ends the process, which the lifecycle then replaces.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::control::{Backend, SAMPLE_PROMPT, SAMPLE_TOKENS, WorkerFacts};
use super::lifecycle::{MemoryTag, PauseMode, Tags};
use crate::domain::{Error, ErrorKind, Result, Token};
use crate::supervisor::sglang::{Launch, Process};

/// For its scheduler to drop the requests that it was told to abort.
const IDLE_DEADLINE: Duration = Duration::from_secs(60);
const IDLE_POLL: Duration = Duration::from_millis(50);

pub struct Sglang {
    launch: Launch,
    process: RwLock<Arc<Process>>,
    mirror: Mutex<Mirror>,
}

#[derive(Default)]
struct Mirror {
    /// What the lifecycle asked for. SGLang is also kept paused while memory is released.
    asked: Option<PauseMode>,
    paused: Option<PauseMode>,
    released: bool,
}

impl Sglang {
    pub async fn start(launch: Launch) -> anyhow::Result<Self> {
        let process = RwLock::new(Arc::new(Process::spawn(&launch).await?));
        Ok(Self { launch, process, mirror: Mutex::default() })
    }

    pub fn process(&self) -> Arc<Process> {
        self.process.read().clone()
    }

    pub async fn flush(&self) -> Result<()> {
        let mirror = self.mirror.lock().await;
        if mirror.released || self.flush_if_idle().await? {
            return Ok(());
        }
        Err(ErrorKind::Conflict
            .because("SGLang empties its cache only while no request runs; retry when it is idle"))
    }

    /// The flush doubles as the one exact test of the idleness that a release asserts.
    async fn flush_if_idle(&self) -> Result<bool> {
        match self.process().link.call("/flush_cache", Some(json!({}))).await {
            Ok(_) => Ok(true),
            Err(error) if error.is_status() => Ok(false),
            Err(error) => Err(unanswered(error)),
        }
    }

    async fn step(&self, path: &'static str, body: Value) -> Result<()> {
        let process = self.process();
        let Err(error) = process.link.call(path, Some(body)).await else { return Ok(()) };
        process.tree.kill().await;
        Err(ErrorKind::Unavailable.because(format!(
            "SGLang's {path} failed ({}), so it is being restarted; its log has the cause",
            error.without_url()
        )))
    }

    async fn hold(&self, mirror: &mut Mirror, mode: Option<PauseMode>) -> Result<()> {
        if mirror.paused == mode {
            return Ok(());
        }
        // A paused scheduler never ends the requests that an abort waits for.
        if mirror.paused.is_some() && matches!(mode, None | Some(PauseMode::Abort)) {
            self.step("/continue_generation", json!({})).await?;
        }
        if let Some(mode) = mode {
            self.step("/pause_generation", json!({"mode": mode})).await?;
        }
        mirror.paused = mode;
        Ok(())
    }

    /// Our count of requests is not enough: SGLang works on for seconds after a client has left.
    async fn quiesce(&self, mirror: &mut Mirror) -> Result<()> {
        self.hold(mirror, Some(PauseMode::Abort)).await?;
        let start = Instant::now();
        while !self.flush_if_idle().await? {
            if start.elapsed() > IDLE_DEADLINE {
                self.hold(mirror, mirror.asked).await?;
                return Err(ErrorKind::Unavailable
                    .because("SGLang did not fall idle, so nothing was released; retry"));
            }
            tokio::time::sleep(IDLE_POLL).await;
        }
        Ok(())
    }

    async fn release(&self, mirror: &mut Mirror, tags: Tags) -> Result<()> {
        if tags.contains(&MemoryTag::Weights) && !self.process().report.owns_weights() {
            return Err(ErrorKind::Unsupported
                .because("SGLang's weight cache holds the weights; release the other tags"));
        }
        if !mirror.released {
            self.quiesce(mirror).await?;
        }
        self.step("/release_memory_occupation", json!({"tags": tags})).await?;
        mirror.released = true;
        Ok(())
    }

    /// A resume is also how a restored pod wakes, so the settings are checked again.
    async fn resume(&self, mirror: &mut Mirror, tags: Tags, all_back: bool) -> Result<()> {
        self.step("/resume_memory_occupation", json!({"tags": tags})).await?;
        if !all_back {
            return Ok(());
        }
        let process = self.process();
        if let Err(mismatch) = process.link.check(&self.launch).await {
            process.tree.kill().await;
            return Err(ErrorKind::Unavailable.because(format!("{mismatch:#}")));
        }
        mirror.released = false;
        self.hold(mirror, mirror.asked).await
    }
}

impl Backend for Sglang {
    fn facts(&self) -> WorkerFacts {
        let process = self.process();
        WorkerFacts {
            pid: Some(process.tree.pid),
            cpu_features: Vec::new(),
            memory_saver: process.report.enable_memory_saver,
            forward_pass_metrics: process.report.enable_forward_pass_metrics,
        }
    }

    /// As Dynamo does: the weights go into the image, unless its memory service has them.
    fn capture_tags(&self) -> &'static [MemoryTag] {
        if self.launch.gms() { &MemoryTag::ALL } else { &[MemoryTag::KvCache] }
    }

    fn died(&self) -> BoxFuture<'_, Error> {
        Box::pin(async {
            let ending = self.process().tree.ended().await;
            ErrorKind::Unavailable.because(format!("SGLang died ({})", ending.status))
        })
    }

    fn restart(&self) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async {
            self.process().tree.kill().await;
            let process = Process::spawn(&self.launch).await?;
            *self.mirror.lock().await = Mirror::default();
            *self.process.write() = Arc::new(process);
            Ok(())
        })
    }

    fn set_paused(&self, mode: Option<PauseMode>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut mirror = self.mirror.lock().await;
            mirror.asked = mode;
            if mirror.released { Ok(()) } else { self.hold(&mut mirror, mode).await }
        })
    }

    fn set_released<'a>(&'a self, from: &'a Tags, to: &'a Tags) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let mut mirror = self.mirror.lock().await;
            if to.is_subset(from) {
                self.resume(&mut mirror, from - to, to.is_empty()).await
            } else {
                self.release(&mut mirror, to - from).await
            }
        })
    }

    fn sample(&self, greedy: bool) -> BoxFuture<'_, Result<Vec<Token>>> {
        #[derive(Deserialize)]
        struct Generated {
            output_ids: Vec<Token>,
        }

        let sampling = json!({
            "max_new_tokens": SAMPLE_TOKENS, "temperature": u8::from(!greedy), "ignore_eos": true,
        });
        let request = json!({"text": SAMPLE_PROMPT, "sampling_params": sampling});
        Box::pin(async move {
            // A cached prefix rounds differently, and samples are compared.
            self.flush_if_idle().await?;
            match self.process().link.ask("/generate", Some(request)).await {
                Ok(Generated { output_ids }) => Ok(output_ids),
                Err(error) => Err(ErrorKind::Unavailable.because(format!("{error:#}"))),
            }
        })
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { self.process().tree.stop().await })
    }
}

pub fn unanswered(error: reqwest::Error) -> Error {
    ErrorKind::Unavailable.because(format!(
        "SGLang did not answer ({}); if it died it is being restarted, so send the request again",
        error.without_url()
    ))
}
