//! Export. It has in memory one state, and one piece of it, at a time.

use std::collections::HashSet;
use std::io::Write;

use parking_lot::Mutex;

use super::TenantStore;
use crate::domain::{Choice, ConversationId, ErrorKind, PieceId, Result, State, StateId};
use crate::store::format::archive::{self, Frame, unwritable, write_frame};
use crate::store::format::{Key, Manifest, StoredTurn, preamble};
use crate::store::ledger::Ledger;
use crate::store::state::PinnedState;
use crate::store::tree::{Found, Name, Save, Turn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Every turn's text, and the computed state of snapshots and lines.
    Whole,
    TextOnly,
}

pub struct Export {
    store: TenantStore,
    conversation: ConversationId,
    document: Option<Vec<u8>>,
    /// Parents first. One that `is_picked` is an automatic snapshot.
    turns: Vec<Turn>,
    head: Option<StateId>,
    with_pieces: HashSet<StateId>,
}

/// What the file has so far.
#[derive(Default)]
struct Written {
    chunks: HashSet<Key>,
    pieces: HashSet<PieceId>,
    turns: HashSet<StateId>,
}

impl TenantStore {
    /// One turn, or with no choice all of them.
    pub fn export(
        &self,
        conversation: &ConversationId,
        choice: &Choice,
        contents: Contents,
    ) -> Result<Export> {
        let ledger = self.entered(|| self.view(conversation, Ok))?;
        let is_whole = choice.is_empty() && !ledger.holds_nothing();
        let Ledger { tree, document, .. } = ledger;
        let mut export = Export {
            store: self.clone(),
            conversation: conversation.clone(),
            document: None,
            turns: Vec::new(),
            head: tree.head,
            with_pieces: tree.worth_computed_state(),
        };
        if is_whole {
            let listed = |turn: &Turn| Turn { is_picked: tree.is_automatic(turn), ..turn.clone() };
            export.turns = tree.turns.iter().map(listed).collect();
            export.document = document;
        } else {
            let turn = alone(tree.find(conversation, choice)?);
            export.head = Some(turn.id);
            export.with_pieces = [turn.id].into();
            export.turns = vec![turn];
        }
        if contents == Contents::TextOnly {
            export.with_pieces.clear();
        }
        Ok(export)
    }
}

/// A turn as a snapshot under the one name that it was found by.
fn alone(Found { turn, selector, .. }: Found) -> Turn {
    let unsaved =
        Name { selector: selector.clone(), created: turn.created, save: Some(Save::default()) };
    let names = vec![turn.name(&selector).cloned().unwrap_or(unsaved)];
    Turn { parent: None, is_picked: false, is_rewritten: false, names, ..turn }
}

impl Export {
    pub fn write_to(self, to: &mut dyn Write) -> Result<()> {
        to.write_all(&preamble()).map_err(unwritable)?;
        write_frame(to, &Frame::Begin(self.conversation.clone()))?;
        if let Some(document) = &self.document {
            write_frame(to, &Frame::Document(document.clone().into()))?;
        }
        let mut written = Written::default();
        for turn in &self.turns {
            self.write_state(&self.pin(turn)?, turn, &mut written, to)?;
            let stored = StoredTurn::from(&Turn { request: None, ..turn.clone() });
            write_frame(to, &Frame::Turn(Box::new(StoredTurn { excerpt: None, ..stored })))?;
            written.turns.insert(turn.id);
        }
        write_frame(to, &Frame::End { head: self.head, count: written.turns.len() as u64 })?;
        to.flush().map_err(unwritable)
    }

    /// The turn's state as it is now.
    fn pin(&self, turn: &Turn) -> Result<PinnedState> {
        let store = &self.store;
        let pin = |ledger: Ledger| match ledger.tree.get(turn.id) {
            Some(turn) if self.with_pieces.contains(&turn.id) => Ok(store.pin_turn(turn)?.state),
            Some(turn) => store.pin_text(turn),
            None => Err(ErrorKind::Conflict.because("a turn was deleted meanwhile; export again")),
        };
        store.entered(|| store.view_own(&store.handle(&self.conversation), pin))
    }

    fn write_state(
        &self,
        state: &PinnedState,
        turn: &Turn,
        written: &mut Written,
        to: &mut dyn Write,
    ) -> Result<()> {
        let mut body = state.body.clone().with_checkpoints(|checkpoint| state.has(checkpoint));
        let has_pieces =
            self.with_pieces.contains(&turn.id) && !state.is_text_only() && !body.lacks_pieces();
        body.owner = (&self.conversation).into();
        body.keys.clear();
        if !has_pieces {
            body = body.without_pieces();
        }
        let exported = State { id: state.id, parent: None, body };
        let (manifest, chunks) = Manifest::of(&exported, &archive::scope());
        for (key, chunk) in chunks {
            if written.chunks.insert(key) {
                write_frame(to, &Frame::Chunk(chunk.to_vec().into()))?;
            }
        }
        write_frame(to, &Frame::State(Box::new(manifest), has_pieces))?;
        let buffer = Mutex::new(Vec::new());
        for piece in exported.pieces().filter(|piece| written.pieces.insert(piece.id)) {
            self.store.read(state, &[piece], &|_, bytes| bytes.clone_into(&mut buffer.lock()))?;
            to.write_all(&buffer.lock()).map_err(unwritable)?;
        }
        Ok(())
    }
}
