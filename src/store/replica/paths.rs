//! Where things are in the bucket.
//!
//! ```text
//! format, objects/KEY       as on disk
//! conversations/TENANT-KEY  ledgers, or tombstones
//! responses/TENANT-KEY      ledgers of stored responses and idempotency keys
//! owners/                   links from owners to their responses, keys and forks
//! notices/TIME-KEY          deletes, kept as long as cached states are
//! collection                the current round of garbage collection
//! probe                     test writes during long uploads
//! ```

use crate::store::conversations::{Conversation, Relative};
use crate::store::format::Key;

pub const IDENTITY: &str = "format";
pub const OBJECTS: &str = "objects";
pub const CONVERSATIONS: &str = "conversations";
pub const RESPONSES: &str = "responses";

/// An empty object for each relative of a conversation, by which the conversation finds it.
pub const OWNERS: &str = "owners";

/// How those objects' paths start. The relative's key follows.
pub fn relatives_of(conversation: Key, kind: Relative) -> String {
    format!("{OWNERS}/{}{conversation}-", if kind == Relative::Fork { "fork-" } else { "" })
}

pub fn object_path(key: Key) -> String {
    format!("{OBJECTS}/{key}")
}

pub fn ledger_path(conversation: &Conversation) -> String {
    let folder =
        if conversation.owner.conversation().is_some() { CONVERSATIONS } else { RESPONSES };
    format!("{folder}/{}-{}", conversation.scope.tenant, conversation.key)
}

/// The key that a path ends in.
pub fn key_in(path: &str) -> Option<Key> {
    path.rsplit(['/', '-']).next().and_then(Key::parse)
}
