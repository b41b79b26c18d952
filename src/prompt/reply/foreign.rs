//! Makes a stream of fragments with the engine's parser, which only reads a reply from its start.
//!
//! What was sent is never taken back. From where a reply leaves its format, the rest is content.

use std::mem;

use serde::{Deserialize, Serialize};

use super::bare::Signature;
use super::output::Output;
use crate::domain::{Message, Role, Strings, ToolCall};

/// A reply is parsed again once it has grown by this fraction, so the work stays linear.
const GROWTH: usize = 512;

/// What is certain of a reply that starts with this text, if any reply of the format does.
pub type Parse = Box<dyn Fn(&str) -> Option<Message> + Send>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ForeignFormat {
    /// Stands for the part of the reply's turn that is in the prompt.
    pub start: String,
    /// A JSON list of the tools, for the engine to make its parser from.
    pub tools: String,
    /// Empty if the parser knows no reasoning.
    pub reasoning_close: String,
    pub markers: Vec<String>,
    /// What the template puts between content and calls.
    pub gap: String,
    /// Present if arguments are written in tags.
    pub strings: Option<Strings>,
}

pub struct ForeignReader {
    format: ForeignFormat,
    tools: Vec<Signature>,
    /// Absent once the reply has left the format.
    parse: Option<Parse>,
    text: String,
    /// The length of `text` at the last parse.
    parsed: usize,
    /// How much of `text` the fragments account for.
    used: usize,
    sent: Message,
    /// Whitespace at the end of the content, which may be the gap before a call.
    space: String,
}

impl ForeignReader {
    pub fn new(format: ForeignFormat, tools: Vec<Signature>, parse: Parse) -> Self {
        let text = format.start.clone();
        Self {
            format,
            tools,
            sent: parse(&text).unwrap_or_else(|| Message::new(Role::Assistant, "")),
            parse: Some(parse),
            parsed: text.len(),
            used: text.len(),
            text,
            space: String::new(),
        }
    }

    pub fn knows_reasoning(&self) -> bool {
        !self.format.reasoning_close.is_empty()
    }

    pub fn would_call(&self, rest: &str) -> bool {
        let message = self.parse.as_ref().and_then(|parse| parse(&format!("{}{rest}", self.text)));
        message.is_some_and(|message| message.tool_calls.iter().any(has_begun))
    }

    pub fn read(&mut self, text: &str, output: &mut Output) {
        self.text += text;
        if self.text.len() > self.parsed + self.parsed / GROWTH {
            self.catch_up(false, output);
        }
    }

    pub fn finish(mut self, is_cut: bool, output: &mut Output) {
        self.catch_up(true, output);
        // What the parser still holds back is the format's own markup, or text that would be lost.
        self.pass_reasoning();
        let rest = &self.text[self.used..];
        let is_like_a_call =
            rest.contains('{') || self.tools.iter().any(|tool| rest.contains(&tool.name));
        let has_markup = self.format.markers.iter().any(|marker| rest.contains(marker));
        if self.sent.tool_calls.is_empty() && (!has_markup || is_like_a_call && !is_cut) {
            self.rest_as_content(output);
        }
        output.content(&self.space);
    }

    fn catch_up(&mut self, is_last: bool, output: &mut Output) {
        self.parsed = self.text.len();
        let Some(parse) = &self.parse else { return self.rest_as_content(output) };
        if let Some(message) = parse(&self.text) {
            return self.send_news(message, is_last, output);
        }
        // The longest start that is still in the format holds all that was parsed.
        let ends = Vec::from_iter(
            (self.used..self.text.len()).filter(|&at| self.text.is_char_boundary(at)),
        );
        let fitting = ends.partition_point(|&end| parse(&self.text[..end]).is_some());
        let end = ends.get(fitting.saturating_sub(1)).copied().unwrap_or(self.used);
        let last = parse(&self.text[..end]);
        let rest = self.text.split_off(end);
        if let Some(message) = last {
            self.send_news(message, true, output);
        }
        if self.sent.tool_calls.last().is_some_and(is_whole) {
            self.used = end;
        }
        self.text += &rest;
        self.parse = None;
        self.pass_reasoning();
        self.rest_as_content(output);
    }

