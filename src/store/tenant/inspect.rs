//! Looking over a tenant's conversations: what there is, and what it takes.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::{Listing, TenantStore, bad_cursor};
use crate::domain::{ConversationId, Holding, OwnerKind, Result, StateId, Timestamp, Usage};
use crate::store::format::{StoredLedger, Summary};
use crate::store::source::{Listed, Recency};

pub(super) const BATCH: usize = 256;
/// A search reads ever more ledgers at a time, because each read may list a whole bucket.
const LARGEST_BATCH: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConversationSummary {
    pub conversation: ConversationId,
    pub snapshots: u64,
    pub head: Option<StateId>,
    pub token_count: u32,
    pub updated: Timestamp,
    /// The head's.
    pub excerpt: String,
}

/// Which names a listing keeps. The default keeps all.
#[derive(Default)]
pub struct NameFilter {
    prefix: String,
    lowercase_part: String,
}

impl NameFilter {
    /// `part` may lie anywhere in a name, in either case.
    pub fn new(prefix: &str, part: &str) -> Self {
        Self { prefix: prefix.to_owned(), lowercase_part: lowercase(part) }
    }

    pub(super) fn keeps(&self, name: &str) -> bool {
        name.starts_with(&self.prefix) && lowercase(name).contains(&self.lowercase_part)
    }
}

/// Letter by letter: `str::to_lowercase` would spell the sigma at a part's end as a word's last.
fn lowercase(text: &str) -> String {
    text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ListOrder {
    /// No change moves a conversation, so paging meets each one once.
    Fixed,
    LatestFirst,
}

impl TenantStore {
    /// Those whose names start with `prefix`, in the fixed order.
    pub fn conversations(
        &self,
        prefix: &str,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<Listing<ConversationSummary>> {
        self.find_conversations(&NameFilter::new(prefix, ""), ListOrder::Fixed, limit, cursor)
    }

    pub fn find_conversations(
        &self,
        filter: &NameFilter,
        order: ListOrder,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<Listing<ConversationSummary>> {
        let mut position = hex::decode(cursor.unwrap_or_default()).map_err(|_| bad_cursor())?;
        let limit = limit.max(1);
        let mut batch = limit.saturating_add(1);
        let mut rows = Vec::new();
        // Under encryption or in a bucket, only a ledger itself tells its name.
        while rows.len() <= limit {
            let page = self.list_from(order, &position, batch)?;
            let next = page.last().filter(|_| page.len() == batch).map(|it| it.position.clone());
            let readable =
                page.into_iter().filter_map(|it| Some((it.position, summarise(it.ledger?)?)));
            rows.extend(readable.filter(|(_, it)| filter.keeps(it.conversation.as_str())));
            let Some(next) = next else { break };
            position = next;
            batch = batch.saturating_mul(2).clamp(BATCH, LARGEST_BATCH);
        }
        let next_cursor = (rows.len() > limit).then(|| hex::encode(&rows[limit - 1].0));
        let mut items = Vec::from_iter(rows.into_iter().take(limit).map(|(_, summary)| summary));
        if order == ListOrder::LatestFirst {
            // A bucket's clock is coarser than the ledgers' own.
            items.sort_by_key(|summary| Reverse(summary.updated));
        }
        Ok(Listing { items, next_cursor })
    }

    fn list_from(&self, order: ListOrder, position: &[u8], limit: usize) -> Result<Vec<Listed>> {
        let _open = self.disk().enter()?;
        match order {
            ListOrder::Fixed => self.source.list(self.scope.tenant, position, limit),
            ListOrder::LatestFirst => {
                let before = Recency::at(position).ok_or_else(bad_cursor)?;
                self.source.list_latest(self.scope.tenant, before, limit)
            }
        }
    }

    /// What this tenant uses, or one of its conversations with all that it shares.
    pub fn usage(&self, conversation: Option<&ConversationId>) -> Result<Usage> {
        let cache = self.source.cache();
        let _open = self.disk().enter()?;
        let Some(conversation) = conversation else {
            return Ok(cache.usage(Some(self.scope.tenant)));
        };
        let tree = self.view(conversation, Ok)?.tree;
        let states = tree.turns.iter().map(|turn| self.scope.state(turn.content.state));
        Ok(Usage {
            snapshots: tree.snapshot_count() as u64,
            conversations: u64::from(!tree.turns.is_empty()),
            ..cache.usage_of(self.scope.tenant, states)?
        })
    }

    /// This replica's states of the tenant, by the kind of their owner.
    pub fn holdings(&self) -> Result<HashMap<OwnerKind, Holding>> {
        self.entered(|| self.source.cache().holdings(self.scope.tenant))
    }
}

/// Nothing, if all that is left of it is a delete that has to be finished.
fn summarise(ledger: StoredLedger) -> Option<ConversationSummary> {
    let Summary { head, snapshots, .. } = ledger.summary;
    let exists = head.is_some() || ledger.document.is_some();
    exists.then_some(ConversationSummary {
        conversation: ledger.owner.0.conversation()?.clone(),
        snapshots,
        head: head.as_ref().map(|head| head.turn),
        token_count: head.as_ref().map_or(0, |head| head.token_count),
        excerpt: head.and_then(|head| head.excerpt).unwrap_or_default(),
        updated: ledger.updated,
    })
}
