//! Calls whose arguments are JSON. The arguments pass through byte for byte.

use std::mem;

use super::Signature;
use super::marker::Step;
use super::output::Output;
use crate::domain::parse_json;
use crate::prompt::dialect::{ARGS, CALL_ID};
use crate::prompt::tools::is_name_character;

/// Follows a JSON object or string to its end, without judging what is inside.
#[derive(Clone, Default)]
pub struct Extent {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Extent {
    fn push(&mut self, c: char) -> Step {
        match c {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            // A closing tag, where the model lost count of its braces.
            '<' => return Step::Misfit,
            _ => {}
        }
        if self.depth == 0 && !self.in_string { Step::Done } else { Step::More }
    }

    /// Takes `c` as part of the latest call's arguments.
    pub fn stream(&mut self, c: char, output: &mut Output) -> Step {
        let step = self.push(c);
        if step != Step::Misfit {
            output.arguments(c.encode_utf8(&mut [0; 4]));
        }
        step
    }
}

/// `{"name": "f", "arguments": {...}}`. Arguments stream if the name came first, and otherwise wait
/// for the end of the object.
#[derive(Clone, Default)]
pub struct ObjectCall {
    /// With no marker to vouch for it, a name alone is no call.
    needs_arguments: bool,
    at: At,
    field: Field,
    token: String,
    extent: Extent,
    name: Option<String>,
    arguments: Option<String>,
    streamed: bool,
}

#[derive(Clone, Copy, Default)]
enum At {
    #[default]
    Start,
    BeforeKey,
    Key,
    AfterKey,
    BeforeValue,
    Value,
    Arguments,
    AfterValue,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Field {
    Name,
    Arguments,
    #[default]
    Other,
}

impl ObjectCall {
    pub fn marked() -> Self {
        Self::default()
    }

    pub fn bare() -> Self {
        Self { needs_arguments: true, ..Self::default() }
    }

    /// Whether the text so far can hardly be anything but a call.
    pub fn is_certain(&self) -> bool {
        !self.needs_arguments || self.name.is_some()
    }

    pub fn push(&mut self, c: char, tools: &[Signature], output: &mut Output) -> Step {
        self.at = match (self.at, c) {
            (At::Arguments, _) => match self.extent.stream(c, output) {
                Step::Done => At::AfterValue,
                step => return step,
            },
            (At::Key | At::Value, _) => return self.push_token(c, tools),
            _ if c.is_whitespace() => self.at,
            (At::Start, '{') | (At::AfterValue, ',') => At::BeforeKey,
            (At::AfterKey, ':') => At::BeforeValue,
            (At::AfterValue, '}') => return self.end(output),
            (At::BeforeKey, '"') | (At::BeforeValue, '"' | '{') => {
                self.at = self.begin_token(c, output);
                return self.push(c, tools, output);
            }
            _ => return Step::Misfit,
        };
        Step::More
    }

    fn begin_token(&mut self, c: char, output: &mut Output) -> At {
        match (self.at, &self.name) {
            (At::BeforeKey, _) => At::Key,
            (_, Some(name)) if c == '{' && self.field == Field::Arguments => {
                output.begin_call(name, None);
                self.streamed = true;
                At::Arguments
            }
            _ => At::Value,
        }
    }

    fn push_token(&mut self, c: char, tools: &[Signature]) -> Step {
        self.token.push(c);
        match self.extent.push(c) {
            Step::Done => {
                let token = mem::take(&mut self.token);
                self.accept(token, tools).map_or(Step::Misfit, |()| Step::More)
            }
            step => step,
        }
    }

    /// Notes a finished key or value, if a call can have it.
    fn accept(&mut self, token: String, tools: &[Signature]) -> Option<()> {
        let text = serde_json::from_str::<String>(&token).ok();
        if matches!(self.at, At::Key) {
            self.field = match text?.as_str() {
                "arguments" | "parameters" if !self.streamed && self.arguments.is_none() => {
                    Field::Arguments
                }
                "name" if self.name.is_none() => Field::Name,
                "id" | "type" => Field::Other,
                _ => return None,
            };
            self.at = At::AfterKey;
            return Some(());
        }
        match self.field {
            Field::Name => self.name = Some(text.filter(|name| is_declared(name, tools))?),
            Field::Arguments => {
                // Some models quote the object, as the OpenAI API does.
                let arguments = text.unwrap_or(token);
                parse_json::<serde_json::Map<_, _>>(&arguments).ok()?;
                self.arguments = Some(arguments);
            }
            Field::Other => drop(text?),
        }
        self.at = At::AfterValue;
        Some(())
    }

    fn end(&self, output: &mut Output) -> Step {
        let arguments = self.arguments.as_deref().or((!self.needs_arguments).then_some("{}"));
        match (&self.name, arguments) {
            _ if self.streamed => {}
            (Some(name), Some(arguments)) => {
                output.begin_call(name, None);
                output.arguments(arguments);
            }
            _ => return Step::Misfit,
        }
        Step::Done
    }
}

/// `f[ARGS]{...}`, or `f[CALL_ID]id[ARGS]{...}`.
#[derive(Clone, Default)]
pub struct NamedCall {
    head: String,
    arguments: Option<Extent>,
}

impl NamedCall {
    pub fn push(&mut self, c: char, tools: &[Signature], output: &mut Output) -> Step {
        if let Some(arguments) = &mut self.arguments {
            return arguments.stream(c, output);
        }
        if is_name_character(c) || c == '[' || c == ']' {
            self.head.push(c);
            return Step::More;
        }
        let Some(head) = self.head.strip_suffix(ARGS).filter(|_| c == '{') else {
            return Step::Misfit;
        };
        let (name, id) =
            head.split_once(CALL_ID).map_or((head, None), |(name, id)| (name, Some(id)));
        if !is_declared(name, tools) {
            return Step::Misfit;
        }
        output.begin_call(name, id);
        self.arguments.insert(Extent::default()).stream(c, output)
    }
}

fn is_declared(name: &str, tools: &[Signature]) -> bool {
    tools.iter().any(|tool| tool.name == name)
}
