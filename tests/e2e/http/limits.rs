//! The limits that `docs/api.md` states: a request at one passes, and one past it is told so.

use std::io::{Cursor, Read, Write};
use std::iter::repeat_n;
use std::net::TcpStream;

use reqwest::Method;
use reqwest::blocking::Body;

use super::{CHAT, hello, list};
use crate::support::{DEADLINE, Launch, Model, Reply, Server, Value, json, user, wait_for};

fn connect(server: &Server) -> TcpStream {
    let stream = TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream
}

/// Sends these bytes, and reads until the server closes.
fn exchange(server: &Server, request: &str) -> String {
    let (mut stream, mut reply) = (connect(server), String::new());
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn an_oversized_body_is_refused_whether_or_not_it_declares_its_length() {
    let server = Server::start(Model::Llama);

    let declared = exchange(
        &server,
        "POST /save_snapshot HTTP/1.1\r\nhost: localhost\r\ncontent-length: 33554433\r\n\r\n",
    );
    assert!(
        declared.starts_with("HTTP/1.1 413") && declared.contains(r#""success":false"#),
        "{declared}"
    );

    let chunked = Body::new(Cursor::new(vec![b' '; (32 << 20) + 1]));
    assert!(
        Reply::of(server.request(Method::POST, CHAT).body(chunked))
            .error(413, "too_large")
            .contains("32 MiB")
    );

    let padding = "x".repeat(128 << 10);
    assert!(
        exchange(
            &server,
            &format!("GET /live HTTP/1.1\r\nconnection: close\r\nx-padding: {padding}\r\n\r\n")
        )
        .starts_with("HTTP/1.1 431")
    );
}

#[test]
fn large_bodies_share_a_budget_that_small_ones_are_outside_of() {
    let server = Server::start(Model::Llama);
    let body = vec![b' '; 31 << 20];
    let unfinished = |_| {
        let mut stream = connect(&server);
        write!(
            stream,
            "POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: 33554432\r\n\r\n"
        )
        .unwrap();
        // The one that is refused may be cut off.
        stream.write_all(&body).ok();
        stream.set_nonblocking(true).unwrap();
        stream
    };
    let streams: Vec<_> = (0..17).map(unfinished).collect();

    let refusal = wait_for("a refusal", || {
        let mut reply = [0; 1000];
        let length = streams.iter().find_map(|mut stream| stream.read(&mut reply).ok())?;
        Some(String::from_utf8_lossy(&reply[..length]).into_owned())
    });
    assert!(refusal.starts_with("HTTP/1.1 429") && refusal.contains("512 MiB"), "{refusal}");
    server.chat(hello(json!({})));

    drop(streams);
    let large = || server.request(Method::POST, "/list_conversations").body(body.clone()).send();
    wait_for("room for a body", || large().ok().filter(|reply| reply.status() == 200));
}

#[test]
fn deep_or_crowded_json_is_refused_before_it_is_parsed() {
    let server = Server::start(Model::Llama);
    let post = |body: String| Reply::of(server.request(Method::POST, "/generate").body(body));

    assert!(post("[".repeat(1 << 20)).error(400, "invalid_request").contains("nesting"));
    let crowded = format!("{{\"input_ids\":[{}0]}}", "0,".repeat(2_000_000));
    assert!(post(crowded).error(413, "too_large").contains("2000000"));
}

#[test]
fn lists_pass_at_their_limit_and_are_refused_past_it() {
    let server = Server::start(Model::Llama);
    let fields = |past: usize| {
        [
            ("stop", json!(vec!["never"; 64 + past])),
            ("stop", json!("x".repeat(1024 + past))),
            ("stop_token_ids", json!(vec![7; 4096 + past])),
            ("top_logprobs", json!(100 + past)),
            ("cache_salt", json!("s".repeat(1024 + past))),
        ]
    };
    for (field, value) in fields(0) {
        server.chat(hello(json!({field: value})));
    }
    let schema =
        json!({"type": "json_schema", "json_schema": {"schema": {"title": "t".repeat(256 << 10)}}});
    let larger = [
        ("messages", json!(vec![user(""); 20_001])),
        ("tools", json!(vec![json!({"function": {"name": "f"}}); 1025])),
        ("tools", json!(vec![json!({"name": "f", "description": "d".repeat(250_000)}); 9])),
        ("chat_template_kwargs", json!({"notes": "n".repeat(1 << 20)})),
        ("response_format", schema),
    ];
    for (field, value) in fields(1).into_iter().chain(larger) {
        let message = server.post(CHAT, hello(json!({field: value}))).error(400, "invalid_request");
        let past = message.contains("over the limit") || message.contains("out of range");
        assert!(message.contains(field) && past, "{message}");
    }
    let noted = json!({"input": "Hi", "metadata": {"notes": "n".repeat(1 << 20)}});
    assert!(server.post("/v1/responses", noted).error(400, "invalid_request").contains("metadata"));
    assert!(
        server
            .post("/v1/embeddings", json!({"input": vec!["a"; 2049]}))
            .error(400, "invalid_request")
            .contains("2048")
    );
    assert!(
        server
            .get("/list_conversations?limit=10001")
            .error(400, "invalid_request")
            .contains("10000")
    );
    let book = "a".repeat((4 << 20) + 1);
    for (path, body) in [
        ("/tokenize", json!({"prompt": book})),
        ("/tokenize", json!({"prompt": [book[1..], "a"]})),
        ("/tokenize_chat", json!({"messages": [user(&book)]})),
        ("/tokenize_chat", json!({"messages": [{"role": "assistant", "reasoning": book}]})),
    ] {
        assert!(server.post(path, body).error(400, "invalid_request").contains("4194304"));
    }
}

#[test]
fn a_body_is_charged_for_what_its_objects_take_once_parsed() {
    let server = Server::start(Model::Llama);
    let nested = format!("{}0{}", r#"{"a":"#.repeat(50), "}".repeat(50));
    let body = format!(r#"{{"x":[{}]}}"#, vec![nested; 30_000].join(","));

    let reply = server.request(Method::POST, "/generate").body(body).send().unwrap();

    assert_eq!(reply.status(), 413);
    assert!(reply.text().unwrap().contains("512 MiB"));
}

#[test]
fn a_schema_that_is_too_costly_is_refused_only_where_it_is_enforced() {
    let server = Launch::new(Model::Qwen3).set("--context-length", "16384").start();
    let generate = |schema: Value| {
        let sampling = json!({"json_schema": schema, "max_new_tokens": 4});
        server.post("/generate", json!({"text": "Hi", "sampling_params": sampling}))
    };
    let linked = |count: usize, link: fn(Value) -> Value| {
        let links = (0..count)
            .map(|at| (at.to_string(), link(json!({"$ref": format!("#/$defs/{}", at + 1)}))));
        let definitions = Value::from_iter(links.chain([(count.to_string(), json!({}))]));
        json!({"$ref": "#/$defs/0", "$defs": definitions})
    };
    let long_pattern = json!({"type": "string", "pattern": "a".repeat(8193)});
    for (schema, limit) in [
        (long_pattern.clone(), "limit of 8192 bytes"),
        (linked(2500, |next| json!({"items": next})), "limit of 5000"),
        (linked(20, |next| json!({"anyOf": [next, next]})), "too many paths"),
    ] {
        assert!(generate(schema).error(400, "invalid_request").ends_with(limit));
    }
    generate(linked(2499, |next| json!({"items": next}))).ok();

    let tools =
        json!([{"function": {"name": "f", "parameters": {"properties": {"a": long_pattern}}}}]);
    let forced = server.post(CHAT, hello(json!({"tools": tools, "tool_choice": "required"})));
    assert!(forced.error(400, "invalid_request").contains("limit of 8192 bytes"));
    server.chat(hello(json!({"tools": tools})));
}

#[test]
fn a_long_text_that_is_tokenised_in_pieces_gives_the_tokens_of_its_parts() {
    for model in ["qwen3", "llama2", "llama3"] {
        let server = Server::start(Model::Generated(model));
        let tokens = |prompt: &str, special: bool| {
            let body = json!({"prompt": prompt, "add_special_tokens": special});
            list(&server.post("/tokenize", body).ok()["tokens"]).to_vec()
        };
        let part = "<|im_start|>user\n café  <|im_end|>\n";

        let mut expected = tokens(part, true);
        expected.extend(repeat_n(tokens(part, false), 2999).flatten());

        assert!(tokens(&part.repeat(3000), true) == expected, "{model}");
    }
}

#[test]
fn past_the_connection_limit_a_client_is_told_to_retry() {
    // The server takes half of its descriptors for connections.
    let server = Launch::new(Model::Llama).open_files(200).start();
    let idle: Vec<_> = (0..100).map(|_| connect(&server)).collect();

    let refused = server.get("/v1/models");
    assert_eq!(refused.headers["retry-after"], "1");
    assert!(refused.error(429, "overloaded").contains("100 connections"));
    assert_eq!(server.post("/generate", json!({})).json["error"]["code"], "overloaded");
    server.get("/live").ok();

    drop(idle);
    wait_for("room for a connection", || (server.get("/v1/models").status == 200).then_some(()));
}

#[test]
fn an_idle_connection_does_not_hold_up_a_shutdown() {
    let mut server = Server::start(Model::Llama);
    let mut idle = connect(&server);
    server.get("/live").ok();

    assert!(server.terminate().success());
    assert_eq!(idle.read(&mut [0]).unwrap(), 0);
}
