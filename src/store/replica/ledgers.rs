//! Ledgers in the bucket. Each changes only by a conditional write, and this disk's copy follows.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Replica;
use super::bucket::{Condition, Entry, Tag};
use super::client::{CONNECTIONS, contended};
use super::notices::Gone;
use super::paths::{CONVERSATIONS, OWNERS, RESPONSES, key_in, ledger_path, relatives_of};
use crate::domain::{ErrorKind, Result};
use crate::store::cache::Ancestors;
use crate::store::conversations::{Change, Conversation, Current, Delete, Relative};
use crate::store::disk::Purpose;
use crate::store::format::{Flaw, HEADER_BYTES, Header, Key, Kind, StoredLedger};
use crate::store::ledger::Ledger;
use crate::store::source::{Listed, Recency, Source};
use crate::store::state::PinnedState;
use crate::sys::{in_parallel, random_bytes};

const IN_BUCKET: &str = "the conversation's ledger in the bucket";
const TRIES: u32 = 24;
/// A deleted ledger is overwritten with just its stamp, since a removal cannot be conditional.
const TOMBSTONE_BYTES: usize = size_of::<u64>();

pub fn is_tombstone(entry: &Entry) -> bool {
    entry.bytes == (HEADER_BYTES + TOMBSTONE_BYTES) as u64
}

pub fn stamp() -> u64 {
    u64::from_le_bytes(random_bytes())
}

