//! Takes the fragments of the engine's parser. They still have the whitespace that the template
//! puts around reasoning and before calls, which would be doubled when the reply is sent back.

use std::mem;

use super::output::{Fragment, Output};
use crate::prompt::dialect::Padding;

#[derive(Clone)]
pub struct Unpadder {
    reasoning: Padded,
    content: Padded,
    /// Is skipped at the start of the content, if there is reasoning.
    after_reasoning: String,
}

#[derive(Clone)]
struct Padded {
    /// Is dropped if it comes next.
    skip: String,
    /// Is dropped from the end, if something else follows.
    trailer: String,
    /// Whitespace that may be the end.
    held: String,
}

impl Unpadder {
    /// `gap` is what the template puts between content and calls.
    pub fn new(padding: Option<&Padding>, gap: &str) -> Self {
        let padded = |skip: &str, trailer: &str| Padded {
            skip: skip.to_owned(),
            trailer: trailer.to_owned(),
            held: String::new(),
        };
        Self {
            reasoning: padding
                .map_or(padded("", ""), |it| padded(&it.after_open, &it.before_close)),
            content: padded("", gap),
            after_reasoning: padding.map_or("", |it| &it.after_close).to_owned(),
        }
    }

    /// For a reply of which some reasoning or content is in the prompt.
    pub fn resume(&mut self) {
        self.reasoning.skip.clear();
    }

    pub fn push(&mut self, fragment: Fragment, output: &mut Output) {
        if !matches!(fragment, Fragment::Reasoning(_)) {
            output.reasoning(&self.reasoning.end());
        }
        match fragment {
            Fragment::Reasoning(text) => {
                self.content.skip += &mem::take(&mut self.after_reasoning);
                output.reasoning(&self.reasoning.push(&text));
            }
            Fragment::Content(text) => output.content(&self.content.push(&text)),
            Fragment::ToolCall { id, name, .. } => {
                let space = self.content.end();
                output.content(if output.has_content() { &space } else { "" });
                output.begin_call(&name, Some(&id));
            }
            Fragment::ToolArguments { text, .. } => output.arguments(&text),
        }
    }

    pub fn finish(self, output: &mut Output) {
        output.reasoning(&self.reasoning.held);
        output.content(&self.content.held);
    }
}

impl Padded {
    fn push(&mut self, mut text: &str) -> String {
        while let Some(c) =
            text.chars().next().filter(|c| c.is_whitespace() && self.skip.starts_with(*c))
        {
            text = &text[c.len_utf8()..];
            self.skip.remove(0);
        }
        if !text.is_empty() {
            self.skip.clear();
        }
        let (words, space) = text.split_at(text.trim_end().len());
        let certain =
            if words.is_empty() { String::new() } else { mem::take(&mut self.held) + words };
        self.held += space;
        certain
    }

    fn end(&mut self) -> String {
        let held = mem::take(&mut self.held);
        held.strip_suffix(&self.trailer).unwrap_or(&held).to_owned()
    }
}
