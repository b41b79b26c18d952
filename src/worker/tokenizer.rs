//! The threads that turn text into tokens and back, and pictures into tiles, beside the engine's.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread;

use parking_lot::Mutex;

use super::pulse::Pulse;
use super::{Outbox, SharedModel, released};
use crate::domain::Result;
use crate::engine::Model;
use crate::protocol::{Call, CallId};

/// The tokenizer's regular expressions recurse on long words.
const STACK: usize = 256 << 20;

/// One for each thread. The server sends one long text at a time, which leaves a thread for the rest.
pub static PULSES: [Pulse; 2] = [const { Pulse::new() }; 2];

type Task = Box<dyn FnOnce(Result<Arc<Model>>, &Outbox) + Send>;

/// A task that answers the call `id` with what `work` makes of the model.
pub fn task<C: Call>(
    id: CallId,
    work: impl FnOnce(&Model) -> Result<C::Reply> + Send + 'static,
) -> Task {
    Box::new(move |model, outbox| outbox.reply::<C>(id, model.and_then(|model| work(&model))))
}

pub fn start(model: &SharedModel, outbox: &Outbox) -> io::Result<mpsc::Sender<Task>> {
    let (sender, tasks) = mpsc::channel::<Task>();
    let tasks = Arc::new(Mutex::new(tasks));
    for pulse in &PULSES {
        let (model, outbox, tasks) = (model.clone(), outbox.clone(), tasks.clone());
        thread::Builder::new().name("tokenizer".into()).stack_size(STACK).spawn(move || {
            while let Ok(task) = pulse.wait(|| tasks.lock().recv()) {
                let model = model.lock().clone().ok_or_else(released);
                task(model, &outbox);
            }
        })?;
    }
    Ok(sender)
}
