//! Stored state is found without being asked for, and a miss explains itself.

use super::EVERY_KIND;
use crate::support::*;

fn miss(turn: &Turn) -> &Value {
    &turn.reply["reuse"]["miss_reason"]
}

/// An anonymous chat of three turns, and its length after the second.
fn three_turns(client: &Client) -> (Dialogue, u64) {
    let mut chat = Dialogue::default();
    chat.say(client, filler(1, 500));
    chat.say(client, filler(2, 300)).reused();
    let before_last = chat.tokens;
    chat.say(client, filler(3, 100)).reused();
    (chat, before_last)
}

#[test]
fn extend_regenerate_and_edit_compute_at_most_the_last_turn_after_a_restart() {
    for model in EVERY_KIND {
        same(
            || Launch::new(model),
            |stage| {
                let (chat, before_last) = three_turns(stage);
                let cut_to = |length| Dialogue {
                    messages: chat.messages[..length].to_vec(),
                    ..chat.clone()
                };
                stage.restart();
                let regenerated = cut_to(5).send(stage, json!({}));
                assert!(
                    regenerated.count("computed_tokens") < 16,
                    "{model:?} {}",
                    regenerated.reply["reuse"]
                );
                stage.restart();
                let edited = cut_to(4).say(stage, "Something else");
                assert!(
                    edited.count("reused_tokens") >= before_last - 1,
                    "{model:?} {}",
                    edited.reply["reuse"]
                );
                stage.restart();
                vec![
                    regenerated.output(),
                    edited.output(),
                    chat.clone().say(stage, "More").reused().output(),
                ]
            },
        );
    }
}

#[test]
fn a_history_that_arrives_whole_can_be_edited_cheaply_too() {
    let server = Server::start(Model::Hybrid);
    let history = vec![user(filler(1, 600)), json!({"role": "assistant", "content": "Noted."})];
    let chat = Dialogue { messages: history, ..Dialogue::default() };
    chat.clone().say(&server, filler(2, 200));
    assert!(chat.clone().say(&server, "No, this.").count("computed_tokens") < 40);
}

#[test]
fn a_long_system_prompt_is_computed_once_for_all_conversations() {
    for model in EVERY_KIND {
        let mut server = Server::start(model);
        let system = vec![json!({"role": "system", "content": filler(0, 1500)})];
        let fresh = || Dialogue { messages: system.clone(), ..Dialogue::default() };
        let mut first = fresh();
        assert_eq!(miss(&first.say(&server, "First")), "no_state");
        for _ in 0..5 {
            first.say(&server, filler(5, 50)).reused();
        }
        server.restart();
        for question in ["Second", "Third"] {
            let turn = fresh().say(&server, question);
            assert!(turn.count("computed_tokens") < 40, "{model:?} {}", turn.reply["reuse"]);
        }
    }
}

#[test]
fn fifty_hot_replies_are_reused_though_they_tokenise_differently() {
    for model in [Model::Babbler, Model::Mamba2, Model::Hybrid] {
        let mut server = Server::start(model);
        let (mut chat, mut retokenised) = (Dialogue::default(), 0);
        chat.say(&server, filler(0, 80));
        for seed in 0..50 {
            if seed == 25 {
                server.restart();
            }
            let hot = json!({"temperature": 2, "seed": seed, "max_tokens": 24});
            let turn = chat.say_with(&server, "Again", hot).reused();
            let asked = &chat.messages[..chat.messages.len() - 1];
            let cold = server.post("/tokenize_chat", json!({"messages": asked})).ok();
            retokenised += usize::from(cold["token_count"] != turn.reply["usage"]["prompt_tokens"]);
        }
        assert!(
            retokenised > 10,
            "{model:?}: the test needs replies that come back in other tokens"
        );
    }
}

#[test]
fn a_template_that_rewrites_history_costs_at_most_that_turn() {
    let tools = json!([{"type": "function", "function": {"name": "paint", "parameters": {
        "type": "object", "required": ["a", "b"], "additionalProperties": false,
        "properties": {"a": {"enum": ["red"]}, "b": {"enum": ["blue"]}},
    }}}]);
    type Rewrite = fn(&mut Value);
    let rewrites: [(Value, Rewrite); 3] = [
        (json!({"ignore_eos": true}), |reply| {
            reply["reasoning_content"] = "thoughts that history drops".into()
        }),
        (json!({"ignore_eos": true}), |reply| reply["content"] = "trimmed".into()),
        (json!({"tool_choice": "required", "max_tokens": 200}), |reply| {
            reply["tool_calls"][0]["function"]["arguments"] = r#"{"b": "blue", "a": "red"}"#.into();
        }),
    ];
    for model in [Model::Qwen3, Model::HybridAgent] {
        let mut server = Server::start(model);
        for (topic, (settings, rewrite)) in rewrites.iter().enumerate() {
            let mut chat = Dialogue::default();
            let first = chat.say_with(
                &server,
                filler(topic, 800),
                with(json!({"tools": tools}), settings.clone()),
            );
            rewrite(&mut chat.messages[1]);
            server.restart();
            let next = chat.say_with(&server, "Go on", json!({"tools": tools}));
            let asked = first.reply["usage"]["prompt_tokens"].as_u64().unwrap();
            assert!(
                next.count("reused_tokens") + 16 > asked,
                "{model:?} {topic}: {}",
                next.reply["reuse"]
            );
        }
    }
}

