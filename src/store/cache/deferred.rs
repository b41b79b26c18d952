//! The spare checkpoints of states that are on disk. They wait here until their state rests, by
//! which time most are superseded and need no write. Nothing here pins a file.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use super::ram::User;
use crate::domain::{Checkpoint, Written};
use crate::store::format::{Key, Scope};
use crate::store::state::{DirtyPiece, PinnedState};

/// A turn's checkpoints: before its message, before its reply, and after that.
const OF_A_TURN: usize = 3;
/// One of the first two is not written to spare the replay of fewer tokens.
const LEAST_SPARED: u32 = 64;
const MOST_WAITING: usize = 256;
/// Their checkpoints only spare a replay to whoever goes back a few turns.
const MOST_SUPERSEDED: usize = 10;

#[derive(Default)]
pub struct Deferred(Mutex<LinkedHashMap<Key, Waiting>>);

/// One state's.
#[derive(Clone)]
pub struct Waiting {
    pub scope: Scope,
    pub user: User,
    /// All that the state lists, each with its piece's key.
    checkpoints: Vec<(Checkpoint, Key)>,
    /// Those that only RAM has.
    pub pieces: HashMap<Key, Arc<DirtyPiece>>,
    /// A later state has gone on from its reply, or from just before that.
    pub is_superseded: bool,
    since: Instant,
}

impl Waiting {
    /// The spare checkpoints that the disk is to keep. The state `is_latest` of its line.
    pub fn worth_keeping(&self, is_latest: bool) -> Vec<Key> {
        let mut kept = Vec::new();
        let mut replay_from = 0;
        for (index, (checkpoint, key)) in self.checkpoints.iter().enumerate() {
            let place_from_end = self.checkpoints.len() - index;
            let spares_enough = checkpoint.at - replay_from >= LEAST_SPARED;
            let is_kept = match checkpoint.written {
                Written::WithState | Written::AtRest => true,
                Written::IfLatest if !self.pieces.contains_key(key) => true,
                Written::IfLatest if place_from_end == 1 => is_latest,
                Written::IfLatest => is_latest && place_from_end <= OF_A_TURN && spares_enough,
            };
            if is_kept && checkpoint.written != Written::AtRest {
                replay_from = checkpoint.at;
            }
            if is_kept && checkpoint.is_spare() {
                kept.push(*key);
            }
        }
        kept
    }

    fn is_continued_by(&self, later: &Self) -> bool {
        let around_reply = self.checkpoints.iter().rev().take(OF_A_TURN - 1);
        let mut own = around_reply.filter(|(checkpoint, _)| checkpoint.written != Written::AtRest);
        own.any(|(_, key)| later.checkpoints.iter().any(|(_, other)| other == key))
    }
}

impl Deferred {
    /// Takes a state that has just been written, unless its checkpoints have all gone with it.
    pub fn add(&self, state: &PinnedState) {
        if state.spare_keys().is_empty() {
            return;
        }
        let scope = state.scope();
        let with_key = |checkpoint: &Checkpoint| (*checkpoint, scope.piece(checkpoint.piece.id));
        let spares = state.spares().clone().into_iter();
        let waiting = Waiting {
            scope,
            user: User::of(state),
            checkpoints: state.checkpoints.iter().map(with_key).collect(),
            pieces: spares.filter_map(|(key, piece)| Some((key, piece?))).collect(),
            is_superseded: false,
            since: Instant::now(),
        };
        let mut states = self.0.lock();
        // A delete marks the state before it looks here.
        if state.is_deleted() || states.contains_key(&state.key()) {
            return;
        }
        for earlier in states.values_mut() {
            earlier.is_superseded = earlier.is_superseded || earlier.is_continued_by(&waiting);
        }
        states.insert(state.key(), waiting);
    }

    pub fn get(&self, state: Key) -> Option<Waiting> {
        self.0.lock().get(&state).cloned()
    }

    pub fn remove(&self, state: Key) {
        let _freed = self.0.lock().remove(&state);
    }

    /// Lets go of a piece that is on disk now.
    pub fn written(&self, piece: Key) {
        for waiting in self.0.lock().values_mut() {
            waiting.pieces.remove(&piece);
        }
    }

    pub fn is_crowded(&self) -> bool {
        let states = self.0.lock();
        let superseded = states.values().filter(|waiting| waiting.is_superseded);
        states.len() > MOST_WAITING || superseded.count() > MOST_SUPERSEDED
    }

    /// One tenant's, or everybody's.
    pub fn bytes(&self, tenant: Option<Key>) -> u64 {
        let states = self.0.lock();
        let mut seen = HashSet::new();
        let pieces = states.values().flat_map(|waiting| &waiting.pieces);
        let own = pieces.filter(|(_, piece)| tenant.is_none_or(|tenant| tenant == piece.tenant));
        own.filter(|(key, _)| seen.insert(**key)).map(|(_, piece)| piece.bytes.len() as u64).sum()
    }

    pub fn oldest_superseded(&self) -> Option<Key> {
        self.0.lock().iter().find(|(_, waiting)| waiting.is_superseded).map(|(key, _)| *key)
    }

    /// The states that have waited at least `age`, the oldest first.
    pub fn older_than(&self, age: Duration) -> Vec<Key> {
        let states = self.0.lock();
        let old = states.iter().take_while(|(_, waiting)| waiting.since.elapsed() >= age);
        old.map(|(key, _)| *key).collect()
    }
}
