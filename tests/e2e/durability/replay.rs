//! A model that cannot rewind writes few checkpoints, and computes again from them what it lacks.

use super::*;
use crate::fleet::Seaweed;

/// Its only pieces are checkpoints. No test's conversation takes it an hour to compute.
fn recurrent() -> Launch {
    Launch::new(Model::Mamba2).set("--max-replay-seconds", "3600")
}

fn pieces_on_disk(server: &Server) -> usize {
    let is_piece =
        |file: &std::path::PathBuf| std::fs::read(file).is_ok_and(|it| it.get(12) == Some(&1));
    files(&server.launch.store().join("objects")).into_iter().filter(is_piece).count()
}

/// Waits until each state is on disk, with the pieces that go with it.
fn settle(server: &Server) {
    let is_written = || server.get("/snapshot_stats").ok()["pending_bytes"] == 0;
    wait_for("the writes", || is_written().then_some(()));
}

fn short_turns(client: &Client, chat: &mut Dialogue, count: usize) -> Vec<Value> {
    (0..count).map(|topic| chat.say(client, filler(topic, 20)).output()).collect()
}

#[test]
fn twenty_turns_write_no_checkpoint_until_a_stop_and_then_only_the_last_turns() {
    // Without a name, it is the next request that shows a state to be superseded.
    for mut chat in [Dialogue::named("c"), Dialogue::default()] {
        let mut server = recurrent().start();
        short_turns(&server, &mut chat, 20);
        settle(&server);
        assert_eq!(pieces_on_disk(&server), 0);

        server.restart();
        assert_eq!(pieces_on_disk(&server), 2, "before the last message, and after the reply");
        chat.say(&server, "More").reused();
    }
}

#[test]
fn a_chain_of_responses_and_a_chat_whose_replies_are_rewritten_write_as_few() {
    let mut server = recurrent().start();
    let mut previous = Value::Null;
    let mut chat = Dialogue::default();
    for topic in 0..12 {
        let respond = json!({"input": filler(topic, 20), "max_output_tokens": 4, "previous_response_id": previous});
        previous = server.post("/v1/responses", respond).ok()["id"].clone();
        chat.say(&server, filler(50 + topic, 20));
        chat.messages.last_mut().unwrap()["content"] = "Shorter".into();
    }
    server.restart();
    assert_eq!(pieces_on_disk(&server), 4);
    assert!(chat.say(&server, "More").count("computed_tokens") < 100);
}

#[test]
fn after_a_stop_every_line_goes_on_at_once_and_every_other_turn_is_replayed_to_the_same_bits() {
    for model in [Model::Mamba2, Model::Hybrid] {
        same(
            || recurrent().set("--model-path", model.path()),
            |stage| {
                let mut chat = Dialogue::named("c");
                short_turns(stage, &mut chat, 4);
                // The branch goes on from the head, which stays a line.
                let on_branch = with(turn("c", "Aside", "append"), json!({"branch_name": "b"}));
                stage.chat(on_branch.clone());
                stage.restart();
                assert_eq!(stage.chat(on_branch)["reuse"]["miss_reason"], Value::Null);
                let head = chat.say(stage, "More").reused().output();

                let earlier = json!({"conversation_id": "c", "turn_number": 2});
                let restored = stage.post("/restore_snapshot", earlier.clone()).ok();
                vec![head, restored["token_count"].clone(), restore(stage, earlier).1]
            },
        );
    }
}

#[test]
fn a_save_writes_one_checkpoint_and_a_kill_replays_only_what_came_after_it() {
    let (steady, mut server) = (recurrent().start(), recurrent().start());
    let mut chat = Dialogue::named("c");
    short_turns(&server, &mut chat, 5);
    chat.save(&server);
    assert_eq!(pieces_on_disk(&server), 1);
    let saved_tokens = chat.tokens;
    short_turns(&server, &mut chat, 8);
    settle(&server);

    server.kill9();
    server.restart();
    assert_eq!(info(&server, "c")["tier"], "none");
    let expected = chat.clone().say(&steady, "More").reply["choices"][0]["message"].clone();
    let next = chat.say(&server, "More");
    assert_eq!(next.count("reused_tokens"), saved_tokens - 1);
    assert_eq!(next.reply["reuse"]["miss_reason"], "evicted");
    assert_eq!(next.reply["choices"][0]["message"], expected);
}

#[test]
fn a_kill_costs_no_replay_beyond_the_bound_and_changes_no_bit() {
    let outputs = ["0", "3600"].map(|seconds| {
        let mut server = Launch::new(Model::Hybrid).set("--max-replay-seconds", seconds).start();
        let mut chat = Dialogue::named("c");
        short_turns(&server, &mut chat, 6);
        settle(&server);
        server.kill9();
        server.restart();
        let next = chat.say(&server, "More");
        assert_eq!(next.count("reused_tokens"), if seconds == "0" { next.before - 1 } else { 0 });
        next.output()
    });
    assert_eq!(outputs[0], outputs[1]);
}

