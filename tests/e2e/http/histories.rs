//! What agents leave in a history never refuses their later turns, and is never dropped in silence.

use reqwest::Method;

use super::{CHAT, hello, list};
use crate::support::{Model, Reply, Server, Value, json, run_client, user};

const MESSAGES: &str = "/v1/messages";

fn stored(server: &Server) -> Value {
    server.post("/get_messages", json!({"conversation_id": "c", "head": true})).ok()["messages"]
        .take()
}

#[test]
fn every_kind_of_item_and_block_reaches_the_model_or_is_named_as_left_out() {
    let server = Server::start(Model::Llama);

    let sent = run_client("history_kinds.py", &json!({"url": server.url}));

    let counts = ["responses", "chat", "messages"].map(|api| list(&sent[api]).len());
    println!("{counts:?}");
    assert!(counts[0] > 40 && counts[1] >= 6 && counts[2] > 20, "{sent}");
}

#[test]
fn a_picture_is_refused_only_where_a_person_has_just_sent_it() {
    let server = Server::start(Model::Qwen3);
    let pdf = json!({"type": "document", "source": {"type": "base64", "data": "JVBE"}});
    let picture = json!({"type": "image", "source": {"type": "base64", "data": "iVBO"}});
    let call =
        json!({"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read"}]});
    let result = json!({"type": "tool_result", "tool_use_id": "1", "content": "Read."});
    let sends = |blocks| json!({"role": "user", "content": blocks});
    let ask = |messages| json!({"messages": messages, "max_tokens": 1, "conversation_id": "c"});

    let beside_a_result = ask(json!([user("Read it."), call, sends(json!([result, pdf]))]));
    assert_eq!(
        server.post(MESSAGES, beside_a_result.clone()).ok()["omitted_content"],
        json!(["document"])
    );
    assert_eq!(stored(&server)[3]["content"], "[document left out]");
    let start = server.stream(MESSAGES, beside_a_result).next().unwrap();
    assert_eq!(start["message"]["omitted_content"], json!(["document"]));

    let before_a_newer = ask(json!([sends(json!([picture])), user("Never mind.")]));
    assert_eq!(server.post(MESSAGES, before_a_newer).ok()["omitted_content"], json!(["image"]));

    let newest = server.post(MESSAGES, ask(json!([sends(json!([picture]))])));
    assert!(newest.status == 400 && newest.text().contains("send text"), "{}", newest.text());
    assert!(server.chat(hello(json!({}))).get("omitted_content").is_none());
}

#[test]
fn half_an_emoji_becomes_a_replacement_character() {
    let server = Server::start(Model::Llama);
    let text = r"a\ud83d b\ude00 \ud83d\ud83d\ude00 \\ud83d";
    let body = format!(
        r#"{{"messages": [{{"role": "user", "content": "{text}"}}], "max_tokens": 0, "conversation_id": "c"}}"#
    );

    Reply::of(server.request(Method::POST, CHAT).body(body)).ok();

    assert_eq!(stored(&server)[0]["content"], "a\u{FFFD} b\u{FFFD} \u{FFFD}😀 \\ud83d");
}

#[test]
fn a_request_that_counts_on_history_held_elsewhere_is_refused() {
    let server = Server::start(Model::Llama);
    let thread = json!({"thread": {"type": "continue", "previous_message_id": "msg_1"}});

    let refusal = server.post(MESSAGES, hello(thread));

    assert!(refusal.status == 400 && refusal.text().contains("thread"), "{}", refusal.text());
    server.post(MESSAGES, hello(json!({"thread": {"type": "create"}}))).ok();
}