/// What the bucket has under a ledger's name.
enum Stored {
    Ledger(Key, Box<StoredLedger>),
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
        let stored = if file.len() == HEADER_BYTES + TOMBSTONE_BYTES {
            let opened = self.disk().vault().open(key, &mut file);
            let stamp = |payload: &[u8]| u64::from_le_bytes(std::array::from_fn(|i| payload[i]));
            opened.map(|(_, payload)| Stored::Tombstone(stamp(payload)))
        } else {
            let read = |key| self.conversations.read_text(key);
            let opened = self.disk().open_ledger_with(key, &mut file, &read)?;
            opened.map(|found| Stored::Ledger(found.tenant, found.ledger.into()))
        };
        let stored = stored.inspect_err(|&flaw| self.disk().count_damage(key, flaw));
        Ok(Some((stored.unwrap_or_else(Stored::Flawed), tag)))
    }

    /// A ledger with its tenant and version, unless it was deleted or never written.
    pub(super) fn fetch_root(&self, path: &str) -> Result<Option<(Key, StoredLedger, Tag)>> {
        match self.fetch_stored(path)? {
            Some((Stored::Ledger(tenant, ledger), tag)) => Ok(Some((tenant, *ledger, tag))),
            Some((Stored::Flawed(flaw), _)) => Err(flaw.about(IN_BUCKET)),
            Some((Stored::Tombstone(_), _)) | None => Ok(None),
        }
    }

    /// The bucket's ledger, and the version to write over.
    fn fetch_ledger(&self, conversation: &Conversation) -> Result<(Ledger, Option<Tag>)> {
        let empty = Ledger::new(conversation.owner.clone());
        match self.fetch_stored(&ledger_path(conversation))? {
            None => Ok((empty, None)),
            Some((Stored::Tombstone(_), tag)) => Ok((empty, Some(tag))),
            Some((Stored::Ledger(_, it), tag)) => Ok((self.conversations.unfold(*it)?, Some(tag))),
            Some((Stored::Flawed(flaw), _)) => Err(flaw.about(IN_BUCKET)),
        }
    }

    /// Makes the ledger here and the bucket's the same, and gives it with its version.
    pub(super) fn sync(
        &self,
        conversation: &Arc<Conversation>,
        current: &mut Current,
    ) -> Result<(Ledger, Option<Tag>)> {
        for tries in 0..TRIES {
            let (theirs, tag) = self.fetch_ledger(conversation)?;
            let ours = match self.conversations.load(conversation, current) {
                Err(error) if error.kind == ErrorKind::Corrupt => {
                    Ledger::new(conversation.owner.clone())
                }
                other => other?,
            };
            if ours == theirs {
                return Ok((theirs, tag));
            }
            let mut new = match ours.sharing.is_ahead {
                true => self.merge(conversation, &ours, &theirs)?,
                false => theirs.clone(),
            };
            if new == theirs {
                self.adopt(conversation, current, &ours, new, None)?;
                return Ok((theirs, tag));
            }
            match self.publish(conversation, (&theirs, tag), &mut new, None)? {
                Some(_) => self.adopt(conversation, current, &ours, new, None)?,
                None => back_off(tries),
            }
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
            let Some(bytes) = self.publish(conversation, over, &mut ledger, state)? else {
                back_off(tries);
                continue;
            };
            let gone = match ledger.is_empty() {
                true => Some(Gone::Owner),
                false => (ledger.sharing.deletions != base.sharing.deletions).then_some(Gone::Part),
            };
            self.adopt(conversation, current, &base, ledger, state)?;
            if let Some(gone) = gone {
                self.announce(gone, conversation.key)?;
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
                    return Err(flaw.about(IN_BUCKET));
                }
                Some((Stored::Ledger(..) | Stored::Flawed(_), tag))
                    if !self.swap(conversation, Some(&tag), None, stamp())? =>
                {
                    back_off(tries);
                }
                _ => return self.announce(Gone::Owner, conversation.key),
            }
        }
        Err(contended())
    }

    /// The conditional write. An answer can be lost after the write has landed, so anything but a
    /// clear yes is checked against the stamps in the bucket.
    pub(super) fn swap(
        &self,
        conversation: &Conversation,
        over: Option<&Tag>,
        new: Option<&StoredLedger>,
        stamp: u64,
    ) -> Result<bool> {
        let (scope, key) = (conversation.scope, conversation.key);
        let (vault, header) =
            (self.disk().vault(), Header { kind: Kind::Ledger, tenant: scope.tenant, key });
        let tombstone = || vault.seal(header, &stamp.to_le_bytes()).parts().concat();
        let file = new.map_or_else(tombstone, |new| vault.seal_ledger(&scope, new));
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
        let is_erased = old.sharing.birth.is_some() && old.sharing.birth != new.sharing.birth;
        let has_lost_unsent = old.sharing.unsent.iter().any(|it| new.tree.get(it.turn).is_none());
        let has_deletions =
            old.sharing.birth.is_some() && old.sharing.deletions != new.sharing.deletions;
        if !is_erased && !has_lost_unsent && !has_deletions {
            let text = state.filter(|it| !it.is_deleted()).map(PinnedState::text_only);
            let copied = self.conversations.replace(
                conversation,
                current,
                new.clone(),
                text.as_ref(),
                Purpose::Turn,
            );
            // The bucket has the change, so a disk that refuses the copy fails nothing.
            match copied {
                Err(_) if old.sharing.is_ahead => {
                    self.conversations.write_or_hold(conversation, current, new)
                }
                Err(_) => current.hold(new),
                Ok(_) => {}
            }
            text.into_iter().for_each(|text| self.cache().schedule(text.key()));
            return Ok(());
        }
        conversation.note(if is_erased { Delete::Elsewhere } else { Delete::Partial });
        let replace = || {
            self.conversations.replace(conversation, current, new.clone(), None, Purpose::Delete)
        };
        let mut states = self.disk().with_ballast(replace)?.unnamed;
        states.extend(self.cache().owned_by(conversation.key)?);
        <dyn Source>::scrub(self, states, if is_erased { Ancestors::Go } else { Ancestors::Stay })
    }

    pub(super) fn relatives_in_bucket(
        &self,
        conversation: &Conversation,
        kind: Relative,
    ) -> Result<Vec<Arc<Conversation>>> {
        let (scope, start, mut found) =
            (conversation.scope, relatives_of(conversation.key, kind), Vec::new());
        let folder = if kind == Relative::Fork { CONVERSATIONS } else { RESPONSES };
        self.client.each_page(OWNERS, start.clone(), |page| {
            for key in page.iter().filter_map(|it| it.path.strip_prefix(&start)) {
                let relative = self.fetch_root(&format!("{folder}/{}-{key}", scope.tenant))?;
                // Its name may have been taken by a stranger since.
                let relative = relative.map(|(_, ledger, _)| ledger).filter(|ledger| {
                    ledger.origin.map_or(kind != Relative::Fork, |(key, _)| key == conversation.key)
                });
                found.extend(relative.map(|ledger| self.conversations.get(scope, &ledger.owner.0)));
            }
            Ok(page.last().is_some_and(|last| last.path.starts_with(&start)))
        })?;
        Ok(found)
    }

    /// A tenant's ledgers after the key `after`, in the order of their keys.
    pub(super) fn list_bucket(
        &self,
        tenant: Key,
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<Listed>> {
        let entries = self.ledger_entries(tenant, after, limit)?;
        let place = |(recency, path): (Recency, String)| (recency.key.0.to_vec(), path);
        self.fetch_listed(entries.into_iter().take(limit).map(place).collect())
    }

    /// A bucket lists only by name, so this goes through all the names and fetches `limit` ledgers.
    pub(super) fn list_latest_in_bucket(
        &self,
        tenant: Key,
        before: Recency,
        limit: usize,
    ) -> Result<Vec<Listed>> {
        let mut entries = self.ledger_entries(tenant, &[], usize::MAX)?;
        entries.retain(|(recency, _)| *recency < before);
        entries.sort_unstable_by_key(|(recency, _)| Reverse(*recency));
        let place = |(recency, path): (Recency, String)| (recency.position(), path);
        self.fetch_listed(entries.into_iter().take(limit).map(place).collect())
    }

    /// The paths of a tenant's ledgers after the key `after`: `enough` or more, if it has as many.
    fn ledger_entries(
        &self,
        tenant: Key,
        after: &[u8],
        enough: usize,
    ) -> Result<Vec<(Recency, String)>> {
        let start = format!("{CONVERSATIONS}/{tenant}-");
        let mut entries = Vec::new();
        self.client.each_page(CONVERSATIONS, format!("{start}{}", hex::encode(after)), |page| {
            let within = page.last().is_some_and(|last| last.path.starts_with(&start));
            let own =
                page.into_iter().filter(|it| it.path.starts_with(&start) && !is_tombstone(it));
            entries.extend(own.filter_map(|Entry { path, written, .. }| {
                Some((Recency { written, key: key_in(&path)? }, path))
            }));
            Ok(within && entries.len() < enough)
        })?;
        Ok(entries)
    }

    /// Each of `places` is a position in a listing, and a ledger's path.
    fn fetch_listed(&self, places: Vec<(Vec<u8>, String)>) -> Result<Vec<Listed>> {
        let (unread, paths): (Vec<_>, Vec<_>) = places
            .into_iter()
            .map(|(position, path)| (Listed { position, ledger: None }, path))
            .unzip();
        let found = Mutex::new(unread);
        in_parallel(CONNECTIONS, paths.len(), |at| -> Result<()> {
            if let Some((Stored::Ledger(_, ledger), _)) = self.fetch_stored(&paths[at])? {
                found.lock()[at].ledger = Some(*ledger);
            }
            Ok(())
        })?;
        Ok(found.into_inner())
    }
}
