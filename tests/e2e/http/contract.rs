//! The spec, its page, and the official client.

use std::process::Command;

use reqwest::Method;

use super::{CHAT, Operation, hello, list};
use crate::support::{
    Launch, Model, Reply, Server, Value, dev_cache, json, run_client, run_python, user,
};

/// Their replies are the configuration and the spec themselves.
const UNILLUSTRATED: [&str; 3] = ["/get_server_info", "/server_info", "/openapi.json"];

/// What depends on sampling may differ: a null, an empty list, or an object's `type`.
fn assert_same_fields(example: &Value, reply: &Value, path: &str) {
    match (example, reply) {
        (Value::Object(ours), Value::Object(theirs)) if example["type"] == reply["type"] => {
            assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()), "{path}");
            // On OpenAI's routes, `metadata` is whatever the caller gave.
            let is_fixed = |name: &str| name != "metadata" || !path.starts_with("/v1/");
            for (name, it) in ours.iter().filter(|(name, _)| is_fixed(name)) {
                assert_same_fields(it, &theirs[name], path);
            }
        }
        (Value::Array(_), Value::Array(_)) => assert_same_fields(&example[0], &reply[0], path),
        _ => {}
    }
}

/// The server mints the ids in OpenAI's paths, so no example of one can exist beforehand.
fn use_real_ids(server: &Server, operation: &mut Operation) {
    let mut ids = Vec::new();
    if operation.path.starts_with("/v1/responses/{id}") {
        let request = json!({"input": "Hi", "max_output_tokens": 2, "ignore_eos": true});
        ids.push(server.post("/v1/responses", request).ok()["id"].take());
    } else if operation.path.starts_with("/v1/conversations/{id}") {
        let id = server.post("/v1/conversations", json!({"items": [user("Hi")]})).ok()["id"].take();
        let items = format!("/v1/conversations/{}/items", id.as_str().unwrap());
        ids.extend([id, server.get(&items).ok()["first_id"].take()]);
    }
    let parameters = operation.spec["parameters"].as_array_mut().into_iter().flatten();
    for (parameter, id) in parameters.filter(|parameter| parameter["in"] == "path").zip(ids) {
        parameter["example"] = id;
    }
}

#[test]
fn the_served_spec_is_the_committed_one_and_its_examples_work() {
    let server = Launch::new(Model::Llama).args(["--enable-memory-saver"]).start();
    assert!(server.get("/openapi.json").text() == include_str!("../../../openapi/openapi.json"));

    for mut operation in Operation::all(&server) {
        // The conversation that the examples speak of.
        server.post("/continue_generation", json!({})).ok();
        server.post("/resume_memory_occupation", json!({})).ok();
        server.chat(hello(json!({"conversation_id": "demo", "turn_number": 1})));
        if operation.path.contains("session") {
            server.chat(hello(json!({"prompt_cache_key": "demo"})));
        }
        use_real_ids(&server, &mut operation);

        let reply = operation.send_example(&server);

        let expected = match operation.path.as_str() {
            "/abort_request" => 404,
            "/import_snapshot" => 400,
            _ => 200,
        };
        assert_eq!(
            reply.status,
            expected,
            "{} {}: {:.300}",
            operation.method,
            operation.path,
            reply.text()
        );
        if reply.json.is_object() && !UNILLUSTRATED.contains(&&*operation.path) {
            let example =
                &operation.spec["responses"]["200"]["content"]["application/json"]["example"];
            assert!(example.is_object(), "{} has no example of its reply", operation.path);
            if expected == 200 {
                assert_same_fields(example, &reply.json, &operation.path);
            }
        }
    }
}

