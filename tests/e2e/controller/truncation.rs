use super::*;

#[test]
fn a_conversation_of_ten_contexts_goes_on_and_nine_turns_in_ten_compute_only_their_own() {
    for (model, is_named) in [(Model::Llama, true), (Model::Hybrid, true), (Model::Llama, false)] {
        let server = Launch::new(model).set("--context-length", "1024").start();
        let mut messages = vec![json!({"role": "system", "content": "Be brief."})];
        let (mut tokens, mut turns, mut dear, mut left_out) = (0, 0, 0, 0);
        while tokens < 10 * 1024 {
            messages.push(user(filler(turns, 20 + turns % 3 * 5)));
            let auto = json!({"truncation": "auto", "messages": messages, "history": "full"});
            let reply = server.chat(match (is_named, turns) {
                (false, _) => turn("", with(auto, json!({"conversation_id": null}))),
                (true, 0) => turn("", auto),
                (true, _) => turn(
                    "",
                    with(auto, json!({"history": "append", "messages": [messages.last()]})),
                ),
            });
            messages.push(reply["choices"][0]["message"].clone());
            let count = |pointer| reply.pointer(pointer).unwrap().as_u64().unwrap();
            let is_cut = count("/truncated_messages") != left_out;
            assert!(
                count("/truncated_messages") >= left_out
                    && (is_cut || count("/reuse/computed_tokens") < 80),
                "{reply}"
            );
            (dear, left_out) = (dear + usize::from(is_cut), count("/truncated_messages"));
            tokens += if is_cut { 0 } else { count("/reuse/computed_tokens") };
            turns += 1;
        }
        assert!(dear > 5 && dear * 10 <= turns, "{dear} of {turns}");
        if is_named {
            assert_eq!(
                server.post("/get_messages", about(json!({}))).ok()["messages"],
                json!(messages)
            );
            let tokens =
                server.post("/get_snapshot_info", about(json!({}))).ok()["metadata"]["fill_ids"]
                    .clone();
            assert!(
                server.post("/detokenize", json!({"tokens": tokens})).text().contains("Be brief.")
            );
            server.post(CHAT, turn("More", json!({}))).error(400, "context_length_exceeded");
        }
    }
}

#[test]
fn a_last_turn_that_cannot_fit_is_refused_and_a_large_one_pushes_all_else_out() {
    let server = Launch::new(Model::Llama).set("--context-length", "512").start();
    begin(&server, ["one", "two", &filler(0, 100)]);
    let auto = |length| server.post(CHAT, turn(&filler(1, length), json!({"truncation": "auto"})));
    auto(900).error(400, "context_length_exceeded");
    assert_eq!(auto(420).ok()["truncated_messages"], 6);
}

#[test]
fn text_that_grows_denser_still_keeps_some_history() {
    let server = Launch::new(Model::Llama).set("--context-length", "1024").start();
    begin(&server, [&filler(0, 120), &filler(1, 120), &filler(2, 120)]);
    let reuses = |_: &u32| {
        let reply =
            server.chat(turn("~^`|~^`|~^`|~^`|~^`|~^`|~^`|~^`|", json!({"truncation": "auto"})));
        reply["reuse"]["computed_tokens"].as_u64()
            < Some(reply["reuse"]["reused_tokens"].as_u64().unwrap())
    };
    assert!((0..80).filter(reuses).count() >= 64);
}

#[test]
fn a_chat_never_outgrows_what_an_export_carries() {
    let server = Launch::new(Model::Llama).set("--context-length", "512").start();
    begin(&server, ["one"]);
    let messages = [user("x".repeat(25 << 20)), user("Hi")];
    let append =
        || server.post(CHAT, turn("", json!({"messages": messages, "truncation": "auto"})));
    append().ok();
    append().error(413, "too_large");
}
