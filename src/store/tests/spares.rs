//! A turn whose last checkpoint is spare: it is on disk or in a bucket before that checkpoint is.

use std::sync::Arc;
use std::time::Duration;

use super::bucket::{Sweeper, replica};
use super::faulty::{CUTS, Fault, Faulty};
use super::support::*;
use crate::domain::{Checkpoint, Piece, Tier, Written};
use crate::store::disk::RealFiles;
use crate::store::{PinnedState, WritePolicy};

const END: &[u8] = b"the bytes of the last checkpoint";

fn turn_with_a_spare_end(it: &Fixture) -> PinnedState {
    let (mut state, mut fresh) = extend(None, Some("c"), "a turn");
    let end = Piece::new(END.to_vec());
    let (at, piece) = (state.evaluated, end.reference());
    state.body.checkpoints.push(Checkpoint { at, piece, written: Written::IfLatest });
    fresh.push(end);
    let running = it.tenant.begin("c").unwrap();
    let state = it.tenant.put_as(state, fresh, WritePolicy::Behind).unwrap();
    it.tenant.finish(&running, &state, listed_turn()).unwrap();
    it.store.source().cache().write_behind(Duration::ZERO).unwrap();
    assert!(!it.holds(END));
    state
}

#[test]
fn a_save_that_a_crash_spares_has_the_end_that_it_brought() {
    for failing in 0.. {
        let files = Arc::<Faulty>::default();
        let it = Fixture::on(scratch(), files.clone(), |_| {});
        let state = turn_with_a_spare_end(&it);
        it.disk().sync_index().unwrap();
        files.arm(Fault::From(failing));
        let outcome = it.tenant.keep("c", &state, at(turn(1)));
        let struck = files.disarm();
        for cut in CUTS {
            let after = Fixture::on(files.image(it.dir.path(), cut), Arc::new(RealFiles), |_| {});
            after.disk().sweep(&Default::default()).unwrap();
            after.disk().collect().unwrap();
            let is_saved = after.tenant.turns(&name("c"), 1, None).unwrap().items[0].is_saved;
            assert!(is_saved || outcome.is_err(), "{failing}, {cut:?}");
            if is_saved {
                after.tenant.read_back(&after.tenant.head_of("c").unwrap()).unwrap();
            }
            after.assert_empties();
        }
        if !struck {
            return assert!(failing > 3);
        }
    }
}

#[test]
fn a_turn_that_ends_during_a_flush_keeps_its_end() {
    let it = Fixture::new();
    it.store.source().cache().flush().unwrap();
    turn_with_a_spare_end(&it);
    it.store.source().cache().clear();
    assert!(it.holds(END));
}

#[test]
fn an_end_that_was_written_at_rest_outlasts_the_index() {
    let mut it = Fixture::new();
    turn_with_a_spare_end(&it);
    it.store.close().unwrap();
    std::fs::remove_file(it.config.dir.join("index.sqlite")).unwrap();
    it.reopen();
    it.disk().collect().unwrap();

    let head = it.tenant.head_of("c").unwrap();
    assert!(head.is_complete());
    assert_eq!(it.tenant.read_back(&head), Ok(Tier::Disk));
}

#[test]
fn a_replica_that_has_a_turn_without_its_end_does_not_collect_that_from_the_bucket() {
    let bucket = Arc::default();
    let (first, second) = (replica(&bucket), replica(&bucket));
    turn_with_a_spare_end(&first);
    let head = second.tenant.head_of("c").unwrap();
    assert!(!head.is_complete() && !bucket.holds(END));
    second.tenant.read(&head, &[head.spans[0].piece], &|_, _| {}).unwrap();
    drop(head);
    second.flush();

    first.store.close().unwrap();
    Sweeper::on(&second).round();

    let head = second.tenant.head_of("c").unwrap();
    assert!(head.is_complete());
    assert_eq!(second.tenant.read_back(&head), Ok(Tier::Remote));
}
