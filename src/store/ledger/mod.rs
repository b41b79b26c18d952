//! A ledger while the program works with it: an owner's tree, and what is kept beside that.

mod migration;
mod storing;

pub use migration::{open, tree_of_records};
pub use storing::Filed;

use super::format::{Key, Marker};
use super::tree::{Tree, Turn, Unsent};
use crate::domain::{Owner, OwnerKind, StateId, Timestamp};

const REMEMBERED_STAMPS: usize = 32;
const REMEMBERED_TURNS: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub struct Ledger {
    pub owner: Owner,
    /// A stored response is a tree of one turn, and a receipt has none.
    pub tree: Tree,
    pub updated: Timestamp,
    /// The conversation that this one was forked from, or the owner that a response or a receipt goes with.
    pub origin: Option<(Key, OwnerKind)>,
    /// A response, an OpenAI conversation's metadata, or a receipt.
    pub document: Option<Vec<u8>>,
    pub markers: Vec<Marker>,
    /// The owners whose things must go because of a delete here. They are written with the delete,
    /// so that a crash cannot leave them. This ledger's own stands for its cached states.
    pub leftovers: Vec<Owner>,
    pub sharing: Sharing,
}

/// What replicas need to know of a ledger's past.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sharing {
    /// The stamp of its first write to the bucket, which tells it from a deleted namesake.
    pub birth: Option<u64>,
    /// A random number for each of its latest writes to the bucket.
    pub stamps: Vec<u64>,
    /// This copy has changes that the bucket has not seen.
    pub is_ahead: bool,
    /// How many deletes there have been within it.
    pub deletions: u64,
    /// The latest turns that were erased, and when.
    pub erased: Vec<(StateId, Timestamp)>,
    pub unsent: Vec<Unsent>,
}

impl Sharing {
    /// Notes a write to the bucket.
    pub fn advance(&mut self, stamp: u64) {
        self.birth.get_or_insert(stamp);
        self.is_ahead = false;
        self.unsent.clear();
        remember(&mut self.stamps, [stamp], REMEMBERED_STAMPS);
    }
}

fn remember<T>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>, most: usize) {
    list.extend(items);
    list.drain(..list.len().saturating_sub(most));
}

impl Ledger {
    pub fn new(owner: Owner) -> Self {
        Self {
            owner,
            tree: Tree::default(),
            updated: Timestamp(0),
            origin: None,
            document: None,
            markers: Vec::new(),
            leftovers: Vec::new(),
            sharing: Sharing::default(),
        }
    }

    pub fn holds_nothing(&self) -> bool {
        self.tree.turns.is_empty() && self.document.is_none()
    }

    /// An empty ledger has no file.
    pub fn is_empty(&self) -> bool {
        self.holds_nothing() && self.leftovers.is_empty()
    }

    /// Notes that text has left the tree, so that its cached states go too, on every replica.
    pub fn note_deletion(&mut self) {
        self.sharing.deletions += 1;
        if !self.leftovers.contains(&self.owner) {
            self.leftovers.push(self.owner.clone());
        }
    }

    /// Has the responses, requests and receipts of these turns follow them.
    pub fn note_erased(&mut self, turns: &[Turn], now: Timestamp) {
        if turns.is_empty() {
            return;
        }
        self.note_deletion();
        self.leftovers.extend(turns.iter().filter_map(|turn| turn.request.clone()));
        for turn in turns {
            self.void_markers(turn.id);
        }
        // The earliest come last, since the others descend from them.
        let erased = turns.iter().rev().map(|turn| (turn.id, now));
        remember(&mut self.sharing.erased, erased, REMEMBERED_TURNS);
    }

    /// A repeat of a call that made or named this turn gets no reply from now on.
    pub fn void_markers(&mut self, turn: StateId) {
        for marker in self.markers.iter_mut().filter(|marker| marker.turn == Some(turn)) {
            marker.outcome.clear();
            self.leftovers.push(Owner::Receipt(marker.key));
        }
    }

    pub fn expire(&mut self, now: Timestamp) {
        let erased = self.tree.expire(now);
        self.note_erased(&erased, now);
    }

    /// Ends one that holds no save or branch, and has not changed since `since`.
    pub fn end_if_idle(&mut self, since: Timestamp, now: Timestamp) {
        if self.updated < since && !self.tree.has_names() && !self.holds_nothing() {
            let turns = Vec::from_iter(std::mem::take(&mut self.tree).turns.iter().cloned());
            self.document = None;
            self.note_erased(&turns, now);
            self.note_deletion();
        }
    }
}
