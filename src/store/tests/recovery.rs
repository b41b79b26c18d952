//! The files are the truth. Whatever has become of the index, nothing that they name is removed.

use std::fs;

use super::support::*;
use crate::domain::Timestamp;

/// Starts as after a crash, and removes all that the store takes for garbage.
fn reopen_and_collect(it: &mut Fixture) {
    fs::remove_file(it.config.dir.join("tidy")).unwrap();
    it.reopen();
    it.clean(Timestamp(i64::MAX)).and_then(|()| it.tick(Timestamp::now())).unwrap();
    it.disk().sweep(&Default::default()).unwrap();
}

#[test]
fn a_missing_ledger_is_counted_and_written_again() {
    for while_running in [true, false] {
        let mut it = Fixture::new();
        let saved = it.tenant.save_as("c", &it.tenant.chat("c", "one"), turn(1));
        fs::remove_file(&it.files("conversations")[0]).unwrap();
        if !while_running {
            it.store.close().unwrap();
            it.reopen();
        }
        assert_eq!(it.tenant.verify(None).unwrap().checked, 1);
        assert!(it.store.gauges().damage_found > 0);
        assert_eq!(
            (it.files("conversations").len(), it.tenant.reload("c", turn(1))),
            (1, Ok(saved.state))
        );
    }
}

#[test]
fn an_older_index_loses_no_save_and_brings_back_no_conversation() {
    let mut it = Fixture::new();
    let index = it.config.dir.join("index.sqlite");
    let cached = it.tenant.cache(None, None, "cached, and saved later").id;
    it.tenant.chat("deleted", "one");
    it.restart();
    let older = fs::read(&index).unwrap();
    it.tenant.save_as("c", &it.tenant.pin(cached).unwrap(), turn(1));
    let new = it.tenant.save_as("c", &it.tenant.chat("c", "new"), turn(2));
    it.tenant.delete_conversation(&name("deleted")).unwrap();
    it.disk().sweep(&Default::default()).unwrap();
    it.store.close().unwrap();
    fs::write(&index, older).unwrap();

    reopen_and_collect(&mut it);
    assert_eq!([1, 2].map(|n| it.tenant.reload("c", turn(n))), [Ok(cached), Ok(new.state)]);
    assert_eq!(it.store.gauges().conversations, 1);
}

#[test]
fn an_index_with_wrong_rows_loses_no_save() {
    for harm in [
        "UPDATE objects SET refs = 0",
        "UPDATE objects SET bytes = 0",
        "DELETE FROM objects",
        "DELETE FROM groups",
        "DELETE FROM states",
        "UPDATE states SET saves = 0, turns = 0, lines = 0, rank = 0",
        "DELETE FROM pages",
        "DELETE FROM ledgers",
    ] {
        let mut it = Fixture::new();
        let saved: Vec<_> =
            (1..=20).map(|n| it.tenant.save_as("c", &it.tenant.chat("c", "x"), turn(n))).collect();
        it.disk().sweep(&Default::default()).unwrap();
        it.store.close().unwrap();
        let index = rusqlite::Connection::open(it.config.dir.join("index.sqlite")).unwrap();
        assert!(index.execute(harm, []).unwrap() > 0, "{harm}");
        drop(index);

        reopen_and_collect(&mut it);
        for snapshot in saved {
            assert_eq!(it.tenant.reload("c", snapshot.selector), Ok(snapshot.state), "{harm}");
        }
    }
}

#[test]
fn stray_entries_are_ignored() {
    let mut it = Fixture::new();
    let saved = it.tenant.save_as("c", &it.tenant.chat("c", "one"), turn(1));
    it.store.close().unwrap();
    for area in ["pending", "objects", "conversations"].map(|area| it.config.dir.join(area)) {
        fs::create_dir(area.join("lost+found")).unwrap();
        fs::create_dir(area.join("0".repeat(32))).unwrap();
        fs::write(area.join(".DS_Store"), "").unwrap();
    }
    it.reopen();
    it.tick(Timestamp::now()).and_then(|()| it.disk().sweep(&Default::default())).unwrap();
    assert_eq!(it.tenant.reload("c", turn(1)), Ok(saved.state));
}
