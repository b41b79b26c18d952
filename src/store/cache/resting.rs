//! Spare checkpoints: which of them a pin has, and their way to the disk when their state rests.

use std::time::Duration;

use super::Cache;
use super::deferred::Waiting;
use crate::domain::Result;
use crate::store::disk::{Commit, Purpose};
use crate::store::eviction::spare_allowance;
use crate::store::format::Key;
use crate::store::state::PinnedState;

impl Cache {
    /// Gives a new pin those of its spare checkpoints that this replica has.
    pub fn gather_spares(&self, state: &PinnedState) -> Result<()> {
        let mut elsewhere = Vec::new();
        for &key in state.spare_keys() {
            match self.ram.dirty(key) {
                Some(piece) => drop(state.spares().entry(key).or_insert(Some(piece))),
                None => elsewhere.push(key),
            }
        }
        if !elsewhere.is_empty() {
            // The collector may have claimed one before it was pinned.
            let _claim = self.disk.in_use().files().claim(elsewhere.clone())?;
            let missing = self.disk.index().missing(elsewhere.iter().copied())?;
            for key in elsewhere.into_iter().filter(|key| !missing.contains(key)) {
                state.spares().entry(key).or_default();
            }
        }
        Ok(())
    }

    /// Writes what is worth keeping of a state's spare checkpoints, and lets the others go. Fails
    /// if the state is at a conversation's line.
    pub(super) fn rest(&self, state: Key, purpose: Purpose) -> Result<()> {
        let _writing = self.writing.lock();
        let Some(waiting) = self.deferred.get(state) else { return Ok(()) };
        let outcome = self.disk.index().is_at_a_line(state).and_then(|is_at_a_line| {
            let kept = waiting.worth_keeping(is_at_a_line || !waiting.is_superseded);
            self.keep(state, waiting, kept, purpose).or_else(|error| {
                tracing::debug!(%error, "a state has lost its latest checkpoints");
                if is_at_a_line { Err(error) } else { Ok(()) }
            })
        });
        self.deferred.remove(state);
        outcome
    }

    fn keep(&self, state: Key, waiting: Waiting, kept: Vec<Key>, purpose: Purpose) -> Result<()> {
        if kept.is_empty() || !self.disk.index().state(state)?.is_some_and(|row| row.is_whole()) {
            return Ok(());
        }
        let Waiting { scope, user, mut pieces, .. } = waiting;
        pieces.retain(|key, _| kept.contains(key));
        let _pin = self.disk.in_use().files().pin(kept.clone());
        let mut commit = Commit::new(scope, purpose, Vec::new());
        commit.pieces.extend(pieces.iter().map(|(key, piece)| (*key, piece.bytes.clone())));
        self.disk.commit(&commit)?;
        self.disk.attach(state, kept)?;
        for (key, piece) in pieces {
            self.deferred.written(key);
            self.ram.mark_clean(key, piece, user);
        }
        Ok(())
    }

    pub(super) fn has_too_many_spares(&self) -> bool {
        let allowance = spare_allowance(self.ram.budget());
        self.deferred.is_crowded()
            || self.ram.dirty_bytes() > allowance && self.deferred.bytes(None) > allowance
    }

    /// The state whose checkpoints are the first to make way, of those that have waited for `age`.
    pub(super) fn next_to_rest(&self, age: Duration) -> Option<Key> {
        self.deferred.oldest_superseded().or_else(|| self.deferred.older_than(age).first().copied())
    }

    /// Fails if a state at a conversation's line has lost its last checkpoint.
    pub(super) fn rest_older_than(&self, age: Duration, purpose: Purpose) -> Result<()> {
        let states = self.deferred.older_than(age).into_iter();
        states.map(|state| self.rest(state, purpose)).fold(Ok(()), Result::and)
    }
}
