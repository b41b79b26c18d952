//! Where a reply's writer runs. A plain reply costs the same for every token, and is written on the
//! engine's thread. One with a grammar or the engine's parser may cost anything, and has its own.

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::guides::{STACK, no_thread};
use super::writer::{Ending, Writer};
use crate::domain::{Error, FinishReason, Result, Token};
use crate::protocol::Sampled;

/// How long the other replies wait for a token, so that this one can stay in their passes.
const PATIENCE: Duration = Duration::from_millis(3);
/// And how much longer for each token of a draft.
const DRAFT_PATIENCE: Duration = Duration::from_millis(1);

/// What a writer made of one order.
pub struct Step {
    pub sampled: Vec<Sampled>,
    /// What the reply's grammar demands after them.
    pub forced: Vec<Token>,
    pub ending: Option<Ending>,
}

enum Order<'a> {
    /// The logits after the reply's last token, and after each token of the draft.
    Sample {
        logits: Cow<'a, [f32]>,
        draft: Cow<'a, [Token]>,
    },
    Abort,
}

impl Order<'_> {
    fn into_owned(self) -> Order<'static> {
        match self {
            Self::Sample { logits, draft } => Order::Sample {
                logits: logits.into_owned().into(),
                draft: draft.into_owned().into(),
            },
            Self::Abort => Order::Abort,
        }
    }
}

/// Takes one order at a time.
pub struct Scribe {
    pub may_be_cut: bool,
    place: Place,
    /// When the step for its last order is due, until that has been collected.
    due: Option<Instant>,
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
            due: None,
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
        Ok(Self { may_be_cut, place: Place::Away { orders, steps }, due: None })
    }

    pub fn is_busy(&self) -> bool {
        self.due.is_some()
    }

    /// Samples one token, and then another for as long as the last was the draft's.
    pub fn sample(&mut self, logits: &[f32], draft: &[Token]) {
        let patience = PATIENCE + DRAFT_PATIENCE * draft.len() as u32;
        self.give(Order::Sample { logits: logits.into(), draft: draft.into() }, patience);
    }

    pub fn abort(&mut self) {
        self.give(Order::Abort, PATIENCE);
    }

    fn give(&mut self, order: Order<'_>, patience: Duration) {
        match &mut self.place {
            Place::Here { writer, step } => *step = Some(obey(writer, order)),
            Place::Away { orders, .. } => drop(orders.send(order.into_owned())),
        }
        self.due = Some(Instant::now() + patience);
    }

    /// The step for the last order, if it is ready or soon will be.
    pub fn collect(&mut self) -> Option<Result<Box<Step>>> {
        let patience = self.due?.saturating_duration_since(Instant::now());
        let step = match &mut self.place {
            Place::Here { step, .. } => step.take()?,
            Place::Away { steps, .. } => match steps.recv_timeout(patience) {
                Ok(step) => step,
                Err(RecvTimeoutError::Timeout) => return None,
                Err(RecvTimeoutError::Disconnected) => Err(Error::internal()),
            },
        };
        self.due = None;
        Some(step)
    }
}

/// The writer is used up by the order that ends its reply.
fn obey(writer: &mut Option<Box<Writer>>, order: Order<'_>) -> Result<Box<Step>> {
    let (sampled, reason) = match (order, writer.as_mut()) {
        (Order::Sample { logits, draft }, Some(writer)) => sample_along(writer, &logits, &draft)?,
        _ => (Vec::new(), Some(FinishReason::Aborted)),
    };
    let ending = reason.and_then(|reason| Some(writer.take()?.finish(reason)));
    let forced = writer.as_deref().map(Writer::forced).unwrap_or_default();
    Ok(Box::new(Step { sampled, forced, ending }))
}

/// The writer sees only logits that follow its own tokens, so it cannot tell that there is a draft.
fn sample_along(
    writer: &mut Writer,
    logits: &[f32],
    draft: &[Token],
) -> Result<(Vec<Sampled>, Option<FinishReason>)> {
    let mut all = Vec::new();
    for row in logits.chunks(logits.len() / (draft.len() + 1)) {
        let (sampled, reason) = writer.sample(row)?;
        let was_drafted = draft.get(all.len()) == Some(&sampled.token);
        all.push(sampled);
        if reason.is_some() || !was_drafted {
            return Ok((all, reason));
        }
    }
    unreachable!("the last row follows the whole draft")
}
