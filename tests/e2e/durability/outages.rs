use rustix::process::Signal;

use super::*;
use crate::fleet::Seaweed;

#[test]
fn turns_of_an_outage_survive_a_kill_and_reach_the_bucket_as_the_head_or_as_a_branch() {
    let bucket = Seaweed::start();
    let [mut a, b] = [(); 2].map(|()| bucket.replica(Model::Llama, "outage").start());
    let mut chats = ["extends", "rival"].map(Dialogue::named);
    for chat in &mut chats {
        chat.say(&a, "One");
        chat.say(&b, "Two");
    }
    chats[1].messages.truncate(2);
    a.launch = a.launch.clone().env("AWS_ENDPOINT_URL", "http://127.0.0.1:1");
    a.restart();
    let [third, rival] = chats.each_mut().map(|chat| chat.say(&a, "Three").reply);
    a.kill9();
    a.launch = bucket.join(a.launch.clone(), "outage");
    a.restart();

    let branch = format!("diverged-{}", &rival["state_id"].as_str().unwrap()[..8]);
    wait_for("the turns", || {
        (listed(&b, "extends") == "1 2 3" && listed(&b, "rival") == format!("1 2 {branch}"))
            .then_some(())
    });
    assert_eq!(chats[0].save(&b)["token_count"], third["usage"]["total_tokens"]);
    let restored = b
        .post("/restore_snapshot", json!({"conversation_id": "rival", "branch_name": branch}))
        .ok();
    assert_eq!(restored["token_count"], rival["usage"]["total_tokens"]);
}

#[test]
fn no_slot_is_held_during_an_upload() {
    let bucket = Seaweed::start();
    let server = bucket.replica(Model::Llama, "upload").set("--max-running-requests", "1").start();
    let mut events =
        server.stream(CHAT, with(turn("c", "Go", "full"), json!({"max_tokens": 2000})));
    events.next().unwrap();
    bucket.signal(Signal::STOP);
    server.chat(json!({"messages": [user("Hi")], "max_tokens": 1}));
    let metrics = server.get("/metrics").text();
    bucket.signal(Signal::CONT);
    assert!(metrics.contains("queued_requests 1"), "the turn ended first");
    assert!(events.any(|event| event["state_id"].is_string()));
}
