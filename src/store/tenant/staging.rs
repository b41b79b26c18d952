//! States that are written one at a time, and then named all together by one change to a ledger.

use std::sync::Arc;

use super::TenantStore;
use crate::domain::{Result, State, StateBody, StateId};
use crate::store::cache::Ancestors;
use crate::store::disk::{Commit, Purpose};
use crate::store::format::Key;
use crate::store::locks::Pin;
use crate::store::state::{PinnedState, Text};
use crate::store::tree::{Content, Draft};
use crate::sys::random_bytes;

pub struct Staging<'a> {
    store: &'a TenantStore,
    states: Vec<Key>,
    /// They keep the states and their pieces from eviction.
    pins: Vec<Pin>,
}

impl TenantStore {
    /// Whatever `work` has staged and not named is gone when this returns.
    pub(super) fn with_staging<T>(
        &self,
        work: impl FnOnce(&mut Staging) -> Result<T>,
    ) -> Result<T> {
        let mut staging = Staging { store: self, states: Vec::new(), pins: Vec::new() };
        let outcome = work(&mut staging);
        drop(staging.pins);
        if let Err(error) = self.entered(|| self.source.scrub(staging.states, Ancestors::Stay)) {
            tracing::warn!(%error, "states that got no name stay until they are evicted");
        }
        outcome
    }
}

impl Staging<'_> {
    /// A new state, whose pieces may be written ahead of it while the result lives.
    pub fn begin(&self, body: StateBody) -> PinnedState {
        let state = State { id: StateId(random_bytes()), parent: None, body };
        self.store.disk().in_use().pin(self.store.scope, Text::made(Arc::new(state)))
    }

    /// Keeps pieces until the end, so that later states may share them.
    pub fn keep_pieces(&mut self, pieces: Vec<Key>) {
        self.pins.push(self.store.disk().in_use().files().pin(pieces));
    }

    pub fn commit(&self, purpose: Purpose) -> Commit {
        Commit::new(self.store.scope, purpose, Vec::new())
    }

    pub fn write(&self, commit: Commit) -> Result<()> {
        self.store.entered(|| Ok(self.store.source.cache().commit(commit).map(drop)?))
    }

    /// Writes a state together with `commit`.
    pub fn add(&mut self, state: PinnedState, mut commit: Commit) -> Result<Content> {
        let content = Draft::of(&state, true).content;
        self.pins.push(self.store.disk().in_use().intend(&state)?);
        self.states.push(state.key());
        commit.states.push(state);
        self.write(commit).map(|()| content)
    }
}
