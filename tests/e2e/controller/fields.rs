//! Each request field of ours, on each route whose spec has it, changes what happens or is refused.
//! A new field fails here until it has a row, or is listed as somebody else's.

use super::*;

/// OpenAI's and SGLang's own, whose effects the tests of generation hold.
const THEIRS: &str = "messages tools tool_choice parallel_tool_calls chat_template_kwargs \
    reasoning_effort reasoning max_tokens max_completion_tokens max_new_tokens max_output_tokens \
    temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty seed \
    sampling_seed logit_bias stop stop_token_ids ignore_eos response_format json_schema logprobs \
    top_logprobs stream stream_options prompt input input_ids text instructions include \
    encoding_format sampling_params return_logprob top_logprobs_num return_text_in_logprobs \
    logprob_start_len previous_response_id conversation n items prompt_cache_key \
    system stop_sequences thinking output_config output_format continue_final_message \
    add_generation_prompt suffix model prompt_cache_options thread prediction";
/// They change no conversation. A count takes a response's whole body, and reads what makes its prompt.
const ELSEWHERE: [&str; 8] = [
    "/delete_cached_states",
    "_tokens",
    "_session",
    "okenize",
    "_generation",
    "_occupation",
    "/abort_request",
    "/recent_requests",
];
/// It is cached already, so that a salt shows as a miss.
const TEXT: &str = "Hi, this is long enough to be looked for";
/// What differs between two runs of the same request.
const VOLATILE: &str = "id created created_at updated_at timestamp restore_time_ms expires_at tier \
    source written_bytes ram disk resident pending_bytes timings owners";

/// What both runs send, and the value that only one of them adds.
fn row(field: &str, path: &str, first: &Value) -> Option<(Value, Value)> {
    let (none, append) = (json!({}), json!({"history": "append"}));
    let generates = !["_snapshot", "get_messages", "list_turns"].iter().any(|it| path.contains(it));
    let selecting = if generates { append.clone() } else { none.clone() };
    Some(match field {
        "conversation_id" | "if_state" if path == "/delete_snapshot" => {
            (json!({"turn_number": 3}), json!("0".repeat(32)))
        }
        "conversation_id" => (none, json!("other")),
        "rid" if generates && !path.contains("_conv") && !path.contains("_stats") => {
            (none, json!("named"))
        }
        "rid" => (json!({"conversation_id": null}), json!("c")),
        "turn_number" => (none, json!(if generates || path == "/save_snapshot" { 7 } else { 1 })),
        "branch_name" => (none, json!("b")),
        "snapshot_id" => (selecting, json!("c-t1")),
        "state_id" => (selecting, first.clone()),
        // The head is not the first turn.
        "head" => (with(selecting, json!({"state_id": first})), json!(true)),
        "if_state" => (none, json!("0".repeat(32))),
        "history" => (none, json!("append")),
        "cache_salt" => (none, json!("salt")),
        "reuse" => (append, json!("off")),
        // Beside a chat, an embedding is only cached.
        "store" if ["/v1/embeddings", "/encode"].contains(&path) => {
            (json!({"conversation_id": "other"}), json!(false))
        }
        "store" => (none, json!(false)),
        "rebuild" => (with(append, json!({"conversation_id": "stale"})), json!(true)),
        "truncation" => (json!({"conversation_id": "full", "history": "append"}), json!("auto")),
        "metadata" => (none, json!({"a": "b"})),
        "ttl_seconds" => (none, json!(1e-6)),
        "if_new" if path == "/fork_snapshot" => {
            (json!({"to_conversation_id": "fork"}), json!(true))
        }
        "if_new" => (json!({"conversation_id": "c", "session_id": "s"}), json!(true)),
        "recursive" => (json!({"turn_number": 1}), json!(true)),
        "text_only" => (none, json!(true)),
        "limit" | "last" => (none, json!(1)),
        "cursor" => (none, json!("ff".repeat(8))),
        "session_id" => (none, json!("unknown")),
        "prefix" | "contains" => (none, json!("st")),
        // These conversations come in the same order either way, but a cursor belongs to one.
        "latest_first" => (json!({"cursor": "61"}), json!(true)),
        "forks" | "create_new_request" => (json!({"max_new_tokens": 2}), json!(true)),
        "to_conversation_id" | "to_branch_name" => (none, json!("new")),
        "continuation_ids" => {
            (json!({"create_new_request": true, "max_new_tokens": 2}), json!([5]))
        }
        _ => return None,
    })
}

