//! A turn that was recorded is never lost, and one that was not is never skipped.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use super::faulty::{Fault, Faulty};
use super::support::*;
use crate::domain::{ErrorKind, Tenant, Timestamp};
use crate::store::disk::RealFiles;
use crate::store::open::set_up;
use crate::store::source::Setup;
use crate::store::standalone::Standalone;
use crate::store::{PendingTurn, SaveAs, Store, Tip};

fn begin(it: &Fixture) -> PendingTurn {
    it.tenant.begin("c").unwrap()
}

#[test]
fn a_turn_whose_pieces_a_crash_took_stays_listed_until_it_is_computed_again() {
    let mut it = Fixture::new();
    let first = it.tenant.chat("c", "one").id;
    it.flush();
    let lost = it.tenant.chat("c", "two").state();
    it.kill();
    it.reopen();
    it.tick(Timestamp::now()).unwrap();

    let (snapshot, text) = it.tenant.snapshot(&name("c"), &Default::default()).unwrap();
    assert_eq!((snapshot.selector, snapshot.tier, text.state()), (turn(2), None, lost.clone()));
    let copy = Fixture::new();
    copy.tenant.imported("c", &it.tenant.exported("c", None)).unwrap();
    assert_eq!(copy.tenant.head_of("c").unwrap().transcript, lost.transcript);

    let again = it.tenant.cache(Some(&it.tenant.pin(first).unwrap()), Some("c"), "TWO");
    it.tenant.replace_state(&begin(&it), &Tip { turn: lost.id, state: lost.id }, &again).unwrap();
    it.restart();
    assert_eq!(it.tenant.reload("c", turn(2)), Ok(again.id));
    assert_eq!(begin(&it).tip.map(|tip| (tip.turn, tip.state.id)), Some((lost.id, again.id)));
    it.assert_empties();
}

#[test]
fn after_an_unrecorded_turn_the_head_takes_no_append_until_a_turn_or_a_save_is_recorded() {
    for (disk_is_dead, by_save) in [(false, false), (true, false), (false, true)] {
        let files = Arc::<Faulty>::default();
        let mut it = Fixture::on(scratch(), files.clone(), |_| {});
        let first = it.tenant.chat("c", "one");
        it.flush();
        let (running, second) = (begin(&it), it.tenant.cache(Some(&first), Some("c"), "two"));
        files.arm(if disk_is_dead { Fault::From(0) } else { Fault::Once(0) });
        it.tenant.finish(&running, &second, listed_turn()).unwrap_err();
        it.tenant.note_unrecorded(&running, second.id).unwrap();
        drop(running);
        files.disarm();
        assert_eq!(kind(begin(&it).confirm_latest()), ErrorKind::Conflict);
        assert_eq!(it.tenant.latest_turn(&name("c")).unwrap().unwrap().tip.turn, second.id);

        if by_save {
            it.tenant.keep("c", &second, SaveAs::default()).unwrap();
        } else {
            it.tick(Timestamp::now()).unwrap();
            it.kill();
            it.reopen();
            assert_eq!(kind(begin(&it).confirm_latest()), ErrorKind::Conflict);
            assert_eq!(kind(it.tenant.latest_turn(&name("c"))), ErrorKind::Conflict);
            it.tenant.chat("c", "two");
        }
        begin(&it).confirm_latest().unwrap();
    }
}

#[test]
fn a_clock_that_steps_back_hides_no_turn() {
    for min_interval in [Duration::ZERO, Duration::from_micros(1)] {
        let dir = scratch();
        let config = crate::config::StoreConfig { min_interval, ..config(dir.path()) };
        let time = Arc::new(AtomicI64::new(Timestamp::now().0));
        let shared = time.clone();
        let clock = Arc::new(move || Timestamp(shared.fetch_add(10, Relaxed)));
        let setup = Setup { clock, ..set_up(&config, Arc::new(RealFiles)).unwrap() };
        let store = Store::on(Arc::new(Standalone::open(setup).unwrap()), &config);
        let tenant = store.tenant(&Tenant::default());
        for number in 1..=15 {
            time.fetch_sub(if number == 11 { 600_000_000 } else { 0 }, Relaxed);
            tenant.chat("c", "turn");
        }
        assert_eq!(tenant.listed("c"), "6 7 8 9 10 11 12 13 14 15");
    }
}

#[test]
fn the_index_grows_in_proportion_to_the_turns() {
    let it = Fixture::new();
    let [early, late] = [0; 2].map(|_| {
        let before = it.disk().index().file_bytes();
        for _ in 0..300 {
            it.tenant.chat("c", "x");
            it.store.source().cache().write_behind(Duration::ZERO).unwrap();
        }
        it.disk().index().file_bytes() - before
    });
    assert!(late < early * 3 / 2, "{early} then {late}");
    it.assert_empties();
}

#[test]
fn retention_ends_idle_conversations_but_none_that_has_a_save_or_a_running_turn() {
    let hour = Duration::from_secs(3600);
    let it = Fixture::with(|config| config.conversation_retention = Some(hour));
    it.tenant.chat("idle", "the idle words");
    it.tenant.chat("c", "one");
    it.tenant.save_as("saved", &it.tenant.chat("saved", "one"), turn(1));
    it.flush();
    let (running, count) = (begin(&it), || it.store.gauges().conversations);

    it.tick(Timestamp::now().after(hour / 2)).unwrap();
    assert_eq!(count(), 3);
    it.tick(Timestamp::now().after(hour * 2)).unwrap();
    assert_eq!((count(), it.holds(b"the idle words")), (2, false));
    drop(running);
    it.tick(Timestamp::now().after(hour * 2)).unwrap();
    assert_eq!((count(), it.tenant.listed("saved").as_str()), (1, "1"));
}

#[test]
fn a_conversations_responses_go_with_it() {
    let it = Fixture::new();
    it.tenant.respond("resp_1", &it.tenant.chat("c", "secret")).unwrap();
    it.tenant.delete_conversation(&name("c")).unwrap();
    assert!(it.tenant.stored("resp_1").is_none() && !it.holds(b"secret"));
}
