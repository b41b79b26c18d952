//! A state in use. While it is pinned, its pieces are neither evicted nor collected.

use std::collections::HashMap;
use std::fmt;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::Life;
use crate::domain::{ErrorKind, Result, State, StateId};
use crate::store::format::{Key, Manifest, ReadText, Scope, TextFiles};
use crate::store::locks::{Locks, Pin};

pub type Bytes = Arc<Vec<u8>>;

/// A piece that may be nowhere but in RAM. It counts towards `total` while a state uses it.
pub struct DirtyPiece {
    pub bytes: Bytes,
    pub tenant: Key,
    total: Arc<AtomicU64>,
}

impl DirtyPiece {
    pub fn new(bytes: Vec<u8>, tenant: Key, total: &Arc<AtomicU64>) -> Self {
        total.fetch_add(bytes.len() as u64, Relaxed);
        Self { bytes: Arc::new(bytes), tenant, total: total.clone() }
    }
}

impl Drop for DirtyPiece {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes.len() as u64, Relaxed);
    }
}

/// A state, and the files of its text once it has been read from them or encoded.
#[derive(Clone)]
pub struct Text {
    state: Arc<State>,
    files: Arc<OnceLock<TextFiles>>,
}

impl Text {
    /// For a state that this process made, which always encodes to the same files.
    pub fn made(state: Arc<State>) -> Self {
        Self { state, files: Arc::default() }
    }

    pub fn read(key: Key, read: ReadText) -> Result<Self> {
        let (state, files) = Manifest::read(key, read)?;
        Ok(Self { state: state.into(), files: Arc::new(files.into()) })
    }

    pub fn id(&self) -> StateId {
        self.state.id
    }
}

#[derive(Clone)]
pub struct PinnedState(pub(super) Arc<Pinned>);

pub(super) struct Pinned {
    text: Text,
    scope: Scope,
    key: Key,
    /// Shared by everyone who uses the state, so that a delete reaches them all.
    life: Arc<Mutex<Life>>,
    /// Absent for a state of which only the text is at hand.
    pieces: Option<Pin>,
    dirty: Mutex<HashMap<Key, Arc<DirtyPiece>>>,
    fetching: Mutex<()>,
}

impl PinnedState {
    /// Pins the state's pieces in `locks`. Without that, it is text only.
    pub(in crate::store) fn new(
        scope: Scope,
        text: Text,
        life: Arc<Mutex<Life>>,
        locks: Option<&Arc<Locks>>,
    ) -> Self {
        let state = &text.state;
        let keys = || state.pieces().map(|piece| scope.piece(piece.id)).collect();
        let pieces = locks.filter(|_| !state.lacks_pieces()).map(|locks| locks.pin(keys()));
        let key = scope.state(state.id);
        let (dirty, fetching) = Default::default();
        Self(Arc::new(Pinned { text, scope, key, life, pieces, dirty, fetching }))
    }

    pub fn state(&self) -> Arc<State> {
        self.0.text.state.clone()
    }

    pub(in crate::store) fn text(&self) -> Text {
        self.0.text.clone()
    }

    pub(in crate::store) fn text_files(&self) -> &TextFiles {
        self.0.text.files.get_or_init(|| TextFiles::of(self, &self.0.scope))
    }

    /// The same state without a pin on its pieces. It still learns of a delete.
    pub fn text_only(&self) -> Self {
        Self::new(self.0.scope, self.text(), self.0.life.clone(), None)
    }

    pub fn is_text_only(&self) -> bool {
        self.0.pieces.is_none()
    }

    pub fn is_deleted(&self) -> bool {
        self.life() == Life::Deleted
    }

    pub(in crate::store) fn life(&self) -> Life {
        *self.0.life.lock()
    }

    /// Gives the life that it has then.
    pub(in crate::store) fn set_life(&self, next: Life) -> Life {
        let mut life = self.0.life.lock();
        *life = life.then(next);
        *life
    }

    pub(in crate::store) fn check_alive(&self) -> Result<()> {
        if self.is_deleted() {
            return Err(ErrorKind::NotFound.because("that state was deleted; send the turn again"));
        }
        Ok(())
    }

    pub(in crate::store) fn key(&self) -> Key {
        self.0.key
    }

    pub(in crate::store) fn scope(&self) -> Scope {
        self.0.scope
    }

    pub(in crate::store) fn owner_key(&self) -> Key {
        self.0.scope.owner(&self.owner)
    }

    pub(in crate::store) fn parent_key(&self) -> Option<Key> {
        self.parent.map(|parent| self.0.scope.state(parent))
    }

    /// The keys of its pieces, in their order. None if it is text only.
    pub(in crate::store) fn piece_keys(&self) -> &[Key] {
        self.0.pieces.as_ref().map_or(&[], Pin::keys)
    }

    pub(in crate::store) fn dirty(&self) -> MutexGuard<'_, HashMap<Key, Arc<DirtyPiece>>> {
        self.0.dirty.lock()
    }

    /// Readers that fetch its pieces from elsewhere take turns, so that each piece comes once.
    pub(in crate::store) fn lock_for_fetching(&self) -> MutexGuard<'_, ()> {
        self.0.fetching.lock()
    }

    pub(in crate::store) fn is_same_pin(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Deref for PinnedState {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0.text.state
    }
}

impl fmt::Debug for PinnedState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedState({}, {:?})", self.id, self.life())
    }
}
