//! Finds the repairs that a template needs, by trying small chats on it once at start. A repair is
//! taken only if it turns a chat that lost text into one that does not.

use serde_json::json;

use super::dialect::Dialect;
use super::probe::probe_tool;
use super::repair::Repair;
use crate::domain::{Chat, Message, Role, ToolCall};

/// Chats, a letter for each message, and the repair for a template that fails them. A repair that
/// another one builds on comes first.
///
/// `s`, `u` and `a` are the roles, and `e` is an empty reply. `c` is a call, `C` a call after some
/// text, and `p` two calls. `r` is a result, and `R` one without an id. `!` leaves all that is
/// optional out of the tool's definition.
const TRIALS: &[(&str, Repair)] = &[
    ("uau", Repair::EmptyReasoning),
    ("su", Repair::SystemAsUser),
    ("ssu", Repair::JoinOpeningSystems),
    ("uu", Repair::JoinUsers),
    ("uauu", Repair::JoinUsers),
    ("uaau", Repair::JoinReplies),
    ("au", Repair::OpenWithUser),
    ("s", Repair::SystemAsUserIfAlone),
    ("ueu", Repair::DropEmptyReplies),
    ("uasu", Repair::FoldLaterSystems),
    ("suasu", Repair::FoldLaterSystems),
    ("susau", Repair::FoldLaterSystems),
    ("sus", Repair::FoldLaterSystems),
    ("u!", Repair::DescribeTools),
    ("ucr", Repair::NameResults),
    ("ucR", Repair::NameResults),
    ("ucr", Repair::ResultsAsUser),
    ("ucr", Repair::CallsAsPython),
    ("sucr", Repair::SystemAsUserInToolLoop),
    ("ucrs", Repair::FoldLaterSystems),
    ("ucru", Repair::UserIntoResult),
    ("uprr", Repair::OneCallAtATime),
    ("uCrau", Repair::ContentBeforeCalls),
    ("uCrau", Repair::ContentIntoResult),
    ("uar", Repair::StrayResultsAsUser),
    ("ur", Repair::StrayResultsAsUser),
    ("ucu", Repair::AnswerEveryCall),
];

pub fn needed_repairs(render: impl Fn(&Chat, &[Repair]) -> Option<String>) -> Vec<Repair> {
    let mut repairs = Vec::new();
    for &(letters, repair) in TRIALS {
        if !repairs.contains(&repair) && !passes(letters, |chat| render(chat, &repairs)) {
            let mut more = [&repairs[..], &[repair]].concat();
            more.sort();
            if passes(letters, |chat| render(chat, &more)) {
                repairs = more;
            }
        }
    }
    repairs
}

/// Whether all the text of this chat is printed, in its order. A template may put the opening
/// system prompt anywhere.
pub fn passes(letters: &str, render: impl Fn(&Chat) -> Option<String>) -> bool {
    let (chat, words) = trial_chat(letters);
    let Some(text) = render(&chat) else { return false };
    let (opening, rest) = words.split_at(letters.len() - letters.trim_start_matches('s').len());
    let places: Option<Vec<_>> = rest.iter().map(|(word, _)| text.find(word)).collect();
    // Calls may be printed each beside its result, or all before the results.
    let ordered = |places: Vec<usize>| {
        places.iter().zip(rest).filter(|(_, it)| it.1).map(|it| it.0).is_sorted()
    };
    opening.iter().all(|(word, _)| text.contains(word)) && places.is_some_and(ordered)
}

/// The chat, and each of its words with whether its place matters.
fn trial_chat(letters: &str) -> (Chat, Vec<(String, bool)>) {
    let (mut chat, mut words) = (Chat::default(), Vec::new());
    let mut word = |has_place| {
        words.push((format!("SnapserveWord{}", words.len()), has_place));
        words[words.len() - 1].0.clone()
    };
    let (mut calls, mut results) = (0, 0);
    let id = |count: &mut u32| {
        *count += 1;
        format!("trialId0{count}")
    };
    for letter in letters.chars() {
        let mut message = match letter {
            's' => Message::new(Role::System, word(true)),
            'u' => Message::new(Role::User, word(true)),
            'a' | 'C' => Message::new(Role::Assistant, word(true)),
            'r' | 'R' => Message::new(Role::Tool, word(true)),
            '!' => continue,
            _ => Message::new(Role::Assistant, ""),
        };
        let count = usize::from("cCp".contains(letter)) + usize::from(letter == 'p');
        for _ in 0..count {
            let arguments = json!({"key": word(false)}).to_string();
            message.tool_calls.push(ToolCall {
                id: id(&mut calls),
                name: Dialect::NAME.into(),
                arguments,
            });
        }
        message.tool_call_id = (letter == 'r').then(|| id(&mut results));
        chat.messages.push(message);
    }
    if letters.contains('!') {
        let bare = json!({"type": "object", "properties": {"key": {"type": "string"}}});
        let functions = [json!({"name": "first"}), json!({"name": "second", "parameters": bare})];
        chat.tools = functions.map(|it| json!({"type": "function", "function": it})).into();
    } else if calls + results > 0 {
        chat.tools = vec![probe_tool()];
    }
    (chat, words)
}
