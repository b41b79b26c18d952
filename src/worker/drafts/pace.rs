//! Chooses how many tokens of each reply go into a pass: its *width*. Pure.
//!
//! All replies in a pass have one width, because the engine would read the weights once for each
//! that there is. What a width costs is learnt from the times of passes that follow each other, whose
//! ratio holds however fast the machine is at that moment.

use std::collections::HashMap;
use std::iter::zip;
use std::time::Duration;

use super::Draft;

/// The widths to choose from. A few are enough, and are soon measured.
const WIDTHS: [usize; 10] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32];

/// Until it is measured, a further token is taken to cost this share of a pass of one.
const PRESUMED_TOKEN_COST: f32 = 0.1;
/// The variance of that presumption, and of one measurement, in the logarithm of a ratio.
const PRESUMED_VARIANCE: f32 = 0.01;
const MEASURED_VARIANCE: f32 = 0.02;
/// A pass that strays further from what was expected has been held up by something else.
const MOST_SURPRISE: f32 = 0.4;
/// Each pass moves what has been learnt this far back to the presumption, so that a width that was
/// once slow is tried again.
const FORGETTING: f32 = 0.0005;
/// A wider pass always costs this much more, so that it is not chosen for next to nothing.
const LEAST_STEP: f32 = 0.02;

/// What the cost of a width depends on, for one model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Load {
    replies: usize,
    /// The magnitude of the tokens that they attend to, all together.
    depth: u32,
}

impl Load {
    pub fn new(replies: usize, tokens: u32) -> Self {
        Self { replies, depth: (tokens / 1024 + 1).ilog2() }
    }
}

/// The logarithm of how much longer a width takes than the one before.
#[derive(Clone, Copy)]
struct Step {
    cost: f32,
    variance: f32,
}

type Steps = [Step; WIDTHS.len() - 1];

#[derive(Default)]
pub struct Pace {
    steps: HashMap<Load, Steps>,
    /// The last pass, if it held replies alone: its load, its place in `WIDTHS` and its time.
    last: Option<(Load, usize, Duration)>,
}

impl Pace {
    /// The width, up to `most`, that gives the replies the highest geometric mean of their speeds.
    /// So one reply's gain must outweigh what all the others lose by it.
    pub fn width(&self, load: Load, drafts: &[Draft], most: usize) -> usize {
        let steps = self.steps.get(&load).copied().unwrap_or_else(|| presumed(load));
        let mut best = (1, 0.0);
        let mut cost = 0.0;
        for (&width, step) in zip(&WIDTHS[1..], steps).filter(|&(&width, _)| width <= most) {
            let gain = |draft: &Draft| draft.chances.iter().take(width - 1).sum::<f32>().ln_1p();
            cost += step.cost;
            let speed = drafts.iter().map(gain).sum::<f32>() / drafts.len() as f32 - cost;
            if speed > best.1 {
                best = (width, speed);
            }
        }
        best.0
    }

    /// Learns from a pass of replies alone.
    pub fn record(&mut self, load: Load, width: usize, time: Duration) {
        let steps = self.steps.entry(load).or_insert_with(|| presumed(load));
        for (step, presumed) in zip(&mut *steps, presumed(load)) {
            step.cost += FORGETTING * (presumed.cost - step.cost);
            step.variance += FORGETTING * (presumed.variance - step.variance);
        }
        let index = WIDTHS.partition_point(|&narrower| narrower < width);
        if let Some((last_load, last_index, last_time)) = self.last.replace((load, index, time))
            && last_load == load
        {
            let slowdown = time.div_duration_f32(last_time).ln();
            if index > last_index {
                correct(&mut steps[last_index..index], slowdown);
            } else {
                correct(&mut steps[index..last_index], -slowdown);
            }
        }
    }

    /// Another kind of pass has come between, so the next time is not compared with the last.
    pub fn interrupt(&mut self) {
        self.last = None;
    }
}

fn presumed(load: Load) -> Steps {
    let cost = |width: usize| (PRESUMED_TOKEN_COST * (load.replies * width - 1) as f32).ln_1p();
    std::array::from_fn(|index| Step {
        cost: cost(WIDTHS[index + 1]) - cost(WIDTHS[index]),
        variance: PRESUMED_VARIANCE,
    })
}

/// A Kalman filter's update, for a measurement of the steps' sum. The least certain move most.
fn correct(steps: &mut [Step], measured: f32) {
    let expected: f32 = steps.iter().map(|step| step.cost).sum();
    let surprise = (measured - expected).clamp(-MOST_SURPRISE, MOST_SURPRISE);
    let variance = MEASURED_VARIANCE + steps.iter().map(|step| step.variance).sum::<f32>();
    for step in steps {
        let gain = step.variance / variance;
        step.cost = (step.cost + gain * surprise).max(LEAST_STEP);
        step.variance *= 1.0 - gain;
    }
}
