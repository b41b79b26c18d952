//! The two background threads. One writes behind, collects and expires; the other does what only
//! makes later calls faster or tidier, so that it never delays a write.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::core::Core;
use super::disk::{Area, Commit, Purpose, failed};
use super::format::{Key, Slot};
use super::locks::{PATIENCE, stalled};
use super::memory::{Status, User};
use super::policy::eviction::{RESPONSE_LIFE, probe_allowance};
use super::threads::gently;
use crate::domain::{ErrorKind, Result, Timestamp};

/// A save that follows its reply at once finds nothing in its way, and writes everything together.
const WRITE_DELAY: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_secs(1);
const MAX_WAITING: usize = 256;
const MAX_PROMOTIONS: usize = 64;
const MAX_TOUCHES: usize = 16 << 10;

/// Work for the background threads.
#[derive(Default)]
pub struct Chores {
    stopped: AtomicBool,
    woken: Mutex<bool>,
    alarm: Condvar,
    /// Held while a state is written behind.
    writing: Mutex<()>,
    /// Pieces to bring into RAM.
    promotions: Mutex<VecDeque<(Vec<Key>, User)>>,
    promoted: Condvar,
    touches: Mutex<HashMap<Key, Timestamp>>,
}

impl Chores {
    pub fn wake(&self) {
        *self.woken.lock() = true;
        self.alarm.notify_all();
    }

    /// Returns once the state that is being written behind has been let go.
    pub fn wait_for_write(&self) -> Result<()> {
        self.writing.try_lock_for(PATIENCE).map(drop).ok_or_else(stalled)
    }

    pub fn promote(&self, pieces: Vec<Key>, user: User) {
        let mut promotions = self.promotions.lock();
        if promotions.len() < MAX_PROMOTIONS {
            promotions.push_back((pieces, user));
            self.promoted.notify_all();
        }
    }

    pub fn cancel_promotions(&self) {
        self.promotions.lock().clear();
    }

    pub fn touch(&self, state: Key) {
        let mut touches = self.touches.lock();
        if touches.len() < MAX_TOUCHES {
            touches.insert(state, Timestamp::now());
        }
    }
}

