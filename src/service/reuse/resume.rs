//! Chooses a slot, and reads what it lacks of the best usable state into its lane. The slot itself
//! is not touched, so a failed read destroys nothing.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::search::{Candidate, Found, Search};
use crate::domain::{Error, ErrorKind, PieceRef, Result, Span, State, Tenant, Tier};
use crate::layout::{Extent, Layout};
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
    /// This state, or an error.
    Exactly(S),
}

impl<S> Base<S> {
    pub fn state(&self) -> Option<&S> {
        match self {
            Self::Cold(_) | Self::Search(None) => None,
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
            Base::Cold(_) | Base::Search(_) => (false, false),
            Base::Named { state, rebuild } => (!state.is_text_only(), *rebuild),
            Base::Exactly(_) => (true, false),
        };
        let found = match base {
            Base::Cold(reason) => Found { passed_over: Some(reason), ..Found::default() },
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
            Some(error) if !(rebuild && error.kind == ErrorKind::Corrupt) => return Err(error),
            Some(_) => resumption.miss = Some(MissReason::Rebuilt),
            None => {}
        }
        Ok(resumption)
    }

    fn read_best(&self, reservation: Reservation, found: Found) -> Resumption {
        let best = found.candidates.first();
        // Sharing a system prompt is no reason to take another conversation's place.
        let useful = |resident: &Resident| {
            best.is_some_and(|best| {
                best.fit.at >= resident.state.evaluated / 2
                    && self.lacks(Some(resident), best) != Some(Extent::Whole)
            })
        };
        let lease = reservation.take(useful);
        let miss = best.map_or(Some(MissReason::NoState), |best| best.fit.miss);
        let mut resumption = Resumption {
            start: Start { slot: lease.index, at: 0, from: Origin::Slot },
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
            match self.fetch(&mut resumption.lease, &candidate) {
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

    /// What a slot that holds `resident` must load. Pieces are compared by their bytes' hashes.
    fn lacks(&self, resident: Option<&Resident>, wanted: &Candidate) -> Option<Extent> {
        let ours = resident.filter(|resident| resident.tenant == *self.tenant);
        let Some(Resident { state: has, .. }) = ours else { return Some(Extent::Whole) };
        let (layout, at) = (&self.search.model.layout, wanted.fit.at);
        let spans = spans_covering(&wanted.state, at);
        let has_checkpoint =
            || has.evaluated == at && checkpoint_at(has, at) == checkpoint_at(&wanted.state, at);
        if !has.spans.starts_with(spans) {
            Some(Extent::Whole)
        } else if layout.rewinds() || (layout.resumes_in_place() && has_checkpoint()) {
            None
        } else {
            Some(if spans.is_empty() { Extent::Whole } else { Extent::Checkpoint })
        }
    }

    fn fetch(&self, lease: &mut Lease, candidate: &Candidate) -> Result<(Origin, Tier)> {
        let Some(extent) = self.lacks(lease.resident.as_ref(), candidate) else {
            return Ok((Origin::Slot, Tier::Resident));
        };
        let (Some(store), Some(pinned)) = (&self.store, &candidate.pinned) else {
            return Err(ErrorKind::NotFound
                .because("the state's bytes were evicted; only its text is left"));
        };
        let (began, layout) = (Instant::now(), &self.search.model.layout);
        let parts = BlobParts::new(layout, &candidate.state, candidate.fit.at, extent);
        let tokens = &candidate.state.transcript.tokens[..parts.tokens];
        let misfit = || {
            ErrorKind::Corrupt
                .because("a stored piece does not have the size that this model needs")
        };
        let blob = layout.blob_to_restore(extent, lease.index, tokens, parts.checkpoint_bytes);
        let blob = blob.filter(|blob| blob.len <= lease.lane.len()).ok_or_else(misfit)?;

        let places = blob.frame(&mut lease.lane, &parts.spans);
        let room =
            |places: &[&mut [u8]]| places.iter().map(|place| place.len() as u64).sum::<u64>();
        if parts.pieces.iter().zip(&places).any(|(piece, places)| piece.bytes != room(places)) {
            return Err(misfit());
        }
        let places: Vec<_> = places.into_iter().map(Mutex::new).collect();
        let tier = store.read(pinned, &parts.pieces, &|index, mut bytes| {
            for place in places[index].lock().iter_mut() {
                place.copy_from_slice(bytes.split_off(..place.len()).expect("sizes were checked"));
            }
        })?;
        self.metrics.restored(tier, began.elapsed(), blob.len as u64);
        let origin = if extent == Extent::Whole { Origin::Lane } else { Origin::Checkpoint };
        Ok((origin(blob.len), tier))
    }
}

/// The pieces of one blob: spans in order, then a checkpoint if the model has them.
struct BlobParts {
    pieces: Vec<PieceRef>,
    spans: Vec<Range<u32>>,
    tokens: usize,
    checkpoint_bytes: usize,
}

impl BlobParts {
    fn new(layout: &Layout, state: &State, at: u32, extent: Extent) -> Self {
        let spans = if extent == Extent::Whole { spans_covering(state, at) } else { &[] };
        let checkpoint = checkpoint_at(state, at);
        let starts = [0].into_iter().chain(spans.iter().map(|span| span.end));
        // A span is read whole, and the worker then drops what lies past `at`.
        let tokens = spans.last().filter(|_| layout.rewinds()).map_or(at, |span| span.end);
        Self {
            pieces: spans.iter().map(|span| span.piece).chain(checkpoint).collect(),
            spans: starts.zip(spans).map(|(start, span)| start..span.end).collect(),
            tokens: tokens as usize,
            checkpoint_bytes: checkpoint.map_or(0, |piece| piece.bytes as usize),
        }
    }
}

fn spans_covering(state: &State, at: u32) -> &[Span] {
    let count = state.spans.partition_point(|span| span.end < at) + 1;
    &state.spans[..count.min(state.spans.len())]
}

fn checkpoint_at(state: &State, at: u32) -> Option<PieceRef> {
    state.checkpoints.iter().find(|it| it.at == at).map(|checkpoint| checkpoint.piece)
}
