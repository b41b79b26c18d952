//! The format, spelt out: each stored type against the tuple that it must encode as, with no two
//! fields alike. A failure here is a change to the stored format, and the tuple is what is right.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use serde_json::json;

use super::archive::{Frame, Name};
use super::ledger::{Extra, Sharing};
use super::*;
use crate::domain::{self, *};

#[track_caller]
fn assert_stored_as<T: Serialize + DeserializeOwned>(value: &T, spelt: impl Serialize) {
    let bytes = encode(&spelt);
    assert_eq!(hex::encode(encode(value)), hex::encode(&bytes));
    assert_eq!(encode(&decode::<T>(&bytes).unwrap()), bytes);
}

fn bytes(byte: u8, count: usize) -> ByteBuf {
    vec![byte; count].into()
}

fn variant<T>(name: &str, value: T) -> std::collections::BTreeMap<&str, T> {
    [(name, value)].into()
}

fn record(selector: StoredSelector) -> Record {
    Record {
        selector,
        state: StateId([1; 16]),
        label: Some("label".into()),
        parent: Some("parent".into()),
        saved: true,
        created: Timestamp(2),
        expires: Some(Timestamp(3)),
        token_count: 4,
        tokens_hash: 5,
        size_bytes: 6,
        model_name: "model".into(),
        layout: "layout".into(),
        metadata: None,
    }
}

#[test]
fn a_ledger_and_its_pages() {
    let pages: Pages = &|_| unreachable!();
    let mut ledger = Ledger::new("c".parse().unwrap());
    ledger.head =
        Some(Head { state: StateId([7; 16]), token_count: 8, tokens_hash: 9, text_only: true });
    ledger.turns = 10;
    ledger.unlisted = vec![(StateId([11; 16]), 12)];
    ledger.last_listed = Some(Timestamp(13));
    ledger.updated = Timestamp(14);
    ledger.origin = Some(Key([15; 16]));
    ledger.sharing = Sharing {
        birth: Some(16),
        stamps: vec![17],
        ahead: true,
        deletions: 18,
        deleted: vec![StateId([19; 16])],
    };
    ledger.insert(record(StoredSelector::Turn(20)), pages).unwrap();
    let spelt = (20, bytes(1, 16), "label", "parent", true, 2, 3, 4, 5, 6, "model", "layout");
    let (head, unlisted) = ((bytes(7, 16), 8, 9, true), vec![(bytes(11, 16), 12)]);
    let sharing = (16, vec![17], true, 18, vec![bytes(19, 16)]);
    let page = (20, 1, 0, 3, variant("i", vec![spelt]));
    assert_stored_as(&ledger, ("c", head, 10, unlisted, 13, 14, bytes(15, 16), sharing, [page]));

    for name in ["a", "b", "c", "d"] {
        ledger.insert(record(StoredSelector::Branch(name.parse().unwrap())), pages).unwrap();
    }
    let vault = Vault::new(None);
    let scope = vault.scope(&Tenant::default());
    let (key, _) = ledger.page_out(&scope).remove(1);
    assert!(encode(&ledger).ends_with(&encode(&("c", 2, 0, 3, variant("k", key)))));
    assert_eq!(vault.seal_ledger(&scope, &ledger)[8], 1);

    let id = |byte| StateId([byte; 16]);
    ledger.extra = Extra {
        unrecorded: Some(id(21)),
        text_only: vec![id(22)],
        unsent: vec![id(23)],
        unsent_after: Some(id(24)),
        replaced: vec![(id(25), id(26))],
        has_metadata: true,
        markers: vec![Marker {
            key: KeyId([27; 16]),
            attempt: 28,
            at: Timestamp(29),
            state: Some(id(30)),
            outcome: bytes(31, 1),
        }],
        document: Some(bytes(32, 1)),
    };
    let extra = (
        bytes(21, 16),
        [bytes(22, 16)],
        [bytes(23, 16)],
        bytes(24, 16),
        [(bytes(25, 16), bytes(26, 16))],
        true,
        [(bytes(27, 16), 28, 29, bytes(30, 16), bytes(31, 1))],
        bytes(32, 1),
    );
    assert!(encode(&ledger).ends_with(&encode(&extra)));
    assert_eq!(decode(&encode(&ledger)), Ok(ledger.clone()));
    assert_eq!(vault.seal_ledger(&scope, &ledger)[8], 2);
}

