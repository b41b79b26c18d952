//! States by id and by prefix, and their bytes.

use std::sync::Arc;

use super::{TenantStore, evicted};
use crate::domain::{Piece, PieceRef, PrefixKey, Result, State, StateId, Tier};
use crate::store::cache::{Ancestors, HeldPieces, User, WritePolicy};
use crate::store::conversations::Arrival;
use crate::store::disk::Presence;
use crate::store::format::{Flaw, Key, Manifest};
use crate::store::locks::Pin;
use crate::store::state::{Life, PinnedState, Text};

/// Keeps a new state from deletes and eviction until it has its name. If it has none when this is
/// dropped, a delete that came meanwhile takes it. That blocks.
pub struct Shield {
    store: TenantStore,
    arrival: Arrival,
    state: Key,
    pin: Option<Pin>,
}

impl Drop for Shield {
    fn drop(&mut self) {
        self.pin = None;
        let obey = || self.store.obey_deletes(self.state, &self.arrival);
        if self.arrival.has_met_a_delete()
            && let Err(error) = self.store.entered(obey)
        {
            tracing::warn!(%error, "cannot discard the state of a request that met a delete");
        }
    }
}

impl TenantStore {
    /// Takes in a state. Its pieces that are not in `fresh` are held, or of a state that is pinned.
    /// It waits for the disk only if RAM is full.
    pub fn put(
        &self,
        state: State,
        fresh: Vec<Piece>,
        policy: WritePolicy,
        arrival: &Arrival,
    ) -> Result<PinnedState> {
        let life = match policy {
            _ if arrival.has_met_a_delete() => Life::Deleted,
            WritePolicy::Never => Life::Deleted,
            WritePolicy::RamOnly => Life::Volatile,
            WritePolicy::IfNamed => Life::Probe,
            WritePolicy::Behind => Life::Queued,
        };
        let _open = self.disk().enter()?;
        let pinned = self.disk().in_use().pin(self.scope, Text::made(state.into()));
        let pinned = self.source.cache().put(pinned, fresh, life);
        self.obey_deletes(pinned.key(), arrival).map(|()| pinned)
    }

    /// The same for a state that is about to become a turn or a response.
    pub fn put_to_name(
        &self,
        state: State,
        fresh: Vec<Piece>,
        arrival: &Arrival,
    ) -> Result<(PinnedState, Shield)> {
        let life = if arrival.is_void() { Life::Deleted } else { Life::Queued };
        let _open = self.disk().enter()?;
        let pinned = self.disk().in_use().pin(self.scope, Text::made(state.into()));
        let pin = Some(self.disk().in_use().intend(&pinned)?);
        let shield =
            Shield { store: self.clone(), arrival: arrival.clone(), state: pinned.key(), pin };
        Ok((self.source.cache().put(pinned, fresh, life), shield))
    }

    /// Takes in pieces ahead of their state. If they `may_be_written`, it waits for the disk while
    /// RAM is full.
    pub fn hold(
        &self,
        pieces: Vec<Piece>,
        may_be_written: bool,
        arrival: &Arrival,
    ) -> Result<HeldPieces> {
        let _open = self.disk().enter()?;
        if arrival.is_void() {
            return Err(evicted());
        }
        let owner = &arrival.conversation;
        let user = User::new(self.scope.tenant, Some((owner.key, owner.owner.kind())));
        self.source.cache().hold(self.scope, user, pieces, may_be_written)
    }

    /// A state that is not to be written has room if its pieces take less than this.
    pub fn room_in_ram(&self) -> u64 {
        self.source.cache().volatile_allowance()
    }

    /// A delete cannot find a state that is still being computed, so its request must look back.
    fn obey_deletes(&self, state: Key, arrival: &Arrival) -> Result<()> {
        match arrival.has_met_a_delete() {
            true => self.source.cache().scrub(vec![state], Ancestors::Stay),
            false => Ok(()),
        }
    }

    /// A state whose pieces are there. None of them is read.
    pub fn pin(&self, id: StateId) -> Result<PinnedState> {
        let _open = self.disk().enter()?;
        self.source
            .cache()
            .pin(&self.scope, id)?
            .filter(|it| !it.is_text_only())
            .ok_or_else(evicted)
    }

    /// A state that never had pieces. The store keeps none such until it is named, so the caller
    /// gives what it has `remembered`.
    pub fn pin_bare(
        &self,
        id: StateId,
        remembered: Option<Arc<State>>,
    ) -> Result<Option<PinnedState>> {
        let _open = self.disk().enter()?;
        let stored = self.source.cache().pin(&self.scope, id)?;
        let unnamed = || Some(self.disk().in_use().pin(self.scope, Text::made(remembered?)));
        Ok(stored.or_else(unnamed).filter(|state| state.lacks_pieces()))
    }

    /// Whether this replica has at least a state's text. Asking is no use of the state.
    pub fn has(&self, id: StateId) -> bool {
        let (disk, key) = (self.disk(), self.scope.state(id));
        let row = || disk.enter().and_then(|_open| disk.index().state(key)).ok().flatten();
        disk.in_use().get(key).is_some() || row().is_some_and(|it| it.presence != Presence::Absent)
    }

    /// A state's text, if this replica has it. Reading it here is no use of the state.
    pub fn peek(&self, id: StateId) -> Option<Arc<State>> {
        let _open = self.has(id).then(|| self.disk().enter())?.ok()?;
        self.text(self.scope.state(id))
    }

    pub(super) fn text(&self, key: Key) -> Option<Arc<State>> {
        let disk = self.disk();
        let from_disk = || Some(Manifest::read(key, &|key| disk.read_text(key)).ok()?.0.into());
        disk.in_use().text(key).or_else(from_disk)
    }

    /// The states that were stored under a prefix, newest first.
    pub fn find(&self, prefix: PrefixKey, limit: usize) -> Result<Vec<StateId>> {
        self.source.cache().find(&self.scope, self.scope.prefix(prefix), limit)
    }

    /// Hands the checked bytes of each of `pieces` to `sink`, with its index, in any order and
    /// perhaps from several threads. Gives the slowest tier that it used.
    pub fn read(
        &self,
        state: &PinnedState,
        pieces: &[PieceRef],
        sink: &(dyn Fn(usize, &[u8]) + Sync),
    ) -> Result<Tier> {
        let _open = self.disk().enter()?;
        if state.is_text_only() {
            return Err(evicted());
        }
        let deliver = |at: usize, bytes: &[u8]| {
            if bytes.len() as u64 != pieces[at].bytes {
                return Err(Flaw::Damaged("it has another size").about("a piece of the state"));
            }
            sink(at, bytes);
            Ok(())
        };
        match self.source.cache().read(state, pieces, &deliver)? {
            (tier, lacking) if lacking.is_empty() => Ok(tier),
            (_, lacking) => {
                self.source.fetch(state, pieces, lacking, &deliver).map(|()| Tier::Remote)
            }
        }
    }
}
