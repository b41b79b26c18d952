//! Pieces that come ahead of their state, so that a large one need not be copied whole.

use std::sync::Arc;

use super::Cache;
use super::ram::User;
use crate::domain::{ErrorKind, Piece, Result};
use crate::store::disk::{Commit, Purpose};
use crate::store::format::Scope;
use crate::store::locks::Pin;
use crate::store::state::DirtyPiece;

/// Keeps pieces until their state has been put.
pub struct HeldPieces {
    _in_ram: Vec<Arc<DirtyPiece>>,
    _on_disk: Pin,
}

impl Cache {
    /// If RAM is full, they are written now if they `may_be_written`, and else older
    /// states make way or they are refused.
    pub fn hold(
        &self,
        scope: Scope,
        user: User,
        pieces: Vec<Piece>,
        may_be_written: bool,
    ) -> Result<HeldPieces> {
        let keys = Vec::from_iter(pieces.iter().map(|piece| scope.piece(piece.reference().id)));
        let pin = self.disk.in_use().files().pin(keys.clone());
        let add =
            |(piece, &key): (Piece, _)| self.ram.add_dirty(scope.tenant, key, piece.into_bytes());
        let mut in_ram = Vec::from_iter(pieces.into_iter().zip(&keys).map(add));
        self.make_room();
        if may_be_written && self.is_over_budget() {
            let mut commit = Commit::new(scope, Purpose::Foreground, Vec::new());
            let bytes = in_ram.iter().map(|piece| piece.bytes.clone());
            commit.pieces.extend(keys.iter().copied().zip(bytes));
            self.with_room(|| Ok(self.disk.commit(&commit)?))?;
            for (key, piece) in keys.into_iter().zip(in_ram.drain(..)) {
                self.ram.mark_clean(key, piece, user);
            }
        }
        while !may_be_written && self.is_over_budget() {
            if !self.queue.drop_volatile() {
                return Err(
                    ErrorKind::StorageFull.because("the RAM tier has no room for the state")
                );
            }
        }
        Ok(HeldPieces { _in_ram: in_ram, _on_disk: pin })
    }
}
