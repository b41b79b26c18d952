//! Ledgers in the bucket. The bucket's version always wins, with one exception: turns that
//! finished while it was away are sent later, if nobody else has written since.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Replica;
use super::bucket::{Condition, Entry, Tag};
use super::client::{CONNECTIONS, contended};
use super::objects::{Object, objects_of};
use super::paths::{CONVERSATIONS, key_in, ledger_path};
use crate::domain::{ErrorKind, Result, StateId};
use crate::store::cache::Ancestors;
use crate::store::conversations::{Conversation, Current};
use crate::store::disk::Purpose;
use crate::store::format::{Flaw, HEADER_BYTES, Header, Key, Kind, Ledger, Scope, decode, encode};
use crate::store::source::{Change, Listed, Source};
use crate::store::state::PinnedState;
use crate::sys::{in_parallel, random_bytes};

const TRIES: u32 = 24;
/// A deleted ledger is overwritten with just its stamp, since a removal cannot be conditional.
const TOMBSTONE_BYTES: usize = size_of::<u64>();

pub fn is_tombstone(entry: &Entry) -> bool {
    entry.bytes == (HEADER_BYTES + TOMBSTONE_BYTES) as u64
}

pub fn stamp() -> u64 {
    u64::from_le_bytes(random_bytes())
}

/// A ledger in the bucket, and the version to write over.
#[derive(Default)]
pub struct Fetched {
    /// With its tenant. Absent if it was deleted or never written.
    pub ledger: Option<(Key, Ledger)>,
    pub tag: Option<Tag>,
}

/// What the bucket has under a ledger's name.
enum Stored {
    Ledger(Key, Box<Ledger>),
    Tombstone(u64),
    Flawed(Flaw),
}

/// Waits a random while, longer with each try, so that rivals take turns.
fn back_off(tries: u32) {
    std::thread::sleep(Duration::from_micros(stamp() % (1 + 10_000 * u64::from(tries))));
}

impl Replica {
    fn fetch_stored(&self, path: &str) -> Result<Option<(Stored, Tag)>> {
        let (Some(key), Some((mut file, tag))) =
            (key_in(path), self.client.call(|it| it.get(path))?)
        else {
            return Ok(None);
        };
        let stored = self.disk().vault().open(key, &mut file).and_then(|(header, payload)| {
            Ok(match payload.try_into() {
                Ok(stamp) => Stored::Tombstone(u64::from_le_bytes(stamp)),
                Err(_) => Stored::Ledger(header.tenant, decode(payload)?),
            })
        });
        let stored = stored.inspect_err(|&flaw| self.disk().count_damage(key, flaw));
        Ok(Some((stored.unwrap_or_else(Stored::Flawed), tag)))
    }

    pub(super) fn fetch_ledger(&self, path: &str) -> Result<Fetched> {
        match self.fetch_stored(path)? {
            None => Ok(Fetched::default()),
            Some((Stored::Ledger(tenant, ledger), tag)) => {
                Ok(Fetched { ledger: Some((tenant, *ledger)), tag: Some(tag) })
            }
            Some((Stored::Tombstone(_), tag)) => Ok(Fetched { ledger: None, tag: Some(tag) }),
            Some((Stored::Flawed(flaw), _)) => {
                Err(flaw.about("the conversation's ledger in the bucket"))
            }
        }
    }

    /// Makes the ledger here and the bucket's the same, and gives it with its version.
    pub(super) fn sync(
        &self,
        conversation: &Arc<Conversation>,
        current: &mut Current,
    ) -> Result<(Ledger, Option<Tag>)> {
        let path = ledger_path(conversation);
        for tries in 0..TRIES {
            let Fetched { ledger: theirs, tag } = self.fetch_ledger(&path)?;
            let theirs = theirs.map_or_else(|| Ledger::new(conversation.id.clone()), |it| it.1);
            let mut ours = match self.conversations.load(conversation, current) {
                Err(error) if error.kind == ErrorKind::Corrupt => {
                    Ledger::new(conversation.id.clone())
                }
                other => other?,
            };
            if ours.sharing.stamps.last() != theirs.sharing.stamps.last() {
                if ours.sharing.ahead {
                    tracing::warn!(conversation = %conversation.key, "another replica's turns replace ours");
                }
                self.adopt(conversation, current, &ours, theirs.clone(), None)?;
            } else if ours.sharing.ahead {
                let before = ours.clone();
                match self.publish(conversation, current, (&theirs, tag), &mut ours, None)? {
                    Some(_) => self.adopt(conversation, current, &before, ours, None)?,
                    None => back_off(tries),
                }
                continue;
            }
            self.unsent.lock().remove(&conversation.key);
            return Ok((theirs, tag));
        }
        Err(contended())
    }

