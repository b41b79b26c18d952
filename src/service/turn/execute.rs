//! Runs a request in its slot: relays the worker's tokens to the caller, and aborts and captures to
//! the worker. However a job ends, it is committed and its slot is released before its last event.

use std::time::Instant;

use tokio::sync::{mpsc, oneshot};

use super::acquire::{Acquired, Ticket};
use super::commit::{Outcome, commit_load};
use super::registry::InFlight;
use crate::domain::{FinishReason, Message, Result, Role, Tier, Token, TokenLogprob};
use crate::prompt::{Fragment, ReplyParser};
use crate::protocol::{Finish, Job, JobEvent, Sampled, Signal};
use crate::service::{Completion, Delta, Event, Generation, ReuseReport, blocking};
use crate::store::PinnedState;
use crate::supervisor::Replies;

type Events = mpsc::UnboundedSender<Result<Event>>;

/// The reply so far.
#[derive(Clone, Default)]
struct PartialReply {
    parser: Option<ReplyParser>,
    text: String,
    output_ids: Vec<Token>,
    logprobs: Vec<TokenLogprob>,
}

impl PartialReply {
    fn push(&mut self, text: String) -> Vec<Fragment> {
        self.text += &text;
        match &mut self.parser {
            Some(parser) => parser.push(&text),
            None => Vec::from_iter((!text.is_empty()).then_some(Fragment::Content(text))),
        }
    }

    fn close(&mut self) -> (Vec<Fragment>, Message) {
        match self.parser.take() {
            Some(parser) => parser.finish(),
            None => (Vec::new(), Message::new(Role::Assistant, self.text.clone())),
        }
    }
}

/// Puts `state` in its slot and makes it the head. It holds a lease, so it must not be cancelled.
pub async fn load(mut run: Acquired, state: PinnedState) -> Result<ReuseReport> {
    let start = run.resumption.start;
    run.resumption.lease.resident = None;
    run.worker.link.call(start).next().await?;
    let report = run.resumption.report(start.at, 0, run.settings.history);
    blocking(move || commit_load(run, &state)).await?;
    Ok(ReuseReport { diverged_at: None, miss_reason: None, ..report })
}

pub async fn execute(
    mut run: Acquired,
    job: Job,
    mut in_flight: InFlight,
    answer: oneshot::Sender<Result<Generation>>,
) {
    let (rid, metrics) = (run.ticket.rid.clone(), run.ticket.service.control.metrics.clone());
    let prompt_tokens = job.tokens.len() as u32;
    run.resumption.lease.resident = None;
    let mut job = run.worker.link.call(job);
    if let Err(error) = job.next().await {
        drop((run, in_flight));
        answer.send(Err(error)).ok();
        return;
    }
    // Should this request fail, its rid must not go on meaning an earlier one.
    in_flight.forget_earlier();
    let (events, receiver) = mpsc::unbounded_channel();
    answer.send(Ok(Generation { rid: rid.clone(), prompt_tokens, events: receiver })).ok();

    let completion = relay(run, job, &mut in_flight, &events).await;
    drop(in_flight);
    if let Err(error) = &completion {
        // A stream has had its 200 by now, so nothing else would show this.
        metrics.failed("generate", error.kind);
        tracing::warn!(rid = rid.as_str(), code = error.kind.code(), "generation failed");
    }
    events.send(completion.map(|completion| Event::Done(Box::new(completion)))).ok();
}

async fn relay(
    mut run: Acquired,
    mut job: Replies<Job>,
    in_flight: &mut InFlight,
    events: &Events,
) -> Result<Completion> {
    let Ticket { service, arrived, admitted, .. } = run.ticket.clone();
    let (link, id) = (run.worker.link.clone(), job.id);
    let mut reply = PartialReply { parser: run.parser.take(), ..PartialReply::default() };
    let (mut aborted, mut capturing) = (false, None);
    loop {
        let left = admitted.abort.run_until_cancelled(events.closed());
        let event = tokio::select! {
            event = job.next() => event?,
            _ = left, if !aborted => {
                aborted = true;
                link.signal(Signal::Abort(id));
                continue;
            }
            Some(request) = in_flight.capture_requests.recv(), if capturing.is_none() => {
                capturing = Some(request);
                link.signal(Signal::Capture(id));
                continue;
            }
        };
        match event {
            JobEvent::Started => {}
            JobEvent::Sampled(Sampled { token, logprob, text }) => {
                if reply.output_ids.is_empty() {
                    service.control.metrics.first_token(arrived.elapsed());
                }
                service.builtin.last_token.send_replace(Some(Instant::now()));
                reply.output_ids.push(token);
                reply.logprobs.extend(logprob.clone());
                let delta = Delta { token: Some(token), logprob, fragments: reply.push(text) };
                events.send(Ok(Event::Delta(delta))).ok();
            }
            JobEvent::Captured(progress) => {
                let so_far =
                    Outcome { run, progress, message: reply.clone().close().1, finish: None };
                let state;
                (state, run) =
                    blocking(move || Ok((so_far.store_unfinished(), so_far.run))).await?;
                link.signal(Signal::Proceed(id));
                capturing.take().map(|request| request.send(state));
            }
            JobEvent::Finished(last) => return finish(run, reply, *last, in_flight, events).await,
        }
    }
}

async fn finish(
    run: Acquired,
    mut reply: PartialReply,
    Finish { reason, text, embedding, reused, computed, progress }: Finish,
    in_flight: &InFlight,
    events: &Events,
) -> Result<Completion> {
    let mut fragments = reply.push(text);
    let (last, message) = reply.close();
    fragments.extend(last);
    if !fragments.is_empty() {
        events.send(Ok(Event::Delta(Delta { token: None, logprob: None, fragments }))).ok();
    }
    let Ticket { service, rid, arrived, .. } = run.ticket.clone();
    let (metrics, prompt_tokens) = (&service.control.metrics, run.prompt.tokens.len() as u32);
    let reuse = run.resumption.report(reused, computed, run.settings.history);
    let miss_reason = reuse.miss_reason.map(<&str>::from);
    metrics.prompted(reuse.source, reused, computed, miss_reason);

    // A reply that nobody is there to receive is no part of the conversation.
    let finish = if events.is_closed() { FinishReason::Aborted } else { reason };
    let outcome = Outcome { run, progress, message: message.clone(), finish: Some(finish.clone()) };
    let committed = blocking(move || Ok(outcome.commit())).await?;
    committed.saveable.into_iter().for_each(|(finished, probe)| in_flight.finish(finished, probe));

    let PartialReply { text, output_ids, logprobs, .. } = reply;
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
    let turn = committed.turn?;
    Ok(Completion {
        rid,
        prompt_tokens,
        output_ids,
        logprobs,
        text,
        message,
        embedding,
        finish,
        reuse,
        turn,
    })
}