fn state() -> State {
    let piece = |byte| PieceRef { id: PieceId([byte; 32]), bytes: u64::from(byte) + 1 };
    let call = ToolCall { id: "id".into(), name: "tool".into(), arguments: "{}".into() };
    let full = Message {
        name: Some("name".into()),
        reasoning: Some("reasoning".into()),
        tool_calls: vec![call],
        tool_call_id: Some("answers".into()),
        ..Message::new(domain::Role::Assistant, "content")
    };
    let others = [domain::Role::System, domain::Role::User, domain::Role::Tool];
    let chat = Chat {
        messages: [full].into_iter().chain(others.map(|role| Message::new(role, ""))).collect(),
        tools: vec![json!({"z": 1e21, "a": [-1, null]})],
        template_arguments: [("think".to_owned(), json!(true))].into_iter().collect(),
    };
    let body = StateBody {
        fingerprint: Fingerprint {
            weights: Digest([3; 32]),
            tokenizer: Digest([4; 32]),
            cache_type: "cache".into(),
            layout: "layout".into(),
        },
        model_name: "model".into(),
        transcript: Transcript {
            tokens: vec![7, 0x0908],
            replies: vec![10..11, 12..13],
            chat: Some(chat),
        },
        evaluated: 5,
        sampling: Sampling {
            temperature: 0.1,
            top_p: 0.2,
            top_k: 3,
            min_p: 0.4,
            frequency_penalty: 0.5,
            presence_penalty: 0.6,
            repetition_penalty: 0.7,
        },
        spans: vec![Span { end: 14, piece: piece(15) }],
        checkpoints: vec![Checkpoint { at: 17, piece: piece(18) }],
        owner: Some("owner".parse().unwrap()),
        salt: Some(Digest([6; 32])),
        confined: true,
        keys: vec![PrefixKey([20; 16])],
    };
    State { id: StateId([1; 16]), parent: Some(StateId([2; 16])), body }
}

#[test]
fn a_manifest() {
    let tail = |bytes: Vec<u8>| (Vec::<Key>::new(), ByteBuf::from(bytes));
    let placed = |at, byte| [&[at, 0, 0, 0][..], &[byte; 32], &[byte + 1], &[0; 7]].concat();
    let plain = |role| encode(&(role, "", (), (), Vec::<()>::new(), ()));
    let full = encode(&(2, "content", "name", "reasoning", [("id", "tool", "{}")], "answers"));
    let settings =
        b"\x92\x91\x82\xa1z\xcb\x44\x4b\x1a\xe4\xd6\xe2\xef\x50\xa1a\x92\xff\xc0\x81\xa5think\xc3";
    let scalars = encode(&(
        bytes(1, 16),
        bytes(2, 16),
        bytes(3, 32),
        bytes(4, 32),
        "cache",
        "layout",
        "model",
        5,
        (0.1f32, 0.2f32, 3, 0.4f32, 0.5f32, 0.6f32, 0.7f32),
        "owner",
        bytes(6, 32),
        true,
    ));
    let streams = encode(&(
        tail(vec![7, 0, 0, 0, 8, 9, 0, 0]),
        tail(vec![10, 0, 0, 0, 11, 0, 0, 0, 12, 0, 0, 0, 13, 0, 0, 0]),
        tail(placed(14, 15)),
        tail(placed(17, 18)),
        tail(vec![20; 16]),
        (tail([full, plain(0), plain(1), plain(3)].concat()), tail(settings.into())),
    ));
    // One array of eighteen, which is more than a tuple can be.
    let spelt = [&[0xdc, 0, 18], &scalars[1..], &streams[1..]].concat();
    assert_eq!(hex::encode(encode(&Manifest::whole(&state()))), hex::encode(&spelt));
    assert_eq!(decode::<Manifest>(&spelt).unwrap().into_foreign_state(), Ok(state()));
}

#[test]
fn a_collection_and_the_frames_of_an_export() {
    let phases =
        [(Phase::Idle, "idle"), (Phase::Announced, "announced"), (Phase::Removing, "removing")];
    for (phase, name) in phases {
        let round =
            Collection { round: 1, phase, began: Timestamp(2), candidates: ["path".into()].into() };
        assert_stored_as(&round, (1, name, 2, ["path"]));
    }
    let Record { selector, state: id, label, parent, created, expires, .. } =
        record(StoredSelector::Turn(4));
    let name = Name { selector, state: id, label, parent, created, expires, metadata: None };
    let receipt = Receipt {
        request: Digest([1; 32]),
        lease: Some((2, 3)),
        generated: vec![(4, Some("c".parse().unwrap()), bytes(5, 1))],
        answer: Some(bytes(6, 1)),
    };
    assert_stored_as(&receipt, (bytes(1, 32), (2, 3), [(4, "c", bytes(5, 1))], bytes(6, 1)));
    assert_stored_as(&Frame::Begin("c".parse().unwrap()), variant("begin", "c"));
    assert_stored_as(
        &Frame::State(Box::new(Manifest::whole(&state())), true),
        variant("state", (Manifest::whole(&state()), true)),
    );
    assert_stored_as(
        &Frame::Name(name),
        variant("name", (4, bytes(1, 16), "label", "parent", 2, 3)),
    );
    assert_stored_as(&Frame::End { head: Some(id), names: 5 }, variant("end", (bytes(1, 16), 5)));
}
