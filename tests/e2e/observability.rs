//! What an operator sees: metrics that agree with the replies, and logs that can be shared.

use std::collections::HashMap;
use std::{fs, thread};

use reqwest::Method;
use rustix::process::{Signal, kill_process};

use crate::support::{Client, Launch, Model, Reply, Server, Value, json, user, wait_for};

const CHAT: &str = "/v1/chat/completions";

/// Each series by its name and labels, less the prefix.
struct Scrape(HashMap<String, f64>);

impl Scrape {
    fn of(client: &Client) -> Self {
        let page = client.get("/metrics").text();
        let series = page.lines().filter(|line| !line.starts_with('#')).map(|line| {
            let (name, value) = line.strip_prefix("snapserve_").unwrap().rsplit_once(' ').unwrap();
            (name.to_owned(), value.parse().unwrap())
        });
        Self(series.collect())
    }

    /// Waits until every one of these series has its value.
    #[track_caller]
    fn reaches(client: &Client, expected: &[(&str, u64)]) {
        wait_for(&format!("{expected:?}"), || {
            let scrape = Self::of(client);
            expected.iter().all(|&(name, value)| scrape.get(name) == value as f64).then_some(())
        });
    }

    #[track_caller]
    fn get(&self, name: &str) -> f64 {
        *self.0.get(name).unwrap_or_else(|| panic!("no series {name} in {:#?}", self.0))
    }

    #[track_caller]
    fn has(&self, expected: &[(&str, u64)]) {
        for &(name, value) in expected {
            assert_eq!(self.get(name), value as f64, "{name}");
        }
    }
}

fn ask(text: &str) -> Value {
    json!({"messages": [user(text)], "max_tokens": 4, "temperature": 0, "ignore_eos": true})
}

/// Long enough to be worth storing.
fn story(conversation: &str) -> Value {
    let mut request = ask(&format!("{conversation} went to sea. ").repeat(20));
    request["conversation_id"] = conversation.into();
    request
}

fn count(reply: &Value, field: &str) -> u64 {
    reply["reuse"][field].as_u64().unwrap()
}

