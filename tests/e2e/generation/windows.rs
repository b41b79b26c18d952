//! A sliding window's rows are stored once, and cut before they slide away.

use std::path::Path;

use reqwest::Method;

use crate::support::*;

/// A window alone, and one beside recurrent state.
const WINDOWED: [Model; 2] = [Model::SlidingWindow, Model::Architecture("lfm2-window")];

fn piece_bytes(server: &Server) -> u64 {
    let objects = files(&server.launch.store().join("objects")).into_iter();
    let pieces = objects.map(|file| std::fs::read(file).unwrap()).filter(|it| it[12] == 1);
    pieces.map(|piece| piece.len() as u64 - 88).sum()
}

/// Appends two tokens. Gives how many were computed, and the next token's log-probability beside
/// the one that it has after a cold start.
fn append(server: &Server, conversation: &str) -> (u64, [f64; 2]) {
    let complete = |request: Value| {
        let settings =
            json!({"max_tokens": 1, "temperature": 0, "logprobs": 1, "ignore_eos": true});
        server.post("/v1/completions", with(settings, request)).ok()
    };
    let added =
        complete(json!({"conversation_id": conversation, "history": "append", "prompt": [50, 51]}));
    let info = server.post("/get_snapshot_info", json!({"conversation_id": conversation})).ok();
    let tokens = info["metadata"]["fill_ids"].as_array().unwrap().split_last().unwrap().1;
    let cold = complete(json!({"prompt": tokens, "store": false, "reuse": "off"}));
    let logprob =
        |reply: &Value| reply["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap();
    (added["reuse"]["computed_tokens"].as_u64().unwrap(), [&added, &cold].map(logprob))
}

#[test]
fn each_turn_stores_its_own_rows_and_no_others() {
    let mut server = Server::start(Model::SlidingWindow);
    let mut chat = Dialogue::named("c");
    chat.say(&server, "Hi");
    server.restart();
    let row_bytes = piece_bytes(&server) / (chat.tokens - 1);

    for topic in 0..20 {
        chat.say(&server, filler(topic, 20)).reused();
    }
    chat.say(&server, "More").from("resident");
    server.restart();
    assert_eq!(piece_bytes(&server), row_bytes * (chat.tokens - 1));
}

#[test]
fn every_checkpoint_of_a_long_prompt_and_reply_gives_the_bits_of_a_cold_start() {
    let prompt = Vec::from_iter((0..1500).map(|at| 40 + at * at % 83));
    let complete = |server: &Server, prompt: &[u32], extra: Value| {
        let request = json!({"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 2, "ignore_eos": true});
        server.post("/v1/completions", with(request, extra)).ok()
    };
    // With the last flag the cache is treated as a GPU's, even where there is none.
    for flags in [&[][..], &["--no-enable-memory-tiers"], &["--gpu-layers", "1"]] {
        for model in WINDOWED {
            let mut server = Launch::new(model).args(flags).start();
            complete(&server, &prompt, json!({"max_tokens": 600}));
            server.restart();
            for length in [300, 900, 1500] {
                let unkept = json!({"store": false});
                let reply = complete(&server, &prompt[..length], unkept.clone());
                let reused = reply["reuse"]["reused_tokens"].as_u64().unwrap() as usize;
                assert!(reused + 256 >= length, "{model:?} {flags:?}: {}", reply["reuse"]);
                let cold =
                    complete(&server, &prompt[..length], with(unkept, json!({"reuse": "off"})));
                assert_eq!(reply["choices"], cold["choices"], "{model:?} {flags:?} at {length}");
            }
        }
    }
}

#[test]
fn a_stop_string_of_any_length_is_taken_back_after_the_window_has_moved_on() {
    for model in WINDOWED {
        let server = Server::start(model);
        // Only letters, so that each token is one character of the reply.
        let token = |letter| {
            server.post("/tokenize", json!({"prompt": letter})).ok()["tokens"][0].to_string()
        };
        let bias =
            serde_json::Map::from_iter(('c'..='z').map(|letter| (token(letter), json!(100))));
        let settings = json!({"max_tokens": 900, "temperature": 2, "seed": 1, "logit_bias": bias});
        let whole = Dialogue::default().say_with(
            &server,
            filler(0, 300),
            with(settings.clone(), json!({"store": false})),
        );
        let text = whole.reply["choices"][0]["message"]["content"].as_str().unwrap().to_owned();

        for stop in [&text[500..850], &text[500..512]] {
            let mut chat = Dialogue::named(format!("c{}", stop.len()));
            chat.say_with(&server, filler(0, 300), with(settings.clone(), json!({"stop": stop})));
            assert_eq!(chat.messages[1]["content"], text[..500]);
            assert_eq!(server.post("/flush_cache", json!({})).status, 200);
            let (computed, [added, cold]) = append(&server, chat.id.as_deref().unwrap());
            assert_eq!(added, cold, "{model:?}");
            // Where only the text is kept, the whole turn is computed again.
            let is_replayed = stop.len() > 256 && model == Model::SlidingWindow;
            assert_eq!(computed > 3, is_replayed, "{model:?}: {computed}");
        }
    }
}

#[test]
fn checkpoints_that_hold_their_window_as_earlier_releases_made_them_go_on() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/window");
    let mut server = Launch::model_path(fixture.join("model.gguf")).start();
    let file = std::fs::read(fixture.join("c.export")).unwrap();
    Reply::of(server.request(Method::POST, "/import_snapshot").body(file)).ok();

    // The second turn needs rows that came from the old checkpoint, and were then cut as spans.
    for _ in 0..2 {
        let (computed, [added, cold]) = append(&server, "c");
        assert_eq!(computed, 3);
        // Another CPU rounds differently.
        assert!((added - cold).abs() < 0.005, "{added}, {cold}");
        server.restart();
    }

    // An edit goes back to the old checkpoint, and needs rows that the longer turn has not kept.
    let info = server.post("/get_snapshot_info", json!({"conversation_id": "c"})).ok();
    let opening = &info["metadata"]["fill_ids"].as_array().unwrap()[..48];
    for added in [vec![json!(60); 10], vec![json!(61); 2]] {
        let prompt = [opening, &added].concat();
        let edit = json!({"conversation_id": "c", "prompt": prompt, "max_tokens": 0});
        assert_eq!(server.post("/v1/completions", edit).ok()["reuse"]["reused_tokens"], 47);
    }
    server.restart();
    assert_eq!(append(&server, "c").0, 3);
}
