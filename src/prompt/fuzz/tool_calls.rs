//! The reply parser, in every dialect. The parts are a byte that picks the template, and then the
//! reply as it streams.

use std::collections::HashSet;
use std::sync::LazyLock;

use serde::de::IgnoredAny;
use serde_json::json;

use crate::domain::Message;
use crate::prompt::dialect::{Body, END_THINK, THINK};
use crate::prompt::tests::support::*;
use crate::prompt::tests::templates::{INLINE_REASONING, WITH_TOOLS};
use crate::prompt::{Reading, Template, ToolChoice};

static TEMPLATES: LazyLock<Vec<(Reading, Template)>> = LazyLock::new(|| {
    let templates = WITH_TOOLS.into_iter().chain([INLINE_REASONING]).map(template);
    templates.map(|it| (reading(&it, &ToolChoice::Auto), it)).collect()
});

/// What each template prints for a reply with calls.
pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let arguments = r#"{"city": "Oslo", "days": 2, "metric": true, "hours": [1], "zip": null}"#;
    let seed = |(index, (_, template)): (usize, &(_, Template))| {
        let mut reply = calling("abcdefghi", "weather", arguments);
        if !template.tools.dialect().unwrap().syntax.open().is_empty() {
            reply.tool_calls.extend(calling("bcdefghij", "clock", "{}").tool_calls);
            (reply.content, reply.reasoning) = ("Wait.".into(), Some("Hm".into()));
        }
        let mut chat = chat_with_tools([user("Rain?")]);
        let prompt = template.render(&chat, true).unwrap();
        chat.messages.push(reply);
        let rendered = template.render(&chat, false).unwrap();
        let reply = rendered[prompt.len()..].trim_end_matches("<end>").as_bytes();
        let (start, end) = reply.split_at(reply.len() / 2);
        vec![vec![index as u8], start.to_vec(), end.to_vec()]
    };
    TEMPLATES.iter().enumerate().map(seed).collect()
}

pub fn run(parts: &[&[u8]]) -> bool {
    let [[choice], pieces @ ..] = parts else { return false };
    let (reading, template) = &TEMPLATES[usize::from(*choice) % TEMPLATES.len()];
    let pieces: Vec<_> = pieces.iter().map(|piece| String::from_utf8_lossy(piece)).collect();
    let reply = pieces.concat();

    let message = read(reading.clone(), [&*reply]);
    assert_eq!(read(reading.clone(), pieces.iter().map(|piece| &**piece)), message);
    assert_eq!(read(reading.clone(), reply.split_inclusive(|_| true)), message);
    // A cut may drop the start of a call, and nothing else.
    let ended = read_to_end(reading.clone(), [&*reply], false);
    check_faithful(template, &reply, &ended);
    assert!(ended.content.starts_with(&message.content));
    assert_eq!(ended, Message { content: ended.content.clone(), ..message.clone() });
    check_quoting(template, &reply);
    let history = chat_with_tools([user("Rain?"), message.clone(), user("So?")]);
    template.render(&history, true).expect("the reply cannot be sent back");
    !message.tool_calls.is_empty()
}

/// Nothing is made up, and without a call or reasoning nothing is taken out.
fn check_faithful(template: &Template, reply: &str, message: &Message) {
    let reasoning = message.reasoning.as_deref().unwrap_or_default();
    let mut written = reply.chars();
    assert!(reasoning.chars().chain(message.content.chars()).all(|c| written.any(|it| it == c)));
    if message.tool_calls.is_empty() && template.reasoning.is_none() {
        assert_eq!(message.content, reply);
    } else if message.tool_calls.is_empty() {
        let visible = |text: &str| text.chars().filter(|&c| c != '\n').count();
        let lost = visible(reply) - visible(reasoning) - visible(&message.content);
        let indent = reply.len() - reply.trim_start().len();
        assert!(lost <= indent + THINK.len() + END_THINK.len(), "text is lost");
    }

    let ids: HashSet<_> = message.tool_calls.iter().map(|call| &call.id).collect();
    assert_eq!(ids.len(), message.tool_calls.len(), "two calls have one id");
    // The parser writes the JSON of parameters itself. Only the last call can be cut short.
    let own_json = template.tools.dialect().unwrap().syntax.body() == Body::Xml;
    for (index, call) in message.tool_calls.iter().rev().enumerate() {
        assert!(["weather", "clock"].contains(&&*call.name));
        if own_json && index > 0 && !reply.contains('{') {
            serde_json::from_str::<IgnoredAny>(&call.arguments).expect("arguments are not JSON");
        }
    }
}

/// Any text can be an argument, markers included.
fn check_quoting(template: &Template, text: &str) {
    let arguments = json!({"city": text}).to_string();
    let (prefix, suffix) = template.tools.dialect().unwrap().frame("weather", "abcdefghi");
    let (reading, _) =
        template.expect(turn(&chat_with_tools([]), "", &ToolChoice::Auto), SEED).unwrap();
    let message = read(reading, [&*prefix, &arguments, &suffix]);
    assert_eq!((&*message.content, calls(&message)), ("", vec![("weather", &*arguments)]));
}
