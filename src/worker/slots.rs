//! Moves state between the engine's slots and their lanes.

use std::ops::Range;

use super::setup::Room;
use crate::engine::{Context, Part};
use crate::layout::Layout;
use crate::protocol::{Origin, Start};
use crate::sys::Window;

pub struct Slots<'a> {
    pub context: &'a mut Context,
    pub layout: &'a Layout,
    pub lanes: &'a mut [Window],
    pub room: Room,
}

impl Slots<'_> {
    fn checkpoint_part(&self) -> Part {
        if self.layout.is_understood() { Part::Partial } else { Part::Whole }
    }

    pub fn start(&mut self, Start { slot, at, from }: Start) -> anyhow::Result<()> {
        let (part, length) = match from {
            Origin::Slot => return self.context.truncate(slot, at),
            Origin::Checkpoint(length) => (self.checkpoint_part(), length),
            Origin::Lane(length) => (Part::Whole, length),
        };
        self.context.load(slot, part, &self.lanes[slot as usize][..length])?;
        self.context.truncate(slot, at)
    }

    pub fn capture(&mut self, slot: u32) -> anyhow::Result<usize> {
        self.context.save(slot, Part::Whole, &mut self.lanes[slot as usize][..self.room.whole])
    }

    /// Writes a job's `index`th checkpoint to the lane, and says where.
    pub fn checkpoint(&mut self, slot: u32, index: usize) -> anyhow::Result<Range<usize>> {
        let (part, start) =
            (self.checkpoint_part(), self.room.whole + index * self.room.checkpoint);
        let length = self.context.save(
            slot,
            part,
            &mut self.lanes[slot as usize][start..][..self.room.checkpoint],
        )?;
        Ok(start..start + length)
    }

    /// Remembers the slot's present, for a model that could not otherwise return to it.
    pub fn anchor(&self, slot: u32, at: u32) -> anyhow::Result<Anchor> {
        let state = if at == 0 {
            Vec::new()
        } else {
            self.context.save_to_vec(slot, self.checkpoint_part())?
        };
        Ok(Anchor { at, state })
    }

    /// Goes back to `target`, or to the anchor before it. Returns where the slot now is.
    pub fn rewind(
        &mut self,
        slot: u32,
        target: u32,
        anchor: Option<&Anchor>,
    ) -> anyhow::Result<u32> {
        if let Some(Anchor { at: 1.., state }) = anchor {
            self.context.load(slot, self.checkpoint_part(), state)?;
        }
        let at = anchor.map_or(target, |anchor| anchor.at);
        self.context.truncate(slot, at)?;
        Ok(at)
    }
}

pub struct Anchor {
    at: u32,
    state: Vec<u8>,
}
