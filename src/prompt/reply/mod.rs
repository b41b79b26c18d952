//! Splits a reply into reasoning, content and tool calls while it streams.
//!
//! Every reader here takes one character at a time and never looks back further than a marker, so
//! the work is linear and the result cannot depend on how the text was cut into pushes.

mod calls;
mod json;
mod marker;
mod output;
mod reasoning;
mod xml;

pub use calls::CallReader;
use output::Output;
pub use output::{CallIds, Fragment};
pub use reasoning::ReasoningReader;

use crate::domain::Message;

#[derive(Clone)]
pub struct ReplyParser {
    reasoning: Option<ReasoningReader>,
    calls: Option<CallReader>,
    output: Output,
}

impl ReplyParser {
    pub(super) fn new(
        reasoning: Option<ReasoningReader>,
        calls: Option<CallReader>,
        ids: CallIds,
    ) -> Self {
        Self { reasoning, calls, output: Output::new(ids) }
    }

    /// For a reply of which `begun` is in the prompt already.
    pub fn after(mut self, begun: &Message) -> Self {
        if !begun.content.is_empty() {
            self.reasoning = None;
        } else if let (Some(reader), Some(_)) = (&mut self.reasoning, &begun.reasoning) {
            reader.resume();
        }
        self
    }

    /// What is now certain. Text that may yet turn out to be a marker is held back.
    pub fn push(&mut self, text: &str) -> Vec<Fragment> {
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
        (self.output.take_fragments(), self.output.into_message())
    }

    fn answer(&mut self, text: &str) {
        match &mut self.calls {
            Some(calls) => calls.read(text, &mut self.output),
            None => self.output.content(text),
        }
    }
}
