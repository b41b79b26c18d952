//! Learns a template's habits by rendering small chats and looking at the result, once at start.
//! What a template prints is evidence; what its source mentions is only a hint.

use serde_json::json;

use super::dialect::{ARGS, Body, CALL_ID, Dialect, END_THINK, Padding, Syntax, THINK};
use super::jinja::Jinja;
use crate::domain::{Chat, Message, Role, ToolCall};

/// Words that no template holds and that no filter changes.
pub const QUESTION: &str = "SnapserveProbeQuestion";
pub const ANSWER: &str = "SnapserveProbeAnswer";
const THOUGHT: &str = "SnapserveProbeThought";
const VALUE: &str = "SnapserveProbeValue";

pub enum Tools {
    /// The template describes tools, and prints calls and results.
    Native(Dialect),
    /// It describes tools and prints results, but expects calls inside the content.
    Described(Dialect),
    /// It knows no tools, so they are explained in a message of this role.
    Ignored(Dialect, Role),
    /// It has tools in a spelling that the parser does not read.
    Foreign,
}

impl Tools {
    pub fn of(jinja: &Jinja) -> Self {
        let Some(listing) =
            after(jinja, true, vec![user()], "").filter(|text| text.contains(Dialect::NAME))
        else {
            let system = vec![Message::new(Role::System, ANSWER), user()];
            let role = if after(jinja, false, system, ANSWER).is_some() {
                Role::System
            } else {
                Role::User
            };
            return Self::Ignored(Dialect::folded(Syntax::HERMES), role);
        };
        match calling(jinja, "") {
            Some(turn) if turn.contains(VALUE) => {
                native_dialect(jinja, &turn).map_or(Self::Foreign, Self::Native)
            }
            Some(_) => [Syntax::HERMES, Syntax::GRANITE]
                .into_iter()
                .find(|syntax| listing.contains(syntax.open))
                .map_or(Self::Foreign, |syntax| Self::Described(Dialect::folded(syntax))),
            None => Self::Foreign,
        }
    }

    pub fn dialect(&self) -> Option<&Dialect> {
        match self {
            Self::Native(dialect) | Self::Described(dialect) | Self::Ignored(dialect, _) => {
                Some(dialect)
            }
            Self::Foreign => None,
        }
    }
}

pub struct Reasoning {
    pub padding: Padding,
    /// The template ignores `reasoning_content`, but keeps a block that it finds in the content.
    pub inline: bool,
}

impl Reasoning {
    pub fn of(jinja: &Jinja, source: &str) -> Option<Self> {
        let reply =
            Message { reasoning: Some(THOUGHT.into()), ..Message::new(Role::Assistant, ANSWER) };
        let turn = after(jinja, false, vec![user(), reply], QUESTION).unwrap_or_default();
        let space = |from, to| space_between(&turn, from, to);
        if let (Some(after_open), Some(before_close), Some(after_close)) =
            (space(THINK, THOUGHT), space(THOUGHT, END_THINK), space(END_THINK, ANSWER))
        {
            return Some(Self {
                padding: Padding { after_open, before_close, after_close },
                inline: false,
            });
        }
        (source.contains(THINK) || source.contains(END_THINK)).then(|| {
            let padding = Padding::usual();
            let reply = Message::new(Role::Assistant, padding.wrap(THOUGHT) + ANSWER);
            let kept = after(jinja, false, vec![user(), reply, user()], THOUGHT).is_some();
            Self { padding, inline: kept && !turn.contains(THOUGHT) }
        })
    }
}

fn native_dialect(jinja: &Jinja, turn: &str) -> Option<Dialect> {
    let name = turn.find(Dialect::NAME)?;
    let (syntax, start) = recognise(&turn[..name], &turn[name + Dialect::NAME.len()..])?;
    let (prefix, suffix) = if syntax.body == Body::Xml {
        // A constraint can only demand JSON, so a forced call has JSON in place of its parameters.
        let end = turn.find("</function>")?;
        (
            &turn[start..turn.find("<parameter=")?],
            format!("\n{}", through(&turn[end..], syntax.close)?),
        )
    } else {
        let (before, rest) = turn[start..].split_once(&arguments())?;
        let last = if syntax == Syntax::LLAMA { "}" } else { syntax.close };
        (before, through(rest, last)?.to_owned())
    };
    let gap = calling(jinja, ANSWER).and_then(|turn| space_between(&turn, ANSWER, syntax.open));
    Some(Dialect { syntax, gap: gap.unwrap_or_default(), prefix: prefix.to_owned(), suffix })
}

/// The syntax of a call, and where it starts, from the text on either side of the tool's name.
fn recognise(before: &str, after: &str) -> Option<(Syntax, usize)> {
    let squeezed: String = before.split_whitespace().collect();
    let ends_with = |syntax: &Syntax| {
        let head = match syntax.body {
            Body::Object => r#"{"name":""#,
            Body::List => r#"[{"name":""#,
            Body::Named if after.starts_with(ARGS) || after.starts_with(CALL_ID) => "",
            Body::Named => return false,
            Body::Xml => "<function=",
        };
        squeezed.ends_with(&format!("{}{head}", syntax.open))
    };
    let marked = [
        Syntax::HERMES,
        Syntax::QWEN_XML,
        Syntax::GRANITE,
        Syntax::MISTRAL_LIST,
        Syntax::MISTRAL_NAMED,
    ];
    if let Some(syntax) = marked.into_iter().find(ends_with) {
        return Some((syntax, before.rfind(syntax.open)?));
    }
    let bare = ends_with(&Syntax::LLAMA) && after.starts_with(r#"", "parameters""#);
    Some((Syntax::LLAMA, before.rfind('{')?)).filter(|_| bare)
}

/// An assistant's turn that makes one call, and the result that follows it.
fn calling(jinja: &Jinja, content: &str) -> Option<String> {
    let call =
        ToolCall { id: Dialect::ID.into(), name: Dialect::NAME.into(), arguments: arguments() };
    let reply = Message { tool_calls: vec![call], ..Message::new(Role::Assistant, content) };
    let result =
        Message { tool_call_id: Some(Dialect::ID.into()), ..Message::new(Role::Tool, "0") };
    after(jinja, true, vec![user(), reply, result], QUESTION)
}

fn arguments() -> String {
    format!(r#"{{"key": "{VALUE}"}}"#)
}

fn user() -> Message {
    Message::new(Role::User, QUESTION)
}

/// What the template prints after `word`, if it accepts the messages and prints the word.
fn after(jinja: &Jinja, with_tool: bool, messages: Vec<Message>, word: &str) -> Option<String> {
    let tool = json!({"type": "function", "function": {
        "name": Dialect::NAME,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    }});
    let tools = if with_tool { vec![tool] } else { Vec::new() };
    let text = jinja.render(&Chat { messages, tools, ..Chat::default() }, false).ok()?;
    Some(text.split_once(word)?.1.to_owned())
}

fn through<'a>(text: &'a str, last: &str) -> Option<&'a str> {
    Some(&text[..text.find(last)? + last.len()])
}

/// The text between two words, if it is all whitespace.
fn space_between(text: &str, from: &str, to: &str) -> Option<String> {
    let (space, _) = text.split_once(from)?.1.split_once(to)?;
    space.trim().is_empty().then(|| space.to_owned())
}
