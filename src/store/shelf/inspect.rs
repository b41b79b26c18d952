//! Looking over a tenant's conversations: what there is, and what it takes.

use std::collections::HashSet;
use std::time::Duration;

use super::{Page, TenantStore, bad_cursor};
use crate::domain::{ConversationId, Result, StateId, Timestamp, Usage};
use crate::store::format::{Ledger, Record};
use crate::store::index::Listed;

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
    ) -> Result<Page<ConversationSummary>> {
        let core = &self.core;
        let _open = core.enter()?;
        let after = hex::decode(cursor.unwrap_or_default()).map_err(|_| bad_cursor())?;
        let limit = limit.max(1);
        let mut rows = match &core.remote {
            Some(remote) => {
                core.list_shared(remote, self.scope.tenant, &after, limit.saturating_add(1))?
            }
            None => self.list_local(&after, limit.saturating_add(1))?,
        };
        let more = rows.len() > limit;
        rows.truncate(limit);
        let next_cursor = rows.last().filter(|_| more).map(|(position, _)| hex::encode(position));
        let items =
            rows.into_iter().filter_map(|(_, ledger)| ledger).map(|ledger| ConversationSummary {
                snapshots: ledger.count(),
                head: ledger.head.as_ref().map(|head| head.state),
                token_count: ledger.head.map_or(0, |head| head.token_count),
                updated: ledger.updated,
                conversation: ledger.conversation,
            });
        Ok(Page { items: items.collect(), next_cursor })
    }

    fn list_local(&self, after: &[u8], limit: usize) -> Result<Vec<(Vec<u8>, Option<Ledger>)>> {
        self.catch_up();
        let rows = self.core.index.listing(self.scope.tenant, after, limit)?.into_iter();
        rows.map(|Listed { key, position, copy }| {
            let copy = self.core.open_ledger(key, copy);
            let found = copy.map_or_else(|_| self.core.read_ledger(key), |it| Ok(Some(it)))?;
            Ok((position, found.map(|(_, ledger)| ledger)))
        })
        .collect()
    }

    /// Lets the index see the turns that finished a moment ago. A full disk must not stop a look.
    pub(super) fn catch_up(&self) {
        for conversation in self.core.conversations.dirty(Duration::ZERO) {
            if conversation.scope.tenant == self.scope.tenant
                && let Err(error) = self.core.write_ledger(&conversation)
            {
                tracing::debug!(%error, "a conversation's latest turns are not in this listing");
            }
        }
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
            let open = self.core.enter()?;
            let records = self.records(conversation, after.as_ref(), BATCH)?;
            drop(open);
            let Some(last) = records.last() else { return Ok(()) };
            after = Some(last.slot.clone());
            records.into_iter().try_for_each(&mut visit)?;
        }
    }

    /// What this tenant uses, or one of its conversations with all that it shares.
    pub fn usage(&self, conversation: Option<&ConversationId>) -> Result<Usage> {
        let core = &self.core;
        let mut usage = core.usage();
        if let Some(&quota) = core.quotas.get(&self.scope.tenant) {
            usage.disk_budget = usage.disk_budget.min(quota);
        }
        let Some(conversation) = conversation else {
            let _open = core.enter()?;
            self.catch_up();
            let totals = core.index.totals(Some(self.scope.tenant));
            (usage.ram_bytes, usage.pending_bytes) = core.ram.share_of(self.scope.tenant);
            usage.disk_bytes = totals.bytes as u64;
            usage.snapshots = totals.snapshots as u64;
            usage.conversations = totals.conversations as u64;
            return Ok(usage);
        };
        let mut states = Vec::new();
        self.each_record(conversation, |record| {
            states.push(record.state);
            Ok(())
        })?;
        usage.snapshots = states.len() as u64;
        let _open = core.enter()?;
        states.extend(core.view(&self.conversation(conversation), |edit, _| Ok(edit.head()))?);
        usage.conversations = u64::from(!states.is_empty());
        let mut objects = HashSet::new();
        for key in states.into_iter().map(|id| self.scope.state(id)) {
            if let Some(held) = core.waiting.get(key) {
                objects.extend(held.pieces().map(|piece| self.scope.piece(piece.id)));
            }
            objects.extend(core.index.state(key)?.iter().flat_map(|row| row.objects()));
        }
        (usage.ram_bytes, usage.pending_bytes, usage.disk_bytes) = (0, 0, 0);
        for key in objects {
            let (ram, disk) =
                (core.ram.peek(key).map_or(0, |it| it.len() as u64), core.index.bytes(key)?);
            usage.ram_bytes += ram;
            usage.pending_bytes += if disk.is_none() { ram } else { 0 };
            usage.disk_bytes += disk.unwrap_or(0);
        }
        Ok(usage)
    }
}
