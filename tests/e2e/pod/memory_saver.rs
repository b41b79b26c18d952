//! Pause, continue, release and resume.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{RngSeed, TestRunner};
use reqwest::Method;

use super::{next_turn, say};
use crate::support::{Client, Launch, Model, Reply, Server, Value, json, user, wait_for};

const RELEASE: &str = "/release_memory_occupation";
const RESUME: &str = "/resume_memory_occupation";
const PAUSE: &str = "/pause_generation";
const CONTINUE: &str = "/continue_generation";
const TAGS: [&str; 3] = ["kv_cache", "weights", "cuda_graph"];

fn with_saver(model: Model) -> Server {
    Launch::new(model).args(["--enable-memory-saver", "--max-running-requests", "2"]).start()
}

#[track_caller]
fn assert_refused(reply: Reply) {
    assert!(reply.headers.contains_key("retry-after"), "{}", reply.text());
    reply.error(503, "unavailable");
}

#[test]
fn without_the_saver_a_release_is_refused_and_serving_goes_on() {
    let server = Server::start(Model::Llama);
    let message = server.post(RELEASE, json!({})).error(409, "memory_saver_disabled");
    assert!(message.contains("--enable-memory-saver"), "{message}");
    say(&server, "c", "full", "Hello").ok();
}

#[test]
fn a_release_under_load_loses_no_turn_and_the_next_ones_are_exact() {
    for model in Model::KINDS {
        let (server, undisturbed) = (with_saver(model), with_saver(model));
        for server in [&server, &undisturbed] {
            say(server, "quiet", "full", "Remember the number 41.").ok();
        }
        let busy = ["a", "b", "c", "d", "e"].map(|name| (name, AtomicU64::new(0)));

        thread::scope(|scope| {
            for (name, turns) in &busy {
                let server: &Client = &server;
                scope.spawn(move || {
                    let mut reply = say(server, name, "full", &format!("I am {name}."));
                    while reply.status == 200 {
                        assert_eq!(reply.json["usage"]["completion_tokens"], 12, "cut short");
                        turns.fetch_add(1, Relaxed);
                        reply = say(server, name, "append", "Go on.");
                    }
                    assert_refused(reply);
                });
            }
            wait_for("load", || {
                busy.iter().all(|(_, turns)| turns.load(Relaxed) > 1).then_some(())
            });
            assert_eq!(server.post(RELEASE, json!({})).ok(), Value::Null);
        });
        assert_eq!(server.get("/health").status, 503);
        // The busy conversations took any number of turns, so their twins are copies.
        for (name, turns) in &busy {
            let head = server.post("/get_snapshot_info", json!({"conversation_id": name})).ok();
            assert_eq!(head["turn_number"], turns.load(Relaxed));
            let file = server.post("/export_snapshot", json!({"conversation_id": name})).bytes;
            Reply::of(undisturbed.request(Method::POST, "/import_snapshot").body(file)).ok();
        }
        assert_eq!(server.get(RESUME).ok(), Value::Null);

        for name in ["quiet"].iter().chain(busy.iter().map(|(name, _)| name)) {
            assert_eq!(next_turn(&server, name), next_turn(&undisturbed, name), "{model:?} {name}");
        }
    }
}

#[test]
fn a_paused_request_ends_or_goes_on_exactly_as_its_mode_says() {
    let server = Server::start(Model::Hybrid);
    let story = json!({
        "messages": [user("Tell a story.")], "max_tokens": 4000, "ignore_eos": true,
        "temperature": 0, "reuse": "off",
    });
    let whole = server.chat(story.clone())["choices"][0]["message"]["content"].take();
    for mode in ["in_place", "retract", "abort"] {
        let mut events = server.stream("/v1/chat/completions", story.clone());
        let first = events.next();
        assert_eq!(server.post(PAUSE, json!({"mode": mode})).ok()["status"], "ok");
        assert_refused(say(&server, "c", "full", "Hello"));
        let running = format!("snapserve_running_requests {}\n", u8::from(mode != "abort"));
        assert!(server.get("/metrics").text().contains(&running), "{mode}");
        server.post(CONTINUE, json!({})).ok();

        let chunks: Vec<_> = first.into_iter().chain(events).collect();
        let text: String = chunks
            .iter()
            .filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str())
            .collect();
        assert_eq!(text == whole, mode != "abort", "{mode}");
    }
}

#[test]
fn any_order_of_the_four_routes_leaves_the_server_alive() {
    let server = with_saver(Model::Hybrid);
    let worker = server.worker_pid();
    let call = (
        select(vec![PAUSE, CONTINUE, RELEASE, RESUME]),
        select(vec!["abort", "retract", "in_place"]),
        subsequence(TAGS.to_vec(), 0..=2),
    );
    let generate = || {
        server.post("/generate", json!({"text": "Hi", "sampling_params": {"max_new_tokens": 4}}))
    };
    let check = |calls: Vec<(&str, &str, Vec<&str>)>| {
        let (mut paused, mut released) = (false, BTreeSet::<&str>::new());
        let back = [(RESUME, "abort", vec![]), (CONTINUE, "abort", vec![])];
        for (route, mode, tags) in calls.into_iter().chain(back) {
            let reply = server.post(route, json!({"mode": mode, "tags": tags}));
            prop_assert_eq!(reply.status, 200, "{}", reply.text());
            let tags = if tags.is_empty() { TAGS.to_vec() } else { tags };
            match route {
                RELEASE => released.extend(tags),
                RESUME => released.retain(|tag| !tags.contains(tag)),
                _ => paused = route == PAUSE,
            }
            prop_assert_eq!(
                generate().status,
                if paused || !released.is_empty() { 503 } else { 200 }
            );
        }
        Ok(())
    };

    let done = AtomicBool::new(false);
    let outcome = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                let reply = generate();
                assert!(matches!(reply.status, 200 | 503), "{}", reply.text());
                thread::sleep(std::time::Duration::from_millis(2));
            }
        });
        let config = ProptestConfig {
            cases: 20,
            max_shrink_iters: 0,
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        let outcome = TestRunner::new(config).run(&proptest::collection::vec(call, 1..12), check);
        done.store(true, Relaxed);
        outcome
    });

    outcome.unwrap();
    assert_eq!(server.worker_pid(), worker);
}
