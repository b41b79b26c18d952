//! Moves state into and out of the engine's slots.
//!
//! A cache in shared memory is saved and loaded by its headers alone. The server reads and writes
//! its rows in place, and recurrent state passes through the slot's lane. A cache on a GPU is
//! saved and loaded whole, and the server sees a mirror of its rows.
//!
//! A token's cell depends on its index alone, in a sliding window and in a GPU's ring too. So a
//! restored slot is laid out like one that kept its state, and rounds alike.
//!
//! What a job has computed is checked here before the server can read it. A slot in which NaN or
//! infinity is found is *poisoned* until it has been scrubbed.

use std::ops::Range;

use anyhow::{Context as _, ensure};

use super::mirror::Mirror;
use crate::domain::{Tiles, Token};
use crate::engine::{Context, Part};
use crate::layout::{Extent, Layout, Planes, Window};
use crate::protocol::{Origin, Start};
use crate::sys::{View, copy_uncached, scratch};

/// One slot's share of the shared memory.
pub struct Slot {
    pub lane: View,
    pub mirror: Mirror,
    /// Where the slot's rows lie in a cache that is in shared memory.
    pub planes: Planes,
    pub is_poisoned: bool,
}

pub struct Slots<'a> {
    pub context: &'a mut Context,
    pub layout: &'a Layout,
    pub all: &'a mut [Slot],
    pub window: Window,
    /// The room for each checkpoint in a lane.
    pub stride: usize,
}

/// A checkpoint in a lane, and its position.
pub type Taken = (u32, Range<usize>);

fn part(extent: Extent) -> Part {
    if extent == Extent::Whole { Part::Whole } else { Part::Partial }
}

/// Where the engine keeps the rows of an empty slot, as far as `cells`.
pub fn find_planes(
    context: &mut Context,
    layout: &Layout,
    slot: u32,
    cells: u32,
) -> anyhow::Result<Planes> {
    let Some(blob) = layout.blob_to_load(Extent::Whole, slot, &[0]) else {
        return Ok(Planes::default());
    };
    let mut bytes = scratch(blob.len)?;
    blob.write_headers(&mut bytes);
    let places = context.load_headers(slot, Part::Whole, &bytes)?;
    context.truncate(slot, 0)?;
    Ok(blob.planes.moved_to(&places).context(MISPLACED)?.extended(cells))
}

const MISPLACED: &str = "the engine's state is not laid out as it was at start";

