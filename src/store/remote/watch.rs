//! How replicas hear of deletes, and catch up after an outage. A notice is only a hint to look at
//! a ledger again, so acting on one twice, or late, does no harm.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Condition, Remote, key_in};
use crate::domain::{ErrorKind, Result, Timestamp};
use crate::store::conversation::Conversation;
use crate::store::core::Core;
use crate::store::disk::Area;
use crate::store::format::{Key, Ledger, preamble};

const NOTICES: &str = "notices";
/// How far apart the replicas' clocks may be before a notice is missed.
const SKEW: Duration = Duration::from_secs(300);
const NOTICE_LIFE: Duration = Duration::from_secs(24 * 3600);
/// Beyond this, unsent turns wait for their conversation's next use or the next review.
const MAX_UNSENT: usize = 1024;

#[derive(Default)]
pub struct Watch {
    /// When notices were last read to the end, and those that are recent enough to come again.
    heard: Mutex<(Option<Timestamp>, BTreeSet<String>)>,
    unsent: Mutex<HashMap<Key, Arc<Conversation>>>,
}

impl Watch {
    pub fn sent(&self, conversation: Key) {
        self.unsent.lock().remove(&conversation);
    }
}

fn notices_from(time: Timestamp) -> String {
    format!("{NOTICES}/{:020}", time.0.max(0))
}

impl Remote {
    pub fn send_later(&self, conversation: &Arc<Conversation>) {
        let mut unsent = self.watch.unsent.lock();
        if unsent.len() < MAX_UNSENT {
            unsent.insert(conversation.key, conversation.clone());
        }
    }

    /// Tells every replica that something of this conversation was deleted.
    pub(super) fn announce(&self, conversation: Key) -> Result<()> {
        self.wants_collection.store(true, Relaxed);
        let path = format!("{}-{conversation}", notices_from(Timestamp::now()));
        self.watch.heard.lock().1.insert(path.clone());
        self.call(|bucket| bucket.put(&path, preamble().to_vec(), Condition::Always)).map(drop)
    }

    pub(super) fn drop_old_notices(&self, now: Timestamp) -> Result<()> {
        let oldest = notices_from(now.before(NOTICE_LIFE));
        self.each_page(NOTICES, String::new(), |page| {
            let old: Vec<_> =
                page.into_iter().map(|it| it.path).filter(|it| *it < oldest).collect();
            Ok(!old.is_empty() && self.call(|bucket| bucket.delete(&old)).map(|()| true)?)
        })
    }
}

impl Core {
    /// Acts on new notices, and sends the turns that finished during an outage.
    pub fn poll(&self, remote: &Remote) -> Result<()> {
        remote.sight(&self.vault, Duration::ZERO)?;
        let (now, watch) = (Timestamp::now(), &remote.watch);
        let from = notices_from(watch.heard.lock().0.get_or_insert(now).before(SKEW));
        let mut outcome = Ok(());
        remote.each_page(NOTICES, from.clone(), |page| {
            for entry in page {
                let is_new = !watch.heard.lock().1.contains(&entry.path);
                if let Some(key) = key_in(&entry.path).filter(|_| is_new) {
                    match self.enter().and_then(|_open| self.look_again(key)) {
                        Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                        other => outcome = other.and(outcome.clone()),
                    }
                    watch.heard.lock().1.insert(entry.path);
                }
            }
            Ok(!self.chores.is_stopped())
        })?;
        let mut heard = watch.heard.lock();
        *heard = (Some(now), heard.1.split_off(&from));
        drop(heard);
        outcome.and(self.enter().and_then(|_open| self.send_unsent(remote)))
    }

    pub fn send_unsent(&self, remote: &Remote) -> Result<()> {
        let unsent: Vec<_> = remote.watch.unsent.lock().values().cloned().collect();
        let mut outcome = Ok(());
        for conversation in unsent {
            match self.refresh(&conversation) {
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                other => outcome = outcome.and(other),
            }
        }
        outcome
    }

    fn look_again(&self, key: Key) -> Result<()> {
        let stored = || {
            let found = self.read_ledger(key)?;
            let open = |(tenant, ledger): (Key, Ledger)| {
                self.conversations.get(self.vault.scope_of(tenant), &ledger.conversation)
            };
            Ok(found.map(open))
        };
        match self.conversations.find(key).map_or_else(stored, |open| Ok(Some(open)))? {
            Some(conversation) => self.refresh(&conversation),
            None => match self.owned_by(key)? {
                states if states.is_empty() => Ok(()),
                states => self.wipe(states, true),
            },
        }
    }

    /// Compares every ledger on this disk with the bucket, since notices may have been missed, and
    /// drops the copies of conversations that have gone cold.
    pub fn review(&self, now: Timestamp) -> Result<()> {
        for key in self.folder.keys(Area::Ledgers)? {
            if self.chores.is_stopped() {
                break;
            }
            let (key, _open) = (key?, self.enter()?);
            let cold = now.before(self.config.cold_retention);
            match self.look_again(key).and_then(|()| self.forget_if_idle(key, cold)) {
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                Err(error) => {
                    tracing::warn!(%error, conversation = %key, "a ledger cannot be compared")
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }
}
