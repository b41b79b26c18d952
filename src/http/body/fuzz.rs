//! Request bodies, through to the fields of the generating routes. The one part is the body.

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::{Budget, FromFields, parse};
use crate::domain::Chat;
use crate::http::error::ApiResult;
use crate::http::limits;
use crate::http::wire::messages::ChatFields;
use crate::http::wire::parts::Intake;
use crate::http::wire::prompts::PromptFields;
use crate::http::wire::sampling::SamplingParams;
use crate::http::wire::tools::ToolChoiceFields;
use crate::http::wire::turn::SelectorFields;
use crate::sys::decode_text;

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{\"a\": [1]}"}});
    let bodies = [
        json!({"messages": [{"role": "user", "content": [{"type": "text", "text": "天\n"}]}],
            "temperature": "0.5", "max_tokens": 2.0, "stop": ["a"], "logit_bias": {"1": -1},
            "seed": -1, "ignore_eos": "True", "top_k": null, "turnNumber": "3"}),
        json!({"messages": [{"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": 1, "content": "ok"}],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "chat_template_kwargs": {"enable_thinking": false}, "branch_name": "b"}),
        json!({"input_ids": [[1, 2], [3]], "json_schema": "{\"type\": \"object\"}"}),
        json!({"text": ["a", "b"],
            "response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}),
    ];
    bodies.map(|body| vec![body.to_string().into_bytes()]).into()
}

pub fn run(parts: &[&[u8]]) -> bool {
    let [body] = parts else { return false };
    let Ok(mut object) = outcome(parse::object(body, &Budget::default().share())) else {
        return false;
    };
    let fields = Value::from(object.clone());
    assert!(depth(&fields) <= limits::JSON_DEPTH);

    let marked = format!("\u{feff}{}\r\n", decode_text(body).unwrap());
    let wide: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [marked.as_bytes(), &wide, fields.to_string().as_bytes()] {
        assert_eq!(parse::object(saved, &Budget::default().share()).unwrap(), object);
    }

    let meant = meaning(&fields);
    object.retain(|_, value| !value.is_null());
    assert_eq!(meaning(&object.into()), meant, "null is not the same as absent");
    true
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// A refusal blames the request, and does not quote it at length.
pub fn outcome<T>(result: ApiResult<T>) -> Result<T, String> {
    result.map_err(|error| {
        assert!([StatusCode::BAD_REQUEST, StatusCode::PAYLOAD_TOO_LARGE].contains(&error.status));
        assert!(error.message.chars().count() < 2000, "{}", error.message);
        error.message
    })
}

fn meaning(fields: &Value) -> impl PartialEq + std::fmt::Debug + use<> {
    let chat = outcome(
        ChatFields::from_fields(fields)
            .and_then(|chat: ChatFields| chat.read(&mut Intake::new(true))),
    );
    let tools = chat.as_ref().map_or(&[][..], |Chat { tools, .. }| tools);
    let choice = outcome(ToolChoiceFields::from_fields(fields).and_then(|it| it.choice(tools)));
    let output = outcome(SamplingParams::from_fields(fields).and_then(SamplingParams::output));
    let inputs = outcome(PromptFields::from_fields(fields).and_then(PromptFields::inputs));
    let selector = outcome(SelectorFields::from_fields(fields).and_then(SelectorFields::selector));
    let inputs = inputs.map(|inputs| inputs.into_list());
    (chat, choice, selector, format!("{output:?} {inputs:?}"))
}
