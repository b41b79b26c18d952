//! Ledgers in the bucket. The bucket's version always wins, with one exception: turns that
//! finished while it was away are sent later, if nobody else has written since.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::objects::{Object, objects_of};
use super::{
    CONNECTIONS, CONVERSATIONS, Condition, Entry, Remote, Tag, contended, key_in, ledger_path,
};
use crate::domain::{ErrorKind, Result, StateId, Timestamp};
use crate::store::conversation::{Conversation, Current, Written};
use crate::store::core::Core;
use crate::store::disk::Purpose;
use crate::store::format::{Flaw, HEADER_BYTES, Header, Key, Kind, Ledger, Scope, decode, encode};
use crate::store::held::PinnedState;
use crate::store::policy::naming::Edit;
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

/// A tenant, and a ledger of its.
type Owned = (Key, Ledger);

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

impl Core {
    fn fetch_stored(&self, remote: &Remote, path: &str) -> Result<Option<(Stored, Tag)>> {
        let (Some(key), Some((mut file, tag))) = (key_in(path), remote.call(|it| it.get(path))?)
        else {
            return Ok(None);
        };
        let stored = self.vault.open(key, &mut file).and_then(|(header, payload)| {
            Ok(match payload.try_into() {
                Ok(stamp) => Stored::Tombstone(u64::from_le_bytes(stamp)),
                Err(_) => Stored::Ledger(header.tenant, decode(payload)?),
            })
        });
        let stored = stored.inspect_err(|&flaw| self.count_damage(key, flaw));
        Ok(Some((stored.unwrap_or_else(Stored::Flawed), tag)))
    }

    /// A ledger with its tenant, unless it is absent or deleted, and the version to write over.
    pub(super) fn fetch_ledger(
        &self,
        remote: &Remote,
        path: &str,
    ) -> Result<(Option<Owned>, Option<Tag>)> {
        match self.fetch_stored(remote, path)? {
            None => Ok((None, None)),
            Some((Stored::Ledger(tenant, ledger), tag)) => Ok((Some((tenant, *ledger)), Some(tag))),
            Some((Stored::Tombstone(_), tag)) => Ok((None, Some(tag))),
            Some((Stored::Flawed(flaw), _)) => {
                Err(flaw.about("the conversation's ledger in the bucket"))
            }
        }
    }

    /// Makes the ledger here and the bucket's the same, and gives it with its version.
    pub fn sync(
        &self,
        remote: &Remote,
        conversation: &Arc<Conversation>,
        current: &mut Current,
    ) -> Result<(Ledger, Option<Tag>)> {
        let path = ledger_path(&conversation.scope, &conversation.id);
        for tries in 0..TRIES {
            let (theirs, tag) = self.fetch_ledger(remote, &path)?;
            let theirs = theirs.map_or_else(|| Ledger::new(conversation.id.clone()), |it| it.1);
            let mut ours = match self.load(conversation, current) {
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
                match self.publish(
                    remote,
                    conversation,
                    current,
                    (&theirs, tag),
                    &mut ours,
                    None,
                )? {
                    Some(_) => self.adopt(conversation, current, &before, ours, None)?,
                    None => back_off(tries),
                }
                continue;
            }
            remote.watch.sent(conversation.key);
            return Ok((theirs, tag));
        }
        Err(contended())
    }

    /// Applies a change to the bucket's ledger, again and again until no rival comes between.
    pub fn change_shared<T>(
        &self,
        remote: &Remote,
        (conversation, current): (&Arc<Conversation>, &mut Current),
        state: Option<&PinnedState>,
        purpose: Purpose,
        change: &mut dyn FnMut(&mut Edit) -> Result<T>,
    ) -> Result<Written<T>> {
        for tries in 0..TRIES {
            let (base, tag) = self.sync(remote, conversation, current)?;
            state.map_or(Ok(()), PinnedState::check_alive)?;
            let mut ledger = base.clone();
            let outcome = self.edit(&mut ledger, &mut *change)?;
            if ledger == base {
                return Ok(Written { outcome, bytes: 0 });
            }
            if purpose != Purpose::Delete {
                ledger.updated = Timestamp::now();
            }
            let over = (&base, tag);
            let Some(bytes) =
                self.publish(remote, conversation, current, over, &mut ledger, state)?
            else {
                back_off(tries);
                continue;
            };
            let deletes = ledger.is_empty() || ledger.sharing.deletions != base.sharing.deletions;
            self.adopt(conversation, current, &base, ledger, state)?;
            if deletes {
                remote.announce(conversation.key)?;
            }
            return Ok(Written { outcome, bytes });
        }
        Err(contended())
    }

    /// Deletes the bucket's ledger, even a damaged one.
    pub fn erase_shared(&self, remote: &Remote, conversation: &Conversation) -> Result<()> {
        let path = ledger_path(&conversation.scope, &conversation.id);
        for tries in 0..TRIES {
            match self.fetch_stored(remote, &path)? {
                Some((Stored::Flawed(flaw @ Flaw::Version(_)), _)) => {
                    return Err(flaw.about("the conversation's ledger in the bucket"));
                }
                Some((Stored::Ledger(..) | Stored::Flawed(_), tag))
                    if !self.swap(remote, conversation, Some(&tag), None, stamp())? =>
                {
                    back_off(tries);
                }
                _ => return remote.announce(conversation.key),
            }
        }
        Err(contended())
    }

