//! One question through each API, whole and streamed, read as that API's clients do.

use super::*;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

#[derive(Debug, Default, PartialEq)]
pub struct Said {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<(String, Value)>,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl Said {
    pub fn of_chat(reply: &Value) -> Self {
        Self::default().with_delta(&reply["choices"][0]["message"]).parsed()
    }

    fn with_delta(mut self, delta: &Value) -> Self {
        self.reasoning += text(&delta["reasoning_content"]);
        self.content += text(&delta["content"]);
        for call in items(&delta["tool_calls"]) {
            self.add_call(&call["function"]["name"], &call["function"]["arguments"]);
        }
        self
    }

    /// A name begins a call. Arguments are text until `parsed`.
    fn add_call(&mut self, name: &Value, arguments: &Value) {
        self.calls.extend(name.as_str().map(|name| (name.into(), "".into())));
        let so_far = &mut self.calls.last_mut().unwrap().1;
        *so_far = format!("{}{}", text(so_far), text(arguments)).into();
    }

    /// Arguments that are no JSON stay text.
    fn parsed(mut self) -> Self {
        for (_, arguments) in &mut self.calls {
            *arguments = serde_json::from_str(text(arguments)).unwrap_or(arguments.clone());
        }
        self
    }
}

/// `chat` is the request as the chat API takes it.
#[track_caller]
pub fn every_api(server: &Server, chat: &Value, expected: &Said) {
    let whole = server.chat(chat.clone());
    let reason = if expected.calls.is_empty() { "stop" } else { "tool_calls" };
    let chunks = server.stream(CHAT, chat.clone());
    let streamed =
        chunks.fold(Said::default(), |said, it| said.with_delta(&it["choices"][0]["delta"]));
    assert_eq!([&Said::of_chat(&whole), &streamed.parsed()], [expected; 2], "chat");
    assert_eq!(whole["choices"][0]["finish_reason"], reason);

    assert_eq!(responses(server, as_response(chat)).each_ref(), [expected; 2], "responses");
    assert_eq!(messages(server, as_messages(chat)).each_ref(), [expected; 2], "messages");
}

fn as_response(chat: &Value) -> Value {
    with(chat.clone(), json!({"input": chat["messages"], "messages": null}))
}

fn as_messages(chat: &Value) -> Value {
    let tool = |it: &Value| {
        let it = &it["function"];
        json!({"name": it["name"], "description": it["description"], "input_schema": it["parameters"]})
    };
    with(chat.clone(), json!({"tools": Vec::from_iter(items(&chat["tools"]).iter().map(tool))}))
}

/// Asks through each API, and gives the path and the body of the turn after, which has the reply
/// and a result or a question. A salt keeps each API to its own states.
pub fn next_turns(server: &Server, chat: &Value) -> [(&'static str, Value); 3] {
    [(CHAT, chat.clone()), (RESPONSES, as_response(chat)), (MESSAGES, as_messages(chat))].map(|(path, body)| {
        let mut body = with(body, json!({"cache_salt": path}));
        let reply = server.post(path, body.clone()).ok();
        let (field, said) = match path {
            CHAT => ("messages", vec![reply["choices"][0]["message"].clone()]),
            RESPONSES => ("input", items(&reply["output"]).to_vec()),
            _ => ("messages", vec![json!({"role": "assistant", "content": reply["content"]})]),
        };
        let last = said.last().unwrap();
        let block = items(&last["content"]).last().filter(|it| it["type"] == "tool_use");
        let next = match (&last["tool_calls"][0]["id"], &last["call_id"], block) {
            (id @ Value::String(_), ..) => json!({"role": "tool", "tool_call_id": id, "content": "dry"}),
            (_, id @ Value::String(_), _) => json!({"type": "function_call_output", "call_id": id, "output": "dry"}),
            (.., Some(call)) => json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": "dry"}]}),
            _ => user("Sure?"),
        };
        body[field].as_array_mut().unwrap().extend(said.into_iter().chain([next]));
        (path, with(body, json!({"max_tokens": 1})))
    })
}

fn messages(server: &Server, request: Value) -> [Said; 2] {
    let [mut whole, mut streamed] = <[Said; 2]>::default();
    for block in items(&server.post(MESSAGES, request.clone()).ok()["content"]) {
        whole.reasoning += text(&block["thinking"]);
        whole.content += text(&block["text"]);
        whole
            .calls
            .extend(block["name"].as_str().map(|name| (name.into(), block["input"].clone())));
    }
    for event in server.stream(MESSAGES, request) {
        let (name, delta) = (&event["content_block"]["name"], &event["delta"]);
        streamed.reasoning += text(&delta["thinking"]);
        streamed.content += text(&delta["text"]);
        if name.is_string() || delta["partial_json"].is_string() {
            streamed.add_call(name, &delta["partial_json"]);
        }
    }
    [whole, streamed.parsed()]
}

fn responses(server: &Server, request: Value) -> [Said; 2] {
    let [mut whole, mut streamed] = <[Said; 2]>::default();
    for item in items(&server.post(RESPONSES, request.clone()).ok()["output"]) {
        match text(&item["type"]) {
            "reasoning" => whole.reasoning += text(&item["content"][0]["text"]),
            "message" => whole.content += text(&item["content"][0]["text"]),
            _ => whole.add_call(&item["name"], &item["arguments"]),
        }
    }
    for event in server.stream(RESPONSES, request) {
        match text(&event["type"]) {
            "response.reasoning_text.delta" => streamed.reasoning += text(&event["delta"]),
            "response.output_text.delta" => streamed.content += text(&event["delta"]),
            "response.output_item.added" if event["item"]["type"] == "function_call" => {
                streamed.add_call(&event["item"]["name"], &Value::Null)
            }
            "response.function_call_arguments.delta" => {
                streamed.add_call(&Value::Null, &event["delta"])
            }
            _ => {}
        }
    }
    [whole.parsed(), streamed.parsed()]
}
