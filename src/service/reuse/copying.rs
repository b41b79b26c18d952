//! Copies pieces out of a slot a batch at a time, so that no state is in memory twice over.
//!
//! Cutting rows while the job runs would gain nothing, since its passes keep every core busy.

use std::convert::Infallible;
use std::mem;
use std::ops::Range;
use std::sync::OnceLock;

use crate::domain::{Piece, PieceId, PieceRef, Result};
use crate::layout::BATCH_BYTES;
use crate::service::ModelInfo;
use crate::service::builtin::SlotMemory;
use crate::store::{Arrival, HeldPieces, TenantStore};
use crate::sys::{on_cores, random_bytes};

const COPIERS: usize = 4;
/// Each copy of this much is worth a thread.
const PARALLEL_BYTES: u64 = 2 << 20;

/// Where a piece lies in its slot.
pub enum Source {
    Attention(Range<u32>),
    Window(Range<u32>),
    Lane(Range<usize>),
}

/// The store that a job's pieces go to.
pub struct Destination {
    pub store: TenantStore,
    pub arrival: Arrival,
    /// For a state that is not to be written, the bytes that it must stay under.
    pub room: Option<u64>,
}

/// Pieces that have been copied.
#[derive(Default)]
pub struct Copies {
    /// The last batch.
    pub fresh: Vec<Piece>,
    /// The batches before it.
    pub held: Vec<HeldPieces>,
    /// The health check ran, and found a piece that is all zeros.
    pub has_zero_piece: bool,
}

impl Copies {
    pub fn hand_over(&mut self, to: &Destination) -> Result<()> {
        if !self.fresh.is_empty() {
            let batch = mem::take(&mut self.fresh);
            self.held.push(to.store.hold(batch, to.room.is_none(), &to.arrival)?);
        }
        Ok(())
    }
}

impl Source {
    pub fn bytes(&self, model: &ModelInfo) -> u64 {
        match self {
            Self::Attention(rows) => rows.len() as u64 * model.footprint.span_token,
            Self::Window(rows) => rows.len() as u64 * model.footprint.window.row_bytes,
            Self::Lane(place) => place.len() as u64,
        }
    }

    /// For a piece that is not copied: a name by which its slot is known to hold it.
    pub fn name(&self, model: &ModelInfo) -> PieceRef {
        PieceRef { id: PieceId(random_bytes()), bytes: self.bytes(model) }
    }
}

pub struct Copier<'a> {
    pub model: &'a ModelInfo,
    pub memory: &'a SlotMemory,
    pub to: &'a Destination,
    pub check_health: bool,
}

impl Copier<'_> {
    pub fn copy(&self, mut sources: &[Source], copies: &mut Copies) -> Result<Vec<PieceRef>> {
        let mut references = Vec::new();
        while !sources.is_empty() {
            copies.hand_over(self.to)?;
            let mut bytes = 0;
            let is_within = |source: &&Source| {
                let before = bytes;
                bytes += source.bytes(self.model);
                before < BATCH_BYTES
            };
            let batch;
            (batch, sources) = sources.split_at(sources.iter().take_while(is_within).count());

            let pieces = Vec::from_iter(batch.iter().map(|_| OnceLock::new()));
            let threads = COPIERS.min((bytes / PARALLEL_BYTES) as usize);
            let Ok(()) = on_cores::<Infallible>(threads, batch.len(), |index| {
                pieces[index].get_or_init(|| self.piece(&batch[index]));
                Ok(())
            });
            for (piece, is_zero) in pieces.into_iter().filter_map(OnceLock::into_inner) {
                copies.has_zero_piece |= is_zero;
                references.push(piece.reference());
                copies.fresh.push(piece);
            }
        }
        Ok(references)
    }

    /// With whether it has failed the health check.
    fn piece(&self, source: &Source) -> (Piece, bool) {
        let layout = &self.model.layout;
        let bytes = match source {
            Source::Attention(rows) => self.memory.attention.cut(rows),
            Source::Window(rows) => self.memory.window.cut(rows),
            Source::Lane(place) => self.memory.cut_checkpoint(place.clone()),
        };
        let is_zero = self.check_health
            && match source {
                Source::Attention(_) => layout.is_zero_span(&bytes),
                Source::Window(_) => false,
                Source::Lane(_) => layout.is_zero_checkpoint(&bytes),
            };
        (Piece::new(bytes), is_zero)
    }
}
