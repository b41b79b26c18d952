//! A state that comes back gives what it would have given had it never left.

use super::{EVERY_KIND, OPAQUE};
use crate::support::*;

fn on_every_kind(story: impl Fn(&mut Stage) -> Vec<Value>) {
    for model in EVERY_KIND {
        same(|| Launch::new(model), &story);
    }
}

fn long_conversation_survives_a_crash(stage: &mut Stage, length: usize) -> Vec<Value> {
    let mut chat = Dialogue::named("long");
    chat.say(stage, format!("The code is 4711. {}", filler(0, length)));
    chat.say(stage, "Go on.").reused();
    assert!(chat.tokens >= 2000, "only {} tokens", chat.tokens);
    chat.save(stage);
    stage.crash();
    assert_eq!(listed(stage, "long"), "1 2");
    vec![chat.say(stage, "What is the code?").reused().output()]
}

#[test]
fn a_real_model_comes_back_exactly_after_kill_9() {
    let launch = || {
        Launch::new(Model::SmolLm2)
            .set("--max-running-requests", "1")
            .set("--context-length", "2560")
    };
    same(launch, |stage| long_conversation_survives_a_crash(stage, 2000));
}

#[test]
fn every_kind_of_state_comes_back_exactly_after_kill_9() {
    on_every_kind(|stage| long_conversation_survives_a_crash(stage, 2400));
}

#[test]
fn other_cache_types_come_back_exactly_too() {
    for cache_type in ["q8_0", "f32"] {
        let launch = || Launch::new(Model::Hybrid).set("--kv-cache-dtype", cache_type);
        same(launch, |stage| long_conversation_survives_a_crash(stage, 2400));
    }
}

/// The control: were this not so, *Same* could not fail.
#[test]
fn a_state_that_differs_only_in_its_first_tokens_changes_the_output() {
    for model in Model::KINDS {
        let server = Server::start(model);
        let [a, b] = [7, 8].map(|first| {
            let prompt: Vec<u32> =
                [first; 8].into_iter().chain((0..2000).map(|n| 40 + n % 50)).collect();
            let request =
                json!({"conversation_id": format!("c{first}"), "prompt": prompt, "max_tokens": 0});
            server.post("/v1/completions", request).ok();
            server.post("/flush_cache", json!({})).ok();
            restore(&server, json!({"conversation_id": format!("c{first}")})).1
        });
        assert_ne!(a, b, "{model:?}");
    }
}

#[test]
fn one_token_can_be_saved_and_is_listed_as_turn_1() {
    let server = Launch::new(Model::SmolLm2).set("--context-length", "256").start();
    let reply = server.chat(json!({"model": "default", "messages": [user("Hi")], "max_tokens": 1}));
    let saved =
        server.post("/save_snapshot", json!({"rid": reply["id"], "conversation_id": "probe"})).ok();
    assert_eq!(
        (&saved["success"], &saved["token_count"]),
        (&json!(true), &reply["usage"]["total_tokens"])
    );
    assert_eq!(listed(&server, "probe"), "1");
}

#[test]
fn a_request_can_be_saved_wherever_it_ends_around_a_batch_edge() {
    let cases: Vec<_> = [1, 2, 511, 512, 513]
        .into_iter()
        .flat_map(|length| [0, 1, 2, 3].map(|end| (length, end)))
        .collect();
    on_every_kind(|stage| {
        for (case, &(length, end)) in cases.iter().enumerate() {
            let (rid, prompt) = (
                format!("r{case}"),
                (0..length).map(|n| 10 + (case + n) % 200).collect::<Vec<_>>(),
            );
            match end {
                3 => stage.post("/v1/embeddings", json!({"rid": rid, "input": prompt})),
                _ => stage.post(
                    "/v1/completions",
                    json!({"rid": rid, "prompt": prompt, "max_tokens": end, "seed": 1}),
                ),
            }
            .ok();
            stage.post("/save_snapshot", json!({"rid": rid})).ok();
        }
        stage.crash();
        let extend = |case| {
            restore(stage, json!({"rid": format!("r{case}"), "continuation_ids": [50, 51, 52]}))
        };
        let replies = (0..cases.len())
            .map(extend)
            .inspect(|(reply, _)| assert_eq!(reply["reuse"]["computed_tokens"], 4));
        replies.map(|(_, output)| output).collect()
    });
}

#[test]
fn a_restore_with_no_new_input_goes_on_as_the_reply_would_have() {
    for model in Model::KINDS {
        let mut server = Server::start(model);
        let request = |rid, max_tokens| {
            json!({"rid": rid, "text": filler(1, 200), "reuse": "off",
                   "sampling_params": {"temperature": 0, "ignore_eos": true, "max_new_tokens": max_tokens}})
        };
        let unbroken = server.post("/generate", request("whole", 11)).ok();
        server.post("/generate", request("half", 3)).ok();
        server.post("/save_snapshot", json!({"rid": "half"})).ok();
        server.kill9();
        server.restart();
        let (rest, _) = restore(&server, json!({"rid": "half"}));
        assert_eq!(
            rest["output_ids"].as_array().unwrap()[..],
            unbroken["output_ids"].as_array().unwrap()[3..]
        );
    }
}

