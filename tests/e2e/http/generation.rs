//! Completions, embeddings and tokens, in OpenAI's shapes and SGLang's.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::process::{Signal, kill_process};

use super::{CHAT, hello, joined, list, with};
use crate::support::{Model, Server, Value, json, user, wait_for};

/// Starts cold, so that a repeat rounds exactly as the first run did.
fn story(fields: Value) -> Value {
    with(
        &hello(
            json!({"max_tokens": 24, "temperature": 1, "seed": 7, "ignore_eos": true, "reuse": "off"}),
        ),
        fields,
    )
}

fn content(reply: &Value) -> &str {
    reply["choices"][0]["message"]["content"].as_str().unwrap()
}

fn gathered(chunks: &[Value], pointer: &str) -> Value {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)).flat_map(list).cloned().collect()
}

fn floats(vector: &Value) -> Vec<f32> {
    list(vector).iter().map(|value| value.as_f64().unwrap() as f32).collect()
}

#[test]
fn a_streamed_chat_is_the_whole_one_in_pieces_even_with_broken_characters() {
    let server = Server::start(Model::Babbler);
    let request = story(json!({"max_tokens": 80, "logprobs": true, "top_logprobs": 2, "rid": "r"}));
    let whole = server.chat(request.clone());

    let mut events =
        server.stream(CHAT, with(&request, json!({"stream_options": {"include_usage": true}})));
    let chunks: Vec<_> = events.by_ref().collect();

    assert!(events.done && chunks.len() > 80);
    assert!(
        chunks.iter().all(|chunk| chunk["id"] == "r" && chunk["object"] == "chat.completion.chunk")
    );
    assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), content(&whole));
    assert_eq!(
        gathered(&chunks, "/choices/0/logprobs/content"),
        whole["choices"][0]["logprobs"]["content"]
    );
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "length");
    let last = chunks.last().unwrap();
    assert_eq!(
        (&last["choices"], &last["usage"], &last["reuse"]),
        (&json!([]), &whole["usage"], &whole["reuse"])
    );

    let last = server.stream(CHAT, with(&request, json!({"conversation_id": "c"}))).last().unwrap();
    assert!(
        last.get("usage").is_none() && last["reuse"].is_object() && last["state_id"].is_string()
    );
    assert_eq!(last["turn_number"], 1);
}

#[test]
fn completions_and_generate_agree_with_each_other_and_with_their_streams() {
    let server = Server::start(Model::Llama);
    let openai =
        json!({"prompt": "Once", "seed": 3, "ignore_eos": true, "logprobs": 2, "reuse": "off"});
    let sglang = json!({
        "input_ids": server.post("/tokenize", json!({"prompt": "Once"})).ok()["tokens"],
        "sampling_params": {"max_new_tokens": 16, "sampling_seed": 3, "ignore_eos": true, "top_k": -1},
        "return_logprob": true, "top_logprobs_num": 2, "return_text_in_logprobs": true, "reuse": "off", "rid": "g",
    });

    let choice = server.post("/v1/completions", openai.clone()).ok()["choices"][0].take();
    let chunks: Vec<_> = server.stream("/v1/completions", openai).collect();
    assert_eq!(joined(&chunks, "/choices/0/text"), choice["text"]);
    for field in ["tokens", "token_logprobs", "top_logprobs", "text_offset"] {
        assert_eq!(
            gathered(&chunks, &format!("/choices/0/logprobs/{field}")),
            choice["logprobs"][field]
        );
    }

    let whole = server.post("/generate", sglang.clone()).ok();
    let meta = &whole["meta_info"];
    let column = |at: usize| {
        list(&meta["output_token_logprobs"]).iter().map(|row| row[at].clone()).collect::<Value>()
    };
    assert_eq!(whole["text"], choice["text"]);
    assert_eq!(column(0), choice["logprobs"]["token_logprobs"]);
    assert_eq!(
        (column(1), column(2)),
        (whole["output_ids"].clone(), choice["logprobs"]["tokens"].clone())
    );
    assert_eq!(list(&meta["output_top_logprobs"][15]).len(), 2);
    assert_eq!(
        (&meta["id"], &meta["finish_reason"]),
        (&json!("g"), &json!({"type": "length", "length": 16}))
    );

    let chunks: Vec<_> = server.stream("/generate", sglang).collect();
    assert_eq!(with(chunks.last().unwrap(), json!({"timings": whole["timings"]})), whole);
    assert_eq!(list(&chunks[7]["output_ids"]), &list(&whole["output_ids"])[..8]);
    assert!(whole["text"].as_str().unwrap().starts_with(chunks[7]["text"].as_str().unwrap()));
}

