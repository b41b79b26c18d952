//! The ways that a client may continue a stored conversation all lead to the same prompt.

use crate::support::*;

fn system() -> Value {
    json!({"role": "system", "content": "Be brief."})
}

fn opened(client: &Client) -> Dialogue {
    let mut chat = Dialogue { messages: vec![system()], ..Dialogue::named("c") };
    chat.say(client, filler(1, 100));
    chat.save(client);
    chat
}

#[test]
fn after_a_restore_a_client_may_send_everything_or_only_what_is_new() {
    let mut server = Server::start(Model::Hybrid);
    let chat = opened(&server);
    let expected = chat.clone().say_with(&server, "Next", json!({"store": false})).output();
    server.kill9();
    server.restart();

    let whole = [&chat.messages[..], &[user("Next")]].concat();
    let ways =
        [(whole, "full"), (vec![user("Next")], "append"), (vec![system(), user("Next")], "append")];
    for ((messages, history), by_rid) in ways.into_iter().zip([false, true, false]) {
        let restored = server
            .post(
                "/restore_snapshot",
                json!({"conversation_id": "c", "turn_number": 1, "rid": "r"}),
            )
            .ok();
        assert_eq!(restored["reuse"]["reused_tokens"], chat.tokens - 1);
        let address = if by_rid { json!({"conversation_id": null, "rid": "r"}) } else { json!({}) };
        let turn = Dialogue { messages, ..chat.clone() }.send(&server, address);
        assert_eq!(
            (turn.output(), &turn.reply["reuse"]["history"]),
            (expected.clone(), &json!(history))
        );
    }

    // The turn used the staged restore up.
    let fresh = Dialogue::named("c").say(&server, "Next");
    assert_eq!(fresh.reply["reuse"]["history"], "full");
    assert!(fresh.reply["usage"]["prompt_tokens"].as_u64().unwrap() < 40);
}

#[test]
fn messages_continue_a_snapshot_as_a_chat_would_and_settings_are_inherited() {
    let server = Server::start(Model::Llama);
    let chat = opened(&server);
    let expected = chat.clone().say_with(&server, "Next", json!({"store": false})).output();
    // No temperature is given: the snapshot's is zero.
    let request = json!({"conversation_id": "c", "messages": [user("Next")], "max_new_tokens": 12, "sampling_params": {}});
    assert_eq!(restore(&server, request).0["output_text"], expected["message"]["content"]);
}

#[test]
fn messages_can_follow_token_ids() {
    let server = Server::start(Model::Llama);
    opened(&server);
    restore(&server, json!({"conversation_id": "c", "continuation_ids": [60, 61]}));
    server.chat(json!({"conversation_id": "c", "history": "append", "messages": [user("Next")], "max_tokens": 0}));
    let ids = &server.post("/get_snapshot_info", json!({"conversation_id": "c"})).ok()["metadata"]
        ["fill_ids"];
    let text =
        server.post("/detokenize", json!({"tokens": ids, "skip_special_tokens": false})).ok();
    let text = text["text"].as_str().unwrap();
    assert!(
        text.ends_with("<|im_end|>\n<|im_start|>user\nNext<|im_end|>\n<|im_start|>assistant\n"),
        "{text}"
    );
    assert_eq!(text.matches("<|im_start|>system").count(), 1);
}

#[test]
fn an_append_needs_a_head() {
    let server = Server::start(Model::Llama);
    let append = json!({"history": "append", "messages": [user("Next")]});
    server.post("/v1/chat/completions", append.clone()).error(400, "invalid_request");
    server
        .post("/v1/chat/completions", with(append, json!({"conversation_id": "c"})))
        .error(404, "not_found");
}

#[test]
fn only_single_user_mode_guesses_who_is_meant() {
    for single_user in [false, true] {
        let server = Launch::new(Model::Llama).args(single_user.then_some("--single-user")).start();
        let mut chat = Dialogue::default();
        chat.say(&server, filler(1, 100));
        let saved =
            server.post("/save_snapshot", json!({"conversation_id": "c", "rid": "unknown"}));
        assert_eq!(saved.status, if single_user { 200 } else { 404 });

        Dialogue::named("d").say(&server, "Hello");
        let next = Dialogue::named("d").say(&server, "Next");
        assert_eq!(next.reply["reuse"]["history"], if single_user { "append" } else { "full" });
    }
}

#[test]
fn ingesting_a_chat_adds_no_reply_to_it() {
    let server = Server::start(Model::Llama);
    let history = [user("Hello"), json!({"role": "assistant", "content": "Hi"})];
    server.chat(json!({"conversation_id": "c", "messages": history, "max_tokens": 0}));
    let next = server.chat(json!({"conversation_id": "c", "history": "append", "messages": [user("Next")], "max_tokens": 1}));
    let whole = server
        .post("/tokenize_chat", json!({"messages": [history[0], history[1], user("Next")]}))
        .ok();
    assert_eq!(next["usage"]["prompt_tokens"], whole["token_count"]);
}
