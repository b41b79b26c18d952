//! Short-lived helper threads.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, available_parallelism};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

pub static CORES: LazyLock<usize> =
    LazyLock::new(|| available_parallelism().map_or(1, usize::from));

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

/// Like `in_parallel`, for work that keeps a core busy.
pub fn on_cores<E: Send>(
    most: usize,
    count: usize,
    work: impl Fn(usize) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let (threads, caller, cpu) = (CORES.min(most), thread::current().id(), sched_getcpu());
    in_parallel(threads, count, |at| {
        if thread::current().id() != caller {
            leave_cpu(cpu);
        } else if at == 0 && threads.min(count) > 1 {
            // A helper that waits for this CPU must run before it can leave.
            thread::yield_now();
        }
        work(at)
    })
}

/// Moves this thread to another CPU if it is on this one. In a virtual machine, Linux can keep two
/// busy threads on one CPU for tens of milliseconds while the others sleep.
pub fn leave_cpu(cpu: usize) {
    if let Some(Ok(allowed)) = (sched_getcpu() == cpu).then(|| sched_getaffinity(None)) {
        let mut others = allowed;
        others.unset(cpu);
        // It is refused if there is no other.
        sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed)).ok();
    }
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
