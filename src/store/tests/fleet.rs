//! Replicas that share nothing but a bucket.

use std::sync::Arc;
use std::time::Duration;

use super::bucket::*;
use super::support::*;
use crate::domain::{ErrorKind, StateId, Tier};
use crate::store::disk::RealFiles;
use crate::store::{PendingTurn, SaveAs};

fn fleet<const N: usize>() -> (Arc<FakeBucket>, [ReplicaFixture; N]) {
    let bucket = Arc::default();
    let replicas = std::array::from_fn(|_| replica(&bucket));
    (bucket, replicas)
}

fn head(it: &Fixture, conversation: &str) -> Option<StateId> {
    it.tenant.head_of(conversation).map(|head| head.id)
}

fn begin_append(it: &Fixture) -> PendingTurn {
    let mut turn = it.tenant.begin("c").unwrap();
    turn.hold_line(None).unwrap();
    turn
}

#[test]
fn a_conversation_goes_round_the_replicas_and_each_fetches_only_what_it_lacks() {
    let (bucket, replicas) = fleet::<3>();
    replicas[0].tenant.cache(None, None, "anonymous");
    for number in 0..9 {
        let it = &replicas[number % 3];
        bucket.lock().fetched.clear();
        if let Some(head) = it.tenant.head_of("c") {
            let pieces = || {
                let scope = it.disk().vault().scope(&Default::default());
                let paths: Vec<_> =
                    head.pieces().map(|it| format!("objects/{}", scope.piece(it.id))).collect();
                bucket.lock().fetched.iter().filter(|path| paths.contains(path)).count()
            };
            std::thread::scope(|threads| {
                threads.spawn(|| it.tenant.read_back(&head).unwrap());
                it.tenant.read_back(&head).unwrap();
            });
            assert_eq!(pieces(), number.min(2));
        }
        it.tenant.chat("c", "turn");
        it.store.empty_ram().unwrap();
    }
    assert!(!bucket.holds(b"anonymous"));

    let newcomer = replica(&bucket);
    assert_eq!(newcomer.tenant.listed("c"), "1 2 3 4 5 6 7 8 9");
    assert_eq!(newcomer.tenant.conversations("", 5, None).unwrap().items[0].snapshots, 9);
    let (snapshot, state) = newcomer.tenant.snapshot(&name("c"), &turn(4).into()).unwrap();
    assert_eq!(
        (snapshot.tier, newcomer.tenant.read_back(&state)),
        (Some(Tier::Remote), Ok(Tier::Remote))
    );
    newcomer.store.empty_ram().unwrap();
    assert_eq!(newcomer.tenant.read_back(&state), Ok(Tier::Disk));
}

#[test]
fn of_two_appends_on_two_replicas_one_is_refused() {
    let (bucket, [a, b]) = fleet();
    a.tenant.chat("c", "start");
    let running = begin_append(&a);
    let loser = a.tenant.cache(running.tip.as_ref().map(|tip| &tip.state), Some("c"), "from a");
    // The rival gets in after the loser's last look at the ledger.
    let rival = b.tenant.clone();
    bucket.lock().before_ledger = Some(Box::new(move || drop(rival.chat("c", "from b"))));
    assert_eq!(kind(a.tenant.finish(&running, &loser, listed_turn())), ErrorKind::Conflict);
    assert_eq!((head(&a, "c"), a.tenant.listed("c").as_str()), (head(&b, "c"), "1 2"));
    assert_ne!(head(&a, "c"), Some(loser.id));
}

#[test]
fn forks_imports_exports_and_responses_work_from_any_replica_and_list_in_pages() {
    let (_bucket, [a, b, c]) = fleet();
    let state = a.tenant.chat("c", "one");
    a.tenant.respond("resp_1", &a.tenant.cache(None, None, "stored")).unwrap();
    b.tenant.forked("c", turn(1), "fork", None).unwrap();
    c.tenant.imported("copy", &b.tenant.exported("fork", None)).unwrap();
    a.tenant.delete_conversation(&name("c")).unwrap();

    assert_eq!(c.tenant.reload("fork", turn(1)), Ok(state.id));
    a.tenant.reload("copy", turn(1)).unwrap();
    b.tenant.read_back(&b.tenant.stored("resp_1").unwrap()).unwrap();
    let first = a.tenant.conversations("", 1, None).unwrap();
    let second = a.tenant.conversations("", 1, first.next_cursor.as_deref()).unwrap();
    let mut names = [&first, &second].map(|page| page.items[0].conversation.as_str());
    names.sort();
    assert_eq!((names, second.next_cursor.is_none()), (["copy", "fork"], true));
}

