//! The check of a bucket's conditional writes.

use super::Seaweed;
use super::mock_bucket::MockBucket;
use crate::support::{Launch, Model};

#[track_caller]
fn all_join(launches: impl IntoIterator<Item = Launch>) {
    let servers: Vec<_> = launches.into_iter().map(|launch| launch.spawn()).collect();
    for mut server in servers {
        server.wait_until_ready();
        assert!(!server.log().contains("starting without the bucket"));
    }
}

#[test]
fn a_bucket_that_denies_a_met_condition_is_refused() {
    for condition in ["if-match", "if-none-match"] {
        let bucket = MockBucket::start();
        bucket.contents().denies = Some(condition);
        let log = bucket.replica(Model::Llama).fails();
        assert!(log.contains("refuses a write whose If-Match or If-None-Match is met"), "{log}");
    }
}

#[test]
fn losing_a_race_to_another_replica_is_not_held_against_the_bucket() {
    let bucket = MockBucket::start();
    bucket.contents().conflicts = 3;
    all_join([bucket.replica(Model::Llama)]);
    assert_eq!(bucket.contents().conflicts, 0);

    bucket.contents().outrun = true;
    all_join([bucket.replica(Model::Llama)]);
}

#[test]
fn a_write_that_queues_behind_other_replicas_is_waited_for() {
    let bucket = MockBucket::start();
    bucket.contents().queues_a_write = true;
    all_join([bucket.replica(Model::Llama)]);
    assert!(!bucket.contents().queues_a_write);
}

#[test]
fn a_real_bucket_takes_replicas_that_start_at_once() {
    let bucket = Seaweed::start();
    for _empty_and_then_not in 0..2 {
        all_join([(); 4].map(|()| bucket.replica(Model::Llama, "together")));
    }
}