impl Slots<'_> {
    pub fn start(
        &mut self,
        Start { slot, at, from }: Start,
        tokens: &[Token],
    ) -> anyhow::Result<()> {
        self.context.place(slot, Tiles::of(tokens));
        let tokens = &tokens[..at as usize];
        match from {
            Origin::Slot => {}
            Origin::Checkpoint(length) => self.load(slot, Extent::Checkpoint, tokens, 0..length)?,
            Origin::Whole(length) => self.load(slot, Extent::Whole, tokens, 0..length)?,
        }
        self.truncate(slot, at)
    }

    /// Makes the slot hold `tokens`, whose rows are there, with the checkpoint at this place in its lane.
    pub fn load(
        &mut self,
        slot: u32,
        extent: Extent,
        tokens: &[Token],
        place: Range<usize>,
    ) -> anyhow::Result<()> {
        let own = &mut self.all[slot as usize];
        let mut checkpoint = &own.lane[place];
        let Some(blob) = self.layout.blob_to_load(extent, slot, tokens) else {
            return self.context.load(slot, Part::Whole, checkpoint);
        };
        let recurrent_bytes = blob.planes.recurrent.iter().map(|plane| plane.all().len());
        ensure!(checkpoint.len() == recurrent_bytes.sum::<usize>(), "a checkpoint misfits");
        let mut fill = |to: &mut [u8]| {
            to.copy_from_slice(checkpoint.split_off(..to.len()).expect("its size was checked"))
        };
        let mut bytes = scratch(blob.len)?;
        blob.write_headers(&mut bytes);
        if self.context.cache().is_none() {
            own.mirror.fill(&mut bytes, &blob, self.window.rows_at(tokens.len() as u32));
            blob.planes.recurrent.iter().for_each(|plane| fill(&mut bytes[plane.all()]));
            self.context.load(slot, part(extent), &bytes)?;
            return self.context.truncate(slot, tokens.len() as u32);
        }
        let places = self.context.load_headers(slot, part(extent), &bytes)?;
        let planes = blob.planes.moved_to(&places).filter(|it| it.starts_like(&own.planes));
        let cache = self.context.cache().expect("it is there");
        for plane in planes.context(MISPLACED)?.recurrent {
            fill(cache.bytes(plane.all()));
        }
        Ok(())
    }

    /// Writes a checkpoint of the slot, which holds `tokens`, as the lane's `index`th. The window's
    /// rows stay where they are.
    pub fn checkpoint(
        &mut self,
        slot: u32,
        tokens: &[Token],
        index: usize,
    ) -> anyhow::Result<Taken> {
        let (start, at) = (index * self.stride, tokens.len() as u32);
        let own = &mut self.all[slot as usize];
        let room = &mut own.lane[start..][..self.stride];
        if !self.layout.is_understood() {
            return Ok((at, start..start + self.context.save(slot, Part::Whole, room)?));
        }
        let mut bytes = scratch(self.context.state_size(slot, Part::Partial))?;
        let places = self.context.save_headers(slot, Part::Partial, &mut bytes)?;
        let blob = self.layout.blob_saved(Extent::Checkpoint, slot, tokens, &bytes);
        let blob = blob.context(MISPLACED)?;
        own.is_poisoned |= !own.mirror.take_window(&bytes, &blob, self.window.rows_at(at));
        let mut planes = blob.planes;
        if self.context.cache().is_some() {
            planes = planes.moved_to(&places).context(MISPLACED)?;
        }
        let mut length = 0;
        for plane in &planes.recurrent {
            let row = match self.context.cache() {
                Some(cache) => &*cache.bytes(plane.all()),
                None => &bytes[plane.all()],
            };
            own.is_poisoned |= !plane.element.all_finite(row);
            copy_uncached(&mut room[length..][..row.len()], row);
            length += row.len();
        }
        Ok((at, start..start + length))
    }

    /// Brings the mirror's attention rows, if there are any, up to date from row `from` on.
    pub fn mirror(&mut self, slot: u32, tokens: &[Token], from: u32) -> anyhow::Result<()> {
        let own = &mut self.all[slot as usize];
        if !own.mirror.has_attention() {
            return Ok(());
        }
        let bytes = self.context.save_to_vec(slot, Part::Whole)?;
        let blob =
            self.layout.blob_saved(Extent::Whole, slot, tokens, &bytes).context(MISPLACED)?;
        own.is_poisoned |= !own.mirror.take_attention(&bytes, &blob.planes, from);
        Ok(())
    }

    /// Goes back to `target`, or to the `anchor` before it. Returns where the slot now is.
    pub fn rewind(
        &mut self,
        slot: u32,
        tokens: &[Token],
        target: u32,
        anchor: Option<&Taken>,
    ) -> anyhow::Result<u32> {
        if let Some((at @ 1.., place)) = anchor {
            self.load(slot, Extent::Checkpoint, &tokens[..*at as usize], place.clone())?;
        }
        let at = anchor.map_or(target, |(at, _)| *at);
        let held = self.context.length(slot);
        self.truncate(slot, at)?;
        // A ring that is cut across its end would go on from its first cell.
        if at > 0 && self.layout.ring.is_some_and(|cells| at / cells < held / cells) {
            let kept = &tokens[..at as usize];
            let (_, place) = self.checkpoint(slot, kept, 0)?;
            self.load(slot, Extent::Checkpoint, kept, place)?;
        }
        Ok(at)
    }

    pub fn truncate(&mut self, slot: u32, length: u32) -> anyhow::Result<()> {
        self.discard_window(slot, length..u32::MAX);
        self.all[slot as usize].mirror.truncate(length);
        self.context.truncate(slot, length)
    }

    pub fn discard_window(&mut self, slot: u32, rows: Range<u32>) {
        let own = &mut self.all[slot as usize];
        match self.context.cache() {
            Some(cache) => {
                own.planes.window.iter().for_each(|plane| cache.discard(plane.rows(rows.clone())))
            }
            None => own.mirror.discard_window(rows),
        }
    }

    /// Looks at the rows that a pass has just written, where they can be reached.
    pub fn check_rows(&mut self, slot: u32, rows: Range<u32>) {
        let Some(cache) = self.context.cache() else { return };
        let own = &mut self.all[slot as usize];
        for plane in own.planes.attention.iter().chain(&own.planes.window) {
            own.is_poisoned |= !plane.element.all_finite(cache.bytes(plane.rows(rows.clone())));
        }
    }

    /// Keeps the slot's first `length` tokens, after a pass that has `tried` these positions. The
    /// other rows are only masked, so they must be finite, but they are no fault of the job's.
    pub fn keep(&mut self, slot: u32, tried: Range<u32>, length: u32) -> anyhow::Result<()> {
        self.context.keep(slot, length)?;
        self.check_rows(slot, tried.start..length);
        let Some(cache) = self.context.cache() else { return Ok(()) };
        let planes = &self.all[slot as usize].planes;
        for plane in planes.attention.iter().chain(&planes.window) {
            let dropped = cache.bytes(plane.rows(length..tried.end));
            if !plane.element.all_finite(dropped) {
                dropped.fill(0);
            }
        }
        Ok(())
    }

    pub fn poison(&mut self, slot: u32) {
        self.all[slot as usize].is_poisoned = true;
    }

    pub fn is_poisoned(&self, slot: u32) -> bool {
        self.all[slot as usize].is_poisoned
    }

    /// Empties a slot, and sets its rows to zero. A mask hides them from the next job by adding
    /// minus infinity, or by a weight of zero, and NaN outlasts both.
    pub fn scrub(&mut self, slot: u32) -> anyhow::Result<()> {
        let held = vec![0; self.context.length(slot) as usize];
        let own = &mut self.all[slot as usize];
        own.is_poisoned = false;
        match (self.layout.blob_to_load(Extent::Whole, slot, &held), self.context.cache()) {
            (Some(_), Some(cache)) => {
                let planes = own.planes.attention.iter().chain(&own.planes.window);
                planes.for_each(|plane| cache.zero(plane.all()));
            }
            (Some(blob), None) => {
                let mut zeros = scratch(blob.len)?;
                blob.write_headers(&mut zeros);
                self.context.load(slot, Part::Whole, &zeros)?;
            }
            (None, _) => self.scrub_all_and_reload_others(slot)?,
        }
        self.truncate(slot, 0)
    }

    /// Where one slot's rows cannot be told from another's.
    fn scrub_all_and_reload_others(&mut self, slot: u32) -> anyhow::Result<()> {
        let mut kept = Vec::new();
        for other in 0..self.all.len() as u32 {
            if other != slot && self.context.length(other) > 0 {
                kept.push((other, self.context.save_to_vec(other, Part::Whole)?));
            }
        }
        self.context.clear();
        kept.iter().try_for_each(|(other, state)| self.context.load(*other, Part::Whole, state))
    }

    /// Empties a slot, and gives back the memory that the server cannot: all but its rows, into which
    /// the server may be writing again by now.
    pub fn clear(&mut self, slot: u32) -> anyhow::Result<()> {
        let planes = &self.all[slot as usize].planes;
        if self.context.cache().is_some()
            && self.layout.is_understood()
            && !self.layout.is_only_rows()
        {
            let mut bytes = scratch(self.context.state_size(slot, Part::Partial))?;
            let mut places = self.context.save_headers(slot, Part::Partial, &mut bytes)?;
            places.retain(|place| !planes.window.iter().any(|it| it.all().contains(&place.start)));
            let cache = self.context.cache().expect("it is there");
            places.into_iter().for_each(|place| cache.discard(place));
        }
        self.context.truncate(slot, 0)?;
        // A recurrent state leaves pages behind when the engine moves it, and one that is not
        // understood has no known place at all.
        let are_all_empty = (0..self.all.len() as u32).all(|it| self.context.length(it) == 0);
        if let Some(cache) = self.context.cache().filter(|_| are_all_empty) {
            let rows = planes.attention.iter().chain(&planes.window);
            cache.discard_all_but(&Vec::from_iter(rows.map(|plane| plane.start)));
        }
        Ok(())
    }
}
