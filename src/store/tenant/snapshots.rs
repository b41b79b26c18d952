//! Saving, listing, forking and deleting names. Each change is durable before it answers.

use super::{Listing, TenantStore, bad_cursor, evicted};
use crate::domain::{
    BranchName, ConversationId, Error, ErrorKind, Result, Selector, Snapshot, StateId, Timestamp,
};
use crate::store::cache::Ancestors;

use crate::store::disk::Purpose;
use crate::store::format::{Record, StoredSelector, decode_foreign, encode};
use crate::store::policy::naming::{Edit, SaveAs, snapshot_id};
use crate::store::state::PinnedState;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Deleted {
    /// It had a head or a snapshot.
    pub existed: bool,
    pub snapshots: u64,
    /// Conversations that were forked from it, and still hold what they share with it.
    pub forks: Vec<ConversationId>,
}

pub(super) fn unknown(conversation: &ConversationId, selector: Option<&Selector>) -> Error {
    let what = selector.map_or("listed snapshot".to_owned(), Selector::to_string);
    ErrorKind::NotFound.because(format!(
        "the conversation {:?} has no {what}; /list_snapshots shows what it has",
        conversation.as_str()
    ))
}

impl TenantStore {
    /// Names a state durably, and gives the bytes that this wrote. The state becomes the head if
    /// it continues the head, or if there is none.
    pub fn save(
        &self,
        conversation: &ConversationId,
        state: &PinnedState,
        save: SaveAs,
    ) -> Result<(Snapshot, u64)> {
        let _open = self.disk().enter()?;
        if state.is_text_only() {
            return Err(evicted());
        }
        let (record, bytes) =
            self.change(conversation, Some(state), |edit| edit.save(state, &save))?;
        Ok((self.describe(conversation, record)?, bytes))
    }

    /// With no selector, the highest listed turn, or else the newest branch. The state may be text only.
    pub fn snapshot(
        &self,
        conversation: &ConversationId,
        selector: Option<&Selector>,
    ) -> Result<(Snapshot, PinnedState)> {
        let _open = self.disk().enter()?;
        let (record, pinned) = self.select_and_pin(conversation, selector)?;
        Ok((self.describe(conversation, record)?, pinned))
    }

    pub(super) fn select_and_pin(
        &self,
        conversation: &ConversationId,
        selector: Option<&Selector>,
    ) -> Result<(Record, PinnedState)> {
        self.source.conversations().view(&self.latest(conversation)?, |edit| {
            let record = self.select(edit, selector)?;
            self.named(edit, record.state).map(|state| (record, state))
        })
    }

    pub(super) fn named(&self, edit: &Edit, id: StateId) -> Result<PinnedState> {
        self.source.named(self.scope, id, edit.ledger.extra.text_only.contains(&id))
    }

    fn select(&self, edit: &Edit, selector: Option<&Selector>) -> Result<Record> {
        let listed = |record: &Record| self.is_listed(record, edit.now);
        let mut found = match selector {
            Some(selector) => edit.get(&selector.into())?,
            None => edit.ledger.last_turn(edit.pages, listed)?,
        };
        if found.is_none() && selector.is_none() {
            let recent = edit.ledger.recent(edit.pages)?.into_iter();
            let branches = recent.filter(|it| !it.is_automatic() && !it.is_expired(edit.now));
            found = branches.max_by_key(|it| (Some(it.state) == edit.head(), it.created));
        }
        match found {
            Some(record) if listed(&record)? => Ok(record),
            _ => Err(unknown(&edit.ledger.conversation, selector)),
        }
    }

    /// Expired names and evicted automatic turns vanish at once; upkeep drops them later.
    pub(super) fn is_listed(&self, record: &Record, now: Timestamp) -> Result<bool> {
        let evicted =
            record.is_automatic() && self.source.is_evicted(self.scope.state(record.state))?;
        Ok(!evicted && !record.is_expired(now))
    }

    fn describe(&self, conversation: &ConversationId, record: Record) -> Result<Snapshot> {
        Ok(self.describe_all(conversation, vec![record])?.remove(0))
    }

    pub(super) fn describe_all(
        &self,
        conversation: &ConversationId,
        records: Vec<Record>,
    ) -> Result<Vec<Snapshot>> {
        let text_only =
            self.source.conversations().view(&self.conversation(conversation), |edit| {
                Ok(edit.ledger.extra.text_only.clone())
            })?;
        let describe = |record: Record| {
            Ok(Snapshot {
                conversation: conversation.clone(),
                selector: (&record.selector).into(),
                snapshot_id: snapshot_id(conversation, &record),
                tier: self
                    .source
                    .tier(self.scope.state(record.state))?
                    .filter(|_| !text_only.contains(&record.state)),
                parent_snapshot: record.parent,
                state: record.state,
                saved: record.saved,
                created: record.created,
                expires: record.expires,
                token_count: record.token_count,
                size_bytes: record.size_bytes,
                model_name: record.model_name,
                layout: record.layout,
            })
        };
        records.into_iter().map(describe).collect()
    }

