//! Rewrites the parts of a valid chat that a template would refuse, drop or move.
//!
//! A repair looks only at a message and its neighbours, and text stays where it stood. So a chat
//! that grows keeps the prompt of its earlier turns.

use std::collections::HashMap;
use std::mem;

use serde_json::{Map, json};

use super::dialect::{END_PYTHON_CALLS, PYTHON_CALLS};
use super::tojson::dumps;
use crate::domain::{Chat, Message, Role, ToolCall, parse_json};

/// For a message that a template insists on, and that the chat lacks.
const NOTHING: &str = "(none)";

/// In the order in which they are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Repair {
    DescribeTools,
    JoinOpeningSystems,
    FoldLaterSystems,
    /// For a template that prints the system prompt inside the last message, if that is a user's.
    SystemAsUserInToolLoop,
    SystemAsUserIfAlone,
    SystemAsUser,
    DropEmptyReplies,
    NameResults,
    StrayResultsAsUser,
    AnswerEveryCall,
    ContentBeforeCalls,
    ContentIntoResult,
    OneCallAtATime,
    /// For LFM2, whose template asks for such calls and prints none.
    CallsAsPython,
    ResultsAsUser,
    UserIntoResult,
    JoinUsers,
    JoinReplies,
    OpenWithUser,
    EmptyReasoning,
}

impl Repair {
    pub fn apply(self, chat: &mut Chat) {
        use Role::{Assistant, System, Tool, User};
        let all = &mut chat.messages;
        let opening = all.iter().take_while(|it| it.role == System).count();
        let has_user = all.iter().any(|it| it.role == User);
        match self {
            Self::DescribeTools => chat.tools.iter_mut().for_each(describe),
            Self::JoinOpeningSystems if opening > 1 => {
                let texts = Vec::from_iter(all.drain(..opening).map(|it| it.content));
                all.insert(0, Message::new(System, texts.join("\n\n")));
            }
            Self::FoldLaterSystems => fold_systems(all, opening),
            Self::SystemAsUserInToolLoop if all.last().is_some_and(|it| it.role != User) => {
                fold_systems(all, 0)
            }
            Self::SystemAsUserIfAlone if !has_user => fold_systems(all, 0),
            Self::SystemAsUser => fold_systems(all, 0),
            Self::DropEmptyReplies => all.retain(|it| {
                it.role != Assistant || !it.content.is_empty() || !it.tool_calls.is_empty()
            }),
            Self::EmptyReasoning => {
                let replies = all.iter_mut().filter(|it| it.role == Assistant);
                replies.for_each(|it| _ = it.reasoning.get_or_insert_default())
            }
            Self::NameResults => name_results(all),
            Self::StrayResultsAsUser => {
                let mut is_expected = false;
                for message in all {
                    match message.role {
                        Tool if is_expected => {}
                        Tool => *message = result_as_user(message),
                        _ => is_expected = !message.tool_calls.is_empty(),
                    }
                }
            }
            Self::AnswerEveryCall => each_round(all, |reply, mut results| {
                let missing = reply.tool_calls.iter().filter(|_| results.is_empty());
                let missing =
                    Vec::from_iter(missing.map(|call| missing_result(&call.id, &call.name)));
                results.extend(missing);
                [vec![reply], results].concat()
            }),
            Self::ContentBeforeCalls => each_round(all, |mut reply, results| {
                let text = Message::new(Assistant, mem::take(&mut reply.content));
                let text = Some(text).filter(|it| !it.content.trim().is_empty());
                text.into_iter().chain([reply]).chain(results).collect()
            }),
            Self::ContentIntoResult => each_round(all, |mut reply, mut results| {
                if let Some(first) =
                    results.first_mut().filter(|_| !reply.content.trim().is_empty())
                {
                    first.content.insert_str(0, &(mem::take(&mut reply.content) + "\n\n"));
                }
                [vec![reply], results].concat()
            }),
            Self::OneCallAtATime => each_round(all, one_at_a_time),
            Self::CallsAsPython => all.iter_mut().for_each(calls_as_python),
            Self::ResultsAsUser => {
                all.iter_mut().filter(|it| it.role == Tool).for_each(|it| *it = result_as_user(it))
            }
            Self::UserIntoResult => join(all, |a, b| (a.role, b.role) == (Tool, User)),
            Self::JoinUsers => join(all, |a, b| (a.role, b.role) == (User, User)),
            Self::JoinReplies => join(all, |a, b| {
                (a.role, b.role) == (Assistant, Assistant)
                    && a.tool_calls.is_empty()
                    && b.tool_calls.is_empty()
            }),
            Self::OpenWithUser if all.get(opening).is_some_and(|it| it.role != User) => {
                all.insert(opening, Message::new(User, NOTHING))
            }
            Self::JoinOpeningSystems
            | Self::SystemAsUserInToolLoop
            | Self::SystemAsUserIfAlone
            | Self::OpenWithUser => {}
        }
    }
}

