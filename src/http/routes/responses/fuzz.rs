//! A response's items and tools, through to a chat and back to items. The one part is the body.

use serde_json::{Value, json};

use super::input::{self, InputItem};
use super::items::items;
use super::{ResponseFields, TextOrList, Toolset};
use crate::domain::Message;
use crate::http::body::FromFields;
use crate::http::body::fuzz::outcome;
use crate::http::error::ApiResult;
use crate::http::wire::parts::Intake;

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let custom = json!({"type": "custom", "name": "f", "format": {"definition": "start: /a/"}});
    let body = json!({
        "input": [
            {"type": "additional_tools", "tools": [{"name": "f", "parameters": {}}]},
            {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "2", "namespace": "n", "name": "f", "input": "a"},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [custom]}, {"type": "web_search"}],
    });
    vec![vec![body.to_string().into_bytes()]]
}

pub fn run(parts: &[&[u8]]) -> bool {
    let [body] = parts else { return false };
    let Ok(fields @ Value::Object(_)) = serde_json::from_slice(body) else { return false };
    let Ok(messages) = outcome(read(&fields)) else { return false };
    // Deleting one item of a conversation reads all the others again.
    let listed = json!(items(&messages, &Default::default()));
    let again = read(&json!({"input": listed})).expect("listed items are refused");
    assert_eq!(json!(items(&again, &Default::default())), listed);
    true
}

fn read(fields: &Value) -> ApiResult<Vec<Message>> {
    let ResponseFields { input, tools, .. } = FromFields::from_fields(fields)?;
    let Some(TextOrList::List(mut given)) = input else { return Ok(Vec::new()) };
    let more = given.iter_mut().map(InputItem::take_tools).collect::<ApiResult<Vec<_>>>()?.concat();
    let tools = Toolset::read(tools.into_iter().flatten().chain(more).collect())?;
    input::messages("input", given, &tools, &mut Intake::new(true))
}
