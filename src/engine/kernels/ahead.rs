//! Asks for memory before it is needed. Memory is fastest when it is asked for in order and at an
//! even pace, so a kernel spreads the requests for its next task over the work of this one.

use super::simd::prefetch;

const LINE: usize = 64;
/// A pace is counted in this many parts of a line.
const PARTS: usize = 1 << 16;

/// Memory that will be read soon: runs of equal length, at equal distances.
#[derive(Clone, Copy)]
pub struct Ahead {
    at: *const u8,
    run_end: *const u8,
    run: usize,
    gap: usize,
    /// The lines that have not been asked for.
    left: usize,
    pace: usize,
    owed: usize,
}

impl Ahead {
    pub const NOTHING: Self = Self::run(std::ptr::null(), 0);

    pub const fn run(start: *const u8, bytes: usize) -> Self {
        Self::runs(start, bytes, 1, bytes.next_multiple_of(LINE))
    }

    pub const fn runs(start: *const u8, bytes: usize, count: usize, stride: usize) -> Self {
        let run = bytes.next_multiple_of(LINE);
        let (run_end, gap) = (start.wrapping_add(run), stride.wrapping_sub(run));
        Self { at: start, run_end, run, gap, left: count * run / LINE, pace: 0, owed: 0 }
    }

    pub fn start(&self) -> *const u8 {
        self.at
    }

    /// Sets the pace at which all has been asked for after this much work, in any unit.
    pub fn spread_over(self, work: usize) -> Self {
        Self { pace: (self.left * PARTS).div_ceil(work.max(1)), ..self }
    }

    #[inline(always)]
    pub fn advance(&mut self, work: usize) {
        self.owed += work * self.pace;
        self.fetch(self.owed / PARTS);
        self.owed %= PARTS;
    }

    /// Asks for so many lines at once. Returns whether any are left.
    #[inline(always)]
    pub fn fetch(&mut self, lines: usize) -> bool {
        let lines = lines.min(self.left);
        self.left -= lines;
        for _ in 0..lines {
            prefetch(self.at);
            self.at = self.at.wrapping_add(LINE);
            if self.at == self.run_end {
                self.at = self.at.wrapping_add(self.gap);
                self.run_end = self.at.wrapping_add(self.run);
            }
        }
        self.left > 0
    }
}