/// Fills in the optional parts of a definition.
fn describe(tool: &mut serde_json::Value) {
    let Some(function) = tool["function"].as_object_mut() else { return };
    function.entry("description").or_insert("".into());
    let Some(schema) = function.entry("parameters").or_insert(json!({})).as_object_mut() else {
        return;
    };
    schema.entry("type").or_insert("object".into());
    let properties = schema.entry("properties").or_insert(json!({})).as_object_mut();
    for property in
        properties.into_iter().flat_map(|all| all.values_mut()).flat_map(|it| it.as_object_mut())
    {
        property.entry("description").or_insert("".into());
    }
}

/// Each system message after the first `kept` joins the user's message or the result before it,
/// or else becomes a user's message, which the next one joins.
fn fold_systems(all: &mut Vec<Message>, kept: usize) {
    let mut is_open = false;
    for message in all.split_off(kept) {
        let is_system = message.role == Role::System;
        match all.last_mut() {
            Some(last) if is_system && matches!(last.role, Role::User | Role::Tool) => {
                append(last, message)
            }
            Some(last) if is_open && message.role == Role::User => {
                append(last, message);
                is_open = false;
            }
            _ => {
                all.push(if is_system {
                    Message::new(Role::User, message.content)
                } else {
                    message
                });
                is_open = is_system;
            }
        }
    }
}

fn append(message: &mut Message, next: Message) {
    if !message.content.is_empty() && !next.content.is_empty() {
        message.content += "\n\n";
    }
    message.extend(next);
}

fn join(all: &mut Vec<Message>, belong_together: impl Fn(&Message, &Message) -> bool) {
    for message in mem::take(all) {
        match all.last_mut() {
            Some(last) if belong_together(last, &message) => append(last, message),
            _ => all.push(message),
        }
    }
}

pub fn result_as_user(result: &Message) -> Message {
    Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", result.content))
}

fn calls_as_python(message: &mut Message) {
    let call = |call: ToolCall| {
        let arguments: Map<_, _> = parse_json(&call.arguments).unwrap_or_default();
        let arguments =
            arguments.iter().map(|(name, it)| format!("{name}={}", dumps(it).unwrap_or_default()));
        format!("{}({})", call.name, Vec::from_iter(arguments).join(", "))
    };
    let calls = Vec::from_iter(mem::take(&mut message.tool_calls).into_iter().map(call));
    if !calls.is_empty() {
        message.content += &format!("{PYTHON_CALLS}[{}]{END_PYTHON_CALLS}", calls.join(", "));
    }
}

fn missing_result(id: &str, name: &str) -> Message {
    Message {
        tool_call_id: Some(id.into()),
        name: Some(name.into()),
        ..Message::new(Role::Tool, NOTHING)
    }
}

/// Replaces each reply that has calls, and the results after it.
fn each_round(all: &mut Vec<Message>, rewrite: impl Fn(Message, Vec<Message>) -> Vec<Message>) {
    let mut messages = mem::take(all).into_iter().peekable();
    while let Some(message) = messages.next() {
        if message.tool_calls.is_empty() {
            all.push(message);
        } else {
            let results = std::iter::from_fn(|| messages.next_if(|it| it.role == Role::Tool));
            all.extend(rewrite(message, results.collect()));
        }
    }
}

/// Gives each result the id and the name of its call, going by its place if it has no id.
fn name_results(all: &mut Vec<Message>) {
    each_round(all, |reply, mut results| {
        let by_id: HashMap<_, _> = reply.tool_calls.iter().map(|call| (&call.id, call)).collect();
        for (at, result) in results.iter_mut().enumerate() {
            let named = result.tool_call_id.as_ref().and_then(|id| by_id.get(id).copied());
            if let Some(call) = named.or(reply.tool_calls.get(at)) {
                result.tool_call_id = Some(call.id.clone());
                result.name.get_or_insert_with(|| call.name.clone());
            }
        }
        [vec![reply], results].concat()
    });
}

/// Each call in a message of its own, followed by its result.
fn one_at_a_time(mut reply: Message, mut results: Vec<Message>) -> Vec<Message> {
    let calls = mem::take(&mut reply.tool_calls);
    let places: HashMap<_, _> = calls.iter().enumerate().map(|(at, call)| (&call.id, at)).collect();
    results.sort_by_key(|it| it.tool_call_id.as_ref().and_then(|id| places.get(id)).copied());
    let (mut messages, mut first) = (Vec::new(), Some(reply));
    let mut results = results.into_iter().peekable();
    for (at, call) in calls.iter().enumerate() {
        let reply = first.take().unwrap_or_else(|| Message::new(Role::Assistant, ""));
        messages.push(Message { tool_calls: vec![call.clone()], ..reply });
        let place = |it: &Message| it.tool_call_id.as_ref().and_then(|id| places.get(id)).copied();
        messages.extend(
            results.next_if(|it| place(it).is_none_or(|it| it == at) || places.len() < calls.len()),
        );
    }
    messages.extend(results);
    messages
}
