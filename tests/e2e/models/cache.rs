//! A model is converted once, and known by its contents.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Signal, kill_process};

use super::{assert_says, copy_model, edit_json, files_in, on_a_copy, signature};
use crate::support::{Client, Launch, Model, Reply, Server, json, user, wait_for};

fn converted(server: &Server) -> bool {
    server.log().contains("converting the model")
}

fn converted_files(launch: &Launch) -> Vec<PathBuf> {
    let mut files = files_in(&launch.path("model-cache/converted"));
    files.retain(|file| file.extension().unwrap() != "lock");
    files
}

fn save(server: &Client) {
    server.chat(json!({"messages": [user("Hello")], "max_tokens": 2, "conversation_id": "c"}));
    server.post("/save_snapshot", json!({"conversation_id": "c"})).ok();
}

fn restore(server: &Client) -> Reply {
    server.post("/restore_snapshot", json!({"conversation_id": "c"}))
}

/// Changes one bit of the last tensor, and neither the file's inode, its size nor its mtime.
fn change_a_weight_quietly(path: &Path) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let before = file.metadata().unwrap();
    let (at, mut byte) = (before.len() - 4, [0]);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 1], at).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
}

#[test]
fn servers_that_start_together_convert_once_and_later_ones_not_at_all() {
    let (launch, folder) = on_a_copy(Model::Hybrid);
    let mut servers = ["a", "b", "c"]
        .map(|store| launch.clone().set("--snapshot-dir", launch.path(store)).spawn());
    servers.iter_mut().for_each(Server::wait_until_ready);
    assert_eq!(servers.iter().filter(|server| converted(server)).count(), 1);

    copy_model(&folder, &launch.path("renamed"));
    let later = launch.clone().set("--model-path", launch.path("renamed")).start();
    assert!(!converted(&later));
    assert_eq!(converted_files(&launch).len(), 1);
    assert_eq!(signature(&later), signature(&servers[0]));
}

#[test]
fn a_truncated_conversion_is_made_again_to_the_same_bytes() {
    let (launch, folder) = on_a_copy(Model::Llama);
    drop(launch.start());
    let file = &converted_files(&launch)[0];
    let whole = fs::read(file).unwrap();
    fs::write(file, &whole[..whole.len() / 2]).unwrap();
    fs::write(file.with_extension("partial"), "what a killed conversion left").unwrap();

    fs::rename(folder, launch.path("renamed")).unwrap();
    assert!(converted(&launch.clone().set("--model-path", launch.path("renamed")).start()));
    assert!(fs::read(file).unwrap() == whole);
    assert_eq!(converted_files(&launch).len(), 1);
}

#[test]
fn the_file_formats_of_transformers_4_convert_to_the_same_bytes() {
    for model in [Model::Generated("llama3"), Model::Generated("qwen2-yarn"), Model::Hybrid] {
        let (launch, folder) = on_a_copy(model);
        drop(launch.start());

        let config = folder.join("config.json");
        edit_json(&config, |config| {
            let mut rope = config["rope_parameters"].take();
            config["rope_theta"] = rope["rope_theta"].take();
            rope["type"] = rope["rope_type"].take();
            config["rope_scaling"] = rope;
            config["time_step_limit"] = "unbounded".into();
        });
        let text = fs::read_to_string(&config).unwrap().replace("\"unbounded\"", "[0.0, Infinity]");
        let text = text.replace("linear_attention", "mamba").replace("full_attention", "attention");
        fs::write(config, text).unwrap();
        edit_json(&folder.join("tokenizer.json"), |tokenizer| {
            for merge in tokenizer["model"]["merges"].as_array_mut().unwrap() {
                *merge = [0, 1].map(|side| merge[side].as_str().unwrap()).join(" ").into();
            }
        });
        let template = folder.join("chat_template.jinja");
        edit_json(&folder.join("tokenizer_config.json"), |options| {
            options["chat_template"] = fs::read_to_string(&template).unwrap().into();
            options["eos_token"] = json!({"content": options["eos_token"]});
        });
        fs::remove_file(template).unwrap();

        drop(launch.start());
        let files: Vec<_> = converted_files(&launch).iter().flat_map(fs::read).collect();
        assert!(files.len() == 2 && files[0] == files[1], "{model:?}");
    }
}

#[test]
fn a_new_chat_template_is_used_and_keeps_snapshots_valid() {
    let (launch, folder) = on_a_copy(Model::Llama);
    let prompt = |server: &Server| {
        server.post("/tokenize_chat", json!({"messages": [user("Hi")]})).ok()["token_ids"].take()
    };
    let mut server = launch.start();
    save(&server);
    let before = prompt(&server);

    let template = folder.join("chat_template.jinja");
    fs::write(&template, format!("New. {}", fs::read_to_string(&template).unwrap())).unwrap();
    server.restart();
    assert_ne!(prompt(&server), before);
    restore(&server).ok();
}

#[test]
fn a_remembered_digest_does_not_outlive_an_edit_in_place() {
    let (launch, file) = on_a_copy(Model::SlidingWindow);
    // Only a file that has been still for a moment is remembered.
    std::thread::sleep(Duration::from_secs(3));
    let mut server = launch.start();
    // The other note is the measurement of batching.
    assert_eq!(files_in(&launch.path("model-cache/notes")).len(), 2);
    save(&server);
    server.restart();
    restore(&server).ok();

    assert!(server.terminate().success());
    change_a_weight_quietly(&file);
    server.restart();
    assert_says(&restore(&server).error(409, "incompatible"), &["weights"]);
}

#[test]
fn a_restarted_worker_does_not_load_weights_that_changed_under_the_server() {
    let (launch, file) = on_a_copy(Model::SlidingWindow);
    let server = launch.start();
    let before = signature(&server);
    change_a_weight_quietly(&file);
    kill_process(server.worker_pid(), Signal::KILL).unwrap();
    wait_for("the refusal", || server.log().contains("has changed since").then_some(()));
    assert_eq!(server.get("/health").status, 503);

    change_a_weight_quietly(&file);
    wait_for("the original to be served", || (server.get("/health").status == 200).then_some(()));
    assert_eq!(signature(&server), before);
}
