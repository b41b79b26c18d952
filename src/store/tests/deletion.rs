//! What was deleted is gone from every tier when the call answers, and stays gone.

use super::support::*;
use crate::domain::ErrorKind::NotFound;
use crate::store::SaveAs;

#[test]
fn deleting_a_conversation_leaves_no_trace_of_it_in_any_file() {
    let mut it = Fixture::new();
    let shelf = &it.shelf;
    let kept = shelf.save_as("other", &shelf.chat("other", "innocent"), turn(1));
    let anonymous = shelf.cache(None, None, "the anonymous start");
    let saved = shelf.cache(Some(&anonymous), None, "the saved part");
    shelf.save_as("the name", &saved, branch("the branch"));
    let written = shelf.chat("the name", "the written turn");
    let aborted = shelf.cache(Some(&written), Some("the name"), "the aborted turn");
    it.flush();
    let unwritten = shelf.chat("the name", "the unwritten turn");
    let states = [anonymous, saved, written, aborted, unwritten].map(|held| held.state());
    let traces =
        ["the anonymous", "the saved", "the name", "the branch", "the written", "the aborted"];
    assert!(traces.iter().all(|trace| it.holds(trace.as_bytes())));

    assert_eq!(shelf.delete_conversation(&name("the name")).unwrap().snapshots, 3);
    assert_eq!(traces.iter().find(|trace| it.holds(trace.as_bytes())), None);
    assert_eq!((it.files("objects").len(), it.store.gauges().ram_bytes), (2, kept.size_bytes));
    for _ in 0..2 {
        for state in &states {
            assert_eq!(kind(it.shelf.pin(state.id)), NotFound);
            assert_eq!(it.shelf.find(state.keys[0], 5), Ok(Vec::new()));
        }
        assert!(it.shelf.head(&name("the name")).unwrap().is_none());
        assert_eq!(it.shelf.restore("other", turn(1)), Ok(kept.state));
        it.restart();
    }
}

#[test]
fn a_state_that_a_request_still_holds_can_be_read_but_not_brought_back() {
    let it = Fixture::new();
    let held = it.shelf.chat("c", "secret");
    it.store.empty_ram().unwrap();
    it.shelf.delete_conversation(&name("c")).unwrap();

    it.shelf.read_back(&held).unwrap();
    assert_eq!(kind(it.shelf.save(&name("c"), &held, SaveAs::default())), NotFound);
    assert_eq!(kind(it.shelf.set_head(&name("d"), &held)), NotFound);
    assert_eq!(kind(it.shelf.pin(held.id)), NotFound);
    assert!(!it.holds(b"secret"));
    drop(held);
    it.store.core.collect().unwrap();
    assert_eq!(it.files("objects").len(), 0);
}

#[test]
fn a_delete_voids_the_turn_that_is_running() {
    for (put_first, finishes) in [(true, true), (false, true), (true, false), (false, false)] {
        let it = Fixture::with(|config| config.max_ram_bytes = 0);
        let (shelf, c) = (&it.shelf, name("c"));
        let head = shelf.chat("c", "secret");
        let running = shelf.begin_turn(&c).unwrap();
        let put = || shelf.cache(Some(&head), Some("c"), "more");
        let early = put_first.then(put);
        shelf.delete_conversation(&c).unwrap();
        let state = early.unwrap_or_else(put);

        assert_eq!(kind(shelf.save(&c, &state, SaveAs::default())), NotFound);
        match finishes {
            true => assert_eq!(kind(shelf.finish_turn(running, &state, listed_turn())), NotFound),
            false => shelf.abandon_turn(running, &state),
        }
        it.flush();
        assert!(!it.holds(b"secret") && shelf.head(&c).unwrap().is_none());
        shelf.chat("c", "a new life");
        assert_eq!(shelf.listed("c"), "1");
    }
}

#[test]
fn deleting_a_snapshot_takes_its_state_with_its_last_name_and_the_head_falls_back() {
    let it = Fixture::new();
    let (shelf, c) = (&it.shelf, name("c"));
    let head = || shelf.head(&c).unwrap().map(|head| head.id);
    let first = shelf.chat("c", "one").id;
    let second = shelf.save_as("c", &shelf.chat("c", "the secret"), branch("b")).state;

    shelf.delete_snapshot(&c, &turn(2), None).unwrap();
    assert_eq!((head(), shelf.restore("c", branch("b"))), (Some(second), Ok(second)));
    shelf.delete_snapshot(&c, &branch("b"), None).unwrap();
    assert_eq!((head(), kind(shelf.pin(second))), (Some(first), NotFound));
    assert!(!it.holds(b"the secret"));
    assert_eq!(kind(shelf.delete_snapshot(&c, &branch("b"), None)), NotFound);
    shelf.delete_snapshot(&c, &turn(1), None).unwrap();
    assert_eq!((head(), it.files("objects").len()), (None, 0));
}

#[test]
fn a_delete_spares_a_state_that_another_conversation_has_only_just_named() {
    let mut it = Fixture::new();
    let shared = it.shelf.cache(None, None, "shared");
    it.shelf.save_as("c", &shared, turn(1));
    it.shelf.set_head(&name("d"), &shared).unwrap();
    drop(shared);
    it.shelf.delete_conversation(&name("c")).unwrap();
    it.restart();
    it.shelf.read_back(&it.shelf.head(&name("d")).unwrap().unwrap()).unwrap();
}
