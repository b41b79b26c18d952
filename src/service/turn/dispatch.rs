//! Hands a turn to its worker. All before this and after it is the same for every worker.

use super::acquire::{self, Seat};
use super::commit::Committed;
use super::finish::Outlet;
use super::on_sglang::{self, Share};
use super::prepare::Prepared;
use super::registry::InFlight;
use super::relay;
use super::run::Run;
use super::ticket::Ticket;
use crate::domain::Result;
use crate::protocol::Job;
use crate::service::Completion;
use crate::service::any_worker::AnyWorker;
use crate::service::builtin::Resident;
use crate::service::room::Place;
use crate::service::sglang;
use crate::store::PinnedState;
use crate::supervisor::Replies;

/// A request's hold on its worker, which has the state to start from but not yet the job.
#[expect(clippy::large_enum_variant, reason = "a request has one")]
pub enum Acquired {
    Builtin(Seat, Job),
    Sglang(Share, sglang::Job),
}

/// The worker has the job.
#[expect(clippy::large_enum_variant, reason = "a request has one")]
pub enum Submitted {
    Builtin(Seat, Replies<Job>),
    Sglang(Share, sglang::Events),
}

/// It is safe to cancel.
pub async fn acquire(ticket: Ticket, place: Place, prepared: Prepared) -> Result<(Run, Acquired)> {
    match ticket.service.worker.clone() {
        AnyWorker::Builtin(builtin) => {
            let (seat, job, run) = acquire::acquire(builtin, ticket, place, prepared).await?;
            Ok((run, Acquired::Builtin(seat, job)))
        }
        AnyWorker::Sglang(worker) => {
            let (share, job, run) = on_sglang::acquire(worker, ticket, place, prepared).await?;
            Ok((run, Acquired::Sglang(share, job)))
        }
    }
}

impl Acquired {
    pub async fn submit(self) -> Result<Submitted> {
        match self {
            Self::Builtin(mut seat, job) => {
                let job = relay::submit(&mut seat, job).await?;
                Ok(Submitted::Builtin(seat, job))
            }
            Self::Sglang(share, job) => Ok(Submitted::Sglang(share, on_sglang::submit(job).await?)),
        }
    }

    /// Leaves `state` in the worker, and computes nothing.
    pub async fn load(self, run: &Run, state: &PinnedState) -> Result<()> {
        // SGLang has it already.
        let Self::Builtin(mut seat, job) = self else { return Ok(()) };
        // Not if another projector read its pictures.
        let is_whole = job.start.at == state.evaluated;
        let tokens = job.tokens[..=job.start.at as usize].to_vec();
        let job = Job { tokens, checkpoints: Vec::new(), ..job };
        relay::submit(&mut seat, job).await?.next().await?;
        let tenant = run.ticket.tenant.clone();
        let resident = Resident { tenant, state: state.state(), probe: false, is_only_copy: false };
        seat.lease.resident = is_whole.then_some(resident);
        Ok(())
    }
}

impl Submitted {
    /// Sees the job to its end, and commits it.
    pub async fn relay(
        self,
        run: Run,
        in_flight: &mut InFlight,
        outlet: &mut Outlet,
    ) -> Result<(Completion, Committed)> {
        match self {
            Self::Builtin(seat, job) => relay::relay(run, seat, job, in_flight, outlet).await,
            Self::Sglang(share, events) => {
                on_sglang::relay(run, share, events, in_flight, outlet).await
            }
        }
    }
}
