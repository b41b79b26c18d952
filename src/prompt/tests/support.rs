//! Small chats, and a client that adds up a streamed reply.

use serde_json::{Value, json};

use crate::domain::{Chat, ChatTraits, Error, ErrorKind, Message, Result, Role, ToolCall};
use crate::prompt::{Fragment, OutputFormat, Reading, ReplyParser, Template, ToolChoice, Turn};

pub const SEED: [u8; 16] = [7; 16];

pub fn template(source: &str) -> Template {
    let traits = ChatTraits { bos: "<s>".into(), eos: "</s>".into(), ..ChatTraits::default() };
    Template::new(source, &traits).unwrap()
}

pub fn turn<'a>(chat: &'a Chat, rendered: &'a str, choice: &'a ToolChoice) -> Turn<'a> {
    Turn { chat, rendered, begun: None, choice, one_call: false, format: &OutputFormat::Text }
}

pub fn system(content: &str) -> Message {
    Message::new(Role::System, content)
}

pub fn user(content: &str) -> Message {
    Message::new(Role::User, content)
}

pub fn assistant(content: &str) -> Message {
    Message::new(Role::Assistant, content)
}

pub fn calling(id: &str, name: &str, arguments: &str) -> Message {
    let call = ToolCall { id: id.into(), name: name.into(), arguments: arguments.into() };
    Message { tool_calls: vec![call], ..assistant("") }
}

pub fn result(id: &str, content: &str) -> Message {
    Message { tool_call_id: Some(id.into()), ..Message::new(Role::Tool, content) }
}

pub fn chat(messages: impl Into<Vec<Message>>) -> Chat {
    Chat { messages: messages.into(), ..Chat::default() }
}

pub fn tools() -> Vec<Value> {
    let properties = json!({
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "metric": {"type": "boolean"},
        "hours": {"type": "array"},
        "zip": {"type": ["string", "null"]},
    });
    let parameters = json!({"type": "object", "properties": properties});
    vec![
        json!({"type": "function", "function": {"name": "weather", "parameters": parameters}}),
        json!({"type": "function", "function": {"name": "clock"}}),
    ]
}

pub fn chat_with_tools(messages: impl Into<Vec<Message>>) -> Chat {
    Chat { tools: tools(), ..chat(messages) }
}

/// How the reply to a question with tools on offer is read.
pub fn reading(template: &Template, choice: &ToolChoice) -> Reading {
    let chat = chat_with_tools([user("Rain?")]);
    template.expect(turn(&chat, &template.render(&chat, true).unwrap(), choice), SEED).unwrap().0
}

/// What a client adds up from the fragments of a reply that `max_tokens` ends.
pub fn read<'a>(reading: Reading, pieces: impl IntoIterator<Item = &'a str>) -> Message {
    read_to_end(reading, pieces, true)
}

pub fn read_to_end<'a>(
    reading: Reading,
    pieces: impl IntoIterator<Item = &'a str>,
    is_cut: bool,
) -> Message {
    let mut parser = ReplyParser::new(reading, &[], None);
    let mut fragments = Vec::new();
    for piece in pieces {
        if parser.stopped().is_none() {
            fragments.extend(parser.push(piece.as_bytes()));
        }
    }
    fragments.extend(parser.finish(is_cut).0);
    let mut sum = assistant("");
    for fragment in fragments {
        if let Fragment::ToolCall { index, .. } = fragment {
            assert_eq!(index, sum.tool_calls.len());
        }
        fragment.add_to(&mut sum);
    }
    sum
}

pub fn parse(source: &str, reply: &str) -> Message {
    read(reading(&template(source), &ToolChoice::Auto), [reply])
}

pub fn calls(message: &Message) -> Vec<(&str, &str)> {
    message.tool_calls.iter().map(|call| (&*call.name, &*call.arguments)).collect()
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let Error { kind, message } = outcome.unwrap_err();
    assert_eq!(kind, ErrorKind::InvalidRequest);
    assert!(message.contains(words), "{message}");
}
