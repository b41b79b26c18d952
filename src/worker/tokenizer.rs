//! The threads that turn text into tokens and back, beside the engine's.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread;

use parking_lot::Mutex;

use super::pulse::Pulse;
use super::{Outbox, SharedModel, released};
use crate::domain::Result;
use crate::protocol::{Call, CallId, Reply};

/// The tokenizer's regular expressions recurse on long words.
const STACK: usize = 256 << 20;

/// One for each thread. The server sends one long text at a time, which leaves a thread for the rest.
pub static PULSES: [Pulse; 2] = [const { Pulse::new() }; 2];

pub fn start(model: &SharedModel, outbox: &Outbox) -> io::Result<mpsc::Sender<(CallId, Call)>> {
    let (sender, calls) = mpsc::channel();
    let calls = Arc::new(Mutex::new(calls));
    for pulse in &PULSES {
        let (model, outbox, calls) = (model.clone(), outbox.clone(), calls.clone());
        thread::Builder::new().name("tokenizer".into()).stack_size(STACK).spawn(move || {
            while let Ok((id, call)) = pulse.wait(|| calls.lock().recv()) {
                outbox.reply(id, translate(&model, call));
            }
        })?;
    }
    Ok(sender)
}

fn translate(model: &SharedModel, call: Call) -> Result<Reply> {
    let model = model.lock().clone().ok_or_else(released)?;
    Ok(match call {
        Call::Tokenize { text, add_special } => Reply::Tokens(model.tokenize(&text, add_special)),
        Call::Detokenize { tokens, skip_special } => {
            Reply::Text(model.detokenize(&tokens, skip_special))
        }
        Call::Launch(_) | Call::Load(_) | Call::Run(_) | Call::Keep(_) => {
            unreachable!("these go to the engine's thread")
        }
    })
}
