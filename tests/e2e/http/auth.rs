//! Which key opens what. The routes come from the spec, and what each should take from the lists
//! here, so a new route fails until somebody has decided.

use std::fs;

use reqwest::Method;

use super::{CHAT, Operation, hello, list};
use crate::support::{Client, Launch, Model, Reply, Server, json};

const API: &str = "api-key-5f1c9e27d0";
const ADMIN: &str = "admin-key-83b7a4c6e1";
const ACME: &str = "acme-key-19d2f08b7c";
const ZENITH: &str = "zenith-key-6a4e3d95f2";
const WRONG: &str = "api-key-5f1c9e27d1";
const NONE: &str = "";
const ANYONE: &[&str] = &[NONE, WRONG, API, ADMIN, ACME];

const OPEN: &str = "/live /health /health_generate /metrics /openapi.json /docs /docs/{file} \
    / /console/{file}";
const ORDINARY: &str = "/v1/chat/completions /v1/completions /v1/responses /v1/responses/{id} \
    /v1/responses/{id}/input_items /v1/responses/input_tokens /v1/conversations \
    /v1/conversations/{id} /v1/conversations/{id}/items /v1/conversations/{id}/items/{item_id} \
    /v1/embeddings /generate /encode /tokenize /v1/tokenize /detokenize /v1/detokenize /v1/models \
    /v1/models/{model} /get_model_info /model_info /v1/messages /v1/messages/count_tokens";
/// Whoever can start a generation can end one.
const ANY_KEY: &str = "/abort_request";
const SETTINGS: &str = "/get_server_info /server_info";
const SNAPSHOT: &str = "/save_snapshot /list_snapshots /get_snapshot_info /restore_snapshot \
    /delete_snapshot /fork_snapshot /list_conversations /delete_conversation /export_snapshot \
    /import_snapshot /verify_snapshots /snapshot_stats /tokenize_chat /get_messages \
    /list_sessions /delete_session /list_session_states /get_session_messages /recent_requests \
    /list_turns /delete_cached_states";
const OPERATOR: &str = "/flush_cache /pause_generation /continue_generation \
    /release_memory_occupation /resume_memory_occupation";

/// A launch that knows these keys. `ACME` stands for both tenants.
fn launch(keys: &[&str]) -> Launch {
    let mut launch = Launch::new(Model::Llama);
    for (key, flag) in [(API, "--api-key"), (ADMIN, "--admin-api-key")] {
        if keys.contains(&key) {
            launch = launch.set(flag, key);
        }
    }
    if keys.contains(&ACME) {
        let file = launch.path("tenants.toml");
        let tenants =
            format!("[tenants.acme]\nkey = {ACME:?}\n[tenants.zenith]\nkey = {ZENITH:?}\n");
        fs::write(&file, tenants).unwrap();
        launch = launch.set("--tenant-keys", file);
    }
    launch
}

fn holder(server: &Server, key: &str) -> Client {
    if key == NONE { Client::clone(server) } else { server.with_key(key) }
}

/// `opened_by`: the keys that open ordinary, settings, snapshot and operator routes.
fn check_every_route(keys: &[&str], opened_by: [&[&str]; 4]) {
    let server = launch(keys).start();
    let [ordinary, settings, snapshot, operator] = opened_by;
    let any_key = [ordinary, snapshot].concat();
    let classes = [
        (OPEN, ANYONE),
        (ORDINARY, ordinary),
        (ANY_KEY, &any_key),
        (SETTINGS, settings),
        (SNAPSHOT, snapshot),
        (OPERATOR, operator),
    ];
    let operations = Operation::all(&server);
    for path in classes.iter().flat_map(|(paths, _)| paths.split_whitespace()) {
        assert!(
            operations.iter().any(|operation| operation.path == path),
            "{path} is not in the spec"
        );
    }
    for operation in &operations {
        let Operation { method, path, .. } = operation;
        let class =
            classes.iter().find(|(paths, _)| paths.split_whitespace().any(|known| known == path));
        let (_, openers) = class.unwrap_or_else(|| panic!("decide which keys open {path}"));
        for key in ANYONE {
            let reply = operation.send_example(&holder(&server, key));
            let story =
                format!("{method} {path} with {key:?}: {} {:.300}", reply.status, reply.text());
            if openers.contains(key) {
                assert!(![401, 405, 500].contains(&reply.status), "{story}");
            } else {
                assert_eq!(reply.status, 401, "{story}");
                assert_eq!(reply.headers["www-authenticate"], "Bearer");
                reply.error(401, "unauthorized");
            }
        }
    }
}

