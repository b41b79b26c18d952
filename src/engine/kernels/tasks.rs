//! Shares the numbered tasks of one operation among the engine's threads.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// A waiting thread looks this often before it offers its core to the thread that it waits for.
const SPINS: usize = 2000;

#[derive(Default)]
#[repr(align(64))]
pub struct Tasks {
    next: AtomicUsize,
    finished: AtomicUsize,
    left: AtomicUsize,
}

impl Tasks {
    /// A number that no other thread gets.
    pub fn take(&self) -> usize {
        self.next.fetch_add(1, Relaxed)
    }

    pub fn take_below(&self, count: usize) -> impl Iterator<Item = usize> {
        std::iter::repeat_with(|| self.take()).take_while(move |&task| task < count)
    }

    /// Reports a task that others wait for.
    pub fn finish(&self) {
        self.finished.fetch_add(1, Release);
    }

    pub fn wait_for(&self, count: usize) {
        let mut spins = 0;
        while self.finished.load(Acquire) < count {
            spins += 1;
            if spins < SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
    }

    /// Each thread calls this once. The last is told so, and makes the tasks ready for the next
    /// operation.
    pub fn leave(&self, threads: usize) -> bool {
        let last = self.left.fetch_add(1, AcqRel) + 1 == threads;
        if last {
            [&self.next, &self.finished, &self.left].iter().for_each(|it| it.store(0, Relaxed));
        }
        last
    }
}
