//! Jinja as transformers sets it up. The output depends on the chat alone, never on the clock.

use std::sync::Arc;

use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Enumerator, Object, Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Value};

use super::list::{self, with_changing_lists};
use super::marks::{mark, replace_placeholders, split_at_mark, without_marks};
use super::tojson::{self, Verbatim};
use crate::domain::{Chat, Error, ErrorKind, Message, Result, Role, ToolCall};

const NAME: &str = "chat template";

/// The template argument that holds a chat's date.
pub const DATE: &str = "snapserve_date";

/// The date of a chat that was stored without one.
const UNDATED: Date = jiff::civil::date(2025, 1, 1);

/// Variables that come from the request's own fields.
const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// Arguments arrive as text, which no limit on a body's JSON sees, and take a hundred bytes a value
/// once parsed for the template.
const MAX_ARGUMENT_VALUES: usize = 500_000;

pub struct Jinja {
    environment: Environment<'static>,
    /// The field in which the template looks for a message's reasoning.
    pub reasoning_field: &'static str,
    /// The template takes content only as a list of parts.
    pub wants_parts: bool,
    /// What it prints for a picture among a user's parts. Some space a message by its parts.
    pub placeholder: Option<String>,
}

impl Jinja {
    pub fn compile(source: &str, bos: &str, eos: &str) -> Result<Self> {
        let broken = |error: minijinja::Error| {
            ErrorKind::Unsupported.because(format!(
                "the model's chat template does not compile ({error}); \
                 send a ready prompt to /v1/completions instead"
            ))
        };
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(broken)?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        // Debug information would copy prompt text into errors.
        environment.set_debug(false);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(|out, _, value| Ok(out.write_str(&tojson::python_str(value))?));
        environment.add_filter("string", tojson::python_str);
        environment.add_filter("tojson", tojson::filter);
        environment.add_test("iterable", has_items);
        environment.add_test("sequence", has_items);
        environment.add_function(list::CONSTRUCTOR, list::new_list);
        environment.add_function("raise_exception", raise_exception);
        // A template that asks first has a date of its own to fall back on.
        if !source.contains("strftime_now is defined") {
            environment.add_global("strftime_now", strftime_now(UNDATED));
        }
        environment.add_global("bos_token", bos);
        environment.add_global("eos_token", eos);
        environment.add_global("documents", ());
        let source = with_changing_lists(without_generation_tags(&source.replace("\r\n", "\n")));
        environment.add_template_owned(NAME, source).map_err(broken)?;
        Ok(Self {
            environment,
            reasoning_field: "reasoning_content",
            wants_parts: false,
            placeholder: None,
        })
    }

    pub fn render(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        if let Some(name) =
            RESERVED.iter().find(|name| chat.template_arguments.contains_key(**name))
        {
            return Err(ErrorKind::InvalidRequest.because(format!(
                "`chat_template_kwargs` cannot set `{name}`, which comes from the request; remove it"
            )));
        }
        let tools = (!chat.tools.is_empty()).then(|| Value::from(Serde(&chat.tools)));
        let request = [
            chat.messages.iter().map(|it| self.message_value(it)).collect(),
            Value::from(tools),
            Value::from(add_generation_prompt),
        ];
        let arguments = chat.template_arguments.iter();
        let variables = date_variables(chat)?
            .into_iter()
            .chain(arguments.map(|(name, value)| (name.as_str(), Value::from(Serde(value)))))
            .chain(RESERVED.into_iter().zip(request));
        let template = self.environment.get_template(NAME).map_err(refusal)?;
        let text = template.render(Value::from_pairs(variables)).map_err(refusal)?;
        Ok(match self.placeholder.as_deref() {
            None | Some("") => text,
            Some(placeholder) => replace_placeholders(&text, placeholder),
        })
    }

    /// As a list, each picture is a part of its own, and its mark opens the text after it.
    fn content_value(&self, message: &Message) -> Value {
        let text = |text: String| {
            Value::from_pairs([("type", "text".into()), ("text", Value::from(text))])
        };
        let has_picture_parts = self.placeholder.is_some() && message.role == Role::User;
        let mut parts = Vec::new();
        let mut opening = String::new();
        let mut rest = message.content.as_str();
        while has_picture_parts && let Some((before, id, after)) = split_at_mark(rest) {
            parts.extend(Some(opening + before).filter(|it| !it.is_empty()).map(text));
            parts.push(Value::from_pairs([("type", Value::from("image"))]));
            opening = mark(id);
            rest = after;
        }
        if parts.is_empty() && !self.wants_parts {
            return Value::from(rest);
        }
        parts.into_iter().chain([text(opening + rest)]).collect()
    }

