//! Cuts what a job left in its lane into pieces. What it inherited is not cut again.

use std::sync::OnceLock;

use super::spacing::thin;
use crate::domain::{Checkpoint, ErrorKind, Piece, Result, Span, State};
use crate::layout::{Blob, Extent, Layout};
use crate::protocol::Progress;
use crate::sys::in_parallel;

/// Spans end on multiples of this, so that a shared beginning is the same pieces in every state.
const SPAN_TOKENS: u32 = 128;
/// A state keeps this many of its latest checkpoints: before the last message, before the reply,
/// and after it.
const RECENT_CHECKPOINTS: usize = 3;
const CUTTERS: usize = 4;

#[derive(Default)]
pub struct Cut {
    pub spans: Vec<Span>,
    pub checkpoints: Vec<Checkpoint>,
    pub fresh: Vec<Piece>,
    /// What the health check found, if it ran.
    pub health_error: Option<&'static str>,
}

impl Cut {
    fn add_checkpoint(&mut self, at: u32, (piece, health_error): (Piece, Option<&'static str>)) {
        if self.checkpoints.last().is_none_or(|last| last.at != at) {
            self.health_error = self.health_error.or(health_error);
            self.checkpoints.push(Checkpoint { at, piece: piece.reference() });
            self.fresh.push(piece);
        }
    }
}

pub struct Capture<'a> {
    pub layout: &'a Layout,
    pub slot: u32,
    pub lane: &'a [u8],
    pub progress: &'a Progress,
    /// The stored state that the job started from, and at which position.
    pub base: Option<(&'a State, u32)>,
    /// The checkpoints to keep whatever lies near them, and how many to keep besides the latest.
    pub wanted: (&'a [u32], usize),
    pub check_health: bool,
}

impl Capture<'_> {
    pub fn cut(&self) -> Result<Cut> {
        let (evaluated, mut cut) = (self.progress.evaluated, Cut::default());
        let Some(length) = self.progress.blob else { return Ok(cut) };
        if let Some((base, at)) = self.base {
            // Part of a span would keep the rest alive, which may be another conversation's.
            cut.spans.extend(base.spans.iter().take_while(|span| span.end <= at));
            cut.checkpoints
                .extend(base.checkpoints.iter().take_while(|checkpoint| checkpoint.at <= at));
        }
        let whole = &self.lane[..length];
        let blob = self.map(Extent::Whole, evaluated, whole)?;

        if !self.layout.rewinds() {
            let taken = &self.progress.checkpoints;
            let places = taken.iter().map(|(at, _)| *at).chain([evaluated]);
            let pieces: Vec<_> = places.map(|at| (at, OnceLock::new())).collect();
            // A checkpoint is tens of megabytes to copy and hash while the caller waits for its last byte.
            in_parallel(CUTTERS, pieces.len(), |index| -> Result<()> {
                let piece = match taken.get(index) {
                    Some((at, place)) => {
                        let bytes = &self.lane[place.clone()];
                        self.checkpoint(&self.map(Extent::Checkpoint, *at, bytes)?, bytes)
                    }
                    None => self.checkpoint(&blob, whole),
                };
                pieces[index].1.get_or_init(|| piece);
                Ok(())
            })?;
            for (at, piece) in pieces {
                cut.add_checkpoint(at, piece.into_inner().expect("every index was worked on"));
            }
            let (all, (wanted, most)) =
                (Vec::from_iter(cut.checkpoints.iter().map(|it| it.at)), self.wanted);
            let fixed =
                [&all[..1], wanted, &all[all.len().saturating_sub(RECENT_CHECKPOINTS)..]].concat();
            let kept = thin(&all, &fixed, evaluated, most + 1);
            cut.checkpoints.retain(|it| kept.contains(&it.at));
        }

        let mut start = cut.spans.last().map_or(0, |span| span.end);
        while start < evaluated && self.layout.token_bytes() > 0 {
            // A restore from a checkpoint needs the spans before it and no more.
            let checkpoints = cut.checkpoints.iter().map(|checkpoint| checkpoint.at);
            let ends = checkpoints.chain([(start + 1).next_multiple_of(SPAN_TOKENS)]);
            let end = ends.filter(|&end| end > start).fold(evaluated, u32::min);
            let bytes = blob.cut_span(whole, &(start..end));
            cut.health_error = cut
                .health_error
                .or_else(|| self.check_health.then(|| self.layout.diagnose_span(&bytes))?);
            let piece = Piece::new(bytes);
            cut.spans.push(Span { end, piece: piece.reference() });
            cut.fresh.push(piece);
            start = end;
        }
        Ok(cut)
    }

    fn checkpoint(&self, blob: &Blob, bytes: &[u8]) -> (Piece, Option<&'static str>) {
        let bytes = blob.cut_checkpoint(bytes);
        let health_error =
            self.check_health.then(|| self.layout.diagnose_checkpoint(&bytes)).flatten();
        (Piece::new(bytes), health_error)
    }

    fn map(&self, extent: Extent, at: u32, bytes: &[u8]) -> Result<Blob> {
        let blob = self.layout.blob_captured(
            extent,
            self.slot,
            &self.progress.tokens[..at as usize],
            bytes,
        );
        blob.ok_or_else(|| {
            ErrorKind::Corrupt.because("the engine's state is not laid out as it was at start")
        })
    }
}
