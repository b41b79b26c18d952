//! One slot's share of the memory that the worker maps too: its rows, and its lane.

use std::ops::Range;
use std::sync::Arc;

use super::blanks::Blanks;
use crate::domain::{ErrorKind, Result};
use crate::layout::{Element, Layout, Rows, Size, Window};
use crate::protocol::{Parked, Ready};
use crate::sys::{SharedMemory, View, copy_uncached, gather};

/// This much is checked and then copied, while it is in the CPU's cache. Every kind of number, and
/// every block of quantised ones, fits in it a whole number of times.
const STRETCH: usize = 34 << 10;

pub struct SlotMemory {
    pub attention: Cache,
    pub window: Cache,
    lane: View,
    blanks: Arc<Blanks>,
    /// The room for each checkpoint in the lane.
    stride: usize,
    /// Nothing beyond this takes memory.
    pub used: Size,
}

/// Each plane, and the shape of its rows. A token's row is its position.
pub struct Cache(Vec<(View, Rows)>);

/// What a job had in its slot, while it has none.
pub struct ParkedMemory {
    attention: Vec<Moved>,
    window: Vec<Moved>,
    /// Each with its offset in the lane.
    checkpoints: Vec<(usize, Vec<u8>)>,
    used: Size,
}

struct Moved {
    plane: usize,
    offset: usize,
    bytes: Vec<u8>,
}

/// What a slot is to be given of the state after `at` tokens, in the order of its pieces.
#[derive(Default)]
pub struct Delivery {
    pub at: u32,
    pub attention: Vec<Range<u32>>,
    pub window: Vec<Range<u32>>,
    pub lane_bytes: usize,
    /// The last rows of the window, which a checkpoint from before format 3 begins with.
    pub rows_in_checkpoint: u32,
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

fn bytes_of(rows: &Range<u32>, shape: &Rows) -> Range<usize> {
    Rows { start: 0, ..*shape }.rows(rows.clone())
}

/// Gives the pages back as soon as they are copied, so a job's claim covers the move.
fn take(view: &mut View, place: Range<usize>) -> Vec<u8> {
    let bytes = gather([&view[place.clone()]].into_iter());
    view.discard(place);
    bytes
}

impl Cache {
    /// These rows, plane after plane.
    pub fn cut(&self, rows: &Range<u32>) -> Vec<u8> {
        gather(self.0.iter().map(|(plane, shape)| &plane[bytes_of(rows, shape)]))
    }

    /// Where each of the ascending `spans` goes, as far as row `end`.
    fn places(&mut self, spans: &[Range<u32>], end: u32) -> Option<Vec<Place<'_>>> {
        let mut places = Vec::from_iter(spans.iter().map(|_| Place::default()));
        for (plane, Rows { row_bytes, element, .. }) in &mut self.0 {
            let mut rest = plane.get_mut(..end as usize * *row_bytes)?;
            let mut next_row = 0;
            for (span, Place(parts)) in spans.iter().zip(&mut places) {
                rest.split_off_mut(..span.start.checked_sub(next_row)? as usize * *row_bytes)?;
                let length = span.len() * *row_bytes;
                let to = rest.split_off_mut(..length.min(rest.len()))?;
                parts.push(Part { to, length, element: Some(*element) });
                next_row = span.end;
            }
        }
        Some(places)
    }

    fn discard(&mut self, rows: Range<u32>) {
        self.0.iter_mut().for_each(|(plane, shape)| plane.discard(bytes_of(&rows, shape)));
    }

    fn move_out(&mut self, stretches: &[Range<u32>]) -> Vec<Moved> {
        let mut moved = Vec::new();
        for (plane, (view, shape)) in self.0.iter_mut().enumerate() {
            for place in stretches.iter().map(|rows| bytes_of(rows, shape)) {
                moved.push(Moved { plane, offset: place.start, bytes: take(view, place) });
            }
        }
        moved
    }

    fn move_in(&mut self, moved: Vec<Moved>) {
        for Moved { plane, offset, bytes } in moved {
            copy_uncached(&mut self.0[plane].0[offset..][..bytes.len()], &bytes);
        }
    }
}

