//! The thread that owns the slots: obey commands, run a round of passes, and report what came of it.
//!
//! A fault of one job fails that job. A fault of the engine ends the process, and the server starts
//! another, because no slot can be trusted after it.

use std::mem;
use std::sync::mpsc::{Receiver, Sender};

use super::drafts::Drafter;
use super::passes::Passes;
use super::pooling::Pool;
use super::schedule::Want;
use super::scribe::Scribe;
use super::sequence::{Sequence, Task};
use super::setup::Runtime;
use super::slots::Slots;
use super::writer::Writer;
use super::{ENGINE, Outbox, released};
use crate::domain::{Error, ErrorKind, Result};
use crate::protocol::{CallId, Decoding, Goal, Job, JobEvent, Memory, Signal};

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
}

pub fn run(
    runtime: Runtime,
    inputs: &Receiver<Input>,
    wake: Sender<Input>,
    outbox: &Outbox,
) -> anyhow::Result<()> {
    let mut passes = Passes::new(runtime.launch.engine.forward_pass_metrics.then_some(outbox));
    let mut this =
        Loop { runtime, outbox, wake, sequences: Vec::new(), parked: Vec::new(), frozen: false };
    loop {
        ENGINE.beat();
        if this.wants().iter().all(|want| *want == Want::Nothing) {
            this.obey(ENGINE.wait(|| inputs.recv())?)?;
        }
        for input in inputs.try_iter() {
            this.obey(input)?;
        }
        let wants = this.wants();
        passes.run(&mut this.runtime, &mut this.sequences, &wants)?;
        this.collect()?;
        passes.end_round();
        this.settle()?;
        this.park()?;
    }
}

fn fault(error: anyhow::Error) -> Error {
    ErrorKind::Unavailable.because(format!("{error:#}"))
}

impl Loop<'_> {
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
