//! Tenants and encryption.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use super::bucket::*;
use super::support::*;
use crate::domain::{ErrorKind, Result, Tenant};
use crate::store::Store;
use crate::store::disk::RealFiles;

fn tenant(name: &str) -> Tenant {
    name.parse().unwrap()
}

/// A key file with one key for each digit.
fn key_file(dir: &tempfile::TempDir, digits: &str) -> Option<PathBuf> {
    let path = dir.path().join(format!("keys-{digits}"));
    let lines: String = digits.chars().map(|digit| digit.to_string().repeat(64) + "\r\n").collect();
    fs::write(&path, lines).unwrap();
    Some(path).filter(|_| !digits.is_empty())
}

#[test]
fn a_tenant_sees_and_shares_nothing_of_another_in_any_tier() {
    let bucket = Arc::default();
    let (local, shared) = (Fixture::new(), replica(&bucket));
    for it in [&local, &*shared] {
        let [a, b] = ["a", "b"].map(|name| it.store.tenant(&tenant(name)));
        let state = a.chat("c", "the same text");
        for _tier in ["RAM", "disk"] {
            assert_eq!(
                (kind(b.pin(state.id)), b.find(state.keys[0], 5)),
                (ErrorKind::NotFound, Ok(vec![]))
            );
            assert_eq!(
                (b.listed("c").as_str(), b.conversations("", 5, None).unwrap().items),
                ("", vec![])
            );
            assert_eq!(b.usage(None).map(|usage| (usage.ram_bytes, usage.disk_bytes)), Ok((0, 0)));
            assert!(!b.delete_conversation(&name("c")).unwrap().existed);
            it.store.empty_ram().unwrap();
        }
        let before = it.files("objects").len();
        b.chat("c", "the same text");
        it.flush();
        assert_eq!(it.files("objects").len(), 2 * before);
        b.delete_conversation(&name("c")).unwrap();
        assert_eq!(a.reload("c", turn(1)), Ok(state.id));
    }
    assert_eq!(bucket.paths("objects").len(), 4);
}

#[test]
fn a_tenant_at_its_quota_evicts_its_own_cache_and_is_then_refused_alone() {
    let dir = scratch();
    let store = Store::open(&config(dir.path()), vec![(tenant("small"), 300 << 10)]).unwrap();
    let [small, other] = ["small", "other"].map(|name| store.tenant(&tenant(name)));
    let cached = [&other, &small].map(|tenant| tenant.cache(None, None, &"c".repeat(200)).id);
    store.empty_ram().unwrap();
    let save = |tenant: &crate::store::TenantStore, number: u32| {
        tenant.keep("c", &tenant.cache(None, None, &format!("{number:200}")), at(turn(number)))
    };
    save(&small, 1).and_then(|_| save(&small, 2)).unwrap();
    let refusal = save(&small, 3).unwrap_err();
    assert!(
        refusal.kind == ErrorKind::StorageFull && refusal.message.contains("tenant"),
        "{refusal}"
    );
    assert!(other.pin(cached[0]).is_ok() && small.pin(cached[1]).is_err());
    (1..=3).try_for_each(|number| save(&other, number).map(drop)).unwrap();
    let usage = small.usage(None).unwrap();
    assert!(usage.disk_bytes <= usage.disk_budget && usage.disk_budget == 300 << 10);
}

#[test]
fn with_a_key_no_text_token_name_id_or_state_shows_on_disk_or_in_the_bucket() {
    for digits in ["", "1"] {
        let (keys, bucket) = (scratch(), Arc::default());
        let it =
            try_replica(&bucket, |it| it.encryption_key_file = key_file(&keys, digits)).unwrap();
        let (state, fresh) = extend(None, Some("the name"), "the marker");
        let piece = fresh[0].clone().into_bytes();
        it.tenant.save_as(
            "the name",
            &it.tenant.chat("the name", "the marker"),
            branch("the branch"),
        );
        it.flush();
        let tokens = token_bytes(&state.transcript.tokens);
        let traces: [&[u8]; 6] =
            [b"the marker", b"the name", b"the branch", &tokens, &piece[..32], &state.id.0];
        for trace in traces {
            // Without a key every trace shows, so the search works.
            assert_eq!(
                (it.holds(trace), bucket.holds(trace)),
                (digits.is_empty(), digits.is_empty())
            );
        }
        let other =
            try_replica(&bucket, |it| it.encryption_key_file = key_file(&keys, digits)).unwrap();
        assert_eq!(other.tenant.reload("the name", branch("the branch")), Ok(state.id));
    }
}

