//! Replies are guessed ahead, and no guess changes a bit of a reply or of what is stored.

use std::thread::scope;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

/// Of a reply, the tokens that were drafted, and those that were accepted.
fn drafts(reply: &Value) -> [u64; 2] {
    ["draft_n", "draft_n_accepted"].map(|name| reply["timings"][name].as_u64().unwrap())
}

fn text(reply: &Value) -> &str {
    reply["choices"][0]["message"]["content"].as_str().unwrap_or_default()
}

fn prediction(text: &str) -> Value {
    json!({"prediction": {"type": "content", "content": text}})
}

/// What a request is drafted from, beside its own tokens.
#[derive(Clone, Debug)]
enum Source {
    Nothing,
    /// Its reply, in which every so many characters are wrong on purpose.
    Prediction(usize),
    /// The stored reply to the same prompt, whose tokens are right until the penalty tells.
    Sibling,
}

#[derive(Clone, Debug)]
struct Case {
    prompt_length: usize,
    max_tokens: u32,
    /// Greedy without one.
    seed: Option<u32>,
    penalty: f32,
    has_schema: bool,
    /// Where in the reply that it would otherwise get a stop string is taken from, in hundredths.
    stop: Option<usize>,
    source: Source,
}

fn case() -> impl Strategy<Value = Case> {
    let source = prop_oneof![
        1 => Just(Source::Nothing),
        3 => (8..60usize).prop_map(Source::Prediction),
        3 => Just(Source::Sibling),
    ];
    let sampling = (prop::option::of(any::<u32>()), prop::sample::select(&[0.0, 0.3][..]));
    let endings = (prop::bool::weighted(0.3), prop::option::weighted(0.4, 30..90usize));
    (10..300usize, 2..150u32, sampling, endings, source).prop_map(
        |(prompt_length, max_tokens, (seed, penalty), (has_schema, stop), source)| Case {
            prompt_length,
            max_tokens,
            seed,
            penalty,
            has_schema,
            stop,
            source,
        },
    )
}

/// A request, and what it gives without drafts.
struct Expected {
    request: Value,
    source: Source,
    reply: Value,
    state: String,
}

impl Expected {
    fn of(case: &Case, topic: usize, plain: &Client) -> Self {
        let record = json!({
            "type": "object", "required": ["the_first_of_them", "count"], "additionalProperties": false,
            "properties": {"the_first_of_them": {"enum": ["north", "south"]}, "count": {"type": "boolean"}},
        });
        let schema = json!({"type": "array", "items": record, "minItems": 3});
        let mut request = json!({
            "conversation_id": topic.to_string(), "messages": [user(filler(topic, case.prompt_length))],
            "max_tokens": case.max_tokens, "ignore_eos": !case.has_schema,
            "temperature": u8::from(case.seed.is_some()), "seed": case.seed,
            "frequency_penalty": case.penalty, "json_schema": case.has_schema.then_some(schema),
            "logprobs": true, "top_logprobs": 2,
        });
        if let Some(hundredths) = case.stop {
            let whole = plain.chat(with(request.clone(), json!({"store": false})));
            let rest = text(&whole).chars().skip(text(&whole).len() * hundredths / 100);
            request["stop"] = String::from_iter(rest.take(5)).into();
        }
        let reply = plain.chat(request.clone());
        assert_eq!(drafts(&reply), [0, 0]);
        let state = computed_state(plain, &topic.to_string());
        Self { request, source: case.source.clone(), reply, state }
    }

    fn check(&self, drafting: &Client) -> [u64; 2] {
        let mut request = self.request.clone();
        match self.source {
            Source::Nothing => {}
            Source::Prediction(period) => {
                let spoil = |(at, right)| if (at + 1) % period == 0 { '~' } else { right };
                let spoilt = String::from_iter(text(&self.reply).chars().enumerate().map(spoil));
                request = with(request, prediction(&spoilt));
            }
            Source::Sibling => {
                let other = json!({"presence_penalty": 0.05, "stop": null, "max_tokens": 170});
                drafting.chat(with(request.clone(), other));
            }
        }
        let reply = drafting.chat(request.clone());
        assert_eq!(reply["choices"], self.reply["choices"], "{request}");
        let conversation = request["conversation_id"].as_str().unwrap();
        assert_eq!(computed_state(drafting, conversation), self.state, "{request}");
        drafts(&reply)
    }
}

