//! Chooses a slot, and reads what it lacks of the best usable state straight into it. Every
//! piece is checked before it is copied, and the worker is told only once all are there.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Instant;

use parking_lot::Mutex;

use super::search::{Candidate, Search};
use super::shortlist::{Base, Resumption, Shortlist};
use crate::domain::{ErrorKind, PieceRef, Result, Span, State, Tenant, Tier};
use crate::layout::Extent;
use crate::protocol::{Origin, Start};
use crate::service::builtin::{Lease, Reservation, Resident};
use crate::store::{PinnedState, TenantStore};
use crate::telemetry::Metrics;

/// A slot, with the state that its job starts from.
pub struct Filled {
    pub lease: Lease,
    pub start: Start,
}

pub struct Resumer<'a> {
    pub search: Search<'a>,
    pub tenant: &'a Tenant,
    pub store: Option<TenantStore>,
    pub metrics: &'a Metrics,
}

impl Resumer<'_> {
    pub fn resume(
        &self,
        base: Base<PinnedState>,
        slot: Reservation,
    ) -> Result<(Filled, Resumption)> {
        let only_in_slots =
            || slot.slots.residents_that(self.tenant, |it| self.store.is_none() || it.is_only_copy);
        let shortlist = Shortlist::new(&self.search, base, self.store.as_ref(), only_in_slots)?;
        // Sharing a system prompt is no reason to take another conversation's place.
        let useful = |resident: &Resident| {
            shortlist.best().is_some_and(|best| {
                best.fit.at >= resident.state.evaluated / 2
                    && self.lacks(Some(resident), &best.state, best.fit.at).0 != Some(Extent::Whole)
            })
        };
        let mut lease = slot.take(useful);
        let former = lease.resident.clone();
        let mut start = Start { slot: lease.index, at: 0, from: Origin::Slot };
        let read = shortlist.read(self.metrics, |Candidate { state, fit, pinned }| {
            let (from, tier) = self.fetch(&mut lease, state, fit.at, pinned.as_ref())?;
            start = Start { at: fit.at, from, ..start };
            Ok(tier)
        });
        match read {
            Ok(resumption) => Ok((Filled { lease, start }, resumption)),
            Err(refusal) => {
                self.put_back(lease, former);
                Err(refusal)
            }
        }
    }

    /// A refused restore leaves the slot as it found it. The worker has heard of nothing, so only
    /// the rows need writing again.
    fn put_back(&self, mut lease: Lease, former: Option<Resident>) {
        let Some(former) = former else { return };
        let pinned = self.store.as_ref().and_then(|store| store.pin(former.state.id).ok());
        if self.fetch(&mut lease, &former.state, former.state.evaluated, pinned.as_ref()).is_ok() {
            lease.resident = Some(former);
        }
    }

    /// What a slot that holds `resident` must load, and how many of the spans it has. Pieces are
    /// compared by their bytes' hashes.
    fn lacks(
        &self,
        resident: Option<&Resident>,
        wanted: &State,
        at: u32,
    ) -> (Option<Extent>, usize) {
        let ours = resident.filter(|resident| resident.tenant == *self.tenant);
        let Some(Resident { state: has, .. }) = ours else { return (Some(Extent::Whole), 0) };
        let spans = spans_covering(wanted, at);
        let shared =
            spans.iter().zip(&has.spans).take_while(|(ours, theirs)| ours == theirs).count();
        let layout = &self.search.model.layout;
        let has_checkpoint =
            || has.evaluated == at && checkpoint_at(has, at) == checkpoint_at(wanted, at);
        let extent = if shared < spans.len() {
            Some(Extent::Whole)
        } else if layout.rewinds() || (layout.resumes_in_place() && has_checkpoint()) {
            None
        } else {
            Some(if spans.is_empty() { Extent::Whole } else { Extent::Checkpoint })
        };
        (extent, shared)
    }

    fn fetch(
        &self,
        lease: &mut Lease,
        state: &State,
        at: u32,
        pinned: Option<&PinnedState>,
    ) -> Result<(Origin, Tier)> {
        let (Some(extent), shared) = self.lacks(lease.resident.as_ref(), state, at) else {
            return Ok((Origin::Slot, Tier::Resident));
        };
        let (Some(store), Some(pinned)) = (&self.store, pinned) else {
            return Err(ErrorKind::NotFound
                .because("the state's bytes were evicted; only its text is left"));
        };
        let (began, layout) = (Instant::now(), &self.search.model.layout);
        let (spans, checkpoint) = (spans_covering(state, at), checkpoint_at(state, at));
        let starts = [0].into_iter().chain(spans.iter().map(|span| span.end));
        let rows = Vec::from_iter(starts.zip(spans).map(|(start, it)| start..it.end).skip(shared));
        let pieces =
            Vec::from_iter(spans[shared..].iter().map(|span| span.piece).chain(checkpoint));
        let checkpoint_bytes = checkpoint.map_or(0, |piece| piece.bytes as usize);
        let fits = |(rows, piece): (&Range<u32>, &PieceRef)| {
            piece.bytes == (rows.len() * layout.token_bytes()) as u64
        };
        let is_covered = layout.token_bytes() == 0 || spans.last().is_some_and(|it| it.end >= at);
        let has_checkpoint = checkpoint.is_none() == layout.rewinds()
            && checkpoint.is_none_or(|_| layout.fits_checkpoint(at, checkpoint_bytes));
        if !(is_covered && has_checkpoint && rows.iter().zip(&pieces).all(fits)) {
            return Err(ErrorKind::Corrupt
                .because("a stored piece does not have the size that this model needs"));
        }

        lease.resident.take_if(|_| !rows.is_empty());
        let places = lease.memory.places(layout, &rows, at, checkpoint_bytes)?;
        let places = Vec::from_iter(places.into_iter().map(Mutex::new));
        let refusal = OnceLock::new();
        let fill = |index: usize, bytes: &[u8]| {
            if let Err(error) = places[index].lock().fill(bytes) {
                refusal.get_or_init(|| error);
            }
        };
        let tier = store.read(pinned, &pieces, &fill)?;
        refusal.into_inner().map_or(Ok(()), Err)?;
        self.metrics.restored(tier, began.elapsed(), pieces.iter().map(|it| it.bytes).sum());
        let origin = if extent == Extent::Whole { Origin::Whole } else { Origin::Checkpoint };
        Ok((origin(checkpoint_bytes), tier))
    }
}

fn spans_covering(state: &State, at: u32) -> &[Span] {
    let count = state.spans.partition_point(|span| span.end < at) + 1;
    &state.spans[..count.min(state.spans.len())]
}

fn checkpoint_at(state: &State, at: u32) -> Option<PieceRef> {
    state.checkpoints.iter().find(|it| it.at == at).map(|checkpoint| checkpoint.piece)
}
