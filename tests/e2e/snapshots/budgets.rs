//! A turn costs its own state, and the store stays within what it was given.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use super::disk_use;
use crate::support::*;

fn gigabytes(bytes: u64) -> String {
    format!("{:.9}", bytes as f64 / f64::from(1 << 30))
}

/// What the store takes once all is written, without the index's log.
fn at_rest(server: &mut Server) -> u64 {
    assert!(server.terminate().success());
    let bytes = disk_use(&server.launch.store());
    server.restart();
    bytes
}

#[test]
fn a_turn_adds_its_own_state_and_a_fork_adds_none() {
    let mut server = Launch::new(Model::SmolLm2)
        .set("--max-running-requests", "1")
        .set("--context-length", "2560")
        .start();
    let mut chat = Dialogue::named("c");
    chat.say(&server, filler(0, 2000));
    let token_bytes = chat.save(&server)["size_bytes"].as_u64().unwrap() / (chat.tokens - 1);
    let (tokens, bytes) = (chat.tokens, at_rest(&mut server));
    for turn in 0..6 {
        chat.say(&server, format!("Question {turn}?")).reused();
        chat.save(&server);
    }
    let after_turns = at_rest(&mut server);
    let ratio = (after_turns - bytes) as f64 / ((chat.tokens - tokens) * token_bytes) as f64;
    assert!((0.9..=1.25).contains(&ratio), "turns added {ratio} times their state");

    for fork in 0..100 {
        server
            .post(
                "/fork_snapshot",
                json!({"conversation_id": "c", "to_conversation_id": format!("f{fork}")}),
            )
            .ok();
    }
    let growth = at_rest(&mut server) as f64 / after_turns as f64;
    assert!(growth <= 1.15, "forks grew the store {growth} times");
    println!("turns: {ratio:.3} times their state; a hundred forks: {growth:.3} times the store");
}

#[test]
fn disk_and_ram_stay_within_budget_under_ten_times_the_traffic() {
    let (disk, ram) = (12 << 20, 3 << 20);
    let launch = Launch::new(Model::Llama)
        .set("--max-disk-gb", gigabytes(disk))
        .set("--max-warm-memory-gb", gigabytes(ram));
    let server = launch.start();
    let mut kept = Dialogue::named("kept");
    kept.say(&server, filler(0, 300));
    let token_bytes = kept.save(&server)["size_bytes"].as_u64().unwrap() / kept.tokens;

    let (mut traffic, mut fullest) = (0, 0);
    for topic in 1.. {
        let mut chat =
            Dialogue { id: (topic % 2 == 0).then(|| format!("c{topic}")), ..Dialogue::default() };
        traffic += chat
            .say_with(&server, filler(topic, 900), json!({"max_tokens": 2}))
            .count("computed_tokens")
            * token_bytes;
        fullest = fullest.max(disk_use(&launch.store()));
        assert!(
            server.post("/snapshot_stats", json!({})).ok()["ram"]["used_bytes"].as_u64().unwrap()
                <= ram
        );
        if traffic > 10 * disk {
            chat.say(&server, "The latest is still here").reused();
            break;
        }
    }
    assert!((disk / 2..=disk).contains(&fullest), "{fullest} bytes of {disk}");
    kept.say(&server, "And so is the save").reused();
}

#[test]
fn twenty_requests_on_a_tiny_ram_budget_can_all_be_saved_afterwards() {
    for model in Model::KINDS {
        let server = Launch::new(model).set("--max-warm-memory-gb", "0.0001").start();
        let start = |n| {
            let mut chat = Dialogue::default();
            chat.say_with(&server, filler(n, 200), json!({"rid": format!("r{n}")}));
            chat
        };
        for (n, mut chat) in (0..20).map(start).collect::<Vec<_>>().into_iter().enumerate() {
            assert_eq!(
                server.post("/save_snapshot", json!({"rid": format!("r{n}")})).ok()["token_count"],
                chat.tokens
            );
            chat.say(&server, "Next").reused();
        }
    }
}

#[test]
fn saves_that_fill_the_budget_are_kept_and_the_next_gets_507() {
    let server = Launch::new(Model::Llama).set("--max-disk-gb", gigabytes(8 << 20)).start();
    let save = |n: usize| {
        Dialogue::default().say_with(&server, filler(n, 900), json!({"rid": format!("r{n}")}));
        server.post("/save_snapshot", json!({"rid": format!("r{n}")}))
    };
    let refused = (0..100).find(|&n| save(n).status != 200).unwrap();
    save(refused).error(507, "storage_full");
    assert!(refused > 2);
    (0..refused)
        .for_each(|n| drop(restore(&server, json!({"rid": format!("r{n}"), "max_new_tokens": 1}))));

    for n in 0..2 {
        server.post("/delete_conversation", json!({"conversation_id": format!("r{n}")})).ok();
    }
    save(refused).ok();
}

/// A small file system, which takes root to mount.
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

#[test]
fn the_latest_conversations_are_warmed_at_start_if_asked() {
    for (flag, source) in
        [("--snapshot-auto-restore", "ram"), ("--no-snapshot-auto-restore", "disk")]
    {
        let mut server = Launch::new(Model::Llama).args([flag]).start();
        let mut chat = Dialogue::named("c");
        chat.say(&server, filler(1, 300));
        server.restart();
        let tier = || {
            server.post("/get_snapshot_info", json!({"conversation_id": "c"})).ok()["tier"].clone()
        };
        wait_for("warming", || (tier() == source).then_some(()));
        chat.say(&server, "Next").reused().from(source);
    }
}
