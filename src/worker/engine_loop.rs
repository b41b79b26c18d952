//! The thread that owns the slots: obey commands, then schedule, run and apply one forward pass.
//!
//! A fault of one job fails that job. A fault of the engine ends the process, and the server starts
//! another, because no slot can be trusted after it.

use std::iter::zip;
use std::mem;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use super::drafts::{Drafter, Load, Pace};
use super::pooling::Pool;
use super::schedule::{Want, leave_one, schedule};
use super::scribe::Scribe;
use super::sequence::{Sequence, Task};
use super::setup::Runtime;
use super::slots::Slots;
use super::writer::Writer;
use super::{ENGINE, Outbox, released};
use crate::domain::{Error, ErrorKind, Result, Token};
use crate::engine::{Chunk, MAX_TRIED};
use crate::protocol::{CallId, Decoding, Event, ForwardPass, Goal, Job, JobEvent, Memory, Signal};

pub enum Input {
    Run(CallId, Box<Job>),
    SetMemory(CallId, Memory),
    Signal(Signal),
    /// A reply that is written on another thread has its next token.
    Wake,
}

struct Loop<'a> {
    runtime: Runtime,
    outbox: &'a Outbox,
    wake: Sender<Input>,
    /// In slot order, because the engine batches only slots that follow each other.
    sequences: Vec<Sequence>,
    /// Those that have no slot for the time being. The server holds their state.
    parked: Vec<Sequence>,
    frozen: bool,
    passes: u64,
    last_pass_embedded: bool,
    pace: Pace,
}

pub fn run(
    runtime: Runtime,
    inputs: &Receiver<Input>,
    wake: Sender<Input>,
    outbox: &Outbox,
) -> anyhow::Result<()> {
    let mut this = Loop {
        runtime,
        outbox,
        wake,
        sequences: Vec::new(),
        parked: Vec::new(),
        frozen: false,
        passes: 0,
        last_pass_embedded: false,
        pace: Pace::default(),
    };
    loop {
        ENGINE.beat();
        if this.wants().iter().all(|want| *want == Want::Nothing) {
            this.obey(ENGINE.wait(|| inputs.recv())?)?;
        }
        for input in inputs.try_iter() {
            this.obey(input)?;
        }
        this.advance()?;
        this.settle()?;
        this.park()?;
    }
}

fn fault(error: anyhow::Error) -> Error {
    ErrorKind::Unavailable.because(format!("{error:#}"))
}

impl<'a> Loop<'a> {
    fn wants(&self) -> Vec<Want> {
        self.sequences
            .iter()
            .map(|sequence| if self.frozen { Want::Nothing } else { sequence.want() })
            .collect()
    }

    fn obey(&mut self, input: Input) -> anyhow::Result<()> {
        let outbox = self.outbox;
        match input {
            Input::Run(id, job) => {
                outbox.reply::<Job>(id, self.admit(id, *job).map(|()| JobEvent::Started))
            }
            Input::SetMemory(id, memory) => {
                assert!(self.sequences.is_empty(), "the server drains before it releases");
                // Reading weights takes as long as their disk does, and shows no progress.
                let outcome = ENGINE.wait(|| self.runtime.set_memory(memory));
                outbox.reply::<Memory>(id, outcome.map_err(fault));
            }
            Input::Signal(Signal::Abort(id)) => self.change(id, Sequence::abort),
            Input::Signal(Signal::Capture(id, at)) => {
                self.change(id, |sequence| sequence.capture_at = Some(at))
            }
            Input::Signal(Signal::Proceed(id)) => {
                self.change(id, |sequence| sequence.paused = false)
            }
            Input::Signal(Signal::Allow(id, tokens)) => {
                self.change(id, |sequence| sequence.allowed = tokens)
            }
            Input::Signal(Signal::Park(id)) => self.ask_to_leave(id)?,
            Input::Signal(Signal::Unpark(id, slot)) => self.unpark(id, slot)?,
            Input::Wake => {}
            Input::Signal(Signal::Forget(id)) => drop(self.runtime.workshop.take(id)),
            Input::Signal(Signal::Freeze(frozen)) => self.frozen = frozen,
            Input::Signal(Signal::Clear(slot)) => {
                self.runtime.slots().map_or(Ok(()), |mut slots| slots.clear(slot))?
            }
        }
        Ok(())
    }