#[test]
fn a_conversation_that_goes_idle_or_has_no_room_in_ram_is_written() {
    let idle = ["--conversation-warm-timeout", "0.2", "--tier-cleanup-interval", "0.1"];
    for flags in [&idle[..], &["--no-enable-memory-tiers"]] {
        let mut server = recurrent().args(flags).start();
        let mut chat = Dialogue::named("c");
        short_turns(&server, &mut chat, 3);
        let is_written = || server.get("/snapshot_stats").ok()["ram"]["used_bytes"] == 0;
        wait_for("the checkpoint", || is_written().then_some(()));
        server.kill9();
        server.restart();
        chat.say(&server, "More").reused();
    }
}

#[test]
fn a_request_or_a_sessions_state_that_was_superseded_can_still_be_saved() {
    let mut server = recurrent().start();
    let mut chat = Dialogue::default();
    let in_session = json!({"prompt_cache_key": "s"});
    chat.say_with(&server, "One", with(in_session.clone(), json!({"rid": "r"})));
    let first_tokens = chat.tokens;
    for topic in 0..3 {
        chat.say_with(&server, filler(topic, 20), in_session.clone());
    }
    assert_eq!(server.post("/flush_cache", json!({})).status, 200);

    server.post("/save_snapshot", json!({"rid": "r"})).ok();
    server.kill9();
    server.restart();
    assert_eq!(restore(&server, json!({"conversation_id": "r"})).0["token_count"], first_tokens);
}

#[test]
fn a_delete_takes_the_checkpoints_that_wait_in_ram() {
    let mut server = recurrent().start();
    short_turns(&server, &mut Dialogue::named("c"), 3);
    settle(&server);
    server.post("/delete_conversation", json!({"conversation_id": "c"})).ok();
    assert_eq!(server.get("/snapshot_stats").ok()["ram"]["used_bytes"], 0);
    server.restart();
    assert_eq!(pieces_on_disk(&server), 0);
}

#[test]
fn another_replica_goes_on_at_once_and_without_a_replay_once_the_first_has_stopped() {
    let bucket = Seaweed::start();
    let launch = || Launch::new(Model::Hybrid).set("--max-replay-seconds", "3600");
    let alone = launch().start();
    let [mut first, second, third] = [(); 3].map(|()| bucket.join(launch(), "p").start());
    let say = |replica: &Server, text: &str, history: &str| {
        let request = with(turn("c", text, history), json!({"logprobs": true}));
        let (reply, expected) = (replica.chat(request.clone()), alone.chat(request));
        assert_eq!(reply["choices"], expected["choices"]);
        [reply, expected].map(|it| it["reuse"]["reused_tokens"].as_u64().unwrap())
    };
    say(&second, "One", "full");
    second.post("/save_snapshot", json!({"conversation_id": "c"})).ok();
    let [from_save, _] = say(&second, "Two", "append");

    assert_eq!(say(&first, "Three", "append")[0], from_save);
    assert!(first.terminate().success());
    let [reused, all] = say(&third, "Four", "append");
    assert_eq!(reused, all);
}

#[test]
fn a_head_that_has_gone_back_needs_no_replay_after_a_stop() {
    let mut server = recurrent().start();
    short_turns(&server, &mut Dialogue::named("c"), 24);
    settle(&server);
    // Only the turn after it still holds its checkpoint.
    server.post("/restore_snapshot", json!({"conversation_id": "c", "turn_number": 13})).ok();
    server.restart();
    assert_eq!(server.chat(turn("c", "More", "append"))["reuse"]["miss_reason"], Value::Null);
}

fn copy(server: &Server, from: &str, to: &str) {
    let file = server.post("/export_snapshot", json!({"conversation_id": from})).bytes;
    let path = format!("/import_snapshot?conversation_id={to}");
    Reply::of(server.request(reqwest::Method::POST, &path).body(file)).ok();
}

#[test]
fn an_export_after_a_kill_has_its_head_as_far_as_the_last_checkpoint() {
    let mut server = recurrent().set("--model-path", Model::Hybrid.path()).start();
    let mut chat = Dialogue::named("c");
    short_turns(&server, &mut chat, 2);
    chat.save(&server);
    let saved_tokens = chat.tokens;
    short_turns(&server, &mut chat, 3);
    settle(&server);
    server.kill9();
    server.restart();

    copy(&server, "c", "copy");
    let [original, copied] = ["c", "copy"].map(|name| {
        server.chat(with(turn(name, "More", "append"), json!({"store": false, "logprobs": true})))
    });
    assert_eq!(copied["reuse"]["reused_tokens"], saved_tokens - 1);
    assert_eq!(copied["choices"], original["choices"]);
}

#[test]
fn a_turn_that_an_import_names_without_its_last_checkpoint_is_replayed() {
    let mut server = recurrent().set("--model-path", Model::Hybrid.path()).start();
    short_turns(&server, &mut Dialogue::named("c"), 6);
    copy(&server, "c", "other");
    let fork = json!({"conversation_id": "other", "turn_number": 2, "to_branch_name": "b"});
    server.post("/fork_snapshot", fork).ok();
    copy(&server, "other", "c");
    server.post("/delete_conversation", json!({"conversation_id": "other"})).ok();
    server.restart();

    server.post("/restore_snapshot", json!({"conversation_id": "c", "branch_name": "b"})).ok();
}
