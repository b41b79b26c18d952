//! Many conversations on few slots: nothing crosses, nothing stalls, nothing is half done.

use std::thread::scope;

use rustix::process::{Signal, kill_process};

use crate::support::*;

/// Runs until it is stopped, as long as nobody minds its context.
pub fn endless(extra: Value) -> Value {
    with(json!({"messages": [user("Go")], "ignore_eos": true, "max_tokens": 8000}), extra)
}

fn head_tokens(client: &Client, conversation: &str) -> Vec<Value> {
    let info = client.post("/get_snapshot_info", json!({"conversation_id": conversation})).ok();
    info["metadata"]["fill_ids"].as_array().unwrap().clone()
}

#[test]
fn sixty_four_conversations_on_four_slots_never_see_each_other() {
    for model in [Model::Llama, Model::Hybrid] {
        let server = Launch::new(model).set("--max-running-requests", "4").start();
        let converse = |number: usize| {
            let mut chat = Dialogue::named(format!("c{number}"));
            let brief = json!({"max_tokens": 3, "ignore_eos": true, "logprobs": false, "top_logprobs": null});
            chat.say_with(
                &server,
                format!("Marker {number}: {}", filler(number, 30)),
                brief.clone(),
            );
            for round in 1..20 {
                chat.say_with(&server, format!("{round}"), brief.clone()).reused();
            }
        };
        scope(|threads| (0..64).for_each(|number| drop(threads.spawn(move || converse(number)))));

        // Each state is of its own tokens: a cold start from them agrees.
        for number in 0..64 {
            let conversation = format!("c{number}");
            let tokens = head_tokens(&server, &conversation);
            let text =
                server.post("/detokenize", json!({"tokens": tokens})).ok()["text"].to_string();
            assert!(
                text.contains(&format!("Marker {number}:")) && text.matches("Marker").count() == 1
            );

            let (resumed, _) =
                restore(&server, json!({"conversation_id": conversation, "max_new_tokens": 1}));
            let cold = json!({"prompt": tokens, "max_tokens": 1, "temperature": 0, "logprobs": 0, "reuse": "off", "store": false});
            let cold = &server.post("/v1/completions", cold).ok()["choices"][0]["logprobs"]["token_logprobs"]
                [0];
            assert_eq!(
                cold, &resumed["logprobs"]["content"][0]["logprob"],
                "{model:?} {conversation}"
            );
        }
    }
}

#[test]
fn a_client_that_leaves_stops_generation_and_leaves_no_turn() {
    for model in Model::KINDS {
        let mut server = Launch::new(model).set("--max-running-requests", "1").start();
        let mut chat = Dialogue::named("c");
        chat.say(&server, "Hello");
        for round in 0..50 {
            if round == 25 {
                server.restart();
            }
            let left = endless(
                json!({"conversation_id": "c", "history": "append", "rid": format!("left{round}")}),
            );
            server.stream("/v1/chat/completions", left).next().unwrap();

            let next = json!({"conversation_id": "c", "history": "append", "messages": [user("Next")], "max_tokens": 1});
            let next = server.chat(next);
            assert_eq!(next["turn_number"], round + 2);
            assert!(
                next["usage"]["prompt_tokens"].as_u64().unwrap() < chat.tokens + 30,
                "{}",
                next["usage"]
            );
            assert!(
                next["reuse"]["reused_tokens"].as_u64().unwrap() >= chat.tokens - 1,
                "{}",
                next["reuse"]
            );
            chat.tokens = next["usage"]["total_tokens"].as_u64().unwrap();
        }
        let stopped =
            server.post("/save_snapshot", json!({"rid": "left49", "branch_name": "left"})).ok();
        assert!(stopped["token_count"].as_u64().unwrap() < 7000, "it ran on: {stopped}");
    }
}

#[test]
fn what_was_computed_for_a_client_that_left_is_not_computed_again() {
    for model in Model::KINDS {
        let server = Launch::new(model).set("--max-running-requests", "1").start();
        let request = endless(json!({"messages": [user(filler(1, 1500))]}));
        server.stream("/v1/chat/completions", request.clone()).nth(2).unwrap();
        let again = server.chat(with(request, json!({"max_tokens": 1})));
        assert!(
            again["reuse"]["computed_tokens"].as_u64().unwrap() < 16,
            "{model:?} {}",
            again["reuse"]
        );
    }
}

