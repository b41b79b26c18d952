//! Chooses a slot, and reads what it lacks of the best usable state straight into it. Every
//! piece is checked before it is copied, and the worker is told only once all are there.

use std::iter::zip;
use std::sync::OnceLock;
use std::time::Instant;

use parking_lot::Mutex;

use super::search::{Candidate, Search};
use super::shortlist::{Base, Resumption, Shortlist};
use crate::domain::{Checkpoint, ErrorKind, PieceRef, Result, Span, State, Tenant, Tier};
use crate::layout::Extent;
use crate::protocol::{Origin, Start};
use crate::service::builtin::{Delivery, Lease, Reservation, Resident};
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
                    && self.extent(Some(resident), &best.state, best.fit.at) != Some(Extent::Whole)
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

    /// A slot's state, if this tenant may build on it.
    fn own<'r>(&self, resident: Option<&'r Resident>) -> Option<&'r State> {
        Some(&resident.filter(|resident| resident.tenant == *self.tenant)?.state)
    }

    /// What a slot that holds `resident` must load. Pieces are compared by their bytes' hashes.
    fn extent(&self, resident: Option<&Resident>, wanted: &State, at: u32) -> Option<Extent> {
        let Some(has) = self.own(resident) else { return Some(Extent::Whole) };
        let model = self.search.model;
        let spans = spans_covering(wanted, at);
        if !has.spans.starts_with(spans) {
            return Some(Extent::Whole);
        }
        let window = model.footprint.window;
        let piece = |state| Some(checkpoint_at(state, at)?.piece);
        let is_there = has.evaluated == at
            && piece(has) == piece(wanted)
            && window.spans_at(&has.window, at) == window.spans_at(&wanted.window, at);
        match model.layout.rewinds() || is_there && model.layout.is_understood() {
            true => None,
            false => Some(if spans.is_empty() { Extent::Whole } else { Extent::Checkpoint }),
        }
    }

    /// The pieces that a slot lacks if it `has` that state, and where they go. Nothing, if one of
    /// them does not have the size that this model needs.
    fn lacking(
        &self,
        has: Option<&State>,
        wanted: &State,
        at: u32,
    ) -> Option<(Vec<PieceRef>, Delivery)> {
        let model = self.search.model;
        let window = model.footprint.window;
        let mut pieces = Vec::new();
        let mut delivery = Delivery { at, ..Delivery::default() };

        let spans = spans_covering(wanted, at);
        let is_shared = |(ours, theirs): &(&Span, &Span)| ours == theirs;
        let shared = has.map_or(0, |has| zip(spans, &has.spans).take_while(is_shared).count());
        let mut start = spans[..shared].last().map_or(0, |span| span.end);
        for span in &spans[shared..] {
            let bytes = u64::from(span.end.checked_sub(start)?) * model.footprint.span_token;
            pieces.push(Some(span.piece).filter(|piece| piece.bytes == bytes)?);
            delivery.attention.push(start..span.end);
            start = span.end;
        }
        if start < at && model.footprint.span_token > 0 {
            return None;
        }

        let Some(checkpoint) = checkpoint_at(wanted, at) else {
            return model.layout.rewinds().then_some((pieces, delivery));
        };
        let (window_spans, rows_in_checkpoint) = model.window_of(wanted, checkpoint)?;
        for span in window_spans {
            let rows = window.rows_of(span)?;
            let first_needed = rows.start.max(window.rows_at(at).start);
            let is_there = has.is_some_and(|has| {
                window.rows_at(has.evaluated).start <= first_needed && has.window.contains(span)
            });
            if !is_there {
                pieces.push(span.piece);
                delivery.window.push(rows);
            }
        }
        pieces.push(checkpoint.piece);
        delivery.rows_in_checkpoint = rows_in_checkpoint;
        delivery.lane_bytes =
            (checkpoint.piece.bytes - u64::from(rows_in_checkpoint) * window.row_bytes) as usize;
        Some((pieces, delivery))
    }

    fn fetch(
        &self,
        lease: &mut Lease,
        state: &State,
        at: u32,
        pinned: Option<&PinnedState>,
    ) -> Result<(Origin, Tier)> {
        let Some(extent) = self.extent(lease.resident.as_ref(), state, at) else {
            return Ok((Origin::Slot, Tier::Resident));
        };
        let (Some(store), Some(pinned)) = (&self.store, pinned) else {
            return Err(ErrorKind::NotFound
                .because("the state's bytes were evicted; only its text is left"));
        };
        let began = Instant::now();
        let model = self.search.model;
        let misfit = "a stored piece does not have the size that this model needs";
        let lacking = self.lacking(self.own(lease.resident.as_ref()), state, at);
        let (pieces, delivery) = lacking.ok_or_else(|| ErrorKind::Corrupt.because(misfit))?;

        let window = model.footprint.window;
        lease.resident.take_if(|_| !delivery.attention.is_empty() || window.tokens > 0);
        let places = lease.memory.places(&model.layout, window, &delivery)?;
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
        Ok((origin(delivery.lane_bytes), tier))
    }
}

fn spans_covering(state: &State, at: u32) -> &[Span] {
    let count = state.spans.partition_point(|span| span.end < at) + 1;
    &state.spans[..count.min(state.spans.len())]
}

fn checkpoint_at(state: &State, at: u32) -> Option<&Checkpoint> {
    state.checkpoints.iter().find(|checkpoint| checkpoint.at == at)
}
