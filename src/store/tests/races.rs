//! Replicas that save, delete and collect at once lose no acknowledged save.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::RwLock;

use super::bucket::*;
use super::support::*;
use crate::domain::{ErrorKind, Selector, StateId};

/// A bucket with the objects of one deleted snapshot.
fn with_garbage() -> (Arc<FakeBucket>, ReplicaFixture) {
    let bucket = Arc::default();
    let it = replica(&bucket);
    it.tenant.save_as("old", &it.tenant.cache(None, None, "same bytes"), turn(1));
    it.tenant.delete_conversation(&name("old")).unwrap();
    (bucket, it)
}

fn save_the_same_bytes(writer: &Fixture) -> StateId {
    writer.tenant.save_as("c", &writer.tenant.cache(None, None, "same bytes"), turn(1)).state
}

#[test]
fn a_save_that_begins_after_the_announcement_takes_its_objects_off_the_list() {
    let (bucket, collector) = with_garbage();
    let mut sweeper = Sweeper::on(&collector);
    sweeper.announce();
    bucket.lock().before_ledger = Some(Box::new(move || sweeper.finish()));
    let state = save_the_same_bytes(&replica(&bucket));
    assert_eq!(replica(&bucket).tenant.reload("c", turn(1)), Ok(state));
}

#[test]
fn a_save_that_missed_the_announcement_is_seen_by_the_second_survey_of_whoever_finishes() {
    for takes_over in [false, true] {
        let (bucket, collector) = with_garbage();
        let (writer, other) = (replica(&bucket), replica(&bucket));
        writer.observe().unwrap();
        let mut sweeper = Sweeper::on(&collector);
        sweeper.announce();
        // Nothing goes before the grace is over.
        sweeper.step().unwrap();
        assert_eq!(bucket.paths("objects").len(), 2);
        let state = save_the_same_bytes(&writer);
        if takes_over {
            sweeper = Sweeper::on(&other);
            sweeper.step().unwrap();
        }
        sweeper.finish();
        assert_eq!(replica(&bucket).tenant.reload("c", turn(1)), Ok(state));
    }
}

/// For each name, what it may hold: one thing after an answer, more after a failed call.
type Possible = BTreeMap<(&'static str, Selector), HashSet<Option<StateId>>>;

/// Saves and deletes under names of its own, in conversations and with bytes that all share.
fn work(it: &Fixture, writer: u8, in_window: &RwLock<()>) -> (Possible, u32) {
    let (mut possible, mut acknowledged) = (Possible::new(), 0);
    for number in 0..120u8 {
        let _in_window = in_window.read();
        let [a, b, c, d, ..] = *blake3::hash(&[writer, number]).as_bytes();
        let (conversation, selector) =
            (["x", "y"][usize::from(a % 2)], branch(&format!("{writer}-{}", b % 4)));
        let (outcome, becomes) = if c % 5 < 2 {
            (it.tenant.delete(conversation, selector.clone()).map(drop), None)
        } else {
            let state = it.tenant.cache(None, None, &format!("word {}", d % 12));
            (it.tenant.keep(conversation, &state, at(selector.clone())).map(drop), Some(state.id))
        };
        let possible = possible.entry((conversation, selector)).or_insert([None].into());
        match outcome.map_err(|error| error.kind) {
            Ok(()) => {
                acknowledged += 1;
                *possible = [becomes].into();
            }
            Err(ErrorKind::NotFound) if becomes.is_none() => {
                assert!(possible.contains(&None), "a save was lost")
            }
            // Another replica deleted the same state under another name, just as this one was put.
            Err(ErrorKind::NotFound) => {}
            Err(ErrorKind::Unavailable) => possible.extend([becomes]),
            Err(other) => panic!("{other:?}"),
        }
    }
    (possible, acknowledged)
}

#[test]
fn racing_replicas_on_a_failing_bucket_lose_no_acknowledged_save_and_show_no_half_of_one() {
    let bucket = Arc::<FakeBucket>::default();
    let replicas: [_; 3] = std::array::from_fn(|_| replica(&bucket));
    bucket.lock().fail_one_in = Some(40);
    let (in_window, done) = (RwLock::new(()), AtomicBool::new(false));
    let outcomes = std::thread::scope(|threads| {
        threads.spawn(|| {
            let mut sweepers = replicas.each_ref().map(Sweeper::on);
            while !done.load(SeqCst) {
                for sweeper in &mut sweepers {
                    let failure = sweeper.step().and_then(|()| sweeper.step()).err();
                    assert!(failure.is_none_or(|error| error.kind == ErrorKind::Unavailable));
                }
                // What the grace period stands for: older calls end, and every replica looks again.
                let _alone = in_window.write();
                replicas
                    .iter()
                    .for_each(|it| while it.poll().and_then(|()| it.observe()).is_err() {});
                sweepers.iter_mut().for_each(Sweeper::wait_out_the_grace);
            }
        });
        let (replicas, in_window) = (&replicas, &in_window);
        let writers =
            [0, 1, 2].map(|n| threads.spawn(move || work(&replicas[usize::from(n)], n, in_window)));
        let outcomes = writers.map(|writer| writer.join());
        done.store(true, SeqCst);
        outcomes.map(Result::unwrap)
    });

    assert!(bucket.lock().failures > 20);
    bucket.lock().fail_one_in = None;
    let judge = replica(&bucket);
    for (possible, acknowledged) in outcomes {
        assert!(acknowledged > 20, "{acknowledged}");
        for ((conversation, selector), possible) in possible {
            let found = match judge.tenant.reload(conversation, selector.clone()) {
                Err(error) if error.kind == ErrorKind::NotFound => None,
                other => Some(other.unwrap()),
            };
            assert!(possible.contains(&found), "{conversation} {selector}");
        }
    }
    for conversation in ["x", "y"] {
        judge.tenant.delete_conversation(&name(conversation)).unwrap();
    }
    let mut sweeper = Sweeper::on(&judge);
    (0..3).for_each(|_| sweeper.round());
    assert_eq!([bucket.paths("objects"), bucket.paths("conversations")].concat(), [""; 0]);
}