#[test]
fn a_full_queue_answers_429_and_a_running_rid_409() {
    let server = Launch::new(Model::Llama)
        .set("--max-running-requests", "1")
        .set("--max-queued-requests", "1")
        .start();
    let worker = server.worker_pid();
    let running = server.stream("/v1/chat/completions", endless(json!({"rid": "r"})));
    kill_process(worker, Signal::STOP).unwrap();
    let brief = |rid| {
        server.post("/v1/completions", json!({"rid": rid, "prompt": [5, 6], "max_tokens": 1}))
    };
    brief("r").error(409, "conflict");
    scope(|threads| {
        let queued = threads.spawn(|| brief("queued"));
        wait_for("a queue", || {
            server.get("/metrics").text().contains("queued_requests 1").then_some(())
        });
        let refused = brief("refused");
        kill_process(worker, Signal::CONT).unwrap();
        assert!(refused.headers.contains_key("retry-after"));
        refused.error(429, "overloaded");
        // A health check is never queued, and never refused for a full queue.
        server.get("/health_generate").ok();
        drop(running);
        queued.join().unwrap().ok();
    });
    wait_for("the rid to be free", || (brief("r").status == 200).then_some(()));
}

#[test]
fn racing_turns_run_one_after_the_other_and_if_state_lets_one_win() {
    let server = Server::start(Model::Hybrid);
    let first = Dialogue::named("c").say(&server, "Hello").reply;
    let race = |extra: Value| {
        let append = json!({"conversation_id": "c", "history": "append", "messages": [user("Race")], "max_tokens": 4});
        let turn =
            || server.post("/v1/chat/completions", with(append.clone(), extra.clone())).status;
        let mut statuses = scope(|threads| {
            [(); 6].map(|()| threads.spawn(turn)).map(|thread| thread.join().unwrap())
        });
        statuses.sort_unstable();
        statuses
    };
    assert_eq!(race(json!({"if_state": first["state_id"]})), [200, 409, 409, 409, 409, 409]);
    assert_eq!(race(json!({})), [200; 6]);
    assert_eq!(listed(&server, "c"), "1 2 3 4 5 6 7 8");
    let text =
        server.post("/detokenize", json!({"tokens": head_tokens(&server, "c")})).ok()["text"]
            .to_string();
    assert_eq!(text.matches("Race").count(), 7);
}

#[test]
fn a_running_request_is_saved_as_far_as_it_has_come_and_goes_on() {
    for model in Model::KINDS {
        let server = Server::start(model);
        let mut stream =
            server.stream("/v1/chat/completions", endless(json!({"rid": "r", "temperature": 0})));
        stream.nth(5).unwrap();
        let save = |turn| {
            let saved =
                server.post("/save_snapshot", json!({"rid": "r", "turn_number": turn})).ok();
            saved["token_count"].as_u64().unwrap() as usize
        };
        let early = save(1);
        wait_for("it to go on", || (save(2) > early + 8).then_some(()));
        drop(stream);
        let info = server.post("/get_snapshot_info", json!({"rid": "r", "turn_number": 2})).ok();
        let later = &info["metadata"]["fill_ids"];
        let (rest, _) =
            restore(&server, json!({"rid": "r", "turn_number": 1, "max_new_tokens": 1}));
        assert_eq!(rest["output_ids"][0], later[early], "{model:?}");
    }
}

