//! One slot's share of the memory that the worker maps too: its attention rows, and its lane.

use std::ops::Range;

use crate::domain::{ErrorKind, Result};
use crate::layout::Size;
use crate::protocol::Ready;
use crate::sys::{SharedMemory, View, copy_uncached, gather};

pub struct SlotMemory {
    /// Each attention plane, and the bytes of one of its rows.
    planes: Vec<(View, usize)>,
    pub lane: View,
    /// The room for each checkpoint in the lane.
    stride: usize,
    /// Nothing beyond this takes memory.
    pub used: Size,
}

/// Where one piece goes: a place for each of its parts, and how long that part is in the piece.
pub struct Place<'a>(Vec<(&'a mut [u8], usize)>);

impl Place<'_> {
    pub fn fill(&mut self, mut piece: &[u8]) {
        for (place, length) in &mut self.0 {
            let part = piece.split_off(..*length).expect("the piece's size was checked");
            copy_uncached(place, &part[..place.len()]);
        }
    }
}

impl SlotMemory {
    /// One for each slot.
    pub fn map(memory: &SharedMemory, ready: &Ready) -> anyhow::Result<Vec<Self>> {
        let places = ready.slots.iter().flat_map(|slot| {
            slot.attention.iter().map(|plane| plane.all()).chain([slot.lane.clone()])
        });
        let mut views = memory.views(&Vec::from_iter(places))?.into_iter();
        let slots = ready.slots.iter().map(|slot| Self {
            planes: slot
                .attention
                .iter()
                .zip(&mut views)
                .map(|(it, view)| (view, it.row_bytes))
                .collect(),
            lane: views.next().expect("a view for each place"),
            stride: ready.checkpoint_stride,
            used: Size::default(),
        });
        Ok(slots.collect())
    }

    /// The rows of these tokens, plane after plane.
    pub fn cut(&self, tokens: Range<u32>) -> Vec<u8> {
        let (start, end) = (tokens.start as usize, tokens.end as usize);
        gather(self.planes.iter().map(|(plane, row)| &plane[start * row..end * row]))
    }

    /// Where each span goes as far as row `end`, and then the checkpoint. The spans follow each other.
    pub fn places(
        &mut self,
        spans: &[Range<u32>],
        end: u32,
        checkpoint: usize,
    ) -> Result<Vec<Place<'_>>> {
        let misfit =
            || ErrorKind::Corrupt.because("a stored piece does not fit this model's slots");
        self.used = self.used.max(Size { tokens: end, checkpoints: 1 });
        let first = spans.first().map_or(0, |span| span.start as usize);
        let mut places = Vec::from_iter(spans.iter().map(|_| Place(Vec::new())));
        for (plane, row) in &mut self.planes {
            let mut rest = plane.get_mut(first * *row..end as usize * *row).ok_or_else(misfit)?;
            for (span, Place(parts)) in spans.iter().zip(&mut places) {
                let length = span.len() * *row;
                let rows = rest.split_off_mut(..length.min(rest.len())).unwrap_or_default();
                parts.push((rows, length));
            }
        }
        let lane = self.lane[..self.stride].get_mut(..checkpoint).ok_or_else(misfit)?;
        places.push(Place(vec![(lane, checkpoint)]));
        Ok(places)
    }

    /// Gives back the pages beyond `size`.
    pub fn shrink(&mut self, size: Size) {
        if size.tokens < self.used.tokens {
            for (plane, row) in &mut self.planes {
                plane.discard(size.tokens as usize * *row..plane.len());
            }
            self.used.tokens = size.tokens;
        }
        if size.checkpoints < self.used.checkpoints {
            self.lane.discard(size.checkpoints * self.stride..self.lane.len());
            self.used.checkpoints = size.checkpoints;
        }
    }
}
