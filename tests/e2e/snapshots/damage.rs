//! Crashes and damaged files cost only what they touch, and never give a wrong answer.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::support::*;

/// Saves a conversation, and gives the files of its state.
fn saved(server: &Server, name: &str, topic: usize) -> (Dialogue, Vec<PathBuf>) {
    let objects = || files(&server.launch.store().join("objects"));
    let (before, mut chat) = (objects(), Dialogue::named(name));
    chat.say_with(server, filler(topic, 100), json!({"reuse": "off"}));
    chat.save(server);
    (chat, objects().into_iter().filter(|file| !before.contains(file)).collect())
}

#[test]
fn a_damaged_snapshot_is_refused_and_the_live_conversation_is_untouched() {
    let launch = Launch::new(Model::Llama)
        .set("--max-running-requests", "1")
        .args(["--no-enable-memory-tiers"]);
    let mut server = launch.start();
    let (_, victim) = saved(&server, "victim", 1);
    let (live, _) = saved(&server, "live", 2);
    let peek =
        |server: &Server| live.clone().say_with(server, "Next", json!({"store": false})).reused();
    let expected = peek(&server).output();

    for file in victim {
        let good = fs::read(&file).unwrap();
        let flipped = |at: usize| [&good[..at], &[good[at] ^ 1], &good[at + 1..]].concat();
        let offsets = [0, 13, good.len() / 2, good.len() - 1];
        for bad in offsets.into_iter().flat_map(|at| [good[..at].to_vec(), flipped(at)]) {
            server.terminate();
            fs::write(&file, bad).unwrap();
            server.restart();
            server.post("/restore_snapshot", json!({"conversation_id": "live"})).ok();
            server
                .post("/restore_snapshot", json!({"conversation_id": "unknown"}))
                .error(404, "not_found");
            server
                .post("/restore_snapshot", json!({"conversation_id": "victim"}))
                .error(500, "corrupt");
            assert_eq!(peek(&server).from("resident").output(), expected);
        }
        fs::write(&file, good).unwrap();
    }
}

#[test]
fn a_flipped_bit_is_found_counted_explained_and_can_be_rebuilt() {
    for model in Model::KINDS {
        let mut server = Server::start(model);
        let (chat, pieces) = saved(&server, "victim", 1);
        saved(&server, "other", 2);
        server.terminate();
        for piece in pieces.iter().filter(|file| file.metadata().unwrap().len() > 8000) {
            let mut bytes = fs::read(piece).unwrap();
            bytes[5000] ^= 4;
            fs::write(piece, bytes).unwrap();
        }
        server.restart();

        let turn = chat.clone().say_with(&server, "Next", json!({"store": false}));
        assert_eq!(turn.reply["reuse"]["miss_reason"], "damaged", "{model:?}");
        let verified = server.post("/verify_snapshots", json!({})).ok();
        assert_eq!(
            (&verified["checked"], verified["damaged"].as_array().unwrap().len()),
            (&json!(2), 1)
        );
        assert_eq!(verified["damaged"][0]["conversation_id"], "victim");
        assert!(
            server.post("/snapshot_stats", json!({})).ok()["damage_found"].as_u64().unwrap() > 0
        );
        restore(&server, json!({"conversation_id": "other"}));

        let rebuilt = server
            .post("/restore_snapshot", json!({"conversation_id": "victim", "rebuild": true}))
            .ok();
        assert_eq!(rebuilt["reuse"]["miss_reason"], "rebuilt");
        server.post("/flush_cache", json!({})).ok();
        chat.clone().say(&server, "Next").reused();
    }
}

#[test]
fn a_lost_or_damaged_index_is_rebuilt() {
    let mut server = Server::start(Model::Hybrid);
    let (chat, _) = saved(&server, "c", 1);
    let index = server.launch.store().join("index.sqlite");
    let harms: [&dyn Fn(); 2] =
        [&|| fs::remove_file(&index).unwrap(), &|| fs::write(&index, [7; 9000]).unwrap()];
    for harm in harms {
        server.terminate();
        harm();
        server.restart();
        assert_eq!(listed(&server, "c"), "1");
        Dialogue { id: None, ..chat.clone() }
            .say_with(&server, "Next", json!({"store": false}))
            .reused();
    }
}

#[test]
fn the_store_is_private_and_has_one_server() {
    let mut server = Server::start(Model::Llama);
    saved(&server, "c", 1);
    assert!(server.launch.fails().contains("another"));
    assert_eq!(listed(&server, "c"), "1");
    server.kill9();
    for file in files(&server.launch.store()).into_iter().chain([server.launch.store()]) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0, "{file:?}");
    }
}

