//! Sending a ledger to the bucket, after all that it names.

use std::collections::HashSet;
use std::sync::Arc;

use super::Replica;
use super::bucket::{Condition, Tag};
use super::ledgers::stamp;
use super::objects::{Object, objects_of};
use super::paths::{ledger_path, relatives_of};
use crate::domain::{ErrorKind, Result, StateId};
use crate::store::conversations::{Conversation, Relative};
use crate::store::format::{Header, Key, Kind, Ledger, Record, Scope, preamble};
use crate::store::source::Source;
use crate::store::state::PinnedState;

/// The uploads for one ledger.
struct Upload<'a> {
    replica: &'a Replica,
    conversation: &'a Conversation,
    /// What the bucket's ledger keeps there already.
    trusted: HashSet<Key>,
    sent: HashSet<Key>,
    bytes: u64,
}

impl Replica {
    /// Uploads what `new` names beyond `base`, then replaces `base`. Gives the bytes uploaded, or
    /// nothing if a rival came first. `state` must get there whole; others may have lost pieces.
    pub(super) fn publish(
        &self,
        conversation: &Conversation,
        (base, tag): (&Ledger, Option<Tag>),
        new: &mut Ledger,
        state: Option<&PinnedState>,
    ) -> Result<Option<u64>> {
        let (scope, pages) = (conversation.scope, &|key| self.conversations.page(key));
        let old_head = base.head.as_ref().filter(|head| !head.text_only).map(|head| head.state);
        let mut known: HashSet<StateId> = old_head.into_iter().collect();
        known.extend(base.records_beyond(new, pages)?.iter().map(|record| record.state));
        let records = new.records_beyond(base, pages)?;
        let head = new.head.iter().filter(|_| new.head != base.head).map(|head| head.state);
        let mut states: Vec<_> = records.iter().map(|record| record.state).chain(head).collect();
        states.retain(|&id| known.insert(id));
        states.extend(state.map(|it| it.id).filter(|id| base.extra.text_only.contains(id)));
        let still_named = new.naming(&new.extra.text_only, pages)?;
        new.extra
            .text_only
            .retain(|id| !states.contains(id) && still_named.iter().any(|it| it.state == *id));

        let trusted =
            old_head.map(|id| self.objects_known_of(&scope, id)).transpose()?.unwrap_or_default();
        let mut upload =
            Upload { replica: self, conversation, trusted, sent: HashSet::new(), bytes: 0 };
        // After a long upload the exemption from collection has lapsed, and a quick second pass renews it.
        for _ in 0..3 {
            let since = self.observe(self.timing.window / 4)?.at;
            for &id in &states {
                upload.state(id, state.filter(|state| state.id == id), &records, new)?;
            }
            upload.owner(new.origin.filter(|_| new.origin != base.origin))?;
            let mut paged = new.clone();
            upload.pages(&mut paged, base)?;
            if base.is_empty() {
                self.exempt_from_gc(&[ledger_path(conversation)])?;
            }
            if since.elapsed() < self.timing.window {
                let stamp = stamp();
                paged.sharing.advance(stamp);
                (paged.extra.unsent, paged.extra.unsent_after) = Default::default();
                *new = if paged.is_empty() { Ledger::new(conversation.id.clone()) } else { paged };
                let kept = Some(&*new).filter(|new| !new.is_empty());
                return Ok(self
                    .swap(conversation, tag.as_ref(), kept, stamp)?
                    .then_some(upload.bytes));
            }
        }
        Err(ErrorKind::Unavailable.because("the bucket is too slow for this write; try again"))
    }

    /// The objects of a state, as far as this replica knows them without reading anything.
    fn objects_known_of(&self, scope: &Scope, id: StateId) -> Result<HashSet<Key>> {
        let key = scope.state(id);
        let mut objects: HashSet<_> =
            self.disk().index().files(key)?.into_iter().flat_map(|it| it.1.concat()).collect();
        objects.extend(self.disk().in_use().get(key).iter().flat_map(|it| it.piece_keys()));
        Ok(objects)
    }
}

impl Upload<'_> {
    fn objects(&mut self, mut objects: Vec<Object>) -> Result<()> {
        objects.retain(|(header, _)| !self.trusted.contains(&header.key));
        self.bytes += self.replica.upload(&objects, &mut self.sent)?;
        Ok(())
    }

    /// Sends as much of a state as is left, and makes `ledger` say so. A save must be whole.
    fn state(
        &mut self,
        id: StateId,
        given: Option<&PinnedState>,
        records: &[Record],
        ledger: &mut Ledger,
    ) -> Result<()> {
        let (replica, scope) = (self.replica, self.conversation.scope);
        let records: Vec<_> = records.iter().filter(|it| it.state == id).collect();
        let needed = given.is_some() || records.iter().any(|it| it.saved);
        let state = given.cloned().map_or_else(|| replica.named(scope, id, false), Ok);
        if self.conversation.id.is_hidden() {
            self.owner(state.as_ref().ok().and_then(PinnedState::owner_key))?;
        }
        match state
            .clone()
            .and_then(|it| self.objects(objects_of(&it)).map(|()| !it.is_text_only()))
        {
            Ok(true) => return Ok(()),
            Err(error) if needed || error.kind != ErrorKind::Corrupt => return Err(error),
            _ => {}
        }
        let Ok(state) = state else {
            ledger.head.take_if(|head| head.state == id);
            let pages = &|key| replica.conversations.page(key);
            return records.iter().try_for_each(|record| ledger.remove(&record.selector, pages));
        };
        ledger.head.iter_mut().for_each(|head| head.text_only |= head.state == id);
        ledger.extra.text_only.extend(records.first().map(|_| id));
        self.objects(objects_of(&state.text_only()))
    }

    /// Lets `owner` find this ledger among its relatives.
    fn owner(&self, owner: Option<Key>) -> Result<()> {
        let (replica, Conversation { id, key, .. }) = (self.replica, self.conversation);
        let Some(owner) = owner.filter(|owner| owner != key) else { return Ok(()) };
        let kind = if id.is_hidden() { Relative::Dependant } else { Relative::Fork };
        let path = format!("{}{key}", relatives_of(owner, kind));
        replica.exempt_from_gc(std::slice::from_ref(&path))?;
        replica
            .client
            .call(|bucket| bucket.put(&path, preamble().to_vec(), Condition::Always))
            .map(drop)
    }

    fn pages(&mut self, ledger: &mut Ledger, base: &Ledger) -> Result<()> {
        let scope = self.conversation.scope;
        let (fresh, shared) =
            (ledger.page_out(&scope), base.stored_pages().collect::<HashSet<_>>());
        let page = |key| {
            let bytes = fresh.iter().find(|it| it.0 == key).map(|it| Arc::new(it.1.clone()));
            (Header { kind: Kind::Page, tenant: scope.tenant, key }, bytes)
        };
        self.objects(ledger.stored_pages().filter(|key| !shared.contains(key)).map(page).collect())
    }
}
