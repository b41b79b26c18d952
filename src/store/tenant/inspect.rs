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
    /// Stored responses are left out.
    pub fn conversations(
        &self,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<Listing<ConversationSummary>> {
        let _open = self.disk().enter()?;
        let after = hex::decode(cursor.unwrap_or_default()).map_err(|_| bad_cursor())?;
        let limit = limit.max(1);
        let mut rows = self.source.list(self.scope.tenant, &after, limit.saturating_add(1))?;
        let more = rows.len() > limit;
        rows.truncate(limit);
        let next_cursor = rows.last().filter(|_| more).map(|last| hex::encode(&last.position));
        let items =
            rows.into_iter().filter_map(|row| row.ledger).map(|ledger| ConversationSummary {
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
