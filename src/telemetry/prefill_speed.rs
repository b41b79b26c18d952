//! How fast this server computes prompts, from which the time that reuse saved is estimated.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;

/// A shorter prefill measures the fixed cost of a forward pass, and would inflate the estimate.
const FEWEST_TOKENS: u32 = 32;
const SAMPLES: usize = 100;

#[derive(Clone, Copy)]
struct Sample {
    tokens: u32,
    per_second: f64,
}

/// The latest prefills.
#[derive(Default)]
pub struct PrefillSpeed {
    samples: Mutex<VecDeque<Sample>>,
    /// The latest, however short it was.
    latest_per_second: Mutex<f64>,
}

impl PrefillSpeed {
    pub fn observe(&self, tokens: u32, took: Duration) {
        if tokens == 0 || took.is_zero() {
            return;
        }
        let per_second = f64::from(tokens) / took.as_secs_f64();
        *self.latest_per_second.lock() = per_second;
        if tokens >= FEWEST_TOKENS {
            let mut samples = self.samples.lock();
            samples.truncate(SAMPLES - 1);
            samples.push_front(Sample { tokens, per_second });
        }
    }

    /// The tokens that can be computed in this time. With little measured it errs towards fewer.
    pub fn tokens_in(&self, time: Duration) -> u32 {
        let speed = self.tokens_per_second().unwrap_or_else(|| *self.latest_per_second.lock());
        (speed * time.as_secs_f64()) as u32
    }

    /// The speed of the median token, so that one prefill that was paused does not count for much.
    pub fn tokens_per_second(&self) -> Option<f64> {
        let mut samples = Vec::from_iter(self.samples.lock().iter().copied());
        samples.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
        let mut slower = samples.iter().map(|it| u64::from(it.tokens)).sum::<u64>() / 2;
        let median = samples.iter().find(|it| {
            let is_median = slower < it.tokens.into();
            slower = slower.saturating_sub(it.tokens.into());
            is_median
        });
        median.map(|it| it.per_second)
    }

    /// How long these tokens would take to compute. Absent until a prefill has been measured.
    pub fn estimate(&self, tokens: u64) -> Option<Duration> {
        self.tokens_per_second().map(|speed| Duration::from_secs_f64(tokens as f64 / speed))
    }
}

#[test]
fn the_estimate_follows_most_tokens_and_ignores_short_and_stalled_prefills() {
    let (speed, seconds) = (PrefillSpeed::default(), Duration::from_secs);
    speed.observe(FEWEST_TOKENS - 1, seconds(1));
    assert_eq!(speed.estimate(1000), None);

    for (tokens, took) in [(40, 1), (4000, 8), (40, 1), (500, 3600)] {
        speed.observe(tokens, seconds(took));
    }
    assert_eq!(speed.estimate(1000), Some(seconds(2)));

    (0..SAMPLES).for_each(|_| speed.observe(100, seconds(1)));
    assert_eq!(speed.estimate(1000), Some(seconds(10)));
}
