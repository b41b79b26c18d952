//! Reading pieces from the fastest tier that has them, and bringing them up into RAM afterwards.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Cache;
use super::ram::User;
use crate::domain::{Error, PieceRef, Result, Tier};
use crate::store::format::Key;
use crate::store::state::{Bytes, PinnedState};
use crate::sys::{gently, on_cores};

/// Each read of this much is worth a thread.
const PARALLEL_BYTES: u64 = 2 << 20;
const MAX_PROMOTIONS: usize = 64;

/// Takes the checked bytes of the piece with this index.
pub type Deliver<'a> = &'a (dyn Fn(usize, &[u8]) -> Result<()> + Sync);

/// A piece that this replica could not give, by its index.
pub type Lacking = (usize, Error);

impl Cache {
    /// Delivers the pieces that this replica has, in any order and perhaps from several threads.
    /// Gives the slowest tier that it used, and the other pieces.
    pub fn read(
        &self,
        state: &PinnedState,
        pieces: &[PieceRef],
        deliver: Deliver,
    ) -> Result<(Tier, Vec<Lacking>)> {
        let bytes: u64 = pieces.iter().map(|piece| piece.bytes).sum();
        let (from_disk, lacking) = (Mutex::new(Vec::new()), Mutex::new(Vec::new()));
        on_cores((bytes / PARALLEL_BYTES) as usize, pieces.len(), |from_end| {
            // A checkpoint comes last, and is the largest by far.
            let at = pieces.len() - 1 - from_end;
            let key = state.scope().piece(pieces[at].id);
            if let Some(bytes) = self.in_ram(state, key) {
                return deliver(at, &bytes);
            }
            match self.disk.read(key, "a piece of the state", |bytes| deliver(at, bytes)) {
                Ok(delivered) => from_disk.lock().push(delivered.map(|()| key)?),
                Err(error) => lacking.lock().push((at, error)),
            }
            Ok(())
        })?;
        self.disk.note_use(state.key());
        let from_disk = from_disk.into_inner();
        let tier = if from_disk.is_empty() { Tier::Ram } else { Tier::Disk };
        if tier == Tier::Disk && bytes <= self.ram.budget() {
            self.promote(from_disk, User::of(state));
        }
        Ok((tier, lacking.into_inner()))
    }

    /// One of a state's pieces. This counts as a use of it.
    pub fn in_ram(&self, state: &PinnedState, piece: Key) -> Option<Bytes> {
        let own = state.dirty().get(&piece).map(|piece| piece.bytes.clone());
        let spare = || Some(state.spares().get(&piece)?.as_ref()?.bytes.clone());
        own.or_else(spare).or_else(|| self.ram.get(piece, User::of(state)))
    }

    /// Any piece, without counting as a use.
    pub fn peek(&self, piece: Key) -> Option<Bytes> {
        self.ram.peek(piece)
    }

    fn promote(&self, pieces: Vec<Key>, user: User) {
        let mut promotions = self.promotions.lock();
        if promotions.len() < MAX_PROMOTIONS {
            promotions.push_back((pieces, user));
            self.has_promotions.set(true);
        }
    }

    /// Has up to `limit` of the latest heads brought into RAM, as far as they fit.
    pub fn promote_latest(&self, limit: usize) -> Result<()> {
        let (index, mut bytes) = (self.disk.index(), 0);
        for head in index.latest_heads(limit.min(MAX_PROMOTIONS) as u32)? {
            let Some((head, [_, pieces])) = index.files(head)? else { continue };
            for &piece in &pieces {
                bytes += index.bytes(piece)?.unwrap_or(0);
            }
            if bytes > self.ram.budget() {
                break;
            }
            self.promote(pieces, User::new(head.tenant, head.owner));
        }
        Ok(())
    }

    /// Loads the next queued piece into RAM, and says whether there was one.
    pub fn promote_next(&self) -> bool {
        let (key, user) = {
            let mut promotions = self.promotions.lock();
            promotions.retain(|(pieces, _)| !pieces.is_empty());
            let Some((pieces, user)) = promotions.front() else { return false };
            (pieces[pieces.len() - 1], *user)
        };
        let read = || self.disk.try_read(key, <[u8]>::to_vec).ok().and_then(Result::ok);
        let bytes = if self.ram.peek(key).is_some() { None } else { gently(read) };
        // Under the queue's lock, so that nothing comes in after the RAM tier was emptied.
        let mut promotions = self.promotions.lock();
        if promotions.front_mut().and_then(|(pieces, _)| pieces.pop_if(|it| *it == key)).is_some()
            && let Some(bytes) = bytes
        {
            self.ram.add_copy(key, Arc::new(bytes), user);
            if !matches!(self.disk.index().bytes(key), Ok(Some(_))) {
                self.ram.forget(key);
            }
        }
        true
    }
}