impl SlotMemory {
    /// One for each slot.
    pub fn map(
        memory: &SharedMemory,
        ready: &Ready,
        blanks: &Arc<Blanks>,
    ) -> anyhow::Result<Vec<Self>> {
        let places = ready.slots.iter().flat_map(|slot| {
            slot.attention.iter().chain(&slot.window).map(Rows::all).chain([slot.lane.clone()])
        });
        let mut views = memory.views(&Vec::from_iter(places))?.into_iter();
        let slots = ready.slots.iter().map(|slot| {
            let mut cache = |planes: &[Rows]| {
                Cache(planes.iter().zip(&mut views).map(|(shape, view)| (view, *shape)).collect())
            };
            Self {
                attention: cache(&slot.attention),
                window: cache(&slot.window),
                lane: views.next().expect("a view for each place"),
                blanks: blanks.clone(),
                stride: ready.checkpoint_stride,
                used: Size::default(),
            }
        });
        Ok(slots.collect())
    }

    pub fn cut_checkpoint(&self, place: Range<usize>) -> Vec<u8> {
        self.blanks.copy(&self.lane[place])
    }

    /// Where each piece goes. The rows outside the new `window` are given back.
    pub fn places(
        &mut self,
        layout: &Layout,
        window: Window,
        delivery: &Delivery,
    ) -> Result<Vec<Place<'_>>> {
        let misfit =
            || ErrorKind::Corrupt.because("a stored piece does not fit this model's slots");
        let Delivery { at, rows_in_checkpoint, .. } = *delivery;
        self.used = self.used.max(Size { tokens: at, checkpoints: 1 });
        self.window.discard(0..window.rows_at(at).start);
        self.window.discard(at..u32::MAX);
        let in_checkpoint = at - rows_in_checkpoint..at;
        if !in_checkpoint.is_empty() {
            // They may be fewer than the window, whose other rows are somebody else's.
            let masked = window.rows_at(at).start..in_checkpoint.start;
            self.window
                .0
                .iter_mut()
                .for_each(|(plane, shape)| plane.zero(bytes_of(&masked, shape)));
        }

        let mut places = self.attention.places(&delivery.attention, at).ok_or_else(misfit)?;
        let window_spans = [&delivery.window[..], &[in_checkpoint]].concat();
        places.extend(self.window.places(&window_spans, at).ok_or_else(misfit)?);
        let Place(checkpoint) = places.last_mut().expect("the checkpoint comes last");
        let planes = match layout.recurrent_planes() {
            Some(planes) => Vec::from_iter(planes.into_iter().map(|(it, bytes)| (Some(it), bytes))),
            None => vec![(None, delivery.lane_bytes)],
        };
        let mut lane = &mut self.lane[..self.stride];
        for (element, length) in planes {
            let to = lane.split_off_mut(..length).ok_or_else(misfit)?;
            checkpoint.push(Part { to, length, element });
        }
        Ok(places)
    }

    pub fn move_out(&mut self, left: &Parked) -> ParkedMemory {
        let checkpoints =
            left.lane.iter().map(|place| (place.start, take(&mut self.lane, place.clone())));
        ParkedMemory {
            checkpoints: checkpoints.collect(),
            attention: self.attention.move_out(std::slice::from_ref(&(0..left.evaluated))),
            window: self.window.move_out(&left.window),
            used: self.used,
        }
    }

    pub fn move_in(&mut self, parked: ParkedMemory) {
        self.shrink(parked.used);
        self.used = parked.used;
        self.attention.move_in(parked.attention);
        self.window.discard(0..u32::MAX);
        self.window.move_in(parked.window);
        for (start, checkpoint) in parked.checkpoints {
            copy_uncached(&mut self.lane[start..][..checkpoint.len()], &checkpoint);
        }
    }

    /// Gives back the pages beyond `size`.
    pub fn shrink(&mut self, size: Size) {
        if size.tokens < self.used.tokens {
            self.attention.discard(size.tokens..u32::MAX);
            self.window.discard(size.tokens..u32::MAX);
            self.used.tokens = size.tokens;
        }
        if size.checkpoints < self.used.checkpoints {
            self.lane.discard(size.checkpoints * self.stride..self.lane.len());
            self.used.checkpoints = size.checkpoints;
        }
    }
}
