//! Builds what a reply is held to and parsed with, before the reply has a slot.
//!
//! Each is built on a thread of its own, at the lowest priority, so that a costly schema holds up
//! neither another tenant's nor the engine. The server sends one of each tenant's at a time.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::thread;

use parking_lot::Mutex;

use super::Outbox;
use crate::domain::{ChatTraits, Error, ErrorKind, Onset, Result, Vocabulary};
use crate::engine::{Formats, Grammar, Grammars, Parser};
use crate::prompt::Markers;
use crate::protocol::{CallId, Guide};

/// Compiling recurses through a schema, and parsing through a reply's values.
pub const STACK: usize = 256 << 20;
const LOWEST_PRIORITY: i32 = 19;

/// What is built for one reply.
#[derive(Default)]
pub struct Guides {
    pub grammar: Option<(Grammar, Onset)>,
    pub parser: Option<Parser>,
}

/// What guides are built from, and those that wait for their jobs.
pub struct Workshop {
    pub vocabulary: Arc<Vocabulary>,
    /// Absent if the engine cannot read the chat template.
    formats: Option<Formats>,
    /// Made when it is first needed, since it takes time and memory in proportion to the vocabulary.
    grammars: OnceLock<Result<Grammars>>,
    built: Mutex<HashMap<CallId, Guides>>,
}

impl Workshop {
    /// Adds the format of a template's replies to `traits`. The template decides which control
    /// tokens a reply shows, so the vocabulary depends on it.
    pub fn new(
        template: &str,
        traits: &mut ChatTraits,
        vocabulary: impl FnOnce(&Markers) -> Vocabulary,
    ) -> Arc<Self> {
        let formats = Formats::new(template, &traits.bos, &traits.eos);
        traits.format = formats.as_ref().and_then(Formats::reply_format);
        let vocabulary = vocabulary(&Markers::of(template, traits)).into();
        Arc::new(Self { vocabulary, formats, grammars: OnceLock::new(), built: Mutex::default() })
    }

    /// Answers the call `id` once its guides can be taken.
    pub(super) fn begin(self: &Arc<Self>, id: CallId, guide: Guide, outbox: &Outbox) {
        let workshop = self.clone();
        let answers = outbox.clone();
        let work = move || {
            // On Linux this concerns the calling thread alone.
            rustix::process::setpriority_process(None, LOWEST_PRIORITY).ok();
            let built =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| workshop.build(guide)));
            let kept = built.unwrap_or_else(|_| Err(Error::internal())).map(|guides| {
                workshop.built.lock().insert(id, guides);
            });
            answers.reply::<Guide>(id, kept);
        };
        if let Err(error) =
            thread::Builder::new().name("guide".into()).stack_size(STACK).spawn(work)
        {
            outbox.reply::<Guide>(id, Err(no_thread(error)));
        }
    }

    pub fn take(&self, id: CallId) -> Option<Guides> {
        self.built.lock().remove(&id)
    }

    pub fn build(&self, guide: Guide) -> Result<Guides> {
        let mut guides = Guides::default();
        if let Some(constraint) = guide.constraint {
            let grammars = self.grammars.get_or_init(|| Grammars::new(&self.vocabulary));
            let grammar = grammars.as_ref().map_err(Error::clone)?.compile(constraint.grammar)?;
            guides.grammar = Some((grammar, constraint.onset));
        }
        if let Some(tools) = guide.parsed_tools {
            guides.parser =
                Some(self.formats.as_ref().ok_or_else(Error::internal)?.parser(&tools)?);
        }
        Ok(guides)
    }
}

pub fn no_thread(error: std::io::Error) -> Error {
    ErrorKind::Overloaded.because(format!("the worker cannot start another thread: {error}"))
}
