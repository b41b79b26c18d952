//! Chooses a slot, and reads what it lacks of the best usable state straight into it. Every
//! piece is checked before it is copied, and the worker is told only once all are there.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use super::search::{Candidate, Found, Search};
use crate::domain::{Error, ErrorKind, PieceRef, Result, Span, State, Tenant, Tier};
use crate::layout::Extent;
use crate::protocol::{Origin, Start};
use crate::service::builtin::{Lease, Reservation, Resident};
use crate::service::{History, MissReason, ReuseReport};
use crate::store::{PinnedState, TenantStore};
use crate::telemetry::Metrics;

/// The state that a prompt may start from.
#[derive(Clone, strum::IntoStaticStr)]
pub enum Base<S> {
    Cold(MissReason),
    /// The best that can be found. This state is the first guess, and a miss is no error.
    Search(Option<S>),
    /// The caller named this state. If it is text only, the best that is left serves. It is
    /// recomputed if it is damaged and `rebuild`.
    Named {
        state: S,
        rebuild: bool,
    },
    /// The best that can be found, in place of another model's state.
    Rebuilt,
    /// This state, or an error.
    Exactly(S),
}

impl<S> Base<S> {
    pub fn is_a_search(&self) -> bool {
        matches!(self, Self::Search(_) | Self::Rebuilt)
    }

    pub fn state(&self) -> Option<&S> {
        match self {
            Self::Cold(_) | Self::Rebuilt | Self::Search(None) => None,
            Self::Search(Some(state)) | Self::Named { state, .. } | Self::Exactly(state) => {
                Some(state)
            }
        }
    }
}

pub struct Resumption {
    pub lease: Lease,
    pub start: Start,
    /// The state that the job starts from, and its tier. Absent for a cold start.
    pub from: Option<(Candidate, Tier)>,
    /// The state that leaves least to compute, even if none of it is usable.
    pub closest: Option<Arc<State>>,
    pub diverged_at: Option<u32>,
    pub miss: Option<MissReason>,
    /// Why the best candidate could not be read.
    failure: Option<Error>,
    /// What the slot held when it was taken.
    former: Option<Resident>,
}

impl Resumption {
    pub fn report(
        &self,
        reused_tokens: u32,
        computed_tokens: u32,
        history: History,
    ) -> ReuseReport {
        let source = self.from.as_ref().map(|(_, tier)| *tier);
        let (diverged_at, miss_reason) = (self.diverged_at, self.miss);
        ReuseReport { source, reused_tokens, computed_tokens, diverged_at, miss_reason, history }
    }
}

pub struct Resumer<'a> {
    pub search: Search<'a>,
    pub tenant: &'a Tenant,
    pub store: Option<TenantStore>,
    pub metrics: &'a Metrics,
}

impl Resumer<'_> {
    pub fn resume(&self, base: Base<PinnedState>, slot: Reservation) -> Result<Resumption> {
        let (required, rebuild) = match &base {
            Base::Cold(_) | Base::Rebuilt | Base::Search(_) => (false, false),
            Base::Named { state, rebuild } => (!state.is_text_only(), *rebuild),
            Base::Exactly(_) => (true, false),
        };
        let found = match base {
            Base::Cold(reason) => Found { passed_over: Some(reason), ..Found::default() },
            Base::Rebuilt => Found {
                passed_over: Some(MissReason::Rebuilt),
                ..self.search.automatic(None, self.store.as_ref(), Vec::new())
            },
            Base::Search(head) => {
                let residents = slot
                    .slots
                    .residents_that(self.tenant, |it| self.store.is_none() || it.is_only_copy);
                self.search.automatic(head, self.store.as_ref(), residents)
            }
            Base::Named { state, .. } if !required => {
                self.search.automatic(Some(state), self.store.as_ref(), Vec::new())
            }
            Base::Named { state, .. } | Base::Exactly(state) => self.search.exactly(state)?,
        };
        let mut resumption = self.read_best(slot, found);
        match resumption.failure.take().filter(|_| required) {
            Some(error) if !(rebuild && error.kind == ErrorKind::Corrupt) => {
                self.put_back(resumption);
                return Err(error);
            }
            Some(_) => resumption.miss = Some(MissReason::Rebuilt),
            None => {}
        }
        Ok(resumption)
    }

    /// A refused restore leaves the slot as it found it. The worker has heard of nothing, so only
    /// the rows need writing again.
    fn put_back(&self, Resumption { mut lease, former, .. }: Resumption) {
        let Some(former) = former else { return };
        let pinned = self.store.as_ref().and_then(|store| store.pin(former.state.id).ok());
        if self.fetch(&mut lease, &former.state, former.state.evaluated, pinned.as_ref()).is_ok() {
            lease.resident = Some(former);
        }
    }

    fn read_best(&self, reservation: Reservation, found: Found) -> Resumption {
        let best = found.candidates.first();
        // Sharing a system prompt is no reason to take another conversation's place.
        let useful = |resident: &Resident| {
            best.is_some_and(|best| {
                best.fit.at >= resident.state.evaluated / 2
                    && self.lacks(Some(resident), &best.state, best.fit.at).0 != Some(Extent::Whole)
            })
        };
        let lease = reservation.take(useful);
        let miss = best.map_or(Some(MissReason::NoState), |best| best.fit.miss);
        let mut resumption = Resumption {
            start: Start { slot: lease.index, at: 0, from: Origin::Slot },
            former: lease.resident.clone(),
            lease,
            from: None,
            closest: best.map(|best| best.state.clone()),
            diverged_at: best.and_then(|best| best.fit.diverged_at),
            miss: found.passed_over.or(miss),
            failure: None,
        };
        for candidate in found.candidates {
            if candidate.fit.at == 0 {
                // A turn whose state could not be stored leaves only its text.
                resumption.miss.get_or_insert(MissReason::Evicted);
                break;
            }
            let Candidate { state, fit, pinned, .. } = &candidate;
            match self.fetch(&mut resumption.lease, state, fit.at, pinned.as_ref()) {
                Ok((origin, tier)) => {
                    (resumption.start.at, resumption.start.from) = (candidate.fit.at, origin);
                    resumption.from = Some((candidate, tier));
                    break;
                }
                Err(error) if resumption.failure.is_none() => {
                    self.metrics.failed("restore", error.kind);
                    resumption.miss = Some(match error.kind {
                        ErrorKind::Corrupt => MissReason::Damaged,
                        ErrorKind::NotFound => MissReason::Evicted,
                        _ => MissReason::Unreachable,
                    });
                    resumption.failure = Some(error);
                }
                Err(_) => {}
            }
        }
        resumption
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
