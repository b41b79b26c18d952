//! Conversations on a real SGLang. A start takes long, so each server lives through several stories.

use std::fs;
use std::process::Command;

use reqwest::Method;

use super::{ON_THE_CPU, descendants, fronting, living, python_command, stock};
use crate::controller::model::tally_of;
use crate::pod::criu::succeeds;
use crate::support::*;

const CHAT: &str = "/v1/chat/completions";
const INTERPRETED: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/sglang_interpreted.py");

#[track_caller]
fn assert_probe_passes(url: &str, key: &str) {
    let mut probe = Command::new(env!("CARGO_BIN_EXE_snapserve"));
    let report = succeeds(probe.args(["probe", "--url", url, "--api-key", key]));
    assert!(report.ends_with("\npassed\n"), "{report}");
}

fn kill_everything(server: &mut Server) {
    let tree = descendants(server.pid());
    server.kill9();
    wait_for("SGLang to die with its server", || living(&tree).is_empty().then_some(()));
    server.restart();
}

fn export(client: &Client, conversation: &str, text_only: bool) -> Vec<u8> {
    let request = json!({"conversation_id": conversation, "text_only": text_only});
    let file = client.post("/export_snapshot", request);
    assert_eq!(file.status, 200, "{}", file.text());
    file.bytes
}

fn import(client: &Client, conversation: &str, file: Vec<u8>) -> Reply {
    let path = format!("/import_snapshot?conversation_id={conversation}");
    Reply::of(client.request(Method::POST, &path).body(file))
}

fn append(client: &Client, conversation: &str, text: &str) -> Value {
    client.chat(json!({
        "conversation_id": conversation, "history": "append", "messages": [user(text)],
        "max_tokens": 6, "temperature": 0,
    }))
}

fn messages(client: &Client, conversation: &str) -> Value {
    client.post("/get_messages", json!({"conversation_id": conversation})).ok()["messages"].take()
}

/// A saved conversation of about `length` tokens goes on as it would have, after a kill.
fn survives_a_kill(server: &mut Server, key: &str, length: usize) {
    let mut chat = Dialogue::named("long");
    let first = chat.say(&server.with_key(key), filler(1, length)).from("none");
    assert!(first.count("computed_tokens") as usize > length * 9 / 10);
    chat.say(&server.with_key(key), "More").reused().from("resident");
    let saved = chat.save(&server.with_key(key));
    assert!(saved["size_bytes"].as_u64() > Some(0), "{saved}");
    let mut unsaved = Dialogue { id: Some("unsaved".into()), ..chat.clone() };
    let expected = unsaved.say(&server.with_key(key), "Next").output();

    kill_everything(server);
    assert_eq!(chat.say(&server.with_key(key), "Next").reused().output(), expected);
}

#[test]
fn tenants_keep_encrypted_conversations_on_a_stock_sglang() {
    let launch = stock(Model::Llama, "--enable-cache-report").with_tenants();
    let key_file = launch.path("key");
    fs::write(&key_file, "1".repeat(64)).unwrap();
    let mut server = launch.set("--encryption-key-file", key_file).start();
    assert!(server.log().contains("saves keep their computed state"));
    assert_probe_passes(&server.url, "key-of-a");
    survives_a_kill(&mut server, "key-of-a", 2200);
    let marker = filler(1, 40);
    let holds_text =
        |file| String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).contains(&marker);
    assert!(!files(&server.launch.store()).into_iter().any(holds_text));

    let [a, b] = server.tenants();
    tenants_share_nothing(&a, &b);
    replies_end_and_are_held_as_on_the_built_in_worker(&a);
    responses_and_keys_are_kept(&a);
    imports_stay_apart_from_the_cache(&a);
    a_text_only_export_moves_both_ways(&a);
    a_running_request_is_saved_and_aborted(&a, &b);
}

fn tenants_share_nothing(a: &Client, b: &Client) {
    let plain = json!({"messages": [user(filler(2, 300))], "max_tokens": 2});
    let cached = |client: &Client| {
        let reply = client.chat(plain.clone());
        assert!(reply.get("reuse").is_none(), "not SGLang's own reply: {reply}");
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0)
    };
    assert_eq!([cached(a) > 200, cached(a) > 200, cached(b) > 0], [false, true, false]);

    let say = |client, extra| Dialogue::named("t").say_with(client, filler(3, 300), extra);
    say(a, json!({}));
    assert!(say(a, json!({})).count("reused_tokens") > 200);
    assert!(say(b, json!({})).count("reused_tokens") < 20);
    say(a, json!({"cache_salt": "own"})).from("none");
    say(a, json!({"reuse": "off"})).from("none");
    assert_eq!(listed(b, "long"), "");
}

fn replies_end_and_are_held_as_on_the_built_in_worker(client: &Client) {
    let ask = |extra| {
        let request = json!({"ignore_eos": true, "max_tokens": 40});
        Dialogue::named("r").say_with(client, "Hello", with(request, extra)).output()
    };
    let text = |choice: Value| choice["message"]["content"].as_str().unwrap().to_owned();
    let whole = text(ask(json!({})));
    let stop = &whole[20..24];
    let stopped = ask(json!({"stop": stop}));
    assert_eq!(stopped["finish_reason"], "stop");
    assert_eq!(text(stopped), whole[..whole.find(stop).unwrap()]);

    // Random weights keep to no schema by themselves.
    let schema = json!({
        "type": "object", "properties": {"sky": {"enum": ["blue", "grey"]}},
        "required": ["sky"], "additionalProperties": false,
    });
    let format = json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}});
    let held = ask(json!({
        "response_format": format, "ignore_eos": false, "max_tokens": 200,
        "logprobs": false, "top_logprobs": null,
    }));
    let held: Value = serde_json::from_str(&text(held)).unwrap();
    assert!(held["sky"] == "blue" || held["sky"] == "grey", "{held}");
}

