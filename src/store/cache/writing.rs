//! Moving states from RAM to the disk: at once for a caller, behind the reply, or to make room.

use std::time::Duration;

use super::Cache;
use super::ram::User;
use crate::domain::{ErrorKind, Owner, Result};
use crate::store::disk::{Commit, Committed, Failure, Purpose};
use crate::store::eviction::{REST_AFTER, SPARE_OVERDRAFT, probe_allowance, volatile_allowance};
use crate::store::format::Key;
use crate::store::state::{Life, PinnedState};

/// How many states each queue may hold.
const MAX_WAITING: usize = 256;

impl Cache {
    /// Commits states with the pieces that are in RAM, which are only copies from then on.
    pub fn commit(&self, mut commit: Commit) -> Result<Committed, Failure> {
        for state in &commit.states {
            let in_ram = |&key: &Key| Some((key, self.in_ram(state, key)?));
            let keys = match commit.purpose {
                Purpose::Background => state.dirty().keys().copied().collect(),
                _ => state.piece_keys().to_vec(),
            };
            commit.pieces.extend(keys.iter().filter_map(in_ram));
        }
        let committed = self.disk.commit(&commit)?;
        for state in commit.states.iter().filter(|it| committed.is_indexed && !it.is_text_only()) {
            // Pieces that were fetched meanwhile stay dirty.
            let written: Vec<_> =
                state.dirty().extract_if(|key, _| commit.pieces.contains_key(key)).collect();
            // Before it leaves the queue, which holds its spare checkpoints until then.
            if self.queue.get(state.key()).is_some() {
                self.deferred.add(state);
            }
            self.queue.written(state);
            if let Some(end) = state.spare_end_key().filter(|end| commit.pieces.contains_key(end)) {
                self.note_written(end);
            }
            for (key, piece) in written {
                self.ram.mark_clean(key, piece, User::of(state));
            }
        }
        Ok(committed)
    }

    /// Runs a write that a caller waits for. States that only RAM has may pin evicted files, and then make way.
    pub fn with_room<T>(&self, mut write: impl FnMut() -> Result<T>) -> Result<T> {
        match write() {
            Err(error)
                if error.kind == ErrorKind::StorageFull
                    && self.disk.index().totals(None).garbage > 0 =>
            {
                while self.queue.drop_oldest(Life::Stranded) {}
                self.queue.drop_volatile_on_disk();
                write()
            }
            outcome => outcome,
        }
    }

    /// A state that has been named must be written, even a probe.
    pub fn schedule(&self, state: Key) {
        self.queue.requeue(state, Life::Queued);
        self.has_writes.set(true);
    }

    /// What is nowhere but in RAM.
    pub(super) fn pending_bytes(&self) -> u64 {
        self.ram.dirty_bytes() + self.queue.text_bytes()
    }

    pub fn is_idle(&self) -> bool {
        self.queue.count(Life::Queued) == 0 && !self.has_too_many_spares()
    }

    /// Whether a caller must wait for the disk.
    pub(super) fn is_over_budget(&self) -> bool {
        let excess = self.pending_bytes().saturating_sub(self.ram.budget());
        excess > 0 && excess > self.deferred.bytes(None).min(SPARE_OVERDRAFT)
    }

    fn write(&self, key: Key, purpose: Purpose) -> Result<()> {
        let Some(state) = self.queue.get(key) else { return Ok(()) };
        match self.commit(Commit::new(state.scope(), purpose, vec![state])) {
            Err(Failure { error, .. }) if error.kind != ErrorKind::NotFound => {
                self.queue.requeue(key, Life::Stranded);
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Writes the states that have waited at least `age`.
    pub fn write_behind(&self, age: Duration) -> Result<()> {
        let mut outcome = Ok(());
        for key in (0..self.queue.count(Life::Queued)).map_while(|_| self.queue.next(age)) {
            let _writing = self.writing.lock();
            outcome = outcome.and(self.write(key, Purpose::Background));
        }
        while self.has_too_many_spares()
            && let Some(state) = self.next_to_rest(age)
        {
            self.make_way(state, Purpose::Background);
        }
        self.drop_expendable();
        outcome
    }

    /// Writes every state that waits. Fails if a conversation's could not be written.
    pub fn flush(&self) -> Result<()> {
        let mut outcome = Ok(());
        for key in [Life::Stranded, Life::Queued].map(|life| self.queue.keys(life)).concat() {
            let is_owned = self.queue.get(key).is_some_and(|state| {
                matches!(state.owner, Owner::Conversation(_) | Owner::Response(_))
            });
            let written = self.write(key, Purpose::Foreground);
            outcome = if is_owned { outcome.and(written) } else { outcome };
        }
        outcome.and(self.rest_older_than(Duration::ZERO, Purpose::Foreground))
    }

    /// Drops the copies and the volatile states that have been idle for `timeout`, lets idle states
    /// rest, and tries failed writes again.
    pub fn clean(&self, timeout: Duration) {
        if let Err(error) = self.rest_older_than(timeout.min(REST_AFTER), Purpose::Background) {
            tracing::warn!(%error, "an idle conversation's last checkpoint is not written");
        }
        self.ram.expire(timeout);
        let is_idle = |(state, age): &(PinnedState, Duration)| {
            state.life() == Life::Volatile && *age >= timeout
        };
        for _ in self.queue.all().into_iter().filter(is_idle) {
            self.queue.drop_oldest(Life::Volatile);
        }
        self.queue.keys(Life::Stranded).into_iter().for_each(|key| self.schedule(key));
    }

    /// Brings RAM within its budget: by dropping what is expendable, then by writing.
    pub(super) fn make_room(&self) {
        self.drop_expendable();
        while self.is_over_budget()
            && let Some(state) = self.deferred.oldest_superseded()
        {
            self.make_way(state, Purpose::Foreground);
        }
        while (self.is_over_budget() || self.queue.count(Life::Queued) > MAX_WAITING)
            && let Some(key) = self.queue.next(Duration::ZERO)
        {
            if let Err(error) = self.write(key, Purpose::Foreground) {
                tracing::debug!(%error, "a state has room neither in RAM nor on disk");
                self.drop_expendable();
            }
        }
        while self.is_over_budget()
            && let Some(state) = self.next_to_rest(Duration::ZERO)
        {
            self.make_way(state, Purpose::Foreground);
        }
    }

    fn drop_expendable(&self) {
        let (queue, budget) = (&self.queue, self.ram.budget());
        while (queue.count(Life::Probe) > MAX_WAITING
            || self.ram.bytes() > budget && queue.probe_bytes() > probe_allowance(budget))
            && queue.drop_oldest(Life::Probe)
        {}
        while (queue.count(Life::Stranded) > MAX_WAITING || self.pending_bytes() > budget)
            && queue.drop_oldest(Life::Stranded)
        {}
        let allowance = volatile_allowance(budget);
        let is_over = || self.pending_bytes() > allowance && queue.volatile_bytes() > allowance;
        while (queue.count(Life::Volatile) > MAX_WAITING || is_over()) && queue.drop_volatile() {}
        self.ram.trim();
    }
}