#[test]
fn with_no_keys_every_route_is_open() {
    check_every_route(&[], [ANYONE; 4]);
}

#[test]
fn the_api_key_alone_guards_every_route() {
    check_every_route(&[API], [&[API]; 4]);
}

#[test]
fn the_admin_key_alone_guards_only_admin_routes() {
    check_every_route(&[ADMIN], [ANYONE, ANYONE, &[ADMIN], &[ADMIN]]);
}

#[test]
fn with_both_keys_each_opens_only_its_own_routes() {
    check_every_route(&[API, ADMIN], [&[API], &[API], &[ADMIN], &[ADMIN]]);
}

#[test]
fn with_tenants_alone_nobody_operates_the_server() {
    check_every_route(&[ACME], [&[ACME], &[], &[ACME], &[]]);
}

#[test]
fn with_tenants_the_api_key_still_opens_everything() {
    check_every_route(&[ACME, API], [&[ACME, API], &[API], &[ACME, API], &[API]]);
}

#[test]
fn with_tenants_and_the_admin_key_no_keyless_request_gets_in() {
    check_every_route(&[ACME, ADMIN], [&[ACME, ADMIN], &[ADMIN], &[ACME, ADMIN], &[ADMIN]]);
}

#[test]
fn with_tenants_and_both_keys_each_keeps_to_its_routes() {
    check_every_route(&[ACME, API, ADMIN], [&[ACME, API], &[API], &[ACME, ADMIN], &[ADMIN]]);
}

#[test]
fn an_append_takes_the_admin_routes_key_unless_a_restore_is_staged() {
    for (keys, ordinary) in [(&[API, ADMIN][..], API), (&[ADMIN], NONE)] {
        let server = launch(keys).start();
        let (user, admin) = (holder(&server, ordinary), server.with_key(ADMIN));
        let append = hello(json!({"conversation_id": "c", "history": "append"}));
        user.chat(hello(json!({"conversation_id": "c"})));

        user.post(CHAT, append.clone()).error(401, "unauthorized");
        assert_eq!(admin.chat(append.clone())["reuse"]["history"], "append");

        admin.post("/restore_snapshot", json!({"conversation_id": "c"})).ok();
        assert_eq!(user.chat(append.clone())["reuse"]["history"], "append");
        user.post(CHAT, append).error(401, "unauthorized");
    }
}

#[test]
fn the_api_key_reads_no_named_conversation_through_openais_routes() {
    let server = launch(&[API, ADMIN]).start();
    let api = server.with_key(API);
    api.chat(hello(json!({"conversation_id": "c"})));

    api.get("/v1/conversations/c/items").error(404, "not_found");
    Reply::of(api.request(Method::DELETE, "/v1/conversations/c")).error(404, "not_found");
    for path in ["/v1/responses", "/v1/responses/input_tokens"] {
        api.post(path, json!({"input": "Hi", "conversation": "c"})).error(404, "not_found");
    }

    let own = api.post("/v1/conversations", json!({})).ok()["id"].take();
    api.post("/v1/responses", json!({"input": "Hi", "conversation": own, "max_output_tokens": 2}))
        .ok();
}

