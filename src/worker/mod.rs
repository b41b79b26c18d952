//! The child process that runs the engine. It does as it is told over its standard input, which is
//! a socket, and exits when that closes, so it cannot outlive its server.
//!
//! One thread reads commands, one tokenizes, and one owns the slots and runs plan, run, apply.

mod engine_loop;
mod plan;
mod reply_text;
mod sequence;
mod setup;
mod slots;

use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::Context;
use parking_lot::Mutex;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;

use crate::domain::{ErrorKind, Result};
use crate::engine::Model;
use crate::protocol::{self, Call, CallId, Command, Event, Launch, Ready, Reply};
use crate::sys::SharedMemory;

/// The tokenizer's regular expressions recurse on long words.
const TOKENIZER_STACK: usize = 256 << 20;

/// Empty while the weights are released.
type SharedModel = Arc<Mutex<Option<Arc<Model>>>>;

pub fn run() -> anyhow::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"snapserve")?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let memory = SharedMemory::accept(&socket)
        .context("the worker is started by `snapserve serve`, not by hand")?;
    let outbox = Outbox(Arc::new(Mutex::new(socket.try_clone()?)));
    let mut inbox = BufReader::new(socket);
    let launch: Launch = protocol::read_frame(&mut inbox)?;

    // The server bounds both queues: by its slots, and by its open requests.
    let (to_engine, commands) = mpsc::channel();
    let (to_tokenizer, texts) = mpsc::channel();
    thread::Builder::new().name("commands".into()).spawn(move || {
        while let Ok(command) = protocol::read_frame(&mut inbox) {
            match command {
                Command::Call(id, call @ (Call::Tokenize { .. } | Call::Detokenize { .. })) => {
                    to_tokenizer.send((id, call)).ok()
                }
                command => to_engine.send(command).ok(),
            };
        }
        crate::sys::exit_now(0);
    })?;

    let model = SharedModel::default();
    let (runtime, ready) = match setup::start(launch, memory, model.clone()) {
        Ok(started) => started,
        Err(error) => {
            outbox.send(&Err::<Ready, _>(format!("{error:#}")));
            crate::sys::exit_now(1);
        }
    };
    outbox.send(&Ok::<_, String>(ready));

    let replies = outbox.clone();
    thread::Builder::new().name("tokenizer".into()).stack_size(TOKENIZER_STACK).spawn(
        move || {
            for (id, call) in texts {
                replies.reply(id, translate(&model, call));
            }
        },
    )?;
    engine_loop::run(runtime, &commands, &outbox)
}

fn translate(model: &SharedModel, call: Call) -> Result<Reply> {
    let model = model.lock().clone().ok_or_else(released)?;
    Ok(match call {
        Call::Tokenize { text, add_special } => Reply::Tokens(model.tokenize(&text, add_special)),
        Call::Detokenize { tokens, skip_special } => {
            Reply::Text(model.detokenize(&tokens, skip_special))
        }
        Call::Load(_) | Call::Run(_) | Call::Keep(_) => {
            unreachable!("these go to the engine's thread")
        }
    })
}

fn released() -> crate::domain::Error {
    ErrorKind::Unavailable.because("the model's memory is released; call /resume_memory_occupation")
}

#[derive(Clone)]
struct Outbox(Arc<Mutex<UnixStream>>);

impl Outbox {
    fn send(&self, message: &impl Serialize) {
        // A failed write means that the server is gone, which the reading thread acts on.
        self.0.lock().write_all(&protocol::encode(message)).ok();
    }

    fn reply(&self, id: CallId, reply: Result<Reply>) {
        self.send(&Event::Reply(id, reply));
    }
}
