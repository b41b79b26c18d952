//! What is written, what is kept where, and what goes when room runs out.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::faulty::{Fault, Faulty};
use super::support::*;
use crate::domain::{ErrorKind, Owner, StateId, Tenant, Tier, Timestamp};
use crate::store::disk::{Purpose, RealFiles};
use crate::store::ledger::Ledger;
use crate::store::{SaveAs, Store, TurnEnd, WritePolicy};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// Text whose state takes about `kib`.
fn text(seed: impl std::fmt::Display, kib: usize) -> String {
    format!("{seed:-<width$}", width = kib * 1024 / BYTES_A_TOKEN - 1)
}

#[test]
fn a_turn_writes_its_own_state_and_text_however_long_the_conversation() {
    let it = Fixture::new();
    let words: String = (0..1500).map(|number| format!("{number} ")).collect();
    it.tenant.save_as("c", &it.tenant.chat("c", &words), turn(1));
    let (before, mut reported) = (disk_use(&it.config.dir.join("objects")), 0);
    for number in 0..10 {
        let state = it.tenant.chat("c", &text(number, 64));
        reported += it.tenant.keep("c", &state, SaveAs::default()).unwrap().1;
    }
    it.disk().collect().unwrap();
    let added = disk_use(&it.config.dir.join("objects")) - before;
    assert!(added <= 10 * (64 << 10) * 4 / 3, "{added}");
    // The text was written with its turn.
    assert!((10 * (64 << 10)..added).contains(&reported), "{added} {reported}");
}

#[test]
fn both_tiers_keep_their_budgets_under_tenfold_traffic_and_every_save_stays() {
    let (disk, ram) = (2 << 20, 256 << 10);
    let dir = scratch();
    let mut config = config(dir.path());
    (config.max_disk_bytes, config.max_ram_bytes) = (disk, ram);
    let store = Store::open(&config, Vec::new()).unwrap();
    let tenant = store.tenant(&Tenant::default());
    let saved = tenant.save_as("saved", &tenant.chat("saved", &text("saved", 64)), turn(1));
    std::thread::scope(|scope| {
        for client in 0..2 {
            let (tenant, config) = (&tenant, &config);
            scope.spawn(move || {
                for number in 0..160 {
                    let (who, words) =
                        (format!("{client}-{}", number / 8), format!("{client}{number}"));
                    match number % 2 {
                        0 => tenant.read_back(&tenant.chat(&who, &text(words, 64))).unwrap(),
                        _ => tenant.read_back(&tenant.cache(None, None, &text(words, 64))).unwrap(),
                    };
                    assert!(disk_use(&config.dir) <= disk, "{}", disk_use(&config.dir));
                }
            });
        }
    });
    assert!(store.gauges().ram_bytes <= ram, "{:?}", store.gauges());
    assert!(disk_use(&config.dir) > disk / 2);
    assert_eq!(tenant.reload("saved", turn(1)), Ok(saved.state));
    store.close().unwrap();
}

/// Each state goes to the disk at once.
fn small_and_without_ram() -> Fixture {
    Fixture::with(|config| (config.max_disk_bytes, config.max_ram_bytes) = (1 << 20, 0))
}

#[test]
fn heads_and_branches_make_way_and_stay_listed() {
    let mut it = small_and_without_ram();
    let end = TurnEnd { selector: Some(branch("b")), ..listed_turn() };
    let branched = it.tenant.chat_from(None, "c", &text("branch", 64), end).id;
    for number in 0..30 {
        it.tenant.chat(&number.to_string(), &text(number, 64));
    }
    let saved = it.tenant.save_as("c", &it.tenant.cache(None, None, &text("saved", 128)), turn(9));

    it.restart();
    let (on_branch, _) = it.tenant.snapshot(&name("c"), &branch("b").into()).unwrap();
    assert_eq!((on_branch.turn, on_branch.tier), (branched, None));
    assert_eq!(it.tenant.reload("c", turn(9)), Ok(saved.state));
    let is_text_only = |n: u32| it.tenant.head_of(&n.to_string()).unwrap().is_text_only();
    assert!(is_text_only(0) && !is_text_only(29));
    it.tick(Timestamp::now()).unwrap();
    assert_eq!(it.store.gauges().snapshots, 32);
    it.assert_empties();
}

