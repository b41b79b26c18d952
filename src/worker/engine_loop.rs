//! The thread that owns the slots: obey commands, then schedule, run and apply one forward pass.
//!
//! A fault of one job fails that job. A fault of the engine ends the process, and the server starts
//! another, because no slot can be trusted after it.

use std::sync::mpsc::Receiver;
use std::time::Instant;

use super::grammars::Guides;
use super::schedule::{Want, schedule};
use super::sequence::Sequence;
use super::setup::Runtime;
use super::{ENGINE, Outbox, released};
use crate::domain::{Error, ErrorKind, Result};
use crate::protocol::{CallId, Event, ForwardPass, Job, JobEvent, Memory, Signal};

pub enum Input {
    /// A job, with what was built for its reply.
    Run(CallId, Box<Job>, Box<Guides>),
    SetMemory(CallId, Memory),
    Signal(Signal),
}

struct Loop<'a> {
    runtime: Runtime,
    outbox: &'a Outbox,
    /// In slot order, because the engine batches only slots that follow each other.
    sequences: Vec<Sequence>,
    frozen: bool,
    passes: u64,
}

pub fn run(runtime: Runtime, inputs: &Receiver<Input>, outbox: &Outbox) -> anyhow::Result<()> {
    let mut this = Loop { runtime, outbox, sequences: Vec::new(), frozen: false, passes: 0 };
    loop {
        ENGINE.beat();
        if this.wants().iter().all(|want| *want == Want::Nothing) {
            this.obey(ENGINE.wait(|| inputs.recv())?)?;
        }
        for input in inputs.try_iter() {
            this.obey(input)?;
        }
        this.pass()?;
        this.settle()?;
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
        // A job that is not found has finished, and its last reply is on its way.
        fn find(sequences: &mut [Sequence], id: CallId) -> Option<&mut Sequence> {
            sequences.iter_mut().find(|sequence| sequence.id == id)
        }
        let outbox = self.outbox;
        match input {
            Input::Run(id, job, guides) => {
                outbox.reply::<Job>(id, self.admit(id, *job, *guides).map(|()| JobEvent::Started))
            }
            Input::SetMemory(id, memory) => {
                assert!(self.sequences.is_empty(), "the server drains before it releases");
                // Reading weights takes as long as their disk does, and shows no progress.
                let outcome = ENGINE.wait(|| self.runtime.set_memory(memory));
                outbox.reply::<Memory>(id, outcome.map_err(fault));
            }
            Input::Signal(Signal::Abort(id)) => {
                find(&mut self.sequences, id).into_iter().for_each(Sequence::abort)
            }
            Input::Signal(Signal::Capture(id, at)) => {
                find(&mut self.sequences, id).into_iter().for_each(|it| it.capture_at = Some(at))
            }
            Input::Signal(Signal::Proceed(id)) => {
                find(&mut self.sequences, id).into_iter().for_each(|it| it.paused = false)
            }
            Input::Signal(Signal::Allow(id, tokens)) => {
                find(&mut self.sequences, id).into_iter().for_each(|it| it.allowed = tokens)
            }
            Input::Signal(Signal::Freeze(frozen)) => self.frozen = frozen,
            Input::Signal(Signal::Clear(slot)) => {
                self.runtime.slots().map_or(Ok(()), |(mut slots, _)| slots.clear(slot))?
            }
        }
        Ok(())
    }

    fn admit(&mut self, id: CallId, job: Job, guides: Guides) -> Result<()> {
        let slot = job.start.slot;
        assert!(self.sequences.iter().all(|it| it.slot != slot), "the server leases a slot once");
        let model = self.runtime.model().ok_or_else(released)?;
        self.runtime
            .slots()
            .ok_or_else(released)?
            .0
            .start(job.start, &job.tokens)
            .map_err(fault)?;
        let at = self.sequences.partition_point(|other| other.slot < slot);
        self.sequences.insert(at, Sequence::new(id, job, guides, &model));
        Ok(())
    }

    fn pass(&mut self) -> anyhow::Result<()> {
        let wants = self.wants();
        let counts = schedule(&wants);
        let reports = self.runtime.launch.engine.forward_pass_metrics;
        let Some((mut slots, vocabulary)) =
            self.runtime.slots().filter(|_| counts.iter().any(|&count| count > 0))
        else {
            return Ok(());
        };
        self.passes += 1;
        let jobs = self
            .sequences
            .iter()
            .zip(&counts)
            .map(|(sequence, &count)| sequence.share(count))
            .collect();
        let mut running: Vec<_> =
            self.sequences.iter_mut().zip(counts).filter(|(_, count)| *count > 0).collect();

        running
            .iter_mut()
            .try_for_each(|(sequence, count)| sequence.prepare(*count, &mut slots))?;
        let chunks: Vec<_> =
            running.iter().map(|(sequence, count)| sequence.chunk(*count)).collect();
        let began = Instant::now();
        let outputs = slots.context.evaluate(&chunks, wants.contains(&Want::Embed))?;
        if reports {
            self.outbox.send(&Event::ForwardPass(ForwardPass { wall_time: began.elapsed(), jobs }));
        }

        let mut failed = Vec::new();
        for ((sequence, count), output) in running.into_iter().zip(outputs) {
            sequence.served = self.passes;
            if let Some(sampled) = sequence.apply(count, output, vocabulary).transpose() {
                failed.extend(sampled.is_err().then_some(sequence.id));
                self.outbox.reply::<Job>(sequence.id, sampled.map(JobEvent::Sampled));
            }
        }
        self.sequences.retain(|sequence| !failed.contains(&sequence.id));
        Ok(())
    }

    /// The one way out of a slot: its state can be read before the server hears of the finish.
    fn settle(&mut self) -> anyhow::Result<()> {
        let Some((mut slots, _)) = self.runtime.slots() else { return Ok(()) };
        for sequence in &mut self.sequences {
            sequence.settle(&mut slots)?;
            if sequence.pause_for_capture() {
                let captured = JobEvent::Captured(sequence.progress(&mut slots)?);
                self.outbox.reply::<Job>(sequence.id, Ok(captured));
            }
        }
        for sequence in self.sequences.extract_if(.., |sequence| sequence.is_done()) {
            let (id, finish) = (sequence.id, sequence.finish(&mut slots)?);
            self.outbox.reply::<Job>(id, Ok(JobEvent::Finished(Box::new(finish))));
        }
        Ok(())
    }
}
