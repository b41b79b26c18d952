//! The states of a file that is being imported. Each is checked, and written under a new id.

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;

use super::TenantStore;
use super::import_checks::check_structure;
use super::staging::Staging;
use crate::domain::{
    ConversationId, ErrorKind, PieceId, PieceRef, Result, State, StateBody, StateId, Timestamp,
};
use crate::store::disk::Purpose;
use crate::store::format::archive::{self, invalid, read_bytes};
use crate::store::format::{Flaw, Key, Manifest, former};
use crate::store::tree::Content;

const MAX_PIECES: usize = 1 << 20;
/// The file's chunks of text stay in memory, since any later state may use them.
const MAX_TEXT_BYTES: usize = 1 << 30;
/// Pieces are written in batches of this size.
const BATCH_BYTES: usize = 8 << 20;

/// Sees each state, and whether its pieces follow, before any is read. Says whether to take them.
pub type Accept<'a> = &'a dyn Fn(&StateBody, bool) -> Result<bool>;

pub struct States<'a, 's> {
    store: &'a TenantStore,
    staging: &'a mut Staging<'s>,
    conversation: &'a ConversationId,
    accept: Accept<'a>,
    chunks: HashMap<Key, Vec<u8>>,
    text_bytes: usize,
    /// The size of each piece that has passed.
    pieces: HashMap<PieceId, u64>,
    /// By their ids in the file.
    contents: HashMap<StateId, Content>,
}

impl<'a, 's> States<'a, 's> {
    pub fn new(
        store: &'a TenantStore,
        staging: &'a mut Staging<'s>,
        conversation: &'a ConversationId,
        accept: Accept<'a>,
    ) -> Self {
        let (chunks, pieces, contents) = Default::default();
        Self { store, staging, conversation, accept, chunks, text_bytes: 0, pieces, contents }
    }

    pub fn count(&self) -> usize {
        self.contents.len()
    }

    pub fn now(&self) -> Timestamp {
        self.store.disk().now()
    }

    pub fn add_chunk(&mut self, bytes: Vec<u8>) -> Result<()> {
        // Each counts with its entry, so that empty ones are bounded too.
        self.text_bytes += bytes.len() + 64;
        if self.text_bytes > MAX_TEXT_BYTES {
            return Err(ErrorKind::TooLarge.because(format!(
                "the imported file has more than {} MiB of text; export its snapshots singly",
                MAX_TEXT_BYTES >> 20
            )));
        }
        self.chunks.insert(archive::scope().chunk(&bytes), bytes);
        Ok(())
    }

    pub fn add(&mut self, manifest: Manifest, has_pieces: bool, from: &mut dyn Read) -> Result<()> {
        let chunk =
            |key| self.chunks.get(&key).cloned().ok_or_else(|| invalid("a chunk is absent"));
        let State { id, body, .. } =
            manifest.into_foreign_state(&chunk).map_err(|flaw| match flaw {
                Flaw::Damaged(how) => invalid(&format!("a state is refused ({how})")),
                _ => invalid("a state is not whole"),
            })?;
        if self.contents.contains_key(&id) {
            return Err(invalid("it has a state twice"));
        }
        check_structure(&body).map_err(invalid)?;
        let has_pieces = has_pieces && !body.lacks_pieces();
        let takes_pieces = (self.accept)(&body, has_pieces)? && has_pieces;
        let in_file = Vec::from_iter(body.pieces().filter(|_| has_pieces));
        let state = self.staging.begin(StateBody {
            owner: self.conversation.into(),
            created: self.now(),
            confined: true,
            keys: Vec::new(),
            ..if takes_pieces { body } else { body.without_pieces() }
        });

        let mut batch = self.staging.commit(Purpose::Foreground);
        let mut fresh = Vec::new();
        for piece in in_file {
            let Some(bytes) = self.read_piece(piece, from)?.filter(|_| takes_pieces) else {
                continue;
            };
            fresh.push(self.store.scope.piece(piece.id));
            batch.pieces.insert(self.store.scope.piece(piece.id), Arc::new(bytes));
            if batch.pieces.values().map(|bytes| bytes.len()).sum::<usize>() >= BATCH_BYTES {
                let next = self.staging.commit(Purpose::Foreground);
                self.staging.write(std::mem::replace(&mut batch, next))?;
            }
        }
        self.staging.keep_pieces(fresh);
        self.contents.insert(id, self.staging.add(state, batch)?);
        Ok(())
    }

    /// Nothing, if an earlier state brought it.
    fn read_piece(&mut self, piece: PieceRef, from: &mut dyn Read) -> Result<Option<Vec<u8>>> {
        match self.pieces.insert(piece.id, piece.bytes) {
            Some(bytes) if bytes == piece.bytes => return Ok(None),
            Some(_) => return Err(invalid("a piece has two sizes")),
            None if self.pieces.len() > MAX_PIECES => {
                return Err(invalid("it has too many pieces"));
            }
            None => {}
        }
        let bytes = read_bytes(from, piece.bytes)?;
        if PieceId::from(blake3::hash(&bytes)) != piece.id {
            return Err(invalid("a piece does not match its hash"));
        }
        Ok(Some(bytes))
    }

    pub fn content(&self, id: StateId) -> Result<Content> {
        self.contents.get(&id).cloned().ok_or_else(|| invalid("a name has no state"))
    }

    pub fn read(&self, id: StateId) -> Result<State> {
        let key = self.store.scope.state(self.content(id)?.state);
        let read = || Manifest::read(key, &|key| self.store.disk().read_text(key));
        Ok(self.store.entered(read)?.0)
    }

    /// A name of version 1 or 2, as its ledger would have had it.
    pub fn record(&self, name: former::Name) -> Result<former::Record> {
        let former::Name { selector, state, label, parent, created, expires, metadata } = name;
        let Content { tokens, token_count, size_bytes, model_name, layout, .. } =
            self.content(state)?;
        Ok(former::Record {
            selector,
            state,
            label,
            parent,
            saved: true,
            created,
            expires,
            token_count,
            tokens_hash: tokens.hash,
            size_bytes,
            model_name,
            layout,
            metadata,
        })
    }
}
