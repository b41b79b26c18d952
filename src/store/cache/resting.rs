//! Spare checkpoints: which of them a pin has, and their way to the disk when their state rests.

use std::time::Duration;

use super::Cache;
use super::deferred::Waiting;
use crate::domain::Result;
use crate::store::disk::{Commit, Purpose};
use crate::store::eviction::spare_allowance;
use crate::store::format::Key;
use crate::store::state::{Life, PinnedState};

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
            // A damaged one counts, so that its state is reported as damaged and not as evicted.
            let unwritten = self.disk.index().unwritten(elsewhere.iter().copied())?;
            for key in elsewhere.into_iter().filter(|key| !unwritten.contains(key)) {
                state.spares().entry(key).or_default();
            }
        }
        Ok(())
    }

    /// Lets a state wait again that a line has gone back to.
    pub fn defer(&self, state: &PinnedState) {
        if state.life() == Life::Stored {
            self.deferred.add(state);
        }
    }

    /// Writes what is worth keeping of a state's spare checkpoints, and lets the others go. If that
    /// fails for a state at a conversation's line, they all stay.
    fn rest(&self, state: Key, purpose: Purpose) -> Result<()> {
        let _writing = self.writing.lock();
        let Some(waiting) = self.deferred.get(state) else { return Ok(()) };
        let is_at_a_line = self.disk.index().is_at_a_line(state)?;
        let kept = waiting.worth_keeping(is_at_a_line || !waiting.is_superseded);
        match self.keep(state, waiting, kept, purpose) {
            Err(error) if is_at_a_line => return Err(error),
            Err(error) => tracing::debug!(%error, "a state has lost its latest checkpoints"),
            Ok(()) => {}
        }
        self.deferred.remove(state);
        Ok(())
    }

    /// The same where RAM must be freed whatever the disk does.
    pub(super) fn make_way(&self, state: Key, purpose: Purpose) {
        if let Err(error) = self.rest(state, purpose) {
            tracing::warn!(%error, "a conversation's last checkpoint has room neither in RAM nor on disk");
            self.deferred.remove(state);
        }
    }

    /// Lets go of a spare checkpoint that is on disk now.
    pub(super) fn note_written(&self, piece: Key) {
        self.deferred.written(piece);
        for state in self.disk.in_use().all() {
            state.spares().entry(piece).and_modify(|bytes| *bytes = None);
        }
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
            self.note_written(key);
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

    /// Fails if a state at a conversation's line is left without its last checkpoint.
    pub(super) fn rest_older_than(&self, age: Duration, purpose: Purpose) -> Result<()> {
        let states = self.deferred.older_than(age).into_iter();
        states.map(|state| self.rest(state, purpose)).fold(Ok(()), Result::and)
    }
}
