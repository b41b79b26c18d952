//! Imports into a real store. One part is a whole file. Several are the bodies of its frames, and
//! then each piece is made up to fit its size.

use std::collections::HashSet;

use super::manifests::rich_state;
use crate::domain::{ErrorKind, Piece, Snapshot, State, Timestamp};
use crate::store::format::archive::{Frame, Name};
use crate::store::format::{Manifest, StoredSelector, decode, encode, preamble};
use crate::store::tests::support::{Drive, Fixture, branch, extend, listed_turn, name};

const MAX_PIECE_BYTES: u64 = 4096;

thread_local! {
    /// Every run leaves it empty. Opening one takes longer than a hundred runs.
    static STORE: Fixture = Fixture::new();
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let source = Fixture::new();
    source.tenant.save_as("c", &source.tenant.chat("c", "a"), branch("b"));
    let mut seeds = vec![vec![source.tenant.exported("c", None)]];

    let (first, second) = (extend(None, None, "one").0, rich_state());
    let state = |state: &State, whole| Frame::State(Box::new(Manifest::whole(state)), whole);
    let named = |selector, parent: &str| {
        let (label, parent) = (Some("a label".into()), Some(parent.into()));
        let (created, expires) = (Timestamp(1), Some(Timestamp(i64::MAX)));
        Frame::Name(Name {
            selector,
            state: first.id,
            label,
            parent,
            created,
            metadata: None,
            expires,
        })
    };
    for (whole, head) in [(true, None), (true, Some(second.id)), (false, Some(second.id))] {
        let frames = [
            Frame::Begin(name("c")),
            state(&first, true),
            state(&second, whole),
            named(StoredSelector::Turn(1), "c-b-b"),
            named((&branch("b")).into(), "c-t1"),
            Frame::End { head, names: 2 },
        ];
        seeds.push(frames.iter().map(encode).collect());
    }
    seeds
}

fn assemble(bodies: &[&[u8]]) -> Vec<u8> {
    let (mut file, mut sent) = (preamble().to_vec(), HashSet::new());
    for body in bodies {
        let (body, pieces) = with_pieces(body).unwrap_or((body.to_vec(), Vec::new()));
        file.extend((body.len() as u32).to_le_bytes());
        file.extend([&body[..], blake3::hash(&body).as_bytes()].concat());
        for piece in pieces.into_iter().filter(|piece| sent.insert(piece.reference().id)) {
            file.extend(piece.into_bytes());
        }
    }
    file
}

/// A state's frame with true hashes, and the pieces that have them.
fn with_pieces(body: &[u8]) -> Option<(Vec<u8>, Vec<Piece>)> {
    let Frame::State(manifest, true) = decode(body).ok()? else { return None };
    let mut state = manifest.into_state(&|_| Err(ErrorKind::NotFound.because(""))).ok()?;
    let spans = state.body.spans.iter_mut().map(|span| &mut span.piece);
    let listed = spans.chain(state.body.checkpoints.iter_mut().map(|at| &mut at.piece));
    let mut pieces = Vec::new();
    for listed in listed.filter(|listed| listed.bytes <= MAX_PIECE_BYTES) {
        let piece = Piece::new(vec![listed.id.0[0]; listed.bytes as usize]);
        *listed = piece.reference();
        pieces.push(piece);
    }
    Some((encode(&Frame::State(Box::new(Manifest::whole(&state)), true)), pieces))
}

pub fn run(parts: &[&[u8]]) -> bool {
    let file = if let [file] = parts { file.to_vec() } else { assemble(parts) };
    STORE.with(|it| {
        let outcome = it.tenant.imported("c", &file);
        match &outcome {
            Ok(_) => use_and_delete(it, &file),
            Err(error) => {
                use ErrorKind::{Incompatible, InvalidRequest};
                assert!(matches!(error.kind, InvalidRequest | Incompatible), "{error:?}");
            }
        }
        assert_eq!(it.disk().index().totals(None), Default::default(), "something is left");
        outcome.is_ok()
    })
}

fn use_and_delete(it: &Fixture, file: &[u8]) {
    let tenant = &it.tenant;
    let list = |of| tenant.snapshots(&name(of), usize::MAX, None).unwrap().items;
    let head = |of| tenant.head(&name(of)).unwrap().map(|head| encode(&head.transcript));
    let outline = |of| -> Vec<_> {
        let outline = |it: Snapshot| (it.selector, it.created, it.expires, it.size_bytes);
        list(of).into_iter().map(outline).collect()
    };
    let listed = outline("c");
    for (selector, ..) in &listed {
        tenant.restore("c", selector.clone()).unwrap();
    }
    tenant.imported("c", file).expect("a retry fails");
    assert_eq!(outline("c"), listed);

    tenant.imported("copy", &tenant.exported("c", None)).expect("its export is refused");
    assert_eq!((outline("copy"), head("copy")), (listed, head("c")));

    let next = tenant.chat_from(None, "c", "next", listed_turn()).id;
    assert_eq!(tenant.head(&name("c")).unwrap().unwrap().id, next);
    for conversation in ["c", "copy"] {
        tenant.delete_conversation(&name(conversation)).unwrap();
    }
}