#[test]
fn a_seed_repeats_a_reply_and_its_absence_does_not() {
    let server = Server::start(Model::Llama);
    let reply = |seed: Value| content(&server.chat(story(json!({"seed": seed})))).to_owned();

    assert_eq!(reply(json!(u64::MAX)), reply(json!(u64::MAX)));
    assert_eq!(reply(json!(-5)), reply(json!("-5")));
    assert_ne!(reply(json!(1)), reply(json!(2)));
    assert_ne!(reply(Value::Null), reply(Value::Null));
}

#[test]
fn each_way_to_narrow_the_choice_to_one_token_gives_the_greedy_reply() {
    let server = Server::start(Model::Llama);
    let reply = |fields: Value| content(&server.chat(story(fields))).to_owned();
    let greedy = reply(json!({"temperature": 0}));

    assert_ne!(reply(json!({})), greedy);
    for narrow in [json!({"top_k": 1}), json!({"top_p": 0}), json!({"min_p": 1})] {
        assert_eq!(reply(narrow), greedy);
    }
    let x = &server.post("/tokenize", json!({"prompt": "x"})).ok()["tokens"][0];
    assert_eq!(
        reply(json!({"logit_bias": {x.to_string(): 100}, "max_completion_tokens": 3})),
        "xxx"
    );
}

#[test]
fn a_stop_string_ends_the_reply_and_never_reaches_a_stream() {
    let server = Server::start(Model::Llama);
    let full = content(&server.chat(story(json!({})))).to_owned();
    let stop: String = full.chars().skip(20).take(9).collect();
    let before = &full[..full.find(&stop).unwrap()];

    let cut = server.chat(story(json!({"stop": stop})));
    let chunks: Vec<_> =
        server.stream(CHAT, story(json!({"stop": ["never said", stop]}))).collect();

    assert_eq!((content(&cut), &cut["choices"][0]["finish_reason"]), (before, &json!("stop")));
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), before);
}

#[test]
fn logprobs_spell_the_reply_and_rank_the_alternatives() {
    let server = Server::start(Model::Llama);
    let reply = server.chat(story(json!({"temperature": 0, "logprobs": true, "top_logprobs": 5})));
    let steps = list(&reply["choices"][0]["logprobs"]["content"]);

    assert_eq!(steps.len(), 24);
    for step in steps {
        let top: Vec<_> = list(&step["top_logprobs"])
            .iter()
            .map(|entry| entry["logprob"].as_f64().unwrap())
            .collect();
        assert!(top.len() == 5 && top.is_sorted_by(|a, b| a >= b));
        assert!(top.iter().map(|logprob| logprob.exp()).sum::<f64>() <= 1.0001);
        assert_eq!(step["bytes"], json!(step["token"].as_str().unwrap().as_bytes()));
    }
    assert!(content(&reply).starts_with(steps[0]["token"].as_str().unwrap()));
    assert_eq!(steps[0]["logprob"], steps[0]["top_logprobs"][0]["logprob"]);
    assert!(server.chat(hello(json!({})))["choices"][0]["logprobs"].is_null());
}

#[test]
fn usage_counts_what_was_reused_and_zero_tokens_only_ingests() {
    let server = Server::start(Model::Llama);
    let request = hello(json!({"messages": [user("One two three. ".repeat(30))]}));
    let ingested = server.chat(with(&request, json!({"max_tokens": 0})));
    assert_eq!((content(&ingested), &ingested["usage"]["completion_tokens"]), ("", &json!(0)));

    let again = server.chat(request.clone());

    let tokens = server.post("/tokenize_chat", request).ok()["token_count"].as_u64().unwrap();
    assert_eq!(again["usage"]["prompt_tokens"], tokens);
    assert_eq!(
        again["usage"]["prompt_tokens_details"]["cached_tokens"],
        again["reuse"]["reused_tokens"]
    );
    assert!(again["reuse"]["reused_tokens"].as_u64().unwrap() > tokens / 2);
}

