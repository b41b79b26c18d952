//! The cache in shared memory: it holds what the engine's own calls move, and its pages follow use.

use std::os::unix::fs::MetadataExt;
use std::thread;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::EVERY_KIND;
use crate::support::*;

/// The bytes that the cache and the lanes take, whichever process has touched them.
fn shared_bytes(server: &Server) -> u64 {
    let folder = format!("/proc/{}/fd", server.worker_pid().as_raw_nonzero());
    let mut files = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let is_state =
        |target: std::path::PathBuf| target.to_string_lossy().contains("snapserve-state");
    let file = files.find(|file| file.read_link().is_ok_and(is_state)).unwrap();
    file.metadata().unwrap().blocks() * 512
}

fn state_bytes(server: &Server, conversation: &str) -> u64 {
    let info = server.post("/get_snapshot_info", json!({"conversation_id": conversation})).ok();
    info["size_bytes"].as_u64().unwrap()
}

#[derive(Clone, Debug)]
enum Step {
    Say {
        length: usize,
        stops: bool,
    },
    Regenerate,
    /// Takes over another conversation's history.
    Copy(usize),
    Restore,
    Flush,
}

#[test]
fn rows_moved_in_place_are_those_of_the_engines_own_save_and_load() {
    let step = prop_oneof![
        4 => (1..400usize, any::<bool>()).prop_map(|(length, stops)| Step::Say { length, stops }),
        1 => Just(Step::Regenerate),
        1 => (0..3usize).prop_map(Step::Copy),
        1 => Just(Step::Restore),
        1 => Just(Step::Flush),
    ];
    for model in [Model::Llama, Model::Mamba2, Model::Hybrid, Model::SlidingWindow] {
        let play = |simulates: bool, steps: &[(usize, Step)]| {
            let launch = Launch::new(model).set("--max-running-requests", "2");
            let server = launch.simulating_gpu(simulates).start();
            let mut all = ["a", "b", "c"].map(Dialogue::named);
            let mut seen = Vec::from_iter(all.iter_mut().map(|it| it.say(&server, "Hi").output()));
            for (topic, (who, step)) in steps.iter().enumerate() {
                let mut say = |dialogue: &mut Dialogue, extra| {
                    let turn = dialogue.send(&server, extra);
                    seen.push(json!([
                        turn.output(),
                        computed_state(&server, dialogue.id.as_deref().unwrap())
                    ]));
                    assert!(turn.reply["state_id"].is_string(), "{}", turn.reply);
                };
                match *step {
                    Step::Say { length, stops } => {
                        all[*who].messages.push(user(filler(topic, length)));
                        say(&mut all[*who], json!({"stop": stops.then_some(["e", "a", " "])}));
                    }
                    Step::Regenerate => {
                        all[*who].messages.pop();
                        say(&mut all[*who], json!({}));
                    }
                    Step::Copy(other) => all[*who].messages = all[other].messages.clone(),
                    Step::Restore => {
                        server
                            .post("/restore_snapshot", json!({"conversation_id": all[*who].id}))
                            .ok();
                    }
                    Step::Flush => assert_eq!(server.post("/flush_cache", json!({})).status, 200),
                }
            }
            seen
        };
        let config = ProptestConfig {
            cases: 3,
            max_shrink_iters: 0,
            rng_seed: RngSeed::Fixed(18),
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        let steps = proptest::collection::vec((0..3usize, step.clone()), 24);
        let outcome = TestRunner::new(config).run(&steps, |steps| {
            let pairs = play(false, &steps).into_iter().zip(play(true, &steps));
            pairs.for_each(|(ours, engines)| assert_eq!(ours, engines, "{model:?}"));
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn the_cache_takes_pages_as_tokens_arrive_and_gives_them_back() {
    for model in EVERY_KIND {
        let server = Launch::new(model).args(["--enable-memory-saver"]).start();
        assert_eq!(shared_bytes(&server), 0, "{model:?}");
        let free = |route, body| {
            Dialogue::named("c").say(&server, filler(0, 1000));
            let used = shared_bytes(&server);
            assert_eq!(server.post(route, body).status, 200);
            // A small recurrent state shares its pages with its neighbours.
            let is_free = || shared_bytes(&server) <= used / 4;
            wait_for(&format!("{route} to free {model:?}"), || is_free().then_some(()));
        };
        free("/flush_cache", json!({}));
        free("/delete_conversation", json!({"conversation_id": "c"}));
        free("/release_memory_occupation", json!({}));
        assert_eq!(shared_bytes(&server), 0, "{model:?}");
    }
}

#[test]
fn a_slot_takes_little_more_than_its_state_and_a_window_forgets() {
    for model in [Model::Llama, Model::SlidingWindow] {
        let server = Server::start(model);

        Dialogue::named("c").say(&server, filler(0, 6000));

        let (used, state) = (shared_bytes(&server), state_bytes(&server, "c"));
        assert!(used < state * 13 / 10, "{model:?} takes {used} bytes for {state}");
    }
}

/// The least `--max-memory-gb` in which this launch fits, going by its refusal, and a little more.
fn tight(launch: Launch) -> Launch {
    let launch = launch.args(["--no-enable-memory-tiers"]).set("--context-length", "4096");
    let launch = launch.set("--max-memory-gb", "0.01");
    let refusal = launch.fails();
    assert!(refusal.contains("lower --context-length"), "{refusal}");
    let mebibytes = refusal.split_once(" tokens needs ").unwrap().1.split(' ').next().unwrap();
    launch.set("--max-memory-gb", ((mebibytes.parse::<f64>().unwrap() + 1.0) / 1024.0).to_string())
}

#[test]
fn conversations_that_together_exceed_the_memory_are_all_served_within_it() {
    let server = tight(Launch::new(Model::Generated("wide"))).start();
    let converse = |topic: usize| {
        let (mut dialogue, mut most) = (Dialogue::named(format!("c{topic}")), 0);
        // The long reply outgrows its first claim.
        dialogue.say_with(
            &server,
            filler(topic, 3000),
            json!({"max_tokens": 600, "ignore_eos": true}),
        );
        for _ in 0..2 {
            most = shared_bytes(&server).max(most);
            assert!(dialogue.say(&server, "Go on.").count("reused_tokens") > 3000);
        }
        most
    };

    let most = thread::scope(|scope| {
        let clients = Vec::from_iter((0..5).map(|topic| scope.spawn(move || converse(topic))));
        clients.into_iter().map(|client| client.join().unwrap()).max().unwrap()
    });

    // The budget is about two full contexts, and the four slots would hold four.
    let state = state_bytes(&server, "c0");
    assert!(most < 3 * state, "{most} bytes were in use, and one state has {state}");
}

#[test]
fn replies_that_outgrow_their_share_of_the_memory_are_stopped_and_leave_no_turn() {
    let launch = Launch::new(Model::Llama).set("--max-memory-gb", "0.25");
    let server = launch.set("--context-length", "2048").start();
    let request = |extra| {
        let verbose =
            json!({"prompt": [40], "max_tokens": 1000, "ignore_eos": true, "logprobs": 100});
        server.post("/v1/completions", with(verbose, extra))
    };
    for extra in [json!({"n": 16, "conversation_id": "c"}), json!({"prompt": [[40], [41], [42]]})] {
        let refusal = request(extra).error(413, "too_large");
        assert!(refusal.contains("32 MiB") && refusal.contains("`top_logprobs`"), "{refusal}");
    }
    assert_eq!(listed(&server, "c"), "");

    // One of these fits at a time, so each gives its memory back.
    for _ in 0..3 {
        request(json!({})).ok();
    }
}
