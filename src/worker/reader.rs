//! Makes a stream of fragments with the engine's parser, which only reads a reply from its start.
//!
//! What was sent is never taken back. From where a reply leaves its format, the rest is content.

use serde_json::Value;

use crate::domain::{Message, Reading, ReplyFormat, Result, Role, ToolCall, parse_json};
use crate::engine::{Formats, Parser};
use crate::prompt::Fragment;

/// A reply is parsed again once it has grown by this fraction, so the work stays linear.
const GROWTH: usize = 512;

pub struct Reader {
    /// Absent once the reply has left the format.
    parser: Option<Parser>,
    format: &'static ReplyFormat,
    tool_names: Vec<String>,
    /// The tools with a parameter of no type. Its value may start like JSON and turn out to be text.
    untyped: Vec<String>,
    text: String,
    /// The length of `text` at the last parse.
    parsed: usize,
    /// How much of `text` the fragments account for.
    used: usize,
    sent: Message,
}

impl Reader {
    pub fn new(formats: &Formats, format: &'static ReplyFormat, reading: &Reading) -> Result<Self> {
        let parser = formats.parser(&reading.tools)?;
        let tools: Vec<Value> = parse_json(&reading.tools).unwrap_or_default();
        let name = |tool: &Value| tool["function"]["name"].as_str().map(str::to_owned);
        let is_untyped = |tool: &&Value| {
            let all = tool["function"]["parameters"]["properties"].as_object();
            all.is_some_and(|all| all.values().any(|it| it["type"].is_null()))
        };
        let text = reading.start.clone();
        Ok(Self {
            sent: parser.parse(&text).unwrap_or_else(|| Message::new(Role::Assistant, "")),
            parser: Some(parser),
            format,
            tool_names: tools.iter().flat_map(name).collect(),
            untyped: tools.iter().filter(is_untyped).flat_map(name).collect(),
            parsed: text.len(),
            used: text.len(),
            text,
        })
    }

    pub fn push(&mut self, text: &str) -> Vec<Fragment> {
        self.text += text;
        let is_due = self.text.len() > self.parsed + self.parsed / GROWTH;
        if is_due { self.read(false) } else { Vec::new() }
    }

    pub fn finish(mut self, text: &str) -> Vec<Fragment> {
        self.text += text;
        let mut fragments = self.read(true);
        // What the parser still holds back is the format's own closing, or text that would be lost.
        self.pass_reasoning();
        let rest = &self.text[self.used..];
        let has_any = |words: &[String]| words.iter().any(|word| rest.contains(word));
        let is_like_a_call = has_any(&self.tool_names) || rest.contains('{');
        if self.sent.tool_calls.is_empty() && (is_like_a_call || !has_any(&self.format.markers)) {
            fragments.extend(self.rest_as_content());
        }
        fragments
    }

    fn read(&mut self, is_last: bool) -> Vec<Fragment> {
        self.parsed = self.text.len();
        let Some(parser) = &self.parser else { return Vec::from_iter(self.rest_as_content()) };
        if let Some(message) = parser.parse(&self.text) {
            return self.news(message, is_last);
        }
        // The longest start that is still in the format holds all that was parsed.
        let ends = Vec::from_iter(
            (self.used..self.text.len()).filter(|&at| self.text.is_char_boundary(at)),
        );
        let fitting = ends.partition_point(|&end| parser.parse(&self.text[..end]).is_some());
        let end = ends.get(fitting.saturating_sub(1)).copied().unwrap_or(self.used);
        let (last, rest) = (parser.parse(&self.text[..end]), self.text.split_off(end));
        let mut fragments = last.map_or_else(Vec::new, |message| self.news(message, true));
        if self.sent.tool_calls.last().is_some_and(is_whole) {
            self.used = end;
        }
        self.text += &rest;
        self.parser = None;
        self.pass_reasoning();
        fragments.extend(self.rest_as_content());
        fragments
    }

    /// Counts the end of the reasoning as used, if nothing has been made of what follows it.
    fn pass_reasoning(&mut self) {
        if let Some(rest) =
            self.text[self.used..].trim_start().strip_prefix(&self.format.reasoning_close)
            && !self.format.reasoning_close.is_empty()
        {
            self.used = self.text.len() - rest.len();
        }
    }

    fn rest_as_content(&mut self) -> Option<Fragment> {
        let rest = &self.text[std::mem::replace(&mut self.used, self.text.len())..];
        (!rest.is_empty()).then(|| Fragment::Content(rest.to_owned()))
    }

    /// What `message` adds to the fragments sent.
    fn news(&mut self, message: Message, is_last: bool) -> Vec<Fragment> {
        let (mut fragments, from) = (Vec::new(), self.used);
        let reasoning = message.reasoning.unwrap_or_default();
        for (sent, now, fragment) in [
            (
                self.sent.reasoning.get_or_insert_default(),
                reasoning,
                Fragment::Reasoning as fn(_) -> _,
            ),
            (&mut self.sent.content, message.content, Fragment::Content),
        ] {
            if let Some(text) = extend(sent, &now) {
                // From the end, since the markup before a short text may spell it too.
                let end = self.text[from..].rfind(&text).map(|at| from + at + text.len());
                self.used = self.used.max(end.unwrap_or(from));
                fragments.push(fragment(text));
            }
        }
        let count = message.tool_calls.len();
        for (index, ToolCall { id, name, arguments }) in message.tool_calls.into_iter().enumerate()
        {
            let may_change = self.untyped.contains(&name);
            if index == self.sent.tool_calls.len() {
                fragments.push(Fragment::ToolCall { index, id: id.clone(), name: name.clone() });
                self.sent.tool_calls.push(ToolCall { id, name, arguments: String::new() });
                self.used = self.text.len();
            }
            // The parser closes a string or an object for now, which may yet go on.
            let is_settled = is_last || index + 1 < count;
            let certain = match (is_settled, may_change) {
                (true, _) => &arguments,
                (false, true) => "",
                (false, false) => arguments.trim_end_matches(['"', '}', ']']),
            };
            if let Some(text) = extend(&mut self.sent.tool_calls[index].arguments, certain) {
                fragments.push(Fragment::ToolArguments { index, text });
                self.used = self.text.len();
            }
        }
        fragments
    }
}

fn is_whole(call: &ToolCall) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(&call.arguments).is_ok()
}

/// Makes `sent` into `now`, and gives what that adds, unless it would take something back.
fn extend(sent: &mut String, now: &str) -> Option<String> {
    let added = now.strip_prefix(sent.as_str()).filter(|added| !added.is_empty())?;
    sent.push_str(added);
    Some(added.to_owned())
}
