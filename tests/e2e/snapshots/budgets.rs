//! A turn costs its own state, and the store stays within what it was given.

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
