//! What lies inside envelopes. The parts are a letter for the kind, a file, and the files that it
//! points at.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use serde_bytes::ByteBuf;

use crate::domain::{Checkpoint, KeyId, Message, Result, Role, State, Tenant, Timestamp, ToolCall};
use crate::store::format::{
    Flaw, Identity, Key, Ledger, Manifest, Marker, Pages, Receipt, Record, Scope, StoredSelector,
    Vault, decode, encode, preamble,
};
use crate::store::policy::naming::{head_of, record_of};
use crate::store::tests::support::{branch, extend, name};

const SECRET: [u8; 32] = [1; 32];
const OPERATORS_KEYS: [[u8; 32]; 2] = [[2; 32], [3; 32]];

fn scope() -> Scope {
    Vault::new(None).scope(&Tenant::default())
}

/// A state that uses every field.
pub(super) fn rich_state() -> State {
    let mut body = extend(Some(&extend(None, None, "one").0), Some("c"), "two").0.body;
    body.checkpoints.push(Checkpoint { at: body.evaluated, piece: body.spans[0].piece });
    body.salt = Some(body.fingerprint.weights);
    let chat = body.transcript.chat.as_mut().unwrap();
    chat.tools.push(serde_json::json!({"function": {"name": "f", "parameters": {"a": [1.5]}}}));
    chat.template_arguments.insert("enable_thinking".into(), false.into());
    chat.messages.push(Message {
        reasoning: Some("Hm".into()),
        tool_calls: vec![ToolCall { id: "1".into(), name: "f".into(), arguments: "{}".into() }],
        ..Message::new(Role::Assistant, "")
    });
    State::new(body, None)
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let seed = |kind: u8, file, others: Vec<(Key, Vec<u8>)>| {
        [vec![kind], file].into_iter().chain(others.into_iter().map(|(_, bytes)| bytes)).collect()
    };
    let mut seeds = Vec::new();
    for state in [rich_state(), extend(None, None, &"long ".repeat(210)).0] {
        let encoded = Manifest::chunked(&state, &scope());
        seeds.push(seed(b'm', encoded.manifest, encoded.chunks));
    }
    for turns in [1, 6] {
        let (mut ledger, state) = (Ledger::new(name("c")), rich_state());
        ledger.head = Some(head_of(&state));
        for selector in (1..=turns).map(StoredSelector::Turn).chain([(&branch("b")).into()]) {
            let expires = (selector == StoredSelector::Turn(1)).then_some(Timestamp(5));
            let record = Record { expires, ..record_of(selector, &state, Timestamp(1)) };
            ledger.insert(record, &|_| missing()).unwrap();
        }
        let pages = ledger.page_out(&scope());
        seeds.push(seed(b'l', encode(&ledger), pages));
    }
    let (mut ledger, state) = (Ledger::new(name("c")), rich_state().id);
    let (key, at, outcome) = (KeyId([1; 16]), Timestamp(1), ByteBuf::from("{}"));
    let generated = vec![(1, Some(name("c")), outcome.clone())];
    let request = rich_state().fingerprint.weights;
    let receipt = encode(&Receipt { request, lease: Some((1, 2)), generated, answer: None });
    ledger.extra.markers.push(Marker { key, attempt: 1, at, state: Some(state), outcome });
    ledger.extra.replaced.push((state, state));
    ledger.extra.document = Some(receipt.clone().into());
    seeds.extend([seed(b'l', encode(&ledger), Vec::new()), seed(b'r', receipt, Vec::new())]);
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
    // As bytes, because a NaN does not equal itself.
    let contents = |state: &State| (state.id, state.parent, encode(&state.body));

    let written = Manifest::chunked(&state, &scope());
    let files: HashMap<_, _> = written.chunks.into_iter().collect();
    let chunk = |key| Ok(files[&key].clone());
    let read = || decode::<Manifest>(&written.manifest).unwrap();
    assert_eq!(contents(&read().into_state(&chunk).unwrap()), contents(&state));
    assert_eq!(read().into_pieces(&chunk).unwrap(), state.pieces().collect::<Vec<_>>());
    let listed = read().chunks();
    assert!(files.keys().all(|key| listed.contains(key)), "a chunk would be collected");

    let whole: Manifest = decode(&encode(&Manifest::whole(&state))).unwrap();
    assert_eq!(contents(&whole.into_state(&|_| missing()).unwrap()), contents(&state));
    Some(())
}

fn records(ledger: &Ledger, after: Option<&StoredSelector>, pages: Pages) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    ledger.scan(after, pages, |record| {
        records.push(record.clone());
        Ok(true)
    })?;
    Ok(records)
}

fn ledger(file: &[u8], pages: &[&[u8]]) -> Option<()> {
    let mut ledger: Ledger = decode(file).ok()?;
    assert_eq!(decode(&encode(&ledger)).as_ref(), Ok(&ledger));
    let files: HashMap<_, _> = ledger.stored_pages().zip(pages).collect();
    if files.len() != ledger.stored_pages().count() {
        return None;
    }
    let pages = |key| decode(files[&key]).map_err(|flaw| flaw.about("a page"));
    let found = records(&ledger, None, &pages).ok()?;

    // Its summaries may be false and its records out of order. Every call must still answer.
    ledger.links(&scope());
    ledger.recent(&pages).unwrap();
    for record in found.iter().take(8) {
        ledger.get(&record.selector, &pages).unwrap();
        ledger.remove(&record.selector, &pages).unwrap();
        ledger.insert(record.clone(), &pages).unwrap();
    }
    compare_with_a_map(&found, ledger.updated);
    Some(())
}

/// Edits a fresh ledger, writing and reading it now and then. A name's second coming removes it.
fn compare_with_a_map(edits: &[Record], now: Timestamp) {
    let (mut ledger, mut map) = (Ledger::new(name("c")), BTreeMap::new());
    let files = RefCell::new(HashMap::<Key, Vec<u8>>::new());
    let pages = |key| Ok(decode(&files.borrow()[&key]).unwrap());
    for (index, record) in edits.iter().enumerate() {
        if map.remove(&record.selector).is_some() {
            ledger.remove(&record.selector, &pages).unwrap();
        } else {
            map.insert(record.selector.clone(), record.clone());
            ledger.insert(record.clone(), &pages).unwrap();
        }
        assert_eq!(
            ledger.get(&record.selector, &pages).unwrap().as_ref(),
            map.get(&record.selector)
        );
        if index % 5 == 4 {
            files.borrow_mut().extend(ledger.page_out(&scope()));
            ledger = decode(&encode(&ledger)).unwrap();
        }
    }
    let those = |keep: &dyn Fn(&Record) -> bool| -> Vec<Record> {
        map.values().filter(|record| keep(record)).cloned().collect()
    };
    let after = edits.first().map(|record| &record.selector);
    assert_eq!(ledger.count(), map.len() as u64);
    assert_eq!(records(&ledger, after, &pages).unwrap(), those(&|it| Some(&it.selector) > after));
    assert_eq!(ledger.automatic(&pages).unwrap(), those(&Record::is_automatic));
    assert_eq!(ledger.expired(now, &pages).unwrap(), those(&|it| it.is_expired(now)));
    let last_turn = those(&|it| matches!(it.selector, StoredSelector::Turn(_))).pop();
    assert_eq!(ledger.last_turn(&pages, |_| Ok(true)).unwrap(), last_turn);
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
