//! Calls written as `<function=f>` with one `<parameter=key>` block an argument, turned into JSON.
//! Values carry no quotes, so the tool's schema decides which of them are text.

use super::bare::{Parameter, Signature, escaped};
use super::json::Extent;
use super::marker::{Expect, Seeker, Step};
use super::output::Output;
use crate::prompt::tools::is_name_character;

pub const FUNCTION: &str = "<function=";
pub const PARAMETER: &str = "<parameter=";
pub const END_PARAMETER: &str = "</parameter>";
const END_FUNCTION: &str = "</function>";

#[derive(Clone)]
pub struct XmlCall {
    at: At,
    /// Index into the tools, once the name is read.
    tool: usize,
    has_parameters: bool,
}

#[derive(Clone)]
enum At {
    Start(Expect),
    Name(String),
    /// The start of the next tag.
    Tag(String),
    Key(String),
    Value(BareValue),
    /// A constrained call may have a JSON object in place of its parameters.
    Json(Extent),
    End(Expect),
}

impl XmlCall {
    pub fn new(is_at_name: bool) -> Self {
        let at =
            if is_at_name { At::Name(String::new()) } else { At::Start(Expect::new(FUNCTION)) };
        Self { at, tool: 0, has_parameters: false }
    }

    pub fn push(&mut self, c: char, tools: &[Signature], output: &mut Output) -> Step {
        match &mut self.at {
            At::Start(open) => match open.push(c) {
                Step::Done => self.at = At::Name(String::new()),
                step => return step,
            },
            At::Name(name) if is_name_character(c) => name.push(c),
            At::Name(name) => {
                let Some(tool) = tools.iter().position(|tool| c == '>' && tool.name == *name)
                else {
                    return Step::Misfit;
                };
                output.begin_call(name, None);
                self.tool = tool;
                self.at = At::Tag(String::new());
            }
            At::Tag(tag) if tag.is_empty() && c.is_whitespace() => {}
            At::Tag(tag) if tag.is_empty() && c == '{' && !self.has_parameters => {
                self.at = At::Json(Extent::default());
                return self.push(c, tools, output);
            }
            At::Tag(tag) => {
                tag.push(c);
                if tag == PARAMETER {
                    output.arguments(if self.has_parameters { ", \"" } else { "{\"" });
                    self.has_parameters = true;
                    self.at = At::Key(String::new());
                } else if tag == END_FUNCTION {
                    output.arguments(if self.has_parameters { "}" } else { "{}" });
                    return Step::Done;
                } else if !PARAMETER.starts_with(&**tag) && !END_FUNCTION.starts_with(&**tag) {
                    output.arguments(if self.has_parameters { "}" } else { "{}" });
                    return Step::Misfit;
                }
            }
            At::Key(key) if c == '>' => {
                let parameter = tools[self.tool].parameter(key);
                output.arguments("\": ");
                self.at = At::Value(BareValue::new(parameter));
            }
            At::Key(key) => {
                key.push(c);
                output.arguments(&escaped(c.encode_utf8(&mut [0; 4])));
            }
            At::Value(value) => {
                if value.push(c, output) == Step::Done {
                    self.at = At::Tag(String::new());
                }
            }
            At::Json(arguments) => match arguments.stream(c, output) {
                Step::Done => self.at = At::End(Expect::new(END_FUNCTION)),
                step => return step,
            },
            At::End(close) => return close.push(c),
        }
        Step::More
    }

    pub fn cut_short(self, output: &mut Output) {
        if let At::Value(BareValue { close, undecided, .. }) = self.at {
            match undecided {
                Some(text) => output.arguments(&(text + close.held())),
                None => output.arguments(&escaped(close.held())),
            }
        }
    }
}

#[derive(Clone)]
struct BareValue {
    parameter: Parameter,
    close: Seeker,
    at_start: bool,
    /// The text so far, until it is known to be a string and streams.
    undecided: Option<String>,
}

impl BareValue {
    fn new(parameter: Parameter) -> Self {
        let close = Seeker::new("\n", END_PARAMETER);
        Self { parameter, close, at_start: true, undecided: Some(String::new()) }
    }

    fn push(&mut self, c: char, output: &mut Output) -> Step {
        if std::mem::take(&mut self.at_start) && c == '\n' {
            return Step::More;
        }
        let closed = self.close.push(c, |text| match &mut self.undecided {
            Some(so_far) => so_far.push_str(text),
            None => output.arguments(&escaped(text)),
        });
        if let Some(start) = self.undecided.take_if(|so_far| self.parameter.is_string(so_far)) {
            output.arguments(&format!("\"{}", escaped(&start)));
        }
        if closed.is_none() {
            return Step::More;
        }
        match &self.undecided {
            Some(whole) => output.arguments(&self.parameter.json(whole)),
            None => output.arguments("\""),
        }
        Step::Done
    }
}
