//! What gets listed, and where the head is.

use std::time::Duration;

use super::support::*;
use crate::config::Trigger;
use crate::domain::{ErrorKind, Tier, Timestamp};
use crate::store::{SaveAs, TurnEnd};

#[test]
fn the_worked_table_of_turns_holds() {
    let mut it = Fixture::new();
    let (tenant, c) = (&it.tenant, name("c"));
    let save = |state| tenant.keep("c", state, SaveAs::default()).unwrap();

    tenant.cache(None, None, "anonymous");
    assert_eq!(tenant.conversations("", 10, None).unwrap().items, []);
    let first = tenant.chat("c", "one");
    assert_eq!(tenant.listed("c"), "1");
    let ((saved, bytes), (again, no_bytes)) = (save(&first), save(&first));
    assert_eq!((tenant.listed("c").as_str(), saved.saved), ("1", true));
    assert!(bytes > 0 && no_bytes == 0 && saved == again);

    tenant.chat("c", "two");
    assert_eq!(tenant.listed("c"), "1 2");
    let third = tenant.chat_from(Some(&first), "c", "two again", listed_turn());
    assert_eq!(tenant.listed("c"), "1 2 3");
    tenant.save_as("c", &third, branch("b"));
    assert_eq!(tenant.listed("c"), "1 2 3 b");
    for _ in 0..2 {
        tenant.save_as("c", &third, turn(7));
        assert_eq!(tenant.listed("c"), "1 2 7 b");
    }

    for text in ["restored", "restored again"] {
        let (snapshot, seventh) = tenant.snapshot(&c, &Default::default()).unwrap();
        assert_eq!(snapshot.selector, turn(7));
        let next = tenant.chat_from(Some(&seventh), "c", text, TurnEnd::default());
        assert_eq!(tenant.head_of("c").unwrap().id, next.id);
        assert_eq!(tenant.listed("c"), "1 2 7 b");
    }
    let head = tenant.head_of("c").unwrap();
    assert_eq!(save(&head).0.parent_snapshot.as_deref(), Some("c-t7"));
    assert_eq!(tenant.listed("c"), "1 2 7 9 b");

    it.kill();
    it.reopen();
    assert_eq!(it.tenant.listed("c"), "1 2 7 9 b");
    assert_eq!(it.tenant.reload("c", turn(9)), Ok(head.id));
    assert_eq!(it.tenant.snapshot(&c, &Default::default()).unwrap().0.tier, Some(Tier::Disk));
}

#[test]
fn each_trigger_lists_its_own_turns_and_a_save_keeps_the_turns_number() {
    let triggers = [
        (Trigger::EveryTurn, "1 2 3 4 5"),
        (Trigger::EveryNTurns(2), "2 4"),
        (Trigger::OnToolCall, "3"),
        (Trigger::ManualOnly, ""),
    ];
    for (trigger, listed) in triggers {
        let it = Fixture::with(|config| config.trigger = trigger);
        let mut states = Vec::new();
        for number in 1..=5 {
            let end = TurnEnd { has_tool_call: number == 3, ..listed_turn() };
            states.push(it.tenant.chat_from(states.last(), "c", "text", end));
        }
        assert_eq!(it.tenant.listed("c"), listed);
        let (saved, _) = it.tenant.keep("c", &states[0], SaveAs::default()).unwrap();
        assert_eq!(saved.selector, turn(1));
        assert_eq!(it.tenant.head_of("c").unwrap().id, states[4].id);
    }
}

#[test]
fn the_minimum_interval_thins_automatic_turns_only() {
    let it = Fixture::with(|config| config.min_interval = Duration::from_secs(3600));
    it.tenant.chat("c", "one");
    let second = it.tenant.chat("c", "two");
    assert_eq!(it.tenant.listed("c"), "1");
    it.tenant.keep("c", &second, SaveAs::default()).unwrap();
    assert_eq!(it.tenant.listed("c"), "1 2");
}

#[test]
fn retention_spares_saves_and_branches_and_policy_never_replaces_a_save() {
    let it = Fixture::with(|config| config.retention_count = 2);
    let first = it.tenant.chat("c", "one");
    it.tenant.save_as("c", &first, turn(1));
    let listed_at = |selector| TurnEnd { selector: Some(selector), ..listed_turn() };
    it.tenant.chat_from(Some(&first), "c", "aside", listed_at(branch("b")));
    for _ in 0..6 {
        it.tenant.chat("c", "more");
    }
    assert_eq!(it.tenant.listed("c"), "1 7 8 b");
    it.tenant.chat_from(None, "c", "usurper", listed_at(turn(1)));
    assert_eq!(it.tenant.reload("c", turn(1)), Ok(first.id));
}

