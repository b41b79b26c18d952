//! Calls written as `<function=f>` with one `<parameter=key>` block an argument, turned into JSON.
//! Values carry no quotes, so the tool's schema decides which of them are text.

use serde_json::Value;

use super::json::Extent;
use super::marker::{Expect, Seeker, Step};
use super::output::Output;
use crate::domain::parse_json;
use crate::prompt::tojson::quote;
use crate::prompt::tools::{Tool, is_name_character};

pub const FUNCTION: &str = "<function=";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";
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
    Value(Parameter),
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

    pub fn push(&mut self, c: char, tools: &[Tool], output: &mut Output) -> Step {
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
                let schema = &tools[self.tool].parameters["properties"][key.as_str()];
                output.arguments("\": ");
                self.at = At::Value(Parameter::new(schema, output));
            }
            At::Key(key) => {
                key.push(c);
                write_escaped(c.encode_utf8(&mut [0; 4]), output);
            }
            At::Value(parameter) => {
                if parameter.push(c, output) == Step::Done {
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
        if let At::Value(Parameter { close, typed, .. }) = self.at {
            match typed {
                Some(typed) => output.arguments(&(typed.text + close.held())),
                None => write_escaped(close.held(), output),
            }
        }
    }
}

#[derive(Clone)]
struct Parameter {
    close: Seeker,
    at_start: bool,
    /// `None` for text, which streams.
    typed: Option<Typed>,
}

/// A value that may not be text, and so must be read whole.
#[derive(Clone)]
struct Typed {
    text: String,
    /// The schema allows text or null, so `42` is text.
    text_or_null: bool,
}

impl Parameter {
    fn new(schema: &Value, output: &mut Output) -> Self {
        let typed = if schema["type"] == "string" {
            output.arguments("\"");
            None
        } else {
            let listed = schema["type"].as_array().into_iter().flatten();
            let choices =
                schema["anyOf"].as_array().into_iter().flatten().map(|choice| &choice["type"]);
            let mut types = listed.chain(choices).filter(|kind| *kind != "null").peekable();
            let text_or_null = types.peek().is_some() && types.all(|kind| kind == "string");
            Some(Typed { text: String::new(), text_or_null })
        };
        Self { close: Seeker::new("\n", END_PARAMETER), at_start: true, typed }
    }

    fn push(&mut self, c: char, output: &mut Output) -> Step {
        if std::mem::take(&mut self.at_start) && c == '\n' {
            return Step::More;
        }
        let closed = self.close.push(c, |text| match &mut self.typed {
            Some(typed) => typed.text.push_str(text),
            None => write_escaped(text, output),
        });
        if closed.is_none() {
            return Step::More;
        }
        output.arguments(&self.typed.as_ref().map_or_else(|| "\"".to_owned(), Typed::json));
        Step::Done
    }
}

impl Typed {
    /// Templates print scalars as Python does, and models follow them.
    fn json(&self) -> String {
        match self.text.trim() {
            "None" | "null" => "null".to_owned(),
            _ if self.text_or_null => quote(&self.text),
            "True" => "true".to_owned(),
            "False" => "false".to_owned(),
            json if parse_json::<Value>(json).is_ok_and(|value| !value.is_string()) => {
                json.to_owned()
            }
            _ => quote(&self.text),
        }
    }
}

fn write_escaped(text: &str, output: &mut Output) {
    let quoted = quote(text);
    output.arguments(&quoted[1..quoted.len() - 1]);
}