    /// Applies a change to the bucket's ledger, again and again until no rival comes between.
    pub(super) fn change_in_bucket(
        &self,
        conversation: &Arc<Conversation>,
        current: &mut Current,
        state: Option<&PinnedState>,
        purpose: Purpose,
        change: Change,
    ) -> Result<u64> {
        for tries in 0..TRIES {
            let (base, tag) = self.sync(conversation, current)?;
            state.map_or(Ok(()), PinnedState::check_alive)?;
            let mut ledger = base.clone();
            if !self.conversations.apply(&mut ledger, purpose, &mut *change)? {
                return Ok(0);
            }
            let over = (&base, tag);
            let Some(bytes) = self.publish(conversation, current, over, &mut ledger, state)? else {
                back_off(tries);
                continue;
            };
            let deletes = ledger.is_empty() || ledger.sharing.deletions != base.sharing.deletions;
            self.adopt(conversation, current, &base, ledger, state)?;
            if deletes {
                self.announce(conversation.key)?;
            }
            return Ok(bytes);
        }
        Err(contended())
    }

    /// Deletes the bucket's ledger, even a damaged one.
    pub(super) fn erase_in_bucket(&self, conversation: &Conversation) -> Result<()> {
        let path = ledger_path(conversation);
        for tries in 0..TRIES {
            match self.fetch_stored(&path)? {
                Some((Stored::Flawed(flaw @ Flaw::Version(_)), _)) => {
                    return Err(flaw.about("the conversation's ledger in the bucket"));
                }
                Some((Stored::Ledger(..) | Stored::Flawed(_), tag))
                    if !self.swap(conversation, Some(&tag), None, stamp())? =>
                {
                    back_off(tries);
                }
                _ => return self.announce(conversation.key),
            }
        }
        Err(contended())
    }

    /// Uploads what `new` names beyond `base`, then replaces `base`. Gives the bytes uploaded, or
    /// nothing if a rival came first. `state` must get there whole; others may have been evicted.
    fn publish(
        &self,
        conversation: &Conversation,
        current: &Current,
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
        let trusted = old_head.map(|id| self.objects_known_of(&scope, id)).transpose()?;

        let (mut sent, mut bytes) = (HashSet::new(), 0);
        let mut upload = |mut objects: Vec<Object>| -> Result<()> {
            objects
                .retain(|(header, _)| trusted.as_ref().is_none_or(|it| !it.contains(&header.key)));
            bytes += self.upload(&objects, &mut sent)?;
            Ok(())
        };
        // After a long upload the exemption from collection has lapsed, and a quick second pass renews it.
        for _ in 0..3 {
            let since = self.observe(self.timing.window / 4)?.at;
            for &id in &states {
                let given = state.filter(|state| state.id == id).cloned();
                let needed = given.is_some() || records.iter().any(|it| it.state == id && it.saved);
                let pinned = given.map_or_else(|| self.named(scope, id, false, current), Ok);
                let whole = pinned
                    .clone()
                    .and_then(|it| upload(objects_of(&it)).map(|()| !it.is_text_only()));
                match whole {
                    Ok(true) => continue,
                    Err(error) if needed || error.kind != ErrorKind::Corrupt => return Err(error),
                    _ => {}
                }
                for record in records.iter().filter(|record| record.state == id) {
                    new.remove(&record.selector, pages)?;
                }
                if let Some(mut head) = new.head.take_if(|head| head.state == id)
                    && let Ok(pinned) = pinned
                {
                    upload(objects_of(&pinned.text_only()))?;
                    head.text_only = true;
                    new.head = Some(head);
                }
            }
            let mut paged = new.clone();
            let fresh = paged.page_out(&scope);
            let page = |key| Header { kind: Kind::Page, tenant: scope.tenant, key };
            let bytes_of =
                |key| fresh.iter().find(|it| it.0 == key).map(|it| Arc::new(it.1.clone()));
            let shared: HashSet<_> = base.stored_pages().collect();
            let own = paged.stored_pages().filter(|key| !shared.contains(key));
            upload(own.map(|key| (page(key), bytes_of(key))).collect())?;
            if base.is_empty() {
                self.exempt_from_gc(&[ledger_path(conversation)])?;
            }
            if since.elapsed() < self.timing.window {
                let stamp = stamp();
                paged.sharing.advance(stamp);
                *new = if paged.is_empty() { Ledger::new(conversation.id.clone()) } else { paged };
                let kept = Some(&*new).filter(|new| !new.is_empty());
                return Ok(self.swap(conversation, tag.as_ref(), kept, stamp)?.then_some(bytes));
            }
        }
        Err(ErrorKind::Unavailable.because("the bucket is too slow for this write; try again"))
    }

