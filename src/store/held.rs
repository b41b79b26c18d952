//! A state in use. While it is held its pieces stay, and once it is deleted it cannot be named again.

use std::collections::HashMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use super::format::{Key, Scope};
use super::locks::{Locks, Pin};
use super::memory::{Loose, User};
use crate::domain::{ErrorKind, Result, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WritePolicy {
    /// Kept in RAM while there is room, and written only if it is named.
    IfNamed,
    /// Written behind the reply.
    Behind,
}

#[derive(Clone)]
pub struct PinnedState(pub(super) Arc<Live>);

pub(super) struct Live {
    pub state: Arc<State>,
    pub scope: Scope,
    pub key: Key,
    pub hollow: bool,
    /// Shared by every holder of the state.
    pub deleted: Arc<AtomicBool>,
    /// Those of its pieces that may be nowhere else.
    pub loose: Mutex<HashMap<Key, Arc<Loose>>>,
    /// Held while its pieces come from the bucket.
    pub fetching: Mutex<()>,
    _pin: Pin,
}

impl PinnedState {
    pub(super) fn new(
        locks: &Arc<Locks>,
        scope: Scope,
        state: Arc<State>,
        hollow: bool,
        deleted: Arc<AtomicBool>,
    ) -> Self {
        let key = scope.state(state.id);
        let pieces = state.pieces().filter(|_| !hollow).map(|piece| scope.piece(piece.id));
        let _pin = locks.pin(pieces.collect());
        let (loose, fetching) = Default::default();
        Self(Arc::new(Live { state, scope, key, hollow, deleted, loose, fetching, _pin }))
    }

    pub fn state(&self) -> Arc<State> {
        self.0.state.clone()
    }

    /// Its pieces were evicted or have expired; its transcript remains.
    pub fn is_text_only(&self) -> bool {
        self.0.hollow
    }

    /// The same state, without a hold on its pieces.
    pub(super) fn text_only(&self, locks: &Arc<Locks>) -> Self {
        Self::new(locks, self.0.scope, self.state(), true, self.0.deleted.clone())
    }

    pub(super) fn check_alive(&self) -> Result<()> {
        if self.0.deleted.load(SeqCst) {
            return Err(ErrorKind::NotFound.because("that state was deleted; send the turn again"));
        }
        Ok(())
    }

    /// Whom its pieces count towards in RAM.
    pub(super) fn user(&self) -> User {
        let conversation = self.owner.as_ref().map(|owner| self.0.scope.conversation(owner));
        User { tenant: self.0.scope.tenant, conversation }
    }
}

impl Deref for PinnedState {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0.state
    }
}

impl fmt::Debug for PinnedState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedState").field("id", &self.id).field("hollow", &self.0.hollow).finish()
    }
}
