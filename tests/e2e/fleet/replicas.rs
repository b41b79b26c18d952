use rustix::process::Signal;

use super::seaweed::Seaweed;
use super::{CHAT, listed, turn};
use crate::support::{Model, Server, json, wait_for};

#[test]
fn a_conversation_goes_round_three_replicas_and_a_kill_and_every_turn_is_exact_and_reused() {
    let bucket = Seaweed::start();
    for (prefix, model) in [("attention", Model::Llama), ("hybrid", Model::Hybrid)] {
        let alone = Server::start(model);
        let mut replicas = [(); 3].map(|()| bucket.replica(model, prefix).start());
        for number in 0..6 {
            let text = format!("Turn {number}. {}", "Some more words. ".repeat(6));
            let request = turn("c", &text, if number == 0 { "full" } else { "append" });
            let replica = &mut replicas[number % 3];
            let (reply, expected) = (replica.chat(request.clone()), alone.chat(request));
            assert_eq!(reply["choices"], expected["choices"], "turn {number}");
            assert_eq!(reply["reuse"]["computed_tokens"], expected["reuse"]["computed_tokens"]);
            if number > 0 {
                assert_eq!(reply["reuse"]["source"], "remote");
            }
            replica.post("/save_snapshot", json!({"rid": reply["id"]})).ok();
            if number == 1 {
                replica.kill9();
                *replica = bucket.replica(model, prefix).start();
            }
        }
        let [first, second, third] = &replicas;
        assert_eq!(listed(first, "c"), 6);
        let listing = second.get("/list_conversations").ok();
        assert_eq!(listing["conversations"][0]["conversation_id"], "c");
        let verified = second.post("/verify_snapshots", json!({})).ok();
        assert_eq!((&verified["checked"], &verified["damaged"]), (&json!(6), &json!([])));

        let ask = |previous| json!({"input": "Hello there", "max_output_tokens": 4, "previous_response_id": previous});
        let response = first.post("/v1/responses", ask(json!(null))).ok();
        let next = second.post("/v1/responses", ask(response["id"].clone())).ok();
        // So short a response has no checkpoint in the bucket, and is replayed.
        assert_eq!(next["reuse"]["source"], if model == Model::Llama { "remote" } else { "none" });

        // Nobody asks the third replica about the conversation: it hears of the delete by itself.
        let objects = || std::fs::read_dir(third.launch.store().join("objects")).unwrap().count();
        wait_for("the third replica to write its copy", || (objects() > 0).then_some(()));
        first.post("/delete_conversation", json!({"conversation_id": "c"})).ok();
        wait_for("the delete to reach the third replica", || (objects() == 0).then_some(()));
    }
}

#[test]
fn while_the_bucket_stalls_generation_goes_on_and_saves_and_appends_fail_clearly() {
    let bucket = Seaweed::start();
    let [one, other] = [(); 2].map(|()| bucket.replica(Model::Llama, "stall").start());
    one.chat(turn("c", "Before the stall", "full"));

    bucket.signal(Signal::STOP);
    let reply = one.chat(turn("d", "During the stall", "full"));
    one.post("/v1/responses", json!({"input": "Hello", "max_output_tokens": 2})).ok();
    let save = || one.post("/save_snapshot", json!({"rid": reply["id"]}));
    assert!(save().error(503, "unavailable").contains("the bucket is not available"));
    one.post(CHAT, turn("c", "An append", "append")).error(503, "unavailable");

    bucket.signal(Signal::CONT);
    wait_for("the bucket", || (other.get("/list_conversations").status == 200).then_some(()));
    wait_for("the turn to reach the bucket", || (listed(&other, "d") == 1).then_some(()));
    wait_for("a save", || (save().status == 200).then_some(()));

    let stranger = bucket.replica(Model::Llama, "stall").env("AWS_ACCESS_KEY_ID", "wrong");
    let stranger = stranger.env("AWS_SECRET_ACCESS_KEY", "wrong").start();
    let refusal = stranger.get("/list_conversations").error(503, "unavailable");
    assert!(refusal.contains("refuses these credentials"), "{refusal}");
}
