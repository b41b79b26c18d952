//! Learns a template's habits by rendering small chats and looking at the result, once at start.
//! What a template prints is evidence; what its source mentions is only a hint.

use serde_json::json;

use super::dialect::{
    ARGS, Body, CALL_ID, Dialect, END_THINK, PYTHON_CALLS, Padding, Syntax, THINK,
};
use super::jinja::Jinja;
use super::marks::mark;
use crate::domain::{Chat, Digest, Message, ReplyFormat, Role, ToolCall};

/// Words that no template holds and that no filter changes.
pub const QUESTION: &str = "SnapserveProbeQuestion";
pub const ANSWER: &str = "SnapserveProbeAnswer";
pub const THOUGHT: &str = "SnapserveProbeThought";
const VALUE: &str = "SnapserveProbeValue";

pub enum Tools {
    /// The template describes tools, and prints calls and results.
    Native(Dialect),
    /// It describes tools and prints results, but expects calls inside the content.
    Described(Dialect),
    /// It knows no tools, or none that can be parsed, so they are explained in a message of this role.
    Ignored(Dialect, Role),
    /// It has tools in a spelling that the engine's parsers read.
    Foreign(ReplyFormat),
}

impl Tools {
    pub fn of(jinja: &Jinja, format: Option<&ReplyFormat>) -> Self {
        let ignored = || {
            let system = vec![Message::new(Role::System, ANSWER), user()];
            let has_system = after(jinja, false, system, ANSWER).is_some();
            Self::Ignored(
                Dialect::folded(Syntax::Hermes),
                if has_system { Role::System } else { Role::User },
            )
        };
        let Some(listing) =
            after(jinja, true, vec![user()], "").filter(|text| text.contains(Dialect::NAME))
        else {
            return ignored();
        };
        let turn = calling(jinja, "");
        let drops_calls = turn.as_ref().is_some_and(|turn| !turn.contains(VALUE));
        let own = match turn {
            Some(turn) if turn.contains(VALUE) => native_dialect(jinja, &turn).map(Self::Native),
            Some(_) => [Syntax::Hermes, Syntax::Granite]
                .into_iter()
                .find(|syntax| listing.contains(syntax.open()))
                .map(|syntax| Self::Described(Dialect::folded(syntax))),
            None => None,
        };
        let is_usable = |it: &&ReplyFormat| {
            it.has_calls && (!drops_calls || it.markers.iter().any(|it| it == PYTHON_CALLS))
        };
        let foreign = || format.filter(is_usable).cloned().map(Self::Foreign);
        own.or_else(foreign).unwrap_or_else(ignored)
    }

    pub fn dialect(&self) -> Option<&Dialect> {
        match self {
            Self::Native(dialect) | Self::Described(dialect) | Self::Ignored(dialect, _) => {
                Some(dialect)
            }
            Self::Foreign(_) => None,
        }
    }
}

pub struct Reasoning {
    pub padding: Padding,
    /// The template ignores `reasoning_content`, but keeps a block that it finds in the content.
    pub inline: bool,
}

