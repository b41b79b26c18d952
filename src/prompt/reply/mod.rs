//! Splits a reply into reasoning, content and tool calls while it streams.
//!
//! Every reader here takes one character at a time and never looks back further than a marker, so
//! the work is linear and the result cannot depend on how the text was cut into pushes.

mod calls;
mod json;
mod marker;
mod output;
mod parsed;
mod reasoning;
mod xml;

pub use calls::CallReader;
use output::Output;
pub use output::{CallIds, Fragment};
pub use parsed::Unpadder;
pub use reasoning::ReasoningReader;

use crate::domain::Message;

#[derive(Clone)]
pub struct ReplyParser {
    reasoning: Option<ReasoningReader>,
    calls: Option<CallReader>,
    /// Present, in place of the readers, where the engine parses the reply.
    parsed: Option<Unpadder>,
    output: Output,
}

impl ReplyParser {
    pub(super) fn new(
        reasoning: Option<ReasoningReader>,
        calls: Option<CallReader>,
        ids: CallIds,
    ) -> Self {
        Self { reasoning, calls, parsed: None, output: Output::new(ids) }
    }

    pub(super) fn of_parsed(unpadder: Unpadder, ids: CallIds) -> Self {
        Self { parsed: Some(unpadder), ..Self::new(None, None, ids) }
    }

    /// Takes sampled text and what the engine parsed of it, and reads the one that it was made for.
    pub fn push_sampled(&mut self, text: &str, parsed: Vec<Fragment>) -> Vec<Fragment> {
        let Some(unpadder) = &mut self.parsed else { return self.push(text) };
        parsed.into_iter().for_each(|fragment| unpadder.push(fragment, &mut self.output));
        self.output.take_fragments()
    }

    /// What is now certain. Text that may yet turn out to be a marker is held back.
    pub(super) fn push(&mut self, text: &str) -> Vec<Fragment> {
        match &mut self.reasoning {
            Some(reasoning) => {
                let answer = reasoning.read(text, &mut self.output);
                self.answer(&answer);
            }
            None => self.answer(text),
        }
        self.output.take_fragments()
    }

    /// What was still held back, and the message that all the fragments add up to.
    pub fn finish(mut self) -> (Vec<Fragment>, Message) {
        if let Some(reasoning) = self.reasoning.take() {
            let answer = reasoning.finish(&mut self.output);
            self.answer(&answer);
        }
        if let Some(calls) = self.calls {
            calls.finish(&mut self.output);
        }
        if let Some(unpadder) = self.parsed {
            unpadder.finish(&mut self.output);
        }
        (self.output.take_fragments(), self.output.into_message())
    }

    fn answer(&mut self, text: &str) {
        match &mut self.calls {
            Some(calls) => calls.read(text, &mut self.output),
            None => self.output.content(text),
        }
    }
}