    /// Turns ascending, then branches.
    pub fn snapshots(
        &self,
        conversation: &ConversationId,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<Listing<Snapshot>> {
        let _open = self.disk().enter()?;
        let parse = |cursor| decode_foreign::<StoredSelector>(&hex::decode(cursor).ok()?).ok();
        let after = cursor.map(|cursor| parse(cursor).ok_or_else(bad_cursor)).transpose()?;
        let limit = limit.max(1);
        let mut records = self.records(conversation, after.as_ref(), limit.saturating_add(1))?;
        let more = records.len() > limit;
        records.truncate(limit);
        let next_cursor =
            records.last().filter(|_| more).map(|last| hex::encode(encode(&last.selector)));
        Ok(Listing { items: self.describe_all(conversation, records)?, next_cursor })
    }

    pub(super) fn records(
        &self,
        conversation: &ConversationId,
        after: Option<&StoredSelector>,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        self.source.conversations().view(&self.latest(conversation)?, |edit| {
            edit.ledger.scan(after, edit.pages, |record| {
                if self.is_listed(record, edit.now)? {
                    records.push(record.clone());
                }
                Ok(records.len() < limit)
            })
        })?;
        Ok(records)
    }

    /// Gives a snapshot's state a second name. It keeps its selector unless `branch` is given.
    pub fn fork(
        &self,
        from: &ConversationId,
        selector: Option<&Selector>,
        to: &ConversationId,
        branch: Option<&BranchName>,
    ) -> Result<Snapshot> {
        let _open = self.disk().enter()?;
        let (source, state) = self.select_and_pin(from, selector)?;
        if state.is_text_only() {
            return Err(evicted());
        }
        let record = Record {
            selector: branch.cloned().map_or(source.selector.clone(), StoredSelector::Branch),
            label: None,
            parent: Some(snapshot_id(from, &source)),
            saved: true,
            created: self.disk().now(),
            expires: None,
            ..source
        };
        let (record, _) = self.change(to, Some(&state), |edit| {
            if edit.ledger.is_empty() {
                edit.ledger.origin = Some(self.scope.conversation(from));
            }
            edit.fork(record.clone())
        })?;
        self.describe(to, record)
    }

    /// Removes a name, and its state unless another name uses that.
    pub fn delete_snapshot(
        &self,
        conversation: &ConversationId,
        selector: &Selector,
        if_state: Option<StateId>,
    ) -> Result<()> {
        let _open = self.disk().enter()?;
        let target = self.conversation(conversation);
        let mut state = None;
        self.disk().with_ballast(|| {
            self.source.change(&target, None, Purpose::Delete, &mut |edit| {
                let record = match self.select(edit, Some(selector)) {
                    // An earlier try got this far.
                    Err(error) if error.kind == ErrorKind::NotFound && state.is_some() => {
                        return Ok(());
                    }
                    found => found?,
                };
                edit.check_head(if_state)?;
                let head = edit.head();
                edit.delete(&record)?;
                if edit.head() != head {
                    target.note_head_deleted();
                }
                state = Some(self.scope.state(record.state));
                Ok(())
            })
        })?;
        self.source.cache().scrub(state.into_iter().collect(), Ancestors::Stay)
    }

    /// Removes a conversation's names, head, stored responses and cached states. An unknown one has none.
    pub fn delete_conversation(&self, conversation: &ConversationId) -> Result<Deleted> {
        let (source, disk) = (&self.source, self.disk());
        let _open = self.disk().enter()?;
        let target = self.conversation(conversation);
        let count = |edit: &Edit| Ok((!edit.ledger.is_empty(), edit.ledger.count()));
        let (existed, snapshots) = match source
            .refresh(&target)
            .and_then(|()| self.source.conversations().view(&target, count))
        {
            Err(error) if error.kind == ErrorKind::Corrupt => (true, 0),
            other => other?,
        };
        let mut states = disk.with_ballast(|| source.erase(&target))?;
        for response in source.responses_of(&target)?.iter().filter(|it| it.key != target.key) {
            states.extend(disk.with_ballast(|| source.erase(response))?);
        }
        states.extend(source.cache().owned_by(target.key)?);
        source.cache().scrub(states, Ancestors::Go)?;

        let forks = self.disk().index().forks(target.key)?.into_iter();
        let forks = forks.filter_map(|(key, copy)| disk.open_ledger(key, copy).ok());
        Ok(Deleted {
            existed,
            snapshots,
            forks: forks.map(|fork| fork.ledger.conversation).collect(),
        })
    }
}