#[test]
fn a_snapshot_goes_when_its_time_to_live_ends() {
    let it = Fixture::new();
    let (tenant, c) = (&it.tenant, name("c"));
    let ttl = |selector, ttl| SaveAs { ttl: Some(ttl), ..at(selector) };
    let first = tenant.chat("c", "one");
    tenant.keep("c", &first, ttl(turn(1), Duration::from_secs(60))).unwrap();
    let second = tenant.chat("c", "two");
    tenant.keep("c", &second, ttl(turn(2), Duration::ZERO)).unwrap();
    assert_eq!(tenant.listed("c"), "1");
    let aside = tenant.cache(None, None, "aside");
    tenant.keep("c", &aside, ttl(branch("b"), Duration::from_secs(60))).unwrap();

    it.tick(Timestamp::now().after(Duration::from_secs(61))).unwrap();
    assert_eq!((tenant.listed("c").as_str(), it.store.gauges().snapshots), ("", 0));
    // Only a turn that no line reaches goes with its snapshot.
    assert_eq!(kind(tenant.pin(aside.id)), ErrorKind::NotFound);
    assert_eq!(tenant.turns(&c, 10, None).unwrap().items.len(), 2);
    assert_eq!(tenant.head_of("c").unwrap().id, second.id);
}

#[test]
fn a_stale_if_state_or_append_is_refused_and_changes_nothing() {
    let it = Fixture::new();
    let (tenant, c) = (&it.tenant, name("c"));
    let first = tenant.chat("c", "one");
    let mut racing = tenant.begin("c").unwrap();
    racing.hold_line(None).unwrap();
    let second = tenant.chat("c", "two");

    let late = tenant.cache(Some(&first), Some("c"), "late");
    assert_eq!(kind(tenant.finish(&racing, &late, listed_turn())), ErrorKind::Conflict);
    let stale = SaveAs { if_state: Some(first.id), ..at(branch("b")) };
    assert_eq!(kind(tenant.keep("c", &second, stale)), ErrorKind::Conflict);
    assert_eq!(
        kind(tenant.delete_turn(&c, &turn(1).into(), Some(first.id), false)),
        ErrorKind::Conflict
    );
    assert_eq!(tenant.listed("c"), "1 2");

    let third = tenant.cache(Some(&second), None, "three");
    for _ in 0..2 {
        tenant
            .keep("c", &third, SaveAs { if_state: Some(second.id), ..SaveAs::default() })
            .unwrap();
    }
    assert_eq!(tenant.listed("c"), "1 2 3");
}

#[test]
fn a_fork_writes_no_state_repeats_harmlessly_and_outlives_its_parent() {
    let it = Fixture::new();
    let (tenant, c) = (&it.tenant, name("c"));
    let first = tenant.chat("c", "one").id;
    tenant.chat("c", "two");
    it.flush();
    let objects = it.files("objects");

    let fork = |number, to| tenant.forked("c", turn(number), to, None);
    assert_eq!(fork(1, "f").unwrap(), fork(1, "f").unwrap());
    assert_eq!(kind(fork(2, "f")), ErrorKind::Conflict);
    let to_branch = |number| tenant.forked("c", turn(number), "c", Some("b"));
    assert_eq!(to_branch(1).unwrap().parent_snapshot.as_deref(), Some("c-t1"));
    assert_eq!(kind(to_branch(2)), ErrorKind::Conflict);
    assert_eq!(it.files("objects"), objects);

    let deleted = tenant.delete_conversation(&c).unwrap();
    assert_eq!((deleted.snapshots, deleted.forks), (3, vec![name("f")]));
    assert_eq!(tenant.reload("f", turn(1)), Ok(first));
    assert_eq!(tenant.head_of("f").unwrap().id, first);
}

#[test]
fn listings_page_in_order_and_awkward_names_stay_apart() {
    let mut it = Fixture::new();
    let mut names = ["..", "../x", "/etc/passwd", "A", "a", "a/b", "é", &"n".repeat(255)];
    for name in names {
        it.tenant.chat(name, name);
    }
    let state = it.tenant.chat("a", "again");
    for selector in (3..20).map(turn).chain([branch("z"), branch("../b")]).rev() {
        it.tenant.save_as("a", &state, selector);
    }
    it.tenant.respond("resp_1", &state).unwrap();
    it.restart();

    let (mut seen, mut cursor) = (Vec::new(), None);
    while seen.is_empty() || cursor.is_some() {
        let page = it.tenant.conversations("", 3, cursor.as_deref()).unwrap();
        seen.extend(page.items.into_iter().map(|summary| summary.conversation.to_string()));
        cursor = page.next_cursor;
    }
    names.sort();
    assert_eq!(seen, names);
    let mut seen = Vec::new();
    while seen.is_empty() || cursor.is_some() {
        let page = it.tenant.snapshots(&name("a"), 3, cursor.as_deref()).unwrap();
        seen.extend(page.items.into_iter().map(|snapshot| snapshot.selector));
        cursor = page.next_cursor;
    }
    let all = [1].into_iter().chain(3..20).map(turn).chain([branch("../b"), branch("z")]);
    assert_eq!(seen, all.collect::<Vec<_>>());
    assert_eq!(kind(it.tenant.snapshots(&name("a"), 3, Some("zz"))), ErrorKind::InvalidRequest);
    assert_eq!(files_under(it.dir.path()), it.files(""));

    let copy = Fixture::new();
    copy.tenant.imported("a", &it.tenant.exported("a", None)).unwrap();
    assert_eq!(copy.tenant.listed("a"), it.tenant.listed("a"));
    copy.tenant.reload("a", branch("z")).unwrap();
}