#[test]
fn a_small_disk_only_caches_so_saves_beyond_it_all_stay() {
    let bucket = Arc::default();
    let it =
        try_replica(&bucket, |it| (it.max_disk_bytes, it.max_ram_bytes) = (1 << 20, 0)).unwrap();
    let save =
        |n| it.tenant.save_as("c", &it.tenant.cache(None, None, &format!("{n:200}")), turn(n));
    for saved in (1..=20).map(save).collect::<Vec<_>>() {
        assert_eq!(it.tenant.reload("c", saved.selector), Ok(saved.state));
        it.flush();
        assert!(disk_use(&it.config.dir) <= 1 << 20);
    }
}

#[test]
fn a_delete_reaches_every_replica_at_its_next_poll_and_the_bucket_in_one_round() {
    let (bucket, [a, b, away]) = fleet();
    a.tenant.chat("c", "the first secret");
    let second = b.tenant.chat("c", "the second secret").id;
    for it in [&a, &b, &away] {
        it.tenant.reload("c", turn(1)).and_then(|_| it.tenant.reload("c", turn(2))).unwrap();
        it.flush();
    }

    a.tenant.delete("c", turn(2)).unwrap();
    assert!(!a.holds(b"second secret") && b.holds(b"second secret"));
    b.poll().unwrap();
    assert!(!b.holds(b"second secret") && b.holds(b"first secret"));
    assert_eq!(kind(b.tenant.pin(second)), ErrorKind::NotFound);

    let running = b.tenant.begin("c").unwrap();
    let late = b.tenant.cache(running.tip.as_ref().map(|tip| &tip.state), Some("c"), "late");
    a.tenant.delete_conversation(&name("c")).unwrap();
    assert_eq!(kind(b.tenant.finish(&running, &late, listed_turn())), ErrorKind::NotFound);
    away.review().unwrap();
    Sweeper::on(&a).round();
    assert!([&a, &b, &away].iter().all(|it| !it.holds(b"secret")));
    assert_eq!([bucket.paths("objects"), bucket.paths("conversations")].concat(), [""; 0]);
}

#[test]
fn while_the_bucket_is_down_turns_go_on_saves_fail_and_the_turns_are_sent_later() {
    let (bucket, [mut a, b]) = fleet();
    a.tenant.chat("c", "one");
    a.tenant.chat("contested", "one");
    bucket.lock().down = true;
    let offline = |it: &Fixture, conversation| {
        let turn = it.tenant.begin(conversation).unwrap();
        assert_eq!(kind(turn.confirm_tip()), ErrorKind::Unavailable);
        it.tenant.chat_from(
            turn.tip.as_ref().map(|tip| &tip.state),
            conversation,
            "offline",
            listed_turn(),
        )
    };
    let (second, _) = (offline(&a, "c"), offline(&a, "contested"));
    assert_eq!(bucket.lock().failures, 1, "only the first turn waits for the bucket");
    assert_eq!(kind(a.tenant.keep("c", &second, SaveAs::default())), ErrorKind::Unavailable);
    assert_eq!(kind(a.tenant.begin("c").unwrap().hold_line(None)), ErrorKind::Unavailable);
    assert!(a.store.close().unwrap_err().message.contains("a head was not written"));

    a.reopen(&bucket);
    offline(&a, "new");
    bucket.lock().down = false;
    let winner = b.tenant.chat("contested", "from b").id;
    a.poll().and_then(|()| a.review()).unwrap();
    assert_eq!(b.tenant.reload("c", turn(2)), Ok(second.id));
    b.tenant.reload("new", turn(1)).unwrap();
    assert_eq!((head(&a, "contested"), head(&b, "contested")), (Some(winner), Some(winner)));
    assert!(b.tenant.listed("contested").starts_with("1 2 diverged-"));
}

