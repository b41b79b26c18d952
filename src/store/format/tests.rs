//! The format, spelt out: each stored type against the tuple that it must encode as, with no two
//! fields alike. A failure here is a change to the stored format, and the tuple is what is right.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use serde_json::json;

use super::archive::{self, Frame};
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

fn id(byte: u8) -> StateId {
    StateId([byte; 16])
}

/// An array that is longer than a tuple can be.
fn joined(count: u8, first: impl Serialize, rest: impl Serialize) -> Vec<u8> {
    [&[0xdc, 0, count], &encode(&first)[1..], &encode(&rest)[1..]].concat()
}

#[test]
fn a_turn() {
    let save = Some((Some("label".into()), Some("{}".into()), Some(Timestamp(6))));
    let name = StoredName { selector: StoredSelector::Turn(4), created: Timestamp(5), save };
    let turn = StoredTurn {
        id: id(1),
        parent: Some(id(2)),
        number: 3,
        created: Timestamp(7),
        is_rewritten: true,
        is_picked: false,
        names: vec![name],
        source: Some("source".into()),
        request: Some(StoredOwner(Owner::Response("r".parse().unwrap()))),
        state: id(8),
        is_whole_in_bucket: true,
        messages: Some((9, 10)),
        tokens: (11, 12),
        token_count: 13,
        size_bytes: 14,
        model_name: "model".into(),
        layout: "layout".into(),
        excerpt: Some("excerpt".into()),
    };
    let names = [(4, 5, ("label", "{}", 6))];
    let place = (bytes(1, 16), bytes(2, 16), 3, 7, true, false, names, "source", "\u{1}r");
    let content = (bytes(8, 16), true, (9, 10), (11, 12), 13, 14, "model", "layout", "excerpt");
    assert_eq!(hex::encode(encode(&turn)), hex::encode(joined(18, place, content)));
}

#[test]
fn a_ledger() {
    let owner = |owner| StoredOwner(owner);
    let head = Head { turn: id(3), state: id(4), token_count: 5, excerpt: Some("excerpt".into()) };
    let branch = Some("b".parse().unwrap());
    let marker = Marker {
        key: KeyId([13; 16]),
        attempt: 14,
        at: Timestamp(15),
        turn: Some(id(16)),
        outcome: bytes(17, 1),
    };
    let ledger = StoredLedger {
        owner: owner(Owner::Conversation("c".parse().unwrap())),
        updated: Timestamp(1),
        origin: Some((Key([2; 16]), OwnerKind::Session as u8)),
        summary: Summary {
            head: Some(head),
            snapshots: 6,
            has_names: true,
            next_expiry: Some(Timestamp(7)),
        },
        pages: vec![Key([8; 16])],
        latest: Vec::new(),
        automatic: vec![id(9)],
        last_picked: Some(Timestamp(10)),
        last_number: 11,
        is_restored: false,
        unrecorded: Some(id(12)),
        document: Some(bytes(18, 1)),
        markers: vec![marker],
        leftovers: vec![
            owner(Owner::Session("s".parse().unwrap())),
            owner(Owner::Request("r".parse().unwrap())),
        ],
        sharing: StoredSharing {
            birth: Some(19),
            stamps: vec![20],
            is_ahead: true,
            deletions: 21,
            erased: vec![(id(22), Timestamp(23))],
            unsent: vec![StoredUnsent { turn: id(24), state: id(25), branch, from: Some(id(26)) }],
        },
        former_pages: Vec::new(),
    };
    let summary = ((bytes(3, 16), bytes(4, 16), 5, "excerpt"), 6, true, 7);
    let markers = [(bytes(13, 16), 14, 15, bytes(16, 16), bytes(17, 1))];
    let unsent = [(bytes(24, 16), bytes(25, 16), "b", bytes(26, 16))];
    let sharing = (19, [20], true, 21, [(bytes(22, 16), 23)], unsent);
    let leftovers = ["\u{1}\u{2}s", "\u{1}\u{3}r"];
    assert_stored_as(
        &ledger,
        (
            "c",
            1,
            (bytes(2, 16), 1),
            summary,
            [bytes(8, 16)],
            [0; 0],
            [bytes(9, 16)],
            10,
            11,
            false,
            bytes(12, 16),
            bytes(18, 1),
            markers,
            leftovers,
            sharing,
        ),
    );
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
        encodings: Vec::new(),
        transcript: Transcript {
            loose_pictures: Vec::new(),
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
        window: vec![Span { end: 22, piece: piece(23) }],
        checkpoints: vec![Checkpoint { at: 17, piece: piece(18), written: Default::default() }],
        owner: Owner::Conversation("owner".parse().unwrap()),
        created: Timestamp(21),
        salt: Some(Digest([6; 32])),
        confined: true,
        keys: vec![PrefixKey([20; 16])],
    };
    State { id: StateId([1; 16]), parent: Some(StateId([2; 16])), body }
}

#[test]
fn a_manifest() {
    let tail = |bytes: Vec<u8>| (Vec::<Key>::new(), ByteBuf::from(bytes), [0; 0]);
    let placed = |at, byte| [&[at, 0, 0, 0][..], &[byte; 32], &[byte + 1], &[0; 7]].concat();
    let plain = |role| encode(&(role, "", (), (), Vec::<()>::new(), ()));
    let full = encode(&(2, "content", "name", "reasoning", [("id", "tool", "{}")], "answers"));
    let settings =
        b"\x92\x91\x82\xa1z\xcb\x44\x4b\x1a\xe4\xd6\xe2\xef\x50\xa1a\x92\xff\xc0\x81\xa5think\xc3";
    let scalars = (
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
    );
    let streams = (
        tail(vec![7, 0, 0, 0, 8, 9, 0, 0]),
        tail(vec![10, 0, 0, 0, 11, 0, 0, 0, 12, 0, 0, 0, 13, 0, 0, 0]),
        tail(placed(14, 15)),
        tail(placed(17, 18)),
        tail(vec![20; 16]),
        (tail([full, plain(0), plain(1), plain(3)].concat()), tail(settings.into())),
        21,
        tail(placed(22, 23)),
        [0],
    );
    let spelt = joined(21, scalars, streams);
    assert_eq!(hex::encode(encode(&manifest())), hex::encode(&spelt));
    assert_eq!(
        decode::<Manifest>(&spelt).unwrap().into_foreign_state(&|_| unreachable!()),
        Ok(state())
    );
}

fn manifest() -> Manifest {
    Manifest::of(&state(), &archive::scope()).0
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
    let receipt = Receipt {
        request: Digest([1; 32]),
        lease: Some((2, 3)),
        generated: vec![(4, Some("c".to_owned().try_into().unwrap()), bytes(5, 1))],
        answer: Some(bytes(6, 1)),
    };
    assert_stored_as(&receipt, (bytes(1, 32), (2, 3), [(4, "c", bytes(5, 1))], bytes(6, 1)));
    assert_stored_as(&Frame::Begin("c".parse().unwrap()), variant("begin", "c"));
    assert_stored_as(
        &Frame::State(Box::new(manifest()), true),
        variant("state", (manifest(), true)),
    );
    assert_stored_as(&Frame::Chunk(bytes(2, 3)), variant("chunk", bytes(2, 3)));
    assert_stored_as(&Frame::Document(bytes(2, 3)), variant("document", bytes(2, 3)));
    assert_stored_as(
        &Frame::End { head: Some(id(1)), count: 5 },
        variant("end", (bytes(1, 16), 5)),
    );
}
