//! Asks for memory before it is needed. Memory is fastest when it is asked for in order, at an even
//! pace and no sooner than need be, so a kernel spreads the requests over its work.

use std::cell::Cell;
use std::ops::Range;

use super::simd::Hint;

pub const LINE: usize = 64;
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
    /// The runs from `seam` on lie this much further.
    jump: usize,
    seam: usize,
    hint: Hint,
    /// In parts of a byte: the address that `at` should have reached, and what one unit of work adds.
    goal: usize,
    pace: usize,
}

impl Ahead {
    pub const NOTHING: Self = Self::runs(0, RUN, 0, RUN);

    pub const fn runs(at: usize, run: usize, count: usize, stride: usize) -> Self {
        let end = at + count * stride;
        Self {
            at,
            end,
            run,
            stride,
            jump: 0,
            seam: end,
            hint: Hint::Second,
            goal: at * PARTS,
            pace: 0,
        }
    }

    pub fn bytes(addresses: Range<usize>) -> Self {
        Self::runs(addresses.start, RUN, addresses.len().div_ceil(RUN), RUN)
    }

    /// For memory without gaps: these addresses follow it.
    pub fn then(self, addresses: Range<usize>) -> Self {
        let jump = addresses.start.wrapping_sub(self.end);
        Self { seam: self.end, jump, end: self.end + addresses.len(), ..self }
    }

    /// For memory without gaps that is read as soon as it arrives.
    pub fn streamed(self) -> Self {
        Self { hint: Hint::for_streaming(), ..self }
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
            let first = self.at.wrapping_add(if self.at < self.seam { 0 } else { self.jump });
            let lines = (0..RUN / LINE).map(|line| first + line * LINE);
            match self.hint {
                // A loop of a fixed length costs less.
                Hint::First => lines.for_each(|line| Hint::First.prefetch(line)),
                Hint::Second => {
                    let mut line = first;
                    while line < first + self.run {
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
    pub fn extend(&self, wanted: Range<usize>) -> Range<usize> {
        if !(self.start.get()..=self.end.get()).contains(&wanted.start) {
            self.start.set(wanted.start);
            self.end.set(wanted.start);
        }
        self.end.replace(self.end.get().max(wanted.end))..self.end.get()
    }
}