#[test]
fn damage_on_either_side_is_served_and_healed_from_the_other() {
    let (bucket, [a, b]) = fleet();
    let state = a.tenant.chat("c", "one").id;
    a.store.empty_ram().unwrap();
    for path in bucket.paths("objects") {
        *bucket.lock().objects.get_mut(&path).unwrap().last_mut().unwrap() ^= 1;
        let fresh = replica(&bucket);
        assert_eq!(kind(fresh.tenant.reload("c", turn(1))), ErrorKind::Corrupt);
        assert_eq!(fresh.store.gauges().damage_found, 1);
        assert_eq!(a.tenant.reload("c", turn(1)), Ok(state));
        assert_eq!(a.tenant.verify(None).unwrap().damaged.len(), 1);
        assert_eq!(fresh.tenant.reload("c", turn(1)), Ok(state));
    }

    b.tenant.reload("c", turn(1)).unwrap();
    b.store.empty_ram().unwrap();
    b.files("objects").iter().for_each(|file| std::fs::write(file, "damaged").unwrap());
    assert_eq!(b.tenant.reload("c", turn(1)), Ok(state));
    b.store.empty_ram().unwrap();
    assert_eq!(
        (b.store.gauges().damage_found, b.tenant.verify(None).unwrap().damaged),
        (2, vec![])
    );
}

#[test]
fn collection_expires_names_and_cold_state_and_stops_at_a_ledger_it_cannot_read() {
    let (bucket, [a]) = fleet();
    let saved = a.tenant.save_as("c", &a.tenant.chat("c", "saved"), turn(1));
    let brief = SaveAs { ttl: Some(Duration::from_secs(60)), ..at(branch("brief")) };
    a.tenant.keep("c", &a.tenant.cache(None, None, "short-lived"), brief).unwrap();
    a.tenant.chat("c", "automatic");
    let mut sweeper = Sweeper::on(&a);
    sweeper.round();
    assert!(!bucket.holds(b"short-lived"));
    assert_eq!(replica(&bucket).tenant.listed("c"), "1 3");

    sweeper.now = sweeper.now.after(a.config.cold_retention);
    sweeper.round();
    let fresh = replica(&bucket);
    assert_eq!((fresh.tenant.listed("c").as_str(), bucket.paths("objects").len()), ("1 3", 3));
    assert_eq!(fresh.tenant.reload("c", turn(1)), Ok(saved.state));
    assert!(fresh.tenant.head_of("c").unwrap().is_text_only());

    let ledger = bucket.paths("conversations").remove(0);
    bucket.lock().objects.get_mut(&ledger).unwrap()[100] ^= 1;
    sweeper.now = sweeper.now.after(a.config.cold_retention);
    assert_eq!(kind(sweeper.step()), ErrorKind::Corrupt);
    a.tenant.delete_conversation(&name("c")).unwrap();
    sweeper.round();
    assert_eq!(bucket.paths("objects"), [""; 0]);
}

#[test]
fn a_folder_of_its_own_never_becomes_a_cache_nor_the_reverse() {
    let (bucket, [cache]) = fleet();
    let own = Fixture::new();
    for it in [&own, &*cache] {
        it.tenant.chat("c", "one");
        it.store.close().unwrap();
    }
    let refusal = open_replica(&own.config, &bucket).err().unwrap();
    assert!(refusal.message.contains("in no bucket"), "{refusal}");
    let refusal = open_with(&cache.config, Arc::new(RealFiles)).err().unwrap();
    assert!(refusal.message.contains("cache of a bucket"), "{refusal}");
}

#[test]
fn an_export_has_the_pieces_of_a_save_whose_state_is_also_a_cold_head() {
    let (bucket, [a]) = fleet();
    let (other, head) = (a.tenant.cache(None, None, "other"), a.tenant.cache(None, None, "head"));
    a.tenant.save_as("c", &head, branch("z"));
    for number in 0..12 {
        a.tenant.save_as("c", &other, branch(&number.to_string()));
    }
    let mut sweeper = Sweeper::on(&a);
    sweeper.now = sweeper.now.after(a.config.cold_retention);
    sweeper.round();
    let (fresh, to) = (replica(&bucket), Fixture::new());
    to.tenant.imported("c", &fresh.tenant.exported("c", None)).unwrap();
    to.tenant.reload("c", branch("z")).unwrap();
}