    /// A job that is not found has finished, and its last reply is on its way.
    fn change(&mut self, id: CallId, change: impl FnOnce(&mut Sequence)) {
        let mut all = self.sequences.iter_mut().chain(&mut self.parked);
        if let Some(sequence) = all.find(|sequence| sequence.id == id) {
            change(sequence);
        }
    }

    fn admit(&mut self, id: CallId, mut job: Job) -> Result<()> {
        let model = self.runtime.model().ok_or_else(released)?;
        let mut drafter = None;
        let task = match &mut job.goal {
            Goal::Ingest => Task::Ingest,
            Goal::Embed(pooling) if model.gives_embeddings() => Task::Embed(Pool::new(*pooling)),
            Goal::Embed(_) => {
                return Err(ErrorKind::Unsupported.because(
                    "the engine gives no embeddings for this model's architecture; embed with another model",
                ));
            }
            Goal::Generate(settings) => {
                let guesses = mem::take(&mut settings.guesses);
                drafter = self.runtime.speculates.then(|| Drafter::new(job.tokens.len(), guesses));
                Task::Generate(self.scribe(Decoding::clone(settings))?)
            }
        };
        let mut slots = self.runtime.slots().ok_or_else(released)?;
        slots.start(job.start, &job.tokens).map_err(fault)?;
        let sequence = Sequence::new(id, job, task, drafter, slots.window);
        self.seat(sequence);
        Ok(())
    }

    fn scribe(&self, settings: Decoding) -> Result<Scribe> {
        let workshop = &self.runtime.workshop;
        let vocabulary = workshop.vocabulary.clone();
        let Some(guide) = settings.guide else {
            return Ok(Scribe::here(Writer::new(settings, Default::default(), vocabulary)));
        };
        let guides = workshop.take(guide).ok_or_else(Error::internal)?;
        let wake = self.wake.clone();
        Scribe::away(Writer::new(settings, guides, vocabulary), move || {
            drop(wake.send(Input::Wake))
        })
    }

    fn seat(&mut self, sequence: Sequence) {
        let place = self.sequences.binary_search_by_key(&sequence.slot, |other| other.slot);
        self.sequences.insert(place.expect_err("the server leases a slot once"), sequence);
    }

    fn ask_to_leave(&mut self, id: CallId) -> anyhow::Result<()> {
        if let Some(sequence) = self.sequences.iter_mut().find(|sequence| sequence.id == id) {
            sequence.must_leave = sequence.may_leave();
        }
        self.park()
    }

    /// Parks those that must leave, unless they are finishing or paused for a capture.
    fn park(&mut self) -> anyhow::Result<()> {
        let Some(mut slots) = self.runtime.slots() else { return Ok(()) };
        let leaves = |sequence: &mut Sequence| {
            !sequence.is_on_trial() && mem::take(&mut sequence.must_leave) && sequence.may_leave()
        };
        for mut sequence in self.sequences.extract_if(.., leaves) {
            let parked = sequence.park(&mut slots)?;
            if slots.is_poisoned(sequence.slot) {
                fail(&sequence, sequence.poisoned(), &mut slots, self.outbox)?;
            } else {
                self.outbox.reply::<Job>(sequence.id, Ok(JobEvent::Parked(parked)));
                self.parked.push(sequence);
            }
        }
        Ok(())
    }

    fn unpark(&mut self, id: CallId, slot: u32) -> anyhow::Result<()> {
        let index = self.parked.iter().position(|sequence| sequence.id == id);
        let mut sequence = self.parked.swap_remove(index.expect("the server was told of it"));
        let mut slots = self.runtime.slots().ok_or_else(released)?;
        sequence.unpark(slot, &mut slots)?;
        self.seat(sequence);
        Ok(())
    }

