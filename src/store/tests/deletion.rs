//! What was deleted is gone from every tier when the call answers, and stays gone.

use super::support::*;
use crate::domain::ErrorKind::NotFound;
use crate::store::SaveAs;

#[test]
fn deleting_a_conversation_leaves_no_trace_of_it_in_any_file() {
    let mut it = Fixture::new();
    let tenant = &it.tenant;
    let kept = tenant.save_as("other", &tenant.chat("other", "innocent"), turn(1));
    let anonymous = tenant.cache(None, None, "the anonymous start");
    let saved = tenant.cache(Some(&anonymous), None, "the saved part");
    tenant.save_as("the name", &saved, branch("the branch"));
    let written = tenant.chat("the name", "the written turn");
    let aborted = tenant.cache(Some(&written), Some("the name"), "the aborted turn");
    it.flush();
    let unwritten = tenant.chat("the name", "the unwritten turn");
    let states = [anonymous, saved, written, aborted, unwritten].map(|pinned| pinned.state());
    let traces =
        ["the anonymous", "the saved", "the name", "the branch", "the written", "the aborted"];
    assert!(traces.iter().all(|trace| it.holds(trace.as_bytes())));

    assert_eq!(tenant.delete_conversation(&name("the name")).unwrap().snapshots, 3);
    assert_eq!(traces.iter().find(|trace| it.holds(trace.as_bytes())), None);
    assert_eq!((it.files("objects").len(), it.store.gauges().ram_bytes), (2, kept.size_bytes));
    for _ in 0..2 {
        for state in &states {
            assert_eq!(kind(it.tenant.pin(state.id)), NotFound);
            assert_eq!(it.tenant.find(state.keys[0], 5), Ok(Vec::new()));
        }
        assert!(it.tenant.head_of("the name").is_none());
        assert_eq!(it.tenant.reload("other", turn(1)), Ok(kept.state));
        it.restart();
    }
}

#[test]
fn a_state_that_a_request_still_holds_can_be_read_but_not_brought_back() {
    let it = Fixture::new();
    let pinned = it.tenant.chat("c", "secret");
    it.store.empty_ram().unwrap();
    it.tenant.delete_conversation(&name("c")).unwrap();

    it.tenant.read_back(&pinned).unwrap();
    assert_eq!(kind(it.tenant.keep("c", &pinned, SaveAs::default())), NotFound);
    assert_eq!(kind(it.tenant.respond("resp_1", &pinned)), NotFound);
    assert_eq!(kind(it.tenant.pin(pinned.id)), NotFound);
    assert!(!it.holds(b"secret"));
    drop(pinned);
    it.disk().collect().unwrap();
    assert_eq!(it.files("objects").len(), 0);
}

#[test]
fn a_delete_voids_the_turn_that_is_running() {
    for (put_first, finishes) in [(true, true), (false, true), (true, false), (false, false)] {
        let it = Fixture::with(|config| config.max_ram_bytes = 0);
        let (tenant, c) = (&it.tenant, name("c"));
        let head = tenant.chat("c", "secret");
        let running = tenant.begin("c").unwrap();
        let put = || {
            let (state, fresh) = extend(Some(&head), Some("c"), "more");
            tenant.put_to_name(state, fresh, &running.arrival).unwrap()
        };
        let early = put_first.then(put);
        tenant.delete_conversation(&c).unwrap();
        let (state, shield) = early.unwrap_or_else(put);

        if finishes {
            assert_eq!(kind(tenant.finish(&running, &state, listed_turn())), NotFound);
        }
        drop(shield);
        assert_eq!(kind(tenant.keep("c", &state, SaveAs::default())), NotFound);
        it.flush();
        assert!(!it.holds(b"secret") && tenant.head_of("c").is_none());
        tenant.chat("c", "a new life");
        assert_eq!(tenant.listed("c"), "1");
    }
}

#[test]
fn deleting_a_turn_takes_its_state_and_its_lines_fall_back() {
    let it = Fixture::new();
    let tenant = &it.tenant;
    let head = || tenant.head_of("c").map(|head| head.id);
    let first = tenant.chat("c", "one").id;
    let second = tenant.save_as("c", &tenant.chat("c", "the secret"), branch("b")).state;

    tenant.delete("c", turn(2)).unwrap();
    assert_eq!(tenant.reload("c", branch("b")), Ok(first));
    tenant.delete("c", branch("b")).unwrap();
    assert_eq!((head(), kind(tenant.pin(second))), (Some(first), NotFound));
    assert!(!it.holds(b"the secret"));
    assert_eq!(kind(tenant.delete("c", branch("b"))), NotFound);
    tenant.delete("c", turn(1)).unwrap();
    assert_eq!((head(), it.files("objects").len()), (None, 0));
}

#[test]
fn a_delete_spares_a_state_that_a_response_has_only_just_named() {
    let mut it = Fixture::new();
    let shared = it.tenant.cache(None, None, "shared");
    it.tenant.save_as("c", &shared, turn(1));
    it.tenant.respond("resp_1", &shared).unwrap();
    drop(shared);
    it.tenant.delete_conversation(&name("c")).unwrap();
    it.restart();
    it.tenant.read_back(&it.tenant.stored("resp_1").unwrap()).unwrap();
}

#[test]
fn deleting_one_turn_spares_another_that_is_running() {
    let it = Fixture::new();
    let first = it.tenant.chat("c", "one");
    it.tenant.chat("c", "two");
    let running = it.tenant.begin("c").unwrap();
    let (state, fresh) = extend(Some(&first), Some("c"), "aside");
    let (state, shield) = it.tenant.put_to_name(state, fresh, &running.arrival).unwrap();
    it.tenant.delete("c", turn(2)).unwrap();
    it.tenant.finish(&running, &state, listed_turn()).unwrap();
    drop(shield);
    assert_eq!(it.tenant.reload("c", turn(3)), Ok(state.id));
}