#[test]
fn a_hundred_thousand_probes_list_nothing_grow_nothing_and_evict_nothing() {
    let server = Server::start(Model::Llama);
    let mut chat = Dialogue::named("c");
    chat.say(&server, filler(1, 300));
    chat.save(&server);
    let disk = || server.post("/snapshot_stats", json!({})).ok()["disk"].clone();
    let before = disk();

    let probe = |n: usize| {
        server.post(
            "/v1/completions",
            json!({"rid": format!("p{n}"), "prompt": format!("ping {n}"), "max_tokens": 1}),
        )
    };
    scope(|threads| {
        for first in 0..3 {
            threads.spawn(move || (first..100_000).step_by(3).for_each(|n| drop(probe(n).ok())));
        }
    });
    assert_eq!(disk(), before);
    assert_eq!(
        server.post("/list_conversations", json!({})).ok()["conversations"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    chat.say(&server, "Still here?").reused().from("resident");

    // Even the first is still saveable, though its state has long made way.
    let saved = server.post("/save_snapshot", json!({"rid": "p0"})).ok();
    assert!(saved["message"].as_str().unwrap().contains("computed"), "{saved}");
    restore(&server, json!({"rid": "p0"}));
}

#[test]
fn saving_a_running_turn_neither_fails_it_nor_makes_it_the_head() {
    let server = Server::start(Model::Llama);
    Dialogue::named("c").say(&server, "Hello");
    let append =
        json!({"conversation_id": "c", "history": "append", "rid": "r", "max_tokens": 1500});
    let mut stream = server.stream("/v1/chat/completions", endless(append));
    server.post("/pause_generation", json!({"mode": "in_place"})).ok();
    server.post("/save_snapshot", json!({"rid": "r", "branch_name": "half"})).ok();
    server.post("/continue_generation", json!({})).ok();
    assert!(stream.any(|chunk| chunk["turn_number"] == 3));
}

#[test]
fn a_request_that_waits_does_not_bring_a_deleted_conversation_back() {
    let whole_history = json!({"messages": [user("Hello")], "max_tokens": 1});
    // Each waits for its conversation, but the last for the only slot.
    for (ahead, route, request) in [
        ("c", "/v1/chat/completions", whole_history),
        ("c", "/restore_snapshot", json!({"create_new_request": true})),
        ("c", "/restore_snapshot", json!({})),
        ("other", "/restore_snapshot", json!({})),
    ] {
        let server = Launch::new(Model::Llama).set("--max-running-requests", "1").start();
        let named = json!({"conversation_id": "c"});
        Dialogue::named("c").say(&server, "Hello");
        // So the state outlives the conversation.
        server
            .post("/fork_snapshot", with(named.clone(), json!({"to_conversation_id": "fork"})))
            .ok();
        let worker = server.worker_pid();
        let running =
            server.stream("/v1/chat/completions", endless(json!({"conversation_id": ahead})));
        kill_process(worker, Signal::STOP).unwrap();
        scope(|threads| {
            let waiting = threads.spawn(|| server.post(route, with(request, named.clone())));
            wait_for("a queue", || {
                server.get("/metrics").text().contains("queued_requests 1").then_some(())
            });
            server.post("/delete_conversation", named.clone()).ok();
            kill_process(worker, Signal::CONT).unwrap();
            drop(running);
            waiting.join().unwrap().error(404, "not_found");
        });
        assert_eq!(server.post("/snapshot_stats", named.clone()).ok()["resident"]["used_slots"], 0);
        server.post("/save_snapshot", named).error(404, "not_found");
        Dialogue::named("c").say(&server, "Anew");
        assert_eq!(listed(&server, "c"), "1");
    }
}

#[test]
fn restores_beside_a_stream_all_load_and_change_no_number() {
    for model in Model::KINDS {
        let server = Server::start(model);
        let next = |chat: &Dialogue| {
            chat.clone().say_with(&server, "And?", json!({"store": false})).reused()
        };
        let chats = [0, 1, 2].map(|number| {
            let mut chat = Dialogue::named(format!("c{number}"));
            chat.say(&server, filler(number, 300));
            (next(&chat).output(), chat)
        });
        server.post("/flush_cache", json!({})).ok();

        let mut stream = server.stream("/v1/chat/completions", endless(json!({})));
        stream.nth(2).unwrap();
        scope(|threads| {
            for (_, chat) in &chats {
                let request = json!({"conversation_id": chat.id});
                threads.spawn(|| server.post("/restore_snapshot", request).ok());
            }
        });
        server.post("/pause_generation", json!({"mode": "abort"})).ok();
        let outlasted = stream.any(|chunk| chunk["choices"][0]["finish_reason"] == "abort");
        assert!(outlasted, "the restores waited for the stream to end");
        server.post("/continue_generation", json!({})).ok();
        for (expected, chat) in &chats {
            assert_eq!(next(chat).from("resident").output(), *expected, "{model:?}");
        }
    }
}

#[test]
fn huge_texts_do_not_hold_up_a_short_prompt() {
    let server = Server::start(Model::Llama);
    let huge = json!({"prompt": filler(1, 4 << 20)});
    let worker = server.worker_pid();
    let memory = format!("/proc/{}/statm", worker.as_raw_nonzero());
    let pages = || {
        std::fs::read_to_string(&memory).unwrap().split(' ').nth(1).unwrap().parse::<u64>().unwrap()
    };
    let at_rest = pages();
    scope(|threads| {
        let long =
            [(); 2].map(|()| threads.spawn(|| server.post("/tokenize", huge.clone()).status));
        wait_for("the tokenizer to be at work", || (pages() > at_rest + 8000).then_some(()));
        server.post("/v1/completions", json!({"prompt": "Hi", "max_tokens": 1})).ok();
        // This fails only the texts that are not done yet.
        kill_process(worker, Signal::KILL).unwrap();
        assert_eq!(long.map(|thread| thread.join().unwrap()), [503; 2]);
    });
}