#[test]
fn turns_that_a_branch_has_left_behind_make_way() {
    let mut it = small_and_without_ram();
    let mut latest = None;
    for number in 0..20 {
        let end = TurnEnd { selector: Some(branch("b")), ..listed_turn() };
        latest = Some(it.tenant.chat_from(None, "c", &text(number, 64), end).id);
    }
    it.tenant.save_as("other", &it.tenant.cache(None, None, &text("saved", 128)), turn(1));
    it.restart();
    assert_eq!(it.tenant.reload("c", branch("b")).ok(), latest);
}

#[test]
fn a_turn_that_is_still_in_ram_does_not_make_its_ledger_due() {
    let it = Fixture::new();
    it.tenant.chat("c", "one");
    it.tenant.conversations("", 1, None).unwrap();
    assert_eq!(it.disk().index().due(Timestamp::now()).unwrap().len(), 0);
}

#[test]
fn a_save_takes_the_room_of_its_own_conversations_turns() {
    let mut it = small_and_without_ram();
    for number in 0..15 {
        it.tenant.chat_from(None, "c", &text(number, 64), listed_turn());
    }
    // A probe is not written ahead of its save.
    let (state, fresh) = extend(None, None, &text("saved", 128));
    let saved = it.tenant.save_as(
        "c",
        &it.tenant.put_as(state, fresh, WritePolicy::IfNamed).unwrap(),
        turn(99),
    );
    it.restart();
    assert_eq!(it.tenant.reload("c", turn(99)), Ok(saved.state));
    it.assert_empties();
}

#[test]
fn an_import_that_does_not_fit_is_refused_and_evicts_no_part_of_itself() {
    let source = Fixture::new();
    for number in 0..20 {
        source.tenant.save_as(
            "c",
            &source.tenant.cache(None, None, &text(number, 64)),
            turn(number),
        );
    }
    let it = small_and_without_ram();
    let outcome = it.tenant.imported("c", &source.tenant.exported("c", None));
    assert_eq!(kind(outcome), ErrorKind::StorageFull);
    it.assert_empties();
}

/// Saves 400 KiB, and ends `obstacle` only once the save waits.
fn save_behind<T>(it: &Fixture, obstacle: T) {
    // A probe is not written ahead of its save.
    let (state, fresh) = extend(None, None, &text("saved", 400));
    let state = it.tenant.put_as(state, fresh, WritePolicy::IfNamed).unwrap();
    std::thread::scope(|scope| {
        let save = scope.spawn(|| it.tenant.keep("saved", &state, at(turn(1))));
        while !it.disk().in_use().files().someone_waits() && !save.is_finished() {
            std::thread::yield_now();
        }
        drop(obstacle);
        save.join().unwrap().unwrap();
    });
}

#[test]
fn a_save_waits_for_the_room_that_another_write_was_promised() {
    let it = Fixture::with(|config| config.max_disk_bytes = 1 << 20);
    let tenant = it.tenant.cache(None, None, "any").scope().tenant;
    save_behind(&it, it.disk().reserve(tenant, 400 << 10, Purpose::Foreground).unwrap());
}

#[test]
fn nothing_is_evicted_while_the_index_may_lack_a_name() {
    let it = small_and_without_ram();
    let cached = it.tenant.cache(None, None, &text("cached", 400));
    let (id, scope) = (cached.id, cached.scope());
    drop(cached);
    it.disk().suspect(scope.owner(&(&name("c")).into()));
    assert_eq!(
        kind(it.disk().reserve(scope.tenant, 400 << 10, Purpose::Foreground)),
        ErrorKind::Unavailable
    );
    assert_eq!(it.tenant.read_back(&it.tenant.pin(id).unwrap()), Ok(Tier::Disk));
}

