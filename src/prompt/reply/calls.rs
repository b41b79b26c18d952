//! Finds tool calls in an answer. Text is held from a call's marker until it names a declared tool
//! and opens its arguments; if it turns out to be anything else, all of it is content.

use std::mem;

use super::Signature;
use super::json::{NamedCall, ObjectCall};
use super::marker::{Expect, Seeker, Step};
use super::output::Output;
use super::xml::{FUNCTION, XmlCall};
use crate::prompt::dialect::{Body, Syntax};

#[derive(Clone)]
pub struct CallReader {
    syntax: Syntax,
    tools: Vec<Signature>,
    marker: Seeker,
    phase: Phase,
    /// Text that is content unless a call claims it.
    held: String,
    /// The call being read has been announced, so there is no way back.
    announced: bool,
}

#[derive(Clone)]
enum Phase {
    Content,
    ListStart(Expect),
    Object(ObjectCall),
    Named(NamedCall),
    Xml(XmlCall),
    Closing(Expect),
    /// Whitespace here only separates calls, unless content follows.
    AfterCall,
}

impl CallReader {
    pub fn new(syntax: Syntax, gap: &str, tools: Vec<Signature>) -> Self {
        Self {
            syntax,
            tools,
            marker: match syntax.body() {
                // Models of this dialect sometimes leave the outer tag out.
                Body::Xml => Seeker::new(gap, syntax.open()).or(FUNCTION),
                _ => Seeker::new(gap, syntax.open()),
            },
            phase: if syntax.open().is_empty() {
                Phase::Object(ObjectCall::bare())
            } else {
                Phase::Content
            },
            held: String::new(),
            announced: false,
        }
    }

    pub fn read(&mut self, text: &str, output: &mut Output) {
        text.chars().for_each(|c| self.push(c, output));
    }

    /// A call that was cut short keeps the arguments that it got to, and is dropped if it got to none.
    pub fn finish(self, is_cut: bool, output: &mut Output) {
        match self.phase {
            Phase::Xml(call) if self.announced => call.cut_short(output),
            Phase::AfterCall => {}
            _ if self.announced => {}
            Phase::Object(call) if is_cut && call.is_certain() => {}
            Phase::ListStart(_) | Phase::Named(_) | Phase::Xml(_) if is_cut => {}
            _ => output.content(&(self.held + self.marker.held())),
        }
    }

    fn push(&mut self, c: char, output: &mut Output) {
        let before = output.progress();
        let step = match &mut self.phase {
            Phase::AfterCall if c.is_whitespace() => Step::More,
            Phase::Content | Phase::AfterCall => return self.push_content(c, output),
            Phase::Closing(_) if c == ',' && self.syntax.body() == Body::List => {
                self.begin(Phase::Object(ObjectCall::marked()));
                Step::More
            }
            Phase::ListStart(expected) | Phase::Closing(expected) => expected.push(c),
            Phase::Object(call) => call.push(c, &self.tools, output),
            Phase::Named(call) => call.push(c, &self.tools, output),
            Phase::Xml(call) => call.push(c, &self.tools, output),
        };
        if step != Step::Misfit {
            self.held.push(c);
            if output.progress() != before {
                self.announced = true;
                self.held.clear();
            }
        }
        match step {
            Step::More => {}
            Step::Done if matches!(self.phase, Phase::ListStart(_)) => {
                self.begin(Phase::Object(ObjectCall::marked()));
            }
            Step::Done => self.close(),
            Step::Misfit => self.recover(c, output),
        }
    }

    fn push_content(&mut self, c: char, output: &mut Output) {
        self.phase = Phase::Content;
        self.announced = false;
        let mut release = |text: &str| {
            output.content(&mem::take(&mut self.held));
            output.content(text);
        };
        if self.syntax.open().is_empty() {
            release(c.encode_utf8(&mut [0; 4]));
        } else if let Some(marker) = self.marker.push(c, release) {
            self.held.push_str(&marker);
            self.begin(match self.syntax.body() {
                Body::Object => Phase::Object(ObjectCall::marked()),
                Body::List => Phase::ListStart(Expect::new("[")),
                Body::Named => Phase::Named(NamedCall::default()),
                Body::Xml => Phase::Xml(XmlCall::new(marker.ends_with(FUNCTION))),
            });
        }
    }

    fn begin(&mut self, phase: Phase) {
        self.phase = phase;
        self.announced = false;
    }

    fn close(&mut self) {
        self.held.clear();
        self.phase = match self.phase {
            Phase::Closing(_) => Phase::AfterCall,
            _ if self.syntax.close().is_empty() => Phase::AfterCall,
            _ => Phase::Closing(Expect::new(self.syntax.close())),
        };
    }

    /// Gives held text back as content, and reads `c` again, since it may begin a marker.
    fn recover(&mut self, c: char, output: &mut Output) {
        let held = mem::take(&mut self.held);
        let (text, space) = held.split_at(held.trim_end().len());
        if self.announced && text.is_empty() {
            // Small models forget a closing brace or tag; the call stands.
            self.close();
        } else {
            output.content(text);
            self.begin(Phase::Content);
        }
        self.read(space, output);
        self.push(c, output);
    }
}
