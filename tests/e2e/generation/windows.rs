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
    for (flags, simulates) in
        [(&[][..], false), (&["--no-enable-memory-tiers"], false), (&[], true)]
    {
        for model in WINDOWED {
            let mut server = Launch::new(model).args(flags).simulating_gpu(simulates).start();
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

/// The cells that the engine gives these models' windows on a GPU.
const RING: usize = 768;

#[test]
fn a_gpus_window_goes_round_a_ring_whose_rows_the_cpu_can_continue() {
    for model in WINDOWED {
        let launch = Launch::new(model).simulating_gpu(true).env("RUST_LOG", "info,engine=trace");
        let (gpu, cpu) = (launch.start(), Server::start(model));
        assert!(gpu.log().contains(&format!(" SWA KV cache, size = {RING} cells")));

        // The window ends before the ring's end, at it, across it, and in a later lap.
        for length in [RING - 1, RING, RING + 1, RING + 5, 2 * RING + 100] {
            let id = length.to_string();
            let prompt = Vec::from_iter((0..=length).map(|at| 40 + (at * at + length) % 83));
            let turn = json!({"conversation_id": id, "prompt": prompt, "max_tokens": 0});
            gpu.post("/v1/completions", turn).ok();
            gpu.post("/save_snapshot", json!({"conversation_id": id})).ok();
            let file = gpu.post("/export_snapshot", json!({"conversation_id": id})).bytes;
            Reply::of(cpu.request(Method::POST, "/import_snapshot").body(file)).ok();
            assert_eq!(gpu.post("/flush_cache", json!({})).status, 200);

            let (computed, [restored, cold]) = append(&gpu, &id);
            assert_eq!((computed, restored), (3, cold), "{model:?} at {length}");
            let (computed, [moved, cold]) = append(&cpu, &id);
            assert_eq!(computed, 3);
            // A ring sums its rows in another order.
            assert!((moved - cold).abs() < 0.005, "{model:?} at {length}: {moved}, {cold}");
        }
    }
}

/// Samples only letters, so that each token is one character of the reply.
fn letters(server: &Server) -> Value {
    let token =
        |letter| server.post("/tokenize", json!({"prompt": letter})).ok()["tokens"][0].to_string();
    let bias = serde_json::Map::from_iter(('c'..='z').map(|letter| (token(letter), json!(100))));
    json!({"max_tokens": 900, "temperature": 2, "seed": 1, "logit_bias": bias})
}

#[test]
fn a_stop_string_is_taken_back_across_the_end_of_a_gpus_ring() {
    for model in WINDOWED {
        let server = Launch::new(model).simulating_gpu(true).start();
        let settings = letters(&server);
        let unkept = with(settings.clone(), json!({"store": false}));
        let whole = Dialogue::default().say_with(&server, filler(0, 300), unkept).reply;
        let text = whole["choices"][0]["message"]["content"].as_str().unwrap();
        let end = RING - whole["usage"]["prompt_tokens"].as_u64().unwrap() as usize;

        let stop = json!({"stop": text[end - 30..end + 30]});
        Dialogue::named("c").say_with(&server, filler(0, 300), with(settings, stop));
        let (computed, [resident, cold]) = append(&server, "c");
        assert_eq!((computed, resident), (3, cold), "{model:?}");
    }
}

#[test]
fn a_stop_string_of_any_length_is_taken_back_after_the_window_has_moved_on() {
    for model in WINDOWED {
        let server = Server::start(model);
        let settings = letters(&server);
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
