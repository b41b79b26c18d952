//! What one tenant has left in a slot reaches no other, and NaN goes no further than its request.

use std::fs;
use std::path::Path;
use std::thread::scope;

use llama_cpp_sys_2 as ffi;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use reqwest::Method;

use super::OPAQUE;
use crate::models::quantised::{as_gguf, quantise, tensor_place};
use crate::support::*;

const COMPLETIONS: &str = "/v1/completions";
/// Its embedding is made infinite. It is a control character, which these models do not sample.
const POISON: u32 = 200;
const INFINITE_HALF: [u8; 2] = 0x7c00_u16.to_le_bytes();

/// Serves a copy of a GGUF file in which `POISON` is.
fn poisonous(file: &Path) -> Launch {
    let (start, row_bytes) = tensor_place(file, c"token_embd.weight");
    let mut bytes = fs::read(file).unwrap();
    // A quantised row starts with a scale in half precision.
    bytes[start + POISON as usize * row_bytes..][..2].copy_from_slice(&INFINITE_HALF);
    let launch = Launch::model_path(file).set("--context-length", "2048").with_tenants();
    let copy = launch.path("poisonous.gguf");
    fs::write(&copy, bytes).unwrap();
    launch.set("--model-path", copy)
}

fn tokens(topic: usize, length: usize) -> Vec<u32> {
    (0..length).map(|at| 20 + ((at * at + topic * 31 + at) % 90) as u32).collect()
}

#[derive(Clone, Copy, Debug)]
enum Goal {
    Ingest,
    Generate,
    Embed,
}

/// One request of the other tenant.
#[derive(Clone, Debug)]
struct Traffic {
    length: usize,
    /// Where `POISON` is, in hundredths of the prompt.
    poison: Option<usize>,
    goal: Goal,
    is_stored: bool,
}

impl Traffic {
    fn send(&self, client: &Client, topic: usize) {
        let mut prompt = tokens(topic, self.length);
        if let Some(hundredths) = self.poison {
            // No request evaluates the last token of a prompt that it only ingests.
            prompt[(self.length - 1) * hundredths / 100] = POISON;
        }
        let request = json!({"store": self.is_stored, "logit_bias": {POISON.to_string(): -100}});
        let reply = match self.goal {
            Goal::Embed => client.post("/v1/embeddings", with(request, json!({"input": prompt}))),
            Goal::Ingest => {
                client.post(COMPLETIONS, with(request, json!({"prompt": prompt, "max_tokens": 0})))
            }
            Goal::Generate => {
                client.post(COMPLETIONS, with(request, json!({"prompt": prompt, "max_tokens": 3})))
            }
        };
        if self.poison.is_some() {
            assert!(reply.error(500, "internal").contains("NaN or infinity"));
        } else {
            reply.ok();
        }
    }
}

/// A cold turn's reply, and its state.
fn cold_turn(client: &Client, length: usize) -> Value {
    let request = json!({
        "conversation_id": "c", "prompt": tokens(99, length), "reuse": "off",
        "max_tokens": 1, "temperature": 0, "logprobs": 3,
    });
    let reply = client.post(COMPLETIONS, request).ok();
    json!([reply["choices"], computed_state(client, "c")])
}

