//! Runs one job in its slot: relays the worker's tokens to the caller, and aborts and captures to
//! the worker. However it ends, its state is put in the store and its slot is released.

use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::acquire::{GROWTH, Seat};
use super::commit::{Committed, Outcome};
use super::finish::{Outlet, PartialReply, finish};
use super::parking::Parking;
use super::registry::{CaptureRequest, InFlight};
use super::run::Run;
use super::ticket::Ticket;
use crate::domain::Result;
use crate::protocol::{Job, JobEvent, Signal};
use crate::service::builtin::Demand;
use crate::service::{Completion, blocking};
use crate::supervisor::Replies;

/// Hands the job to the worker, and waits until that has taken it.
pub async fn submit(seat: &mut Seat, job: Job) -> Result<Replies<Job>> {
    seat.lease.begin(seat.demand);
    let mut job = seat.worker.link.call(job);
    job.next().await.map(|_| job)
}

pub async fn relay(
    mut run: Run,
    mut seat: Seat,
    mut job: Replies<Job>,
    in_flight: &mut InFlight,
    outlet: &mut Outlet,
) -> Result<(Completion, Committed)> {
    let Ticket { service, admitted, .. } = run.ticket.clone();
    let (link, id, began) = (seat.worker.link.clone(), job.id, Instant::now());
    let mut reply = PartialReply::new();
    let (mut aborted, mut captures) = (false, Vec::new());
    let mut parking = Parking::new(link.clone(), id);
    // At most one, since the job waits for it.
    let mut fetches = FuturesUnordered::new();
    let ask_for_earliest = |captures: &[CaptureRequest]| {
        captures
            .iter()
            .map(|(at, _)| *at)
            .min()
            .into_iter()
            .for_each(|at| link.signal(Signal::Capture(id, at)));
    };
    loop {
        let Demand { now, most_tokens, .. } = seat.lease.demand();
        let length = (run.prompt.tokens.len() + reply.output_ids.len()) as u32;
        let more = most_tokens.min(now.tokens + GROWTH);
        // Ahead of need, so that the job waits only if memory is short.
        let must_grow = more > now.tokens && length + GROWTH / 2 > now.tokens;
        let event = tokio::select! {
            () = seat.lease.grow(more), if must_grow && parking.is_in_slot() => {
                link.signal(Signal::Allow(id, more));
                continue;
            }
            () = parking.tick() => {
                // A save asks for the state as it is. A later position is for a request that
                // shares the prompt, and would have to wait for a slot as well.
                let is_wanted = aborted || captures.iter().any(|(at, _)| *at == 0);
                parking.look(&mut seat.lease, is_wanted);
                continue;
            }
            event = job.next() => event?,
            Some(fetched) = fetches.next() => {
                match fetched {
                    Ok(fetched) => link.signal(Signal::Show(id, seat.viewing.take(fetched).into())),
                    Err(error) => outlet.refuse(&run, error),
                }
                continue;
            }
            () = outlet.events.closed(), if !aborted && !outlet.is_keyed => {
                admitted.abort.cancel();
                continue;
            }
            () = admitted.abort.cancelled(), if !aborted => {
                aborted = true;
                link.signal(Signal::Abort(id));
                fetches.clear();
                continue;
            }
            Some(request) = in_flight.capture_requests.recv() => {
                captures.push(request);
                ask_for_earliest(&captures);
                continue;
            }
        };
        match event {
            JobEvent::Started => {}
            JobEvent::Sampled(sampled) => {
                seat.builtin.last_token.send_replace(Some(Instant::now()));
                reply.push(sampled, &run, outlet);
            }
            JobEvent::AtPicture(_) if aborted => {}
            JobEvent::AtPicture(position) => {
                fetches.push(seat.viewing.fetch(&run, seat.worker.clone(), position))
            }
            JobEvent::Parked(left) => {
                parking.has_left(&mut seat.lease, &left);
                service.control.metrics.parked();
            }
            JobEvent::Captured(progress) => {
                parking.stay();
                let due: Vec<_> =
                    captures.extract_if(.., |(at, _)| *at <= progress.evaluated).collect();
                seat.lease.grow_for_pieces().await;
                let message = reply.message.clone();
                let mut so_far = Outcome { computed: seat, run, progress, message, finish: None };
                let state;
                (state, Outcome { computed: seat, run, .. }) =
                    blocking(move || Ok((so_far.store_unfinished(), so_far))).await?;
                seat.lease.release_pieces();
                ask_for_earliest(&captures);
                link.signal(Signal::Proceed(id));
                due.into_iter().for_each(|(_, request)| drop(request.send(state.clone())));
            }
            JobEvent::Sliding(checkpoints) => {
                parking.stay();
                seat.lease.grow_for_pieces().await;
                (seat, run) = blocking(move || {
                    seat.cut_windows(&run, &checkpoints);
                    Ok((seat, run))
                })
                .await?;
                seat.lease.release_pieces();
                link.signal(Signal::Proceed(id));
            }
            JobEvent::Finished(last) => {
                seat.lease.grow_for_pieces().await;
                return finish(seat, run, began, reply, *last, outlet).await;
            }
        }
    }
}