    /// Runs what is scheduled. If the replies have drafts, they have a pass of their own, which costs
    /// no more: the engine cuts a pass where its chunks' lengths differ.
    fn advance(&mut self) -> anyhow::Result<()> {
        let wants = self.wants();
        let mut counts = schedule(&wants, self.last_pass_embedded);
        if self.runtime.batching.runs_alone {
            let served = Vec::from_iter(self.sequences.iter().map(|sequence| sequence.served));
            leave_one(&mut counts, &served);
        }
        let scheduled = Vec::from_iter((0..counts.len()).filter(|&index| counts[index] > 0));
        if scheduled.is_empty() {
            return self.collect();
        }
        self.passes += 1;
        for &index in &scheduled {
            self.sequences[index].served = self.passes;
        }
        let embeds = scheduled.iter().any(|&index| wants[index].embeds());
        self.last_pass_embedded = embeds;
        let mut replies = scheduled.clone();
        replies.retain(|&index| wants[index] == Want::Decode);
        let held = replies.iter().map(|&index| self.sequences[index].evaluated()).sum();
        let load = Load::new(replies.len(), held);
        let trial = self.choose_trial(&replies, load);

        let began = Instant::now();
        if let Some(trial) = &trial {
            self.try_out(&replies, trial)?;
            replies.iter().for_each(|&index| counts[index] = 0);
        }
        self.pass(&counts, embeds)?;
        self.collect()?;
        if replies == scheduled {
            self.pace.record(load, trial.map_or(1, |trial| trial[0].len()), began.elapsed());
        } else {
            self.pace.interrupt();
        }
        Ok(())
    }

    /// The tokens to try out for each of the `replies`, if drafts are worth their cost.
    fn choose_trial(&mut self, replies: &[usize], load: Load) -> Option<Vec<Vec<Token>>> {
        let room = replies.iter().map(|&index| self.sequences[index].room()).min()?;
        let most = (room as usize).min(MAX_TRIED as usize / replies.len());
        let vocabulary = &self.runtime.workshop.vocabulary;
        let mut drafts = Vec::new();
        for &index in replies {
            drafts.push(self.sequences[index].draft(most.checked_sub(1)?, vocabulary)?);
        }
        let width = self.pace.width(load, &drafts, most);
        let to_try =
            |(&index, draft): (&usize, _)| self.sequences[index].tokens_to_try(draft, width);
        (width > 1).then(|| zip(replies, &drafts).map(to_try).collect())
    }

    fn try_out(&mut self, replies: &[usize], trial: &[Vec<Token>]) -> anyhow::Result<()> {
        let mut counts = vec![0; self.sequences.len()];
        let mut chunks = Vec::new();
        for (&index, tokens) in zip(replies, trial) {
            counts[index] = tokens.len() as u32;
            chunks.push(Chunk { tokens, ..self.sequences[index].chunk(1) });
        }
        let report = self.reporter(&counts);
        let slots = self.runtime.slots().ok_or_else(released)?;
        let began = Instant::now();
        let outputs = slots.context.try_out(&chunks)?;
        report(began.elapsed());
        for ((&index, tokens), logits) in zip(replies, trial).zip(outputs) {
            let are_sound = logits.chunks(logits.len() / tokens.len()).all(is_sound);
            self.sequences[index].apply_trial(tokens, are_sound.then_some(logits));
        }
        Ok(())
    }