impl Reasoning {
    /// Also tells `jinja` in which field the template takes reasoning.
    pub fn of(jinja: &mut Jinja, source: &str, format: Option<&ReplyFormat>) -> Option<Self> {
        let tags = format.map(|it| (&*it.reasoning_open, &*it.reasoning_close));
        let (open, close) =
            tags.filter(|it| !it.0.is_empty() && !it.1.is_empty()).unwrap_or((THINK, END_THINK));
        let reasoned = |reply| Message { reasoning: Some(THOUGHT.into()), ..reply };
        let answer = vec![user(), reasoned(Message::new(Role::Assistant, ANSWER))];
        let turn = after(jinja, false, answer.clone(), QUESTION).unwrap_or_default();
        if let Some(padding) = padding_in(&turn, open, close) {
            return Some(Self { padding, inline: false });
        }
        let usual = Padding::usual(open, close);
        let reply = Message::new(Role::Assistant, usual.wrap(THOUGHT) + ANSWER);
        let kept = after(jinja, false, vec![user(), reply, user()], THOUGHT).is_some();
        let inline = kept && !turn.contains(THOUGHT);
        let is_mentioned = source.contains(open) || source.contains(close);

        // Some templates have another name for the field, print it only before a call, or wait to be asked.
        let usual_field = jinja.reasoning_field;
        let [reply, result] = call_and_result("");
        let asked = ["enable_thinking", "thinking"].map(|name| (name.to_owned(), true.into()));
        let chats = [answer, vec![user(), reasoned(reply), result]].map(|messages| Chat {
            messages,
            tools: vec![probe_tool()],
            template_arguments: asked.iter().cloned().collect(),
        });
        let other_fields =
            if open == THINK && inline { &[][..] } else { &["thinking", "reasoning"] };
        for &field in [usual_field].iter().chain(other_fields) {
            jinja.reasoning_field = field;
            let mut turns = chats.iter().flat_map(|chat| jinja.render(chat, false));
            if let Some(padding) =
                turns.find_map(|text| padding_in(text.split_once(QUESTION)?.1, open, close))
            {
                return Some(Self { padding, inline: false });
            }
        }
        jinja.reasoning_field = usual_field;
        is_mentioned.then_some(Self { padding: usual, inline })
    }
}

/// How a rendered turn wraps its reasoning.
fn padding_in(turn: &str, open: &str, close: &str) -> Option<Padding> {
    let (before, after) = turn.split_once(THOUGHT)?;
    let ((head, after_open), (before_close, rest)) =
        (before.rsplit_once(open)?, after.split_once(close)?);
    let after_close = rest.split_once(ANSWER).map_or(leading_space(rest), |it| it.0);
    let spaces = [after_open, before_close, if open == THINK { after_close } else { "" }];
    spaces.concat().trim().is_empty().then(|| Padding {
        before_open: head[head.trim_end().len()..].to_owned(),
        open: open.to_owned(),
        after_open: after_open.to_owned(),
        before_close: before_close.to_owned(),
        close: close.to_owned(),
        after_close: after_close.to_owned(),
    })
}

fn leading_space(text: &str) -> &str {
    &text[..text.len() - text.trim_start().len()]
}

/// What the model is asked to write after.
pub fn generation_prompt(jinja: &Jinja) -> Option<String> {
    let chat = Chat { messages: vec![user()], ..Chat::default() };
    Some(jinja.render(&chat, true).ok()?.split_once(QUESTION)?.1.to_owned())
}

/// Tells `jinja` what the template prints for a picture among a message's parts, if it knows them.
pub fn learn_placeholder(jinja: &mut Jinja) {
    let mark = mark(Digest([0; 32]));
    let render = |jinja: &Jinja, placeholder: &str| {
        let message = Message::new(Role::User, [QUESTION, placeholder, &mark, ANSWER].concat());
        after(jinja, false, vec![message], "")
    };
    jinja.placeholder = Some(String::new());
    let of_parts = render(jinja, "").unwrap_or_default();
    jinja.placeholder = None;
    let printed = of_parts.split_once(QUESTION).and_then(|(_, rest)| rest.split_once(&mark));
    let Some((printed, _)) = printed else { return };
    // A template that knows no parts prints the list itself.
    if !printed.trim().is_empty() && render(jinja, printed).as_ref() == Some(&of_parts) {
        jinja.placeholder = Some(printed.trim().to_owned());
    }
}

/// The markup that a reply has before its content, apart from reasoning.
pub fn answer_lead(jinja: &Jinja, format: &ReplyFormat) -> Option<String> {
    let turn =
        after(jinja, false, vec![user(), Message::new(Role::Assistant, ANSWER), user()], QUESTION)?;
    let before = turn.split_once(ANSWER)?.0;
    let closed = before.rsplit_once(&format.reasoning_close).map(|it| it.1);
    let prompt = generation_prompt(jinja)?;
    let lead = before.strip_prefix(&prompt).filter(|it| !it.contains(&format.reasoning_close));
    let lead = lead.or(closed.filter(|_| !format.reasoning_close.is_empty()))?;
    (!lead.trim().is_empty()).then(|| lead.to_owned())
}

