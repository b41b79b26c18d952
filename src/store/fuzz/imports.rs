//! Imports into a real store. One part is a whole file. Several are the bodies of its frames, and
//! then each piece is made up to fit its size.

use std::collections::HashSet;

use super::manifests::rich_state;
use crate::domain::{ErrorKind, Piece, Snapshot, State, Timestamp};
use crate::store::format::archive::{self, Frame};
use crate::store::format::{Manifest, StoredTurn, decode, encode, preamble};
use crate::store::tests::support::{Drive, Fixture, branch, extend, listed_turn, name};
use crate::store::tree::{Draft, Name, Save, Turn};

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
    let turn = |state: &State, number, parent, names| {
        let turn = Turn::new(state.id, Draft::of(state, true).content, Timestamp(1));
        Frame::Turn(
            StoredTurn::from(&Turn { number, parent, names, is_picked: true, ..turn }).into(),
        )
    };
    let save = Save {
        label: Some("a label".into()),
        metadata: Some("{}".into()),
        expires: Some(Timestamp(i64::MAX)),
    };
    let named = Name { selector: branch("b"), created: Timestamp(1), save: Some(save) };
    for (whole, head) in [(true, first.id), (true, second.id), (false, second.id)] {
        let frames = [
            Frame::Begin(name("c")),
            Frame::Chunk(b"a chunk".to_vec().into()),
            frame_of(&first, true),
            turn(&first, 1, None, vec![named.clone()]),
            frame_of(&second, whole),
            turn(&second, 2, Some(first.id), Vec::new()),
            Frame::End { head: Some(head), count: 2 },
        ];
        seeds.push(frames.iter().map(encode).collect());
    }
    seeds
}

/// A short state's text is all in its manifest.
fn frame_of(state: &State, has_pieces: bool) -> Frame {
    Frame::State(Manifest::of(state, &archive::scope()).0.into(), has_pieces)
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
    Some((encode(&frame_of(&state, true)), pieces))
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
    let head = |of| tenant.head_of(of).map(|head| format!("{:?}", head.transcript));
    let outline = |of| -> Vec<_> {
        let outline = |it: Snapshot| (it.selector, it.created, it.expires, it.size_bytes);
        list(of).into_iter().map(outline).collect()
    };
    let listed = outline("c");
    for whole in list("c").into_iter().filter(|it| it.tier.is_some()) {
        tenant.reload("c", whole.selector).unwrap();
    }
    tenant.imported("c", file).expect("a retry fails");
    assert_eq!(outline("c"), listed);

    tenant.imported("copy", &tenant.exported("c", None)).expect("its export is refused");
    assert_eq!((outline("copy"), head("copy")), (listed, head("c")));

    let next = tenant.chat_from(None, "c", "next", listed_turn()).id;
    assert_eq!(tenant.head_of("c").unwrap().id, next);
    for conversation in ["c", "copy"] {
        tenant.delete_conversation(&name(conversation)).unwrap();
    }
}
