//! Shares the numbered tasks of one operation among the engine's threads.

use std::iter::repeat_with;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use rustix::thread::sched_getcpu;

use crate::sys::leave_cpu;

/// A waiting thread looks this often before it offers its core to the thread that it waits for.
const SPINS: usize = 2000;
/// With more threads than this, some share a queue.
const QUEUES: usize = 32;
/// In one pass. Where threads outnumber cores, moving does not help.
const MOVES: usize = 16;

#[derive(Clone, Copy)]
pub struct Thread {
    pub index: usize,
    pub count: usize,
}

#[derive(Default)]
pub struct Tasks {
    next: Counter,
    queues: [Counter; QUEUES],
    finished: Counter,
    left: Counter,
}

/// Keeps the other threads off the first one's CPU, where each would wait for the other.
#[derive(Default)]
#[repr(align(64))]
pub struct Placement {
    first_cpu: AtomicUsize,
    moves: AtomicUsize,
}

impl Placement {
    pub fn begin_pass(&self) {
        self.moves.store(0, Relaxed);
    }

    pub fn keep_apart(&self, thread: Thread) {
        let cpu = sched_getcpu();
        match (thread.index, self.first_cpu.load(Relaxed) == cpu) {
            (0, false) => self.first_cpu.store(cpu, Relaxed),
            (1.., true) if self.moves.fetch_add(1, Relaxed) < MOVES => leave_cpu(cpu),
            _ => {}
        }
    }
}

/// In a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
struct Counter(AtomicUsize);

impl Counter {
    /// Numbers below `count` that no other thread gets.
    fn take(&self, count: usize) -> impl Iterator<Item = usize> {
        repeat_with(|| self.0.fetch_add(1, Relaxed)).take_while(move |&task| task < count)
    }
}

impl Tasks {
    /// This thread's share of `count` tasks, which start in the order of their numbers.
    pub fn take_in_order(&self, count: usize) -> impl Iterator<Item = usize> {
        self.next.take(count)
    }

    /// This thread's share of `count` other tasks. Most follow one another, so that a task can fetch
    /// the next one's memory. A thread that has finished its own helps with the others'.
    pub fn take_neighbours(&self, thread: Thread, count: usize) -> impl Iterator<Item = usize> {
        let queues = thread.count.min(QUEUES);
        (0..queues).flat_map(move |step| {
            let queue = (thread.index + step) % queues;
            let [first, end] = [queue, queue + 1].map(|edge| edge * count / queues);
            let counter = &self.queues[queue];
            // Only reading a finished queue keeps its line from moving between all the cores.
            let open = counter.0.load(Relaxed) < end - first;
            open.then(|| counter.take(end - first)).into_iter().flatten().map(move |at| first + at)
        })
    }

    /// Reports a task that others wait for.
    pub fn finish(&self) {
        self.finished.0.fetch_add(1, Release);
    }

    pub fn wait_for(&self, count: usize) {
        let mut spins = 0;
        while self.finished.0.load(Acquire) < count {
            spins += 1;
            if spins < SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
    }

    /// Each thread calls this once. The last is told so, and makes the tasks ready for the next
    /// operation.
    pub fn leave(&self, thread: Thread) -> bool {
        let last = self.left.0.fetch_add(1, AcqRel) + 1 == thread.count;
        if last {
            let queues = self.queues.iter().take(thread.count);
            for counter in queues.chain([&self.next, &self.finished, &self.left]) {
                counter.0.store(0, Relaxed);
            }
        }
        last
    }
}