    /// Tells the server of a pass that is about to run, once its time is known.
    fn reporter(&self, counts: &[u32]) -> impl FnOnce(Duration) + use<'a> {
        let outbox = self.outbox;
        let shares = zip(&self.sequences, counts).map(|(sequence, &count)| sequence.share(count));
        let jobs = self.runtime.launch.engine.forward_pass_metrics.then(|| shares.collect());
        move |wall_time| {
            if let Some(jobs) = jobs {
                outbox.send(&Event::ForwardPass(ForwardPass { wall_time, jobs }));
            }
        }
    }

    /// Evaluates this many known tokens of each sequence.
    fn pass(&mut self, counts: &[u32], embeds: bool) -> anyhow::Result<()> {
        let report = self.reporter(counts);
        let shares = zip(&mut self.sequences, counts.iter().copied());
        let mut running = Vec::from_iter(shares.filter(|(_, count)| *count > 0));
        let Some(mut slots) = self.runtime.slots().filter(|_| !running.is_empty()) else {
            return Ok(());
        };
        running
            .iter_mut()
            .try_for_each(|(sequence, count)| sequence.prepare(*count, &mut slots))?;
        let chunks: Vec<_> =
            running.iter().map(|(sequence, count)| sequence.chunk(*count)).collect();
        let began = Instant::now();
        let outputs = slots.context.evaluate(&chunks, embeds)?;
        report(began.elapsed());

        let mut written = Vec::new();
        for ((sequence, count), output) in running.into_iter().zip(outputs) {
            let output = Some(output).filter(|output| is_sound(output));
            written.push((sequence.slot, sequence.next(count), output.is_some()));
            sequence.apply(count, output);
        }
        for (slot, rows, has_output) in written {
            if has_output { slots.check_rows(slot, rows) } else { slots.poison(slot) }
        }
        Ok(())
    }

    /// Takes the tokens that have been sampled. A reply whose token is late misses the next pass.
    fn collect(&mut self) -> anyhow::Result<()> {
        let Some(mut slots) = self.runtime.slots() else { return Ok(()) };
        for mut sequence in mem::take(&mut self.sequences) {
            let collected = sequence.collect();
            if let Some(tried) = sequence.end_trial() {
                slots.keep(sequence.slot, tried, sequence.evaluated())?;
            }
            match collected {
                Ok(all) => {
                    for sampled in all {
                        self.outbox.reply::<Job>(sequence.id, Ok(JobEvent::Sampled(sampled)));
                    }
                    self.sequences.push(sequence);
                }
                Err(error) => fail(&sequence, error, &mut slots, self.outbox)?,
            }
        }
        Ok(())
    }

    /// A job's state can be read before the server hears of its capture or its finish.
    fn settle(&mut self) -> anyhow::Result<()> {
        let Some(mut slots) = self.runtime.slots() else { return Ok(()) };
        for mut sequence in mem::take(&mut self.sequences) {
            let mut progress = None;
            if !slots.is_poisoned(sequence.slot) && !sequence.is_on_trial() {
                sequence.settle(&mut slots)?;
                if !slots.is_poisoned(sequence.slot)
                    && let Some(checkpoints) = sequence.pause_for_window()
                {
                    self.outbox.reply::<Job>(sequence.id, Ok(JobEvent::Sliding(checkpoints)));
                }
                if sequence.pause_for_capture() || sequence.is_done() {
                    progress = Some(sequence.progress(&mut slots)?);
                }
            }
            let id = sequence.id;
            match progress {
                _ if slots.is_poisoned(sequence.slot) => {
                    fail(&sequence, sequence.poisoned(), &mut slots, self.outbox)?
                }
                Some(progress) if sequence.is_done() => {
                    let finish = sequence.finish(progress);
                    self.outbox.reply::<Job>(id, Ok(JobEvent::Finished(Box::new(finish))));
                }
                Some(progress) => {
                    self.outbox.reply::<Job>(id, Ok(JobEvent::Captured(progress)));
                    self.sequences.push(sequence);
                }
                None => self.sequences.push(sequence),
            }
        }
        Ok(())
    }
}

/// Every chunk has an output, since that shows a fault in any state, wherever it lies. A model may
/// rule some tokens out with minus infinity.
fn is_sound(output: &[f32]) -> bool {
    let are_numbers = output.iter().fold(true, |all, &number| all & (number < f32::INFINITY));
    are_numbers && output.iter().any(|number| number.is_finite())
}

/// The slot is clean before the server hears of it, and gives it to the next job.
fn fail(
    sequence: &Sequence,
    error: Error,
    slots: &mut Slots<'_>,
    outbox: &Outbox,
) -> anyhow::Result<()> {
    if slots.is_poisoned(sequence.slot) {
        slots.scrub(sequence.slot)?;
    }
    outbox.reply::<Job>(sequence.id, Err(error));
    Ok(())
}