#[test]
fn writers_that_evict_side_by_side_refuse_no_save() {
    let it = Fixture::with(|config| (config.max_disk_bytes, config.max_ram_bytes) = (2 << 20, 0));
    std::thread::scope(|scope| {
        for client in 0..4 {
            let (tenant, who) = (&it.tenant, client.to_string());
            scope.spawn(move || {
                for number in 0..200 {
                    let state = tenant.cache(None, None, &text(format!("{who} {number}"), 64));
                    tenant.save_as(&who, &state, turn(1));
                    tenant.delete(&who, turn(1)).unwrap();
                }
            });
        }
    });
}

#[test]
fn when_saves_fill_the_budget_a_save_is_refused_nothing_is_dropped_and_chat_goes_on() {
    let it = Fixture::with(|config| config.max_disk_bytes = 1 << 20);
    let save = |number| {
        let state = it.tenant.cache(None, None, &text(number, 100));
        it.tenant.keep("c", &state, at(turn(number)))
    };
    let saved: Vec<_> = (1..).map_while(|number| save(number).ok()).collect();
    assert!(saved.len() > 3);
    assert_eq!(kind(save(99)), ErrorKind::StorageFull);
    for (snapshot, _) in saved {
        assert_eq!(it.tenant.reload("c", snapshot.selector), Ok(snapshot.state));
    }

    it.tenant.chat("chat", &text("chat", 200));
    assert!(it.store.source().cache().write_behind(Duration::ZERO).is_err());
    assert_eq!(it.tenant.read_back(&it.tenant.chat("chat", "goes on")), Ok(Tier::Ram));

    it.tenant.delete("c", turn(1)).unwrap();
    save(99).unwrap();
    assert!(disk_use(&it.config.dir) <= 1 << 20);
    assert_eq!(kind(it.store.close()), ErrorKind::StorageFull, "a head is left behind");
}

#[test]
fn on_a_full_disk_an_overwrite_fails_cleanly_and_a_delete_still_works() {
    let files = Arc::<Faulty>::default();
    let it = Fixture::on(scratch(), files.clone(), |_| {});
    let old = it.tenant.save_as("c", &it.tenant.cache(None, None, "old"), turn(1));
    it.tenant.save_as("c", &it.tenant.cache(None, None, "spare"), turn(2));
    let (new, before) = (it.tenant.cache(None, None, "new"), it.files(""));

    files.arm(Fault::Once(2));
    assert_eq!(kind(it.tenant.keep("c", &new, at(turn(1)))), ErrorKind::StorageFull);
    assert_eq!((it.files(""), it.tenant.reload("c", turn(1))), (before, Ok(old.state)));
    files.arm(Fault::Once(1));
    it.tenant.delete("c", turn(2)).unwrap();
    assert!(files.disarm());
    it.tenant.save_as("c", &new, turn(1));
}

/// Unlike a pin, this does not count as a use.
fn is_stored(it: &Fixture, id: StateId) -> bool {
    let key = it.disk().vault().scope(&Tenant::default()).state(id);
    it.disk().index().state(key).unwrap().is_some_and(|row| row.is_whole())
}

#[test]
fn a_state_that_one_other_has_continued_goes_before_older_ones() {
    let it = small_and_without_ram();
    let older = it.tenant.cache(None, None, &text("older", 64)).id;
    let first = it.tenant.cache(None, None, &text("first", 64)).id;
    let (mut second, fresh) = extend(None, None, &text("second", 64));
    second.parent = Some(first);
    it.tenant.put_as(second, fresh, WritePolicy::Behind).unwrap();

    for number in 0.. {
        assert!(is_stored(&it, older), "{number}");
        if !is_stored(&it, first) {
            break;
        }
        it.tenant.cache(None, None, &text(number, 8));
    }
}

