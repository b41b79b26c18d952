//! A real file system that fills up. These tests mount one, so they need root.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use crate::support::*;

struct SmallDisk<'a>(&'a Path);

impl<'a> SmallDisk<'a> {
    fn mount(at: &'a Path) -> Self {
        std::fs::create_dir(at).unwrap();
        let mounted =
            Command::new("mount").args(["-t", "tmpfs", "-o", "size=16m", "tmpfs"]).arg(at).status();
        assert!(mounted.unwrap().success(), "this test mounts a tmpfs, so it needs root");
        Self(at)
    }

    fn fill(&self) {
        self.leave(0);
    }

    fn leave(&self, bytes: u64) {
        let mut filler =
            File::options().create(true).append(true).open(self.0.join("filler")).unwrap();
        while filler.write_all(&[1; 64 << 10]).is_ok() {}
        filler.set_len(filler.metadata().unwrap().len() - bytes).unwrap();
    }
}

impl Drop for SmallDisk<'_> {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(self.0).status().unwrap();
    }
}

#[test]
fn a_full_disk_refuses_saves_keeps_the_old_version_and_stops_nothing_else() {
    let launch = Launch::new(Model::Hybrid);
    let mount = launch.path("disk");
    let (disk, store) = (SmallDisk::mount(&mount), mount.join("store"));
    let mut server = launch.set("--snapshot-dir", &store).start();
    let (mut chat, mut doomed) = (Dialogue::named("c"), Dialogue::named("doomed"));
    let branch = json!({"conversation_id": "c", "branch_name": "b"});
    chat.say(&server, filler(1, 200));
    let old = server.post("/save_snapshot", branch.clone()).ok();
    doomed.say(&server, "Hello");
    doomed.save(&server);

    let before = files(&store);
    disk.fill();
    chat.say(&server, filler(2, 2000)).reused();
    server.post("/save_snapshot", branch.clone()).error(507, "storage_full");
    assert_eq!(server.post("/get_snapshot_info", branch.clone()).ok()["state_id"], old["state_id"]);
    wait_for("no stray file", || {
        files(&store).iter().all(|file| before.contains(file)).then_some(())
    });
    chat.say(&server, "Chat goes on").reused();
    server.post("/delete_conversation", json!({"conversation_id": "doomed"})).ok();

    std::fs::remove_file(mount.join("filler")).unwrap();
    server.post("/save_snapshot", branch.clone()).ok();
    server.kill9();
    server.restart();
    assert_eq!(restore(&server, branch).0["token_count"], chat.tokens);

    // Nor does it claim a clean stop when a head could not be written.
    disk.fill();
    chat.say(&server, filler(3, 2000));
    assert!(!server.terminate().success());
}

#[test]
fn however_little_room_is_left_a_refusal_changes_nothing_and_a_success_lasts() {
    let launch = Launch::new(Model::Llama);
    let mount = launch.path("disk");
    let disk = SmallDisk::mount(&mount);
    let mut server = launch.set("--snapshot-dir", mount.join("store")).start();
    let mut chat = Dialogue::named("c");
    let states = ["a", "b"].map(|rid| {
        chat.say_with(&server, rid, json!({"rid": rid}));
        (rid, chat.save(&server)["state_id"].clone())
    });
    let branch = json!({"conversation_id": "c", "branch_name": "x"});
    let succeeds = |reply: Reply| {
        assert!([200, 507].contains(&reply.status), "{}", reply.text());
        reply.status == 200
    };
    let (mut held, mut saves) = (Value::Null, 0);
    for blocks in 0..90 {
        disk.leave(blocks * 4096);
        let (rid, state) = states.iter().find(|(_, state)| *state != held).unwrap();
        if succeeds(server.post("/save_snapshot", with(branch.clone(), json!({"rid": rid})))) {
            (held, saves) = (state.clone(), saves + 1);
        }
        let found = server.post("/get_snapshot_info", branch.clone()).json;
        assert_eq!(found["state_id"], held, "with {blocks} blocks free");

        disk.leave(blocks * 4096);
        let fork = json!({"conversation_id": "c", "to_conversation_id": "f"});
        let forked = succeeds(server.post("/fork_snapshot", fork));
        assert_eq!(listed(&server, "f").is_empty(), !forked, "with {blocks} blocks free");
        disk.leave(blocks % 8 * 4096);
        server.post("/delete_conversation", json!({"conversation_id": "f"})).ok();
        std::fs::remove_file(mount.join("filler")).unwrap();
        // With room again, a delete lays the whole ballast.
        server.post("/delete_conversation", json!({"conversation_id": "f"})).ok();
    }
    assert!((1..90).contains(&saves), "{saves} saves succeeded");
    disk.fill();
    server.kill9();
    server.restart();
    assert_eq!(server.post("/get_snapshot_info", branch.clone()).ok()["state_id"], held);
    restore(&server, branch);
}

#[test]
fn cached_states_make_way_on_a_disk_that_is_smaller_than_the_budget() {
    let launch = Launch::new(Model::Llama);
    let mount = launch.path("disk");
    let _disk = SmallDisk::mount(&mount);
    let mut server = launch.set("--snapshot-dir", mount.join("store")).start();
    let mut first = Dialogue::named("first");
    first.say(&server, filler(0, 300));
    let size = server.post("/get_snapshot_info", json!({"conversation_id": "first"})).ok();
    let token_bytes = size["size_bytes"].as_u64().unwrap() / first.tokens;

    let mut traffic = 0;
    for topic in 1.. {
        let turn =
            Dialogue::default().say_with(&server, filler(topic, 900), json!({"max_tokens": 2}));
        traffic += turn.count("computed_tokens") * token_bytes;
        if traffic > 24 << 20 {
            break;
        }
    }
    let mut last = Dialogue::named("last");
    last.say(&server, filler(1000, 3000));
    last.save(&server);
    server.restart();
    first.say(&server, "Next").reused();
    last.say(&server, "Next").reused();
}

#[test]
fn a_server_starts_on_a_full_disk_and_expiry_frees_it() {
    let launch = Launch::new(Model::Llama);
    let mount = launch.path("disk");
    let (disk, store) = (SmallDisk::mount(&mount), mount.join("store"));
    let mut server = launch.set("--snapshot-dir", &store).start();
    let mut chat = Dialogue::named("c");
    chat.say(&server, "Hello");
    chat.save(&server);
    assert!(server.terminate().success());
    let before = files(&store.join("objects")).len();

    disk.fill();
    server.restart();
    assert!(!server.log().contains("rebuilding"));
    assert_eq!(listed(&server, "c"), "1");
    std::fs::remove_file(mount.join("filler")).unwrap();
    server.restart();

    // Under a conversation that has a head, so that this name is all that keeps the state.
    Dialogue::default().say_with(&server, filler(1, 900), json!({"rid": "r", "reuse": "off"}));
    let brief = json!({"rid": "r", "conversation_id": "c", "branch_name": "b", "ttl_seconds": 3});
    server.post("/save_snapshot", brief).ok();
    assert!(server.terminate().success());
    disk.fill();
    server.restart();
    wait_for("the expired state to go", || {
        (files(&store.join("objects")).len() == before).then_some(())
    });
}
