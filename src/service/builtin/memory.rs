//! One slot's share of the memory that the worker maps too: its attention rows, and its lane.

use std::ops::Range;

use crate::domain::{ErrorKind, Result};
use crate::layout::{Element, Layout, Rows, Size};
use crate::protocol::{Parked, Ready};
use crate::sys::{SharedMemory, View, copy_uncached, gather};

/// This much is checked and then copied, while it is in the CPU's cache. Every kind of number, and
/// every block of quantised ones, fits in it a whole number of times.
const STRETCH: usize = 34 << 10;

pub struct SlotMemory {
    /// Each attention plane, and the shape of its rows.
    planes: Vec<(View, Rows)>,
    pub lane: View,
    /// The room for each checkpoint in the lane.
    stride: usize,
    /// Nothing beyond this takes memory.
    pub used: Size,
}

/// What a job had in its slot, while it has none.
pub struct ParkedMemory {
    planes: Vec<Vec<u8>>,
    /// Each with its offset in the lane.
    checkpoints: Vec<(usize, Vec<u8>)>,
    used: Size,
}

/// Where one piece goes.
#[derive(Default)]
pub struct Place<'a>(Vec<Part<'a>>);

struct Part<'a> {
    /// It may be shorter than the part, whose rest is then not needed.
    to: &'a mut [u8],
    length: usize,
    /// Absent for a state that is not understood.
    element: Option<Element>,
}

impl Place<'_> {
    /// Stops at NaN or infinity, so that none gets into the slot.
    pub fn fill(&mut self, mut piece: &[u8]) -> Result<()> {
        for Part { to, length, element } in &mut self.0 {
            let part = piece.split_off(..*length).expect("the piece's size was checked");
            let needed = part[..to.len()].chunks(STRETCH);
            for (to, from) in to.chunks_mut(STRETCH).zip(needed) {
                if element.is_some_and(|element| !element.all_finite(from)) {
                    return Err(ErrorKind::Corrupt.because(
                        "a piece of the state holds NaN or infinity; send `rebuild: true` to \
                         recompute it, or delete it",
                    ));
                }
                copy_uncached(to, from);
            }
        }
        Ok(())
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
            planes: slot.attention.iter().zip(&mut views).map(|(it, view)| (view, *it)).collect(),
            lane: views.next().expect("a view for each place"),
            stride: ready.checkpoint_stride,
            used: Size::default(),
        });
        Ok(slots.collect())
    }

    /// The rows of these tokens, plane after plane.
    pub fn cut(&self, tokens: Range<u32>) -> Vec<u8> {
        let (start, end) = (tokens.start as usize, tokens.end as usize);
        gather(
            self.planes
                .iter()
                .map(|(plane, shape)| &plane[start * shape.row_bytes..end * shape.row_bytes]),
        )
    }

    /// Where each span goes as far as row `end`, and then the checkpoint. The spans follow each other.
    pub fn places(
        &mut self,
        layout: &Layout,
        spans: &[Range<u32>],
        end: u32,
        checkpoint: usize,
    ) -> Result<Vec<Place<'_>>> {
        let misfit =
            || ErrorKind::Corrupt.because("a stored piece does not fit this model's slots");
        self.used = self.used.max(Size { tokens: end, checkpoints: 1 });
        let first = spans.first().map_or(0, |span| span.start as usize);
        let mut places = Vec::from_iter(spans.iter().map(|_| Place::default()));
        for (plane, Rows { row_bytes: row, element, .. }) in &mut self.planes {
            let mut rest = plane.get_mut(first * *row..end as usize * *row).ok_or_else(misfit)?;
            for (span, Place(parts)) in spans.iter().zip(&mut places) {
                let length = span.len() * *row;
                let rows = rest.split_off_mut(..length.min(rest.len())).unwrap_or_default();
                parts.push(Part { to: rows, length, element: Some(*element) });
            }
        }
        let mut lane = self.lane[..self.stride].get_mut(..checkpoint).ok_or_else(misfit)?;
        let parts = match layout.checkpoint_planes(checkpoint) {
            Some(planes) => Vec::from_iter(planes.into_iter().map(|(element, length)| {
                let to = lane.split_off_mut(..length).expect("the planes add up to the checkpoint");
                Part { to, length, element: Some(element) }
            })),
            None => vec![Part { to: lane, length: checkpoint, element: None }],
        };
        places.push(Place(parts));
        Ok(places)
    }

    /// Each part's pages are given back as soon as it is copied, so a job's claim covers the move.
    pub fn move_out(&mut self, left: &Parked) -> ParkedMemory {
        let take = |view: &mut View, place: Range<usize>| {
            let bytes = gather([&view[place.clone()]].into_iter());
            view.discard(place);
            bytes
        };
        let rows = left.evaluated as usize;
        let planes =
            self.planes.iter_mut().map(|(plane, shape)| take(plane, 0..rows * shape.row_bytes));
        let checkpoints =
            left.lane.iter().map(|place| (place.start, take(&mut self.lane, place.clone())));
        ParkedMemory {
            planes: planes.collect(),
            checkpoints: checkpoints.collect(),
            used: self.used,
        }
    }

    pub fn move_in(&mut self, parked: ParkedMemory) {
        self.shrink(parked.used);
        self.used = parked.used;
        for ((plane, _), rows) in self.planes.iter_mut().zip(parked.planes) {
            copy_uncached(&mut plane[..rows.len()], &rows);
        }
        for (start, checkpoint) in parked.checkpoints {
            copy_uncached(&mut self.lane[start..][..checkpoint.len()], &checkpoint);
        }
    }

    /// Gives back the pages beyond `size`.
    pub fn shrink(&mut self, size: Size) {
        if size.tokens < self.used.tokens {
            for (plane, shape) in &mut self.planes {
                plane.discard(size.tokens as usize * shape.row_bytes..plane.len());
            }
            self.used.tokens = size.tokens;
        }
        if size.checkpoints < self.used.checkpoints {
            self.lane.discard(size.checkpoints * self.stride..self.lane.len());
            self.used.checkpoints = size.checkpoints;
        }
    }
}
