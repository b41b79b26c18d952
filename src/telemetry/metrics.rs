//! Prometheus metrics. Every label is a `&'static str` or a status code, so no caller's text can
//! become one and the number of series is bounded.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use super::prefill_speed::PrefillSpeed;
use crate::domain::{DraftCounts, ErrorKind, FinishReason, Tier, Usage};

const PREFIX: &str = "snapserve";

type Label = [(&'static str, &'static str); 1];
type Status = [(&'static str, u16); 1];
type Counters = Family<Label, Counter>;
type Histograms = Family<Label, Histogram, fn() -> Histogram>;

pub struct Metrics {
    pub prefill_speed: PrefillSpeed,
    /// The sum of `reused_tokens`, whose family cannot be read back.
    all_reused_tokens: AtomicU64,
    registry: Registry,
    responses: Family<(Label, Status), Counter>,
    finished: Counters,
    reused_tokens: Counters,
    computed_tokens: Counter,
    generated_tokens: Counter,
    drafted_tokens: Counter,
    accepted_tokens: Counter,
    hits: Counters,
    misses: Counters,
    first_token: Histogram,
    request: Histogram,
    save: Histogram,
    saved_bytes: Counter,
    restore: Histograms,
    restored_bytes: Counters,
    failures: Family<(Label, Label), Counter>,
    unhealthy_states: Counter,
    parked: Counter,
    worker_restarts: Counter,
}

/// Levels that their owners keep, read at the moment of a scrape.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauges {
    pub ready: bool,
    pub running: u64,
    pub queued: u64,
    pub usage: Usage,
}

/// From half a millisecond to four minutes.
fn latency() -> Histogram {
    Histogram::new(exponential_buckets(0.0005, 2.0, 20))
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn count<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    add(registry, name, help, M::default())
}

impl Metrics {
    pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

    pub fn new() -> Self {
        let mut registry = Registry::with_prefix(PREFIX);
        let r = &mut registry;
        let by_tier = Histograms::new_with_constructor(latency);
        Self {
            responses: count(r, "http_responses", "Responses, by route and status"),
            finished: count(r, "generations", "Generations, by why they ended"),
            reused_tokens: count(r, "reused_tokens", "Prompt tokens not computed, by tier"),
            computed_tokens: count(r, "computed_tokens", "Prompt tokens computed"),
            generated_tokens: count(r, "generated_tokens", "Tokens generated"),
            drafted_tokens: count(r, "drafted_tokens", "Tokens guessed ahead"),
            accepted_tokens: count(r, "accepted_draft_tokens", "Tokens guessed rightly"),
            hits: count(r, "reuse_hits", "Requests that reused state, by tier"),
            misses: count(r, "reuse_misses", "Requests that could not reuse more, by reason"),
            first_token: add(r, "first_token_seconds", "Time to the first token", latency()),
            request: add(r, "generation_seconds", "Time to the last token", latency()),
            save: add(r, "save_seconds", "Time until a save was durable", latency()),
            saved_bytes: count(r, "saved_bytes", "Bytes that saves wrote"),
            restore: add(r, "restore_seconds", "Time to load a state, by tier", by_tier),
            restored_bytes: count(r, "restored_bytes", "Bytes of state loaded, by tier"),
            failures: count(r, "failures", "Failed operations, by error code"),
            unhealthy_states: count(r, "unhealthy_states", "States that failed the health check"),
            parked: count(r, "parked_requests", "Times that a request gave its slot to another"),
            worker_restarts: count(r, "worker_restarts", "Times that the worker was restarted"),
            prefill_speed: PrefillSpeed::default(),
            all_reused_tokens: AtomicU64::new(0),
            registry,
        }
    }

    /// `route` is the pattern that matched, never the path that was asked for.
    pub fn responded(&self, route: &'static str, status: u16) {
        self.responses.get_or_create(&([("route", route)], [("status", status)])).inc();
    }

    /// A prompt's account, as in the reply's `reuse`. `source` is absent on a cold start.
    pub fn prompted(
        &self,
        source: Option<Tier>,
        reused_tokens: u32,
        computed_tokens: u32,
        miss_reason: Option<&'static str>,
    ) {
        self.computed_tokens.inc_by(computed_tokens.into());
        self.all_reused_tokens.fetch_add(reused_tokens.into(), Relaxed);
        if let Some(tier) = source {
            self.hits.get_or_create(&[("tier", tier.name())]).inc();
            self.reused_tokens.get_or_create(&[("tier", tier.name())]).inc_by(reused_tokens.into());
        }
        if let Some(reason) = miss_reason {
            self.misses.get_or_create(&[("reason", reason)]).inc();
        }
    }

    pub fn first_token(&self, since_arrival: Duration) {
        self.first_token.observe(since_arrival.as_secs_f64());
    }

    pub fn finished(&self, reason: &FinishReason, generated_tokens: u32, since_arrival: Duration) {
        self.finished.get_or_create(&[("reason", reason.name())]).inc();
        self.generated_tokens.inc_by(generated_tokens.into());
        self.request.observe(since_arrival.as_secs_f64());
    }

    pub fn drafted(&self, drafts: DraftCounts) {
        self.drafted_tokens.inc_by(drafts.drafted.into());
        self.accepted_tokens.inc_by(drafts.accepted.into());
    }

    pub fn saved(&self, took: Duration, written_bytes: u64) {
        self.save.observe(took.as_secs_f64());
        self.saved_bytes.inc_by(written_bytes);
    }

    pub fn restored(&self, tier: Tier, took: Duration, bytes: u64) {
        self.restore.get_or_create(&[("tier", tier.name())]).observe(took.as_secs_f64());
        self.restored_bytes.get_or_create(&[("tier", tier.name())]).inc_by(bytes);
    }

    /// For a failure that no status shows, such as a state that could not be kept after its turn.
    pub fn failed(&self, operation: &'static str, kind: ErrorKind) {
        self.failures.get_or_create(&([("operation", operation)], [("code", kind.code())])).inc();
    }

    pub fn unhealthy_state(&self) {
        self.unhealthy_states.inc();
    }

    pub fn parked(&self) {
        self.parked.inc();
    }

    pub fn worker_restarted(&self) {
        self.worker_restarts.inc();
    }

    pub fn encode(&self, Gauges { ready, running, queued, usage }: Gauges) -> String {
        let mut levels = Registry::with_prefix(PREFIX);
        for (name, help, level) in [
            ("ready", "1 while requests are admitted", ready.into()),
            ("running_requests", "Requests that hold a slot", running),
            ("queued_requests", "Requests that wait for a slot", queued),
            ("ram_bytes", "State in the RAM tier", usage.ram_bytes),
            ("ram_budget_bytes", "The RAM tier's budget", usage.ram_budget),
            ("disk_bytes", "State on disk", usage.disk_bytes),
            ("disk_budget_bytes", "The disk budget", usage.disk_budget),
            ("pending_bytes", "State that is not yet written", usage.pending_bytes),
            ("snapshots", "Listed snapshots", usage.snapshots),
            ("conversations", "Stored conversations", usage.conversations),
        ] {
            levels.register(name, help, ConstGauge::new(i64::try_from(level).unwrap_or(i64::MAX)));
        }
        if let Some(speed) = self.prefill_speed.tokens_per_second() {
            let saved = self.all_reused_tokens.load(Relaxed) as f64 / speed;
            for (name, help, level) in [
                ("prefill_tokens_per_second", "The measured speed of recent prefills", speed),
                ("estimated_saved_seconds", "An estimate: all reused tokens at that speed", saved),
            ] {
                levels.register(name, help, ConstGauge::new(level));
            }
        }
        let damage = ConstCounter::new(usage.damage_found);
        levels.register("damage_found", "Stored bytes that failed their check", damage);
        let mut page = String::new();
        text::encode_registry(&mut page, &self.registry)
            .and_then(|()| text::encode(&mut page, &levels))
            .expect("writing to a string cannot fail");
        page
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scrape_shows_what_was_recorded() {
        let metrics = Metrics::new();
        metrics.prompted(None, 0, 100, Some("no_state"));
        metrics.prompted(Some(Tier::Disk), 100, 7, None);
        metrics.restored(Tier::Disk, Duration::from_millis(3), 4096);
        metrics.finished(&FinishReason::Length, 5, Duration::from_secs(1));
        metrics.responded("/save_snapshot", 507);
        metrics.worker_restarted();
        let usage = Usage { damage_found: 2, ..Usage::default() };
        let page = metrics.encode(Gauges { queued: 3, usage, ..Gauges::default() });
        for line in [
            "snapserve_computed_tokens_total 107",
            r#"snapserve_reused_tokens_total{tier="disk"} 100"#,
            r#"snapserve_reuse_misses_total{reason="no_state"} 1"#,
            r#"snapserve_restore_seconds_bucket{le="0.002",tier="disk"} 0"#,
            r#"snapserve_restore_seconds_bucket{le="0.004",tier="disk"} 1"#,
            r#"snapserve_generations_total{reason="length"} 1"#,
            r#"snapserve_http_responses_total{route="/save_snapshot",status="507"} 1"#,
            "snapserve_worker_restarts_total 1",
            "snapserve_queued_requests 3",
            "snapserve_damage_found_total 2",
        ] {
            assert!(page.lines().any(|found| found == line), "{line} is not in:\n{page}");
        }
        assert_eq!(page.find("# EOF"), Some(page.len() - "# EOF\n".len()));
    }
}