#[test]
fn tokens_hits_and_misses_add_up_to_what_the_replies_said() {
    let server = Launch::new(Model::Llama).set("--max-running-requests", "1").start();
    let cold = server.chat(story("Ada"));
    let resident = server.chat(story("Ada"));
    let mut unwilling = story("Bo");
    unwilling["reuse"] = "off".into();
    let displacing = server.chat(unwilling);
    let ram = server.chat(story("Ada"));
    server.post("/flush_cache", json!({})).ok();
    let disk = server.chat(story("Ada"));

    let scrape = Scrape::of(&server);
    for (tier, reply) in [("resident", &resident), ("ram", &ram), ("disk", &disk)] {
        assert_eq!(reply["reuse"]["source"], tier);
        scrape.has(&[
            (&format!("reuse_hits_total{{tier=\"{tier}\"}}"), 1),
            (&format!("reused_tokens_total{{tier=\"{tier}\"}}"), count(reply, "reused_tokens")),
        ]);
    }
    for tier in ["ram", "disk"] {
        scrape.has(&[(&format!("restore_seconds_count{{tier=\"{tier}\"}}"), 1)]);
        assert!(scrape.get(&format!("restore_seconds_sum{{tier=\"{tier}\"}}")) > 0.0);
        assert!(scrape.get(&format!("restored_bytes_total{{tier=\"{tier}\"}}")) > 0.0);
    }
    let replies = [cold, resident, displacing, ram, disk];
    scrape.has(&[
        ("computed_tokens_total", replies.iter().map(|r| count(r, "computed_tokens")).sum()),
        ("generated_tokens_total", 20),
        (r#"reuse_misses_total{reason="no_state"}"#, 1),
        (r#"reuse_misses_total{reason="disabled"}"#, 1),
        (r#"generations_total{reason="length"}"#, 5),
        ("first_token_seconds_count", 5),
        ("generation_seconds_count", 5),
        (r#"http_responses_total{route="/v1/chat/completions",status="200"}"#, 5),
    ]);
}

#[test]
fn a_save_shows_its_time_and_bytes_and_a_delete_gives_them_back() {
    let server = Launch::new(Model::Llama)
        .args(["--snapshot-trigger-policy", "manual_only"])
        .args(["--max-disk-gb", "1", "--max-warm-memory-gb", "0.5"])
        .start();
    Scrape::of(&server).has(&[
        ("save_seconds_count", 0),
        ("ram_bytes", 0),
        ("snapshots", 0),
        ("ram_budget_bytes", 1 << 29),
        ("disk_budget_bytes", 1 << 30),
    ]);

    server.chat(story("Ada"));
    let saved = server.post("/save_snapshot", json!({"conversation_id": "Ada"})).ok();

    let (scrape, size) = (Scrape::of(&server), saved["size_bytes"].as_f64().unwrap());
    scrape.has(&[
        ("save_seconds_count", 1),
        ("saved_bytes_total", saved["written_bytes"].as_u64().unwrap()),
        ("snapshots", 1),
        ("conversations", 1),
    ]);
    assert!(scrape.get("save_seconds_sum") > 0.0);
    assert!(size > 0.0 && scrape.get("ram_bytes") >= size && scrape.get("disk_bytes") >= size);

    server.post("/delete_conversation", json!({"conversation_id": "Ada"})).ok();
    Scrape::reaches(&server, &[("snapshots", 0), ("conversations", 0), ("pending_bytes", 0)]);
    wait_for("the bytes to go", || (Scrape::of(&server).get("disk_bytes") < size).then_some(()));
}

#[test]
fn the_queue_shows_who_runs_who_waits_and_who_was_turned_away() {
    let server = Launch::new(Model::Llama)
        .args(["--max-running-requests", "1", "--max-queued-requests", "2"])
        .start();
    let (client, worker) = (Client::clone(&server), server.worker_pid());
    let mut endless = ask("Count.");
    endless["max_tokens"] = 8000.into();
    let mut running = server.stream(CHAT, endless);
    running.next().unwrap();
    // Holds the first request in its slot for as long as the test needs.
    kill_process(worker, Signal::STOP).unwrap();

    thread::scope(|scope| {
        let waiting = [(); 2].map(|()| scope.spawn(|| client.chat(ask("Next."))));
        Scrape::reaches(&client, &[("running_requests", 1), ("queued_requests", 2)]);
        client.post(CHAT, ask("Me too.")).error(429, "overloaded");
        drop(running);
        kill_process(worker, Signal::CONT).unwrap();
        for request in waiting {
            request.join().unwrap();
        }
    });

    Scrape::reaches(&server, &[("running_requests", 0), ("queued_requests", 0)]);
    Scrape::of(&server).has(&[
        (r#"generations_total{reason="abort"}"#, 1),
        (r#"http_responses_total{route="/v1/chat/completions",status="429"}"#, 1),
    ]);
}

#[test]
fn damage_on_disk_is_counted_even_though_the_request_succeeds() {
    let server = Server::start(Model::Llama);
    server.chat(story("Ada"));
    server.post("/flush_cache", json!({})).ok();
    Scrape::of(&server).has(&[("damage_found_total", 0)]);
    let files = fs::read_dir(server.launch.store().join("objects")).unwrap();
    let largest = files.map(Result::unwrap).max_by_key(|file| file.metadata().unwrap().len());
    let path = largest.unwrap().path();
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&path, bytes).unwrap();

    let reply = server.chat(story("Ada"));

    assert_eq!(reply["reuse"]["miss_reason"], "damaged");
    Scrape::of(&server).has(&[
        ("damage_found_total", 1),
        (r#"reuse_misses_total{reason="damaged"}"#, 1),
        (r#"failures_total{operation="restore",code="corrupt"}"#, 1),
    ]);
}

#[test]
fn a_worker_that_dies_under_a_stream_shows_as_a_failure_and_a_restart() {
    let server = Server::start(Model::Llama);
    let worker = server.worker_pid();
    Scrape::of(&server).has(&[("worker_restarts_total", 0), ("ready", 1)]);
    let mut endless = ask("Count.");
    (endless["max_tokens"], endless["rid"]) = (8000.into(), "doomed".into());
    let mut stream = server.stream(CHAT, endless);
    stream.next().unwrap();

    kill_process(worker, Signal::KILL).unwrap();

    assert_eq!(stream.last().unwrap()["error"]["code"], "unavailable");
    Scrape::reaches(&server, &[("worker_restarts_total", 1), ("ready", 1)]);
    Scrape::of(&server).has(&[
        (r#"failures_total{operation="generate",code="unavailable"}"#, 1),
        ("running_requests", 0),
    ]);
    assert!(server.log().contains(r#"generation failed rid="doomed""#));

    server.post("/pause_generation", json!({})).ok();
    Scrape::of(&server).has(&[("ready", 0)]);
}

/// Sends a secret by every way that text comes in, well formed or not. Gives the whole log, and the
/// reply to a chat whose `rid` is `turn-1` and whose `X-Request-Id` is `edge-7`.
fn log_of_secrets(format: &str) -> (String, Value) {
    const SECRET: &str = "swordfish";
    let mut server = Launch::new(Model::Qwen3)
        .env("SNAPSERVE_LOG_FORMAT", format)
        .env("RUST_LOG", "trace")
        .start();
    let mut first = ask(SECRET);
    (first["rid"], first["conversation_id"]) = ("turn-1".into(), "Ada".into());
    let request = server.request(Method::POST, CHAT).header("x-request-id", "edge-7");
    let reply = Reply::of(request.json(&first)).ok();
    server.stream(CHAT, ask(SECRET)).for_each(drop);

    let chat = |field: &str, value: Value| {
        let mut request = ask(SECRET);
        request[field] = value;
        (CHAT, request)
    };
    let schema = |schema: Value| {
        let format = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}});
        chat("response_format", format)
    };
    let restore = json!({
        "conversation_id": "Ada", "create_new_request": true, "text": SECRET, "max_new_tokens": 2,
    });
    let accepted = [
        chat("tools", json!([{"type": "function", "function": {"name": SECRET}}])),
        chat("stop", SECRET.into()),
        schema(json!({"const": SECRET})),
        ("/v1/completions", json!({"prompt": SECRET, "max_tokens": 2})),
        ("/v1/responses", json!({"input": SECRET, "max_output_tokens": 16})),
        ("/v1/embeddings", json!({"input": SECRET})),
        ("/tokenize", json!({"prompt": SECRET})),
        ("/save_snapshot", json!({"conversation_id": "Ada"})),
        ("/restore_snapshot", restore),
    ];
    for (path, body) in accepted {
        server.post(path, body).ok();
    }
    let refused = [
        chat("max_tokens", SECRET.into()),
        chat("messages", json!([{"role": SECRET, "content": SECRET}])),
        chat("messages", json!([user(SECRET.repeat(9000))])),
        schema(json!({"type": "string", "pattern": format!("^{SECRET}$"), "maxLength": 1})),
        schema(json!({"type": "string", "pattern": format!("^(?={SECRET})a$")})),
        schema(json!({"$ref": format!("#/{SECRET}")})),
    ];
    for (path, body) in refused {
        assert_eq!(server.post(path, body).status, 400);
    }
    assert!(server.terminate().success());

    let log = server.log();
    assert_eq!(log.lines().find(|line| line.contains(SECRET)), None);
    (log, reply)
}

#[test]
fn the_text_log_has_a_line_for_each_request_and_none_of_its_text() {
    let (log, reply) = log_of_secrets("text");

    let lines: Vec<_> = log.lines().filter(|line| line.contains(r#"id="edge-7""#)).collect();
    let info: Vec<_> = lines.into_iter().filter(|line| line.contains(" INFO ")).collect();
    let account = format!(
        r#"finished rid="turn-1" reason="length" source="none" reused=0 computed={} generated=4"#,
        count(&reply, "computed_tokens")
    );
    assert!(
        matches!(info[..], [a, b] if a.contains(&account) && b.contains("answered status=200"))
    );
}

#[test]
fn the_json_log_is_json_throughout_with_ids_that_can_be_searched_for() {
    let (log, reply) = log_of_secrets("json");

    let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
    let lines: Vec<Value> = log.lines().map(parse).collect();
    let finished: Vec<_> = lines.iter().filter(|line| line["message"] == "finished").collect();
    let ours = finished.iter().find(|line| line["rid"] == "turn-1").unwrap();
    assert_eq!((&ours["level"], &ours["span"]["id"]), (&json!("INFO"), &json!("edge-7")));
    assert_eq!(ours["computed"], reply["reuse"]["computed_tokens"]);
    for route in [CHAT, "/v1/completions", "/v1/responses", "/v1/embeddings", "/restore_snapshot"] {
        let named = |line: &&Value| line["rid"].is_string() && line["span"]["id"].is_string();
        assert!(
            finished.iter().any(|line| line["span"]["route"] == route && named(line)),
            "{route}"
        );
    }
}

#[test]
fn callers_text_stays_text_in_logs_headers_and_metrics() {
    const NAME: &str = "<b>\"x\"} 1\u{202e}\u{2028}";
    let id = format!("{NAME}\t\u{9b}2J");
    let forgery = format!("{id}\u{1b}[2J\r\nERROR forged");
    for format in ["text", "json"] {
        let mut server = Launch::new(Model::Llama)
            .env("SNAPSERVE_LOG_FORMAT", format)
            // Its name is logged in a warning, as it is.
            .env(&format!("SNAPSERVE_{forgery}"), "1")
            .start();
        let send = |path: &str, body: Value| {
            let request = server.request(Method::POST, path).header("x-request-id", id.as_bytes());
            Reply::of(request.json(&body))
        };
        let mut turn = story(NAME);
        turn["rid"] = NAME.into();
        assert_eq!(send(CHAT, turn).ok()["id"], NAME);
        let saved = send("/save_snapshot", json!({"rid": NAME, "snapshot_id": forgery})).ok();
        assert_eq!(saved["snapshot_id"], forgery);
        let export = send("/export_snapshot", json!({"conversation_id": NAME}));
        let unknown = send("/%3Cb%3E", json!({}));

        assert_eq!((export.status, unknown.status), (200, 404));
        assert_eq!(unknown.headers["content-type"], "application/json");
        let echoes = export.headers.iter().filter(|(_, value)| value.as_bytes().contains(&b'<'));
        assert_eq!(echoes.map(|(name, _)| name).collect::<Vec<_>>(), ["x-request-id"]);
        assert!(!server.get("/metrics").text().contains(['<', '%']));
        assert!(server.terminate().success());
        let log = server.log();
        assert!(log.is_ascii() && !log.contains(['\u{1b}', '\r', '\t']), "{log:?}");
        assert!(log.contains("forged") && !log.contains("\nERROR forged"), "{log}");
        if format == "json" {
            let mut lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            assert!(lines.any(|line| line["rid"] == NAME && line["span"]["id"] == id));
        }
    }
}