fn steady(mut value: Value) -> Value {
    match &mut value {
        Value::Object(fields) => {
            fields
                .retain(|name, it| !VOLATILE.split(' ').any(|word| word == name) || it == "named");
            fields.retain(|name, it| name != "rid" || it == "c");
            fields.values_mut().for_each(|it| *it = steady(it.take()));
        }
        // A `state_id` is drawn at random, and may stand in a message or a branch's name.
        Value::String(text) => {
            let is_id =
                |word: &&str| word.len() >= 8 && word.bytes().all(|it| it.is_ascii_hexdigit());
            *text = text.split([' ', '@', ',', ';']).filter(|word| !is_id(word)).collect();
        }
        Value::Array(items) => items.iter_mut().for_each(|it| *it = steady(it.take())),
        _ => {}
    }
    value
}

/// Sets `c` up afresh, sends the request, and gives all that can be seen of its effect.
fn observe(server: &Server, path: &str, request: impl FnOnce(&Value) -> Value) -> Value {
    for name in ["c", "other", "new", "fork"] {
        server.post("/delete_conversation", json!({"conversation_id": name})).ok();
    }
    let [first, ..] = begin(server, ["one", "two", "three"]);
    server.post("/fork_snapshot", about(json!({"turn_number": 1, "to_branch_name": "b"}))).ok();
    server
        .post("/fork_snapshot", about(json!({"turn_number": 1, "to_conversation_id": "fork"})))
        .ok();
    server.post("/restore_snapshot", about(json!({"turn_number": 2}))).ok();
    // A turn ends the staging of that restore.
    server.chat(turn("two", json!({"snapshot_id": "c-t1", "turn_number": 2})));

    let base = about(json!({
        "messages": matches!(path, CHAT | "/v1/messages").then(|| [user(TEXT)]), "prompt": (path == "/v1/completions").then_some(TEXT),
        "input": TEXT, "text": matches!(path, "/generate" | "/encode").then_some(TEXT),
        "max_tokens": 2, "temperature": 0, "sampling_params": {"max_new_tokens": 2, "temperature": 0},
        "to_branch_name": "made",
    }));
    let reply = server.post(path, with(base, request(&first)));
    let listing = server.post("/list_snapshots", about(json!({}))).json;
    let is_file = reply.json.is_null().then_some(reply.bytes.len());
    steady(json!([reply.status, reply.json, is_file, listing]))
}

#[test]
fn every_field_of_ours_has_its_effect_or_is_refused_on_every_route() {
    let launch = Launch::new(Model::Llama).set("--context-length", "512");
    let mut server = launch.clone().set("--kv-cache-dtype", "f32").start();
    server.chat(turn("old", json!({"conversation_id": "stale", "history": "full"})));
    server.launch = launch;
    server.restart();
    server.chat(json!({"messages": [user(TEXT)], "max_tokens": 1, "prompt_cache_key": "s"}));
    server.post("/v1/completions", json!({"prompt": TEXT, "max_tokens": 2})).ok();
    let stale =
        server.post("/get_snapshot_info", json!({"conversation_id": "stale"})).ok()["state_id"]
            .clone();
    let long = [user(filler(0, 400)), user(filler(1, 400)), user("Hi")];
    server.chat(turn("", json!({"conversation_id": "full", "history": "full", "messages": long, "truncation": "auto"})));

    let (spec, mut checked, mut idle) = (server.get("/openapi.json").ok(), 0, Vec::new());
    for (path, item) in spec["paths"].as_object().unwrap() {
        let name = item.pointer("/post/requestBody/content/application~1json/schema/$ref");
        let Some(schema) = name.and_then(|it| spec.pointer(&it.as_str()?[1..])) else { continue };
        if ELSEWHERE.iter().any(|it| path.contains(it)) || path.starts_with("/v1/conversations") {
            continue;
        }
        for field in schema["properties"]
            .as_object()
            .unwrap()
            .keys()
            .filter(|it| !THEIRS.split(' ').any(|name| name == *it))
        {
            let [without, again, given] = [false, false, true].map(|is_given| {
                observe(&server, path, |first| {
                    let (mut request, value) = row(field, path, first)
                        .unwrap_or_else(|| panic!("{field} of {path} has no row"));
                    if field == "rebuild" {
                        request["state_id"] = stale.clone();
                    }
                    if is_given {
                        request[field] = value;
                    }
                    request
                })
            });
            assert_eq!(without, again, "{field} of {path}: the same request differs from itself");
            idle.extend((without == given).then(|| format!("{field} of {path}")));
            checked += 1;
        }
    }
    assert_eq!(idle, [""; 0], "accepted, and without effect");
    assert!(checked > 100, "{checked}");
}
