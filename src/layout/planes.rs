//! Where a slot's payload lies, in a blob or in the engine's cache.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Element;

/// One plane's rows, one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rows {
    pub start: usize,
    pub row_bytes: usize,
    pub count: u32,
    pub element: Element,
}

impl Rows {
    pub fn all(&self) -> Range<usize> {
        self.rows(0..self.count)
    }

    /// The bytes of as many of these rows as there are.
    pub fn rows(&self, rows: Range<u32>) -> Range<usize> {
        let at =
            |row: u32| self.start + row.min(rows.end).min(self.count) as usize * self.row_bytes;
        at(rows.start)..at(rows.end)
    }
}

/// In the order of a blob.
#[derive(Clone, Debug, Default)]
pub struct Planes {
    pub attention: Vec<Rows>,
    pub window: Vec<Rows>,
    pub recurrent: Vec<Rows>,
}

impl Planes {
    /// The same planes at `places`, if there is one of the right size for each that is not empty.
    pub fn moved_to(mut self, places: &[Range<usize>]) -> Option<Self> {
        let mut places = places.iter();
        for plane in self.attention.iter_mut().chain(&mut self.window).chain(&mut self.recurrent) {
            plane.start = match plane.all().len() {
                0 => 0,
                length => places.next().filter(|place| place.len() == length)?.start,
            };
        }
        places.next().is_none().then_some(self)
    }

    /// With `count` rows in each plane of a cache. A recurrent state has no fixed place.
    pub fn extended(self, count: u32) -> Self {
        let extend =
            |planes: Vec<Rows>| planes.into_iter().map(|it| Rows { count, ..it }).collect();
        Self {
            attention: extend(self.attention),
            window: extend(self.window),
            recurrent: Vec::new(),
        }
    }

    pub fn starts_like(&self, other: &Self) -> bool {
        let mut pairs = self
            .attention
            .iter()
            .zip(&other.attention)
            .chain(self.window.iter().zip(&other.window));
        pairs.all(|(ours, theirs)| ours.start == theirs.start)
    }
}