pub struct Upkeep {
    core: Arc<Core>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Upkeep {
    pub fn start(core: &Arc<Core>) -> Result<Self> {
        let upkeep = Self::idle(core);
        for (name, run) in [("store-write", write as fn(&Core)), ("store-warm", warm)] {
            let core = core.clone();
            let thread = thread::Builder::new().name(name.into()).spawn(move || run(&core));
            upkeep.threads.lock().push(thread.map_err(failed)?);
        }
        Ok(upkeep)
    }

    pub fn idle(core: &Arc<Core>) -> Self {
        Self { core: core.clone(), threads: Mutex::default() }
    }

    pub fn stop(&self) {
        let chores = &self.core.chores;
        chores.stopped.store(true, Relaxed);
        chores.wake();
        chores.cancel_promotions();
        chores.promoted.notify_all();
        for thread in self.threads.lock().drain(..) {
            if thread.join().is_err() {
                tracing::error!("a thread of the store panicked");
            }
        }
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Logs a failure when it begins, not at every try.
fn report(last: &mut Result<()>, outcome: Result<()>) {
    if let Err(error) = &outcome
        && outcome != *last
    {
        tracing::warn!(%error, "the store's background work failed");
    }
    *last = outcome;
}

fn write(core: &Core) {
    let chores = &core.chores;
    let (mut ticked, mut cleaned) = (Instant::now(), Instant::now());
    let mut last = [Ok(()), Ok(()), Ok(())];
    while !chores.stopped.load(Relaxed) {
        let idle = core.waiting.count(Status::Due) == 0
            && (last[0].is_err() || core.conversations.dirty(Duration::ZERO).is_empty());
        let mut woken = chores.woken.lock();
        if !std::mem::take(&mut *woken) {
            let pause = if idle { TICK.min(core.config.cleanup_interval) } else { WRITE_DELAY / 2 };
            chores.alarm.wait_for(&mut woken, pause.max(WRITE_DELAY / 2));
        }
        drop(woken);
        let outcome = core.enter().and_then(|_open| core.write_behind(WRITE_DELAY));
        report(&mut last[0], outcome);
        if cleaned.elapsed() >= core.config.cleanup_interval {
            report(&mut last[1], core.enter().and_then(|_open| core.clean(Timestamp::now())));
            cleaned = Instant::now();
        }
        if ticked.elapsed() >= TICK {
            report(&mut last[2], core.enter().and_then(|_open| core.tick(Timestamp::now())));
            ticked = Instant::now();
        }
    }
}

fn warm(core: &Core) {
    let chores = &core.chores;
    let mut last = Ok(());
    if core.config.warm_at_start {
        report(&mut last, core.enter().and_then(|_open| core.warm_latest()));
    }
    while !chores.stopped.load(Relaxed) {
        report(&mut last, core.refill_filter().and_then(|()| core.sweep()));
        let mut promotions = chores.promotions.lock();
        if promotions.is_empty() && !chores.stopped.load(Relaxed) {
            chores.promoted.wait_for(&mut promotions, TICK);
        }
        drop(promotions);
        while core.promote_next() {}
    }
}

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
    pub fn write_behind(&self, age: Duration) -> Result<()> {
        let mut outcome = Ok(());
        let dirty = self.conversations.dirty(age);
        for _ in 0..self.waiting.count(Status::Due) {
            let Some((key, _)) = self.waiting.next_due().filter(|due| due.1 >= age) else { break };
            let _writing = self.chores.writing.lock();
            outcome = outcome.and(self.write_state(key, Purpose::Behind));
        }
        for conversation in dirty {
            outcome = outcome.and(self.write_ledger(&conversation, Purpose::Now));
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
        let mut outcome = self.record_touches();
        for conversation in self.conversations.dirty(Duration::ZERO) {
            outcome = outcome.and(self.write_ledger(&conversation, Purpose::Now));
        }
        for (key, error) in failures {
            if self.index.state(key)?.is_some_and(|row| row.names.heads > 0 && !row.whole) {
                outcome = outcome.and(Err(error));
            }
        }
        outcome.map_err(|error| error.kind.because(format!("a head was not written: {error}")))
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
        self.index
            .write(|change| touches.into_iter().try_for_each(|(key, at)| change.touch(key, at)))
    }

    /// The frequent chores.
    pub fn tick(&self, now: Timestamp) -> Result<()> {
        self.record_touches()?;
        let mut outcome = Ok(());
        for (tenant, key) in self.index.due(now)? {
            if let Err(error) = self.expire(tenant, key, now) {
                self.index.write(|change| change.set_due(key, Some(now.after(PATIENCE))))?;
                outcome = Err(error);
            }
        }
        self.collect()?;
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
        self.record_touches()?;
        let retention = i64::try_from(self.config.cold_retention.as_micros()).unwrap_or(i64::MAX);
        self.evict_idle(Timestamp(now.0.saturating_sub(retention)))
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
            let used = self.index.state(scope.state(head.state))?.map(|row| row.used);
            let lapses = used.unwrap_or(now).max(ledger.updated).after(RESPONSE_LIFE);
            if lapses <= now {
                let mut states = self.erase(&conversation)?;
                states.extend(self.index.owned_by(key)?);
                return self.purge(states, false);
            }
            due = Some(lapses);
        }
        let mut expired = Vec::new();
        let written = self.change(&conversation, None, Purpose::Delete, |edit| {
            let mut gone: Vec<Slot> = Vec::new();
            for record in edit.ledger.expired(now, edit.pages)? {
                expired.push(scope.state(record.state));
                gone.push(record.slot);
            }
            for record in edit.ledger.automatic(edit.pages)? {
                if self.tier(scope.state(record.state))?.is_none() {
                    gone.push(record.slot);
                }
            }
            gone.iter().try_for_each(|slot| edit.ledger.remove(slot, edit.pages))?;
            if gone.is_empty() {
                let due = edit.ledger.next_expiry().or(due);
                self.index.write(|change| change.set_due(key, due))?;
            }
            Ok(())
        });
        written.and_then(|_| self.purge(expired, false))
    }

    fn warm_latest(&self) -> Result<()> {
        let limit = self.config.max_warm_conversations.min(MAX_PROMOTIONS) as u32;
        let mut room = self.config.max_ram_bytes;
        let mut chosen = Vec::new();
        for head in self.index.latest_heads(limit)? {
            let mut bytes = 0;
            for &piece in &head.pieces {
                bytes += self.index.bytes(piece)?.unwrap_or(0);
            }
            let Some(left) = room.checked_sub(bytes) else { break };
            room = left;
            chosen.push(head);
        }
        for head in chosen {
            self.chores
                .promote(head.pieces, User { tenant: head.tenant, conversation: head.owner });
        }
        Ok(())
    }

    /// Loads the next queued piece into RAM, and says whether there was one.
    pub fn promote_next(&self) -> bool {
        let (key, user) = {
            let mut promotions = self.chores.promotions.lock();
            promotions.retain(|(pieces, _)| !pieces.is_empty());
            let Some((pieces, user)) = promotions.front() else { return false };
            (pieces[pieces.len() - 1], *user)
        };
        let read = || self.try_object(key, <[u8]>::to_vec).ok().and_then(Result::ok);
        let bytes = if self.ram.holds(key) { None } else { gently(read) };
        // Under the queue's lock, so that nothing comes in after the RAM tier was emptied.
        let mut promotions = self.chores.promotions.lock();
        if promotions.front_mut().and_then(|(pieces, _)| pieces.pop_if(|it| *it == key)).is_some()
            && let Some(bytes) = bytes
        {
            self.ram.keep(key, Arc::new(bytes), user);
            if !matches!(self.index.bytes(key), Ok(Some(_))) {
                self.ram.forget(key);
            }
        }
        true
    }

    fn refill_filter(&self) -> Result<()> {
        if !self.filter.is_stale() {
            return Ok(());
        }
        self.filter.refill(|| {
            self.filter.add(&self.waiting.prefixes());
            let mut after = Vec::new();
            loop {
                let keys =
                    self.enter().and_then(|_open| self.index.prefixes_after(&after, 1024))?;
                let Some(last) = keys.last() else { return Ok(()) };
                after = last.0.to_vec();
                self.filter.add(&keys);
            }
        })
    }

    /// Removes the files that a crash or a failed removal left about.
    pub fn sweep(&self) -> Result<()> {
        if !self.unswept.swap(false, Relaxed) {
            return Ok(());
        }
        let sweep = || -> Result<bool> {
            for key in self.folder.keys(Area::Objects)? {
                if self.chores.stopped.load(Relaxed) {
                    return Ok(false);
                }
                self.enter().and_then(|_open| self.sweep_file(key?))?;
            }
            Ok(true)
        };
        let finished = sweep();
        self.unswept.fetch_or(finished != Ok(true), Relaxed);
        finished.map(drop)
    }
}
