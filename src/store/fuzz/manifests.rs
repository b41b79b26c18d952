//! What lies inside envelopes. The parts are a letter for the kind, a file, and the files that it
//! points at.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use serde_bytes::ByteBuf;

use crate::domain::{
    Checkpoint, Encoding, KeyId, Message, Picture, Result, Role, State, StateId, Tenant, Timestamp,
    ToolCall, picture_fuzz,
};
use crate::store::format::{
    Flaw, Identity, Key, Manifest, Marker, Receipt, Scope, StoredLedger, StoredOwner, Vault,
    decode, decode_page, encode, preamble,
};
use crate::store::ledger::{Filed, Ledger};
use crate::store::tests::support::{at, branch, extend, name};
use crate::store::tree::{Draft, Turn};

const SECRET: [u8; 32] = [1; 32];
const OPERATORS_KEYS: [[u8; 32]; 2] = [[2; 32], [3; 32]];

fn scope() -> Scope {
    Vault::new(None).scope(&Tenant::default())
}

/// A state that uses every field.
pub(super) fn rich_state() -> State {
    let State { id, parent, mut body } =
        extend(Some(&extend(None, None, "one").0), Some("c"), "two").0;
    body.checkpoints.push(Checkpoint {
        at: body.evaluated,
        piece: body.spans[0].piece,
        written: Default::default(),
    });
    body.salt = Some(body.fingerprint.weights);
    let chat = body.transcript.chat.as_mut().unwrap();
    chat.tools.push(serde_json::json!({"function": {"name": "f", "parameters": {"a": [1.5]}}}));
    chat.template_arguments.insert("enable_thinking".into(), false.into());
    chat.messages.push(Message {
        reasoning: Some("Hm".into()),
        tool_calls: vec![ToolCall { id: "1".into(), name: "f".into(), arguments: "{}".into() }],
        ..Message::new(Role::Assistant, "")
    });
    State { id, parent, body }
}

fn with_picture(mut state: State) -> State {
    let picture = Picture::read(picture_fuzz::seeds().remove(0).remove(0)).unwrap();
    state.body.encodings.push(Encoding { key: picture.id, piece: state.spans[0].piece });
    state.body.transcript.chat.as_mut().unwrap().messages[0].pictures.push((1, picture));
    state
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let seed = |kind: u8, file, others: Vec<(Key, Vec<u8>)>| {
        [vec![kind], file].into_iter().chain(others.into_iter().map(|(_, bytes)| bytes)).collect()
    };
    let mut seeds = Vec::new();
    let long = String::from_iter((0..600).map(|number| number.to_string()));
    for state in [rich_state(), with_picture(rich_state()), extend(None, None, &long).0] {
        let (manifest, chunks) = Manifest::of(&state, &scope());
        seeds.push(seed(
            b'm',
            encode(&manifest),
            chunks.into_iter().map(|(key, bytes)| (key, bytes.to_vec())).collect(),
        ));
    }
    let owner = StoredOwner((&name("c")).into());
    let outcome = ByteBuf::from("{}");
    let generated = vec![(1, Some(owner.clone()), outcome.clone())];
    let request = rich_state().fingerprint.weights;
    let receipt = encode(&Receipt { request, lease: Some((1, 2)), generated, answer: None });
    let state = rich_state();
    for turns in [1, 6] {
        let mut ledger = Ledger::new(owner.0.clone());
        for number in 0..turns {
            let mut draft = Draft::of(&state, true);
            draft.id = StateId([number; 16]);
            let how = if number == 0 { at(branch("b")) } else { Default::default() };
            ledger.tree.save(&draft, &how, Timestamp(1)).unwrap();
        }
        let (key, turn) = (KeyId([1; 16]), ledger.tree.head);
        ledger.markers.push(Marker {
            key,
            attempt: 1,
            at: Timestamp(1),
            turn,
            outcome: outcome.clone(),
        });
        ledger.document = Some(receipt.clone());
        let Filed { root, pages } = ledger.file(&scope());
        let pages = pages.iter().map(|(key, turns)| (*key, Filed::page_bytes(turns)));
        seeds.push(seed(b'l', encode(&root), pages.collect()));
    }
    seeds.push(seed(b'r', receipt, Vec::new()));
    for (secret, keys) in [(None, &[][..]), (Some(&SECRET), &OPERATORS_KEYS)] {
        seeds.push(seed(b'f', encode(&Identity::new(true, secret, keys)), Vec::new()));
    }
    seeds
}

