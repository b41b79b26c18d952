//! Saving, listing, forking and deleting names. Each change is durable before it answers.

use super::attempt::{once, outcome_of};
use super::inspect::BATCH;
use super::{Listing, TenantStore, bad_cursor, evicted};
use crate::domain::{
    BranchName, Choice, ConversationId, ErrorKind, Result, Selector, Snapshot, StateId,
};
use crate::store::cache::Ancestors;

use crate::store::conversations::Relative;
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
        let (record, bytes) = self.change(conversation, Some(state), |edit| {
            once(self.attempt.as_deref(), edit, Some(state.id), |edit| edit.save(state, &save))
        })?;
        Ok((self.describe(conversation, record)?, bytes))
    }

    /// The snapshot that an earlier attempt with this view's key saved.
    pub fn saved_before(&self, conversation: &ConversationId) -> Result<Option<Snapshot>> {
        let (_open, Some(attempt)) = (self.disk().enter()?, &self.attempt) else { return Ok(None) };
        let Some(marker) = self.marker(attempt, conversation)? else { return Ok(None) };
        attempt.note_target(conversation);
        self.describe(conversation, outcome_of(&marker)?).map(Some)
    }

    /// The state may be text only.
    pub fn snapshot(
        &self,
        conversation: &ConversationId,
        choice: &Choice,
    ) -> Result<(Snapshot, PinnedState)> {
        let _open = self.disk().enter()?;
        let (record, pinned) = self.select_and_pin(conversation, choice)?;
        Ok((self.describe(conversation, record)?, pinned))
    }

    fn describe(&self, conversation: &ConversationId, record: Record) -> Result<Snapshot> {
        Ok(self.describe_all(conversation, vec![record])?.remove(0))
    }

    pub(super) fn describe_all(
        &self,
        conversation: &ConversationId,
        records: Vec<Record>,
    ) -> Result<Vec<Snapshot>> {
        let (head, text_only) =
            self.source.conversations().view(&self.conversation(conversation), |edit| {
                Ok((edit.head(), edit.ledger.extra.text_only.clone()))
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
                head: head == Some(record.state),
                metadata: record.metadata,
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
        choice: &Choice,
        to: &ConversationId,
        branch: Option<&BranchName>,
    ) -> Result<Snapshot> {
        let _open = self.disk().enter()?;
        let (source, state) = self.select_and_pin(from, choice)?;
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
            once(self.attempt.as_deref(), edit, Some(state.id), |edit| {
                if edit.ledger.is_empty() {
                    edit.ledger.origin = Some(self.scope.conversation(from));
                }
                edit.fork(record.clone())
            })
        })?;
        self.describe(to, record)
    }

    /// Removes a name, and its state unless another name uses that. Says which it was.
    pub fn delete_snapshot(
        &self,
        conversation: &ConversationId,
        choice: &Choice,
        if_state: Option<StateId>,
    ) -> Result<Selector> {
        let (_open, source) = (self.disk().enter()?, &self.source);
        let (target, mut deleted, mut receipts) =
            (self.conversation(conversation), None::<(StoredSelector, StateId)>, Vec::new());
        let delete = |edit: &mut Edit| {
            let record = match &self.matches(edit, choice)?[..] {
                [] => self.unlisted(edit, choice)?.0,
                [only] => only.clone(),
                several => {
                    let count = several.len();
                    return Err(ErrorKind::Conflict.because(format!(
                        "{count} snapshots are {choice}; give a turn or a branch"
                    )));
                }
            };
            edit.check_head(if_state)?;
            let head = edit.head();
            edit.delete(&record)?;
            if edit.head() != head {
                target.note_head_deleted();
            }
            Ok((record.selector, record.state))
        };
        self.disk().with_ballast(|| {
            source.change(&target, None, Purpose::Delete, &mut |edit| {
                match once(self.attempt.as_deref(), edit, None, delete) {
                    // An earlier try got this far.
                    Err(error) if error.kind == ErrorKind::NotFound && deleted.is_some() => {}
                    record => deleted = Some(record?),
                }
                let (state, markers) =
                    (deleted.as_ref().map(|it| it.1), &mut edit.ledger.extra.markers);
                let own = markers.iter_mut().filter(|it| it.state == state);
                receipts = own.map(|it| (it.outcome.clear(), it.key).1).collect();
                Ok(())
            })
        })?;
        for key in receipts {
            self.disk()
                .with_ballast(|| source.erase(&self.conversation(&ConversationId::of_key(key))))?;
        }
        let (selector, state) = deleted.expect("a change that succeeds has run");
        source.cache().scrub(vec![self.scope.state(state)], Ancestors::Stay)?;
        Ok((&selector).into())
    }

    /// The conversations that were forked from one, each with the `snapshot_id` that it began at.
    pub fn forks(
        &self,
        conversation: &ConversationId,
    ) -> Result<Vec<(ConversationId, Option<String>)>> {
        let (_open, mut forks) = (self.disk().enter()?, Vec::new());
        for fork in self.source.relatives(&self.conversation(conversation), Relative::Fork)? {
            let first =
                self.records(&fork.id, None, BATCH)?.into_iter().min_by_key(|it| it.created);
            forks.push((fork.id.clone(), first.and_then(|it| it.parent)));
        }
        Ok(forks)
    }

    /// Removes a conversation's names, head, stored responses, receipts and cached states. An unknown one has none.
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
        let mut dependants = source.relatives(&target, Relative::Dependant)?;
        dependants.retain(|it| it.key != target.key);
        for dependant in dependants {
            states.extend(disk.with_ballast(|| source.erase(&dependant))?);
        }
        states.extend(source.cache().owned_by(target.key)?);
        source.cache().scrub(states, Ancestors::Go)?;
        let forks =
            source.relatives(&target, Relative::Fork)?.iter().map(|it| it.id.clone()).collect();
        Ok(Deleted { existed, snapshots, forks })
    }
}
