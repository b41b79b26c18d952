//! Brings the first usable candidate's bytes to a slot's door: nothing if the slot has them, else
//! a blob in its lane. The slot itself is not touched, so a failed read destroys nothing.

use std::ops::Range;
use std::time::Instant;

use parking_lot::Mutex;

use super::search::{Candidate, Found};
use super::slots::{Lease, Reservation, Resident};
use super::{MissReason, ModelInfo};
use crate::domain::{Error, ErrorKind, PieceRef, Result, Span, State, Tenant, Tier};
use crate::protocol::{Extent, Layout, Origin, Start};
use crate::store::TenantStore;
use crate::telemetry::Metrics;

pub struct Resumption {
    pub lease: Lease,
    pub start: Start,
    /// What it starts from, and where that came from. Absent for a cold start.
    pub from: Option<(Candidate, Tier)>,
    pub diverged_at: Option<u32>,
    pub miss: Option<MissReason>,
    /// Why the best candidate could not be read.
    pub failure: Option<Error>,
}

pub struct Resumer<'a> {
    pub model: &'a ModelInfo,
    pub tenant: &'a Tenant,
    pub shelf: Option<&'a TenantStore>,
    pub metrics: &'a Metrics,
}

impl Resumer<'_> {
    pub fn resume(&self, reservation: Reservation, found: Found) -> Resumption {
        let best = found.candidates.first();
        // Sharing a system prompt is no reason to take another conversation's place.
        let useful = |resident: &Resident| {
            best.is_some_and(|best| {
                best.fit.at >= resident.state.evaluated / 2
                    && self.lacks(Some(resident), best) != Some(Extent::Whole)
            })
        };
        let lease = reservation.take(useful);
        let mut resumption = Resumption {
            start: Start { slot: lease.index, at: 0, from: Origin::Slot },
            lease,
            from: None,
            diverged_at: best.and_then(|best| best.fit.diverged_at),
            miss: found
                .passed_over
                .or(best.map_or(Some(MissReason::NoState), |best| best.fit.miss)),
            failure: None,
        };
        for candidate in found.candidates {
            if candidate.fit.at == 0 {
                // A turn whose state could not be kept leaves only its text.
                resumption.miss.get_or_insert(MissReason::Evicted);
                break;
            }
            match self.fetch(&mut resumption.lease, &candidate) {
                Ok((origin, tier)) => {
                    resumption.start =
                        Start { at: candidate.fit.at, from: origin, ..resumption.start };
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
        let Some(Resident { state: has, .. }) =
            resident.filter(|resident| resident.tenant == *self.tenant)
        else {
            return Some(Extent::Whole);
        };
        let (layout, at) = (&self.model.layout, wanted.fit.at);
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
        let (Some(shelf), Some(held)) = (self.shelf, &candidate.held) else {
            return Err(ErrorKind::NotFound
                .because("the state's bytes were evicted; only its text is left"));
        };
        let began = Instant::now();
        let plan = Plan::new(&self.model.layout, &candidate.state, candidate.fit.at, extent);
        let tokens = &candidate.state.transcript.tokens[..plan.tokens];
        let misfit = || {
            ErrorKind::Corrupt
                .because("a stored piece does not have the size that this model needs")
        };
        let blob =
            self.model.layout.blob_to_restore(extent, lease.index, tokens, plan.checkpoint_bytes);
        let blob = blob.filter(|blob| blob.len <= lease.lane.len()).ok_or_else(misfit)?;

        let places = blob.frame(&mut lease.lane, &plan.spans);
        let room =
            |places: &[&mut [u8]]| places.iter().map(|place| place.len() as u64).sum::<u64>();
        if plan.pieces.iter().zip(&places).any(|(piece, places)| piece.bytes != room(places)) {
            return Err(misfit());
        }
        let places: Vec<_> = places.into_iter().map(Mutex::new).collect();
        let tier = shelf.read(held, &plan.pieces, &|index, mut bytes| {
            for place in places[index].lock().iter_mut() {
                place.copy_from_slice(bytes.split_off(..place.len()).expect("sizes were checked"));
            }
        })?;
        self.metrics.restored(tier, began.elapsed(), blob.len as u64);
        Ok((
            if extent == Extent::Whole {
                Origin::Lane(blob.len)
            } else {
                Origin::Checkpoint(blob.len)
            },
            tier,
        ))
    }
}

/// The pieces of one blob: spans in order, then a checkpoint if the model has them.
struct Plan {
    pieces: Vec<PieceRef>,
    spans: Vec<Range<u32>>,
    tokens: usize,
    checkpoint_bytes: usize,
}

impl Plan {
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
    state
        .checkpoints
        .iter()
        .find(|checkpoint| checkpoint.at == at)
        .map(|checkpoint| checkpoint.piece)
}
