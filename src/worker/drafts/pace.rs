//! Chooses how many tokens of each reply go into a pass: its *width*. Pure.
//!
//! All replies in a pass have one width, because the engine would read the weights once for each
//! that there is. What a width costs is learnt from the times of passes that follow each other, whose
//! ratio holds however fast the machine is at that moment.

use std::cmp::Ordering::{Equal, Greater, Less};
use std::collections::HashMap;
use std::iter::zip;
use std::time::Duration;
use std::{array, slice};

use super::Draft;

/// The widths to choose from. A few are enough, and are soon measured.
const WIDTHS: [usize; 10] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32];

/// Until it is measured, a further token is taken to cost this share of a pass of one.
const PRESUMED_TOKEN_COST: f32 = 0.1;
/// And a change of width this share.
const PRESUMED_SWITCH_COST: f32 = 0.05;
/// The variance of each presumption, and of one measurement, in the logarithm of a ratio.
const PRESUMED_VARIANCE: f32 = 0.01;
const MEASURED_VARIANCE: f32 = 0.02;
/// A pass that strays further from what was expected has been held up by something else.
const MOST_SURPRISE: f32 = 0.4;
/// Each pass moves what has been learnt this far back to the presumption, so that a width that was
/// once slow is tried again.
const FORGETTING: f32 = 0.0005;
/// Nothing costs less, so that no draft is tried for next to nothing.
const LEAST_COST: f32 = 0.02;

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

/// The logarithm of how many times as long something makes a pass.
#[derive(Clone, Copy)]
struct Estimate {
    cost: f32,
    variance: f32,
}

#[derive(Clone, Copy)]
struct Costs {
    /// Of each width, against the one before.
    steps: [Estimate; WIDTHS.len() - 1],
    /// Of the engine's new graph after a change of width, in a pass of width 1.
    switch: Estimate,
}

#[derive(Clone, Copy)]
struct Pass {
    load: Load,
    /// Its place in `WIDTHS`.
    rung: usize,
    has_switched: bool,
    seconds: f32,
}

#[derive(Default)]
pub struct Pace {
    costs: HashMap<Load, Costs>,
    /// Absent unless the last pass held replies alone.
    last: Option<Pass>,
}

impl Pace {
    /// The width, up to `most`, that gives the replies the highest geometric mean of their speeds.
    /// So one reply's gain must outweigh what all the others lose by it.
    pub fn width(&self, load: Load, drafts: &[Draft], most: usize) -> usize {
        let costs = self.costs.get(&load).copied().unwrap_or_else(|| Costs::presumed(load));
        let mut best = (1, 0.0);
        for (rung, &width) in WIDTHS.iter().enumerate().skip(1) {
            let gain = |draft: &Draft| draft.chances.iter().take(width - 1).sum::<f32>().ln_1p();
            // The next pass will probably switch again.
            let time = costs.time(rung) + 2.0 * costs.switch_time();
            let speed = drafts.iter().map(gain).sum::<f32>() / drafts.len() as f32 - time.ln();
            if width <= most && speed > best.1 {
                best = (width, speed);
            }
        }
        best.0
    }

    /// Learns from a pass of replies alone.
    pub fn record(&mut self, load: Load, width: usize, time: Duration) {
        let costs = self.costs.entry(load).or_insert_with(|| Costs::presumed(load));
        costs.forget(load);
        let last = self.last.filter(|last| last.load == load);
        let rung = WIDTHS.partition_point(|&narrower| narrower < width);
        let has_switched = last.is_none_or(|last| last.rung != rung);
        let pass = Pass { load, rung, has_switched, seconds: time.as_secs_f32() };
        if let Some(last) = last {
            costs.compare(last, pass);
        }
        self.last = Some(pass);
    }

    /// Another kind of pass has come between, so the next time is not compared with the last.
    pub fn interrupt(&mut self) {
        self.last = None;
    }
}

impl Costs {
    fn presumed(load: Load) -> Self {
        let estimate = |cost| Estimate { cost, variance: PRESUMED_VARIANCE };
        let cost = |width: usize| (PRESUMED_TOKEN_COST * (load.replies * width - 1) as f32).ln_1p();
        Self {
            steps: array::from_fn(|rung| estimate(cost(WIDTHS[rung + 1]) - cost(WIDTHS[rung]))),
            switch: estimate(PRESUMED_SWITCH_COST.ln_1p()),
        }
    }

    /// In passes of width 1.
    fn time(&self, rung: usize) -> f32 {
        self.steps[..rung].iter().map(|step| step.cost).sum::<f32>().exp()
    }

    fn switch_time(&self) -> f32 {
        self.switch.cost.exp_m1()
    }

    fn forget(&mut self, load: Load) {
        let presumed = Self::presumed(load);
        let steps = zip(&mut self.steps, presumed.steps);
        for (estimate, presumed) in steps.chain([(&mut self.switch, presumed.switch)]) {
            estimate.cost += FORGETTING * (presumed.cost - estimate.cost);
            estimate.variance += FORGETTING * (presumed.variance - estimate.variance);
        }
    }

    fn compare(&mut self, first: Pass, second: Pass) {
        let without_switch = |pass: Pass| {
            let switch = f32::from(pass.has_switched) * self.switch_time();
            pass.seconds / (1.0 + switch / self.time(pass.rung))
        };
        let slowdown = (without_switch(second) / without_switch(first)).ln();
        match first.rung.cmp(&second.rung) {
            Less => correct(&mut self.steps[first.rung..second.rung], slowdown),
            Greater => correct(&mut self.steps[second.rung..first.rung], -slowdown),
            Equal if first.rung == 0 && first.has_switched => {
                correct(slice::from_mut(&mut self.switch), (first.seconds / second.seconds).ln())
            }
            Equal => {}
        }
    }
}

/// A Kalman filter's update, for a measurement of the estimates' sum. The least certain move most.
fn correct(estimates: &mut [Estimate], measured: f32) {
    let expected: f32 = estimates.iter().map(|estimate| estimate.cost).sum();
    let surprise = (measured - expected).clamp(-MOST_SURPRISE, MOST_SURPRISE);
    let variance: f32 = estimates.iter().map(|estimate| estimate.variance).sum();
    for estimate in estimates {
        let gain = estimate.variance / (variance + MEASURED_VARIANCE);
        estimate.cost = (estimate.cost + gain * surprise).max(LEAST_COST);
        estimate.variance *= 1.0 - gain;
    }
}
