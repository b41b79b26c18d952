//! Starts a request. Everything that can refuse it does so before the first byte of the reply,
//! unless it has to wait for long.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::Instrument;

use super::acquire::{Acquired, Ticket, acquire, prepare};
use super::execute::execute;
use super::keyed::KeyedCall;
use super::lock::ConversationLock;
use super::plan::{Facts, Request, TurnPlan, plan};
use super::prompt::Preparer;
use super::registry::mint;
use crate::domain::{Choice, Error, ErrorKind, Result, Selector, Tenant};
use crate::protocol::Job;
use crate::service::lifecycle::queue_is_full;
use crate::service::reply::{Events, Recording};
use crate::service::{GenerateRequest, Generation, History, Service, blocking};
use crate::store::{Claim, PinnedState, Turn};

/// How long a stream holds back its status, in case its request is refused.
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn generate(service: &Service, mut request: GenerateRequest) -> Result<Generation> {
    let GenerateRequest { tenant, rid, turn, key, caching, .. } = &mut request;
    let is_named = rid.is_some() || turn.conversation.is_some() || turn.response.is_some();
    let keyed = match key
        .filter(|_| is_named && !caching.store_nothing && service.builtin.store(tenant).is_ok())
    {
        Some(key) => Some(KeyedCall::begin(service, tenant, key).await?),
        None => None,
    };
    let rid = match turn.response {
        Some(_) => mint("resp_"),
        None => rid.take().unwrap_or_else(|| mint("")),
    };
    let staged = || service.registry.staged(tenant, &(&rid).into());
    turn.conversation = turn.conversation.take().or_else(staged);

    let session = caching.session.as_ref().zip(service.builtin.store(tenant).ok());
    let session = session.map(|(id, store)| Arc::new(store.join(id)));
    let ticket = Ticket { keyed, session, ..Ticket::admit(service, tenant, rid)? };
    let (rid, created, prompt) = (ticket.rid.clone(), ticket.created, ticket.prompt.clone());
    let mut started = launch(ticket, Request::Generate(Box::new(request)), None)?;
    match timeout(PATIENCE, &mut started).await {
        Ok(generation) => generation.map_err(|_| Error::internal())?,
        Err(_) => Ok(Generation { rid, created, prompt, events: Events::Waiting(started) }),
    }
}

/// What the first call with this key generated, if that took effect.
pub fn replay(keyed: Option<&KeyedCall>) -> Option<Result<Generation>> {
    let Claim::Generated(bytes, number) = &keyed?.claim else { return None };
    Some(Recording::decode(bytes).map(|mut recording: Recording| {
        recording.completion.turn.iter_mut().for_each(|turn| turn.turn_number = *number);
        recording.play()
    }))
}

/// The tokens that a request's prompt would have. It waits for nothing, and changes nothing.
pub async fn count_tokens(service: &Service, request: GenerateRequest) -> Result<usize> {
    let tenant = request.tenant.clone();
    let turn = match (service.builtin.store(&tenant), request.turn.conversation.clone()) {
        (Ok(store), Some(id)) => Some(blocking(move || store.begin_turn(store.arrive(&id))).await?),
        _ => None,
    };
    let plan =
        gather_and_plan(service, &tenant, Request::Generate(request.into()), turn.as_ref()).await?;
    Ok(prepare(service, plan).await?.prompt.tokens.len())
}

/// Gives the request once it has a slot. A restore passes the `lock` that it has taken already.
pub async fn start(
    ticket: Ticket,
    request: Request<PinnedState>,
    lock: Option<ConversationLock>,
) -> Result<Generation> {
    launch(ticket, request, lock)?.await.map_err(|_| Error::internal())?
}

