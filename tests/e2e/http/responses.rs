//! The Responses API.

use reqwest::Method;

use super::tools::{assert_fits, schema};
use super::{hello, joined, list, with};
use crate::support::{Client, Model, Reply, Server, Value, json, user};

const PATH: &str = "/v1/responses";

fn request(fields: Value) -> Value {
    with(
        &json!({"temperature": 0, "max_output_tokens": 6, "ignore_eos": true, "top_logprobs": 1}),
        fields,
    )
}

#[track_caller]
fn respond(client: &Client, fields: Value) -> Value {
    client.post(PATH, request(fields)).ok()
}

fn follow(client: &Client, previous: &Value, input: &str) -> Reply {
    client.post(PATH, request(json!({"input": input, "previous_response_id": previous["id"]})))
}

fn delete(client: &Client, response: &Value) -> Reply {
    Reply::of(
        client.request(Method::DELETE, &format!("{PATH}/{}", response["id"].as_str().unwrap())),
    )
}

fn part(response: &Value) -> &Value {
    &response["output"][0]["content"][0]
}

fn count(response: &Value, field: &str) -> u64 {
    response["usage"].pointer(field).unwrap().as_u64().unwrap()
}

#[test]
fn a_response_is_the_chat_that_its_input_spells() {
    let server = Server::start(Model::Llama);
    let response =
        respond(&server, json!({"instructions": "Be brief.", "input": "Hello", "reuse": "off"}));

    let messages = json!([{"role": "system", "content": "Be brief."}, user("Hello")]);
    let chat = server.chat(hello(
        json!({"messages": messages, "max_tokens": 6, "ignore_eos": true, "reuse": "off"}),
    ));

    assert_eq!(part(&response)["text"], chat["choices"][0]["message"]["content"]);
    assert_eq!(response["usage"]["input_tokens"], chat["usage"]["prompt_tokens"]);
    assert_eq!(response["status"], "incomplete");
    assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
}

#[test]
fn a_streams_events_come_in_order_and_build_the_response() {
    let server = Server::start(Model::Llama);
    let body = request(json!({"input": "Hello", "reuse": "off"}));
    let whole = server.post(PATH, body.clone()).ok();

    let events: Vec<_> = server.stream(PATH, body).collect();

    let mut types: Vec<_> =
        events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    types.dedup();
    let expected = "created in_progress output_item.added content_part.added output_text.delta \
        output_text.done content_part.done output_item.done incomplete";
    assert_eq!(types.join(" "), expected);
    assert!(events.iter().enumerate().all(|(at, event)| event["sequence_number"] == at));
    assert_eq!(joined(&events, "/delta"), part(&whole)["text"]);
    let last = &events.last().unwrap()["response"];
    assert_eq!(
        (part(last), &last["usage"], &last["reuse"]),
        (part(&whole), &whole["usage"], &whole["reuse"])
    );
    assert_eq!(last["id"], events[0]["response"]["id"]);
}

#[test]
fn a_response_continues_after_a_restart_and_forks_when_used_twice() {
    let mut server = Server::start(Model::Llama);
    let first = respond(&server, json!({"input": "The secret code is 4711."}));
    let before = follow(&server, &first, "What is it?").ok();
    let other = follow(&server, &first, "Tell me a story.").ok();

    server.restart();
    let after = follow(&server, &first, "What is it?").ok();

    assert_eq!(part(&after)["text"], part(&before)["text"]);
    assert_eq!(count(&after, "/input_tokens"), count(&before, "/input_tokens"));
    assert_ne!(part(&other), part(&before));
    assert!(
        count(&after, "/input_tokens_details/cached_tokens") >= count(&first, "/total_tokens") - 1
    );
    assert_eq!(after["previous_response_id"], first["id"]);
    assert!(
        count(&follow(&server, &other, "Go on.").ok(), "/input_tokens")
            > count(&other, "/total_tokens")
    );
    assert_eq!(server.get("/list_conversations").ok()["conversations"], json!([]));
}

#[test]
fn instructions_do_not_carry_over() {
    let server = Server::start(Model::Llama);
    let instructions = "You are a helpful assistant. ".repeat(20);
    let first = respond(&server, json!({"input": "Hello", "instructions": instructions}));
    assert!(
        count(&follow(&server, &first, "Hi").ok(), "/input_tokens")
            < count(&first, "/input_tokens")
    );
}

#[test]
fn only_a_stored_response_can_be_continued() {
    let mut server = Server::start(Model::Llama);
    let unstored = respond(&server, json!({"input": "Hello", "store": false}));
    let chat = server.chat(hello(json!({"rid": "named", "conversation_id": "named"})));
    let deleted = respond(&server, json!({"input": "Forget this."}));
    let child = follow(&server, &deleted, "But not this.").ok();

    assert_eq!(
        delete(&server, &deleted).ok(),
        json!({"id": deleted["id"], "object": "response", "deleted": true})
    );
    server.restart();

    for absent in [&json!({"id": "resp_unknown"}), &unstored, &chat, &deleted] {
        let message = follow(&server, absent, "Hi").error(404, "not_found");
        assert!(message.contains(absent["id"].as_str().unwrap()), "{message}");
        delete(&server, absent).error(404, "not_found");
    }
    follow(&server, &child, "Hi").ok();
}

#[test]
fn a_call_and_its_output_make_the_same_prompt_by_id_or_resent() {
    let server = Server::start(Model::Qwen3);
    let tools = json!([{"type": "function", "name": "weather", "parameters": schema()}]);
    let asked = json!({"input": "Weather?", "tools": tools, "tool_choice": {"type": "function", "name": "weather"}});
    let events: Vec<_> = server.stream(PATH, asked).collect();
    let first = &events.last().unwrap()["response"];
    let [call] = list(&first["output"]) else { panic!("{first}") };

    assert_eq!((&first["status"], &call["type"]), (&json!("completed"), &json!("function_call")));
    assert_fits(&call["arguments"]);
    assert_eq!(joined(&events, "/delta"), call["arguments"]);

    let output =
        json!({"type": "function_call_output", "call_id": call["call_id"], "output": "sunny"});
    let by_id = respond(
        &server,
        json!({"input": [output], "tools": tools, "previous_response_id": first["id"]}),
    );
    let resent =
        respond(&server, json!({"input": [user("Weather?"), call, output], "tools": tools}));
    assert_eq!(count(&resent, "/input_tokens"), count(&by_id, "/input_tokens"));
    assert!(
        count(&by_id, "/input_tokens_details/cached_tokens") >= count(first, "/total_tokens") - 2
    );
}
