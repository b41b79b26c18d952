//! Keeps a reply's opening block of reasoning apart from its answer. Only the tags, and the whitespace
//! that the template puts back around them, are taken out.

use std::mem;

use super::marker::{Expect, Seeker, Step};
use super::output::Output;
use crate::prompt::dialect::Padding;

#[derive(Clone)]
pub struct ReasoningReader {
    padding: Padding,
    phase: Phase,
    /// Padding that is dropped if it comes next.
    skip: String,
}

#[derive(Clone)]
enum Phase {
    Undecided { open: Expect, held: String },
    Reasoning(Seeker),
    Answer,
}

impl ReasoningReader {
    /// `opened` is the whitespace after the opening tag, if the prompt has that tag.
    pub fn new(padding: &Padding, opened: Option<&str>) -> Self {
        let phase = Phase::Undecided { open: Expect::new(&padding.open), held: String::new() };
        let mut reader = Self { padding: padding.clone(), phase, skip: String::new() };
        if let Some(written) = opened {
            reader.open(written);
        }
        reader
    }

    /// Writes the reasoning in `text`, and returns the part that belongs to the answer.
    pub fn read(&mut self, text: &str, output: &mut Output) -> String {
        let mut answer = String::new();
        for c in text.chars() {
            if self.skip.starts_with(c) {
                self.skip.remove(0);
                continue;
            }
            self.skip.clear();
            match &mut self.phase {
                Phase::Undecided { open, held } => {
                    held.push(c);
                    match open.push(c) {
                        Step::More => {}
                        Step::Done => self.open(""),
                        Step::Misfit => {
                            answer = mem::take(held);
                            self.phase = Phase::Answer;
                        }
                    }
                }
                Phase::Reasoning(close) => {
                    if close.push(c, |text| output.reasoning(text)).is_some() {
                        self.phase = Phase::Answer;
                        self.skip.clone_from(&self.padding.after_close);
                    }
                }
                Phase::Answer => answer.push(c),
            }
        }
        answer
    }

    pub fn finish(self, output: &mut Output) -> String {
        match self.phase {
            Phase::Undecided { held, .. } => return held,
            Phase::Reasoning(close) => output.reasoning(close.held()),
            Phase::Answer => {}
        }
        String::new()
    }

    fn open(&mut self, written_padding: &str) {
        self.phase = Phase::Reasoning(Seeker::new(&self.padding.before_close, &self.padding.close));
        self.skip = self.padding.after_open.strip_prefix(written_padding).unwrap_or("").to_owned();
    }
}