#[test]
fn two_hundred_kills_at_random_moments_lose_no_acknowledged_save() {
    let mut server = Launch::new(Model::Hybrid).set("--context-length", "1024").start();
    let mut acknowledged = Vec::new();
    for round in 0..200_u64 {
        let client = Client::clone(&server);
        let post = move |path, body: Value| {
            let reply: Value =
                client.request(reqwest::Method::POST, path).json(&body).send().ok()?.json().ok()?;
            assert!(
                reply["success"] != false && reply["error"].is_null()
                    || reply.to_string().contains("unavailable"),
                "{reply}"
            );
            (reply["success"] == true || reply["id"].is_string()).then_some(reply)
        };
        let (sender, saves) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let turn = |n: u64| {
                let (conversation, history) = (
                    format!("c{round}-{}", n / 3),
                    if n.is_multiple_of(3) { "full" } else { "append" },
                );
                let messages = [user(format!("{round} {n}"))];
                let chat = json!({"conversation_id": conversation, "history": history, "messages": messages, "max_tokens": 2});
                post("/v1/chat/completions", chat)?;
                post("/save_snapshot", json!({"conversation_id": conversation}))
            };
            (0..).map_while(turn).for_each(|save| sender.send(save).unwrap());
        });
        // One turn and save sets the scale, so the kill lands anywhere in the next two on any machine.
        let began = Instant::now();
        acknowledged.push(saves.recv().unwrap());
        std::thread::sleep(began.elapsed().mul_f64((round * 7919 % 200) as f64 / 100.0));
        server.kill9();
        acknowledged.extend(saves);
        server.restart();
    }
    for save in acknowledged {
        let selector =
            json!({"conversation_id": save["conversation_id"], "turn_number": save["turn_number"]});
        assert_eq!(
            server.post("/get_snapshot_info", selector.clone()).ok()["state_id"],
            save["state_id"]
        );
        server.post("/restore_snapshot", selector).ok();
    }
    assert_eq!(server.post("/verify_snapshots", json!({})).ok()["damaged"], json!([]));
}

/// `Model::Llama`, with every key and value weight set to zero.
fn sick_model(folder: &Path) -> Launch {
    fs::create_dir(folder).unwrap();
    for file in files(Model::Llama.path().as_ref()) {
        let mut bytes = fs::read(&file).unwrap();
        if let Ok((header, tensors)) = safetensors::SafeTensors::read_metadata(&bytes) {
            let sick = tensors
                .tensors()
                .into_iter()
                .filter(|(name, _)| name.contains("k_proj") || name.contains("v_proj"));
            sick.for_each(|(_, info)| {
                bytes[8 + header..][info.data_offsets.0..info.data_offsets.1].fill(0)
            });
        }
        fs::write(folder.join(file.file_name().unwrap()), bytes).unwrap();
    }
    Launch::model_path(folder).set("--model-cache-dir", folder.with_extension("cache"))
}

#[test]
fn the_health_check_logs_or_skips_a_sick_state_and_the_conversation_keeps_its_text() {
    let folder = tempfile::tempdir().unwrap();
    for policy in ["log_and_continue", "skip_snapshot"] {
        let launch =
            sick_model(&folder.path().join(policy)).set("--snapshot-health-check-interval", "1");
        let server = launch.set("--snapshot-health-failure-policy", policy).start();
        let mut chat = Dialogue::named("c");
        chat.say_with(&server, filler(1, 100), json!({"max_tokens": 0}));
        assert!(server.log().contains("all zeros"));

        let next = json!({"conversation_id": "c", "history": "append", "messages": [user("More")], "max_tokens": 0});
        let next = server.chat(next);
        assert!(next["usage"]["prompt_tokens"].as_u64().unwrap() > chat.tokens);
        let saved = server.post("/save_snapshot", json!({"conversation_id": "c"})).status;
        let expected = if policy == "skip_snapshot" {
            (404, "", json!("evicted"))
        } else {
            // The append does not repeat the generation prompt that the state ends in.
            (200, "1 2", json!("diverged"))
        };
        assert_eq!((saved, &*listed(&server, "c"), next["reuse"]["miss_reason"].clone()), expected);
    }
}

#[test]
fn a_save_does_not_count_on_files_that_were_removed_by_hand() {
    let mut server = Server::start(Model::Llama);
    let (_, objects) = saved(&server, "first", 1);
    server.restart();
    objects.iter().for_each(|file| fs::remove_file(file).unwrap());
    // The same text, and so the same pieces.
    saved(&server, "second", 1);
    server.restart();
    restore(&server, json!({"conversation_id": "second"}));
}

#[test]
fn verifying_takes_back_a_file_from_a_backup_and_rewrites_a_damaged_ledger() {
    let mut server = Launch::new(Model::Llama).args(["--no-enable-memory-tiers"]).start();
    let (chat, objects) = saved(&server, "c", 1);
    let store = server.launch.store();
    let damaged =
        |server: &Server| server.post("/verify_snapshots", json!({})).ok()["damaged"].clone();
    server.restart();
    let piece = objects.iter().max_by_key(|file| file.metadata().unwrap().len()).unwrap();
    let backup = fs::read(piece).unwrap();
    fs::write(piece, "damaged").unwrap();
    assert_ne!(damaged(&server), json!([]));
    fs::write(piece, backup).unwrap();
    fs::write(&files(&store.join("conversations"))[0], "damaged").unwrap();
    assert_eq!(damaged(&server), json!([]));
    Dialogue { id: None, ..chat }.say(&server, "Next").reused();

    server.kill9();
    fs::remove_file(store.join("index.sqlite")).unwrap();
    server.restart();
    restore(&server, json!({"conversation_id": "c"}));
}
