//! How a replica acts on others' deletes, and catches up after an outage. Acting on a notice twice,
//! or late, does no harm.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::Replica;
use super::notices::{Gone, Notice, notices_from};
use crate::domain::{ErrorKind, Owner, Result, Timestamp};
use crate::store::cache::{Ancestors, Whose};
use crate::store::conversations::Delete;
use crate::store::disk::Purpose;
use crate::store::format::Key;
use crate::store::ledger::Ledger;
use crate::store::locks::Signal;
use crate::store::source::Source;

/// How far apart the replicas' clocks may be before a notice is missed.
const SKEW: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Heard {
    /// When notices were last read to the end. At the start, all of them are read.
    until: Option<Timestamp>,
    /// Those that are recent enough to come again.
    pub paths: BTreeSet<String>,
}

impl Replica {
    /// Acts on new notices, and sends the turns that finished during an outage.
    pub fn poll(&self, stop: &Signal) -> Result<()> {
        let now = self.disk().now();
        let from = self.heard.lock().until.map_or(Timestamp(0), |until| until.before(SKEW));
        let mut outcome = Ok(());
        self.each_notice(from, |notice, path| {
            if !self.heard.lock().paths.contains(&path) {
                match self.disk().enter().and_then(|_open| self.act_on(&notice)) {
                    Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                    other => outcome = other.and(outcome.clone()),
                }
                self.heard.lock().paths.insert(path);
            }
            Ok(!stop.is_raised())
        })?;
        let mut heard = self.heard.lock();
        let paths = heard.paths.split_off(&notices_from(now.before(SKEW)));
        *heard = Heard { until: Some(now), paths };
        drop(heard);
        outcome.and(self.disk().enter().and_then(|_open| self.send_unsent()))
    }

    /// Only what had arrived by the time of the delete goes.
    fn act_on(&self, &Notice { at, gone, key }: &Notice) -> Result<()> {
        for owner in self.conversations.in_use() {
            let is_gone = match gone {
                Gone::Part => false,
                Gone::Owner => owner.key == key,
                Gone::Cache => owner.scope.tenant == key,
            };
            // A conversation's ledger tells of its deletes, whatever the clocks say.
            if is_gone && owner.owner.conversation().is_none() {
                owner.note(Delete::Announced(at));
            }
        }
        self.look_again(key)?;
        let whose = if gone == Gone::Cache { Whose::Cache(key) } else { Whose::Owner(key) };
        let states = self.cache().states_of(whose, at)?;
        if states.is_empty() {
            return Ok(());
        }
        let ancestors = if gone == Gone::Part { Ancestors::Stay } else { Ancestors::Go };
        <dyn Source>::scrub(self, states, ancestors)
    }

    fn look_again(&self, key: Key) -> Result<()> {
        match self.conversations.find(key)? {
            Some(it) if !matches!(it.owner, Owner::Session(_) | Owner::Request(_)) => {
                self.refresh(&it)
            }
            _ => Ok(()),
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
        if is_cold && !ledger.sharing.is_ahead && Arc::strong_count(&conversation) == 1 {
            let empty = Ledger::new(ledger.owner);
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