#[test]
fn the_least_recently_used_go_first_whatever_their_rank_and_heads_keep_their_text() {
    let it = Fixture::with(|config| config.max_disk_bytes = 1 << 20);
    let first = it.tenant.chat("c", &text("first", 128)).id;
    let head = it.tenant.chat_from(None, "c", &text("head", 128), listed_turn()).id;
    let anonymous = it.tenant.cache(None, None, &text("anonymous", 128)).id;
    it.flush();
    let (mut left, mut gone) = (vec![head, first, anonymous], Vec::new());
    for number in 1.. {
        it.tenant.save_as("filler", &it.tenant.cache(None, None, &text(number, 32)), turn(number));
        gone.extend(left.extract_if(.., |id| !is_stored(&it, *id)));
        if left.is_empty() {
            break;
        }
    }
    assert_eq!(gone, [first, head, anonymous]);
    assert_eq!(it.tenant.listed("c"), "1 2");

    let text_only = it.tenant.head_of("c").unwrap();
    assert!(text_only.is_text_only() && text_only.id == head);
    assert_eq!(it.tenant.find(text_only.keys[0], 5), Ok(Vec::new()));
}

#[test]
fn states_move_down_not_out_of_a_ram_tier_without_room() {
    for ram in [0, 40 << 10] {
        let it = Fixture::with(|config| config.max_ram_bytes = ram);
        let ids: Vec<_> = (0..20).map(|n| it.tenant.cache(None, None, &text(n, 16)).id).collect();
        assert!(it.store.gauges().ram_bytes <= ram);
        for (number, id) in ids.into_iter().enumerate() {
            it.tenant.save_as(&number.to_string(), &it.tenant.pin(id).unwrap(), turn(1));
        }
    }
}

#[test]
fn probes_write_nothing_grow_nothing_and_evict_no_conversation_yet_can_be_saved() {
    let it = Fixture::with(|config| config.max_ram_bytes = 1 << 20);
    let head = it.tenant.chat("c", &text("c", 900));
    it.flush();
    let objects = it.files("objects");
    let probe = |number: u32| {
        let (state, fresh) = extend(None, None, &number.to_string());
        it.tenant.put_as(state, fresh, WritePolicy::IfNamed).unwrap().id
    };
    let ids: Vec<_> = (0..3000).map(probe).collect();
    it.flush();
    assert_eq!((it.files("objects"), it.tenant.read_back(&head)), (objects, Ok(Tier::Ram)));
    assert!(it.store.gauges().ram_bytes <= 1 << 20);
    assert_eq!(kind(it.tenant.pin(ids[0])), ErrorKind::NotFound);
    it.tenant.save_as("p", &it.tenant.pin(ids[2999]).unwrap(), turn(1));
}

#[test]
fn idle_state_expires_but_saves_and_messages_stay_and_responses_last_thirty_days() {
    let it = Fixture::new();
    let saved = it.tenant.save_as("c", &it.tenant.chat("c", "one"), turn(1));
    it.tenant.chat("c", "two");
    it.tenant.chat("c", "three");
    it.tenant.respond("resp_1", &it.tenant.cache(None, None, "stored")).unwrap();
    it.flush();
    let pass = |days| {
        let later = Timestamp::now().after(DAY * days);
        it.clean(later).and_then(|()| it.tick(later)).unwrap();
        it.tenant.stored("resp_1").map(|head| head.is_text_only())
    };
    assert_eq!((pass(6), it.tenant.listed("c").as_str()), (Some(false), "1 2 3"));
    assert_eq!((pass(8), it.tenant.listed("c").as_str()), (Some(true), "1 2 3"));
    assert_eq!(pass(31), None);
    let head = it.tenant.head_of("c").unwrap();
    assert_eq!(head.transcript.chat.as_ref().unwrap().messages.len(), 3);
    assert_eq!(it.tenant.reload("c", turn(1)), Ok(saved.state));
}