    /// Uploads what `new` names beyond `base`, then replaces `base`. Gives the bytes uploaded, or
    /// nothing if a rival came first. `state` must get there whole; others may have been evicted.
    fn publish(
        &self,
        remote: &Remote,
        conversation: &Conversation,
        current: &Current,
        (base, tag): (&Ledger, Option<Tag>),
        new: &mut Ledger,
        state: Option<&PinnedState>,
    ) -> Result<Option<u64>> {
        let (scope, pages) = (conversation.scope, &|key| self.page(key));
        let old_head = base.head.as_ref().filter(|head| !head.hollow).map(|head| head.state);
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
            bytes += self.upload(remote, &objects, &mut sent)?;
            Ok(())
        };
        // After a long upload the collector's leave has lapsed, and a quick second pass renews it.
        for _ in 0..3 {
            let since = remote.sight(&self.vault, remote.timing.window / 4)?.at;
            for &id in &states {
                let given = state.filter(|state| state.id == id).cloned();
                let needed = given.is_some() || records.iter().any(|it| it.state == id && it.saved);
                let held = given.map_or_else(|| self.named(&scope, id, false, current), Ok);
                let whole = held
                    .clone()
                    .and_then(|it| upload(objects_of(&it)).map(|()| !it.is_text_only()));
                match whole {
                    Ok(true) => continue,
                    Err(error) if needed || error.kind != ErrorKind::Corrupt => return Err(error),
                    _ => {}
                }
                for record in records.iter().filter(|record| record.state == id) {
                    new.remove(&record.slot, pages)?;
                }
                if let Some(mut head) = new.head.take_if(|head| head.state == id)
                    && let Ok(held) = held
                {
                    upload(objects_of(&held.text_only(&self.locks)))?;
                    head.hollow = true;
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
                remote.pardon(&self.vault, &[ledger_path(&scope, &conversation.id)])?;
            }
            if since.elapsed() < remote.timing.window {
                let stamp = stamp();
                paged.sharing.advance(stamp);
                *new = if paged.is_empty() { Ledger::new(conversation.id.clone()) } else { paged };
                let kept = Some(&*new).filter(|new| !new.is_empty());
                return Ok(self
                    .swap(remote, conversation, tag.as_ref(), kept, stamp)?
                    .then_some(bytes));
            }
        }
        Err(ErrorKind::Unavailable.because("the bucket is too slow for this write; try again"))
    }

    /// The objects of a state, as far as this replica knows them without reading anything.
    fn objects_known_of(&self, scope: &Scope, id: StateId) -> Result<HashSet<Key>> {
        let key = scope.state(id);
        let row = self.index.state(key)?.into_iter();
        let mut objects: HashSet<_> =
            row.flat_map(|row| [row.texts, row.pieces].concat()).collect();
        if let Some(held) = self.waiting.live(key) {
            objects.extend(held.pieces().map(|piece| scope.piece(piece.id)));
        }
        Ok(objects)
    }

    /// The conditional write. An answer can be lost after the write has landed, so anything but a
    /// clear yes is checked against the stamps in the bucket.
    fn swap(
        &self,
        remote: &Remote,
        conversation: &Conversation,
        over: Option<&Tag>,
        new: Option<&Ledger>,
        stamp: u64,
    ) -> Result<bool> {
        let (scope, key) = (conversation.scope, conversation.key);
        let payload = new.map_or_else(|| stamp.to_le_bytes().to_vec(), encode);
        let header = Header { kind: Kind::Ledger, tenant: scope.tenant, key };
        let file = self.vault.seal(header, &payload).parts().concat();
        let path = ledger_path(&scope, &conversation.id);
        let answer = remote.call(|bucket| bucket.put(&path, file, Condition::Is(over)));
        let landed = answer == Ok(true)
            || match self.fetch_stored(remote, &path)? {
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
            return self.stage(
                conversation,
                current,
                new,
                state.filter(|it| it.check_alive().is_ok()),
            );
        }
        let deleted: Vec<_> = now.deleted.iter().rev().take(deletions as usize).copied().collect();
        let head = |of: &Ledger| of.head.as_ref().map(|head| head.state);
        if erased || head(old) != head(&new) && head(old).is_some_and(|id| deleted.contains(&id)) {
            conversation.void_turns();
        }
        let mut states =
            self.with_ballast(|| self.overwrite(conversation, current, new.clone()))?;
        states.extend(deleted.into_iter().map(|id| conversation.scope.state(id)));
        if erased {
            states.extend(self.owned_by(conversation.key)?);
        }
        self.wipe(states, erased)
    }

    /// A tenant's ledgers after the key `after`, in the order of their keys.
    pub fn list_shared(
        &self,
        remote: &Remote,
        tenant: Key,
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Option<Ledger>)>> {
        let start = format!("{CONVERSATIONS}/{tenant}-");
        let mut paths = Vec::new();
        remote.each_page(CONVERSATIONS, format!("{start}{}", hex::encode(after)), |page| {
            let within = page.last().is_some_and(|last| last.path.starts_with(&start));
            let own =
                page.into_iter().filter(|it| it.path.starts_with(&start) && !is_tombstone(it));
            paths.extend(own.filter_map(|entry| Some((key_in(&entry.path)?, entry.path))));
            Ok(within && paths.len() < limit)
        })?;
        paths.truncate(limit);
        let found =
            Mutex::new(paths.iter().map(|(key, _)| (key.0.to_vec(), None)).collect::<Vec<_>>());
        in_parallel(CONNECTIONS, paths.len(), |at| -> Result<()> {
            if let Some((Stored::Ledger(_, ledger), _)) = self.fetch_stored(remote, &paths[at].1)? {
                found.lock()[at].1 = Some(*ledger);
            }
            Ok(())
        })?;
        Ok(found.into_inner())
    }
}