fn responses_and_keys_are_kept(client: &Client) {
    client.post("/v1/responses", json!({"input": "Hi", "top_p": 7})).error(400, "invalid_request");
    let first = json!({"input": filler(4, 200), "max_output_tokens": 16});
    let send = || {
        let request = client.request(Method::POST, "/v1/responses").header("idempotency-key", "k");
        Reply::of(request.json(&first)).ok()
    };
    let response = send();
    assert_eq!(send()["id"], response["id"]);
    let id = response["id"].as_str().unwrap();
    assert_eq!(client.get(&format!("/v1/responses/{id}")).ok()["output"], response["output"]);
    let next = json!({"input": "More", "previous_response_id": id, "max_output_tokens": 16});
    let usage = client.post("/v1/responses", next).ok()["usage"].take();
    assert!(usage["input_tokens_details"]["cached_tokens"].as_u64() > Some(150), "{usage}");
}

fn imports_stay_apart_from_the_cache(client: &Client) {
    let mut chat = Dialogue::named("origin");
    chat.say(client, filler(5, 300));
    import(client, "copy", export(client, "origin", false)).ok();
    let [copy, origin] = ["copy", "origin"].map(|name| append(client, name, "Next"));
    assert_eq!(copy["choices"], origin["choices"]);
    assert_eq!(copy["reuse"]["reused_tokens"], chat.tokens - 1);
    assert_ne!(copy["reuse"]["source"], "resident");
}

fn a_text_only_export_moves_both_ways(sglang: &Client) {
    let builtin = Server::start(Model::Llama);
    Dialogue::named("moved").say(&builtin, filler(6, 200));
    import(sglang, "moved", export(&builtin, "moved", false)).error(409, "incompatible");
    for (from, to, name, count) in [(&*builtin, sglang, "moved", 4), (sglang, &builtin, "back", 6)]
    {
        import(to, name, export(from, "moved", true)).ok();
        assert_eq!(messages(to, name), messages(from, "moved"));
        assert_eq!(append(to, name, "Next")["reuse"]["miss_reason"], "rebuilt");
        assert_eq!(messages(to, name).as_array().unwrap().len(), count);
    }
}

fn a_running_request_is_saved_and_aborted(own: &Client, other: &Client) {
    let endless =
        json!({"messages": [user("Hi")], "rid": "run", "max_tokens": 4000, "ignore_eos": true});
    let mut events = own.stream(CHAT, endless);
    events.nth(5).unwrap();
    assert!(
        own.post("/save_snapshot", json!({"rid": "run"})).ok()["token_count"].as_u64() > Some(5)
    );
    other.post("/abort_request", json!({"rid": "run"})).error(404, "not_found");
    own.post("/abort_request", json!({"rid": "run"})).ok();
    assert!(events.any(|event| event["choices"][0]["finish_reason"] == "abort"));
}

#[test]
fn a_hybrids_mamba_state_survives_a_kill() {
    let launch = fronting(&Model::Hybrid.path(), &[INTERPRETED])
        .set("--worker-args", format!("{ON_THE_CPU} --max-mamba-cache-size 16"))
        .env("OMP_NUM_THREADS", "1");
    // Interpreted kernels take a minute for 2,000 tokens.
    survives_a_kill(&mut launch.start(), "none", 300);
}

#[test]
fn where_the_plug_in_cannot_move_state_saves_keep_their_messages() {
    let mut server = stock(Model::Llama, "--disable-radix-cache").start();
    assert!(server.log().contains("saves keep only their messages: SGLang's prefix cache is off"));
    assert_probe_passes(&server.url, "none");
    let mut chat = Dialogue::named("c");
    chat.say(&server, filler(1, 300));
    assert_eq!(chat.save(&server)["tier"], "none");
    let expected =
        Dialogue { id: Some("unsaved".into()), ..chat.clone() }.say(&server, "Next").output();

    let request = json!({"messages": [user("Hello")], "max_tokens": 4, "rid": "anonymous"});
    server.chat(request.clone());
    for _ in 0..2 {
        assert_eq!(server.post("/save_snapshot", json!({"rid": "anonymous"})).ok()["tier"], "none");
    }
    // Only SGLang knows this field.
    let passed_on = server.chat(with(request, json!({"rid": "theirs", "min_tokens": 2})));
    assert!(passed_on["id"] == "theirs" && passed_on.get("reuse").is_none(), "{passed_on}");

    kill_everything(&mut server);
    assert_eq!([listed(&server, "c"), listed(&server, "anonymous")], ["1", "1"]);
    let restored = server.post("/restore_snapshot", json!({"conversation_id": "c"})).ok();
    assert_eq!(restored["reuse"]["computed_tokens"], chat.tokens - 1, "{restored}");
    assert_eq!(chat.say(&server, "Next").from("none").output(), expected);
}

#[test]
fn conversations_on_sglang_agree_with_the_reference_tree() {
    let command =
        format!("env OMP_NUM_THREADS=1 {}", python_command(&["-m", "sglang.launch_server"]));
    let arguments = format!("--worker-args={ON_THE_CPU} --model-impl transformers");
    let flags = ["--worker", "sglang", "--worker-command", &command, &arguments];
    let tally = tally_of(Model::Llama, &[&["2", "200", "0.01"][..], &flags].concat());
    assert!(tally["kills"].as_u64() > Some(0), "{tally}");
    assert!(tally["markers seen to be gone"].as_u64() > Some(100), "{tally}");
}
