//! Work that only makes later calls faster, or the folder tidier.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::MAX_PROMOTIONS;
use crate::domain::Result;
use crate::store::core::Core;
use crate::store::disk::Area;
use crate::store::memory::User;
use crate::sys::gently;

impl Core {
    pub(super) fn warm_latest(&self) -> Result<()> {
        let limit = self.config.max_warm_conversations.min(MAX_PROMOTIONS) as u32;
        let mut room = self.config.max_ram_bytes;
        let mut chosen = Vec::new();
        for head in self.index.latest_heads(limit)? {
            let mut bytes = 0;
            for &piece in &head.pieces {
                bytes += self.index.bytes(piece)?.unwrap_or(0);
            }
            let Some(left) = room.checked_sub(bytes) else { break };
            room = left;
            chosen.push(head);
        }
        for head in chosen {
            self.chores
                .promote(head.pieces, User { tenant: head.tenant, conversation: head.owner });
        }
        Ok(())
    }

    /// Loads the next queued piece into RAM, and says whether there was one.
    pub fn promote_next(&self) -> bool {
        let (key, user) = {
            let mut promotions = self.chores.promotions.lock();
            promotions.retain(|(pieces, _)| !pieces.is_empty());
            let Some((pieces, user)) = promotions.front() else { return false };
            (pieces[pieces.len() - 1], *user)
        };
        let read = || self.try_object(key, <[u8]>::to_vec).ok().and_then(Result::ok);
        let bytes = if self.ram.holds(key) { None } else { gently(read) };
        // Under the queue's lock, so that nothing comes in after the RAM tier was emptied.
        let mut promotions = self.chores.promotions.lock();
        if promotions.front_mut().and_then(|(pieces, _)| pieces.pop_if(|it| *it == key)).is_some()
            && let Some(bytes) = bytes
        {
            self.ram.keep(key, Arc::new(bytes), user);
            if !matches!(self.index.bytes(key), Ok(Some(_))) {
                self.ram.forget(key);
            }
        }
        true
    }

    pub fn refill_filter(&self) -> Result<()> {
        if !self.filter.is_stale() {
            return Ok(());
        }
        self.filter.refill(|| {
            self.filter.add(&self.waiting.prefixes());
            let mut after = Vec::new();
            loop {
                let keys =
                    self.enter().and_then(|_open| self.index.prefixes_after(&after, 1024))?;
                let Some(last) = keys.last() else { return Ok(()) };
                after = last.0.to_vec();
                self.filter.add(&keys);
            }
        })
    }

    /// Removes the files that a crash or a failed removal left about.
    pub fn sweep(&self) -> Result<()> {
        if !self.unswept.swap(false, Relaxed) {
            return Ok(());
        }
        let sweep = || -> Result<bool> {
            for key in self.folder.keys(Area::Objects)? {
                if self.chores.is_stopped() {
                    return Ok(false);
                }
                self.enter().and_then(|_open| self.sweep_file(key?))?;
            }
            Ok(true)
        };
        let finished = sweep();
        self.unswept.fetch_or(finished != Ok(true), Relaxed);
        finished.map(drop)
    }
}
