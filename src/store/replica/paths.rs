//! Where things are in the bucket.

use crate::store::conversations::Conversation;
use crate::store::format::Key;

pub const IDENTITY: &str = "format";
pub const OBJECTS: &str = "objects";
pub const CONVERSATIONS: &str = "conversations";
pub const RESPONSES: &str = "responses";

/// An empty marker for each stored response that was a turn, so that a delete can find them.
pub const OWNERS: &str = "owners";

pub fn owned_by(conversation: Key) -> String {
    format!("{OWNERS}/{conversation}-")
}

pub fn object_path(key: Key) -> String {
    format!("{OBJECTS}/{key}")
}

pub fn ledger_path(conversation: &Conversation) -> String {
    let folder = if conversation.id.is_response() { RESPONSES } else { CONVERSATIONS };
    format!("{folder}/{}-{}", conversation.scope.tenant, conversation.key)
}

/// The key that a path ends in.
pub fn key_in(path: &str) -> Option<Key> {
    path.rsplit(['/', '-']).next().and_then(Key::parse)
}
