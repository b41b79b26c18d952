//! Where a reply's writer runs. A plain reply costs the same for every token, and is written on the
//! engine's thread. One with a grammar or the engine's parser may cost anything, and has its own.

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::guides::{STACK, no_thread};
use super::writer::{Ending, Writer};
use crate::domain::{Error, FinishReason, Result};
use crate::protocol::Sampled;

/// How long the other replies wait for a token, so that this one can stay in their passes.
const PATIENCE: Duration = Duration::from_millis(3);

/// What a writer made of one order.
pub struct Step {
    pub sampled: Option<Sampled>,
    pub ending: Option<Ending>,
}

enum Order<'a> {
    Sample(Cow<'a, [f32]>),
    Abort,
}

/// Takes one order at a time.
pub struct Scribe {
    pub may_be_cut: bool,
    place: Place,
    /// When it got the order whose step has not been collected.
    busy_since: Option<Instant>,
}

enum Place {
    Here { writer: Option<Box<Writer>>, step: Option<Result<Box<Step>>> },
    Away { orders: Sender<Order<'static>>, steps: Receiver<Result<Box<Step>>> },
}

impl Scribe {
    pub fn here(writer: Writer) -> Self {
        let may_be_cut = writer.may_be_cut();
        Self {
            may_be_cut,
            place: Place::Here { writer: Some(writer.into()), step: None },
            busy_since: None,
        }
    }

    /// `wake` is called after each step. The thread ends when the scribe is dropped.
    pub fn away(writer: Writer, wake: impl Fn() + Send + 'static) -> Result<Self> {
        let may_be_cut = writer.may_be_cut();
        let (orders, to_obey) = mpsc::channel();
        let (done, steps) = mpsc::channel();
        let mut writer = Some(Box::new(writer));
        let work = move || {
            for order in to_obey {
                let step = catch_unwind(AssertUnwindSafe(|| obey(&mut writer, order)));
                done.send(step.unwrap_or_else(|_| Err(Error::internal()))).ok();
                wake();
            }
        };
        thread::Builder::new()
            .name("writer".into())
            .stack_size(STACK)
            .spawn(work)
            .map_err(no_thread)?;
        Ok(Self { may_be_cut, place: Place::Away { orders, steps }, busy_since: None })
    }

    pub fn is_busy(&self) -> bool {
        self.busy_since.is_some()
    }

    pub fn sample(&mut self, logits: &[f32]) {
        self.busy_since = Some(Instant::now());
        match &mut self.place {
            Place::Here { writer, step } => {
                *step = Some(obey(writer, Order::Sample(logits.into())))
            }
            Place::Away { orders, .. } => drop(orders.send(Order::Sample(logits.to_vec().into()))),
        }
    }

    pub fn abort(&mut self) {
        self.busy_since = Some(Instant::now());
        match &mut self.place {
            Place::Here { writer, step } => *step = Some(obey(writer, Order::Abort)),
            Place::Away { orders, .. } => drop(orders.send(Order::Abort)),
        }
    }

    /// The step for the last order, if it is ready or soon will be.
    pub fn collect(&mut self) -> Option<Result<Box<Step>>> {
        let patience = PATIENCE.saturating_sub(self.busy_since?.elapsed());
        let step = match &mut self.place {
            Place::Here { step, .. } => step.take()?,
            Place::Away { steps, .. } => match steps.recv_timeout(patience) {
                Ok(step) => step,
                Err(RecvTimeoutError::Timeout) => return None,
                Err(RecvTimeoutError::Disconnected) => Err(Error::internal()),
            },
        };
        self.busy_since = None;
        Some(step)
    }
}

/// The writer is used up by the order that ends its reply.
fn obey(writer: &mut Option<Box<Writer>>, order: Order<'_>) -> Result<Box<Step>> {
    let (sampled, reason) = match (order, writer.as_mut()) {
        (Order::Sample(logits), Some(writer)) => {
            writer.sample(&logits).map(|(sampled, reason)| (Some(sampled), reason))?
        }
        _ => (None, Some(FinishReason::Aborted)),
    };
    let ending = reason.and_then(|reason| Some(writer.take()?.finish(reason)));
    Ok(Box::new(Step { sampled, ending }))
}