/// Twelve requests alone, and twelve in groups of four.
fn no_draft_changes_a_bit(model: Model) {
    let launch = || Launch::new(model).set("--context-length", "1024");
    let plain = launch().args(["--no-speculation"]).start();
    assert_eq!(plain.get("/server_info").ok()["worker_speculation"], false);
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(32), ..ProptestConfig::default() };
    let mut runner = TestRunner::new(config);
    let cases = (0..24).map(|topic| (topic, case().new_tree(&mut runner).unwrap().current()));
    let expected = Vec::from_iter(cases.map(|(topic, case)| Expected::of(&case, topic, &plain)));

    for (half, together) in expected.chunks(12).zip([1, 4]) {
        let mut counts = Vec::new();
        // How much is drafted follows the clock, so a busy machine may need several rounds.
        wait_for("enough right and wrong drafts", || {
            let server = launch().start();
            let drafting: &Client = &server;
            for group in half.chunks(together) {
                scope(|threads| {
                    let all = group.iter().map(|it| threads.spawn(|| it.check(drafting)));
                    counts.extend(Vec::from_iter(all).into_iter().map(|it| it.join().unwrap()));
                });
            }
            let [drafted, accepted] = [0, 1].map(|at| counts.iter().map(|it| it[at]).sum::<u64>());
            (accepted > 20 && drafted > accepted + 20).then_some(())
        });
    }
}

#[test]
fn no_draft_changes_a_bit_with_attention() {
    no_draft_changes_a_bit(Model::Llama);
}

#[test]
fn no_draft_changes_a_bit_with_a_window() {
    no_draft_changes_a_bit(Model::SlidingWindow);
}

#[test]
fn no_draft_changes_a_bit_with_mamba2() {
    no_draft_changes_a_bit(Model::Mamba2);
    no_draft_changes_a_bit(Model::Hybrid);
}

#[test]
fn a_hybrid_drafts_with_every_type_of_cache() {
    for cache in ["f16", "f32", "q8_0"] {
        let server =
            Launch::new(Model::Architecture("lfm2")).set("--kv-cache-dtype", cache).start();
        assert_eq!(server.get("/server_info").ok()["worker_speculation"], true, "{cache}");
    }
}

#[test]
fn no_draft_changes_a_bit_with_delta_nets() {
    no_draft_changes_a_bit(Model::Architecture("qwen35"));
}

/// A reply that its prompt tells nothing about.
fn unguessable(extra: Value) -> Value {
    let request = json!({
        "messages": [user(filler(1, 200))], "max_tokens": 120, "ignore_eos": true,
        "temperature": 2, "seed": 7,
    });
    with(request, extra)
}

/// Whether most of such a reply's tokens came from drafts.
#[track_caller]
fn was_guessed(reply: &Value) -> bool {
    let [_, accepted] = drafts(reply);
    assert!(!(30..70).contains(&accepted), "{}", reply["timings"]);
    accepted >= 70
}

#[test]
fn a_stored_reply_is_guessed_after_a_restart_but_not_by_another_tenant_or_salt() {
    let mut server = Launch::new(Model::Llama).with_tenants().start();
    let first = server.tenants()[0].chat(unguessable(json!({"conversation_id": "c"})));
    assert!(!was_guessed(&first));
    server.restart();

    let [a, b] = server.tenants();
    for (client, extra, is_guessed) in [
        (&b, json!({}), false),
        (&a, json!({"cache_salt": "other", "conversation_id": "c"}), false),
        (&a, json!({"reuse": "off"}), false),
        (&a, json!({}), true),
    ] {
        let again = client.chat(unguessable(with(extra.clone(), json!({"store": false}))));
        assert_eq!(again["choices"], first["choices"]);
        assert_eq!(was_guessed(&again), is_guessed, "{extra}");
    }
}

