//! Moving states from RAM to the disk: at once for a caller, behind the reply, or to make room.

use std::time::Duration;

use super::Cache;
use super::ram::User;
use crate::domain::{Error, ErrorKind, Result};
use crate::store::disk::{Commit, Committed, Purpose};
use crate::store::format::Key;
use crate::store::policy::eviction::probe_allowance;
use crate::store::state::Life;

/// How many states each queue may hold.
const MAX_WAITING: usize = 256;

impl Cache {
    /// Commits states with the pieces that are in RAM, which are only copies from then on.
    pub fn commit(&self, commit: &mut Commit) -> Result<Committed> {
        for state in &commit.states {
            let in_ram = |&key: &Key| Some((key, self.in_ram(state, key)?));
            commit.pieces.extend(state.piece_keys().iter().filter_map(in_ram));
        }
        let committed = self.disk.commit(commit)?;
        for state in commit.states.iter().filter(|it| committed.indexed && !it.is_text_only()) {
            // Pieces that were fetched meanwhile stay dirty.
            let written: Vec<_> =
                state.dirty().extract_if(|key, _| commit.pieces.contains_key(key)).collect();
            self.queue.written(state);
            for (key, piece) in written {
                self.ram.mark_clean(key, piece, User::of(state));
            }
        }
        Ok(committed)
    }

    /// A state that has been named must be written, even a probe.
    pub fn schedule(&self, state: Key) {
        self.queue.requeue(state, Life::Queued);
        self.has_writes.set(true);
    }

    pub fn is_idle(&self) -> bool {
        self.queue.count(Life::Queued) == 0
    }

    fn write(&self, key: Key, purpose: Purpose) -> Result<()> {
        let Some(state) = self.queue.get(key) else { return Ok(()) };
        match self.commit(&mut Commit::new(state.scope(), purpose, vec![state])) {
            Err(error) if error.kind != ErrorKind::NotFound => {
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
        self.drop_expendable();
        outcome
    }

    /// Writes every state that waits, and gives those that failed.
    pub fn flush(&self) -> Vec<(Key, Error)> {
        let waiting = [Life::Stranded, Life::Queued].map(|life| self.queue.keys(life)).concat();
        let failure = |key| Some((key, self.write(key, Purpose::Foreground).err()?));
        waiting.into_iter().filter_map(failure).collect()
    }

    /// Drops copies that have been idle for `timeout`, and tries failed writes again.
    pub fn clean(&self, timeout: Duration) {
        self.ram.expire(timeout);
        self.queue.keys(Life::Stranded).into_iter().for_each(|key| self.schedule(key));
    }

    /// Brings RAM within its budget: by dropping what is expendable, then by writing.
    pub(super) fn make_room(&self) {
        self.drop_expendable();
        while (self.ram.dirty_bytes() > self.ram.budget()
            || self.queue.count(Life::Queued) > MAX_WAITING)
            && let Some(key) = self.queue.next(Duration::ZERO)
        {
            if let Err(error) = self.write(key, Purpose::Foreground) {
                tracing::debug!(%error, "a state has room neither in RAM nor on disk");
                self.drop_expendable();
            }
        }
    }

    fn drop_expendable(&self) {
        let (queue, budget) = (&self.queue, self.ram.budget());
        while (queue.count(Life::Probe) > MAX_WAITING
            || self.ram.bytes() > budget && queue.probe_bytes() > probe_allowance(budget))
            && queue.drop_oldest(Life::Probe)
        {}
        while (queue.count(Life::Stranded) > MAX_WAITING || self.ram.dirty_bytes() > budget)
            && queue.drop_oldest(Life::Stranded)
        {}
        self.ram.trim();
    }
}
