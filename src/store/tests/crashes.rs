//! Every file operation of every change is failed in turn. The store must then hold the old state
//! or the new one, whole, and the new one if the call succeeded.

use std::sync::Arc;
use std::time::Duration;

use super::faulty::{CUTS, Fault, Faulty};
use super::support::*;
use crate::domain::{ErrorKind, Message, Result, Role, Selector, StateId, Timestamp};
use crate::store::disk::RealFiles;
use crate::store::{Redaction, SaveAs, TurnEnd, WritePolicy};

/// Each turn's id, parent, number and messages, and the selectors of the snapshots.
type Contents =
    Vec<(String, Option<StateId>, Vec<(StateId, Option<StateId>, u32, usize)>, Vec<Selector>)>;

/// Every conversation's head, turns and snapshots, each of them read back.
fn contents(it: &Fixture) -> Contents {
    let mut contents = Vec::new();
    for summary in it.tenant.conversations("", usize::MAX, None).unwrap().items {
        let name = summary.conversation;
        let mut turns = Vec::new();
        for turn in it.tenant.turns(&name, usize::MAX, None).unwrap().items {
            let state = it.tenant.tip(&name, &turn.id.into()).unwrap().state;
            // A turn's pieces may go, and never its text.
            if !state.is_text_only() || turn.is_saved && turn.token_count > 0 {
                it.tenant.read_back(&state).unwrap();
            }
            let messages = state.transcript.chat.as_ref().unwrap().messages.len();
            turns.push((turn.id, turn.parent, turn.number, messages));
        }
        let snapshots = it.tenant.snapshots(&name, usize::MAX, None).unwrap().items;
        let selectors = snapshots.into_iter().map(|it| it.selector).collect();
        contents.push((name.to_string(), summary.head, turns, selectors));
    }
    contents
}

/// Acknowledged saves, of which the index has synced only some.
fn populated(files: &Arc<Faulty>) -> Fixture {
    let it = Fixture::on(scratch(), files.clone(), |config| config.max_ram_bytes = 1 << 20);
    let mut state = it.tenant.cache(None, None, "other");
    it.tenant.save_as("other", &state, turn(1));
    it.disk().sync_index().unwrap();
    for number in 1..=5 {
        state = it.tenant.cache(Some(&state), Some("c"), "turn");
        it.tenant.save_as("c", &state, turn(number));
    }
    it.tenant.cache(Some(&state), None, "only cached");
    it.store.empty_ram().unwrap();
    it
}

fn sweep(change: impl Fn(&Fixture) -> Result<()>) {
    let reference = populated(&Arc::default());
    let old = contents(&reference);
    change(&reference).unwrap();
    let new = contents(&reference);

    for fault in (0..).flat_map(|n| [Fault::Once(n), Fault::From(n)]) {
        let files = Arc::<Faulty>::default();
        let it = populated(&files);
        files.arm(fault);
        let outcome = change(&it);
        let struck = files.disarm();
        let allowed = |found: &Contents| *found == new || outcome.is_err() && *found == old;

        for cut in CUTS {
            let after = Fixture::on(files.image(it.dir.path(), cut), Arc::new(RealFiles), |_| {});
            let found = contents(&after);
            assert!(allowed(&found), "{fault:?}, {cut:?}, {outcome:?}: {found:#?}");
            after.assert_empties();
        }
        if matches!(fault, Fault::Once(_)) {
            // The same process goes on, and a retry has the one effect.
            change(&it).unwrap();
            assert_eq!(contents(&it), new, "{fault:?}");
            assert_eq!(it.store.gauges().damage_found, 0, "{fault:?} is no damage");
            it.assert_empties();
        }
        if !struck {
            assert!(matches!(fault, Fault::Once(3..)), "the change did next to nothing");
            return;
        }
    }
}

fn save(it: &Fixture, how: SaveAs) -> Result<()> {
    let (_, from) = it.tenant.snapshot(&name("c"), &turn(5).into())?;
    let (state, fresh) = extend(Some(&from), Some("c"), "the new turn");
    it.tenant.keep("c", &it.tenant.put_as(state, fresh, WritePolicy::Behind)?, how).map(drop)
}