#[test]
fn a_miss_says_why() {
    let server = Server::start(Model::Llama);
    let mut chat = Dialogue::named("c");
    assert_eq!(miss(&chat.say(&server, filler(1, 300)).from("none")), "no_state");

    let edited = Dialogue::named("c").say(&server, filler(1, 200) + "!");
    assert_eq!(
        (miss(&edited), edited.count("diverged_at")),
        (&json!("diverged"), edited.count("reused_tokens"))
    );

    let off = chat
        .clone()
        .say_with(&server, "More", json!({"reuse": "off", "store": false}))
        .from("none");
    assert_eq!((miss(&off), off.count("reused_tokens")), (&json!("disabled"), 0));

    let unknown = json!({"prompt": filler(9, 100), "reuse": "require"});
    assert!(
        server
            .post("/v1/completions", unknown)
            .error(409, "reuse_unavailable")
            .contains("no_state")
    );
    assert_eq!(
        miss(&chat.say_with(&server, "More", json!({"reuse": "require"})).reused()),
        &Value::Null
    );
}

#[test]
fn salts_keep_requests_apart_and_unstored_ones_leave_nothing() {
    let server = Server::start(Model::Llama);
    let reused =
        |extra| Dialogue::default().say_with(&server, filler(1, 300), extra).count("reused_tokens");
    assert_eq!(reused(json!({"store": false, "rid": "secret"})), 0);
    server.post("/save_snapshot", json!({"rid": "secret"})).error(404, "not_found");
    assert_eq!(reused(json!({"cache_salt": "a"})), 0);
    assert_eq!(reused(json!({"cache_salt": "b"})), 0);
    assert_eq!(reused(json!({})), 0);
    assert!(reused(json!({"cache_salt": "a"})) > 200);
}

#[test]
fn a_state_belongs_to_weights_and_cache_type_not_to_a_name() {
    let mut server = Server::start(Model::Llama);
    let mut chat = Dialogue::named("c");
    chat.say(&server, filler(1, 300));
    chat.save(&server);
    let original = server.launch.clone();

    let others = [
        ("--model-path", Model::LlamaTwin.path(), "weights"),
        ("--kv-cache-dtype", "f32".into(), "cache_type"),
    ];
    for (flag, value, field) in others {
        server.launch = original.clone().set(flag, value);
        server.restart();
        assert!(
            server
                .post("/restore_snapshot", json!({"conversation_id": "c"}))
                .error(409, "incompatible")
                .contains(field)
        );
        let turn = chat.clone().say_with(&server, "More", json!({"store": false})).from("none");
        assert_eq!(miss(&turn), "incompatible");
    }

    let renamed = original.path("renamed");
    std::fs::create_dir(&renamed).unwrap();
    for file in std::fs::read_dir(Model::Llama.path()).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), renamed.join(file.file_name())).unwrap();
    }
    server.launch = original.set("--model-path", renamed);
    server.restart();
    chat.say(&server, "More").reused();
}

#[test]
fn rebuild_recomputes_another_models_state_and_says_so() {
    let mut server = Server::start(Model::Llama);
    let mut chat = Dialogue::named("c");
    chat.say_with(
        &server,
        filler(1, 300),
        json!({"temperature": 2, "seed": 1, "max_tokens": 80, "ignore_eos": true}),
    );
    server.launch = server.launch.clone().set("--model-path", Model::Hybrid.path());
    server.restart();

    let append = json!({"conversation_id": "c", "history": "append", "messages": [user("More")], "max_tokens": 2, "store": false});
    server.post("/v1/chat/completions", append.clone()).error(409, "incompatible");
    assert_eq!(
        server.chat(with(append, json!({"rebuild": true})))["reuse"]["miss_reason"],
        "rebuilt"
    );

    let rebuilt =
        server.post("/restore_snapshot", json!({"conversation_id": "c", "rebuild": true})).ok();
    assert_eq!(rebuilt["reuse"]["miss_reason"], "rebuilt");
    assert_eq!(rebuilt["reuse"]["computed_tokens"], chat.tokens - 1);
    chat.say_with(&server, "More", json!({"if_state": rebuilt["state_id"]})).reused();
}

#[test]
fn without_persistence_slots_are_still_reused_and_saves_are_refused() {
    let server = Launch::new(Model::Hybrid).args(["--no-enable-snapshot-persistence"]).start();
    let mut chat = Dialogue::named("c");
    chat.say(&server, filler(1, 100));
    chat.say(&server, "More").reused().from("resident");
    server.post("/save_snapshot", json!({"conversation_id": "c"})).error(501, "unsupported");
    assert!(!server.launch.store().exists());
}

#[test]
fn a_response_keeps_the_salt_of_the_one_before() {
    let server = Server::start(Model::Llama);
    let respond =
        |extra| server.post("/v1/responses", with(json!({"max_output_tokens": 16}), extra)).ok();
    let first = respond(json!({"input": filler(1, 300), "cache_salt": "a"}));
    let second = respond(json!({"input": "More", "previous_response_id": first["id"]}));
    assert_eq!(second["reuse"]["miss_reason"], Value::Null);
    Dialogue::default().say(&server, filler(1, 300)).from("none");
}