/// What a rendered call shows of a format that the engine parses.
#[derive(Default)]
pub struct CallSample {
    /// Between content and the first call.
    pub gap: String,
    pub has_id: bool,
    /// From the tool's name to the value of its first argument.
    pub before_value: String,
}

impl CallSample {
    pub fn of(jinja: &Jinja) -> Self {
        let (alone, with_content) =
            (calling(jinja, "").unwrap_or_default(), calling(jinja, ANSWER));
        let gap =
            with_content.as_ref().and_then(|turn| Some(leading_space(turn.split_once(ANSWER)?.1)));
        let before_value = alone.split_once(VALUE).and_then(|it| it.0.rsplit_once(Dialect::NAME));
        Self {
            gap: gap.unwrap_or_default().to_owned(),
            has_id: alone.contains(Dialect::ID),
            before_value: before_value.unwrap_or_default().1.to_owned(),
        }
    }
}

fn native_dialect(jinja: &Jinja, turn: &str) -> Option<Dialect> {
    let name = turn.find(Dialect::NAME)?;
    let (syntax, start) = recognise(&turn[..name], &turn[name + Dialect::NAME.len()..])?;
    let (prefix, suffix) = if syntax.body() == Body::Xml {
        let end = turn.find("</function>")?;
        (&turn[start..turn.find("<parameter=")?], through(&turn[end..], syntax.close())?.to_owned())
    } else {
        let (before, rest) = turn[start..].split_once(&arguments())?;
        let last = if syntax == Syntax::Llama { "}" } else { syntax.close() };
        (before, through(rest, last)?.to_owned())
    };
    let gap = calling(jinja, ANSWER).and_then(|turn| space_between(&turn, ANSWER, syntax.open()));
    Some(Dialect { syntax, gap: gap.unwrap_or_default(), prefix: prefix.to_owned(), suffix })
}

/// The syntax of a call, and where it starts, from the text on either side of the tool's name.
fn recognise(before: &str, after: &str) -> Option<(Syntax, usize)> {
    let squeezed: String = before.split_whitespace().collect();
    let ends_with = |syntax: &Syntax| {
        let head = match syntax.body() {
            Body::Object => r#"{"name":""#,
            Body::List => r#"[{"name":""#,
            Body::Named if after.starts_with(ARGS) || after.starts_with(CALL_ID) => "",
            Body::Named => return false,
            Body::Xml => "<function=",
        };
        squeezed.ends_with(&format!("{}{head}", syntax.open()))
    };
    let marked = [
        Syntax::Hermes,
        Syntax::QwenXml,
        Syntax::Granite,
        Syntax::MistralList,
        Syntax::MistralNamed,
    ];
    if let Some(syntax) = marked.into_iter().find(ends_with) {
        return Some((syntax, before.rfind(syntax.open())?));
    }
    let bare = ends_with(&Syntax::Llama) && after.starts_with(r#"", "parameters""#);
    Some((Syntax::Llama, before.rfind('{')?)).filter(|_| bare)
}

/// An assistant's turn that makes one call, and the result that follows it.
fn calling(jinja: &Jinja, content: &str) -> Option<String> {
    after(jinja, true, [user()].into_iter().chain(call_and_result(content)).collect(), QUESTION)
}

fn call_and_result(content: &str) -> [Message; 2] {
    let call =
        ToolCall { id: Dialect::ID.into(), name: Dialect::NAME.into(), arguments: arguments() };
    let reply = Message { tool_calls: vec![call], ..Message::new(Role::Assistant, content) };
    [reply, Message { tool_call_id: Some(Dialect::ID.into()), ..Message::new(Role::Tool, "0") }]
}

fn arguments() -> String {
    format!(r#"{{"key": "{VALUE}"}}"#)
}

fn user() -> Message {
    Message::new(Role::User, QUESTION)
}

pub fn probe_tool() -> serde_json::Value {
    json!({"type": "function", "function": {
        "name": Dialect::NAME,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    }})
}

/// What the template prints after `word`, if it accepts the messages and prints the word.
fn after(jinja: &Jinja, with_tool: bool, messages: Vec<Message>, word: &str) -> Option<String> {
    let tools = Vec::from_iter(with_tool.then(probe_tool));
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