    /// The objects of a state, as far as this replica knows them without reading anything.
    fn objects_known_of(&self, scope: &Scope, id: StateId) -> Result<HashSet<Key>> {
        let key = scope.state(id);
        let row = self.disk().index().state(key)?.into_iter();
        let mut objects: HashSet<_> =
            row.flat_map(|row| [row.texts, row.pieces].concat()).collect();
        objects.extend(self.disk().in_use().get(key).iter().flat_map(|it| it.piece_keys()));
        Ok(objects)
    }

    /// The conditional write. An answer can be lost after the write has landed, so anything but a
    /// clear yes is checked against the stamps in the bucket.
    fn swap(
        &self,
        conversation: &Conversation,
        over: Option<&Tag>,
        new: Option<&Ledger>,
        stamp: u64,
    ) -> Result<bool> {
        let (scope, key) = (conversation.scope, conversation.key);
        let payload = new.map_or_else(|| stamp.to_le_bytes().to_vec(), encode);
        let header = Header { kind: Kind::Ledger, tenant: scope.tenant, key };
        let file = self.disk().vault().seal(header, &payload).parts().concat();
        let path = ledger_path(conversation);
        let answer = self.client.call(|bucket| bucket.put(&path, file, Condition::Is(over)));
        let landed = answer == Ok(true)
            || match self.fetch_stored(&path)? {
                Some((Stored::Ledger(_, there), _)) => there.sharing.stamps.contains(&stamp),
                Some((Stored::Tombstone(there), _)) => there == stamp,
                _ => false,
            };
        if landed { Ok(true) } else { answer }
    }

    /// Takes the bucket's ledger as this replica's. Whatever was deleted since `old` goes at once.
    fn adopt(
        &self,
        conversation: &Arc<Conversation>,
        current: &mut Current,
        old: &Ledger,
        new: Ledger,
        state: Option<&PinnedState>,
    ) -> Result<()> {
        let (was, now) = (&old.sharing, &new.sharing);
        let erased = was.birth.is_some() && was.birth != now.birth;
        let deletions =
            if was.birth.is_some() { now.deletions.saturating_sub(was.deletions) } else { 0 };
        if !erased && deletions == 0 {
            return self.conversations.stage(
                conversation,
                current,
                new,
                state.filter(|it| !it.is_deleted()),
            );
        }
        let deleted: Vec<_> = now.deleted.iter().rev().take(deletions as usize).copied().collect();
        let head = |of: &Ledger| of.head.as_ref().map(|head| head.state);
        if erased || head(old) != head(&new) && head(old).is_some_and(|id| deleted.contains(&id)) {
            conversation.note_head_deleted();
        }
        let mut states = self
            .disk()
            .with_ballast(|| {
                self.conversations.replace(
                    conversation,
                    current,
                    new.clone(),
                    None,
                    Purpose::Delete,
                )
            })?
            .unnamed;
        states.extend(deleted.into_iter().map(|id| conversation.scope.state(id)));
        if erased {
            states.extend(self.cache().owned_by(conversation.key)?);
        }
        self.cache().scrub(states, if erased { Ancestors::Go } else { Ancestors::Stay })
    }

    /// A tenant's ledgers after the key `after`, in the order of their keys.
    pub(super) fn list_bucket(
        &self,
        tenant: Key,
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<Listed>> {
        let start = format!("{CONVERSATIONS}/{tenant}-");
        let mut paths = Vec::new();
        self.client.each_page(CONVERSATIONS, format!("{start}{}", hex::encode(after)), |page| {
            let within = page.last().is_some_and(|last| last.path.starts_with(&start));
            let own =
                page.into_iter().filter(|it| it.path.starts_with(&start) && !is_tombstone(it));
            paths.extend(own.filter_map(|entry| Some((key_in(&entry.path)?, entry.path))));
            Ok(within && paths.len() < limit)
        })?;
        paths.truncate(limit);
        let found = Mutex::new(
            paths
                .iter()
                .map(|(key, _)| Listed { position: key.0.to_vec(), ledger: None })
                .collect::<Vec<_>>(),
        );
        in_parallel(CONNECTIONS, paths.len(), |at| -> Result<()> {
            if let Some((Stored::Ledger(_, ledger), _)) = self.fetch_stored(&paths[at].1)? {
                found.lock()[at].ledger = Some(*ledger);
            }
            Ok(())
        })?;
        Ok(found.into_inner())
    }
}
