//! From an id to a held state, through whichever tier has its text.

use std::sync::Arc;

use super::conversation::Current;
use super::core::Core;
use super::format::{Flaw, Key, Record, Scope, decode};
use super::held::PinnedState;
use super::memory::Status;
use crate::domain::{ErrorKind, Result, StateId, Tier};

impl Core {
    /// Makes a state findable, and has it written unless it is a probe.
    pub fn admit(&self, held: &PinnedState, status: Status) {
        let prefixes: Vec<Key> =
            held.keys.iter().map(|&prefix| held.0.scope.prefix(prefix)).collect();
        self.waiting.add(held, status, prefixes.clone());
        self.filter.add(&prefixes);
        self.relieve();
        if status == Status::Due {
            self.chores.wake();
        }
    }

    /// A state that this replica has, hollow or not.
    pub fn hold(&self, scope: &Scope, id: StateId) -> Result<Option<PinnedState>> {
        let key = scope.state(id);
        self.chores.touch(key);
        if let Some(held) = self.waiting.live(key) {
            return Ok(Some(held));
        }
        // In this order: a delete or an eviction that the second look at the index misses
        // finds the flag and the pins in place.
        let deleted = self.waiting.deletion_flag(key);
        if self.index.state(key)?.is_none_or(|row| self.remote.is_some() && row.tokens == 0) {
            return Ok(None);
        }
        let read = self.read_state(key, &|key| self.text(key));
        let read = read.map(|(state, _)| {
            PinnedState::new(&self.locks, *scope, Arc::new(state), false, deleted)
        });
        let Some(row) = self.index.state(key)? else { return Ok(None) };
        let held = read?;
        Ok(Some(if row.whole { self.waiting.share(held) } else { held.text_only(&self.locks) }))
    }

    /// A state that a conversation names. `hollow` is what its ledger says of the bucket's copy.
    pub fn named(
        &self,
        scope: &Scope,
        id: StateId,
        hollow: bool,
        current: &Current,
    ) -> Result<PinnedState> {
        let key = scope.state(id);
        // The index may not know yet of a save that has answered.
        let caught_up = self.resolve_doubts();
        let here = self.hold(scope, id).map(|held| held.or_else(|| current.pending(key)));
        if self.remote.is_none() {
            return here?.ok_or_else(|| match caught_up {
                Ok(()) => Flaw::Missing.about("a state's manifest"),
                Err(error) => ErrorKind::Unavailable.because(error.message),
            });
        }
        let state = match here {
            Ok(Some(held)) if hollow || !held.is_text_only() => return Ok(held),
            Ok(Some(text)) => text.state(),
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            _ => Arc::new(self.read_state(key, &|key| self.text_anywhere(key))?.0),
        };
        let held =
            PinnedState::new(&self.locks, *scope, state, hollow, self.waiting.deletion_flag(key));
        Ok(if hollow { held } else { self.waiting.share(held) })
    }

    pub fn text_anywhere(&self, key: Key) -> Result<Vec<u8>> {
        match (self.text(key), &self.remote) {
            (Err(error), Some(remote)) if error.kind == ErrorKind::Corrupt => {
                remote.check_up()?;
                self.try_fetch(remote, key)?.map_err(|flaw| flaw.about("a file in the bucket"))
            }
            (here, _) => here,
        }
    }

    pub fn page(&self, key: Key) -> Result<Vec<Record>> {
        decode(&self.text_anywhere(key)?).map_err(|flaw| flaw.about("a page of names"))
    }

    /// Where a named state's slowest piece is, or nothing if it has lost them.
    pub fn tier(&self, state: Key) -> Result<Option<Tier>> {
        let elsewhere = self.remote.as_ref().map(|_| Tier::Remote);
        let mut pieces = match self.waiting.get(state) {
            Some(held) => held.pieces().map(|piece| held.0.scope.piece(piece.id)).collect(),
            None => match self.index.state(state)? {
                Some(row) if row.whole => row.pieces,
                _ => return Ok(elsewhere),
            },
        };
        pieces.retain(|&key| !self.ram.holds(key));
        Ok(match pieces.is_empty() {
            true => Some(Tier::Ram),
            false if elsewhere.is_some() && !self.index.missing(pieces)?.is_empty() => elsewhere,
            false => Some(Tier::Disk),
        })
    }

    /// The states that a conversation's turns made.
    pub fn owned_by(&self, conversation: Key) -> Result<Vec<Key>> {
        // In this order, because a state leaves the first set only once it is in the second.
        let mut states = self.waiting.owned_by(conversation);
        states.extend(self.index.owned_by(conversation)?);
        Ok(states)
    }
}
