//! Writing behind, shedding RAM and expiry.

use std::time::Duration;

use crate::domain::{ErrorKind, Result, Timestamp};
use crate::store::core::Core;
use crate::store::disk::{Commit, Purpose};
use crate::store::format::Key;
use crate::store::locks::PATIENCE;
use crate::store::memory::Status;
use crate::store::policy::eviction::{RESPONSE_LIFE, probe_allowance};

/// For each status, how many states may wait.
const MAX_WAITING: usize = 256;

impl Core {
    /// Writes one waiting state. If that fails, the state lasts only while RAM has room.
    pub fn write_state(&self, key: Key, purpose: Purpose) -> Result<()> {
        let Some(held) = self.waiting.get(key) else { return Ok(()) };
        match self.commit(&mut Commit::new(held.0.scope, purpose, vec![held])) {
            Err(error) if error.kind != ErrorKind::NotFound => {
                self.waiting.set_status(key, Status::Stranded);
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Writes what has waited at least `age`: states first, so that their ledgers find them whole.
    /// A ledger whose write has failed waits for `rest`, or every turn would retry them all.
    pub fn write_behind(&self, age: Duration, rest: Duration) -> Result<()> {
        let mut outcome = Ok(());
        let dirty = self.conversations.dirty(age);
        for _ in 0..self.waiting.count(Status::Due) {
            let Some((key, _)) = self.waiting.next_due().filter(|due| due.1 >= age) else { break };
            let _writing = self.chores.writing.lock();
            outcome = outcome.and(self.write_state(key, Purpose::Behind));
        }
        for conversation in dirty {
            let rested = self.conversations.check_rested(conversation.key, rest);
            outcome = outcome.and(rested.and_then(|()| self.write_ledger(&conversation)));
        }
        self.shed();
        outcome
    }

    /// Writes every state and ledger that waits. Fails if a head could not be written.
    pub fn flush(&self) -> Result<()> {
        let mut failures = Vec::new();
        for key in [Status::Stranded, Status::Due].into_iter().flat_map(|it| self.waiting.keys(it))
        {
            failures.extend(self.write_state(key, Purpose::Now).err().map(|error| (key, error)));
        }
        if let Err(error) = self.record_touches() {
            tracing::debug!(%error, "the latest uses of states are not recorded");
        }
        let mut outcome = Ok(());
        for conversation in self.conversations.dirty(Duration::ZERO) {
            outcome = outcome.and(self.write_ledger(&conversation));
        }
        for (key, error) in failures {
            if self.index.state(key)?.is_some_and(|row| row.names.heads > 0 && !row.whole) {
                outcome = outcome.and(Err(error));
            }
        }
        outcome
    }

    /// Brings RAM within its budget after a `put`: by dropping what is cheap, then by writing.
    pub fn relieve(&self) {
        self.shed();
        while (self.ram.loose_bytes() > self.config.max_ram_bytes
            || self.waiting.count(Status::Due) > MAX_WAITING)
            && let Some((key, _)) = self.waiting.next_due()
        {
            if let Err(error) = self.write_state(key, Purpose::Now) {
                tracing::debug!(%error, "a state has room neither in RAM nor on disk");
                self.shed();
            }
        }
    }

    fn shed(&self) {
        let (waiting, budget) = (&self.waiting, self.config.max_ram_bytes);
        while (waiting.count(Status::Probe) > MAX_WAITING
            || self.ram.bytes() > budget && waiting.probe_bytes() > probe_allowance(budget))
            && waiting.drop_oldest(Status::Probe)
        {}
        while (waiting.count(Status::Stranded) > MAX_WAITING || self.ram.loose_bytes() > budget)
            && waiting.drop_oldest(Status::Stranded)
        {}
        self.ram.trim();
    }

    fn record_touches(&self) -> Result<()> {
        let touches = std::mem::take(&mut *self.chores.touches.lock());
        if touches.is_empty() {
            return Ok(());
        }
        let recorded = self
            .index
            .write(|change| touches.iter().try_for_each(|(&key, &at)| change.touch(key, at)));
        // Kept for the next try, or a full disk would make what is in use look idle.
        recorded.inspect_err(|_| touches.into_keys().for_each(|key| self.chores.touch(key)))
    }

    /// The frequent chores.
    pub fn tick(&self, now: Timestamp) -> Result<()> {
        let mut outcome = self.record_touches();
        // A bucket's ledgers expire when it is collected.
        let due = if self.remote.is_none() { self.index.due(now)? } else { Vec::new() };
        for (tenant, key) in due {
            if let Err(error) = self.with_ballast(|| self.expire(tenant, key, now)) {
                self.index.write(|change| change.set_due(key, Some(now.after(PATIENCE))))?;
                outcome = Err(error);
            }
        }
        self.with_ballast(|| self.collect())?;
        if self.marks.count() > 0 {
            self.settle()?;
        }
        outcome
    }

    /// The chores of `--tier-cleanup-interval`.
    pub fn clean(&self, now: Timestamp) -> Result<()> {
        self.ram.expire(self.config.warm_timeout);
        for key in self.waiting.keys(Status::Stranded) {
            self.waiting.set_status(key, Status::Due);
        }
        self.lay_ballast();
        self.with_ballast(|| {
            self.record_touches()?;
            self.evict_idle(now.before(self.config.cold_retention))
        })
    }

    /// Drops a ledger's expired names, and its automatic turns whose state was evicted.
    fn expire(&self, tenant: Key, key: Key, now: Timestamp) -> Result<()> {
        let Some((_, ledger)) = self.read_ledger(key)? else {
            return self.index.write(|change| change.set_due(key, None));
        };
        let scope = self.vault.scope_of(tenant);
        let conversation = self.conversations.get(scope, &ledger.conversation);
        let mut due = None;
        if let Some(head) = ledger.head.filter(|_| ledger.conversation.is_response()) {
            self.record_touches()?;
            let used = self.index.state(scope.state(head.state))?.map(|row| row.used);
            let lapses = used.unwrap_or(now).max(ledger.updated).after(RESPONSE_LIFE);
            if lapses <= now {
                let mut states = self.erase(&conversation)?;
                states.extend(self.owned_by(key)?);
                return self.with_ballast(|| self.purge(states.clone(), false));
            }
            due = Some(lapses);
        }
        let written = self.change(&conversation, None, Purpose::Delete, |edit| {
            let listed = edit.ledger.count();
            let expired = edit.expire(now)?;
            for record in edit.ledger.automatic(edit.pages)? {
                if self.tier(scope.state(record.state))?.is_none() {
                    edit.ledger.remove(&record.slot, edit.pages)?;
                }
            }
            // A changed ledger must stay due until its commit, which gives it its next date.
            if edit.ledger.count() == listed {
                let due = edit.ledger.next_expiry().or(due);
                self.index.write(|change| change.set_due(key, due))?;
            }
            Ok(expired)
        })?;
        let states: Vec<_> = written.outcome.into_iter().map(|id| scope.state(id)).collect();
        self.with_ballast(|| self.purge(states.clone(), false))
    }
}