#[test]
fn replies_to_generated_requests_keep_to_the_spec() {
    let server = Launch::new(Model::Qwen3).set("--context-length", "256").start();
    server.chat(hello(json!({"conversation_id": "demo"})));
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,\
        response_headers_conformance,response_schema_conformance";

    // The spec describes an event's `data`, which Schemathesis would hold against the whole event.
    let unstreamed = "[parameters]\n\"body.stream\" = false";
    std::fs::write(server.launch.path("schemathesis.toml"), unstreamed).unwrap();

    let output = Command::new(dev_cache().join("python/bin/schemathesis"))
        .args(["run", &format!("{}/openapi.json", server.url), "--checks", checks])
        .args(["--phases", "examples,fuzzing", "--max-examples", "10", "--seed", "1"])
        // After a pause, generation would only ever answer 503.
        .args(["--exclude-path", "/pause_generation", "--suppress-health-check", "all"])
        .env("NO_PROXY", "127.0.0.1")
        .current_dir(server.launch.path(""))
        .output()
        .expect("scripts/test installs Schemathesis");

    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

#[test]
fn the_docs_page_needs_nothing_from_outside() {
    let server = Server::start(Model::Llama);
    let page = server.get("/docs").text();
    let assets: Vec<_> = page.split('"').filter(|text| text.starts_with("docs/")).collect();

    assert!(!page.contains("://"));
    assert_eq!(assets.len(), 2);
    for asset in assets {
        let reply = server.get(&format!("/{asset}"));
        assert!(reply.status == 200 && reply.bytes.len() > 10_000, "{asset}");
    }
    server.get("/docs/swagger-initializer.js").error(404, "not_found");
}

#[test]
fn unknown_routes_and_wrong_methods_fail_in_the_right_shape() {
    let server = Server::start(Model::Llama);

    assert_eq!(server.get("/v1/assistants").json["error"]["code"], "not_found");
    assert_eq!(server.get("/v1/messages/batches").json["error"]["type"], "not_found_error");
    assert_eq!(server.get("/save").json["success"], false);
    assert!(server.get("/save").error(404, "not_found").contains("/docs"));
    for (path, meant) in [
        ("/chat/completions", CHAT),
        ("/v1/v1/chat/completions", CHAT),
        ("/v1/generate", "/generate"),
        ("/list_snapshot/", "/list_snapshots"),
    ] {
        let message = server.get(path).error(404, "not_found");
        assert!(message.contains(&format!("did you mean {meant}?")), "{message}");
    }

    for (path, shape) in [(CHAT, "error"), ("/save_snapshot", "success")] {
        let reply = server.get(path);
        assert_eq!(reply.headers["allow"], "POST");
        assert!(reply.json.get(shape).is_some());
        reply.error(405, "invalid_request");
    }
}

#[test]
fn the_server_describes_its_model_and_itself() {
    let server = Launch::new(Model::Llama)
        .args(["--served-model-name", "org/tiny", "--context-length", "512"])
        .start();

    let models = server.get("/v1/models").ok();
    assert_eq!(list(&models["data"]), [server.get("/v1/models/org/tiny").ok()]);
    assert_eq!(
        (&models["data"][0]["id"], &models["data"][0]["max_model_len"]),
        (&json!("org/tiny"), &json!(512))
    );

    let model = server.get("/get_model_info").ok();
    assert_eq!(
        (&model["model_path"], &model["model_type"]),
        (&json!(Model::Llama.path()), &json!("llama"))
    );

    let info = server.get("/get_server_info").ok();
    assert_eq!(
        (&info["phase"], &info["restored"], &info["threads"]),
        (&json!("serving"), &json!(false), &json!(1))
    );
    assert!(
        server.get("/metrics").text().contains(r#"route="/v1/models/{*model}",status="200"} 1"#)
    );
}

#[test]
fn a_paused_server_says_when_to_come_back_and_stays_alive() {
    let server = Server::start(Model::Llama);
    assert_eq!(Reply::of(server.request(Method::POST, "/pause_generation")).ok()["status"], "ok");

    let refused = server.post(CHAT, hello(json!({"stream": true})));
    assert_eq!(refused.headers["retry-after"], "1");
    refused.error(503, "unavailable");
    server.get("/live").ok();
    server
        .get("/release_memory_occupation?tags=kv_cache&tags=weights")
        .error(409, "memory_saver_disabled");

    server.post("/continue_generation", json!({})).ok();
    server.get("/health_generate").ok();
}

#[test]
fn a_request_id_is_echoed_and_logged() {
    let server = Server::start(Model::Llama);
    let request = server.request(Method::POST, CHAT).header("x-request-id", "trace-17");

    let reply = Reply::of(request.json(&hello(json!({"rid": "mine"}))));

    assert_eq!(reply.headers["x-request-id"], "trace-17");
    assert!(server.log().lines().any(|line| line.contains("trace-17") && line.contains("mine")));
    assert_ne!(
        server.get("/live").headers["x-request-id"],
        server.get("/live").headers["x-request-id"]
    );
}

#[test]
fn the_official_client_reads_every_reply_strictly() {
    let server = Server::start(Model::Qwen3);
    // The current package, and the old one that SGLang's users have.
    for run in [run_client, run_python] {
        assert_eq!(
            run("openai_shapes.py", &json!({"url": server.url})),
            json!(["chat", "tools", "completions", "embeddings", "responses", "errors"])
        );
    }
}