    /// Absent fields are left out, because templates test for them with `in` and `is defined`.
    fn message_value(&self, message: &Message) -> Value {
        let calls = &message.tool_calls;
        let fields = [
            ("role", Some(Value::from(<&str>::from(message.role)))),
            ("content", Some(self.content_value(message))),
            ("name", message.name.as_ref().map(Value::from)),
            (self.reasoning_field, message.reasoning.as_ref().map(Value::from)),
            ("tool_calls", (!calls.is_empty()).then(|| calls.iter().map(call_value).collect())),
            ("tool_call_id", message.tool_call_id.as_ref().map(Value::from)),
        ];
        Value::from_object(MessageFields(fields))
    }
}

/// A mapping that is cheaper to make than a hash table, since each request makes one a message.
#[derive(Debug)]
struct MessageFields([(&'static str, Option<Value>); 6]);

impl Object for MessageFields {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.0.iter().find(|(name, _)| *name == key)?.1.clone()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let present = self.0.iter().filter(|(_, value)| value.is_some());
        Enumerator::Values(present.map(|(name, _)| Value::from(*name)).collect())
    }
}

pub fn check_arguments(chat: &Chat) -> Result<()> {
    let calls = chat.messages.iter().flat_map(|message| &message.tool_calls);
    let bytes = calls.flat_map(|call| call.arguments.bytes());
    if bytes.filter(|byte| b",[{".contains(byte)).count() > MAX_ARGUMENT_VALUES {
        return Err(ErrorKind::TooLarge.because(format!(
            "the tool calls' `arguments` are over the limit of {MAX_ARGUMENT_VALUES} JSON values \
             together; send less"
        )));
    }
    Ok(())
}

/// The two ways in which templates ask for today's date.
fn date_variables(chat: &Chat) -> Result<Vec<(&'static str, Value)>> {
    let Some(date) = chat.template_arguments.get(DATE) else { return Ok(Vec::new()) };
    let date: Date = date.as_str().and_then(|it| it.parse().ok()).ok_or_else(|| {
        ErrorKind::InvalidRequest
            .because(format!("`chat_template_kwargs.{DATE}` must be a date such as \"2026-01-31\""))
    })?;
    let spelt = Value::from(date.strftime("%d %b %Y").to_string());
    Ok(vec![("strftime_now", strftime_now(date)), ("date_string", spelt)])
}

fn call_value(call: &ToolCall) -> Value {
    let function =
        [("name", Value::from(&call.name)), ("arguments", Verbatim::arguments(&call.arguments))];
    Value::from_pairs([
        ("id", Value::from(&call.id)),
        ("type", Value::from("function")),
        ("function", Value::from_pairs(function)),
    ])
}

/// Python's answer to `is iterable` and `is sequence`: yes for text and mappings, no for `None`.
fn has_items(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

fn raise_exception(message: &Value) -> Result<Value, minijinja::Error> {
    let error = minijinja::Error::from(minijinja::ErrorKind::InvalidOperation);
    Err(error.with_source(Raised(message.to_string())))
}

/// The time of day is midnight, or no two prompts would start alike.
fn strftime_now(date: Date) -> Value {
    Value::from_function(move |format: &str| {
        jiff::fmt::strtime::format(format, date.at(0, 0, 0, 0)).map_err(|error| {
            minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, error.to_string())
        })
    })
}

fn refusal(error: minijinja::Error) -> Error {
    let mut causes =
        std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
    ErrorKind::InvalidRequest.because(without_marks(&match causes
        .find_map(|cause| cause.downcast_ref())
    {
        Some(Raised(message)) => {
            format!("the model's chat template refuses this chat: \"{message}\"")
        }
        None => format!("the model's chat template fails on these messages or tools: {error}"),
    }))
}

/// `{% generation %}` marks tokens for training and prints its body. A block that always runs does
/// the same, whitespace control included.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}