#[test]
fn an_earlier_turn_that_is_answered_again_is_guessed_however_it_is_sent() {
    let server = Server::start(Model::Llama);
    let append = |text: &str, extra: Value| {
        let turn = json!({"conversation_id": "c", "history": "append", "messages": [user(text)]});
        server.chat(unguessable(with(turn, extra)))
    };
    let opening = append("One", json!({"history": "full", "seed": 1}));
    assert!(!was_guessed(&append("Two", json!({}))));
    append("Three", json!({"seed": 3}));

    let after_opening = json!({"snapshot_id": "c-t1", "store": false});
    assert!(was_guessed(&append("Two", after_opening.clone())));
    assert!(!was_guessed(&append("Two", with(after_opening, json!({"cache_salt": "other"})))));
    let messages = json!([user("One"), opening["choices"][0]["message"], user("Two")]);
    assert!(was_guessed(&server.chat(unguessable(json!({"messages": messages})))));
}

#[test]
fn a_prediction_is_drafted_counted_and_checked() {
    let server = Launch::new(Model::SmolLm2).set("--context-length", "256").start();
    let request = json!({
        "messages": [user("Why is the sea salty?")], "max_tokens": 40, "temperature": 0, "store": false,
    });
    let first = server.chat(request.clone());
    let parts = json!({"type": "content", "content": [{"type": "text", "text": text(&first)}]});
    let predicted = server.chat(with(request.clone(), json!({"prediction": parts})));
    assert_eq!(predicted["choices"], first["choices"]);
    let [without, given] = [&first, &predicted].map(drafts);
    assert!(without[1] < 20 && given[1] > 25, "{without:?} {given:?}");

    let metrics = server.get("/metrics").text();
    for (at, name) in ["drafted_tokens", "accepted_draft_tokens"].into_iter().enumerate() {
        let line = format!("snapserve_{name}_total {}\n", without[at] + given[at]);
        assert!(metrics.contains(&line), "{line}");
    }

    for (bad, named) in [
        (prediction(&"x".repeat((1 << 20) + 1)), "prediction.content"),
        (json!({"prediction": {"type": "diff", "content": "x"}}), "prediction.type"),
        (json!({"prediction": {"content": [{"type": "image_url"}]}}), "prediction.content[0]"),
    ] {
        let refusal = server.post(CHAT, with(request.clone(), bad));
        assert!(refusal.status >= 400 && refusal.text().contains(named), "{}", refusal.text());
    }
    let longer_than_the_context = with(request, prediction(&filler(1, 5000)));
    assert_eq!(server.chat(longer_than_the_context)["choices"], first["choices"]);
}

#[test]
fn what_a_schema_forces_is_drafted() {
    let server = Launch::new(Model::SmolLm2).set("--context-length", "256").start();
    let name = "number of people who live in the largest city of the whole country today";
    let schema =
        json!({"type": "object", "properties": {name: {"type": "boolean"}}, "required": [name]});
    let request = json!({"messages": [user("Hi")], "temperature": 0, "max_tokens": 30, "json_schema": schema});
    let reply = server.chat(request);
    assert!(drafts(&reply)[1] >= 8, "{reply}");
}

#[test]
fn a_reply_may_end_long_before_what_its_schema_forces() {
    let server = Server::start(Model::Llama);
    let schema = json!({"type": "string", "pattern": "^(a{1000}){100}$"});
    let reply =
        server.chat(json!({"messages": [user("Hi")], "max_tokens": 24, "json_schema": schema}));
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
}

#[test]
fn a_reply_counts_only_its_own_drafts_beside_one_that_is_guessed() {
    let server = Server::start(Model::Llama);
    let long = |topic| json!({"messages": [user(filler(topic, 200))], "max_tokens": 4000});
    server.chat(unguessable(long(2)));
    let mut rerun = server.stream(CHAT, unguessable(long(2)));
    rerun.nth(2);
    let beside = server.chat(unguessable(json!({"reuse": "off"})));
    assert!(drafts(&beside)[0] < 120, "{}", beside["timings"]);
    assert!(drafts(&rerun.last().unwrap())[1] > 2000);
}