#[test]
fn several_prompts_give_what_each_would_alone() {
    let server = Server::start(Model::Llama);
    let greedy = json!({"temperature": 0, "max_tokens": 6, "reuse": "off"});
    let complete = |prompt: Value| {
        server.post("/v1/completions", with(&greedy, json!({"prompt": prompt}))).ok()
    };

    let both = complete(json!(["One two", "red"]));

    let (first, second) = (complete(json!("One two")), complete(json!(["red"])));
    assert_eq!(
        both["choices"],
        json!([first["choices"][0], with(&second["choices"][0], json!({"index": 1}))])
    );
    assert_eq!(both["reuse"]["computed_tokens"], both["usage"]["prompt_tokens"]);
    let batch = server.post(
        "/generate",
        json!({"text": ["One two", "red"], "sampling_params": greedy, "reuse": "off"}),
    );
    assert_eq!(batch.ok()[1]["text"], second["choices"][0]["text"]);
}

#[test]
fn an_embedding_has_unit_length_and_the_same_bits_in_every_form() {
    let server = Server::start(Model::Llama);
    let post =
        |path: &str, body: Value| server.post(path, with(&body, json!({"reuse": "off"}))).ok();
    let both = post("/v1/embeddings", json!({"input": ["red green", "The keeper"]}));
    let vector = floats(&both["data"][1]["embedding"]);

    assert!((vector.iter().map(|x| x * x).sum::<f32>() - 1.0).abs() < 1e-4);
    assert_ne!(floats(&both["data"][0]["embedding"]), vector);

    let ids = post("/tokenize", json!({"prompt": "The keeper"}));
    let packed =
        post("/v1/embeddings", json!({"input": ids["tokens"], "encoding_format": "base64"}));
    let bytes = BASE64_STANDARD.decode(packed["data"][0]["embedding"].as_str().unwrap()).unwrap();
    assert_eq!(bytes, vector.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>());
    assert_eq!(packed["usage"]["total_tokens"], ids["count"]);
    assert_eq!(floats(&post("/encode", json!({"text": "The keeper"}))["embedding"]), vector);
}

#[test]
fn text_survives_the_trip_through_tokens() {
    let server = Server::start(Model::Llama);
    let texts = json!(["café 你好 🙂", "", " two\n"]);

    let tokenized = server.post("/v1/tokenize", json!({"prompt": texts})).ok();
    assert_eq!(
        server.post("/v1/detokenize", json!({"tokens": tokenized["tokens"]})).ok()["text"],
        texts
    );
    assert_eq!(tokenized["count"][0], list(&tokenized["tokens"][0]).len());

    let chat = |prompt: bool, skip: bool| {
        let ids = server
            .post(
                "/tokenize_chat",
                json!({"messages": [user("Hi")], "add_generation_prompt": prompt}),
            )
            .ok();
        server
            .post("/detokenize", json!({"tokens": ids["token_ids"], "skip_special_tokens": skip}))
            .ok()["text"]
            .take()
    };
    assert_eq!(chat(true, false), "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    assert_eq!(chat(false, true), "user\nHi\n");
}

#[test]
fn a_stream_arrives_as_it_is_made_and_hanging_up_ends_it() {
    let server = Server::start(Model::Llama);
    let mut events =
        server.stream(CHAT, story(json!({"max_tokens": 8000, "rid": "r", "conversation_id": "c"})));
    events.nth(2).unwrap();
    server.post("/pause_generation", json!({"mode": "in_place"})).ok();

    drop(events);

    server.post("/continue_generation", json!({})).ok();
    wait_for("the rid to be free", || {
        (server.post(CHAT, hello(json!({"rid": "r"}))).status == 200).then_some(())
    });
    assert_eq!(server.get("/list_snapshots?conversation_id=c").ok()["snapshots"], json!([]));
}

#[test]
fn a_stream_that_fails_midway_ends_with_the_error() {
    let server = Server::start(Model::Llama);
    let mut chat = server.stream(CHAT, story(json!({"max_tokens": 8000})));
    let mut response = server.stream("/v1/responses", json!({"input": "Hi", "ignore_eos": true}));
    chat.nth(2).and(response.nth(5)).unwrap();

    kill_process(server.worker_pid(), Signal::KILL).unwrap();

    assert_eq!(chat.by_ref().last().unwrap()["error"]["code"], "unavailable");
    assert!(chat.done);
    let last = response.last().unwrap();
    assert_eq!(
        (&last["type"], &last["response"]["status"]),
        (&json!("response.failed"), &json!("failed"))
    );
}
