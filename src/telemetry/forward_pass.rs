//! One forward pass, and the record of it that Dynamo's planner reads.

use std::time::Duration;

use serde::Serialize;

/// The default is the heartbeat: no time and no load.
#[derive(Clone, Debug, Default)]
pub struct Pass {
    pub wall_time: Duration,
    pub scheduled: Load,
    pub queued: Load,
}

#[derive(Clone, Debug, Default)]
pub struct Load {
    pub prefills: Vec<Prefill>,
    /// Each decoding request's length so far.
    pub decode_kv_tokens: Vec<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Prefill {
    pub prompt_tokens: u32,
    /// In this pass; for a queued request, what it has yet to compute.
    pub computed: u32,
    pub cached: u32,
}

#[derive(Serialize)]
pub(super) struct Record<'a> {
    version: u8,
    worker_id: &'a str,
    dp_rank: u8,
    counter_id: u64,
    wall_time: f64,
    scheduled_requests: Summary,
    queued_requests: Summary,
}

#[derive(Serialize)]
struct Summary {
    num_prefill_requests: usize,
    sum_prefill_tokens: u64,
    var_prefill_length: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    sum_prefill_kv_tokens: Option<u64>,
    num_decode_requests: usize,
    sum_decode_kv_tokens: u64,
    var_decode_kv_tokens: f64,
}

impl<'a> Record<'a> {
    pub fn new(worker_id: &'a str, counter_id: u64, pass: &Pass) -> Self {
        Self {
            version: 1,
            worker_id,
            dp_rank: 0,
            counter_id,
            wall_time: pass.wall_time.as_secs_f64(),
            scheduled_requests: Summary::of(&pass.scheduled),
            queued_requests: Summary { sum_prefill_kv_tokens: None, ..Summary::of(&pass.queued) },
        }
    }
}

impl Summary {
    fn of(load: &Load) -> Self {
        let prefills = |field: fn(&Prefill) -> u32| load.prefills.iter().map(field);
        let decodes = || load.decode_kv_tokens.iter().copied();
        Self {
            num_prefill_requests: load.prefills.len(),
            sum_prefill_tokens: sum(prefills(|prefill| prefill.computed)),
            var_prefill_length: variance(prefills(|prefill| prefill.prompt_tokens)),
            sum_prefill_kv_tokens: Some(sum(prefills(|prefill| prefill.cached))),
            num_decode_requests: load.decode_kv_tokens.len(),
            sum_decode_kv_tokens: sum(decodes()),
            var_decode_kv_tokens: variance(decodes()),
        }
    }
}

fn sum(counts: impl Iterator<Item = u32>) -> u64 {
    counts.map(u64::from).sum()
}

/// Of the population; zero for none.
fn variance(counts: impl ExactSizeIterator<Item = u32> + Clone) -> f64 {
    let size = counts.len().max(1) as f64;
    let mean = sum(counts.clone()) as f64 / size;
    counts.fold(0.0, |squares, count| squares + (f64::from(count) - mean).powi(2)) / size
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_record_has_the_keys_and_figures_that_the_planner_reads() {
        let prefill = |prompt_tokens, computed, cached| Prefill { prompt_tokens, computed, cached };
        let pass = Pass {
            wall_time: Duration::from_millis(250),
            scheduled: Load {
                prefills: vec![prefill(100, 60, 40), prefill(300, 128, 0)],
                decode_kv_tokens: vec![10, 14],
            },
            queued: Load { prefills: vec![prefill(50, 50, 0)], decode_kv_tokens: vec![] },
        };
        let expected = json!({
            "version": 1, "worker_id": "w", "dp_rank": 0, "counter_id": 7, "wall_time": 0.25,
            "scheduled_requests": {
                "num_prefill_requests": 2, "sum_prefill_tokens": 188, "var_prefill_length": 10000.0,
                "sum_prefill_kv_tokens": 40,
                "num_decode_requests": 2, "sum_decode_kv_tokens": 24, "var_decode_kv_tokens": 4.0,
            },
            "queued_requests": {
                "num_prefill_requests": 1, "sum_prefill_tokens": 50, "var_prefill_length": 0.0,
                "num_decode_requests": 0, "sum_decode_kv_tokens": 0, "var_decode_kv_tokens": 0.0,
            },
        });
        assert_eq!(json!(Record::new("w", 7, &pass)), expected);
    }
}
