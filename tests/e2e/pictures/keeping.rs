//! A picture is part of its turn: stored once, encrypted, exported, rebuilt and deleted with it.

use std::fs;

use reqwest::Method;

use super::*;

/// How many of the store's files hold this one.
fn copies(server: &Server, file: &[u8]) -> usize {
    let holds = |stored: &Vec<u8>| stored.windows(file.len()).any(|bytes| bytes == file);
    files(&server.launch.store()).iter().flat_map(fs::read).filter(holds).count()
}

fn begin(server: &Client) -> Dialogue {
    let mut chat = Dialogue::named("c");
    chat.messages.push(showing("Look:", &png(1), "What is this?"));
    chat.send(server, json!({"logit_bias": {"120": 100}, "max_tokens": 3}));
    chat
}

fn go_on(server: &Client, extra: Value) -> Turn {
    let append = json!({"conversation_id": "c", "history": "append"});
    ask(server, user("Go on."), with(append, extra))
}

#[test]
fn a_picture_is_stored_once_and_is_gone_with_its_conversation() {
    let mut server = launch(QWEN).start();
    let mut chat = begin(&server);
    chat.messages.push(showing("Again:", &png(1), "?"));
    chat.send(&server, json!({}));
    server.restart();
    assert_eq!(copies(&server, &png(1)), 1);

    server.post("/delete_conversation", json!({"conversation_id": "c"})).ok();
    wait_for("the file to go", || (copies(&server, &png(1)) == 0).then_some(()));
    assert_eq!(encoded(&ask(&server, showing("Other:", &png(1), "?"), json!({}))), 1);
}

#[test]
fn an_encrypted_store_shows_no_picture_and_gives_it_back() {
    let launch = launch(QWEN);
    fs::write(launch.path("key"), "ab".repeat(32)).unwrap();
    let mut server = launch.clone().set("--encryption-key-file", launch.path("key")).start();
    let chat = begin(&server);
    server.kill9();
    server.restart();
    assert_eq!(copies(&server, &png(1)), 0);
    let stored = server.post("/get_messages", json!({"conversation_id": "c"})).ok();
    assert_eq!(stored["messages"][0], chat.messages[0]);
}

#[test]
fn an_export_carries_its_pictures_and_its_text_alone_rebuilds_them() {
    let source = launch(QWEN_HYBRID).start();
    begin(&source).save(&source);
    let files = [false, true].map(|text_only| {
        source
            .post("/export_snapshot", json!({"conversation_id": "c", "text_only": text_only}))
            .bytes
    });
    let expected = go_on(&source, json!({})).output();
    for (file, encodings) in files.into_iter().zip([0, 1]) {
        let server = launch(QWEN_HYBRID).start();
        Reply::of(server.request(Method::POST, "/import_snapshot").body(file)).ok();
        // What an import brings serves only its own conversation.
        let stranger = ask(&server, showing("Other:", &png(1), "?"), json!({"store": false}));
        assert_eq!(encoded(&stranger), 1);
        let turn = go_on(&server, json!({}));
        assert_eq!((encoded(&turn), turn.output()), (encodings, expected.clone()));
    }
}

#[test]
fn raw_text_after_a_chat_keeps_the_pictures_that_rebuild_it() {
    let source = launch(QWEN).start();
    begin(&source);
    let more = |server: &Client, text: &str| {
        let sampling = json!({"temperature": 0, "max_new_tokens": 3});
        let request = json!({"conversation_id": "c", "history": "append", "text": text,
            "sampling_params": sampling, "return_logprob": true});
        server.post("/generate", request).ok()["meta_info"]["output_token_logprobs"].take()
    };
    more(&source, "One");
    let said = source.post("/get_messages", json!({"conversation_id": "c"})).ok();
    assert!(said["text"].as_str().unwrap().contains("What is this?"), "{said}");
    let file = source.post("/export_snapshot", json!({"conversation_id": "c", "text_only": true}));

    let server = launch(QWEN).start();
    Reply::of(server.request(Method::POST, "/import_snapshot").body(file.bytes)).ok();
    let expected = more(&source, "Two");
    assert!(expected[0][0].is_f64() && more(&server, "Two") == expected);
}

#[test]
fn an_encoding_serves_no_other_tenant_and_no_other_salt() {
    let server = launch(QWEN).with_tenants().start();
    let [one, other] = server.tenants();
    let encodings = |client: &Client, opening: &str, extra: Value| {
        encoded(&ask(client, showing(opening, &png(1), "?"), extra))
    };
    assert_eq!(encodings(&one, "A", json!({})), 1);
    assert_eq!(encodings(&one, "B", json!({})), 0);
    assert_eq!(encodings(&one, "C", json!({"cache_salt": "s"})), 1);
    assert_eq!(encodings(&other, "D", json!({})), 1);
}

#[test]
fn another_projector_reads_the_pictures_again_and_text_states_outlive_it() {
    let mut server = launch(QWEN_HYBRID).start();
    let chat = begin(&server);
    let mut words = Dialogue::named("words");
    words.say(&server, filler(1, 100));

    server.launch = server.launch.clone().args(["--no-mmproj"]);
    server.restart();
    words.say(&server, "Go on.").reused();
    let append = json!({"conversation_id": "c", "history": "append", "messages": [user("Go on.")]});
    assert!(
        server
            .post("/v1/chat/completions", append)
            .error(409, "incompatible")
            .contains("does not see")
    );
    let stored = server.post("/get_messages", json!({"conversation_id": "c"})).ok();
    assert_eq!(stored["messages"][0], chat.messages[0]);

    let mut projector = fs::read(format!("{}/mmproj-F16.gguf", QWEN_HYBRID.path())).unwrap();
    let last_weights = projector.len() - 200;
    projector[last_weights..].fill(0);
    fs::write(server.launch.path("other.gguf"), projector).unwrap();
    let store = server.launch.store();
    let other = launch(QWEN_HYBRID)
        .set("--snapshot-dir", store)
        .set("--mmproj", server.launch.path("other.gguf"));
    server.terminate();
    let other = other.start();
    let expected = chat.clone().say_with(&other, "Go on.", cold()).output();
    let turn = go_on(&other, json!({}));
    assert_eq!((encoded(&turn), turn.output()), (1, expected));
}

#[test]
fn a_model_sees_again_after_its_memory_was_released_and_after_its_worker_died() {
    let server = launch(GEMMA).args(["--enable-memory-saver"]).start();
    let answer = || ask(&server, showing("", &png(1), "?"), cold()).output();
    let expected = answer();
    server.post("/release_memory_occupation", json!({})).ok();
    server.post("/resume_memory_occupation", json!({})).ok();
    assert_eq!(answer(), expected);

    let worker = server.worker_pid();
    rustix::process::kill_process(worker, rustix::process::Signal::KILL).unwrap();
    wait_for("another worker", || {
        let is_replaced = server.get("/metrics").text().contains("worker_restarts_total 1");
        (is_replaced && server.get("/health").status == 200).then_some(())
    });
    assert_eq!(answer(), expected);
}
