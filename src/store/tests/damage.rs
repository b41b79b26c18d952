//! Damage is found, harms only what uses the damaged file, and heals when it can.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::support::*;
use crate::domain::{ErrorKind, State, Tier, Timestamp};
use crate::store::disk::RealFiles;

fn piece_file(it: &Fixture, state: &State) -> PathBuf {
    let scope = it.disk().vault().scope(&Default::default());
    it.config.dir.join(format!("objects/{}", scope.piece(state.spans.last().unwrap().piece.id)))
}

fn flip(path: &PathBuf, at: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[at] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

#[test]
fn no_flip_or_cut_of_any_file_gets_through_or_harms_another_conversation() {
    let it = Fixture::new();
    let other = it.tenant.save_as("other", &it.tenant.chat("other", "other"), turn(1));
    let spared = it.files("objects");
    let saved = it.tenant.save_as(
        "c",
        &it.tenant.chat("c", &String::from_iter((0..600).map(|n| n.to_string()))),
        turn(1),
    );
    it.store.empty_ram().unwrap();
    let files: Vec<_> = it.files("objects").into_iter().filter(|it| !spared.contains(it)).collect();
    assert!(files.len() >= 3, "a piece, a chunk and a manifest");

    for path in files {
        let sound = fs::read(&path).unwrap();
        for at in
            (0..100).chain((100..sound.len()).step_by(sound.len() / 20)).chain([sound.len() - 1])
        {
            flip(&path, at);
            assert_eq!(kind(it.tenant.reload("c", turn(1))), ErrorKind::Corrupt, "flip at {at}");
            fs::write(&path, &sound[..at]).unwrap();
            assert_eq!(kind(it.tenant.reload("c", turn(1))), ErrorKind::Corrupt, "cut at {at}");
            fs::write(&path, &sound).unwrap();
        }
        fs::copy(&spared[0], &path).unwrap();
        assert_eq!(
            kind(it.tenant.reload("c", turn(1))),
            ErrorKind::Corrupt,
            "another file's bytes"
        );
        assert_eq!(it.tenant.reload("other", turn(1)), Ok(other.state));
        fs::write(&path, &sound).unwrap();
        assert_eq!(it.tenant.reload("c", turn(1)), Ok(saved.state));
    }
}

#[test]
fn a_damaged_piece_is_counted_reported_no_longer_offered_and_healed_by_the_same_bytes() {
    let mut it = Fixture::new();
    let first = it.tenant.chat("c", "one").state();
    let second = it.tenant.chat("c", "two").state();
    it.restart();
    flip(&piece_file(&it, &second), 500);

    let verified = it.tenant.verify(None).unwrap();
    let damaged: Vec<_> = verified.damaged.into_iter().map(|damaged| damaged.selector).collect();
    assert_eq!((verified.checked, damaged), (2, vec![turn(2)]));
    assert_eq!(kind(it.tenant.reload("c", turn(2))), ErrorKind::Corrupt);
    assert_eq!(it.store.gauges().damage_found, 1);
    it.restart();
    assert_eq!(it.tenant.find(second.keys[0], 5), Ok(Vec::new()));
    assert_eq!(it.tenant.find(first.keys[0], 5), Ok(vec![first.id]));
    let pinned = it.tenant.pin(second.id).unwrap();
    assert_eq!(kind(it.tenant.keep("c", &pinned, at(turn(9)))), ErrorKind::Corrupt);

    it.tenant.cache(Some(&it.tenant.pin(first.id).unwrap()), Some("c"), "two");
    it.restart();
    assert_eq!(it.tenant.reload("c", turn(2)), Ok(second.id));
    assert_eq!(it.tenant.find(second.keys[0], 5), Ok(vec![second.id]));
}

#[test]
fn a_good_copy_in_ram_is_served_and_verifying_writes_it_back() {
    let mut it = Fixture::new();
    let state = it.tenant.chat("c", "one");
    it.flush();
    fs::remove_file(piece_file(&it, &state)).unwrap();
    assert_eq!(it.tenant.read_back(&state), Ok(Tier::Ram));
    assert_eq!(it.tenant.verify(Some(&name("c"))).unwrap().damaged.len(), 1);
    it.restart();
    assert_eq!(it.tenant.reload("c", turn(1)), Ok(state.id));
}

#[test]
fn the_index_stands_in_for_a_damaged_ledger_and_without_it_the_conversation_can_be_deleted() {
    let mut it = Fixture::new();
    let saved = it.tenant.save_as("c", &it.tenant.chat("c", "one"), turn(1));
    it.restart();
    flip(&it.files("conversations")[0], 100);
    assert_eq!(it.tenant.reload("c", turn(1)), Ok(saved.state));

    it.store.close().unwrap();
    flip(&it.files("conversations")[0], 101);
    fs::remove_file(it.config.dir.join("index.sqlite")).unwrap();
    it.reopen();
    assert_eq!(kind(it.tenant.reload("c", turn(1))), ErrorKind::Corrupt);
    it.tenant.delete_conversation(&name("c")).unwrap();
    it.assert_empties();
}

#[test]
fn a_page_that_cannot_be_read_fails_the_check_under_its_conversations_name() {
    let mut it = Fixture::new();
    for _ in 1..=5 {
        it.tenant.chat("long", "turn");
    }
    it.restart();
    it.files("objects").iter().for_each(|file| flip(file, 100));
    let refusal = it.tenant.verify(None).unwrap_err();
    assert!(refusal.message.starts_with(r#"in "long", "#), "{refusal}");
}

#[test]
fn a_lost_cut_or_overwritten_index_is_rebuilt_from_the_manifests() {
    let harms: [fn(&mut Vec<u8>); 4] = [
        Vec::clear,
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes[..100].fill(0xAA),
        |bytes| {
            let half = bytes.len() / 2;
            bytes[half..].fill(0xAA);
        },
    ];
    for harm in harms {
        let mut it = Fixture::new();
        for number in 1..=9 {
            it.tenant.save_as("c", &it.tenant.chat("c", "turn"), turn(number));
        }
        let cached = it.tenant.cache(None, None, "cached").state();
        it.store.close().unwrap();
        let totals = it.disk().index().totals(None);
        let index = it.config.dir.join("index.sqlite");
        let mut bytes = fs::read(&index).unwrap();
        harm(&mut bytes);
        fs::write(&index, bytes).unwrap();

        it.reopen();
        // The call that comes upon damage deep in the index fails, and says to try again.
        let sound =
            |_| it.tenant.verify(None).is_ok_and(|it| it.checked == 9 && it.damaged.is_empty());
        assert!((0..2).any(sound));
        assert_eq!(it.tenant.find(cached.keys[0], 5), Ok(vec![cached.id]));
        assert_eq!(it.disk().index().totals(None), totals);
        it.assert_empties();
    }
}

#[test]
fn a_newer_format_is_named_and_stops_collection() {
    let mut it = Fixture::new();
    it.tenant.save_as("c", &it.tenant.chat("c", "one"), turn(1));
    it.store.close().unwrap();
    let make_newer = |path: &PathBuf| {
        let mut bytes = fs::read(path).unwrap();
        bytes[8..12].copy_from_slice(&[4, 0, !4, !0]);
        fs::write(path, bytes).unwrap();
    };
    make_newer(&it.files("conversations")[0]);
    fs::remove_file(it.config.dir.join("index.sqlite")).unwrap();
    let objects = it.files("objects");

    it.reopen();
    assert_eq!(kind(it.tenant.reload("c", turn(1))), ErrorKind::Incompatible);
    it.clean(Timestamp(i64::MAX))
        .and_then(|()| it.disk().collect())
        .and_then(|()| it.disk().sweep(&Default::default()))
        .unwrap();
    assert_eq!(it.files("objects"), objects);

    it.store.close().unwrap();
    make_newer(&it.config.dir.join("format"));
    let refusal = open_with(&it.config, Arc::new(RealFiles)).err().unwrap();
    assert!(refusal.message.contains("`format_version` 4"), "{refusal}");
}

#[test]
fn the_folder_is_private_and_a_second_server_is_refused() {
    let it = Fixture::new();
    it.tenant.save_as("c", &it.tenant.chat("c", "one"), turn(1));
    for file in it.files("") {
        let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(&file), mode(file.parent().unwrap())), (0o600, 0o700), "{file:?}");
    }
    let refusal = open_with(&it.config, Arc::new(RealFiles)).err().unwrap();
    assert!(refusal.message.contains("another snapserve is using"), "{refusal}");
}

#[test]
fn a_save_that_is_on_disk_succeeds_although_the_index_cannot_record_it() {
    let mut it = Fixture::new();
    it.tenant.save_as("c", &it.tenant.cache(None, None, "old"), turn(1));
    let new = it.tenant.cache(None, None, "new");
    // A table that only the last step of a commit touches.
    let index = rusqlite::Connection::open(it.config.dir.join("index.sqlite")).unwrap();
    index.execute_batch("DROP TABLE totals").unwrap();
    drop(index);
    it.tenant.save_as("c", &new, turn(1));
    assert_eq!(it.tenant.reload("c", turn(1)), Ok(new.id));
    it.restart();
    assert_eq!(it.tenant.reload("c", turn(1)), Ok(new.id));
}
