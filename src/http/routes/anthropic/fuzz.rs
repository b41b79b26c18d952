//! Anthropic's messages and tools, through to a chat. The one part is the body.

use serde_json::{Value, json};

use super::{MessageFields, input};
use crate::domain::Message;
use crate::http::body::FromFields;
use crate::http::body::fuzz::outcome;
use crate::http::error::ApiResult;
use crate::http::wire::parts::Intake;
use crate::service::Output;

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let text = |text| json!({"type": "text", "text": text});
    let body = json!({
        "system": [text("x-anthropic-billing-header: 1\nBe brief.")],
        "messages": [
            {"role": "user", "content": [text("Rain?"), {"type": "image"}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, text("Wait."),
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": [1]}}]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "1", "is_error": true, "content": [text("No")]}]},
        ],
        "tools": [{"name": "f", "input_schema": {}, "strict": true}, {"type": "web_search"}],
        "tool_choice": {"type": "tool", "name": "f"},
    });
    vec![vec![body.to_string().into_bytes()]]
}

pub fn run(parts: &[&[u8]]) -> bool {
    let [body] = parts else { return false };
    let Ok(fields @ Value::Object(_)) = serde_json::from_slice(body) else { return false };
    let Ok(messages) = outcome(read(&fields)) else { return false };

    let given = fields["messages"].as_array().into_iter().flatten();
    let blocks = given.flat_map(|message| message["content"].as_array()).flatten();
    for text in blocks.filter(|it| it["type"] == "text").flat_map(|it| it["text"].as_str()) {
        assert!(messages.iter().any(|it| it.content.contains(text)), "{text:?} is lost");
    }
    true
}

fn read(fields: &Value) -> ApiResult<Vec<Message>> {
    let MessageFields { system, messages, tools, tool_choice, .. } =
        FromFields::from_fields(fields)?;
    let (tools, _) = input::tools(tools.unwrap_or_default())?;
    tool_choice.map_or(Ok(()), |choice| choice.apply(&tools, &mut Output::default()))?;
    input::messages(system, messages.unwrap_or_default(), &mut Intake::new(true))
}