/// The request runs in a task of its own: once the worker has it, it is seen to its end whether or
/// not its caller stays.
fn launch(
    ticket: Ticket,
    request: Request<PinnedState>,
    mut lock: Option<ConversationLock>,
) -> Result<oneshot::Receiver<Result<Generation>>> {
    let (mut answer, answered) = oneshot::channel();
    if let Some(first) = replay(ticket.keyed.as_deref()) {
        answer.send(first).ok();
        return Ok(answered);
    }
    let (conversation, output) = match &request {
        Request::Generate(request) => (request.turn.conversation.clone(), Some(&request.output)),
        Request::Continue { id, output, .. } => (Some(id.clone()), Some(&**output)),
        Request::Load(id, _) | Request::Repair(id, _) | Request::Rewrite(id, _) => {
            (Some(id.clone()), None)
        }
        Request::Recompute(id, _) => (id.clone(), None),
    };
    let in_flight = ticket.service.registry.begin(
        &ticket.tenant,
        &ticket.rid,
        conversation,
        ticket.admitted.abort.clone(),
    )?;
    if let Some(output) = output {
        let biased = output.logit_bias.iter().map(|&(token, _)| token);
        let tokens: Vec<_> = output.stop_tokens.iter().copied().chain(biased).collect();
        ticket.service.model().vocabulary.check(&tokens)?;
    }
    let task = async move {
        let approach = plan_and_acquire(&ticket, request, &mut lock);
        let acquired = tokio::select! {
            acquired = ticket.admitted.unless_aborted(approach) => acquired,
            () = answer.closed(), if ticket.keyed.is_none() => return,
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
    Ok(answered)
}

/// Only on success does `lock` pass to the result. It is safe to cancel, because the worker has not
/// heard of the slot yet.
pub async fn plan_and_acquire(
    ticket: &Ticket,
    request: Request<PinnedState>,
    lock: &mut Option<ConversationLock>,
) -> Result<(Acquired, Job)> {
    let (service, tenant) = (&ticket.service, &ticket.tenant);
    if let Request::Generate(request) = &request
        && let Some(id) = &request.turn.conversation
    {
        *lock = Some(ticket.lock(id).await?);
    }
    let place = service.room.enter(tenant, lock.as_ref().is_some_and(|lock| lock.has_waited));
    let place = place.ok_or_else(|| queue_is_full(service.room.capacity))?;
    let turn = lock.as_ref().and_then(|lock| lock.turn.as_ref());
    let prepared = prepare(service, gather_and_plan(service, tenant, request, turn).await?).await?;
    let (run, job) = acquire(ticket.clone(), place, prepared).await?;
    Ok((Acquired { lock: lock.take(), ..run }, job))
}

async fn gather_and_plan(
    service: &Service,
    tenant: &Tenant,
    mut request: Request<PinnedState>,
    begun: Option<&Turn>,
) -> Result<TurnPlan<PinnedState>> {
    let mut facts = Facts {
        fingerprint: &service.model().fingerprint,
        default_sampling: service.model().generation.sampling,
        single_user: service.config.single_user,
        unstored_state: service.config.unstored_state,
        rebuild_by_default: service.config.rebuild_stale_state,
        has_store: service.builtin.store(tenant).is_ok(),
        head: begun.and_then(Turn::head).cloned(),
        head_confirmed: begun.map_or(Ok(()), Turn::confirm_head),
        head_is_latest: begun.map_or(Ok(()), Turn::confirm_latest),
        is_open: false,
        branch: Ok(None),
        chosen: Ok(None),
        staged: false,
        previous: Ok(None),
        guess: Ok(History::Full),
    };
    if let Request::Generate(request) = &mut request {
        let GenerateRequest { input, turn, .. } = &mut **request;
        turn.if_state = turn.if_state.map(|id| begun.map_or(id, |it| it.resolve(id)));
        let appends = turn.history == Some(History::Append);
        if let (Ok(store), Some(id)) = (service.builtin.store(tenant), turn.conversation.clone())
            && (appends || !turn.follows.is_empty())
        {
            let branch = turn
                .selector
                .clone()
                .filter(|it| appends && matches!(it, Selector::Branch(_)))
                .map(Choice::from);
            let (follows, opens) =
                (Some(turn.follows.clone()).filter(|it| !it.is_empty()), turn.response.is_some());
            let look = move || {
                let find = |choice: Option<Choice>| {
                    choice.map(|it| Ok(store.snapshot(&id, &it)?.1)).transpose()
                };
                let branch = find(branch).or_else(|error: Error| {
                    if error.kind == ErrorKind::NotFound { Ok(None) } else { Err(error) }
                });
                Ok((opens && store.document(&id)?.is_some(), branch, find(follows)))
            };
            (facts.is_open, facts.branch, facts.chosen) = blocking(look).await?;
        }
        facts.staged =
            turn.conversation.iter().any(|id| service.registry.staged(tenant, id).is_some());
        if let Some(id) = turn.response.as_ref().and_then(|response| response.previous.as_ref()) {
            facts.previous = service.builtin.response(tenant, id).await.map(Some);
        }
        if let Some(head) = facts.head.as_ref().filter(|_| facts.needs_guess(turn)) {
            facts.guess = Preparer::new(service).guess(head, input).await;
        }
    }
    plan(request, facts)
}
