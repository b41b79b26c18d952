//! Looking over a tenant's conversations: what there is, and what it takes.

use super::{Listing, TenantStore, bad_cursor};
use crate::domain::{ConversationId, Result, StateId, Timestamp, Usage};
use crate::store::format::Record;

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
    /// Those whose names start with `prefix`. Hidden ones are left out.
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
            let readable = page.into_iter().filter_map(|it| Some((it.position, it.ledger?)));
            rows.extend(
                readable.filter(|(_, ledger)| ledger.conversation.as_str().starts_with(prefix)),
            );
            let Some(next) = next else { break };
            after = next;
        }
        let next_cursor = (rows.len() > limit).then(|| hex::encode(&rows[limit - 1].0));
        let items = rows.into_iter().take(limit).map(|(_, ledger)| ConversationSummary {
            snapshots: ledger.count(),
            head: ledger.head.as_ref().map(|head| head.state),
            token_count: ledger.head.map_or(0, |head| head.token_count),
            updated: ledger.updated,
            conversation: ledger.conversation,
        });
        Ok(Listing { items: items.collect(), next_cursor })
    }

    /// Visits the listed records without keeping the conversation from its turns, or the store
    /// from closing.
    pub(super) fn each_record(
        &self,
        conversation: &ConversationId,
        mut visit: impl FnMut(Record) -> Result<()>,
    ) -> Result<()> {
        let mut after = None;
        loop {
            let open = self.disk().enter()?;
            let records = self.records(conversation, after.as_ref(), BATCH)?;
            drop(open);
            let Some(last) = records.last() else { return Ok(()) };
            after = Some(last.selector.clone());
            records.into_iter().try_for_each(&mut visit)?;
        }
    }

    /// What this tenant uses, or one of its conversations with all that it shares.
    pub fn usage(&self, conversation: Option<&ConversationId>) -> Result<Usage> {
        let (cache, tenant) = (self.source.cache(), self.scope.tenant);
        let Some(conversation) = conversation else {
            let _open = self.disk().enter()?;

            return Ok(cache.usage(Some(tenant)));
        };
        let mut states = Vec::new();
        self.each_record(conversation, |record| {
            states.push(record.state);
            Ok(())
        })?;
        let (snapshots, _open) = (states.len() as u64, self.disk().enter()?);
        let conversation = self.conversation(conversation);
        states.extend(self.source.conversations().view(&conversation, |edit| Ok(edit.head()))?);
        let usage = cache.usage_of(tenant, states.iter().map(|&id| self.scope.state(id)))?;
        Ok(Usage { snapshots, conversations: u64::from(!states.is_empty()), ..usage })
    }
}
