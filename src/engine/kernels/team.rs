//! How the engine's threads share the numbered tasks of one operation, and wait for each other.

use std::iter::repeat_with;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use rustix::thread::{futex, sched_getcpu};

use crate::sys::{CORES, leave_cpu};

/// A waiting thread looks this often before it sleeps, since the awaited thread may need its core.
/// Where threads outnumber cores, it sleeps at once.
const SPINS: usize = 10_000;
/// With more threads than this, some share a queue.
const QUEUES: usize = 32;
/// In one pass. Where threads outnumber cores, moving does not help.
const MOVES: usize = 16;

/// A queue's counter gains one for a task that is claimed at its front, and this for one at its back.
const BACK: u64 = 1 << 32;

#[derive(Default)]
pub struct Team {
    next: Counter,
    queues: [Counter; QUEUES],
    waiting: Counter,
    meetings: Meetings,
    placement: Placement,
}

/// In a cache line of its own.
#[derive(Default)]
#[repr(align(64))]
struct Counter(AtomicU64);

#[derive(Default)]
#[repr(align(64))]
struct Meetings {
    ended: AtomicU32,
    sleepers: AtomicU32,
}

#[derive(Default)]
#[repr(align(64))]
struct Placement {
    first_cpu: AtomicUsize,
    moves: AtomicUsize,
}

impl Team {
    pub fn begin_pass(&self) {
        self.placement.moves.store(0, Relaxed);
    }
}

#[derive(Clone, Copy)]
pub struct Thread<'a> {
    pub index: usize,
    pub count: usize,
    pub team: &'a Team,
}

impl Thread<'_> {
    /// The first thread, when it runs an operation without the others.
    pub fn alone(self) -> Self {
        Self { count: 1, ..self }
    }

    /// This thread's share of `count` tasks, which start in the order of their numbers.
    pub fn take_in_order(self, count: usize) -> impl Iterator<Item = usize> {
        let mut own = 0..;
        let next = move || match self.count {
            1 => own.next().unwrap_or(count),
            _ => self.team.next.0.fetch_add(1, Relaxed) as usize,
        };
        repeat_with(next).take_while(move |&task| task < count)
    }

    /// The tasks that `take` gives this thread first, unless another gets to them.
    pub fn queue(self, count: usize) -> Range<usize> {
        self.other_queue(0, count).1
    }

    fn other_queue(self, step: usize, count: usize) -> (usize, Range<usize>) {
        let queues = self.count.min(QUEUES);
        let queue = (self.index + step) % queues;
        (queue, queue * count / queues..(queue + 1) * count / queues)
    }

    /// This thread's share of `count` tasks: its queue in order, so that a task can fetch the next
    /// one's memory, and then what is left at the back of the others'.
    pub fn take(self, count: usize) -> impl Iterator<Item = usize> {
        self.take_sparing(count, 0)
    }

    /// The same, but it leaves the last `spared` tasks of another's queue to their owner.
    pub fn take_sparing(self, count: usize, spared: usize) -> impl Iterator<Item = usize> {
        let mut claimed = 0..if self.count == 1 { count } else { 0 };
        let mut steps = 0..if self.count == 1 { 0 } else { self.count.min(QUEUES) };
        std::iter::from_fn(move || {
            while claimed.is_empty() && !steps.is_empty() {
                let (queue, tasks) = self.other_queue(steps.start, count);
                let counter = &self.team.queues[queue];
                claimed = match steps.start {
                    0 => counter.claim_front(tasks),
                    _ => counter.claim_back(tasks, spared),
                };
                steps.start += usize::from(claimed.is_empty());
            }
            claimed.next()
        })
    }

    /// Waits until every thread has come here. Tasks are numbered anew afterwards. While it waits,
    /// the thread calls `pass_time`, until that returns false.
    pub fn meet(self, mut pass_time: impl FnMut() -> bool) {
        if self.count == 1 {
            return;
        }
        let Team { next, queues, waiting, meetings, .. } = self.team;
        let meeting = meetings.ended.load(Relaxed);
        if waiting.0.fetch_add(1, AcqRel) as usize + 1 == self.count {
            for counter in queues.iter().take(self.count).chain([next, waiting]) {
                // Writing a line that is already zero would take it from its owner's cache.
                if counter.0.load(Relaxed) != 0 {
                    counter.0.store(0, Relaxed);
                }
            }
            meetings.ended.store(meeting.wrapping_add(1), SeqCst);
            if meetings.sleepers.load(SeqCst) > 0 {
                futex::wake(&meetings.ended, futex::Flags::PRIVATE, i32::MAX as u32).ok();
            }
            return;
        }
        let mut spins = if self.count > *CORES { 0 } else { SPINS };
        while meetings.ended.load(Acquire) == meeting {
            if pass_time() {
                continue;
            }
            if spins > 0 {
                spins -= 1;
                std::hint::spin_loop();
                continue;
            }
            meetings.sleepers.fetch_add(1, SeqCst);
            // It also returns if the meeting has ended already, or on a signal.
            futex::wait(&meetings.ended, futex::Flags::PRIVATE, meeting, None).ok();
            meetings.sleepers.fetch_sub(1, Relaxed);
        }
    }

    /// Keeps the other threads off the first one's CPU, where each would wait for the other.
    pub fn keep_apart(self) {
        let Placement { first_cpu, moves } = &self.team.placement;
        let cpu = sched_getcpu();
        match (self.index, first_cpu.load(Relaxed) == cpu) {
            (0, false) => first_cpu.store(cpu, Relaxed),
            (1.., true) if moves.fetch_add(1, Relaxed) < MOVES => leave_cpu(cpu),
            _ => {}
        }
    }
}

/// Of a queue's tasks, those that nobody had claimed when its counter had this value.
fn unclaimed(tasks: &Range<usize>, counter: u64) -> Range<usize> {
    let (front, back) = ((counter % BACK) as usize, (counter / BACK) as usize);
    tasks.start + front..tasks.end.saturating_sub(back)
}

/// A claim that fails only reads, which keeps a finished queue's line from moving between all cores.
impl Counter {
    /// Half of what is left, because each claim waits for all memory that is on its way.
    fn claim_front(&self, tasks: Range<usize>) -> Range<usize> {
        let half = unclaimed(&tasks, self.0.load(Relaxed)).len().div_ceil(2);
        if half == 0 {
            return 0..0;
        }
        let left = unclaimed(&tasks, self.0.fetch_add(half as u64, Relaxed));
        left.start..left.end.min(left.start + half)
    }

    fn claim_back(&self, tasks: Range<usize>, spared: usize) -> Range<usize> {
        if unclaimed(&tasks, self.0.load(Relaxed)).len() <= spared {
            return 0..0;
        }
        let left = unclaimed(&tasks, self.0.fetch_add(BACK, Relaxed));
        left.start.max(left.end.saturating_sub(1))..left.end
    }
}
