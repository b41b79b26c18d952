//! Where deleted items were. A client that deletes while it pages asks for the page after an item
//! that is gone.

use hashlink::LruCache;
use parking_lot::Mutex;

use crate::domain::{ConversationId, Tenant};

const REMEMBERED: usize = 10_000;

/// A conversation's item, by its id.
pub type Item = (Tenant, ConversationId, String);

/// For each deleted item, the id of the one that was before it.
pub struct Gaps(Mutex<LruCache<Item, Option<String>>>);

impl Default for Gaps {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(REMEMBERED)))
    }
}

impl Gaps {
    pub fn note(&self, deleted: Item, before: Option<&str>) {
        self.0.lock().insert(deleted, before.map(str::to_owned));
    }

    /// How many of the items that are left, `ids`, were before the `deleted` one.
    pub fn find(&self, mut deleted: Item, ids: &[&str]) -> Option<usize> {
        let gaps = self.0.lock();
        // An id can come back, with an equal item, so the chain may be a circle.
        for _ in 0..gaps.len() {
            let Some(before) = gaps.peek(&deleted)? else { return Some(0) };
            if let Some(position) = ids.iter().position(|id| id == before) {
                return Some(position + 1);
            }
            deleted.2.clone_from(before);
        }
        None
    }
}
