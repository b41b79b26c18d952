//! The same tokens give the same bits, however they were reached and whatever else is running.

use std::thread::scope;

use llama_cpp_sys_2 as ffi;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::mixed::{every_type, mix};
use super::quantised::{as_gguf, quantise};
use crate::support::{Client, Launch, Model, Server, Value, json, user, with};

const STEPS: usize = 5;
const WEIGHTS: [(ffi::llama_ftype, ffi::ggml_type); 8] = [
    (ffi::LLAMA_FTYPE_MOSTLY_F16, ffi::GGML_TYPE_F16),
    (ffi::LLAMA_FTYPE_MOSTLY_BF16, ffi::GGML_TYPE_BF16),
    (ffi::LLAMA_FTYPE_ALL_F32, ffi::GGML_TYPE_F32),
    (ffi::LLAMA_FTYPE_MOSTLY_Q8_0, ffi::GGML_TYPE_Q8_0),
    (ffi::LLAMA_FTYPE_MOSTLY_Q4_0, ffi::GGML_TYPE_Q4_0),
    (ffi::LLAMA_FTYPE_MOSTLY_Q4_K_M, ffi::GGML_TYPE_Q4_K),
    (ffi::LLAMA_FTYPE_MOSTLY_Q5_K_M, ffi::GGML_TYPE_Q5_K),
    (ffi::LLAMA_FTYPE_MOSTLY_Q6_K, ffi::GGML_TYPE_Q6_K),
];

/// A prompt, and how it goes on from nothing, alone, on one thread.
struct Story {
    prompt: Vec<Value>,
    reply: Value,
}

fn generate(server: &Client, prompt: &[Value], count: usize, extra: Value) -> Value {
    let sampling = json!({"temperature": 0, "ignore_eos": true, "max_new_tokens": count});
    let request = json!({
        "input_ids": prompt, "sampling_params": sampling, "return_logprob": true, "top_logprobs_num": 3,
    });
    server.post("/generate", with(request, extra)).ok()
}

fn unstored() -> Value {
    json!({"reuse": "off", "store": false})
}

fn steps(reply: &Value) -> &[Value] {
    reply["meta_info"]["output_top_logprobs"].as_array().unwrap()
}

impl Story {
    fn new(plain: &Client, length: usize, random: &mut TestRng) -> Self {
        let prompt: Vec<_> = (0..length).map(|_| json!(random.random_range(20..200))).collect();
        let reply = generate(plain, &prompt, STEPS, unstored());
        assert!(steps(&reply).len() == STEPS && steps(&reply)[0][2][0].is_f64(), "{reply}");
        Self { prompt, reply }
    }

    /// Sends the first `decoded` tokens of the reply with the prompt, and expects the others.
    #[track_caller]
    fn check(&self, server: &Client, decoded: usize, extra: Value, what: &str) -> Value {
        let (given, rest) = self.reply["output_ids"].as_array().unwrap().split_at(decoded);
        let mut reply = generate(server, &[&self.prompt, given].concat(), rest.len(), extra);
        assert_eq!(steps(&reply), &steps(&self.reply)[decoded..], "{what}");
        assert_eq!(reply["output_ids"].as_array().unwrap(), rest, "{what}");
        reply["reuse"].take()
    }
}

