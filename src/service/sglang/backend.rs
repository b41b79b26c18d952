//! SGLang behind the `Backend` trait.
//!
//! SGLang dies of a release while it is busy and of a resume of what it holds, and hangs on an
//! abort while it is frozen. So its state is mirrored here, it is asked only for legal steps, and a
//! step whose outcome is unknown ends the process, which the lifecycle then replaces.
//!
//! Its `/checkpoint` routes take the same steps, but cannot release the weights, and are missing
//! before version 1.0.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::RwLock;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::launch::Launch;
use super::plugin::Findings;
use super::process::Process;
use crate::domain::{Error, ErrorKind, Result, Token};
use crate::service::lifecycle::{
    Admission, Admitted, Backend, Keeps, MemoryTag, PauseMode, SAMPLE_PROMPT, SAMPLE_TOKENS, Tags,
    WorkerFacts,
};
use crate::telemetry::{Gauges, Metrics};

/// How long SGLang's scheduler may take to drop the requests that it was told to abort.
const IDLE_DEADLINE: Duration = Duration::from_secs(60);
/// SGLang is busy for a moment after its last reply.
const LAST_PASS: Duration = Duration::from_millis(500);
const IDLE_POLL: Duration = Duration::from_millis(50);
/// A scrape should show our own figures even while SGLang is stuck.
const SCRAPE_DEADLINE: Duration = Duration::from_secs(2);
const END_OF_METRICS: &str = "# EOF\n";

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

    /// The flush doubles as the one exact test of the idleness that a release asserts.
    async fn flush_if_idle(&self) -> Result<bool> {
        match self.process().link.call("/flush_cache", Some(json!({}))).await {
            Ok(_) => Ok(true),
            Err(error) if error.is_status() => Ok(false),
            Err(error) => Err(unanswered(error)),
        }
    }

    async fn flush_within(&self, patience: Duration) -> Result<bool> {
        let start = Instant::now();
        while !self.flush_if_idle().await? {
            if start.elapsed() > patience {
                return Ok(false);
            }
            tokio::time::sleep(IDLE_POLL).await;
        }
        Ok(true)
    }

    async fn call_or_kill(&self, path: &'static str, body: Value) -> Result<()> {
        let process = self.process();
        let Err(error) = process.link.call(path, Some(body)).await else { return Ok(()) };
        process.tree.kill().await;
        Err(ErrorKind::Unavailable.because(format!(
            "SGLang's {path} failed ({}), so it is being restarted; its log has the cause",
            error.without_url()
        )))
    }

    async fn pause(&self, mirror: &mut Mirror, mode: Option<PauseMode>) -> Result<()> {
        if mirror.paused == mode {
            return Ok(());
        }
        // A paused scheduler never ends the requests that an abort waits for.
        if mirror.paused.is_some() && matches!(mode, None | Some(PauseMode::Abort)) {
            self.call_or_kill("/continue_generation", json!({})).await?;
        }
        if let Some(mode) = mode {
            self.call_or_kill("/pause_generation", json!({"mode": mode})).await?;
        }
        mirror.paused = mode;
        Ok(())
    }

    /// Our count of requests is not enough: SGLang works on for seconds after a client has left.
    async fn quiesce(&self, mirror: &mut Mirror) -> Result<()> {
        self.pause(mirror, Some(PauseMode::Abort)).await?;
        if !self.flush_within(IDLE_DEADLINE).await? {
            self.pause(mirror, mirror.asked).await?;
            return Err(ErrorKind::Unavailable
                .because("SGLang did not fall idle, so nothing was released; retry"));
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
        self.call_or_kill("/release_memory_occupation", json!({"tags": tags})).await?;
        mirror.released = true;
        Ok(())
    }

    /// A resume is also how a restored pod wakes, so the settings are checked again.
    async fn resume(&self, mirror: &mut Mirror, tags: Tags, all_back: bool) -> Result<()> {
        let process = self.process();
        if process.shares_its_port() {
            process.tree.kill().await;
            return Err(ErrorKind::Unavailable.because(
                "another clone listens on SGLang's port; give each a network namespace of its own",
            ));
        }
        self.call_or_kill("/resume_memory_occupation", json!({"tags": tags})).await?;
        if !all_back {
            return Ok(());
        }
        if let Err(mismatch) = process.link.check(&self.launch).await {
            process.tree.kill().await;
            return Err(ErrorKind::Unavailable.because(format!("{mismatch:#}")));
        }
        mirror.released = false;
        self.pause(mirror, mirror.asked).await
    }
}