#[test]
fn a_tenant_sees_only_its_own_and_only_the_admin_key_crosses_over() {
    let server = launch(&[ACME, API, ADMIN]).start();
    let [acme, zenith, api, admin] = [ACME, ZENITH, API, ADMIN].map(|key| server.with_key(key));
    let turn = hello(json!({"conversation_id": "c"}));
    let append = |tenant: Option<&str>| {
        hello(json!({"conversation_id": "c", "history": "append", "tenant": tenant}))
    };
    let listed = |client: &Client, tenant: Option<&str>| {
        client.post("/list_snapshots", json!({"conversation_id": "c", "tenant": tenant}))
    };
    acme.chat(turn.clone());
    let response = acme.post("/v1/responses", json!({"input": "Hi", "max_output_tokens": 2})).ok();

    assert_eq!(list(&listed(&acme, None).ok()["snapshots"]).len(), 1);
    assert_eq!(listed(&zenith, None).ok()["snapshots"], json!([]));
    assert_eq!(listed(&admin, None).ok()["snapshots"], json!([]));
    zenith.post(CHAT, append(None)).error(404, "not_found");
    zenith
        .post("/v1/responses", json!({"input": "Hi", "previous_response_id": response["id"]}))
        .error(404, "not_found");
    let path = format!("/v1/responses/{}", response["id"].as_str().unwrap());
    Reply::of(zenith.request(Method::DELETE, &path)).error(404, "not_found");
    let open = acme.post("/v1/conversations", json!({})).ok();
    let own = format!("/v1/conversations/{}", open["id"].as_str().unwrap());
    let stored = "/get_messages?conversation_id=c".to_owned();
    for path in [format!("{path}/input_items"), path, format!("{own}/items"), own, stored] {
        acme.get(&path).ok();
        zenith.get(&path).error(404, "not_found");
    }
    let reference = json!({"type": "item_reference", "id": response["output"][0]["id"]});
    zenith.post("/v1/responses", json!({"input": [reference]})).error(404, "not_found");
    assert_eq!(zenith.chat(turn)["reuse"]["reused_tokens"], 0);

    let known = listed(&zenith, Some("acme")).error(401, "unauthorized");
    assert_eq!(listed(&zenith, Some("nobody")).error(401, "unauthorized"), known);
    api.post(CHAT, hello(json!({"tenant": "acme"}))).error(401, "unauthorized");
    Reply::of(zenith.request(Method::POST, "/import_snapshot?tenant=acme"))
        .error(401, "unauthorized");

    admin.chat(append(Some("acme")));
    acme.chat(append(Some("acme")));
    assert_eq!(list(&listed(&admin, Some("acme")).ok()["snapshots"]).len(), 3);
    assert!(listed(&admin, Some("nobody")).error(404, "not_found").contains("nobody"));
}

#[test]
fn no_key_or_prompt_shows_in_replies_logs_metrics_or_the_worker() {
    const PROMPT: &str = "a-private-remark";
    let server = launch(&[ACME, API])
        .env("SNAPSERVE_ADMIN_API_KEY", ADMIN)
        .env("RUST_LOG", "snapserve=trace")
        .start();
    let api = server.with_key(API);
    api.post("/v1/completions", json!({"prompt": PROMPT})).ok();
    api.post(CHAT, json!({"messages": PROMPT})).error(400, "invalid_request");

    let mut seen = String::new();
    for operation in
        Operation::all(&server).iter().filter(|operation| operation.path != "/docs/{file}")
    {
        seen.extend(ANYONE.iter().map(|key| operation.send_example(&holder(&server, key)).text()));
    }
    let worker = &api.get("/server_info").ok()["worker_pid"];
    for file in ["cmdline", "environ"] {
        seen += &String::from_utf8_lossy(&fs::read(format!("/proc/{worker}/{file}")).unwrap());
    }
    seen += &server.log();

    assert!(server.log().contains("/v1/completions"));
    for secret in [API, ADMIN, ACME, ZENITH, WRONG, PROMPT] {
        assert!(!seen.contains(secret), "{secret} leaked");
    }
}

#[test]
fn a_page_whose_name_leads_to_this_machine_gets_nothing_without_a_key() {
    let launch = Launch::new(Model::Llama).set("--allowed-host", "Proxy.example");
    let server = launch.set("--admin-api-key", "admin-key").start();
    let under = |client: &Client, host: &str, path: &str| {
        let request = client.request(reqwest::Method::GET, path).header("host", host);
        Reply::of(request.header("origin", format!("http://{host}")))
    };

    let foreign =
        ["rebound.example:30000", "localhost.rebound.example", "127.0.0.1.rebound.example"];
    for host in foreign {
        for path in ["/v1/models", "/server_info", "/metrics", "/", "/no-such-route"] {
            let refusal = under(&server, host, path).error(403, "forbidden");
            assert!(refusal.contains("--allowed-host"), "{refusal}");
        }
        for path in ["/live", "/health", "/health_generate"] {
            under(&server, host, path).ok();
        }
        under(&server, host, "/list_conversations").error(401, "unauthorized");
        under(&server.admin(), host, "/list_conversations").ok();
    }
    for host in [
        "localhost:1",
        "LOCALHOST.",
        "app.localhost",
        "10.0.0.7:80",
        "[::1]",
        "[::1]:1",
        "proxy.example:443",
    ] {
        under(&server, host, "/v1/models").ok();
    }

    let open = Server::start(Model::Llama);
    under(&open, foreign[0], "/list_conversations").error(403, "forbidden");
    let with_port = Launch::new(Model::Llama).set("--allowed-host", "proxy.example:443").fails();
    assert!(with_port.contains("without a scheme or a port"), "{with_port}");
}
