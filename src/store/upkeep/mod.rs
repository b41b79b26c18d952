//! The background threads. One writes behind, collects and expires; another does what only makes
//! later calls faster, so that it never delays a write. A bucket adds two, so that its stalls
//! delay neither.

mod warming;
mod writing;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::core::Core;
use super::disk::failed;
use super::format::Key;
use super::locks::{PATIENCE, stalled};
use super::memory::{Status, User};
use super::remote::Collector;
use crate::domain::{Result, Timestamp};

/// A save that follows its reply at once finds nothing in its way, and writes everything together.
const WRITE_DELAY: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_secs(1);
/// Well within the life of a notice.
const REVIEW_EVERY: Duration = Duration::from_secs(6 * 3600);
const MAX_PROMOTIONS: usize = 64;
const MAX_TOUCHES: usize = 16 << 10;

/// Work for the background threads.
#[derive(Default)]
pub struct Chores {
    stopped: AtomicBool,
    woken: Mutex<bool>,
    alarm: Condvar,
    stopping: Condvar,
    /// Held while a state is written behind.
    writing: Mutex<()>,
    /// Pieces to bring into RAM.
    promotions: Mutex<VecDeque<(Vec<Key>, User)>>,
    promoted: Condvar,
    touches: Mutex<HashMap<Key, Timestamp>>,
}

impl Chores {
    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    fn sleep(&self, time: Duration) {
        let mut woken = self.woken.lock();
        if !self.is_stopped() {
            self.stopping.wait_for(&mut woken, time);
        }
    }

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
        let local = [("store-write", write as fn(&Core)), ("store-warm", warm)];
        let shared = [("store-watch", watch as fn(&Core)), ("store-collect", collect)];
        for (name, run) in
            local.into_iter().chain(shared.into_iter().filter(|_| core.remote.is_some()))
        {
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
        chores.stopping.notify_all();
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
    while !chores.is_stopped() {
        let idle = core.waiting.count(Status::Due) == 0
            && (last[0].is_err() || core.conversations.dirty(Duration::ZERO).is_empty());
        let mut woken = chores.woken.lock();
        if !std::mem::take(&mut *woken) {
            let pause = if idle { TICK.min(core.config.cleanup_interval) } else { WRITE_DELAY / 2 };
            chores.alarm.wait_for(&mut woken, pause.max(WRITE_DELAY / 2));
        }
        drop(woken);
        let outcome = core.enter().and_then(|_open| core.write_behind(WRITE_DELAY, TICK));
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
    while !chores.is_stopped() {
        report(&mut last, core.refill_filter().and_then(|()| core.sweep()));
        let mut promotions = chores.promotions.lock();
        if promotions.is_empty() && !chores.is_stopped() {
            chores.promoted.wait_for(&mut promotions, TICK);
        }
        drop(promotions);
        while core.promote_next() {}
    }
}

/// Hears of other replicas' deletes, and finds out when an outage is over.
fn watch(core: &Core) {
    let Some(remote) = &core.remote else { return };
    let mut last = Ok(());
    while !core.chores.is_stopped() {
        report(&mut last, core.poll(remote));
        core.chores.sleep(remote.timing.poll);
    }
}

fn collect(core: &Core) {
    let Some(remote) = &core.remote else { return };
    let (mut collector, mut last, mut reviewed) = (Collector::default(), Ok(()), None);
    while !core.chores.is_stopped() {
        let mut work = || {
            if reviewed.is_none_or(|at: Instant| at.elapsed() >= REVIEW_EVERY) {
                core.review(Timestamp::now())?;
                reviewed = Some(Instant::now());
            }
            collector.step(core, remote, (Timestamp::now(), Instant::now()))
        };
        if remote.check_up().is_ok() {
            report(&mut last, work());
        }
        core.chores.sleep(if last.is_ok() { remote.timing.poll } else { remote.timing.window });
    }
}