#[test]
fn ram_keeps_the_latest_conversations_and_takes_back_what_was_read_from_disk() {
    let it = Fixture::with(|config| config.max_warm_conversations = 2);
    let heads = ["a", "b", "c"].map(|who| it.tenant.chat(who, who));
    it.flush();
    let tiers = || heads.each_ref().map(|head| it.tenant.read_back(head).unwrap());
    assert_eq!(tiers(), [Tier::Disk, Tier::Ram, Tier::Ram]);
    while it.store.source().cache().promote_next() {}
    assert_eq!(tiers(), [Tier::Ram, Tier::Disk, Tier::Ram]);
    it.store.empty_ram().unwrap();
    assert_eq!(tiers(), [Tier::Disk; 3]);
}

#[test]
fn turns_are_written_behind_unasked_and_warmed_at_the_next_start() {
    let eventually = |holds: &dyn Fn() -> bool| {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !holds() {
            assert!(Instant::now() < deadline);
            std::thread::sleep(Duration::from_millis(10));
        }
    };
    let dir = scratch();
    let config = crate::config::StoreConfig { warm_at_start: true, ..config(dir.path()) };
    let store = Store::open(&config, Vec::new()).unwrap();
    let state = store.tenant(&Tenant::default()).chat("c", "one").state();
    eventually(&|| store.gauges().snapshots == 1 && store.gauges().pending_bytes == 0);
    drop(store);

    let store = Store::open(&config, Vec::new()).unwrap();
    let tenant = store.tenant(&Tenant::default());
    eventually(&|| {
        tenant.snapshot(&name("c"), &Default::default()).unwrap().0.tier == Some(Tier::Ram)
    });
    assert_eq!(tenant.find(state.keys[0], 5), Ok(vec![state.id]));
    assert_eq!(tenant.find(prefix(&[1]), 5), Ok(Vec::new()));
}

#[test]
fn turns_that_outrun_the_writer_wait_for_the_disk_and_none_is_forgotten() {
    let mut it = Fixture::new();
    for number in 0..1100 {
        it.tenant.chat(&number.to_string(), "x");
    }
    it.restart();
    assert_eq!(it.store.gauges().conversations, 1100);
}

#[test]
fn an_expiry_that_is_cut_short_anywhere_is_finished_after_a_restart() {
    for operations in 0.. {
        let files = Arc::<Faulty>::default();
        let it = Fixture::on(scratch(), files.clone(), |_| {});
        let brief = SaveAs { ttl: Some(DAY), ..at(turn(1)) };
        it.tenant.keep("c", &it.tenant.cache(None, None, "brief"), brief).unwrap();
        it.disk().sync_index().unwrap();
        let later = Timestamp::now().after(2 * DAY);
        files.arm(Fault::Image(operations));
        it.tick(later).unwrap();
        let Some(image) = files.take_image() else { return assert!(operations > 3) };
        let after = Fixture::on(image, Arc::new(RealFiles), |_| {});
        after.tick(later).unwrap();
        assert_eq!(after.store.gauges().snapshots, 0, "killed at operation {operations}");
    }
}

#[test]
fn a_response_in_use_outlives_the_index_that_knew_of_its_use() {
    let mut it = Fixture::new();
    it.tenant.respond("resp_1", &it.tenant.cache(None, None, "stored")).unwrap();
    let source = it.store.source();
    let mut written = |ledger: &mut Ledger, now: Timestamp| {
        ledger.updated = now.before(40 * DAY);
        Ok(())
    };
    it.flush();
    let response = Owner::Response("resp_1".parse().unwrap());
    let conversation =
        source.conversations().get(it.disk().vault().scope(&Tenant::default()), &response);
    source.change(&conversation, None, Purpose::Delete, &mut written).unwrap();
    it.store.close().unwrap();
    for file in it.files("objects") {
        File::open(file).unwrap().set_modified(SystemTime::now() - 40 * DAY).unwrap();
    }
    std::fs::remove_file(it.config.dir.join("index.sqlite")).unwrap();
    it.reopen();
    it.tick(Timestamp::now()).unwrap();
    assert!(it.tenant.stored("resp_1").is_some());
}
