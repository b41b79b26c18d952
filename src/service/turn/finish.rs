//! A reply's way from any worker to its caller, and its end: the report, the figures and the commit.

use std::time::Instant;

use tokio::sync::mpsc;

use super::commit::{Committed, Computed, Outcome};
use super::explain::find_blame;
use super::run::Run;
use super::ticket::Ticket;
use crate::domain::{Error, FinishReason, Message, Result, Role, Tier, Token, TokenLogprob};
use crate::prompt::Fragment;
use crate::protocol::{Finish, Sampled};
use crate::service::recent::RecentRequest;
use crate::service::reply_memory::{embedding_bytes, token_bytes};
use crate::service::{Completion, Delta, Event, Timings, blocking};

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
    fn charge(&mut self, run: &Run, bytes: u64) {
        let Ticket { service, tenant, .. } = &run.ticket;
        if let Err(error) = service.replies.charge(tenant, &run.intent.output.memory, bytes) {
            self.refuse(run, error);
        }
    }

    /// Stops the request, whose caller then gets this error.
    pub fn refuse(&mut self, run: &Run, error: Error) {
        self.refusal.get_or_insert(error);
        run.ticket.admitted.abort.cancel();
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
pub struct PartialReply {
    pub message: Message,
    pub output_ids: Vec<Token>,
    logprobs: Vec<TokenLogprob>,
}

impl PartialReply {
    pub fn new() -> Self {
        let message = Message::new(Role::Assistant, "");
        Self { message, output_ids: Vec::new(), logprobs: Vec::new() }
    }

    /// Adds a token, and sends it on.
    pub fn push(&mut self, sampled: Sampled, run: &Run, outlet: &mut Outlet) {
        let Sampled { token, logprob, fragments } = sampled;
        if self.output_ids.is_empty() && outlet.choice == 0 {
            run.ticket.service.control.metrics.first_token(run.ticket.arrived.elapsed());
        }
        self.output_ids.push(token);
        outlet.charge(run, token_bytes(logprob.as_ref()));
        self.logprobs.extend(logprob.clone());
        fragments.iter().for_each(|fragment| fragment.add_to(&mut self.message));
        outlet.send(Some(token), logprob, fragments);
    }
}

pub async fn finish(
    held: impl Computed,
    run: Run,
    began: Instant,
    reply: PartialReply,
    last: Finish,
    outlet: &mut Outlet,
) -> Result<(Completion, Committed)> {
    let PartialReply { mut message, output_ids, logprobs } = reply;
    let Finish {
        reason,
        text,
        fragments,
        embedding,
        reused,
        computed,
        prefill,
        decode,
        drafts,
        progress,
    } = last;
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
    let effort = held.effort();
    metrics.prefill_speed.observe(computed, prefill.saturating_sub(effort.waited));
    let timings = Timings {
        // This task may have heard of the job's start long after the worker began it.
        wait: (began - arrived).min(arrived.elapsed().saturating_sub(prefill + decode)),
        prefill,
        decode,
        estimated_saved: metrics.prefill_speed.estimate(reused.into()),
        drafts,
        encoded_pictures: effort.encoded,
    };
    let is_kept = run.intent.commit.keep.outlives_request();
    let conversation = run.ticket.owner.conversation().filter(|_| is_kept).cloned();
    let messages = run.prompt.chat.as_ref().map(|chat| chat.messages.len());

    outlet.charge(&run, embedding.as_deref().map_or(0, embedding_bytes));
    // A reply that nobody will receive is no part of the conversation.
    let is_lost = outlet.refusal.is_some() || outlet.events.is_closed() && !outlet.is_keyed;
    let finish = if is_lost { FinishReason::Aborted } else { reason };
    let outcome = Outcome {
        computed: held,
        run,
        progress,
        message: message.clone(),
        finish: Some(finish.clone()),
    };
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
    metrics.drafted(drafts);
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
