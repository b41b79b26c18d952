//! Ledgers in the bucket. Each changes only by a conditional write, and this disk's copy follows.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Replica;
use super::bucket::{Condition, Entry, Tag};
use super::client::{CONNECTIONS, contended};

use super::paths::{CONVERSATIONS, OWNERS, RESPONSES, key_in, ledger_path, relatives_of};
use crate::domain::{ErrorKind, Result};
use crate::store::cache::Ancestors;
use crate::store::conversations::{Conversation, Current, Relative};
use crate::store::disk::Purpose;
use crate::store::format::{Flaw, HEADER_BYTES, Header, Key, Kind, Ledger, decode};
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
            let ours = match self.conversations.load(conversation, current) {
                Err(error) if error.kind == ErrorKind::Corrupt => {
                    Ledger::new(conversation.id.clone())
                }
                other => other?,
            };
            let is_stale = ours.sharing.stamps.last() != theirs.sharing.stamps.last();
            let mut new = match (ours.sharing.ahead, is_stale) {
                (false, false) => return Ok((theirs, tag)),
                (false, true) => theirs.clone(),
                (true, false) => ours.clone(),
                (true, true) => self.merge(conversation.scope, &ours, &theirs)?,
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

    /// The conditional write. An answer can be lost after the write has landed, so anything but a
    /// clear yes is checked against the stamps in the bucket.
    pub(super) fn swap(
        &self,
        conversation: &Conversation,
        over: Option<&Tag>,
        new: Option<&Ledger>,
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
        let (was, now) = (&old.sharing, &new.sharing);
        let erased = was.birth.is_some() && was.birth != now.birth;
        let deletions =
            if was.birth.is_some() { now.deletions.saturating_sub(was.deletions) } else { 0 };
        if !erased && deletions == 0 {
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
                Err(_) if was.ahead => self.conversations.write_or_hold(conversation, current, new),
                Err(_) => current.hold(new),
                Ok(_) => {}
            }
            text.into_iter().for_each(|text| self.cache().schedule(text.key()));
            return Ok(());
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
                let relative =
                    self.fetch_ledger(&format!("{folder}/{}-{key}", scope.tenant))?.ledger;
                // Its name may have been taken by a stranger since.
                let relative = relative.filter(|(_, it)| {
                    it.origin.map_or(kind != Relative::Fork, |it| it == conversation.key)
                });
                found.extend(
                    relative.map(|(_, it)| self.conversations.get(scope, &it.conversation)),
                );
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
