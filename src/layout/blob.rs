//! The map of one engine blob: where its headers and its payload lie.
//!
//! The same map builds a blob for a restore and checks one from a capture, so nothing is stored
//! that could not be put back byte for byte.

use std::ops::Range;

use super::shape::{Cache, Layout, Sections, Table};
use crate::domain::Token;
use crate::sys::gather;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Whole,
    /// Without the attention cache.
    Checkpoint,
}

#[derive(Debug, Default)]
pub struct Blob {
    pub len: usize,
    headers: Vec<(usize, Vec<u8>)>,
    /// The offset and row size of each attention plane.
    planes: Vec<(usize, usize)>,
    checkpoint: Vec<Range<usize>>,
}

impl Layout {
    /// The blob that restores `tokens` into `slot`, if a checkpoint of that size can belong to it.
    pub fn blob_to_restore(
        &self,
        extent: Extent,
        slot: u32,
        tokens: &[Token],
        checkpoint: usize,
    ) -> Option<Blob> {
        let Some(sections) = &self.sections else { return Some(Blob::unparsed(checkpoint)) };
        let window = sections.window_cells(tokens.len() as u32, checkpoint)?;
        Some(self.map(sections, extent, slot, tokens, window))
    }

    /// The map of `bytes`, if they are the state of `tokens` in `slot`, cell by cell in order.
    pub fn blob_captured(
        &self,
        extent: Extent,
        slot: u32,
        tokens: &[Token],
        bytes: &[u8],
    ) -> Option<Blob> {
        let Some(sections) = &self.sections else { return Some(Blob::unparsed(bytes.len())) };
        let map = |window| self.map(sections, extent, slot, tokens, window);
        let blob = match &sections.window {
            None => map(0),
            Some(cache) => {
                let cell_bytes = cell(cache, 0, 0, 0).count() * 4 + sections.window_row_bytes();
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
        window: u32,
    ) -> Blob {
        let mut blob = Blob::default();
        let count = tokens.len() as u32;
        blob.words([self.magic, slot]);
        if let (Some(cache), Extent::Whole) = (&sections.attention, extent) {
            let planes = blob.cache(cache, self.slots, slot, tokens, 0);
            blob.planes =
                planes.into_iter().map(|rows| (rows.start, rows.len() / tokens.len())).collect();
        }
        if let Some(cache) = &sections.window {
            blob.checkpoint = blob.cache(cache, self.slots, slot, tokens, count - window);
        }
        if let Some(table) = &sections.recurrent {
            // One cell, at the last position, listing no sequence.
            blob.words([1, count - 1, 0]);
            let rows = blob.table(table, 1);
            blob.checkpoint.extend(rows);
        }
        blob
    }
}

fn cell(
    cache: &Cache,
    slot: u32,
    position: u32,
    token: Token,
) -> impl Iterator<Item = u32> + use<> {
    let axes = cache.axes.then_some([position, position, token]);
    [position, 1].into_iter().chain(axes.into_iter().flatten()).chain([slot])
}

impl Blob {
    fn unparsed(len: usize) -> Self {
        Self { len, checkpoint: std::iter::once(0..len).collect(), ..Self::default() }
    }

    fn words(&mut self, words: impl IntoIterator<Item = u32>) {
        let bytes: Vec<u8> = words.into_iter().flat_map(u32::to_le_bytes).collect();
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
        first: u32,
    ) -> Vec<Range<usize>> {
        let positions = first..tokens.len() as u32;
        let cells = positions.len();
        self.words([slots].into_iter().chain((0..slot).map(|_| 0)).chain([cells as u32]));
        self.words(
            positions.flat_map(|position| cell(cache, slot, position, tokens[position as usize])),
        );
        let planes = self.table(&cache.table, cells);
        self.words((slot + 1..slots).map(|_| 0));
        planes
    }

    fn table(&mut self, table: &Table, cells: usize) -> Vec<Range<usize>> {
        self.words(table.header.iter().copied());
        let planes = table.planes.iter().map(|plane| {
            let row_bytes = plane.row_bytes as u64;
            self.words([plane.element, row_bytes as u32, (row_bytes >> 32) as u32]);
            let start = self.len;
            self.len += plane.row_bytes * cells;
            start..self.len
        });
        planes.collect()
    }

    fn span(&self, tokens: &Range<u32>) -> impl Iterator<Item = Range<usize>> {
        let (start, end) = (tokens.start as usize, tokens.end as usize);
        self.planes.iter().map(move |&(offset, row)| offset + start * row..offset + end * row)
    }

    /// The attention rows of these tokens, plane after plane.
    pub fn cut_span(&self, bytes: &[u8], tokens: &Range<u32>) -> Vec<u8> {
        gather(self.span(tokens).map(|rows| &bytes[rows]))
    }

    pub fn cut_checkpoint(&self, bytes: &[u8]) -> Vec<u8> {
        gather(self.checkpoint.iter().map(|rows| &bytes[rows.clone()]))
    }

    /// Writes the headers into `lane` and returns the places of each span's planes, then of the
    /// checkpoint's. The spans are in order and do not overlap.
    pub fn frame<'a>(&self, lane: &'a mut [u8], spans: &[Range<u32>]) -> Vec<Vec<&'a mut [u8]>> {
        for (at, header) in &self.headers {
            lane[*at..][..header.len()].copy_from_slice(header);
        }
        let mut gaps: Vec<(Range<usize>, usize)> = Vec::new();
        for (piece, tokens) in spans.iter().enumerate() {
            gaps.extend(self.span(tokens).map(|rows| (rows, piece)));
        }
        gaps.extend(self.checkpoint.iter().map(|rows| (rows.clone(), spans.len())));
        gaps.sort_by_key(|(rows, _)| rows.start);

        let mut places: Vec<Vec<&mut [u8]>> = (0..=spans.len()).map(|_| Vec::new()).collect();
        let (mut rest, mut offset) = (lane, 0);
        for (rows, piece) in gaps {
            let (place, after) = rest[rows.start - offset..].split_at_mut(rows.len());
            places[piece].push(place);
            (rest, offset) = (after, rows.end);
        }
        places
    }
}
