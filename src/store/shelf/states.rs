//! States by id and by prefix, and their bytes.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::TenantStore;
use crate::domain::{Error, ErrorKind, Piece, PieceRef, PrefixKey, Result, State, StateId, Tier};

use crate::store::format::Flaw;
use crate::store::held::{PinnedState, WritePolicy};
use crate::store::memory::Status;
use crate::sys::in_parallel;

/// A read of this much is worth a second thread.
const PARALLEL_BYTES: u64 = 4 << 20;

pub(super) fn evicted() -> Error {
    ErrorKind::NotFound.because("that state was evicted or deleted; send the whole history again")
}

impl TenantStore {
    /// Takes a state in. Its pieces that are not in `fresh` belong to a state that the caller
    /// holds. It waits for the disk only if RAM is full.
    pub fn put(&self, state: State, fresh: Vec<Piece>, worth: WritePolicy) -> Result<PinnedState> {
        let (core, scope) = (&self.core, self.scope);
        let _open = core.enter()?;
        let owner = state.owner.as_ref().map(|owner| scope.conversation(owner));
        let deleted = match owner.is_some_and(|owner| core.conversations.is_voided(owner)) {
            true => Arc::new(AtomicBool::new(true)),
            false => core.waiting.deletion_flag(scope.state(state.id)),
        };
        let held = PinnedState::new(&core.locks, scope, Arc::new(state), false, deleted);
        let mut fresh: HashMap<_, _> =
            fresh.into_iter().map(|it| (it.reference().id, it)).collect();
        let loose = held.pieces().filter_map(|piece| {
            let key = scope.piece(piece.id);
            match fresh.remove(&piece.id) {
                Some(piece) => Some((key, core.ram.loosen(scope.tenant, key, piece.into_bytes()))),
                None => Some((key, core.ram.loose(key)?)),
            }
        });
        *held.0.loose.lock() = loose.collect();
        core.admit(&held, if worth == WritePolicy::IfNamed { Status::Probe } else { Status::Due });
        Ok(held)
    }

    /// A state whose pieces are there. None of them is read.
    pub fn pin(&self, id: StateId) -> Result<PinnedState> {
        let _open = self.core.enter()?;
        self.core.hold(&self.scope, id)?.filter(|held| !held.is_text_only()).ok_or_else(evicted)
    }

    /// The states that were stored under a prefix, newest first.
    pub fn find(&self, prefix: PrefixKey, limit: usize) -> Result<Vec<StateId>> {
        let (core, key) = (&self.core, self.scope.prefix(prefix));
        if !core.filter.may_hold(key) {
            return Ok(Vec::new());
        }
        let _open = core.enter()?;
        let mut found = core.waiting.find(key);
        for row in core.index.find(key, limit)? {
            let id = StateId(self.scope.mask(row.key, row.masked_id));
            if !found.contains(&id) {
                found.push(id);
            }
        }
        found.truncate(limit);
        Ok(found)
    }

    /// Hands the checked bytes of each of `pieces` to `sink`, with its index, in any order and
    /// perhaps from several threads. Gives the slowest tier that it used.
    pub fn read(
        &self,
        held: &PinnedState,
        pieces: &[PieceRef],
        sink: &(dyn Fn(usize, &[u8]) + Sync),
    ) -> Result<Tier> {
        let core = &self.core;
        let _open = core.enter()?;
        if held.is_text_only() {
            return Err(evicted());
        }
        let (loose, user) = (held.0.loose.lock().clone(), held.user());
        let bytes: u64 = pieces.iter().map(|piece| piece.bytes).sum();
        let deliver = |at: usize, bytes: &[u8]| {
            if bytes.len() as u64 != pieces[at].bytes {
                return Err(Flaw::Damaged("it has another size").about("a piece of the state"));
            }
            sink(at, bytes);
            Ok(())
        };
        let (from_disk, absent) = (Mutex::new(Vec::new()), Mutex::new(Vec::new()));
        in_parallel(if bytes < PARALLEL_BYTES { 1 } else { 2 }, pieces.len(), |at| {
            let key = self.scope.piece(pieces[at].id);
            let own = loose.get(&key).map(|loose| loose.bytes.clone());
            if let Some(bytes) = own.or_else(|| core.ram.get(key, user)) {
                return deliver(at, &bytes);
            }
            match core.object(key, "a piece of the state", |bytes| deliver(at, bytes)) {
                Err(_) if core.remote.is_some() => absent.lock().push(at),
                read => from_disk.lock().push(read?.map(|()| key)?),
            }
            Ok(())
        })?;
        core.chores.touch(held.0.key);
        let (from_disk, absent) = (from_disk.into_inner(), absent.into_inner());
        let tier = if from_disk.is_empty() { Tier::Ram } else { Tier::Disk };
        if tier == Tier::Disk && bytes <= core.config.max_ram_bytes {
            core.chores.promote(from_disk, user);
        }
        let Some(remote) = core.remote.as_ref().filter(|_| !absent.is_empty()) else {
            return Ok(tier);
        };
        remote.check_up()?;
        let wanted: Vec<_> = absent.iter().map(|&at| pieces[at]).collect();
        core.fetch_pieces(remote, held, &wanted, |at, bytes| deliver(absent[at], bytes))?;
        Ok(Tier::Remote)
    }
}
