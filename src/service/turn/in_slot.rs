//! What a job of the built-in worker has computed lies in its slot.

use super::acquire::Seat;
use super::commit::Computed;
use super::run::Run;
use crate::domain::Result;
use crate::layout::Size;
use crate::protocol::{CHECKPOINTS, Progress};
use crate::service::builtin::Resident;
use crate::service::reuse::{Capture, Cut};

impl Computed for Seat {
    fn cut(&self, run: &Run, progress: &mut Progress, check_health: bool) -> Result<Cut> {
        let model = run.ticket.service.model();
        // Without a store a piece is only a name, by which a slot is known to hold it.
        let base = run.resumption.from.as_ref();
        let base = base.filter(|(base, _)| base.pinned.is_some() || run.store().is_err());
        let capture = Capture {
            layout: &model.layout,
            memory: &self.lease.memory,
            progress,
            base: base.map(|(base, _)| (&*base.state, base.fit.at)),
            wanted: (&self.wanted_checkpoints, model.most_checkpoints),
            check_health,
        };
        Ok(capture.cut())
    }

    fn leave(&mut self, resident: Resident) {
        self.lease.resident = Some(resident);
        // Few prompts take more checkpoints than a turn does.
        self.lease.memory.shrink(Size { tokens: u32::MAX, checkpoints: *CHECKPOINTS.start() });
    }
}
