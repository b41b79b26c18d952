//! The thread that owns the slots: obey commands, run a round of passes, and report what came of it.
//!
//! A fault of one job fails that job. A fault of the engine ends the process, and the server starts
//! another, because no slot can be trusted after it.

use std::mem;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use super::drafts::Drafter;
use super::passes::Passes;
use super::pictures::projector;
use super::pooling::Pool;
use super::schedule::Want;
use super::scribe::Scribe;
use super::sequence::{Sequence, Task};
use super::setup::Runtime;
use super::shown::Shown;
use super::slots::Slots;
use super::writer::Writer;
use super::{ENGINE, Outbox, released};
use crate::domain::{Error, ErrorKind, Result, Tiles};
use crate::engine::Prepared;
use crate::protocol::{CallId, Decoding, Encode, Goal, Job, JobEvent, Memory, Signal};

/// The encoder stands back for the jobs once it has run this long.
const ENCODER_TURN: Duration = Duration::from_millis(20);

pub enum Input {
    Run(CallId, Box<Job>),
    SetMemory(CallId, Memory),
    Encode(CallId, Result<Prepared>),
    Signal(Signal),
    /// A reply that is written on another thread has its next token.
    Wake,
}

struct Loop<'a> {
    runtime: Runtime,
    outbox: &'a Outbox,
    inputs: &'a Receiver<Input>,
    wake: Sender<Input>,
    passes: Passes<'a>,
    /// In slot order, because the engine batches only slots that follow each other.
    sequences: Vec<Sequence>,
    /// Those that have no slot for the time being. The server holds their state.
    parked: Vec<Sequence>,
    frozen: bool,
    to_encode: Option<(CallId, Result<Prepared>)>,
    /// The latest `Encode` call that the server has no more use for. Its picture may not be here yet.
    abandoned: Option<CallId>,
}

pub fn run(
    runtime: Runtime,
    inputs: &Receiver<Input>,
    wake: Sender<Input>,
    outbox: &Outbox,
) -> anyhow::Result<()> {
    let mut this = Loop {
        passes: Passes::new(runtime.launch.engine.forward_pass_metrics.then_some(outbox)),
        runtime,
        outbox,
        inputs,
        wake,
        sequences: Vec::new(),
        parked: Vec::new(),
        frozen: false,
        to_encode: None,
        abandoned: None,
    };
    loop {
        match this.to_encode.take() {
            Some((id, picture)) => this.encode(id, picture)?,
            None => {
                this.wait_if_idle()?;
                this.round()?;
            }
        }
    }
}

fn fault(error: anyhow::Error) -> Error {
    ErrorKind::Unavailable.because(format!("{error:#}"))
}

impl Loop<'_> {
    fn wants(&self) -> Vec<Want> {
        let want = |sequence: &Sequence| match self.frozen && !sequence.is_ending_tile() {
            true => Want::Nothing,
            false => sequence.want(),
        };
        self.sequences.iter().map(want).collect()
    }

    fn is_idle(&self) -> bool {
        self.wants().iter().all(|want| *want == Want::Nothing)
    }

    fn wait_if_idle(&mut self) -> anyhow::Result<()> {
        if self.is_idle() {
            self.obey(ENGINE.wait(|| self.inputs.recv())?)?;
        }
        Ok(())
    }

    fn round(&mut self) -> anyhow::Result<()> {
        ENGINE.beat();
        for input in self.inputs.try_iter() {
            self.obey(input)?;
        }
        let wants = self.wants();
        self.passes.run(&mut self.runtime, &mut self.sequences, &wants)?;
        self.collect()?;
        self.passes.end_round();
        self.settle()?;
        self.park()
    }

    /// A picture takes seconds, so the encoder and the jobs take turns of equal length.
    fn encode(&mut self, id: CallId, picture: Result<Prepared>) -> anyhow::Result<()> {
        let model = self.runtime.model().ok_or_else(released);
        let mut outcome = Ok(());
        let mut turn_began = Instant::now();
        let pause = || {
            if turn_began.elapsed() >= ENCODER_TURN {
                outcome = self.run_beside_encoder(id, turn_began.elapsed());
                turn_began = Instant::now();
            }
            outcome.is_ok() && self.abandoned != Some(id)
        };
        let encoding = model.and_then(|model| {
            let failed = |error| fault(anyhow::Error::context(error, "a picture was not encoded"));
            projector(&model)?.encode(&picture?, pause).map_err(failed)
        });
        outcome.map(|()| self.outbox.reply::<Encode>(id, encoding.map(Into::into)))
    }

    /// Runs the jobs for this long, if they have work. A freeze stops the encoder too.
    fn run_beside_encoder(&mut self, id: CallId, turn: Duration) -> anyhow::Result<()> {
        let began = Instant::now();
        loop {
            self.round()?;
            if self.frozen && self.abandoned != Some(id) {
                self.wait_if_idle()?;
            } else if self.is_idle() || began.elapsed() >= turn {
                return Ok(());
            }
        }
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
            Input::Encode(id, picture) => self.to_encode = Some((id, picture)),
            Input::Signal(Signal::Abandon(id)) => self.abandoned = self.abandoned.max(Some(id)),
            Input::Signal(Signal::Show(id, encoding)) => {
                if let Some(model) = self.runtime.model() {
                    let shown = Shown::new(&encoding, projector(&model)?);
                    self.change(id, |sequence| sequence.shown = shown);
                }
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
        // Only an imported state can have such tokens.
        if Tiles::of(&job.tokens).has_grid() && !model.has_grid_positions() {
            return Err(ErrorKind::Incompatible.because("the state has another model's pictures"));
        }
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
                if let Some(position) = sequence.ask_for_picture() {
                    self.outbox.reply::<Job>(sequence.id, Ok(JobEvent::AtPicture(position)));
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
