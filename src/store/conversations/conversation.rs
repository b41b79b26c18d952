//! One owner in use: its lock, its ledger if it has one, and the deletes that it has seen.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::domain::{Owner, Result, Timestamp};
use crate::store::format::{Key, Scope};
use crate::store::ledger::Ledger;
use crate::store::locks::lock;

pub struct Conversation {
    pub owner: Owner,
    pub scope: Scope,
    pub key: Key,
    /// Locked for the whole of a write.
    current: Mutex<Current>,
    deletes: Mutex<Deletes>,
}

#[derive(Default)]
pub struct Current {
    /// Absent until it is read.
    pub(super) ledger: Option<Ledger>,
    /// The disk has an older one.
    pub(super) is_unwritten: bool,
}

/// Counts, so that a request can tell whether there was a delete under it.
#[derive(Clone, Copy, Default)]
struct Deletes {
    /// Of the whole owner, through this replica.
    here: u64,
    /// Of the whole owner, through another. The news may be older than a request that waits.
    elsewhere: u64,
    /// Of some of its turns.
    partial: u64,
    /// When another replica last deleted an owner that has no ledger to tell of it.
    announced: Option<Timestamp>,
}

pub enum Delete {
    Here,
    Elsewhere,
    Partial,
    Announced(Timestamp),
}

/// A request's tie to its owner, which tells later whether a delete came meanwhile.
#[derive(Clone)]
pub struct Arrival {
    pub(in crate::store) conversation: Arc<Conversation>,
    pub at: Timestamp,
    seen: Deletes,
}

impl Arrival {
    pub(in crate::store) fn new(conversation: Arc<Conversation>, at: Timestamp) -> Self {
        let seen = *conversation.deletes.lock();
        Self { conversation, at, seen }
    }

    pub(in crate::store) fn was_deleted_here(&self) -> bool {
        self.conversation.deletes.lock().here != self.seen.here
    }

    /// Whether its owner has been deleted since.
    pub(in crate::store) fn is_void(&self) -> bool {
        let now = *self.conversation.deletes.lock();
        (now.here, now.elsewhere) != (self.seen.here, self.seen.elsewhere)
            || now.announced >= Some(self.at)
    }

    /// Whether anything of its owner's has been deleted since, which its states may repeat.
    pub fn has_met_a_delete(&self) -> bool {
        self.is_void() || self.conversation.deletes.lock().partial != self.seen.partial
    }
}

impl Conversation {
    pub(super) fn new(scope: Scope, owner: Owner) -> Self {
        let (current, deletes) = Default::default();
        Self { key: scope.owner(&owner), owner, scope, current, deletes }
    }

    pub fn note(&self, delete: Delete) {
        let mut deletes = self.deletes.lock();
        match delete {
            Delete::Here => deletes.here += 1,
            Delete::Elsewhere => deletes.elsewhere += 1,
            Delete::Partial => deletes.partial += 1,
            Delete::Announced(at) => deletes.announced = deletes.announced.max(Some(at)),
        }
    }

    pub fn lock(&self) -> Result<MutexGuard<'_, Current>> {
        lock(&self.current)
    }
}

impl Current {
    /// Makes a ledger current that is not on the disk, for as long as the conversation is in use.
    pub fn hold(&mut self, ledger: Ledger) {
        *self = Self { ledger: Some(ledger), is_unwritten: true };
    }
}
