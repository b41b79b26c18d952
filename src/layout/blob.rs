//! The map of one engine blob: where its headers and its payload lie.
//!
//! The same map builds a blob for a load and checks one from a save, so nothing is stored
//! that could not be put back byte for byte.

use std::ops::Range;

use super::planes::{Planes, Rows};
use super::shape::{Cache, Layout, Sections, Table};
use crate::domain::{Position, Tiles, Token, is_picture_token};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Whole,
    /// Without the attention cache: the window and the recurrent state.
    Checkpoint,
}

#[derive(Debug, Default)]
pub struct Blob {
    pub len: usize,
    headers: Vec<(usize, Vec<u8>)>,
    pub planes: Planes,
    /// The rows in each of the window's planes: the first run, and then the second.
    pub window_rows: [Range<u32>; 2],
}

impl Layout {
    /// The blob that loads `tokens` into `slot`. Its window fills the cells that they would have.
    ///
    /// A full ring has the next token's row too. The engine goes on from the cell that was last
    /// freed, so the slot must be truncated to `tokens`.
    pub fn blob_to_load(&self, extent: Extent, slot: u32, tokens: &[Token]) -> Option<Blob> {
        let count = tokens.len() as u32;
        let window = match self.ring {
            Some(cells) if cells <= count => count + 1 - cells..count + 1,
            _ => 0..count,
        };
        Some(self.map(self.sections.as_ref()?, extent, slot, tokens, window))
    }

    /// The map of `bytes`, if they are the state of `tokens` in `slot`, cell by cell in order.
    pub fn blob_saved(
        &self,
        extent: Extent,
        slot: u32,
        tokens: &[Token],
        bytes: &[u8],
    ) -> Option<Blob> {
        let sections = self.sections.as_ref()?;
        let count = tokens.len() as u32;
        let map = |cells| self.map(sections, extent, slot, tokens, count - cells..count);
        let blob = match &sections.window {
            None => map(0),
            Some(cache) => {
                let any_cell = cell(cache, 0, Tiles::default().position(0), 0);
                let cell_bytes = any_cell.count() * 4 + sections.window_row_bytes();
                let cells = 1 + bytes.len().checked_sub(map(1).len)? / cell_bytes;
                map(cells.min(tokens.len()) as u32)
            }
        };
        let holds = |(at, header): &(usize, Vec<u8>)| bytes[*at..].starts_with(header);
        (blob.len == bytes.len() && blob.headers.iter().all(holds)).then_some(blob)
    }

    fn map(
        &self,
        sections: &Sections,
        extent: Extent,
        slot: u32,
        tokens: &[Token],
        window: Range<u32>,
    ) -> Blob {
        let mut blob = Blob::default();
        let count = tokens.len() as u32;
        let tiles = Tiles::of(tokens);
        blob.words([self.magic, slot]);
        if let (Some(cache), Extent::Whole) = (&sections.attention, extent) {
            blob.planes.attention =
                blob.cache(cache, self.slots, slot, tokens, &tiles, [0..count, 0..0]);
        }
        if let Some(cache) = &sections.window {
            let last_lap =
                self.ring.map_or(0, |cells| window.end.saturating_sub(1) / cells * cells);
            let turn = last_lap.max(window.start);
            let runs = [turn..window.end, window.start..turn];
            blob.planes.window = blob.cache(cache, self.slots, slot, tokens, &tiles, runs.clone());
            blob.window_rows = runs;
        }
        if let Some(table) = &sections.recurrent {
            // One cell, at the last position, listing no sequence.
            blob.words([1, tiles.position(count - 1).time, 0]);
            blob.planes.recurrent = blob.table(table, 1);
        }
        blob
    }
}

fn cell(
    cache: &Cache,
    slot: u32,
    Position { time, line, column }: Position,
    token: Token,
) -> impl Iterator<Item = u32> + use<> {
    // The engine never sees a picture token, and notes -1.
    let token = if is_picture_token(token) { u32::MAX } else { token };
    let axes = cache.axes.then_some([column, line, token]);
    [time, 1].into_iter().chain(axes.into_iter().flatten()).chain([slot])
}

impl Blob {
    /// The window's `rows` that it has, in two runs, each with its cells.
    pub fn window_cells(&self, rows: &Range<u32>) -> [(Range<u32>, Range<u32>); 2] {
        let mut first_cell = 0;
        self.window_rows.clone().map(|run| {
            let within = |row: u32| row.clamp(run.start, run.end);
            let cell = |row: u32| first_cell + within(row) - run.start;
            let found = (within(rows.start)..within(rows.end), cell(rows.start)..cell(rows.end));
            first_cell += run.len() as u32;
            found
        })
    }

    pub fn write_headers(&self, bytes: &mut [u8]) {
        for (at, header) in &self.headers {
            bytes[*at..][..header.len()].copy_from_slice(header);
        }
    }

    fn words(&mut self, words: impl IntoIterator<Item = u32>) {
        let mut bytes = Vec::new();
        // Collecting nested iterators byte by byte would take a tenth of a restore.
        words.into_iter().for_each(|word| bytes.extend_from_slice(&word.to_le_bytes()));
        let at = self.len;
        self.len += bytes.len();
        self.headers.push((at, bytes));
    }

    /// A cache lists a stream for every slot, of which only this slot's has cells.
    fn cache(
        &mut self,
        cache: &Cache,
        slots: u32,
        slot: u32,
        tokens: &[Token],
        tiles: &Tiles,
        [first, second]: [Range<u32>; 2],
    ) -> Vec<Rows> {
        let cells = (first.len() + second.len()) as u32;
        let token = |row: u32| tokens.get(row as usize).copied().unwrap_or_default();
        self.words([slots].into_iter().chain((0..slot).map(|_| 0)).chain([cells]));
        self.words(
            first.chain(second).flat_map(|row| cell(cache, slot, tiles.position(row), token(row))),
        );
        let planes = self.table(&cache.table, cells);
        self.words((slot + 1..slots).map(|_| 0));
        planes
    }

    fn table(&mut self, table: &Table, count: u32) -> Vec<Rows> {
        self.words(table.header.iter().copied());
        let planes = table.planes.iter().map(|plane| {
            let row_bytes = plane.row_bytes as u64;
            self.words([plane.element.0, row_bytes as u32, (row_bytes >> 32) as u32]);
            let rows =
                Rows { start: self.len, row_bytes: plane.row_bytes, count, element: plane.element };
            self.len = rows.all().end;
            rows
        });
        planes.collect()
    }
}
