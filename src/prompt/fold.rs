//! Rewrites a chat into what its template can print. Whatever the template would drop in silence
//! goes into message content, spelled as the reply parser expects to read it.

use std::mem;

use super::dialect::{Body, Dialect, Syntax, is_short_id, short_id};
use super::probe::{Reasoning, Tools};
use super::repair::{Repair, result_as_user};
use super::tojson;
use crate::domain::{Chat, ErrorKind, Message, Result, Role};

pub fn fold(mut chat: Chat, tools: &Tools, reasoning: Option<&Reasoning>) -> Result<Chat> {
    // Clients send empty text for a call without arguments, which would leave a hole in the JSON.
    let calls = chat.messages.iter_mut().flat_map(|message| &mut message.tool_calls);
    for call in calls.filter(|call| call.arguments.trim().is_empty()) {
        call.arguments = "{}".to_owned();
    }
    match tools {
        Tools::Native(dialect) if dialect.syntax.has_short_ids() => shorten_ids(&mut chat),
        Tools::Native(_) | Tools::Foreign(_) => {}
        Tools::Described(dialect) => fold_calls(&mut chat, dialect),
        Tools::Ignored(dialect, role) => {
            fold_calls(&mut chat, dialect);
            fold_results(&mut chat);
            describe_tools(&mut chat, dialect, *role)?;
        }
    }
    if let Some(Reasoning { padding, inline: true }) = reasoning {
        for message in &mut chat.messages {
            if let Some(thought) = message.reasoning.take() {
                message.content.insert_str(0, &padding.wrap(&thought));
            }
        }
    }
    Ok(chat)
}

/// The last resort for a chat that a template refuses: users and replies in turn, with only text.
pub fn flatten(chat: &mut Chat) {
    fold_calls(chat, &Dialect::folded(Syntax::Hermes));
    fold_results(chat);
    for message in &mut chat.messages {
        *message = Message::new(message.role, mem::take(&mut message.content));
    }
    use Repair::*;
    for repair in
        [DescribeTools, SystemAsUser, DropEmptyReplies, JoinUsers, JoinReplies, OpenWithUser]
    {
        repair.apply(chat);
    }
}

/// History may come from another server, whose ids this template would refuse.
fn shorten_ids(chat: &mut Chat) {
    for message in &mut chat.messages {
        let calls = message.tool_calls.iter_mut().map(|call| &mut call.id);
        for id in calls.chain(&mut message.tool_call_id).filter(|id| !is_short_id(id)) {
            *id = short_id(id.as_bytes());
        }
    }
}

fn fold_calls(chat: &mut Chat, dialect: &Dialect) {
    for message in chat.messages.iter_mut().filter(|message| !message.tool_calls.is_empty()) {
        let calls = mem::take(&mut message.tool_calls).into_iter();
        let text = if dialect.syntax.body() == Body::List {
            let objects = calls.map(|call| {
                format!(
                    r#"{{"name": {}, "arguments": {}}}"#,
                    tojson::quote(&call.name),
                    call.arguments
                )
            });
            format!("{}[{}]", dialect.syntax.open(), objects.collect::<Vec<_>>().join(", "))
        } else {
            let blocks = calls.map(|call| {
                let (prefix, suffix) = dialect.frame(&call.name, &call.id);
                prefix + &call.arguments + &suffix
            });
            blocks.collect::<Vec<_>>().join("\n")
        };
        if !message.content.is_empty() {
            message.content.push_str(&dialect.gap);
        }
        message.content.push_str(&text);
    }
}

/// Results, and a user's message right after them, become one turn, since roles may have to alternate.
fn fold_results(chat: &mut Chat) {
    let mut follows_result = false;
    for mut message in mem::take(&mut chat.messages) {
        let is_result = message.role == Role::Tool;
        if is_result {
            message = result_as_user(&message);
        }
        match chat.messages.last_mut() {
            Some(last) if follows_result && message.role == Role::User => {
                last.content.push('\n');
                last.content.push_str(&message.content);
            }
            _ => chat.messages.push(message),
        }
        follows_result = is_result;
    }
}

/// This wording is part of every stored prompt that has tools: changing it costs their reuse.
fn describe_tools(chat: &mut Chat, dialect: &Dialect, role: Role) -> Result<()> {
    if chat.tools.is_empty() {
        return Ok(());
    }
    let mut text =
        String::from("These tools are available, one JSON definition a line:\n<tools>\n");
    for tool in mem::take(&mut chat.tools) {
        text += &tojson::dumps(&tool).map_err(|error| {
            ErrorKind::InvalidRequest.because(format!("`tools` cannot be written as JSON: {error}"))
        })?;
        text.push('\n');
    }
    let (prefix, suffix) = dialect.frame("TOOL_NAME", "");
    text += &format!(
        "</tools>\n\nTo use a tool, answer in this form, once for each call:\n\
         {prefix}{{\"PARAMETER\": \"VALUE\"}}{suffix}\n\
         Its result will come back between <tool_response> tags."
    );
    match chat.messages.first_mut() {
        Some(first) if first.role == Role::System => first.content += &format!("\n\n{text}"),
        Some(first) if first.role == role => first.content.insert_str(0, &format!("{text}\n\n")),
        _ => chat.messages.insert(0, Message::new(role, text)),
    }
    Ok(())
}
