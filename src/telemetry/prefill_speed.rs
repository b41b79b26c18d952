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
pub struct PrefillSpeed(Mutex<VecDeque<Sample>>);

impl PrefillSpeed {
    pub fn observe(&self, tokens: u32, took: Duration) {
        if tokens >= FEWEST_TOKENS && !took.is_zero() {
            let mut samples = self.0.lock();
            samples.truncate(SAMPLES - 1);
            samples
                .push_front(Sample { tokens, per_second: f64::from(tokens) / took.as_secs_f64() });
        }
    }

    /// The speed of the median token, so that one prefill that was paused does not count for much.
    pub fn tokens_per_second(&self) -> Option<f64> {
        let mut samples = Vec::from_iter(self.0.lock().iter().copied());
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