#[test]
fn encrypted_files_are_authenticated_and_their_names_are_the_stores_own() {
    let keys = scratch();
    let [mut it, twin] =
        [(); 2].map(|()| Fixture::with(|it| it.encryption_key_file = key_file(&keys, "1")));
    let state = it.tenant.chat("c", "one").id;
    twin.tenant.chat("c", "one");
    twin.flush();
    it.store.close().unwrap();
    fs::remove_file(it.config.dir.join("index.sqlite")).unwrap();
    it.reopen();
    assert_eq!(it.tenant.reload("c", turn(1)), Ok(state));
    for path in it.files("objects") {
        assert!(twin.files("objects").iter().all(|other| other.file_name() != path.file_name()));
        let sound = fs::read(&path).unwrap();
        for at in (0..90).chain([sound.len() - 1]) {
            let mut flipped = sound.clone();
            flipped[at] ^= 1;
            fs::write(&path, flipped).unwrap();
            assert_eq!(kind(it.tenant.reload("c", turn(1))), ErrorKind::Corrupt, "at {at}");
        }
        fs::write(&path, sound).unwrap();
    }
}

#[test]
fn keys_rotate_and_a_wrong_or_missing_one_is_refused_without_harm() {
    let (keys, bucket) = (scratch(), Arc::default());
    let local = Fixture::with(|it| it.encryption_key_file = key_file(&keys, "1"));
    let shared = try_replica(&bucket, |it| it.encryption_key_file = key_file(&keys, "1")).unwrap();
    let [state, _] = [&local, &*shared].map(|it| it.tenant.chat("c", "one").id);
    [&local, &*shared].iter().for_each(|it| it.store.close().unwrap());
    let reopen = |it: &Fixture, bucket, digits: &str| -> Result<_> {
        let mut config = it.config.clone();
        config.encryption_key_file = key_file(&keys, digits);
        let store = match bucket {
            Some(bucket) => open_replica(&config, bucket)?.0,
            None => open_with(&config, Arc::new(RealFiles))?,
        };
        let restored = store.tenant(&Tenant::default()).reload("c", turn(1));
        store.close().and(restored)
    };
    let join = |digits: &str| {
        let fresh = try_replica(&bucket, |it| it.encryption_key_file = key_file(&keys, digits))?;
        fresh.tenant.reload("c", turn(1))
    };
    for open in
        [&(|digits: &str| reopen(&local, None, digits)) as &dyn Fn(&str) -> Result<_>, &join]
    {
        assert!(open("").unwrap_err().message.contains("is encrypted"));
        assert!(open("2").unwrap_err().message.contains("no key in --encryption-key-file"));
        assert!(open("x").unwrap_err().message.contains("line 1"));
        assert_eq!([open("21"), open("1"), open("21"), open("2")], [(); 4].map(|()| Ok(state)));
        assert!(open("1").unwrap_err().message.contains("no key in --encryption-key-file"));
    }
    assert_eq!(reopen(&shared, Some(&bucket), "2"), Ok(state), "it slept through the rotation");

    fs::write(local.config.dir.join("format"), "damaged").unwrap();
    assert_eq!(reopen(&local, None, "2"), Ok(state));
    ["format", "format.copy"]
        .iter()
        .for_each(|it| fs::remove_file(local.config.dir.join(it)).unwrap());
    assert!(reopen(&local, None, "").unwrap_err().message.contains("are lost"));

    let plain = Fixture::new();
    plain.tenant.chat("c", "one");
    plain.store.close().unwrap();
    assert!(reopen(&plain, None, "1").unwrap_err().message.contains("made without encryption"));
}
