//! How replicas hear of deletes, and catch up after an outage. A notice is only a hint to look at
//! a ledger again, so acting on one twice, or late, does no harm.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Replica;
use super::bucket::Condition;
use super::paths::key_in;
use crate::domain::{ErrorKind, Result, Timestamp};
use crate::store::cache::Ancestors;
use crate::store::disk::Purpose;
use crate::store::format::{Key, Ledger, preamble};
use crate::store::locks::Signal;
use crate::store::source::Source;

const NOTICES: &str = "notices";
/// How far apart the replicas' clocks may be before a notice is missed.
const SKEW: Duration = Duration::from_secs(300);
const NOTICE_LIFE: Duration = Duration::from_secs(24 * 3600);

fn notices_from(time: Timestamp) -> String {
    format!("{NOTICES}/{:020}", time.0.max(0))
}

impl Replica {
    /// Tells every replica that something of this conversation was deleted.
    pub(super) fn announce(&self, conversation: Key) -> Result<()> {
        self.wants_collection.store(true, Relaxed);
        let path = format!("{}-{conversation}", notices_from(self.disk().now()));
        self.heard.lock().1.insert(path.clone());
        self.client
            .call(|bucket| bucket.put(&path, preamble().to_vec(), Condition::Always))
            .map(drop)
    }

    pub(super) fn drop_old_notices(&self, now: Timestamp) -> Result<()> {
        let oldest = notices_from(now.before(NOTICE_LIFE));
        self.client.each_page(NOTICES, String::new(), |page| {
            let old: Vec<_> =
                page.into_iter().map(|it| it.path).filter(|it| *it < oldest).collect();
            Ok(!old.is_empty() && self.client.call(|bucket| bucket.delete(&old)).map(|()| true)?)
        })
    }

    /// Acts on new notices, and sends the turns that finished during an outage.
    pub fn poll(&self, stop: &Signal) -> Result<()> {
        let now = self.disk().now();
        let from = notices_from(self.heard.lock().0.get_or_insert(now).before(SKEW));
        let mut outcome = Ok(());
        self.client.each_page(NOTICES, from.clone(), |page| {
            for entry in page {
                let is_new = !self.heard.lock().1.contains(&entry.path);
                if let Some(key) = key_in(&entry.path).filter(|_| is_new) {
                    match self.disk().enter().and_then(|_open| self.look_again(key)) {
                        Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                        other => outcome = other.and(outcome.clone()),
                    }
                    self.heard.lock().1.insert(entry.path);
                }
            }
            Ok(!stop.is_raised())
        })?;
        let mut heard = self.heard.lock();
        *heard = (Some(now), heard.1.split_off(&from));
        drop(heard);
        outcome.and(self.disk().enter().and_then(|_open| self.send_unsent()))
    }

    fn look_again(&self, key: Key) -> Result<()> {
        match self.conversations.find(key)?.filter(|it| it.id.session().is_none()) {
            Some(conversation) => self.refresh(&conversation),
            None => match self.cache().owned_by(key)? {
                states if states.is_empty() => Ok(()),
                states => self.cache().scrub(states, Ancestors::Go),
            },
        }
    }

    /// Compares every ledger on this disk with the bucket, since notices may have been missed, and
    /// drops the copies of conversations that have gone cold.
    pub fn review(&self, stop: &Signal) -> Result<()> {
        for key in self.disk().ledger_keys()?.take_while(|_| !stop.is_raised()) {
            let (key, _open) = (key?, self.disk().enter()?);

            match self.look_again(key).and_then(|()| self.forget_if_cold(key)) {
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                Err(error) => {
                    tracing::warn!(%error, conversation = %key, "a ledger cannot be compared")
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// Drops this disk's copy of a ledger that has not changed for long.
    fn forget_if_cold(&self, key: Key) -> Result<()> {
        let Some(conversation) = self.conversations.find(key)? else { return Ok(()) };
        let mut current = conversation.lock()?;
        let ledger = self.conversations.load(&conversation, &mut current)?;
        let is_cold = ledger.updated.after(self.config.cold_retention) < self.disk().now();
        if is_cold && !ledger.sharing.ahead && Arc::strong_count(&conversation) == 1 {
            let empty = Ledger::new(ledger.conversation);
            self.conversations.replace(
                &conversation,
                &mut current,
                empty,
                None,
                Purpose::Delete,
            )?;
        }
        Ok(())
    }
}
