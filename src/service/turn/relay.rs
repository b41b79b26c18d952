//! Runs one job in its slot: relays the worker's tokens to the caller, and aborts and captures to
//! the worker. However it ends, its state is put in the store and its slot is released.

use std::time::Instant;

use tokio::sync::mpsc;

use super::acquire::{Acquired, GROWTH};
use super::commit::{Committed, Outcome};
use super::explain::find_blame;
use super::parking::Parking;
use super::registry::{CaptureRequest, InFlight};
use super::ticket::Ticket;
use crate::domain::{Error, FinishReason, Message, Result, Role, Tier, Token, TokenLogprob};
use crate::prompt::Fragment;
use crate::protocol::{Finish, Job, JobEvent, Sampled, Signal};
use crate::service::builtin::Demand;
use crate::service::recent::RecentRequest;
use crate::service::reply_memory::{embedding_bytes, token_bytes};
use crate::service::{Completion, Delta, Event, Timings, blocking};
use crate::supervisor::Replies;

/// Where a request's events go.
pub struct Outlet {
    pub events: mpsc::UnboundedSender<Result<Event>>,
    /// Present if the reply is to be stored.
    pub recorded: Option<Vec<Delta>>,
    /// The caller can come back for the reply, so its leaving stops nothing.
    pub is_keyed: bool,
    pub choice: u32,
    /// Why the reply was stopped, which its caller gets in place of it.
    pub refusal: Option<Error>,
}

impl Outlet {
    /// Counts more of the reply's memory, and stops the request if there is none left for it.
    fn charge(&mut self, run: &Acquired, bytes: u64) {
        let Ticket { service, tenant, admitted, .. } = &run.ticket;
        if let Err(error) = service.builtin.replies.charge(tenant, &run.intent.output.memory, bytes)
        {
            self.refusal.get_or_insert(error);
            admitted.abort.cancel();
        }
    }

    fn send(
        &mut self,
        token: Option<Token>,
        logprob: Option<TokenLogprob>,
        fragments: Vec<Fragment>,
    ) {
        let delta = Delta { choice: self.choice, token, logprob, fragments };
        self.recorded.iter_mut().for_each(|all| all.push(delta.clone()));
        self.events.send(Ok(Event::Delta(delta))).ok();
    }
}

/// The reply so far.
struct PartialReply {
    message: Message,
    output_ids: Vec<Token>,
    logprobs: Vec<TokenLogprob>,
}

