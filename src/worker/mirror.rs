//! A copy in shared memory of the rows of a cache that is on a GPU, so that the server reads and
//! writes them as it does any other's. For a cache in shared memory it has no planes.

use std::io;
use std::ops::Range;

use crate::layout::{Blob, Planes, Rows};
use crate::sys::{SharedMemory, View};

pub struct Mirror {
    attention: Vec<View>,
    /// Each with the bytes of a row.
    window: Vec<(View, usize)>,
    /// The window's rows from here on are not the present job's.
    window_end: u32,
}

impl Mirror {
    pub fn map(memory: &SharedMemory, planes: &Planes) -> io::Result<Self> {
        let views = |planes: &[Rows]| memory.views(&Vec::from_iter(planes.iter().map(Rows::all)));
        let row_bytes = planes.window.iter().map(|plane| plane.row_bytes);
        let window = views(&planes.window)?.into_iter().zip(row_bytes).collect();
        Ok(Self { attention: views(&planes.attention)?, window, window_end: 0 })
    }

    pub fn has_attention(&self) -> bool {
        !self.attention.is_empty()
    }

    /// Fills a blob's attention planes, and the rows of its `window`.
    pub fn fill(&mut self, blob: &mut [u8], map: &Blob, window: Range<u32>) {
        for (plane, view) in map.planes.attention.iter().zip(&self.attention) {
            blob[plane.all()].copy_from_slice(&view[..plane.all().len()]);
        }
        for (plane, (view, row_bytes)) in map.planes.window.iter().zip(&self.window) {
            for (rows, cells) in map.window_cells(&window) {
                blob[plane.rows(cells)].copy_from_slice(&view[bytes(&rows, *row_bytes)]);
            }
        }
        self.window_end = window.end;
    }

    /// Takes a blob's attention rows from `from` on, and says whether they are finite.
    pub fn take_attention(&mut self, blob: &[u8], planes: &Planes, from: u32) -> bool {
        let mut is_finite = true;
        for (plane, view) in planes.attention.iter().zip(&mut self.attention) {
            let rows = &blob[plane.rows(from..u32::MAX)];
            is_finite &= plane.element.all_finite(rows);
            view[plane.all().len() - rows.len()..][..rows.len()].copy_from_slice(rows);
        }
        is_finite
    }

    /// Takes a blob's `window`, and says whether it is finite. One that goes by chunks has only its
    /// last rows, and the others must not be left as somebody else's.
    pub fn take_window(&mut self, blob: &[u8], map: &Blob, window: Range<u32>) -> bool {
        let mut is_finite = true;
        for (plane, (view, row_bytes)) in map.planes.window.iter().zip(&mut self.window) {
            let first = window.end - plane.count;
            let masked = window.start.max(self.window_end).min(first)..first;
            view[bytes(&masked, *row_bytes)].fill(0);
            is_finite &= plane.element.all_finite(&blob[plane.all()]);
            for (rows, cells) in map.window_cells(&(first..window.end)) {
                view[bytes(&rows, *row_bytes)].copy_from_slice(&blob[plane.rows(cells)]);
            }
        }
        self.window_end = window.end;
        is_finite
    }

    pub fn discard_window(&mut self, rows: Range<u32>) {
        for (view, row_bytes) in &mut self.window {
            view.discard(bytes(&rows, *row_bytes));
        }
    }

    pub fn truncate(&mut self, length: u32) {
        self.window_end = self.window_end.min(length);
    }
}

fn bytes(rows: &Range<u32>, row_bytes: usize) -> Range<usize> {
    rows.start as usize * row_bytes..rows.end as usize * row_bytes
}
