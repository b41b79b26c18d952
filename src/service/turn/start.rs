//! Starts a request. Everything that can refuse it does so before `start` returns, and so before
//! the first byte of the reply.

use tokio::sync::oneshot;
use tracing::Instrument;

use super::acquire::{Acquired, Ticket, acquire};
use super::execute::execute;
use super::lock::ConversationLock;
use super::plan::{Facts, Request, plan};
use super::prompt::Preparer;
use super::registry::mint;
use crate::domain::{Error, Result};
use crate::protocol::Job;
use crate::service::lifecycle::queue_is_full;
use crate::service::{GenerateRequest, Generation, History, Service};
use crate::store::{PinnedState, Turn};

pub async fn generate(service: &Service, mut request: GenerateRequest) -> Result<Generation> {
    let GenerateRequest { tenant, rid, turn, .. } = &mut request;
    let rid = match turn.response {
        Some(_) => mint("resp_"),
        None => rid.take().unwrap_or_else(|| mint("")),
    };
    let staged = || service.registry.staged(tenant, &(&rid).into());
    turn.conversation = turn.conversation.take().or_else(staged);
    let ticket = Ticket::admit(service, tenant, rid)?;
    start(ticket, Request::Generate(Box::new(request)), None).await
}

/// The request runs in a task of its own: once the worker has it, it is seen to its end whether or
/// not its caller stays. A restore passes the `lock` that it has taken already.
pub async fn start(
    ticket: Ticket,
    request: Request<PinnedState>,
    mut lock: Option<ConversationLock>,
) -> Result<Generation> {
    let (conversation, output) = match &request {
        Request::Generate(request) => (request.turn.conversation.clone(), Some(&request.output)),
        Request::Continue { id, output, .. } => (Some(id.clone()), Some(&**output)),
        Request::Load(id, _) | Request::Repair(id, _) => (Some(id.clone()), None),
        Request::Recompute(id, _) => (id.clone(), None),
    };
    let in_flight = ticket.service.registry.begin(&ticket.tenant, &ticket.rid, conversation)?;
    if let Some(output) = output {
        let biased = output.logit_bias.iter().map(|&(token, _)| token);
        let tokens: Vec<_> = output.stop_tokens.iter().copied().chain(biased).collect();
        ticket.service.model().vocabulary.check(&tokens)?;
    }
    let (mut answer, answered) = oneshot::channel();
    let task = async move {
        let approach = plan_and_acquire(&ticket, request, &mut lock);
        let acquired = tokio::select! {
            acquired = ticket.admitted.unless_aborted(approach) => acquired,
            () = answer.closed() => return,
        };
        drop(ticket);
        match acquired {
            Ok((run, job)) => execute(run, job, in_flight, answer).await,
            Err(error) => {
                drop((lock, in_flight));
                answer.send(Err(error)).ok();
            }
        }
    };
    tokio::spawn(task.in_current_span());
    answered.await.map_err(|_| Error::internal())?
}

/// Only on success does `lock` pass to the result. It is safe to cancel, because the worker has not
/// heard of the slot yet.
pub async fn plan_and_acquire(
    ticket: &Ticket,
    request: Request<PinnedState>,
    lock: &mut Option<ConversationLock>,
) -> Result<(Acquired, Job)> {
    let (service, tenant, registry) = (&ticket.service, &ticket.tenant, &ticket.service.registry);
    if let Request::Generate(request) = &request
        && let Some(id) = &request.turn.conversation
    {
        *lock = Some(ticket.lock(id).await?);
    }
    let place = service.room.enter(tenant, lock.as_ref().is_some_and(|lock| lock.has_waited));
    let place = place.ok_or_else(|| queue_is_full(service.room.capacity))?;
    let turn = lock.as_ref().and_then(|lock| lock.turn.as_ref());
    let mut facts = Facts {
        fingerprint: &service.model().fingerprint,
        single_user: service.config.single_user,
        rebuild_by_default: service.config.rebuild_stale_state,
        has_store: service.builtin.store(tenant).is_ok(),
        head: turn.and_then(Turn::head).cloned(),
        head_confirmed: turn.map_or(Ok(()), Turn::confirm_head),
        head_is_latest: turn.map_or(Ok(()), Turn::confirm_latest),
        staged: false,
        previous: Ok(None),
        guess: Ok(History::Full),
    };
    if let Request::Generate(request) = &request {
        let GenerateRequest { input, turn, .. } = &**request;
        facts.staged = turn.conversation.iter().any(|id| registry.staged(tenant, id).is_some());
        if let Some(id) = turn.response.as_ref().and_then(|response| response.previous.as_ref()) {
            facts.previous = service.builtin.response(tenant, id).await.map(Some);
        }
        if let Some(head) = facts.head.as_ref().filter(|_| facts.needs_guess(turn)) {
            facts.guess = Preparer::new(service).guess(head, input).await;
        }
    }
    let (run, job) = acquire(ticket.clone(), place, plan(request, facts)?).await?;
    Ok((Acquired { lock: lock.take(), ..run }, job))
}
