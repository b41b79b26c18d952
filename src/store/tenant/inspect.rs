//! Looking over a tenant's conversations: what there is, and what it takes.

use std::collections::HashMap;

use super::{Listing, TenantStore, bad_cursor};
use crate::domain::{ConversationId, Holding, OwnerKind, Result, StateId, Timestamp, Usage};
use crate::store::format::{StoredLedger, Summary};

pub(super) const BATCH: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConversationSummary {
    pub conversation: ConversationId,
    pub snapshots: u64,
    pub head: Option<StateId>,
    pub token_count: u32,
    pub updated: Timestamp,
}

impl TenantStore {
    /// Those whose names start with `prefix`.
    pub fn conversations(
        &self,
        prefix: &str,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<Listing<ConversationSummary>> {
        let mut after = hex::decode(cursor.unwrap_or_default()).map_err(|_| bad_cursor())?;
        let (limit, mut rows) = (limit.max(1), Vec::new());
        // Under encryption or in a bucket, names are in no order.
        let batch = limit.saturating_add(1).max(if prefix.is_empty() { 0 } else { BATCH });
        while rows.len() <= limit {
            let page = self
                .disk()
                .enter()
                .and_then(|_open| self.source.list(self.scope.tenant, &after, batch))?;
            let next = page.last().filter(|_| page.len() == batch).map(|it| it.position.clone());
            let readable =
                page.into_iter().filter_map(|it| Some((it.position, summarise(it.ledger?)?)));
            rows.extend(readable.filter(|(_, it)| it.conversation.as_str().starts_with(prefix)));
            let Some(next) = next else { break };
            after = next;
        }
        let next_cursor = (rows.len() > limit).then(|| hex::encode(&rows[limit - 1].0));
        let items = rows.into_iter().take(limit).map(|(_, summary)| summary).collect();
        Ok(Listing { items, next_cursor })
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
        token_count: head.map_or(0, |head| head.token_count),
        updated: ledger.updated,
    })
}