#[test]
fn a_save_is_whole_or_absent() {
    sweep(|it| save(it, SaveAs::default()));
}

#[test]
fn a_turn_is_whole_or_absent_whatever_becomes_of_its_pieces() {
    sweep(|it| {
        let (_, from) = it.tenant.snapshot(&name("c"), &turn(5).into())?;
        let running = it.tenant.begin("c")?;
        running.confirm_tip()?;
        let (state, fresh) = extend(Some(&from), Some("c"), &"the new turn ".repeat(90));
        let (state, _shield) = it.tenant.put_to_name(state, fresh, &running.arrival)?;
        it.tenant.finish(&running, &state, TurnEnd { selector: Some(turn(6)), ..listed_turn() })?;
        // The reply has been sent by now.
        it.store.source().cache().write_behind(Duration::ZERO).ok();
        Ok(())
    });
}

#[test]
fn an_overwrite_leaves_the_old_snapshot_or_the_new() {
    sweep(|it| save(it, at(turn(2))));
}

#[test]
fn a_fork_is_whole_or_absent() {
    sweep(|it| it.tenant.forked("c", turn(3), "fork", None).map(drop));
}

#[test]
fn deleting_a_snapshot_is_all_or_nothing() {
    sweep(|it| match it.tenant.delete("c", turn(5)) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
        other => other.map(drop),
    });
}

#[test]
fn erasing_a_message_is_all_or_nothing() {
    let texts = ["other", "turn", "turn", "turn", "turn", "turn"];
    let redaction = Redaction::new(&texts.map(|text| Message::new(Role::User, text)), 5, None);
    sweep(|it| it.tenant.redact(&name("c"), &redaction, &|_| Ok(())));
}

#[test]
fn deleting_a_conversation_is_all_or_nothing() {
    sweep(|it| it.tenant.delete_conversation(&name("c")).map(drop));
}

#[test]
fn a_delete_that_is_repeated_after_a_crash_takes_its_responses_text() {
    for failing in 0.. {
        let files = Arc::<Faulty>::default();
        let it = Fixture::on(scratch(), files.clone(), |_| {});
        it.tenant.respond("r", &it.tenant.chat("c", "a secret")).unwrap();
        it.store.empty_ram().unwrap();
        files.arm(Fault::From(failing));
        it.tenant.delete_conversation(&name("c")).ok();
        let struck = files.disarm();
        for cut in CUTS {
            let after = Fixture::on(files.image(it.dir.path(), cut), Arc::new(RealFiles), |_| {});
            after.tenant.delete_conversation(&name("c")).unwrap();
            assert!(!after.holds(b"a secret"), "{failing}, {cut:?}");
        }
        if !struck {
            return assert!(failing > 3);
        }
    }
}

#[test]
fn an_import_is_all_or_nothing() {
    let source = Fixture::new();
    source.tenant.chat("c", "one");
    source.tenant.chat("c", "two");
    let file = source.tenant.exported("c", None);
    sweep(|it| it.tenant.imported("imported", &file).map(drop));
}

#[test]
fn eviction_and_collection_never_touch_a_save() {
    sweep(|it| {
        it.clean(Timestamp(i64::MAX))?;
        it.tick(Timestamp::now())
    });
}

#[test]
fn a_file_that_the_index_forgot_in_a_power_cut_is_not_trusted_by_a_later_save() {
    let files = Arc::<Faulty>::default();
    let it = populated(&files);
    it.disk().sync_index().unwrap();
    it.clean(Timestamp(i64::MAX)).unwrap();
    it.disk().collect().unwrap();
    for cut in CUTS {
        let mut after = Fixture::on(files.image(it.dir.path(), cut), Arc::new(RealFiles), |_| {});
        let (_, from) = after.tenant.snapshot(&name("c"), &Default::default()).unwrap();
        let again = after.tenant.cache(Some(&from), None, "only cached");
        after.tenant.save_as("c", &again, turn(6));
        after.restart();
        assert_eq!(after.tenant.reload("c", turn(6)), Ok(again.id), "{cut:?}");
    }
}