#[test]
fn ten_turns_are_exact_whether_they_end_by_token_length_or_stop_string() {
    on_every_kind(|stage| {
        let (mut chat, mut outputs) = (Dialogue::named("ten"), Vec::new());
        let end_of_turn = &stage
            .post("/tokenize", json!({"prompt": "<|im_end|>", "add_special_tokens": false}))
            .ok()["tokens"][0];
        for turn in 0..10 {
            let ending = match turn % 3 {
                0 => json!({"max_tokens": 400, "logit_bias": {end_of_turn.to_string(): 4}}),
                1 => json!({"max_tokens": 5, "ignore_eos": true}),
                _ => json!({"max_tokens": 400, "ignore_eos": true, "stop": ["e", "a", "t"]}),
            };
            let settings = with(json!({"temperature": 1, "seed": turn}), ending);
            let reply = chat.say_with(stage, format!("Question {turn}"), settings);
            assert_eq!(
                reply.output()["finish_reason"],
                if turn % 3 == 1 { "length" } else { "stop" }
            );
            outputs.push(reply.output());
            if turn > 0 {
                assert_eq!(
                    reply.reply["reuse"]["miss_reason"],
                    Value::Null,
                    "{}",
                    reply.reply["reuse"]
                );
                assert!(reply.count("computed_tokens") < 40, "{}", reply.reply["reuse"]);
            }
            chat.save(stage);
            stage.crash();
        }
        outputs
    });
}

#[test]
fn a_stop_string_that_begins_inside_a_token_is_no_part_of_the_state() {
    for model in EVERY_KIND {
        let server = Server::start(model);
        let request = json!({"prompt": filler(2, 90), "max_tokens": 60, "seed": 3, "ignore_eos": true, "logprobs": 0});
        let free =
            server.post("/v1/completions", with(request.clone(), json!({"store": false}))).ok();
        let pieces = free["choices"][0]["logprobs"]["tokens"].as_array().unwrap();
        let mut pieces: Vec<&str> = pieces.iter().map(|piece| piece.as_str().unwrap()).collect();
        pieces.retain(|piece| !piece.starts_with("<|"));
        let split =
            (3..pieces.len() - 2).find(|&i| pieces[i].len() > 1 && pieces[i].is_ascii()).unwrap();
        let stop = [&pieces[split][1..], pieces[split + 1], pieces[split + 2]].concat();
        let kept = pieces[..split].concat() + &pieces[split][..1];

        let cut = server
            .post("/v1/completions", with(request, json!({"conversation_id": "c", "stop": stop})))
            .ok();
        assert_eq!(cut["choices"][0]["text"], kept);
        let ids = &server.post("/get_snapshot_info", json!({"conversation_id": "c"})).ok()["metadata"]
            ["fill_ids"];
        let text = server.post("/detokenize", json!({"tokens": ids})).ok();
        assert_eq!(text["text"], filler(2, 90) + &kept);

        // The stored bytes are of those tokens and no more: a cold start agrees.
        server.post("/flush_cache", json!({})).ok();
        let (resumed, _) = restore(&server, json!({"conversation_id": "c"}));
        let cold = json!({"prompt": ids, "max_tokens": 1, "temperature": 0, "logprobs": 0, "reuse": "off"});
        let cold = &server.post("/v1/completions", cold).ok()["choices"][0]["logprobs"]["token_logprobs"]
            [0];
        assert_eq!(cold, &resumed["logprobs"]["content"][0]["logprob"], "{model:?}");
    }
}

#[test]
fn the_tier_the_slot_and_the_neighbours_change_nothing() {
    for model in EVERY_KIND {
        let server = Launch::new(model).set("--max-running-requests", "3").start();
        let mut chat = Dialogue::named("c");
        chat.say(&server, filler(3, 700));
        let next = |source| {
            chat.clone()
                .say_with(&server, "And?", json!({"store": false}))
                .reused()
                .from(source)
                .output()
        };
        let warm = next(if model == OPAQUE { "ram" } else { "resident" });
        for other in 0..4 {
            Dialogue::named(format!("other{other}"))
                .say(&server, filler(10 + other, 300 * other + 100));
        }
        assert_eq!(next("ram"), warm, "{model:?}");
        server.post("/flush_cache", json!({})).ok();
        assert_eq!(next("disk"), warm, "{model:?}");
    }
}

#[test]
fn a_state_that_is_stored_whole_keeps_to_its_slot_count_and_is_not_imported() {
    let mut server = Server::start(OPAQUE);
    assert!(server.log().contains("every turn stores all of it"));
    let (mut chat, named) = (Dialogue::named("c"), json!({"conversation_id": "c"}));
    chat.say(&server, filler(1, 300));
    chat.save(&server);
    let file = server.post("/export_snapshot", named.clone()).bytes;
    let import = server.request(reqwest::Method::POST, "/import_snapshot?conversation_id=copy");
    assert!(Reply::of(import.body(file)).error(501, "unsupported").contains("cannot be validated"));

    server.launch = server.launch.clone().set("--max-running-requests", "2");
    server.restart();
    let refusal = server.post("/restore_snapshot", named.clone()).error(409, "incompatible");
    assert!(refusal.contains("slots=4") && refusal.contains("slots=2"), "{refusal}");
    server.post("/restore_snapshot", with(named, json!({"rebuild": true}))).ok();
    chat.say(&server, "More").reused();
}