    /// Counts the tags of the reasoning as used, if nothing has been made of what follows them.
    fn pass_reasoning(&mut self) {
        let close = &self.format.reasoning_close;
        let is_untouched = self.used == self.format.start.len();
        if let Some(at) =
            self.text[self.used..].find(close).filter(|_| is_untouched && !close.is_empty())
        {
            self.used += at + close.len();
        }
    }

    fn rest_as_content(&mut self, output: &mut Output) {
        let rest = self.text[mem::replace(&mut self.used, self.text.len())..].to_owned();
        self.send_content(&rest, output);
    }

    fn send_content(&mut self, text: &str, output: &mut Output) {
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            output.content(&(mem::take(&mut self.space) + words));
        }
        self.space += space;
    }

    /// Sends what `message` adds to the fragments so far.
    fn send_news(&mut self, message: Message, is_last: bool, output: &mut Output) {
        let from = self.used;
        let reasoning = message.reasoning.unwrap_or_default();
        if let Some(text) = extend(self.sent.reasoning.get_or_insert_default(), &reasoning) {
            self.use_up(from, text);
            output.reasoning(text);
        }
        if let Some(text) = extend(&mut self.sent.content, &message.content) {
            self.use_up(from, text);
            self.send_content(text, output);
        }
        let count = message.tool_calls.len();
        for (index, call) in message.tool_calls.into_iter().enumerate() {
            let is_followed = index + 1 < count;
            if index == self.sent.tool_calls.len() && (is_followed || has_begun(&call)) {
                self.announce(&call, output);
            }
            if index + 1 == self.sent.tool_calls.len() {
                let certain = self.certain_arguments(&call, is_last || is_followed);
                if let Some(text) = extend(&mut self.sent.tool_calls[index].arguments, &certain) {
                    output.arguments(text);
                    self.used = self.text.len();
                }
            }
        }
    }

    fn use_up(&mut self, from: usize, text: &str) {
        // From the end, since the markup before a short text may spell it too.
        let end = self.text[from..].rfind(text).map(|at| from + at + text.len());
        self.used = self.used.max(end.unwrap_or(from));
    }

    fn announce(&mut self, call: &ToolCall, output: &mut Output) {
        let space = mem::take(&mut self.space);
        if output.has_content() {
            output.content(space.strip_suffix(&self.format.gap).unwrap_or(&space));
        }
        output.begin_call(&call.name, Some(&call.id));
        self.sent.tool_calls.push(ToolCall { arguments: String::new(), ..call.clone() });
        self.used = self.text.len();
    }

    fn certain_arguments(&self, call: &ToolCall, is_settled: bool) -> String {
        let tool = self.tools.iter().find(|tool| tool.name == call.name);
        match tool.zip(self.format.strings) {
            Some((tool, strings)) => tool.retype(&call.arguments, strings, is_settled),
            None if is_settled => call.arguments.clone(),
            // The parser closes a string or an object for now, which may yet go on.
            None => call.arguments.trim_end_matches(['"', '}', ']']).to_owned(),
        }
    }
}

/// The parser opens the arguments as soon as it sees a name, which may yet go on as another.
fn has_begun(call: &ToolCall) -> bool {
    call.arguments.len() > "{".len()
}

fn is_whole(call: &ToolCall) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(&call.arguments).is_ok()
}

/// Makes `sent` into `now`, and gives what that adds, unless it would take something back.
fn extend<'a>(sent: &mut String, now: &'a str) -> Option<&'a str> {
    let added = now.strip_prefix(sent.as_str()).filter(|added| !added.is_empty())?;
    sent.push_str(added);
    Some(added)
}
