//! Cuts what a job left in its slot into pieces. What it inherited is not cut again.

use std::convert::Infallible;
use std::sync::OnceLock;

use super::spacing::thin;
use crate::domain::{Checkpoint, Piece, Span, State};
use crate::layout::Layout;
use crate::protocol::Progress;
use crate::service::builtin::SlotMemory;
use crate::sys::{gather, on_cores};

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
    /// The health check ran, and found a piece that is all zeros.
    pub has_zero_piece: bool,
}

impl Cut {
    /// A job that evaluated nothing gives the checkpoint that it started from again.
    fn add_checkpoint(&mut self, at: u32, (piece, is_zero): (Piece, bool)) {
        if self.checkpoints.last().is_none_or(|last| last.at != at) {
            self.has_zero_piece |= is_zero;
            self.checkpoints.push(Checkpoint { at, piece: piece.reference() });
            self.fresh.push(piece);
        }
    }
}

pub struct Capture<'a> {
    pub layout: &'a Layout,
    pub memory: &'a SlotMemory,
    pub progress: &'a Progress,
    /// The stored state that the job started from, and at which position.
    pub base: Option<(&'a State, u32)>,
    /// The checkpoints to keep whatever lies near them, and how many to keep besides the latest.
    pub wanted: (&'a [u32], usize),
    pub check_health: bool,
}

impl Capture<'_> {
    pub fn cut(&self) -> Cut {
        let (evaluated, mut cut) = (self.progress.evaluated, Cut::default());
        if evaluated == 0 {
            return cut;
        }
        if let Some((base, at)) = self.base {
            // Part of a span would keep the rest alive, which may be another conversation's.
            cut.spans.extend(base.spans.iter().take_while(|span| span.end <= at));
            cut.checkpoints
                .extend(base.checkpoints.iter().take_while(|checkpoint| checkpoint.at <= at));
        }

        if !self.layout.rewinds() {
            let taken = &self.progress.checkpoints;
            let pieces: Vec<_> = taken.iter().map(|(at, _)| (*at, OnceLock::new())).collect();
            // A checkpoint is tens of megabytes to copy and hash while the caller waits for its last byte.
            let Ok(()) = on_cores::<Infallible>(CUTTERS, pieces.len(), |index| {
                pieces[index]
                    .1
                    .get_or_init(|| self.checkpoint(&self.memory.lane[taken[index].1.clone()]));
                Ok(())
            });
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
            let bytes = self.memory.cut(start..end);
            cut.has_zero_piece |= self.check_health && self.layout.is_zero_span(&bytes);
            let piece = Piece::new(bytes);
            cut.spans.push(Span { end, piece: piece.reference() });
            cut.fresh.push(piece);
            start = end;
        }
        cut
    }

    fn checkpoint(&self, bytes: &[u8]) -> (Piece, bool) {
        let is_zero = self.check_health && self.layout.is_zero_checkpoint(bytes);
        (Piece::new(gather([bytes].into_iter())), is_zero)
    }
}
