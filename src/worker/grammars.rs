//! The thread that builds grammars and parsers, so that a costly schema holds up no running reply.
//! The server sends nothing about a job until it has started, so no command can overtake one that is here.

use std::io;
use std::sync::OnceLock;
use std::sync::mpsc::{self, Sender};
use std::thread;

use super::engine_loop::Input;
use super::pulse::Pulse;
use super::reader::Reader;
use super::{Outbox, SharedModel, released};
use crate::domain::{Error, ReplyFormat, Result};
use crate::engine::{Formats, Grammar};
use crate::protocol::{CallId, Job};

/// The engine recurses through a schema's references and a pattern's groups.
const STACK: usize = 64 << 20;

pub static PULSE: Pulse = Pulse::new();

/// The chat template's reply format. Set at launch, if the engine can read the template.
pub static FORMATS: OnceLock<(Formats, ReplyFormat)> = OnceLock::new();

/// What is built for one reply.
#[derive(Default)]
pub struct Guides {
    pub grammar: Option<Grammar>,
    /// Takes the place of `grammar` once the reply is reasoning.
    pub after_reasoning: Option<Grammar>,
    pub reader: Option<Reader>,
}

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
                Ok(guides) => drop(to_engine.send(Input::Run(id, job, guides.into()))),
                Err(error) => outbox.reply::<Job>(id, Err(error)),
            }
        }
    })?;
    Ok(sender)
}

fn build(model: &SharedModel, job: &Job) -> Result<Guides> {
    let model = model.lock().clone().ok_or_else(released)?;
    let (mut guides, known) = (Guides::default(), FORMATS.get());
    let Some(decoding) = job.guided() else { return Ok(guides) };
    if let Some(constraint) = &decoding.constraint {
        let grammar = |after_reasoning| {
            Grammar::new(model.clone(), known.map(|it| &it.0), constraint, after_reasoning)
        };
        let opening_tag = decoding.reasoning.as_ref().map(|tags| &tags.open);
        let both = grammar(opening_tag == Some(&None)).and_then(|first| {
            Ok((
                Some(first),
                matches!(opening_tag, Some(Some(_))).then(|| grammar(true)).transpose()?,
            ))
        });
        match both {
            // The model may never call the tool, so this refuses nothing.
            Err(_) if constraint.triggers.is_some() => {
                tracing::warn!("a strict tool's schema cannot be enforced, so calls are free")
            }
            both => (guides.grammar, guides.after_reasoning) = both?,
        }
    }
    if let Some(reading) = &decoding.reading {
        let (formats, format) = known.ok_or_else(Error::internal)?;
        guides.reader = Some(Reader::new(formats, format, reading)?);
    }
    Ok(guides)
}