pub async fn relay(
    mut run: Acquired,
    mut job: Replies<Job>,
    in_flight: &mut InFlight,
    outlet: &mut Outlet,
) -> Result<(Completion, Committed)> {
    let Ticket { service, arrived, admitted, .. } = run.ticket.clone();
    let (link, id, began) = (run.worker.link.clone(), job.id, Instant::now());
    let message = Message::new(Role::Assistant, "");
    let mut reply = PartialReply { message, output_ids: Vec::new(), logprobs: Vec::new() };
    let (mut aborted, mut captures) = (false, Vec::new());
    let mut parking = Parking::new(link.clone(), id);
    let ask_for_earliest = |captures: &[CaptureRequest]| {
        captures
            .iter()
            .map(|(at, _)| *at)
            .min()
            .into_iter()
            .for_each(|at| link.signal(Signal::Capture(id, at)));
    };
    loop {
        let Demand { now, most_tokens, .. } = run.resumption.lease.demand();
        let length = (run.prompt.tokens.len() + reply.output_ids.len()) as u32;
        let more = most_tokens.min(now.tokens + GROWTH);
        // Ahead of need, so that the job waits only if memory is short.
        let must_grow = more > now.tokens && length + GROWTH / 2 > now.tokens;
        let event = tokio::select! {
            () = run.resumption.lease.grow(more), if must_grow && parking.is_in_slot() => {
                link.signal(Signal::Allow(id, more));
                continue;
            }
            () = parking.tick() => {
                // A save asks for the state as it is. A later position is for a request that
                // shares the prompt, and would have to wait for a slot as well.
                let is_wanted = aborted || captures.iter().any(|(at, _)| *at == 0);
                parking.look(&mut run.resumption.lease, is_wanted);
                continue;
            }
            event = job.next() => event?,
            () = outlet.events.closed(), if !aborted && !outlet.is_keyed => {
                admitted.abort.cancel();
                continue;
            }
            () = admitted.abort.cancelled(), if !aborted => {
                aborted = true;
                link.signal(Signal::Abort(id));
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
            JobEvent::Sampled(Sampled { token, logprob, fragments }) => {
                if reply.output_ids.is_empty() && outlet.choice == 0 {
                    service.control.metrics.first_token(arrived.elapsed());
                }
                service.builtin.last_token.send_replace(Some(Instant::now()));
                reply.output_ids.push(token);
                outlet.charge(&run, token_bytes(logprob.as_ref()));
                reply.logprobs.extend(logprob.clone());
                fragments.iter().for_each(|fragment| fragment.add_to(&mut reply.message));
                outlet.send(Some(token), logprob, fragments);
            }
            JobEvent::Parked(left) => {
                parking.has_left(&mut run.resumption.lease, &left);
                service.control.metrics.parked();
            }
            JobEvent::Captured(progress) => {
                parking.stay();
                let due: Vec<_> =
                    captures.extract_if(.., |(at, _)| *at <= progress.evaluated).collect();
                run.resumption.lease.grow_for_pieces().await;
                let so_far =
                    Outcome { run, progress, message: reply.message.clone(), finish: None };
                let state;
                (state, run) =
                    blocking(move || Ok((so_far.store_unfinished(), so_far.run))).await?;
                run.resumption.lease.release_pieces();
                ask_for_earliest(&captures);
                link.signal(Signal::Proceed(id));
                due.into_iter().for_each(|(_, request)| drop(request.send(state.clone())));
            }
            JobEvent::Finished(last) => return finish(run, began, reply, *last, outlet).await,
        }
    }
}

async fn finish(
    run: Acquired,
    began: Instant,
    reply: PartialReply,
    last: Finish,
    outlet: &mut Outlet,
) -> Result<(Completion, Committed)> {
    let PartialReply { mut message, output_ids, logprobs } = reply;
    let Finish { reason, text, fragments, embedding, reused, computed, prefill, decode, progress } =
        last;
    fragments.iter().for_each(|fragment| fragment.add_to(&mut message));
    if !fragments.is_empty() {
        outlet.send(None, None, fragments);
    }
    let truncated = run.prompt.truncated;
    let Ticket { service, tenant, rid, arrived, created, session, .. } = run.ticket.clone();
    let (metrics, prompt_tokens) = (&service.control.metrics, run.prompt.tokens.len() as u32);
    let reuse = run.resumption.report(reused, computed, run.intent.settings.history);
    let miss_reason = reuse.miss_reason.map(<&str>::from);
    metrics.prompted(reuse.source, reused, computed, miss_reason);
    metrics.prefill_speed.observe(computed, prefill);
    let timings = Timings {
        // This task may have heard of the job's start long after the worker began it.
        wait: (began - arrived).min(arrived.elapsed().saturating_sub(prefill + decode)),
        prefill,
        decode,
        estimated_saved: metrics.prefill_speed.estimate(reused.into()),
    };
    let is_kept = run.intent.commit.keep.outlives_request();
    let conversation = run.ticket.owner.conversation().filter(|_| is_kept).cloned();
    let messages = run.prompt.chat.as_ref().map(|chat| chat.messages.len());

    outlet.charge(&run, embedding.as_deref().map_or(0, embedding_bytes));
    // A reply that nobody will receive is no part of the conversation.
    let is_lost = outlet.refusal.is_some() || outlet.events.is_closed() && !outlet.is_keyed;
    let finish = if is_lost { FinishReason::Aborted } else { reason };
    run.resumption.lease.grow_for_pieces().await;
    let outcome = Outcome { run, progress, message: message.clone(), finish: Some(finish.clone()) };
    let (blame, committed) =
        blocking(move || Ok((find_blame(&outcome.run, reuse), outcome.commit()))).await?;

    if outlet.choice == 0 {
        let state = committed
            .recorder
            .iter()
            .flatten()
            .map(|recorder| &recorder.state)
            .find(|state| !state.is_deleted());
        let request = RecentRequest {
            rid: rid.clone(),
            created,
            conversation,
            session,
            state: state.map(|it| it.id),
            parent: state.and_then(|it| it.parent),
            messages,
            generated_tokens: output_ids.len() as u32,
            reuse,
            timings,
            blame,
        };
        service.recent.add(&tenant, request);
    }
    metrics.finished(&finish, output_ids.len() as u32, arrived.elapsed());
    tracing::info!(
        rid = rid.as_str(),
        reason = finish.name(),
        source = reuse.source.map_or("none", Tier::name),
        reused,
        computed,
        generated = output_ids.len(),
        miss_reason,
        ms = arrived.elapsed().as_millis() as u64,
        "finished"
    );
    let (turn, others) = Default::default();
    let completion = Completion {
        rid,
        created,
        prompt_tokens,
        output_ids,
        logprobs,
        text,
        message,
        embedding,
        finish,
        reuse,
        timings: Some(timings),
        turn,
        truncated,
        others,
    };
    Ok((completion, committed))
}
