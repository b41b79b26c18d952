//! The child process that runs the engine. It does as it is told over its standard input, which is
//! a socket, and exits when that closes, so it cannot outlive its server.
//!
//! One thread reads commands, two tokenize, and one owns the slots and runs the forward passes. A
//! reply with a grammar or the engine's parser has a thread of its own.

mod batching;
mod drafts;
mod engine_loop;
mod fit;
mod guides;
mod leash;
mod mirror;
mod passes;
mod pictures;
mod pooling;
mod pulse;
mod schedule;
mod scribe;
mod sequence;
mod setup;
mod shown;
mod sizing;
mod sliding;
mod slots;
mod tokenizer;
mod writer;

use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use anyhow::{Context, bail};
use parking_lot::Mutex;
use rustix::process::{Signal, set_parent_process_death_signal};

use self::engine_loop::Input;
pub use self::fit::run as fit;
pub use self::guides::{STACK as GUIDE_STACK, Workshop, no_thread};
use self::pulse::Pulse;
use self::tokenizer::task;
pub use self::writer::Writer;
use crate::domain::{Error, ErrorKind, Result};
use crate::engine::Model;
use crate::protocol::{
    self, AnyCall, Arrange, Call, CallId, Command, Detokenize, Event, Guide, Launch, Tokenize,
};
use crate::sys::SharedMemory;

/// The pulse of the thread that owns the slots.
static ENGINE: Pulse = Pulse::new();

/// Empty while the weights are released.
type SharedModel = Arc<Mutex<Option<Arc<Model>>>>;

pub fn run() -> anyhow::Result<()> {
    // A stopped process would not see its socket close.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"snapserve")?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let memory = SharedMemory::accept(&socket)
        .context("the worker is started by `snapserve serve`, not by hand")?;
    let outbox = Outbox(Arc::new(Mutex::new(socket.try_clone()?)));
    let mut inbox = BufReader::new(socket);
    let Command::Call(id, AnyCall::Launch(launch)) = protocol::read_frame(&mut inbox)? else {
        bail!("the first command must be the launch");
    };

    // The server bounds every queue: by its slots, and by its open requests.
    let model = SharedModel::default();
    let (to_engine, inputs) = mpsc::channel();
    let wake = to_engine.clone();
    let workshop = Arc::new(OnceLock::<Arc<Workshop>>::new());
    let launched = workshop.clone();
    let (to_tokenizer, answers) = (tokenizer::start(&model, &outbox)?, outbox.clone());
    let pulses: Vec<_> = tokenizer::PULSES.iter().chain([&ENGINE]).collect();
    let reader = thread::Builder::new().name("commands".into()).spawn(move || {
        while let Ok(command) = protocol::read_frame(&mut inbox) {
            match command {
                Command::Ping if pulse::all_alive(&pulses) => answers.send(&Event::Alive),
                Command::Ping => {}
                Command::Signal(signal) => drop(to_engine.send(Input::Signal(signal))),
                Command::Call(id, call) => match call {
                    AnyCall::Launch(_) => answers.reply::<Launch>(id, Err(Error::internal())),
                    AnyCall::Tokenize(it) => {
                        let work =
                            move |model: &Model| Ok(model.tokenize(&it.text, it.add_special));
                        drop(to_tokenizer.send(task::<Tokenize>(id, work)))
                    }
                    AnyCall::Detokenize(it) => {
                        let work =
                            move |model: &Model| Ok(model.detokenize(&it.tokens, it.skip_special));
                        drop(to_tokenizer.send(task::<Detokenize>(id, work)))
                    }
                    AnyCall::Arrange(size) => {
                        let work = move |model: &Model| pictures::arrange(model, *size);
                        drop(to_tokenizer.send(task::<Arrange>(id, work)))
                    }
                    AnyCall::Encode(file) => {
                        let to_engine = to_engine.clone();
                        drop(to_tokenizer.send(Box::new(move |model, _| {
                            let prepared = model.and_then(|model| pictures::prepare(&model, *file));
                            drop(to_engine.send(Input::Encode(id, prepared)))
                        })))
                    }
                    AnyCall::Guide(guide) => match workshop.get() {
                        Some(workshop) => workshop.begin(id, *guide, &answers),
                        None => answers.reply::<Guide>(id, Err(Error::internal())),
                    },
                    AnyCall::Job(job) => drop(to_engine.send(Input::Run(id, job))),
                    AnyCall::Memory(memory) => drop(to_engine.send(Input::SetMemory(id, *memory))),
                },
            }
        }
        crate::sys::exit_now(0);
    })?;

    match setup::start(*launch, memory, model) {
        Ok((runtime, ready)) => {
            launched.get_or_init(|| runtime.workshop.clone());
            outbox.reply::<Launch>(id, Ok(ready));
            engine_loop::run(runtime, &inputs, wake, &outbox)
        }
        Err(error) => {
            outbox.reply::<Launch>(id, Err(ErrorKind::Unsupported.because(format!("{error:#}"))));
            // The server ends this process, so that it cannot take the refusal for a crash.
            reader.join().ok();
            Ok(())
        }
    }
}

fn released() -> Error {
    ErrorKind::Unavailable.because("the model's memory is released; call /resume_memory_occupation")
}

#[derive(Clone)]
struct Outbox(Arc<Mutex<UnixStream>>);

impl Outbox {
    fn send(&self, event: &Event) {
        // A failed write means that the server is gone, which the reading thread acts on.
        self.0.lock().write_all(&protocol::encode(event)).ok();
    }

    fn reply<C: Call>(&self, id: CallId, reply: Result<C::Reply>) {
        self.send(&Event::Reply(id, reply.map(C::pack)));
    }
}
