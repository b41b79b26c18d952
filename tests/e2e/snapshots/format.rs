//! What each version stored stays readable. `tests/fixtures` is never made again, so a failure
//! here means that this build breaks users' stores.
//!
//! Beside each store is a file of calls, with the replies that the build which made it gave.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::Method;

use crate::fleet::Seaweed;
use crate::support::*;

const ADMIN: &str = "admin-key";
/// Another CPU rounds differently. Each expected token leads the next by six times this.
const ROUNDING: f64 = 0.05;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1").join(name)
}

/// Each file's path within a stored folder, and its bytes.
fn contents(name: &str) -> impl Iterator<Item = (String, Vec<u8>)> {
    files(&fixture(name)).into_iter().map(move |file| {
        let path = file.strip_prefix(fixture(name)).unwrap().to_str().unwrap().to_owned();
        (path, fs::read(file).unwrap())
    })
}

fn launch() -> Launch {
    Launch::model_path(fixture("model.gguf"))
        .set("--admin-api-key", ADMIN)
        .set("--tenant-keys", fixture("tenants.toml"))
}

/// Starts a server on a copy of a stored folder.
fn open(launch: Launch, name: &str, with_index: bool) -> Server {
    for (path, bytes) in contents(name).filter(|(path, _)| with_index || path != "index.sqlite") {
        let copy = launch.store().join(path);
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, bytes).unwrap();
    }
    launch.start()
}

/// A later build may add fields to a reply.
fn fits(expected: &Value, actual: &Value) -> bool {
    match (expected, actual) {
        (Value::Object(fields), _) => fields.iter().all(|(name, value)| match name.as_str() {
            "logprob" => (value.as_f64().zip(actual[name].as_f64()))
                .is_some_and(|(then, now)| (then - now).abs() < ROUNDING),
            _ => fits(value, &actual[name]),
        }),
        (Value::Array(then), Value::Array(now)) => {
            then.len() == now.len() && then.iter().zip(now).all(|(then, now)| fits(then, now))
        }
        _ => expected == actual,
    }
}