fn no_traffic_changes_a_state(launch: Launch) {
    let goal = prop_oneof![Just(Goal::Ingest), Just(Goal::Generate), Just(Goal::Embed)];
    let traffic = (2..300usize, prop::option::of(0..100usize), goal, any::<bool>())
        .prop_map(|(length, poison, goal, is_stored)| Traffic { length, poison, goal, is_stored });
    // A state of one token still has the zeros that it started from.
    let length = prop_oneof![Just(1usize), 2..150usize];
    let story = (prop::collection::vec(traffic, 1..5), any::<bool>(), length);

    let quiet = launch.clone().set("--snapshot-dir", launch.path("quiet")).start();
    let busy = launch.set("--max-running-requests", "2").start();
    let [a, b] = busy.tenants();
    let config = ProptestConfig {
        cases: 12,
        max_shrink_iters: 0,
        rng_seed: RngSeed::Fixed(26),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&story, |(all_traffic, is_at_once, length)| {
        // The slots' pages are given back, and so read as zeros.
        quiet.admin().post("/flush_cache", json!({})).ok();
        let expected = cold_turn(&quiet.tenants()[0], length);
        scope(|threads| {
            for (topic, traffic) in all_traffic.iter().enumerate() {
                let b = &b;
                let request = threads.spawn(move || traffic.send(b, topic));
                if !is_at_once {
                    request.join().unwrap();
                }
            }
        });
        for _each_slot in 0..2 {
            prop_assert_eq!(&cold_turn(&a, length), &expected);
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(busy.get("/metrics").text().contains("worker_restarts_total 0"));
}

fn on_both_kinds_of_cache(model: Model) {
    let (_folder, file) = as_gguf(model);
    for simulates in [false, true] {
        no_traffic_changes_a_state(poisonous(&file).simulating_gpu(simulates));
    }
}

#[test]
fn attention_states_are_the_same_after_any_other_tenants_traffic() {
    on_both_kinds_of_cache(Model::Llama);
}

#[test]
fn hybrid_states_are_the_same_after_any_other_tenants_traffic() {
    on_both_kinds_of_cache(Model::Hybrid);
}

#[test]
fn mamba2_states_are_the_same_after_any_other_tenants_traffic() {
    on_both_kinds_of_cache(Model::Mamba2);
}

#[test]
fn windowed_states_are_the_same_after_any_other_tenants_traffic() {
    on_both_kinds_of_cache(Model::SlidingWindow);
}

#[test]
fn quantised_weights_and_caches_do_not_hide_a_nan() {
    let (folder, original) = as_gguf(Model::Generated("wide-experts"));
    let file = folder.path("quantised.gguf");
    quantise(&original, &file, ffi::LLAMA_FTYPE_MOSTLY_Q8_0);
    no_traffic_changes_a_state(poisonous(&file).set("--kv-cache-dtype", "q8_0"));
}

#[test]
fn the_engines_own_attention_meets_no_other_tenants_nan() {
    on_both_kinds_of_cache(Model::Architecture("narrow-heads"));
}

#[test]
fn a_state_that_is_stored_whole_leaves_no_nan_in_its_slot_either() {
    let file = Model::Architecture("narrow-opaque").path();
    let server = poisonous(file.as_ref()).set("--max-running-requests", "1").start();
    assert!(server.log().contains("every turn stores all of it"));
    let [a, b] = server.tenants();
    let expected = cold_turn(&a, 100);
    Traffic { length: 250, poison: Some(0), goal: Goal::Ingest, is_stored: false }.send(&b, 1);
    assert_eq!(cold_turn(&a, 100), expected);
}

#[test]
fn a_poisoned_turn_leaves_nothing_behind_and_a_reply_beside_it_goes_on() {
    for model in [Model::Hybrid, OPAQUE] {
        let (_folder, file) = as_gguf(model);
        let mut server = poisonous(&file).start();
        let [a, b] = server.tenants();
        let long = json!({
            "prompt": tokens(1, 20), "max_tokens": 1500, "ignore_eos": true, "seed": 1, "store": false,
            "logit_bias": {POISON.to_string(): -100},
        });
        let alone = a.post(COMPLETIONS, long.clone()).ok();
        let turn = |prompt: Vec<u32>| {
            b.post(COMPLETIONS, json!({"conversation_id": "c", "prompt": prompt, "max_tokens": 0}))
        };
        turn(tokens(2, 40)).ok();

        let mut stream = a.stream(COMPLETIONS, long).peekable();
        stream.peek();
        turn([tokens(2, 40), vec![POISON, 30]].concat()).error(500, "internal");

        let text =
            |reply: Value| reply["choices"][0]["text"].as_str().unwrap_or_default().to_owned();
        assert_eq!(stream.map(text).collect::<String>(), text(alone), "{model:?}");
        server.restart();
        let [_, b] = server.tenants();
        assert_eq!(listed(&b, "c"), "1");
        restore(&b, json!({"conversation_id": "c"}));
    }
}

#[test]
fn a_wrong_draft_that_gives_nan_changes_neither_its_reply_nor_the_next() {
    for model in [Model::Llama, Model::SlidingWindow, Model::Hybrid] {
        let (_folder, file) = as_gguf(model);
        let server = poisonous(&file).set("--max-running-requests", "1").start();
        let [a, b] = server.tenants();
        let next = cold_turn(&b, 41);
        let mut request = json!({
            "conversation_id": "c", "messages": [user(filler(1, 30))], "reuse": "off",
            "max_tokens": 40, "ignore_eos": true, "seed": 1, "logprobs": true,
            "logit_bias": {POISON.to_string(): -100},
        });
        let whole = a.chat(request.clone());
        let token = |at: usize| whole["choices"][0]["logprobs"]["content"][at]["token"].as_str();
        let [first, second] = [0, 1].map(|at| token(at).unwrap());
        // The reply ends before it could write over the draft's rows.
        request["stop"] = format!("{}{second}", &first[first.len() - 1..]).into();
        let expected = (a.chat(request.clone())["choices"].take(), computed_state(&a, "c"));

        let poison = a.post("/detokenize", json!({"tokens": [POISON]})).ok()["text"].take();
        let content = [first, &poison.as_str().unwrap().repeat(9)].concat();
        let mut reply = a.chat(with(request, json!({"prediction": {"content": content}})));
        assert!(reply["timings"]["draft_n"].as_u64().unwrap() > 1, "{reply}");
        assert_eq!((reply["choices"].take(), computed_state(&a, "c")), expected, "{model:?}");
        assert_eq!(cold_turn(&b, 41), next, "{model:?}");
    }
}

/// 0.2.0 made the file on the same model: it evaluated `POISON`, and then these tokens in that slot.
#[test]
fn a_stored_state_that_holds_nan_counts_as_damaged() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let server = poisonous(&fixtures.join("format-1/model.gguf")).start();
    let [a, _] = server.tenants();
    let file = fs::read(fixtures.join("poisoned.export")).unwrap();
    for conversation in ["restored", "sent-again"] {
        let path = format!("/import_snapshot?conversation_id={conversation}");
        Reply::of(a.request(Method::POST, &path).body(file.clone())).ok();
    }

    let named = json!({"conversation_id": "restored"});
    let refusal = a.post("/restore_snapshot", named.clone()).error(500, "corrupt");
    assert!(refusal.contains("NaN or infinity"), "{refusal}");

    let whole =
        json!({"prompt": Vec::from_iter(40..50), "max_tokens": 2, "temperature": 0, "logprobs": 1});
    let again =
        a.post(COMPLETIONS, with(whole.clone(), json!({"conversation_id": "sent-again"}))).ok();
    assert_eq!(again["reuse"]["miss_reason"], "damaged");
    assert_eq!(
        again["choices"],
        a.post(COMPLETIONS, with(whole, json!({"reuse": "off"}))).ok()["choices"]
    );

    let rebuilt = a.post("/restore_snapshot", with(named, json!({"rebuild": true}))).ok();
    assert_eq!(rebuilt["reuse"]["miss_reason"], "rebuilt");
}
