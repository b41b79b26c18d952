//! A state in use. While it is pinned, its pieces are neither evicted nor collected.

use std::collections::HashMap;
use std::fmt;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::Life;
use crate::domain::{Checkpoint, ErrorKind, Result, State, StateId};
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

/// The spare checkpoints that are at hand, with the bytes of those that only RAM has.
pub type Spares = HashMap<Key, Option<Arc<DirtyPiece>>>;

#[derive(Clone)]
pub struct PinnedState(pub(super) Arc<Pinned>);

pub(super) struct Pinned {
    text: Text,
    scope: Scope,
    key: Key,
    /// Shared by everyone who uses the state, so that a delete reaches them all.
    life: Arc<Mutex<Life>>,
    /// Its essential pieces, then its spare ones from the last. Absent if only its text is at hand.
    pieces: Option<Pin>,
    /// Its last checkpoint counts as essential, as a save's does.
    needs_end: AtomicBool,
    /// What its next commit writes.
    dirty: Mutex<HashMap<Key, Arc<DirtyPiece>>>,
    spares: Mutex<Spares>,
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
        let keys = || {
            let pieces = state.essential_pieces().chain(state.spare_pieces().rev());
            pieces.map(|piece| scope.piece(piece.id)).collect()
        };
        let pieces = locks.filter(|_| !state.lacks_pieces()).map(|locks| locks.pin(keys()));
        let key = scope.state(state.id);
        let (needs_end, dirty, spares, fetching) = Default::default();
        let pinned = Pinned { text, scope, key, life, pieces, needs_end, dirty, spares, fetching };
        Self(Arc::new(pinned))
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

    /// Whether it can go on from its last token, with nothing to compute again.
    pub fn is_complete(&self) -> bool {
        !self.is_text_only() && self.checkpoints.last().is_none_or(|end| self.has(end))
    }

    /// Whether one of its checkpoints can be read.
    pub fn has(&self, checkpoint: &Checkpoint) -> bool {
        !checkpoint.is_spare()
            || self.spares().contains_key(&self.0.scope.piece(checkpoint.piece.id))
    }

    /// Whether one of its spare checkpoints has left RAM and been kept.
    pub fn has_written(&self, checkpoint: &Checkpoint) -> bool {
        matches!(self.spares().get(&self.0.scope.piece(checkpoint.piece.id)), Some(None))
    }

    /// The bytes of its pieces that may be nowhere but in RAM.
    pub fn unwritten_bytes(&self) -> u64 {
        self.unwritten().iter().map(|(_, bytes)| bytes).sum()
    }

    pub(in crate::store) fn unwritten(&self) -> Vec<(Key, u64)> {
        let size = |key: &Key, piece: &DirtyPiece| (*key, piece.bytes.len() as u64);
        let mut sizes = Vec::from_iter(self.dirty().iter().map(|(key, piece)| size(key, piece)));
        let spares = self.spares();
        sizes.extend(spares.iter().filter_map(|(key, piece)| Some(size(key, piece.as_ref()?))));
        sizes
    }

    /// From now on its last checkpoint is written with it, and its loss is damage.
    pub(in crate::store) fn need_end(&self) {
        let Some(key) = self.spare_end_key().filter(|_| !self.is_text_only()) else { return };
        let mut spares = self.spares();
        if let Some(piece) = spares.entry(key).or_default().take() {
            self.dirty().insert(key, piece);
        }
        self.0.needs_end.store(true, Relaxed);
    }

    pub(in crate::store) fn spare_end_key(&self) -> Option<Key> {
        self.spare_end().map(|piece| self.0.scope.piece(piece.id))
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

    /// The keys of the pieces that it cannot do without. None if it is text only.
    pub(in crate::store) fn piece_keys(&self) -> &[Key] {
        self.split_keys(self.0.needs_end.load(Relaxed)).0
    }

    /// The same without the end that a save has added.
    pub(in crate::store) fn essential_keys(&self) -> &[Key] {
        self.split_keys(false).0
    }

    pub(in crate::store) fn spare_keys(&self) -> &[Key] {
        self.split_keys(false).1
    }

    /// What a commit makes it keep: `piece_keys`, and the spare checkpoints that need no write.
    pub(in crate::store) fn stored_keys(&self) -> Vec<Key> {
        let (needed, others) = self.split_keys(self.0.needs_end.load(Relaxed));
        let spares = self.spares();
        let written = others.iter().rev().filter(|key| matches!(spares.get(key), Some(None)));
        needed.iter().chain(written).copied().collect()
    }

    fn split_keys(&self, with_end: bool) -> (&[Key], &[Key]) {
        let Some(keys) = self.0.pieces.as_ref().map(Pin::keys) else { return (&[], &[]) };
        keys.split_at(keys.len() - self.spare_pieces().count() + usize::from(with_end))
    }

    /// Locked before `dirty`.
    pub(in crate::store) fn spares(&self) -> MutexGuard<'_, Spares> {
        self.0.spares.lock()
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
