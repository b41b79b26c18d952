//! Turns that were answered while the bucket was away all reach it.

use std::sync::Arc;
use std::time::Duration;

use super::bucket::*;
use super::support::*;
use crate::domain::{ErrorKind, Owner, StateId};
use crate::store::{Arrival, PinnedState, SaveAs, Tip, WritePolicy};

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
    it.tenant.head_of("c").unwrap().id
}

#[test]
fn a_turn_that_extends_a_head_which_its_replica_never_saw_wins() {
    let (bucket, [a, b], [first, _]) = outage();
    let resent = a.tenant.cache(Some(&first), None, "turn");
    let third = a.tenant.chat_from(Some(&resent), "c", "three", listed_turn());
    bucket.lock().down = false;
    a.poll().unwrap();

    assert_eq!((head(&b), b.tenant.listed("c").as_str()), (third.id, "1 2 3"));
    assert_eq!(a.tenant.keep("c", &third, SaveAs::default()).unwrap().0.selector, turn(3));
    assert_eq!(b.tenant.reload("c", turn(3)), Ok(third.id));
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
    let lost = extend(Some(&first), Some("c"), "another").0.id;
    let again = b.tenant.cache(Some(&first), None, "another");
    b.tenant.read_back(&again).unwrap();
    let running = b.tenant.begin("c").unwrap();
    b.tenant.replace_state(&running, &Tip { turn: lost, state: lost }, &again).unwrap();
    let selector = branch(&format!("diverged-{}", &lost.to_string()[..8]));
    assert_eq!(replica(&bucket).tenant.reload("c", selector), Ok(again.id));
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
    let begin = |it: &Fixture| it.tenant.begin("c").unwrap();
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
    b.poll().and_then(|()| b.tenant.respond("resp_1", &b.tenant.chat("c", "secret"))).unwrap();
    Sweeper::on(&b).round();

    let other = replica(&bucket);
    other.tenant.delete_conversation(&name("c")).unwrap();
    a.poll().and_then(|()| b.poll()).unwrap();
    Sweeper::on(&other).round();
    assert!(b.tenant.stored("resp_1").is_none());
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

#[test]
fn a_delete_removes_the_unsent_turns_that_came_before_it_and_none_that_came_after() {
    let (bucket, [a, b], _) = outage();
    for conversation in ["before", "after"] {
        a.tenant.chat_from(None, conversation, "the secret", listed_turn());
    }
    a.tenant.respond("resp_1", &a.tenant.cache(None, None, "the secret")).unwrap();
    bucket.lock().down = false;
    b.poll().unwrap();
    for conversation in ["before", "after"] {
        b.tenant.delete_conversation(&name(conversation)).unwrap();
    }
    b.tenant.delete_owner(Owner::Response("resp_1".parse().unwrap())).unwrap();
    let later = a.tenant.chat_from(None, "after", "later", listed_turn()).id;

    a.poll().unwrap();
    Sweeper::on(&b).round();
    assert!(b.tenant.head_of("before").is_none() && b.tenant.stored("resp_1").is_none());
    assert_eq!((b.tenant.head_of("after").unwrap().id, b.tenant.listed("after").len()), (later, 1));
    assert!(!a.holds(b"secret") && !bucket.holds(b"secret"));
}

#[test]
fn a_sessions_delete_reaches_a_request_that_runs_elsewhere_and_a_replica_that_was_stopped() {
    let bucket = Arc::default();
    let [a, running, mut stopped] = [(); 3].map(|()| replica(&bucket));
    let session = Owner::Session("s".parse().unwrap());
    let put = |it: &Fixture, arrival: &Arrival, text| {
        let (mut state, fresh) = extend(None, None, text);
        (state.body.owner, state.body.created) = (session.clone(), arrival.at);
        it.tenant.put(state, fresh, WritePolicy::Behind, arrival).unwrap();
        it.flush();
    };
    put(&stopped, &stopped.tenant.arrive(session.clone()), "the secret");
    stopped.store.close().unwrap();
    let early = running.tenant.arrive(session.clone());
    a.tenant.delete_owner(session.clone()).unwrap();
    put(&running, &running.tenant.arrive(session.clone()), "came later");

    running.poll().unwrap();
    put(&running, &early, "the secret");
    let mut sweeper = Sweeper::on(&a);
    sweeper.round();
    stopped.reopen(&bucket);
    stopped.poll().and_then(|()| stopped.review()).unwrap();
    assert!(!running.holds(b"secret") && running.holds(b"came later") && !stopped.holds(b"secret"));
}
