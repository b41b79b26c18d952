//! The thread that builds grammars, so that a costly schema holds up no running reply. The server
//! sends nothing about a job until it has started, so no command can overtake one that is here.

use std::io;
use std::sync::mpsc::{self, Sender};
use std::thread;

use super::engine_loop::Input;
use super::pulse::Pulse;
use super::{Outbox, SharedModel, released};
use crate::domain::Result;
use crate::engine::Grammar;
use crate::protocol::{CallId, Job};

/// The engine recurses through a schema's references and a pattern's groups.
const STACK: usize = 64 << 20;

pub static PULSE: Pulse = Pulse::new();

pub fn start(
    model: &SharedModel,
    outbox: &Outbox,
    to_engine: &Sender<Input>,
) -> io::Result<Sender<(CallId, Box<Job>)>> {
    let (sender, jobs) = mpsc::channel::<(CallId, Box<Job>)>();
    let (model, outbox, to_engine) = (model.clone(), outbox.clone(), to_engine.clone());
    thread::Builder::new().name("grammars".into()).stack_size(STACK).spawn(move || {
        while let Ok((id, job)) = PULSE.wait(|| jobs.recv()) {
            match build(&model, &job) {
                Ok(grammar) => drop(to_engine.send(Input::Run(id, job, grammar))),
                Err(error) => outbox.reply::<Job>(id, Err(error)),
            }
        }
    })?;
    Ok(sender)
}

fn build(model: &SharedModel, job: &Job) -> Result<Option<Grammar>> {
    let model = model.lock().clone().ok_or_else(released)?;
    job.constraint().map(|constraint| Grammar::new(model, constraint)).transpose()
}
