//! One conversation in use: its lock, its ledger, and its epoch.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::domain::{ConversationId, ErrorKind, Result};
use crate::store::format::{Key, Ledger, Scope};
use crate::store::locks::lock;

pub struct Conversation {
    pub id: ConversationId,
    pub scope: Scope,
    pub key: Key,
    /// Locked for the whole of a write.
    current: Mutex<Current>,
    epoch: Mutex<Epoch>,
}

#[derive(Default)]
pub struct Current {
    /// Absent until it is read.
    pub(super) ledger: Option<Ledger>,
    /// The disk has an older one.
    pub(super) is_unwritten: bool,
}

/// Counts a conversation's deletes, so that a turn can tell whether there was one under it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch {
    /// Those that took the head. They end the turn that runs, which may be built on it.
    heads: u64,
    /// Those of the whole conversation, through this replica. They end the turns that wait too.
    wholes: u64,
}

/// A turn that has arrived, and may have to wait for others of its conversation.
pub struct Arrival {
    conversation: Arc<Conversation>,
    epoch: Epoch,
}

impl Arrival {
    pub(in crate::store) fn new(conversation: Arc<Conversation>) -> Self {
        Self { epoch: conversation.epoch(), conversation }
    }

    /// A turn that was sent before a delete may repeat all that was deleted, so it is refused.
    pub(in crate::store) fn redeem(&self) -> Result<&Arc<Conversation>> {
        if self.conversation.epoch().wholes == self.epoch.wholes {
            return Ok(&self.conversation);
        }
        Err(ErrorKind::NotFound.because(format!(
            "conversation {:?} was deleted while this request waited for its turn; \
             send the whole history to start it anew",
            self.conversation.id.as_str()
        )))
    }
}

impl Conversation {
    pub(super) fn new(scope: Scope, id: ConversationId) -> Self {
        let (current, epoch) = Default::default();
        Self { key: scope.conversation(&id), id, scope, current, epoch }
    }

    pub fn epoch(&self) -> Epoch {
        *self.epoch.lock()
    }

    pub fn note_head_deleted(&self) {
        self.epoch.lock().heads += 1;
    }

    pub(super) fn note_erased(&self) {
        self.epoch.lock().wholes += 1;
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
