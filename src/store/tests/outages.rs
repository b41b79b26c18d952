//! Turns that were answered while the bucket was away all reach it.

use std::sync::Arc;
use std::time::Duration;

use super::bucket::*;
use super::support::*;
use crate::domain::{ConversationId, ErrorKind, StateId};
use crate::store::{PinnedState, SaveAs};

/// Turn 1 on the first replica, and turn 2 on the second. Then the bucket goes away.
fn outage() -> (Arc<FakeBucket>, [ReplicaFixture; 2], [PinnedState; 2]) {
    let bucket = Arc::default();
    let replicas = [replica(&bucket), replica(&bucket)];
    let turns = replicas.each_ref().map(|it| it.tenant.chat("c", "turn"));
    replicas[0].flush();
    bucket.lock().down = true;
    (bucket, replicas, turns)
}

fn head(it: &Fixture) -> StateId {
    it.tenant.head(&name("c")).unwrap().unwrap().id
}

#[test]
fn a_turn_that_extends_a_head_which_its_replica_never_saw_wins() {
    let (bucket, [a, b], [first, _]) = outage();
    let resent = a.tenant.cache(Some(&first), None, "turn");
    let third = a.tenant.chat_from(Some(&resent), "c", "three", listed_turn());
    bucket.lock().down = false;
    a.poll().unwrap();

    assert_eq!((head(&b), b.tenant.listed("c").as_str()), (third.id, "1 2 3"));
    assert_eq!(a.tenant.save(&name("c"), &third, SaveAs::default()).unwrap().0.selector, turn(3));
    assert_eq!(b.tenant.restore("c", turn(3)), Ok(third.id));
}

#[test]
fn rival_turns_become_branches_even_if_a_crash_took_their_pieces() {
    let (bucket, [mut a, b], [first, second]) = outage();
    let rival = a.tenant.chat_from(Some(&first), "c", "rival", listed_turn());
    let tips = [(&rival, "goes on"), (&first, "another")]
        .map(|(from, text)| a.tenant.chat_from(Some(from), "c", text, listed_turn()).state());
    a.kill();
    a.reopen(&bucket);
    bucket.lock().down = false;
    a.poll().unwrap();
    Sweeper::on(&b).round();

    assert_eq!(
        (head(&a), head(&b), b.tenant.listed("c").split(' ').count()),
        (second.id, second.id, 4)
    );
    for tip in tips {
        let selector = branch(&format!("diverged-{}", &tip.id.to_string()[..8]));
        let (snapshot, text) = b.tenant.snapshot(&name("c"), &selector.clone().into()).unwrap();
        assert_eq!((snapshot.tier, text.is_text_only(), text.state()), (None, true, tip));
    }
    // The very same state, computed again.
    let lost = b.tenant.cache(Some(&first), Some("c"), "another");
    b.tenant.read_back(&lost).unwrap();
    let running = b.tenant.begin_turn(b.tenant.arrive(&name("c"))).unwrap();
    b.tenant.replace_state(&running, lost.id, &lost).unwrap();
    let selector = branch(&format!("diverged-{}", &lost.id.to_string()[..8]));
    assert_eq!(replica(&bucket).tenant.restore("c", selector), Ok(lost.id));
}

#[test]
fn every_conversation_of_a_long_outage_is_sent_before_a_stop() {
    let (bucket, [a, _], _) = outage();
    for number in 0..1100 {
        a.tenant.chat_from(None, &number.to_string(), "x", listed_turn());
    }
    bucket.lock().down = false;
    a.store.close().unwrap();
    assert_eq!(bucket.paths("conversations").len(), 1101);
}

#[test]
fn an_unrecorded_turn_stops_appends_on_every_replica() {
    let (bucket, [a, b], [_, second]) = outage();
    let begin = |it: &Fixture| it.tenant.begin_turn(it.tenant.arrive(&name("c"))).unwrap();
    b.tenant.note_unrecorded(&begin(&b), second.id).unwrap();
    bucket.lock().down = false;
    b.poll().unwrap();
    assert_eq!(kind(begin(&a).confirm_latest()), ErrorKind::Conflict);
}

#[test]
fn a_delete_takes_the_conversations_responses_and_its_unsent_turns() {
    let (bucket, [a, b], [first, _]) = outage();
    a.tenant.chat_from(Some(&first), "c", "secret", listed_turn());
    bucket.lock().down = false;
    let response = ConversationId::of_response(&"resp_1".parse().unwrap());
    b.poll()
        .and_then(|()| b.tenant.set_head(&response, &b.tenant.chat("c", "secret"), None))
        .unwrap();
    Sweeper::on(&b).round();

    let other = replica(&bucket);
    other.tenant.delete_conversation(&name("c")).unwrap();
    a.poll().and_then(|()| b.poll()).unwrap();
    Sweeper::on(&other).round();
    assert!(b.tenant.head(&response).unwrap().is_none());
    assert!(!a.holds(b"secret") && !b.holds(b"secret") && !bucket.holds(b"secret"));
    assert_eq!(bucket.paths("owners"), [""; 0]);
}

#[test]
fn retention_ends_idle_conversations_in_the_bucket() {
    let (bucket, hour) = (Arc::default(), Duration::from_secs(3600));
    let it = try_replica(&bucket, |config| config.conversation_retention = Some(hour)).unwrap();
    it.tenant.chat("idle", "the idle words");
    it.tenant.save_as("saved", &it.tenant.chat("saved", "one"), turn(1));
    Sweeper::on(&it).round();
    assert_eq!((it.tenant.listed("saved").as_str(), bucket.holds(b"idle words")), ("1", false));
}

#[test]
fn an_idle_replica_makes_one_request_a_poll() {
    let bucket = Arc::default();
    let it = replica(&bucket);
    let mut sweeper = Sweeper::on(&it);
    sweeper.round();
    let before = bucket.lock().calls;
    (0..10).try_for_each(|_| it.poll().and_then(|()| sweeper.step_unprompted())).unwrap();
    assert_eq!(bucket.lock().calls - before, 10);
}
