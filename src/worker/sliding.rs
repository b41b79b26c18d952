//! Which rows of its sliding window a job still has. Pure.
//!
//! Rows behind the window are given back, but the server first cuts those that a checkpoint needs.

use std::mem;
use std::ops::Range;

use crate::layout::{SLIDE_TOKENS, Window};

pub struct Sliding {
    window: Window,
    /// The rows before this one are gone, except those of `anchored`.
    first: u32,
    /// The checkpoints whose windows the server has not heard of, in order.
    uncut: Vec<u32>,
    /// The window that a recurrent state may go back to.
    anchored: Range<u32>,
}

impl Sliding {
    /// For a job that starts after `at` tokens.
    pub fn new(window: Window, at: u32) -> Self {
        Self { window, first: window.rows_at(at).start, uncut: Vec::new(), anchored: 0..0 }
    }

    pub fn note_checkpoint(&mut self, at: u32) {
        self.uncut.push(at);
    }

    pub fn note_anchor(&mut self, at: u32) {
        self.anchored = self.window.rows_at(at);
    }

    /// Where the rows would begin with `length` tokens. The lag lets a stop string be taken back.
    fn behind(&self, length: u32) -> u32 {
        match self.window.tokens {
            0 => 0,
            tokens => length.saturating_sub(tokens + SLIDE_TOKENS) / SLIDE_TOKENS * SLIDE_TOKENS,
        }
    }

    fn first_uncut_row(&self) -> u32 {
        self.uncut.first().map_or(u32::MAX, |&at| self.window.rows_at(at).start)
    }

    /// The checkpoints that the server must cut before the window moves on, if any is in its way.
    pub fn take_due(&mut self, length: u32) -> Option<Vec<u32>> {
        (self.behind(length) > self.first_uncut_row()).then(|| mem::take(&mut self.uncut))
    }

    /// The rows to give back now.
    pub fn slide(&mut self, length: u32) -> Vec<Range<u32>> {
        let behind = self.behind(length).min(self.first_uncut_row());
        if behind <= self.first {
            return Vec::new();
        }
        self.first = behind;
        vec![0..self.anchored.start.min(behind), self.anchored.end.min(behind)..behind]
    }

    /// Whether it has the window that ends after `at` tokens, in the engine's cache.
    pub fn reaches_back_to(&self, at: u32) -> bool {
        self.first <= self.window.rows_at(at).start
    }

    pub fn go_back_to(&mut self, at: u32) {
        self.first = self.first.min(self.window.rows_at(at).start);
    }

    /// The engine has been given the window after `at` tokens, and nothing before it.
    pub fn note_reloaded(&mut self, at: u32) {
        self.first = self.window.rows_at(at).start;
    }

    /// All the rows that it needs with `length` tokens, in order.
    pub fn held(&self, length: u32) -> Vec<Range<u32>> {
        let first = self.first.min(self.first_uncut_row());
        vec![self.anchored.start.min(first)..self.anchored.end.min(first), first..length]
    }
}

#[test]
fn no_row_goes_before_its_checkpoint_is_cut_and_few_stay_longer() {
    let window = Window { tokens: 300, row_bytes: 1 };
    for pass in [1, 37, 512] {
        let mut sliding = Sliding::new(window, 0);
        let mut is_held = Vec::new();
        let mut cut = Vec::new();
        let checkpoints = [pass * 2, pass * 3, pass * 20];
        for length in (1..=1000).map(|passes| passes * pass) {
            is_held.resize(length as usize, true);
            assert!(is_held.iter().filter(|&&it| it).count() <= 300 + 256 + pass as usize);
            if checkpoints.contains(&length) {
                sliding.note_checkpoint(length);
            }
            for at in sliding.take_due(length).unwrap_or_default() {
                assert!(window.rows_at(at).all(|row| is_held[row as usize]), "{pass}: {at}");
                cut.push(at);
            }
            for rows in sliding.slide(length) {
                is_held[rows.start as usize..rows.end as usize].fill(false);
            }
            assert!(sliding.reaches_back_to(length.saturating_sub(SLIDE_TOKENS)));
            if length > 20_000 {
                break;
            }
        }
        assert_eq!(cut, checkpoints);
    }
}
