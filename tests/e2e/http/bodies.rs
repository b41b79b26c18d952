//! Bodies as people really send them, and what a wrong one is told.

use std::net::TcpListener;

use reqwest::Method;

use super::{CHAT, hello, list};
use crate::support::{Client, Launch, Model, Reply, Server, Value, json, user};

fn post_bytes(client: &Client, path: &str, bytes: impl Into<Vec<u8>>) -> Reply {
    let request = client
        .request(Method::POST, path)
        .header("content-type", "application/x-www-form-urlencoded");
    Reply::of(request.body(bytes.into()))
}

/// The field that an OpenAI route blames, which its message must name too.
#[track_caller]
fn blamed(client: &Client, path: &str, body: Value) -> String {
    let reply = client.post(path, body);
    let param = reply.json["error"]["param"].as_str().unwrap_or_default().to_owned();
    let message = reply.error(400, "invalid_request");
    assert!(message.contains(&format!("`{param}`")), "{message}");
    param
}

#[test]
fn a_body_means_the_same_however_it_was_saved() {
    let server = Server::start(Model::Llama);
    let text = "{\r\n  \"prompt\": \"café 你好 🙂\"\r\n}\r\n";
    let marked = format!("\u{feff}{text}");
    let expected = server.post("/tokenize", json!({"prompt": "café 你好 🙂"})).ok();

    let encodings: [Vec<u8>; 4] = [
        text.into(),
        marked.clone().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for bytes in encodings {
        assert_eq!(post_bytes(&server, "/tokenize", bytes).ok(), expected);
    }
    let latin1 = post_bytes(&server, "/tokenize", *b"{\"prompt\": \"caf\xe9\"}");
    assert!(latin1.error(400, "invalid_request").contains("line 1 is not UTF-8"));
}

#[test]
fn a_body_that_a_shell_or_an_editor_changed_is_told_how() {
    let server = Server::start(Model::Llama);
    for (body, advice) in [
        ("'{prompt:", "cmd.exe"),
        ("{prompt: Hello}", "PowerShell"),
        ("body.json", "@FILE"),
        ("prompt=Hello", "not a form"),
        ("{\n“prompt”: “Hello”}", "curly"),
        ("{\"prompt\": 'Hello'}", "write double quotes"),
        ("```json\n{}\n```", "Markdown"),
        ("{\"top_p\": NaN}", "finite"),
        ("{\"prompt\":\u{a0}\"Hello\"}", "non-breaking"),
        ("{\"prompt\": \"é\", // why\r\n}", "no comments"),
        ("{\"add_special_tokens\": False}", "true, false or null"),
        ("{\"prompt\": \"Hello\",}", "trailing comma"),
    ] {
        let message = post_bytes(&server, "/tokenize", body).error(400, "invalid_request");
        assert!(message.contains(advice), "{body}: {message}");
    }
    let zipped = server.request(Method::POST, "/tokenize").header("content-encoding", "gzip");
    assert!(Reply::of(zipped.body("{}")).error(400, "invalid_request").contains("uncompressed"));
}

#[test]
fn nulls_quoted_numbers_camel_case_and_unknown_fields_are_taken_as_meant() {
    let server = Server::start(Model::Llama);
    let reply = server.chat(json!({
        "messages": [{"role": "user", "content": "Hello", "name": null, "tool_calls": null}],
        "max_tokens": "3", "temperature": "0", "ignore_eos": "true", "stream": null, "stop": null, "n": "1",
        "conversation_id": null, "conversationId": 42, "turnNumber": "5", "autoSaveSnapshot": {"any": ["thing"]},
    }));

    assert_eq!(reply["usage"]["completion_tokens"], 3);
    let listed = server.get("/list_snapshots?conversationId=42").ok();
    assert_eq!(
        list(&listed["snapshots"]).iter().map(|record| &record["turn_number"]).collect::<Vec<_>>(),
        [5]
    );
}

#[test]
fn the_developer_role_and_content_parts_render_as_their_plain_forms() {
    let server = Server::start(Model::Llama);
    let ids = |messages: Value| {
        server.post("/tokenize_chat", json!({"messages": messages})).ok()["token_ids"].take()
    };
    let parts = json!([{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]);

    assert_eq!(
        ids(
            json!([{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}])
        ),
        ids(json!([{"role": "system", "content": "Be brief."}, user("One\ntwo")])),
    );
}

#[test]
fn everyday_mistakes_are_told_their_cause() {
    let server = Launch::new(Model::Llama).set("--context-length", "256").start();

    for path in [CHAT, "/save_snapshot"] {
        let message = post_bytes(&server, path, "{\"messages\": [\n{'role': 1}]}")
            .error(400, "invalid_request");
        assert!(message.contains("not valid JSON") && message.contains("line 2"), "{message}");
    }
    let long = server.post(CHAT, json!({"messages": [user("12345 ".repeat(200))], "stream": true}));
    assert!(long.error(400, "context_length_exceeded").contains("256"));

    server.chat(hello(json!({"conversation_id": "c"})));
    for (path, body) in [
        ("/generate", json!({"input_ids": [5, 999_999]})),
        ("/v1/embeddings", json!({"input": [999_999]})),
        ("/detokenize", json!({"tokens": [999_999]})),
        (
            "/restore_snapshot",
            json!({"rid": "c", "create_new_request": true, "continuation_ids": [999_999]}),
        ),
        (CHAT, hello(json!({"logit_bias": {"999999": 1}}))),
        (CHAT, hello(json!({"stop_token_ids": [999_999]}))),
    ] {
        let message = server.post(path, body).error(400, "invalid_request");
        assert!(
            message.contains("999999") && message.contains("out of range"),
            "{path}: {message}"
        );
    }
    for path in [
        "/restore_snapshot",
        "/get_snapshot_info",
        "/get_messages",
        "/delete_snapshot",
        "/export_snapshot",
    ] {
        let reply = server.post(path, json!({"conversation_id": "c", "turn_number": 9}));
        assert_eq!(reply.json["success"], false);
        assert!(reply.error(404, "not_found").contains("turn 9"), "{path}");
    }
}

#[test]
fn a_busy_port_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let log = Launch::new(Model::Llama).set("--port", &port).fails();
    assert!(log.contains(&port) && log.contains("in use"), "{log}");
}

#[test]
fn a_wrong_value_is_blamed_on_its_field() {
    let server = Server::start(Model::Llama);
    for (fields, field) in [
        (json!({"messages": null}), "messages"),
        (json!({"messages": []}), "messages"),
        (json!({"messages": [user("Hi"), {"role": "robot", "content": ""}]}), "messages[1].role"),
        (json!({"messages": [{"content": "Hi"}]}), "messages[0].role"),
        (json!({"messages": [{"role": "user"}]}), "messages[0].content"),
        (
            json!({"messages": [{"role": "user", "content": [{"text": []}]}]}),
            "messages[0].content[0].text",
        ),
        (json!({"max_tokens": -2}), "max_tokens"),
        (json!({"temperature": "warm"}), "temperature"),
        (json!({"temperature": "NaN"}), "temperature"),
        (json!({"temperature": 1e300}), "temperature"),
        (json!({"top_p": 1.5}), "top_p"),
        (json!({"top_k": -2}), "top_k"),
        (json!({"logit_bias": {"the": 1}}), "logit_bias"),
        (json!({"conversation_id": "a\nb"}), "conversation_id"),
        (json!({"rid": "r".repeat(256)}), "rid"),
        (json!({"if_state": "latest"}), "if_state"),
        (json!({"history": "new"}), "history"),
        (json!({"state_id": "latest"}), "state_id"),
        (json!({"n": 0}), "n"),
        (json!({"truncation": "middle"}), "truncation"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (
            json!({"tool_choice": {"type": "function", "function": {"name": "absent"}}}),
            "tool_choice",
        ),
        (json!({"response_format": {"type": "json_schema"}}), "response_format.json_schema.schema"),
    ] {
        assert_eq!(blamed(&server, CHAT, hello(fields)), field);
    }
    let reference = json!({"input": [{"type": "item_reference"}]});
    assert_eq!(blamed(&server, "/v1/responses", reference), "input[0].id");
    let unspoken = json!({"items": [{"role": "user"}]});
    assert_eq!(blamed(&server, "/v1/conversations", unspoken), "items[0].content");
    let nested = json!({"text": "Hi", "sampling_params": {"top_p": []}});
    assert_eq!(blamed(&server, "/generate", nested), "sampling_params.top_p");
    assert_eq!(blamed(&server, "/v1/completions", json!({"prompt": []})), "prompt");
    assert_eq!(
        blamed(&server, "/v1/completions", json!({"prompt": ["a", "b"], "rid": "r"})),
        "rid"
    );
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_unless_it_asks_for_nothing() {
    let server = Server::start(Model::Qwen3);
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    for (path, body, field) in [
        ("/v1/responses", json!({"input": "Hi", "n": 2}), "n"),
        ("/v1/completions", json!({"prompt": "Hi", "truncation": "auto"}), "truncation"),
        (CHAT, hello(json!({"messages": image})), "messages[0].content[0]"),
        (CHAT, hello(json!({"lora_path": "adapter"})), "lora_path"),
        (CHAT, hello(json!({"modalities": ["text", "audio"]})), "modalities"),
        ("/v1/completions", json!({"prompt": "Hi", "best_of": 3}), "best_of"),
        ("/v1/completions", json!({"prompt": "Hi", "echo": true}), "echo"),
        ("/v1/completions", json!({"prompt": "Hi", "suffix": "!"}), "suffix"),
        ("/v1/completions", json!({"prompt": ["a", "b"], "stream": true}), "stream"),
        ("/v1/embeddings", json!({"input": "Hi", "dimensions": 8}), "dimensions"),
        (CHAT, hello(json!({"tools": [{"type": "web_search"}]})), "tools[0]"),
        ("/v1/responses", json!({"input": "Hi", "tools": [{"type": "namespace"}]}), "tools[0]"),
        (
            "/v1/responses",
            json!({"input": "Hi", "tools": [{"type": "namespace", "name": "n", "tools": [{}, {}]}]}),
            "tools[0]",
        ),
        ("/v1/responses", json!({"input": "Hi", "background": true}), "background"),
        ("/v1/responses", json!({"input": "Hi", "rid": "mine"}), "rid"),
        ("/v1/responses", json!({"input": [{"type": "compaction_trigger"}]}), "input[0].type"),
        ("/generate", json!({"text": "Hi", "image_data": "data:,"}), "image_data"),
        (
            "/generate",
            json!({"text": "Hi", "sampling_params": {"regex": "a+"}}),
            "sampling_params.regex",
        ),
        (
            "/generate",
            json!({"text": "Hi", "return_logprob": true, "logprob_start_len": 0}),
            "logprob_start_len",
        ),
    ] {
        assert_eq!(blamed(&server, path, body), field);
    }
    server.chat(hello(json!({
        "n": 1, "best_of": 1.0, "echo": false, "suffix": "", "lora_path": null, "modalities": ["text"],
        "functions": [], "min_tokens": 0, "skip_special_tokens": true, "parallel_tool_calls": false,
    })));
}

#[test]
fn only_listed_origins_and_the_servers_own_pages_may_call_from_a_browser() {
    const APP: &str = "https://app.example.com";
    let server = Launch::new(Model::Llama).set("--cors-origin", APP).start();
    let from = |origin: &str| {
        Reply::of(server.request(Method::POST, "/flush_cache").header("origin", origin))
    };

    for foreign in ["https://other.example.com", "null", "http://127.0.0.1:1"] {
        let reply = from(foreign);
        assert!(!reply.headers.contains_key("access-control-allow-origin"));
        assert!(reply.error(403, "forbidden").contains("--cors-origin"));
    }
    from(&server.url).ok();
    assert_eq!(from(APP).headers["access-control-allow-origin"], APP);
    from(APP).ok();

    let preflight = server.request(Method::OPTIONS, CHAT).header("origin", APP);
    let preflight = preflight.header("access-control-request-method", "POST");
    let preflight = Reply::of(preflight.header("access-control-request-headers", "authorization"));
    assert_eq!(
        (preflight.status, preflight.headers["access-control-allow-headers"].to_str().unwrap()),
        (200, "authorization")
    );

    let linked = |path: &str| {
        Reply::of(server.request(Method::GET, path).header("sec-fetch-site", "cross-site"))
    };
    linked("/flush_cache").error(403, "forbidden");
    assert_eq!(linked("/docs").status, 200);
}
