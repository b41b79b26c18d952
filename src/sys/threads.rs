//! Short-lived helper threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

/// Runs `work` on `0..count`, on up to `threads` threads of which the caller's is one.
pub fn in_parallel<E: Send>(
    threads: usize,
    count: usize,
    work: impl Fn(usize) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let next = AtomicUsize::new(0);
    let drain = || loop {
        let at = next.fetch_add(1, Relaxed);
        if at >= count {
            return Ok(());
        }
        work(at).inspect_err(|_| next.store(count, Relaxed))?;
    };
    thread::scope(|scope| {
        // If a thread cannot start, the others do its share.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, drain).ok();
        let helpers: Vec<_> = (1..threads.min(count)).filter_map(spawn).collect();
        let own = drain();
        helpers.into_iter().map(join).fold(own, Result::and)
    })
}

/// Runs `work` at low CPU priority. It gets a thread of its own because an unprivileged thread
/// cannot raise its priority again, and the caller goes on to take locks that saves wait for.
pub fn gently<T: Send>(work: impl Fn() -> T + Sync) -> T {
    thread::scope(|scope| {
        let helper = thread::Builder::new().spawn_scoped(scope, || {
            if let Err(error) = rustix::process::nice(10) {
                tracing::debug!(%error, "background work runs at normal priority");
            }
            work()
        });
        helper.map_or_else(|_| work(), join)
    })
}

fn join<T>(helper: thread::ScopedJoinHandle<T>) -> T {
    helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
