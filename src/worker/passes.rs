//! Runs the forward passes of one round, and gives each sequence its result.
//!
//! Replies that have drafts get a pass of their own, before a prompt's chunk. That costs no more than
//! a shared one, which the engine would cut where its chunks' lengths differ.

use std::iter::zip;
use std::time::{Duration, Instant};

use super::drafts::{Load, Pace};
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
    last_embedded: bool,
    pace: Pace,
    /// The load, width and start of a round of replies alone, until it has ended.
    timed: Option<(Load, usize, Instant)>,
}

impl<'a> Passes<'a> {
    pub fn new(observer: Option<&'a Outbox>) -> Self {
        Self { observer, rounds: 0, last_embedded: false, pace: Pace::default(), timed: None }
    }

    pub fn run(
        &mut self,
        runtime: &mut Runtime,
        sequences: &mut [Sequence],
        wants: &[Want],
    ) -> anyhow::Result<()> {
        let mut counts = schedule(wants, self.last_embedded);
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
        self.last_embedded = scheduled.iter().any(|&index| wants[index].embeds());

        let mut replies = scheduled.clone();
        replies.retain(|&index| wants[index] == Want::Decode);
        let held = replies.iter().map(|&index| sequences[index].evaluated()).sum();
        let load = Load::new(replies.len(), held);
        let trial = self.choose_trial(sequences, &replies, load, &runtime.workshop.vocabulary);
        if replies == scheduled {
            let width = trial.as_ref().map_or(1, |trial| trial[0].len());
            self.timed = Some((load, width, Instant::now()));
        } else {
            self.pace.interrupt();
        }

        let mut slots = runtime.slots().ok_or_else(released)?;
        if let Some(trial) = trial {
            self.try_out(&mut slots, sequences, &replies, &trial)?;
            for index in replies {
                counts[index] = 0;
            }
        }
        self.evaluate(&mut slots, sequences, &counts)
    }

    /// A round ends once its tokens are sampled and its wrong drafts are taken back.
    pub fn end_round(&mut self) {
        if let Some((load, width, began)) = self.timed.take() {
            self.pace.record(load, width, began.elapsed());
        }
    }

    /// The tokens to try out for each of the `replies`, if drafts are worth their cost.
    fn choose_trial(
        &self,
        sequences: &mut [Sequence],
        replies: &[usize],
        load: Load,
        vocabulary: &Vocabulary,
    ) -> Option<Vec<Vec<Token>>> {
        let room = replies.iter().map(|&index| sequences[index].room()).min()?;
        let widest = (room as usize).min(MAX_TRIED as usize / replies.len());
        let mut drafts = Vec::new();
        for &index in replies {
            drafts.push(sequences[index].draft(widest.checked_sub(1)?, vocabulary)?);
        }
        let width = self.pace.width(load, &drafts, widest);
        let to_try = |(&index, draft): (&usize, _)| sequences[index].tokens_to_try(draft, width);
        (width > 1).then(|| zip(replies, &drafts).map(to_try).collect())
    }

    fn try_out(
        &self,
        slots: &mut Slots<'_>,
        sequences: &mut [Sequence],
        replies: &[usize],
        trial: &[Vec<Token>],
    ) -> anyhow::Result<()> {
        let mut counts = vec![0; sequences.len()];
        let mut chunks = Vec::new();
        for (&index, tokens) in zip(replies, trial) {
            counts[index] = tokens.len() as u32;
            chunks.push(Chunk { tokens, ..sequences[index].chunk(1) });
        }
        let began = Instant::now();
        let outputs = slots.context.try_out(&chunks)?;
        self.report(sequences, &counts, began.elapsed());

        for ((&index, tokens), logits) in zip(replies, trial).zip(outputs) {
            let are_sound = logits.chunks(logits.len() / tokens.len()).all(is_sound);
            sequences[index].apply_trial(tokens, are_sound.then_some(logits));
        }
        Ok(())
    }

    /// Evaluates this many known tokens of each sequence.
    fn evaluate(
        &self,
        slots: &mut Slots<'_>,
        sequences: &mut [Sequence],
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
        let outputs = slots.context.evaluate(&chunks, self.last_embedded)?;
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