pub fn run(parts: &[&[u8]]) -> bool {
    match parts {
        [b"m", file, chunks @ ..] => manifest(file, chunks),
        [b"l", file, pages @ ..] => ledger(file, pages),
        [b"r", document] => receipt(document),
        [b"f", body] => format_file(body),
        _ => None,
    }
    .is_some()
}

fn missing<T>() -> Result<T> {
    Err(Flaw::Missing.about("a file"))
}

fn manifest(file: &[u8], chunks: &[&[u8]]) -> Option<()> {
    let chunks = RefCell::new(chunks.iter());
    let next = |_| chunks.borrow_mut().next().map_or_else(missing, |chunk| Ok(chunk.to_vec()));
    let state = decode::<Manifest>(file).ok()?.into_state(&next).ok()?;
    let (written, files) = Manifest::of(&state, &scope());
    let files: HashMap<_, _> = files.into_iter().collect();
    let chunk = |key| Ok(files[&key].to_vec());
    let read = || decode::<Manifest>(&encode(&written)).unwrap();
    // As text, because a NaN does not equal itself.
    assert_eq!(format!("{:?}", read().into_state(&chunk).unwrap()), format!("{state:?}"));
    let (listed, pieces) = read().into_files(&chunk).unwrap();
    assert_eq!(pieces, state.pieces().collect::<Vec<_>>());
    assert!(files.keys().all(|key| listed.contains(key)), "a chunk would be collected");
    Some(())
}

fn ledger(file: &[u8], pages: &[&[u8]]) -> Option<()> {
    let stored: StoredLedger = decode(file).ok()?;
    assert_eq!(decode(&encode(&stored)).as_ref(), Ok(&stored));
    stored.links(&scope());
    let files: HashMap<Key, _> = stored.pages.iter().copied().zip(pages).collect();
    let page = |key| {
        let turns = decode_page(files.get(&key).map_or_else(missing, Ok)?)?;
        Ok(Arc::new(Vec::from_iter(turns.into_iter().map(Turn::from))))
    };
    let mut ledger = Ledger::load(stored, &page).ok()?;

    // Its parents may loop and its head be absent. Every call must still answer.
    let conversation = name("c");
    ledger.tree.describe(&conversation, &ledger.tree.snapshots());
    ledger.expire(ledger.updated);
    if let Ok(found) = ledger.tree.find(&conversation, &Default::default()) {
        ledger.tree.delete(&found, true);
    }
    ledger.file(&scope());
    Some(())
}

fn receipt(document: &[u8]) -> Option<()> {
    let receipt: Receipt = decode(document).ok()?;
    assert_eq!(decode(&encode(&receipt)), Ok(receipt));
    Some(())
}

fn format_file(body: &[u8]) -> Option<()> {
    assert!(Identity::from_bytes(&[&preamble(), body].concat()).is_err(), "it needs no checksum");
    let file = [&preamble()[..], blake3::hash(body).as_bytes(), body].concat();
    let identity = Identity::from_bytes(&file).ok()?;
    assert_eq!(Identity::from_bytes(&identity.to_bytes()).as_ref(), Ok(&identity));
    if let Ok(secret) = identity.unlock(&OPERATORS_KEYS, "the store") {
        assert_eq!(secret, Some(SECRET));
    }
    assert!(identity.unlock(&[[4; 32]], "the store").is_err(), "a stranger's key opens it");
    Some(())
}