fn recording(name: &str) -> Vec<Value> {
    let lines = fs::read_to_string(fixture(&format!("{name}.jsonl"))).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn send(server: &Server, call: &Value) -> Value {
    let client = server.with_key(call["key"].as_str().unwrap());
    client.post(call["path"].as_str().unwrap(), call["body"].clone()).ok()
}

/// Lists, reads, verifies, restores and continues, with the tokens and the reuse of the recording.
fn replay(server: &Server, calls: Vec<Value>) {
    let mut reused = 0;
    for call in calls {
        let reply = send(server, &call);
        assert!(reply["damaged"].as_array().is_none_or(Vec::is_empty), "{reply}");
        assert!(fits(&call["reply"], &reply), "the call\n{call}\nnow gets\n{reply}");
        reused += reply["reuse"]["reused_tokens"].as_u64().unwrap_or(0);
    }
    assert!(reused > 100, "the recording reuses only {reused} tokens");
}

/// What was stored can be named again, built on and deleted, and the rest stays sound.
fn build_on(server: &mut Server) {
    let admin = server.with_key(ADMIN);
    let side = json!({"conversation_id": "trip", "branch_name": "side"});
    admin.post("/fork_snapshot", with(side, json!({"to_conversation_id": "new"}))).ok();
    let next = json!({"history": "append", "messages": [user("Next")], "max_tokens": 2});
    admin.chat(with(next, json!({"conversation_id": "new"})));
    let saved = admin.post("/save_snapshot", json!({"conversation_id": "new"})).ok();
    assert_eq!(saved["parent_snapshot"], "new-b-side");
    admin.post("/delete_snapshot", json!({"conversation_id": "long", "branch_name": "b200"})).ok();
    let deleted = admin.post("/delete_conversation", json!({"conversation_id": "trip"})).ok();
    assert_eq!(deleted["deleted_snapshots"], 3);

    server.restart();
    let admin = server.with_key(ADMIN);
    assert_eq!(admin.post("/verify_snapshots", json!({})).ok()["damaged"], json!([]));
    restore(&admin, json!({"conversation_id": "new", "branch_name": "side"}));
    restore(&admin, json!({"conversation_id": "fork"}));
    assert_eq!(admin.post("/snapshot_stats", json!({})).ok()["damage_found"], 0);
}

/// Each turn's number, and its parent's.
fn ancestry(server: &Server, conversation: &str) -> String {
    let listing =
        server.with_key(ADMIN).post("/list_turns", json!({"conversation_id": conversation})).ok();
    let turns = listing["turns"].as_array().unwrap();
    assert!(turns.iter().all(|turn| turn["excerpt"] != ""), "{listing}");
    let describe = |turn: &Value| match turns.iter().find(|it| it["state_id"] == turn["parent"]) {
        Some(parent) => format!("{}<{}", turn["turn_number"], parent["turn_number"]),
        None => turn["turn_number"].to_string(),
    };
    Vec::from_iter(turns.iter().map(describe)).join(" ")
}

/// Each conversation is converted by its first change, in one rename.
#[test]
fn kills_during_the_migration_lose_nothing() {
    for delay in [0, 5, 15, 40, 80] {
        let mut server = open(launch(), "plain", true);
        server.kill9();
        // Without an index, the next start reads every ledger again.
        fs::remove_file(server.launch.store().join("index.sqlite")).unwrap();
        let mut starting = server.launch.spawn();
        std::thread::sleep(Duration::from_millis(delay));
        starting.kill9();

        server.restart();
        let admin = server.with_key(ADMIN);
        let change = json!({"conversation_id": "long", "branch_name": "brief"});
        let save = admin.request(Method::POST, "/save_snapshot").json(&change);
        let saving = std::thread::spawn(|| save.send().ok());
        std::thread::sleep(Duration::from_millis(delay / 4));
        server.kill9();
        saving.join().unwrap();
        server.restart();
        let undone = server.with_key(ADMIN).post("/delete_snapshot", change);
        assert!([200, 404].contains(&undone.status));
        // The conversation has a new time.
        let mut calls = recording("plain");
        calls.retain(|call| call["path"] != "/list_conversations");
        replay(&server, calls);
    }
}

/// An older release refuses a folder whose `format` file has a newer version, before it writes.
#[test]
fn an_opened_folder_says_that_older_releases_cannot_read_it() {
    let server = open(launch(), "plain", true);
    for file in ["format", "format.copy"] {
        assert!(fs::read(server.launch.store().join(file)).unwrap().starts_with(b"SNAPSERV\x03"));
    }
}

#[test]
fn a_folder_opens_whole_with_its_index_and_without() {
    for with_index in [true, false] {
        let mut server = open(launch(), "plain", with_index);
        assert_eq!(ancestry(&server, "trip"), "1 2<1 4<2 5<2");
        replay(&server, recording("plain"));
        build_on(&mut server);
    }
}

#[test]
fn an_encrypted_folder_that_lost_power_opens_whole_with_either_of_its_keys() {
    let keys = fs::read_to_string(fixture("keys")).unwrap();
    for (key, with_index) in keys.lines().zip([true, false]) {
        let launch = launch();
        let file = launch.path("key");
        fs::write(&file, key).unwrap();
        let mut server = open(launch.set("--encryption-key-file", file), "encrypted", with_index);
        replay(&server, recording("encrypted"));
        build_on(&mut server);
    }
}

#[test]
fn a_bucket_opens_whole() {
    let bucket = Seaweed::start();
    contents("bucket").for_each(|(path, bytes)| bucket.put(&format!("old/{path}"), bytes));
    let mut server = bucket.join(launch(), "old").start();
    replay(&server, recording("bucket"));
    build_on(&mut server);
}

#[test]
fn an_exported_file_imports_whole() {
    let server = launch().start();
    import(&server, "trip.export");
    // The file does not say which number its head had.
    assert_eq!(ancestry(&server, "trip"), "1 2<1 3<2 4<2");
    replay(&server, recording("export"));

    // The control: the same question after another state is beyond rounding.
    let mut call = recording("export").pop().unwrap();
    call["body"]["branch_name"] = Value::Null;
    call["body"]["turn_number"] = 1.into();
    assert!(!fits(&call["reply"]["logprobs"], &send(&server, &call)["logprobs"]));
}

#[test]
fn version_2_keeps_all_that_it_added() {
    let (bucket, launch) = (Seaweed::start(), launch());
    let mut newer = 0;
    for (path, bytes) in contents("../format-2/bucket") {
        newer += usize::from(bytes.starts_with(b"SNAPSERV\x02"));
        bucket.put(&format!("old/{path}"), bytes);
    }
    assert_eq!(newer, 7);
    let server = open(bucket.join(launch, "old"), "../format-2/replica", false);
    let admin = server.with_key(ADMIN);

    assert_eq!(listed(&admin, "unsent"), "1 2");
    let append =
        json!({"conversation_id": "unrecorded", "history": "append", "messages": [user("Next")]});
    admin.post("/v1/chat/completions", append).error(409, "conflict");
    let branch = listed(&admin, "rival").strip_prefix("1 2 ").unwrap().to_owned();
    let branch = json!({"conversation_id": "rival", "branch_name": branch});
    assert_eq!(
        admin.post("/restore_snapshot", branch.clone()).ok()["reuse"]["miss_reason"],
        "evicted"
    );
    restore(&admin, branch);
    assert_eq!(contents("../format-2/bucket/owners").count(), 4);

    let sampling = json!({"temperature": 0.7, "top_k": 1, "max_tokens": 5, "ignore_eos": true});
    let once = with(
        sampling,
        json!({"conversation_id": "keyed", "history": "append", "messages": [user("Once")]}),
    );
    let repeat =
        admin.request(Method::POST, "/v1/chat/completions").header("idempotency-key", "turn");
    assert_eq!(
        (&Reply::of(repeat.json(&once)).ok()["turn_number"], listed(&admin, "keyed").as_str()),
        (&json!(2), "1 2")
    );
    let import = admin.request(Method::POST, "/import_snapshot?conversation_id=copy");
    Reply::of(import.body(fs::read(fixture("../format-2/keyed.export")).unwrap())).ok();
    for name in ["keyed", "copy"] {
        let listing = admin.post("/list_snapshots", json!({"conversation_id": name})).ok();
        assert_eq!(listing["snapshots"][1]["metadata"], json!({"step": 2}));
    }
    let ids = fs::read(fixture("../format-2/ids.json")).unwrap();
    let [opened, response]: [String; 2] = serde_json::from_slice(&ids).unwrap();
    assert_eq!(admin.get(&format!("/v1/conversations/{opened}")).ok()["metadata"]["topic"], "demo");
    assert_eq!(admin.get(&format!("/v1/responses/{response}")).ok()["conversation"]["id"], opened);
}

const THIRD: &str = "../format-3";

fn import(server: &Server, name: &str) {
    let request = server.with_key(ADMIN).request(Method::POST, "/import_snapshot");
    Reply::of(request.body(fs::read(fixture(name)).unwrap())).ok();
}

fn assert_sound(server: &Server) {
    let report = server.with_key(ADMIN).post("/verify_snapshots", json!({})).ok();
    assert_eq!(report["damaged"], json!([]));
    assert_ne!(report["checked"], 0);
}

#[test]
fn version_3_keeps_its_tree_in_a_folder_and_in_an_export() {
    for with_index in [true, false] {
        let server = open(launch(), &format!("{THIRD}/plain"), with_index);
        replay(&server, recording(&format!("{THIRD}/plain")));
        assert_sound(&server);
    }
    let server = launch().start();
    import(&server, &format!("{THIRD}/tree.export"));
    replay(&server, recording(&format!("{THIRD}/export")));
}

#[test]
fn version_3_keeps_its_tree_in_an_encrypted_bucket() {
    let bucket = Seaweed::start();
    for (path, bytes) in contents(&format!("{THIRD}/bucket")) {
        assert!(bytes.is_empty() || bytes.starts_with(b"SNAPSERV\x03"), "{path}");
        bucket.put(&format!("old/{path}"), bytes);
    }
    let launch = launch().set("--encryption-key-file", fixture("keys"));
    let server = bucket.join(launch, "old").start();
    replay(&server, recording(&format!("{THIRD}/bucket")));
    assert_sound(&server);
}

#[test]
fn version_3_keeps_pictures_and_the_spans_of_a_window() {
    let seeing = || launch().set("--model-path", fixture(&format!("{THIRD}/seeing/model.gguf")));
    let mut calls = recording(&format!("{THIRD}/pictures"));
    let opened = open(seeing(), &format!("{THIRD}/pictures"), false);
    replay(&opened, calls.clone());
    assert_sound(&opened);

    let imported = seeing().start();
    import(&imported, &format!("{THIRD}/seen.export"));
    // An import saves the automatic snapshots too.
    calls.retain(|call| call["path"] != "/list_turns");
    replay(&imported, calls);
}

/// The recordings would pass in silence if the fixture lacked what they cannot see.
#[test]
fn the_fixture_holds_every_kind_of_file_and_each_names_its_version() {
    for (name, expected) in [("plain", 1..=5), ("encrypted", 1..=5), ("bucket", 1..=6)] {
        let mut kinds = std::collections::BTreeSet::new();
        for (path, bytes) in contents(name).filter(|(_, bytes)| !bytes.is_empty()) {
            if path == "index.sqlite" {
                assert_eq!(bytes[60..64], [0, 0, 0, 1], "SQLite's `user_version`");
                continue;
            }
            assert!(bytes.starts_with(b"SNAPSERV\x01\x00\xfe\xff"), "{name}/{path}");
            kinds.extend(bytes.get(12).filter(|_| !path.starts_with("format")).copied());
        }
        assert_eq!(kinds, expected.collect(), "{name}");
    }
    for folder in ["encrypted/pending", "bucket/notices", "bucket/responses"] {
        assert!(!files(&fixture(folder)).is_empty(), "{folder}");
    }
}
