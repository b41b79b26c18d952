//! Finding room for writes, within the budgets and on the file system itself.

use std::io;
use std::time::{Duration, Instant};

use super::budgets::{Load, Reservation, Shortage};
use super::folder::Space;
use super::write::Purpose;
use super::{Disk, failed};
use crate::domain::Result;
use crate::store::eviction::{headroom, text_margin};
use crate::store::format::Key;
use crate::store::locks::{PATIENCE, stalled};

/// What a write leaves free on the file system, for the index to record it.
const INDEX_MARGIN: u64 = 256 << 10;
/// How often a write looks whether the one in its way has ended.
const LOOK_EVERY: Duration = Duration::from_millis(5);

impl Disk {
    /// Evicts until `bytes` more fit the budgets. If they never could, nothing is evicted. It waits
    /// for other writes that are in its way.
    pub fn reserve(&self, tenant: Key, bytes: u64, purpose: Purpose) -> Result<Reservation<'_>> {
        self.find_space(bytes)?;
        let deadline = Instant::now() + PATIENCE;
        let (mut evictor, mut exhausted) = (None, false);
        let load = |of| {
            let Load { bytes, fixed } = self.load(of);
            let margin =
                if purpose == Purpose::Turn { 0 } else { text_margin(self.budgets.limit(of)) };
            Load { bytes: bytes + margin, fixed: fixed + margin }
        };
        loop {
            let shortage = match self.budgets.try_reserve(tenant, bytes, load) {
                Err(shortage) if shortage.hopeless || exhausted => return Err(shortage.refusal()),
                Err(shortage) => shortage,
                Ok(reservation) => return Ok(reservation),
            };
            // Whoever evicted meanwhile may have made the room, so look again first.
            let Some(alone) = &evictor else {
                evictor = Some(self.evictor()?);
                continue;
            };
            match self.collect_garbage()?
                || alone.make_room(&shortage, self.guarantee.evicts_up_to)?
            {
                true => {}
                false if !shortage.temporary => exhausted = true,
                _ if Instant::now() > deadline => return Err(stalled()),
                _ => {
                    // The write in the way may be waiting to evict.
                    evictor = None;
                    self.in_use.files().sleep_as_waiter(LOOK_EVERY);
                }
            }
        }
    }

    /// Runs work that frees space, and once more with the ballast's room if the disk is full.
    pub fn with_ballast<T>(&self, work: impl FnMut() -> Result<T>) -> Result<T> {
        self.ballast.lend(&self.folder, work)
    }

    pub fn lay_ballast(&self) {
        self.ballast.lay(&self.folder);
    }

    /// One tenant's, or the whole store's.
    fn load(&self, tenant: Option<Key>) -> Load {
        let overhead = match tenant {
            Some(_) => 0,
            None => {
                headroom(self.budgets.limit(None))
                    + self.index.file_bytes()
                    + self.folder.overhead()
            }
        };
        let totals = self.index.totals(tenant);
        let kept = if self.guarantee.keeps_saves() { totals.kept as u64 } else { 0 };
        Load { bytes: totals.bytes as u64 + overhead, fixed: kept + overhead }
    }

    /// Refuses a write that the file system could take only with no room left for the index.
    fn find_space(&self, bytes: u64) -> Result<()> {
        let is_short = |margin| self.folder.space().filter(|space| space.free < bytes + margin);
        let promised = self.budgets.reserved();
        let Some(space) = is_short(promised + headroom(self.budgets.limit(None))) else {
            return Ok(());
        };
        if let Err(error) = self.yield_cache(bytes + promised, space) {
            tracing::debug!(%error, "cached states could not make way on a full disk");
        }
        is_short(INDEX_MARGIN).map_or(Ok(()), |_| Err(failed(io::ErrorKind::StorageFull.into())))
    }

    /// A budget can be larger than what its file system has left. Cached states then make way.
    fn yield_cache(&self, bytes: u64, space: Space) -> Result<()> {
        let (budget, load) = (space.size.min(self.budgets.limit(None)), self.load(None));
        let lacking = (bytes + headroom(budget)).saturating_sub(space.free);
        if lacking > 0 && bytes <= space.free + load.bytes - load.fixed {
            let shortage = Shortage {
                tenant: None,
                budget,
                bytes: lacking,
                hopeless: false,
                temporary: false,
            };
            let evictor = self.evictor()?;
            self.with_ballast(|| evictor.make_room(&shortage, self.guarantee.yields_up_to))?;
        }
        Ok(())
    }
}
