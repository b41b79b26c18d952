//! Asks for memory before it is needed. Memory is fastest when it is asked for in order and at an
//! even pace, so a kernel spreads the requests for its next task over the work of this one.

use std::cell::Cell;
use std::ops::Range;

use super::simd::Hint;

const LINE: usize = 64;
/// Memory without gaps is asked for this many bytes at a time.
const RUN: usize = 4 * LINE;
/// A pace is counted in this many parts of a byte.
const PARTS: usize = 1 << 8;

/// Memory that will be read soon: runs of equal length, at equal distances.
#[derive(Clone, Copy)]
pub struct Ahead {
    /// The next run.
    at: usize,
    end: usize,
    run: usize,
    stride: usize,
    hint: Hint,
    /// In parts of a byte: the address that `at` should have reached, and what one unit of work adds.
    goal: usize,
    pace: usize,
}

impl Ahead {
    pub const NOTHING: Self =
        Self { at: 0, end: 0, run: RUN, stride: RUN, hint: Hint::Second, goal: 0, pace: 0 };

    pub fn bytes(start: *const u8, bytes: usize) -> Self {
        Self::runs(start, RUN, bytes.div_ceil(RUN), RUN)
    }

    pub fn runs(start: *const u8, run: usize, count: usize, stride: usize) -> Self {
        let at = start.addr();
        Self {
            at,
            end: at + count * stride,
            run,
            stride,
            hint: Hint::Second,
            goal: at * PARTS,
            pace: 0,
        }
    }

    /// For memory without gaps that is read once, after so many more bytes have been asked for.
    pub fn streamed(self, distance: usize) -> Self {
        Self { hint: Hint::for_streaming(distance), ..self }
    }

    /// Sets the pace at which all has been asked for after this much work, in any unit.
    pub fn spread_over(self, work: usize) -> Self {
        Self { pace: (self.end - self.at) * PARTS / work.max(1), ..self }
    }

    #[inline(always)]
    pub fn advance(&mut self, work: usize) {
        self.goal += work * self.pace;
        self.reach(self.goal / PARTS);
    }

    /// Asks for so many bytes at once. Returns whether any are left.
    pub fn fetch(&mut self, bytes: usize) -> bool {
        self.reach(self.end.min(self.at.saturating_add(bytes)));
        self.at < self.end
    }

    #[inline(always)]
    fn reach(&mut self, goal: usize) {
        while self.at < goal {
            match self.hint {
                // Loops of a fixed length cost less.
                Hint::Once => {
                    (0..RUN).step_by(LINE).for_each(|at| Hint::Once.prefetch(self.at + at))
                }
                Hint::First => {
                    (0..RUN).step_by(LINE).for_each(|at| Hint::First.prefetch(self.at + at))
                }
                Hint::Second => {
                    let mut line = self.at;
                    while line < self.at + self.run {
                        Hint::Second.prefetch(line);
                        line += LINE;
                    }
                }
            }
            self.at += self.stride;
        }
    }
}

/// The addresses that a thread has last asked for, without a gap.
#[derive(Default)]
pub struct Fetched {
    start: Cell<usize>,
    end: Cell<usize>,
}

impl Fetched {
    /// The part of these addresses that is new. The caller will ask for it.
    pub fn extend(&self, wanted: Range<usize>) -> Ahead {
        if !(self.start.get()..=self.end.get()).contains(&wanted.start) {
            self.start.set(wanted.start);
            self.end.set(wanted.start);
        }
        let from = self.end.replace(self.end.get().max(wanted.end));
        Ahead::bytes(std::ptr::without_provenance(from), self.end.get() - from)
    }
}
