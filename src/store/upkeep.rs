//! The background threads. One writes behind, collects and expires; another does what only makes
//! later calls faster, so that it never delays a write. The source may add its own.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::disk::failed;
use super::locks::Signal;
use super::source::{Job, Source, report};
use crate::config::StoreConfig;
use crate::domain::{Result, Timestamp};

/// A save that follows its reply at once finds nothing in its way, and writes everything together.
const WRITE_DELAY: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_secs(1);

pub struct Upkeep {
    source: Arc<dyn Source>,
    config: StoreConfig,
    stop: Arc<Signal>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Upkeep {
    pub fn new(source: Arc<dyn Source>, config: StoreConfig) -> Self {
        Self { source, config, stop: Arc::default(), threads: Mutex::default() }
    }

    pub fn config(&self) -> &StoreConfig {
        &self.config
    }

    pub fn start(&self) -> Result<()> {
        let job = |name, run: fn(&dyn Source, &StoreConfig, &Signal)| -> Job {
            let (source, config) = (self.source.clone(), self.config.clone());
            (name, Box::new(move |stop| run(&*source, &config, stop)))
        };
        let own = [job("store-write", write), job("store-warm", warm)];
        for (name, run) in own.into_iter().chain(self.source.clone().jobs()) {
            let stop = self.stop.clone();
            let thread = thread::Builder::new().name(name.into()).spawn(move || run(&stop));
            self.threads.lock().push(thread.map_err(failed)?);
        }
        Ok(())
    }

    pub fn stop(&self) {
        let cache = self.source.cache();
        for signal in [&self.stop, cache.has_writes(), cache.has_promotions()] {
            signal.set(true);
        }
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

/// The work of every second.
pub fn tick(source: &dyn Source, now: Timestamp) -> Result<()> {
    let disk = source.disk();
    let held = source.conversations().write_held();
    held.and(disk.record_uses()).and(source.expire(now)).and(disk.with_ballast(|| disk.collect()))
}

/// The work of `--tier-cleanup-interval`.
pub fn clean(source: &dyn Source, config: &StoreConfig, now: Timestamp) -> Result<()> {
    let disk = source.disk();
    source.cache().clean(config.warm_timeout);
    disk.lay_ballast();
    disk.with_ballast(|| {
        disk.record_uses()?;
        disk.evict_idle(now.before(config.cold_retention))
    })
}

fn write(source: &dyn Source, config: &StoreConfig, stop: &Signal) {
    let (cache, disk) = (source.cache(), source.disk());
    let (mut ticked, mut cleaned) = (Instant::now(), Instant::now());
    let mut last = [Ok(()), Ok(()), Ok(())];
    while !stop.is_raised() {
        let pause =
            if cache.is_idle() { TICK.min(config.cleanup_interval) } else { Duration::ZERO };
        cache.has_writes().wait(pause.max(WRITE_DELAY / 2));
        cache.has_writes().set(false);
        let written = disk.enter().and_then(|_open| cache.write_behind(WRITE_DELAY));
        report(&mut last[0], written);
        if cleaned.elapsed() >= config.cleanup_interval {
            report(&mut last[1], disk.enter().and_then(|_open| clean(source, config, disk.now())));
            cleaned = Instant::now();
        }
        if ticked.elapsed() >= TICK {
            report(&mut last[2], disk.enter().and_then(|_open| tick(source, disk.now())));
            ticked = Instant::now();
        }
    }
}

fn warm(source: &dyn Source, config: &StoreConfig, stop: &Signal) {
    let (cache, disk, mut last) = (source.cache(), source.disk(), Ok(()));
    if config.warm_at_start {
        let limit = config.max_warm_conversations;
        report(&mut last, disk.enter().and_then(|_open| cache.promote_latest(limit)));
    }
    while !stop.is_raised() {
        report(&mut last, disk.refill_filter().and_then(|()| disk.sweep(stop)));
        cache.has_promotions().wait(TICK);
        cache.has_promotions().set(false);
        while !stop.is_raised() && cache.promote_next() {}
    }
}