#[async_trait]
impl Backend for Sglang {
    fn facts(&self) -> WorkerFacts {
        let process = self.process();
        WorkerFacts {
            pid: Some(process.tree.pid),
            served_name: process.model.id.clone(),
            context_length: process.model.max_model_len,
            cpu_features: Vec::new(),
            keeps: match &process.findings {
                Findings { model: None, obstacle, .. } => Keeps::Nothing(obstacle.clone()),
                Findings { state: None, obstacle, .. } => Keeps::Messages(obstacle.clone()),
                _ => Keeps::State,
            },
            batch_variance: Some("an SGLang worker".into()),
            sees: false,
            speculates: false,
            device: None,
            memory_saver: process.report.enable_memory_saver,
            forward_pass_metrics: process.report.enable_forward_pass_metrics,
            // As in Dynamo, the weights go into the image, unless its memory service has them.
            capture_tags: if self.launch.asked.gms {
                &MemoryTag::ALL
            } else {
                &[MemoryTag::KvCache]
            },
        }
    }

    async fn died(&self) -> Error {
        let ending = self.process().tree.ended().await;
        ErrorKind::Unavailable.because(format!("SGLang died ({})", ending.status))
    }

    async fn restart(&self) -> anyhow::Result<()> {
        self.process().tree.kill().await;
        let process = Process::spawn(&self.launch).await?;
        // States are stamped with what the first one found.
        let first = self.process();
        if first.findings.model.is_some() && process.findings != first.findings {
            process.tree.kill().await;
            anyhow::bail!(
                "SGLang came back with another model or cache; put the original back, or restart \
                 the server to use the new one"
            );
        }
        *self.mirror.lock().await = Mirror::default();
        *self.process.write() = Arc::new(process);
        Ok(())
    }

    async fn set_paused(&self, mode: Option<PauseMode>) -> Result<()> {
        let mut mirror = self.mirror.lock().await;
        mirror.asked = mode;
        if mirror.released { Ok(()) } else { self.pause(&mut mirror, mode).await }
    }

    async fn set_released(&self, from: &Tags, to: &Tags) -> Result<()> {
        let mut mirror = self.mirror.lock().await;
        if to.is_subset(from) {
            self.resume(&mut mirror, from - to, to.is_empty()).await
        } else {
            self.release(&mut mirror, to - from).await
        }
    }

    async fn flush_cache(&self) -> Result<()> {
        let mirror = self.mirror.lock().await;
        if mirror.released || self.flush_within(LAST_PASS).await? {
            return Ok(());
        }
        Err(ErrorKind::Conflict
            .because("SGLang empties its cache only while no request runs; retry when it is idle"))
    }

    async fn sample(&self, greedy: bool) -> Result<Vec<Token>> {
        #[derive(Deserialize)]
        struct Generated {
            output_ids: Vec<Token>,
        }

        let sampling = json!({
            "max_new_tokens": SAMPLE_TOKENS, "temperature": u8::from(!greedy), "ignore_eos": true,
        });
        let request = json!({"text": SAMPLE_PROMPT, "sampling_params": sampling});
        // A cached prefix rounds differently, and samples are compared.
        self.flush_if_idle().await?;
        match self.process().link.ask("/generate", Some(request)).await {
            Ok(Generated { output_ids }) => Ok(output_ids),
            Err(error) => Err(ErrorKind::Unavailable.because(format!("{error:#}"))),
        }
    }

    async fn health_generate(&self, admission: &Admission) -> Result<()> {
        let (admitted, process) = (admission.admit(usize::MAX)?, self.process());
        unless_aborted(Some(&admitted), process.link.call("/health_generate", None)).await.map(drop)
    }

    /// Our metrics, and then SGLang's if it has any: nobody else can reach them.
    async fn metrics_text(&self, metrics: &Metrics, gauges: Gauges) -> String {
        let (mut page, process) = (metrics.encode(gauges), self.process());
        let scrape = async { process.link.call("/metrics", None).await?.text().await };
        if process.report.enable_metrics
            && let Ok(Ok(theirs)) = tokio::time::timeout(SCRAPE_DEADLINE, scrape).await
        {
            page.insert_str(page.len() - END_OF_METRICS.len(), &theirs);
        }
        page
    }

    async fn stop(&self) {
        self.process().tree.stop().await;
    }
}

pub async fn unless_aborted<T>(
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

pub fn unanswered(error: reqwest::Error) -> Error {
    ErrorKind::Unavailable.because(format!(
        "SGLang did not answer ({}); if it died it is being restarted, so send the request again",
        error.without_url()
    ))
}
