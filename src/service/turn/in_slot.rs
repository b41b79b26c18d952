//! What a job of the built-in worker has computed lies in its slot.

use std::mem;

use super::acquire::Seat;
use super::commit::Computed;
use super::run::Run;
use super::viewing::Effort;
use crate::domain::Result;
use crate::layout::Size;
use crate::protocol::{CHECKPOINTS, Progress};
use crate::service::builtin::Resident;
use crate::service::reuse::{Capture, Cut};

impl Seat {
    /// Cuts the windows of these checkpoints while the job waits. This blocks.
    pub fn cut_windows(&mut self, run: &Run, checkpoints: &[u32]) {
        let mut early_cut = mem::take(&mut self.early_cut);
        self.capture(run, false).cut_early(checkpoints, &mut early_cut);
        self.early_cut = early_cut;
    }

    fn capture<'a>(&'a self, run: &'a Run, check_health: bool) -> Capture<'a> {
        let service = &run.ticket.service;
        let to = run.destination();
        // A state that is to be written cannot build on one that only the slot has.
        let is_written = to.as_ref().is_some_and(|to| to.room.is_none());
        let base = run.resumption.from.as_ref().map(|(base, _)| base);
        Capture {
            model: service.model(),
            memory: &self.lease.memory,
            base: base.filter(|base| base.pinned.is_some() || !is_written),
            wanted: &self.wanted_checkpoints,
            to,
            most_replayed: service
                .control
                .metrics
                .prefill_speed
                .tokens_in(service.config.max_replay),
            check_health,
        }
    }
}

impl Computed for Seat {
    fn cut(&self, run: &Run, progress: &mut Progress, check_health: bool) -> Result<Cut> {
        let mut cut = self.capture(run, check_health).cut(progress, &self.early_cut)?;
        if progress.evaluated > 0 && !cut.is_only_in_slot {
            cut.encodings = self.viewing.encodings.clone();
        }
        Ok(cut)
    }

    fn effort(&self) -> Effort {
        self.viewing.effort
    }

    fn leave(&mut self, resident: Resident) {
        self.lease.resident = Some(resident);
        self.worker.blanks.refill();
        // Few prompts take more checkpoints than a turn does.
        self.lease.memory.shrink(Size { tokens: u32::MAX, checkpoints: *CHECKPOINTS.start() });
    }
}