pub fn every_way_agrees(
    launch: impl Fn() -> Launch,
    threads: usize,
    random: &mut TestRng,
    what: &str,
) {
    let launch = || launch().set("--max-running-requests", "3");
    let plain = launch().start();
    assert_eq!(plain.get("/server_info").ok()["batch_variance_cause"], Value::Null, "{what}");
    // The first may cross the edge of a pass, the second that of a block of keys and of a window.
    let stories = [40..600, 130..200, 20..60].map(|lengths| {
        let length = random.random_range(lengths);
        Story::new(&plain, length, random)
    });
    // Threads that spin would starve each other where there are fewer cores.
    let other = launch().set("--threads", threads.to_string()).env("OMP_WAIT_POLICY", "passive");
    let other = if random.random() { other.args(["--enable-memory-saver"]) } else { other }.start();

    scope(|together| {
        for story in &stories {
            let (decoded, other) = (random.random_range(1..STEPS), &other);
            together
                .spawn(move || story.check(other, decoded, unstored(), &format!("{what}, cold")));
        }
    });

    let mut neighbours = Vec::new();
    let first = random.random_range(0..3);
    for (index, tier) in ["disk", "ram", "resident"].into_iter().enumerate() {
        let (story, named) = (&stories[(first + index) % 3], json!({"conversation_id": tier}));
        let length = story.prompt.len();
        let cut = if random.random() { length - 1 } else { random.random_range(2..length) };
        generate(&other, &story.prompt[..cut], 0, named.clone());
        match tier {
            "disk" => {
                other.post("/flush_cache", json!({})).ok();
                neighbours.extend((0..2).map(|_| neighbour(&other)));
            }
            // The neighbours leave one slot, which this takes.
            "ram" => drop(generate(&other, &[json!(7)], 1, unstored())),
            _ => {}
        }
        let what = format!("{what}, {cut} of {length} tokens from {tier}");
        let reuse = story.check(&other, 0, named.clone(), &what);
        assert_eq!(reuse["reused_tokens"], cut - 1, "{what}");
        assert!(tier == "resident" || reuse["source"] == tier, "{what}: {reuse}");
        story.check(&other, 0, named.clone(), &format!("{what}, regenerated"));
        story.check(&other, STEPS - 1, named, &format!("{what}, after its own reply"));
    }
}

/// Shares every pass until it is dropped.
fn neighbour(server: &Client) -> impl Sized + use<> {
    let request = json!({"messages": [user("Go")], "ignore_eos": true, "max_tokens": 8000});
    let mut events = server.stream("/v1/chat/completions", with(request, unstored()));
    assert!(events.next().is_some());
    events
}

fn on_every_type_of_weights(name: &'static str) {
    let (folder, original) = as_gguf(Model::Generated(name));
    let seed = blake3::hash(name.as_bytes());
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, seed.as_bytes());
    for (index, (ftype, kind)) in WEIGHTS.into_iter().enumerate() {
        let file = folder.path(&format!("{kind}.gguf"));
        assert_eq!(quantise(&original, &file, ftype), kind);
        let cache = ["f16", "q8_0", "f16", "f32"][random.random_range(0..4)];
        let launch = || Launch::model_path(&file).set("--kv-cache-dtype", cache);
        let threads = 1 + (index + name.len()) % 3;
        let what = format!("weights of type {kind}, a {cache} cache, {threads} threads");
        every_way_agrees(launch, threads, &mut random, &what);
    }
}

#[test]
fn attention_gives_the_same_bits_every_way() {
    on_every_type_of_weights("wide");
}

#[test]
fn mamba2_gives_the_same_bits_every_way() {
    on_every_type_of_weights("wide-mamba2");
}

#[test]
fn a_hybrid_gives_the_same_bits_every_way() {
    on_every_type_of_weights("wide-hybrid");
}

#[test]
fn a_sliding_window_gives_the_same_bits_every_way() {
    on_every_type_of_weights("wide-window.gguf");
}

#[test]
fn experts_give_the_same_bits_every_way() {
    on_every_type_of_weights("wide-experts");
}

#[test]
fn every_type_in_mixed_and_split_files_gives_the_same_bits_every_way() {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]);
    let mut left = every_type();
    for (index, name) in ["wide", "wide-experts", "wide-hybrid"].into_iter().cycle().enumerate() {
        let (folder, original) = as_gguf(Model::Generated(name));
        let what = format!("{name}, with the last of the types {left:?}");
        let file = mix(&original, &folder.path("mixed"), || left.pop());
        every_way_agrees(|| Launch::model_path(&file), 2 + index % 2, &mut random, &what);
        if left.is_empty() {
            break;
        }
    }
}

#[test]
fn the_start_and_server_info_say_which_promise_holds() {
    let promise = |server: Server| {
        let info = server.get("/server_info").ok();
        (json!([info["batch_invariant"], info["batch_variance_cause"]]), server.log())
    };
    let (said, log) = promise(Server::start(Model::Llama));
    assert_eq!(said, json!([true, null]));
    assert!(log.contains("batch-invariant: the same tokens give the same bits"), "{log}");

    let (said, log) = promise(Server::start(Model::Architecture("narrow-heads")));
    assert_eq!(said, json!([false, "attention of an unusual shape"]));
    assert!(log.contains("not batch-invariant, because of attention of an unusual shape"), "{log}");
}
