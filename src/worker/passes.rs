//! Runs the forward passes of one round, and gives each sequence its result.
//!
//! Replies that have drafts get a pass of their own, before a prompt's chunk. That costs no more than
//! a shared one, which the engine would cut where its chunks' lengths differ.

use std::iter::zip;
use std::time::{Duration, Instant};

use super::drafts::{Draft, Load, Pace};
use super::schedule::{Want, leave_one, schedule};
use super::sequence::Sequence;
use super::setup::Runtime;
use super::slots::Slots;
use super::{Outbox, released};
use crate::domain::{Token, Vocabulary};
use crate::engine::{Chunk, MAX_TRIED};
use crate::protocol::{Event, ForwardPass};

pub struct Passes<'a> {
    /// Present if the server wants to hear of each pass.
    observer: Option<&'a Outbox>,
    rounds: u64,
    last_went_alone: bool,
    pace: Pace,
    /// The load, width and start of a round of replies alone, until it has ended.
    timed: Option<(Load, usize, Instant)>,
}

/// A pass with drafts.
struct TrialPlan {
    width: usize,
    /// Each reply's index, and its draft, which is shorter than `width`.
    drafts: Vec<(usize, Vec<Token>)>,
}

impl<'a> Passes<'a> {
    pub fn new(observer: Option<&'a Outbox>) -> Self {
        Self { observer, rounds: 0, last_went_alone: false, pace: Pace::default(), timed: None }
    }

    pub fn run(
        &mut self,
        runtime: &mut Runtime,
        sequences: &mut [Sequence],
        wants: &[Want],
    ) -> anyhow::Result<()> {
        let mut counts = schedule(wants, self.last_went_alone);
        if runtime.batching.runs_alone {
            let served = Vec::from_iter(sequences.iter().map(|sequence| sequence.served));
            leave_one(&mut counts, &served);
        }
        let scheduled = Vec::from_iter((0..counts.len()).filter(|&index| counts[index] > 0));
        if scheduled.is_empty() {
            return Ok(());
        }
        self.rounds += 1;
        for &index in &scheduled {
            sequences[index].served = self.rounds;
        }
        self.last_went_alone = wants[scheduled[0]].goes_alone();

        let mut replies = scheduled.clone();
        replies.retain(|&index| wants[index] == Want::Decode);
        let held = replies.iter().map(|&index| sequences[index].evaluated()).sum();
        let load = Load::new(replies.len(), held);
        let vocabulary = &runtime.workshop.vocabulary;
        let plan = || self.plan_trial(sequences, &replies, load, vocabulary);
        let trial = runtime.speculates.then(plan).flatten();
        if replies == scheduled {
            let width = trial.as_ref().map_or(1, |trial| trial.width);
            self.timed = Some((load, width, Instant::now()));
        } else {
            self.pace.interrupt();
        }

        let mut slots = runtime.slots().ok_or_else(released)?;
        if let Some(trial) = trial {
            self.try_out(&mut slots, sequences, trial)?;
            for index in replies {
                counts[index] = 0;
            }
        }
        self.evaluate(&mut slots, sequences, wants, &counts)
    }

    /// A round ends once its tokens are sampled and its wrong drafts are taken back.
    pub fn end_round(&mut self) {
        if let Some((load, width, began)) = self.timed.take() {
            self.pace.record(load, width, began.elapsed());
        }
    }

    /// Nothing, if the drafts of these `replies` are not worth their cost.
    fn plan_trial(
        &self,
        sequences: &mut [Sequence],
        replies: &[usize],
        load: Load,
        vocabulary: &Vocabulary,
    ) -> Option<TrialPlan> {
        let room = replies.iter().map(|&index| sequences[index].widest_trial()).min()?;
        let widest = room.min(MAX_TRIED as usize / replies.len());
        let longest = widest.checked_sub(1)?;
        let drafts = replies.iter().map(|&index| sequences[index].draft(longest, vocabulary));
        let drafts = Vec::from_iter(drafts);
        let width = self.pace.width(load, &drafts, widest);
        let cut = |draft: Draft| Vec::from_iter(draft.tokens.into_iter().take(width - 1));
        let drafts = zip(replies.iter().copied(), drafts.into_iter().map(cut)).collect();
        (width > 1).then_some(TrialPlan { width, drafts })
    }

    fn try_out(
        &self,
        slots: &mut Slots<'_>,
        sequences: &mut [Sequence],
        TrialPlan { width, drafts }: TrialPlan,
    ) -> anyhow::Result<()> {
        let padded = drafts.iter().map(|(at, draft)| sequences[*at].tokens_to_try(draft, width));
        let padded = Vec::from_iter(padded);
        let mut counts = vec![0; sequences.len()];
        let mut chunks = Vec::new();
        for (&(index, _), tokens) in zip(&drafts, &padded) {
            counts[index] = width as u32;
            chunks.push(Chunk { tokens, ..sequences[index].chunk(1) });
        }
        let began = Instant::now();
        let outputs = slots.context.try_out(&chunks)?;
        self.report(sequences, &counts, began.elapsed());

        for ((index, draft), output) in zip(drafts, outputs) {
            let row = output.len() / width;
            let logits = &output[..row * (1 + draft.len())];
            let are_sound = logits.chunks(row).all(is_sound);
            sequences[index].apply_trial(&draft, width, are_sound.then_some(logits));
        }
        Ok(())
    }

    /// Evaluates this many known tokens of each sequence.
    fn evaluate(
        &self,
        slots: &mut Slots<'_>,
        sequences: &mut [Sequence],
        wants: &[Want],
        counts: &[u32],
    ) -> anyhow::Result<()> {
        let running = Vec::from_iter((0..counts.len()).filter(|&index| counts[index] > 0));
        if running.is_empty() {
            return Ok(());
        }
        for &index in &running {
            sequences[index].prepare(counts[index], slots)?;
        }
        let chunks = Vec::from_iter(running.iter().map(|&at| sequences[at].chunk(counts[at])));
        let began = Instant::now();
        let first = running[0];
        let outputs = match wants[first] {
            Want::Tile { .. } => {
                let encoded = sequences[first].shown.next(counts[first]);
                vec![slots.context.evaluate_tile(&chunks[0], encoded)?]
            }
            want => slots.context.evaluate(&chunks, matches!(want, Want::Embed { .. }))?,
        };
        self.report(sequences, counts, began.elapsed());

        let mut written = Vec::new();
        for (index, output) in zip(running, outputs) {
            let sequence = &mut sequences[index];
            let output = Some(output).filter(|output| is_sound(output));
            written.push((sequence.slot, sequence.next(counts[index]), output.is_some()));
            sequence.apply(counts[index], output);
        }
        for (slot, rows, has_output) in written {
            if has_output { slots.check_rows(slot, rows) } else { slots.poison(slot) }
        }
        Ok(())
    }

    fn report(&self, sequences: &[Sequence], counts: &[u32], wall_time: Duration) {
        if let Some(observer) = self.observer {
            let jobs = zip(sequences, counts).map(|(sequence, &count)| sequence.share(count));
            observer.send(&Event::ForwardPass(ForwardPass { wall_time, jobs: jobs.collect() }));
        }
    }
}

/// Every chunk has an output, since that shows a fault in any state, wherever it lies. A model may
/// rule some tokens out with minus infinity.
fn is_sound(output: &[f32]) -> bool {
    let are_numbers = output.iter().fold(true, |all, &number| all & (number < f32::INFINITY));
    are_numbers && output.iter().any(|number| number.is_finite())
}
