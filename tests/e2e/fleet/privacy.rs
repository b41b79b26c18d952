use std::fs;
use std::path::Path;

use super::seaweed::Seaweed;
use super::{CHAT, listed, turn};
use crate::support::{Client, Launch, Model, json};

fn with_file(launch: Launch, flag: &'static str, text: &str) -> Launch {
    let file = launch.path(flag);
    fs::write(&file, text).unwrap();
    launch.set(flag, file)
}

/// The name and the bytes of every file in a folder.
fn contents(path: &Path) -> Vec<Vec<u8>> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| contents(&entry.unwrap().path())).collect(),
        Err(_) => vec![[path.as_os_str().as_encoded_bytes(), &fs::read(path).unwrap()].concat()],
    }
}

#[test]
fn with_encryption_no_marker_token_or_name_appears_on_disk_or_in_the_bucket() {
    let bucket = Seaweed::start();
    let (name, marker) = ("the-secret-name", "the quick marker");
    for (prefix, encrypted) in [("plain", false), ("encrypted", true)] {
        let plain = || bucket.replica(Model::Llama, prefix);
        let keyed = |digit: &str| with_file(plain(), "--encryption-key-file", &digit.repeat(64));
        let launch = || if encrypted { keyed("1") } else { plain() };
        let mut server = launch().start();
        server.chat(turn(name, marker, "full"));
        let info = server.post("/get_snapshot_info", json!({"conversation_id": name})).ok();
        let ids = info["metadata"]["fill_ids"].as_array().unwrap().iter();
        let tokens: Vec<u8> =
            ids.flat_map(|id| (id.as_u64().unwrap() as u32).to_le_bytes()).collect();
        assert!(server.terminate().success());

        // Without a key every trace shows, so the search works.
        for files in [contents(&server.launch.store()), bucket.contents(prefix)] {
            for trace in [name.as_bytes(), marker.as_bytes(), &tokens[..32]] {
                let shows =
                    files.iter().any(|file| file.windows(trace.len()).any(|it| it == trace));
                assert_eq!(shows, !encrypted);
            }
        }
        assert_eq!(
            launch().start().chat(turn(name, "More", "append"))["reuse"]["source"],
            "remote"
        );
        if encrypted {
            assert!(
                keyed("2").fails().contains("no key in --encryption-key-file opens the bucket")
            );
            assert!(plain().fails().contains("the bucket is encrypted"));
        }
    }
}

#[test]
fn a_tenant_reuses_nothing_of_another_in_any_tier() {
    let bucket = Seaweed::start();
    let tenants: String =
        (0..5).map(|n| format!("[tenants.t{n}]\nkey = \"key-of-tenant-{n}\"\n")).collect();
    let launch = || with_file(bucket.replica(Model::Llama, "tenants"), "--tenant-keys", &tenants);
    let prompt = "The same long prompt from everyone. ".repeat(4);
    let (owner, mut strangers) = ("key-of-tenant-0", (1..).map(|n| format!("key-of-tenant-{n}")));
    let source = |client: &Client, conversation| {
        client.chat(turn(conversation, &prompt, "full"))["reuse"]["source"].clone()
    };
    let mut check = |server: &Client, tiers: &[&str]| {
        let stranger = server.with_key(&strangers.next().unwrap());
        assert_eq!(listed(&stranger, "c"), 0);
        stranger.post(CHAT, turn("c", "More", "append")).error(404, "not_found");
        stranger.post("/restore_snapshot", json!({"conversation_id": "c"})).error(404, "not_found");
        assert_eq!(source(&stranger, "c"), "none", "in {tiers:?}");
        // The state was there to be had.
        let own = source(&server.with_key(owner), "c");
        assert!(tiers.iter().any(|tier| own == *tier), "{own} is not one of {tiers:?}");
    };

    let mut server =
        launch().set("--max-running-requests", "2").args(["--no-snapshot-auto-restore"]).start();
    assert_eq!(source(&server.with_key(owner), "c"), "none");
    check(&server, &["resident"]);
    server.launch = server.launch.clone().set("--max-running-requests", "1");
    server.restart();
    check(&server, &["disk"]);
    check(&server, &["ram", "disk"]);
    check(&launch().start(), &["remote"]);
}
