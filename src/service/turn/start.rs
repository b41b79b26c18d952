//! Starts a request. Everything that can refuse it does so before the first byte of the reply,
//! unless it has to wait for long.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::Instrument;

use super::dispatch::{Acquired, acquire};
use super::execute::execute;
use super::keyed::KeyedCall;
use super::lock::ConversationLock;
use super::plan::{Facts, Request, TurnPlan, plan};
use super::prepare::prepare;
use super::prompt::Preparer;
use super::registry::mint;
use super::run::Run;
use super::ticket::Ticket;
use crate::domain::{ConversationId, Error, Line, Owner, RequestId, Result, Tenant};
use crate::service::lifecycle::queue_is_full;
use crate::service::reply::{Events, Recording};
use crate::service::{GenerateRequest, Generation, Service, blocking};
use crate::store::{Claim, PendingTurn, PinnedState};

/// How long a stream holds back its status, in case its request is refused.
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn generate(service: &Service, mut request: GenerateRequest) -> Result<Generation> {
    let GenerateRequest { tenant, rid, turn, key, caching, .. } = &mut request;
    let is_named = rid.is_some() || turn.conversation.is_some() || turn.response.is_some();
    let keyed =
        match key.filter(|_| is_named && !caching.store_nothing && service.store(tenant).is_ok()) {
            Some(key) => Some(KeyedCall::begin(service, tenant, key).await?),
            None => None,
        };
    if let (None, None, Some(rid)) = (&turn.conversation, &turn.response, &rid) {
        turn.conversation = restored_under(service, tenant, rid).await?;
    }
    let rid = match turn.response {
        Some(_) => mint("resp_"),
        None => rid.take().unwrap_or_else(|| mint("")),
    };
    let session = caching.session.clone();
    let owner = match (&turn.conversation, &session, &turn.response) {
        (Some(conversation), ..) => conversation.into(),
        (None, Some(session), _) => Owner::Session(session.clone()),
        (None, None, Some(_)) => Owner::Response(rid.clone()),
        (None, None, None) => Owner::Request(rid.clone()),
    };
    let ticket = Ticket { keyed, session, ..Ticket::admit(service, tenant, rid, owner)? };
    let (rid, created, prompt) = (ticket.rid.clone(), ticket.created, ticket.prompt.clone());
    let mut started = launch(ticket, Request::Generate(Box::new(request)), None)?;
    match timeout(PATIENCE, &mut started).await {
        Ok(generation) => generation.map_err(|_| Error::internal())?,
        Err(_) => Ok(Generation { rid, created, prompt, events: Events::Waiting(started) }),
    }
}

/// The conversation whose plain restore was given this rid, or has it as its name.
async fn restored_under(
    service: &Service,
    tenant: &Tenant,
    rid: &RequestId,
) -> Result<Option<ConversationId>> {
    let namesake = ConversationId::from(rid);
    match (service.registry.staged(tenant, &namesake), service.store(tenant)) {
        (None, Ok(store)) => {
            blocking(move || Ok(Some(namesake).filter(|id| store.is_restored(id)))).await
        }
        (staged, _) => Ok(staged),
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
    let line = Line::of(request.turn.selector.as_ref());
    let turn = match (service.store(&tenant), &request.turn.conversation) {
        (Ok(store), Some(id)) => {
            let arrival = store.arrive(id.into());
            Some(blocking(move || store.begin_turn(&arrival, line)).await?)
        }
        _ => None,
    };
    let plan =
        gather_and_plan(service, &tenant, Request::Generate(request.into()), turn.as_ref()).await?;
    Ok(prepare(service, &tenant, plan).await?.prompt.tokens.len())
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
    let output = match &request {
        Request::Generate(request) => Some(&request.output),
        Request::Continue { output, .. } => Some(&**output),
        _ => None,
    };
    let in_flight = ticket.service.registry.begin(
        &ticket.tenant,
        &ticket.rid,
        ticket.owner.conversation().cloned(),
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
            Ok((run, acquired)) => execute(run, acquired, in_flight, answer).await,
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
) -> Result<(Run, Acquired)> {
    let (service, tenant) = (&ticket.service, &ticket.tenant);
    if let Request::Generate(request) = &request
        && request.turn.conversation.is_some()
    {
        *lock = Some(ticket.lock(Line::of(request.turn.selector.as_ref())).await?);
    }
    let place = service.room.enter(tenant, lock.as_ref().is_some_and(|lock| lock.has_waited));
    let place = place.ok_or_else(|| queue_is_full(service.room.capacity))?;
    let turn = lock.as_mut().and_then(|lock| lock.turn.as_mut());
    let plan = gather_and_plan(service, tenant, request, turn.as_deref()).await?;
    if let Some(turn) = turn.filter(|_| plan.intent.commit.holds_line) {
        turn.hold_line(None)?;
    }
    let (mut run, acquired) =
        acquire(ticket.clone(), place, prepare(service, tenant, plan).await?).await?;
    run.lock = lock.take();
    Ok((run, acquired))
}

async fn gather_and_plan(
    service: &Service,
    tenant: &Tenant,
    request: Request<PinnedState>,
    begun: Option<&PendingTurn>,
) -> Result<TurnPlan<PinnedState>> {
    let store = service.store(tenant);
    let mut facts = Facts {
        fingerprint: &service.model().fingerprint,
        default_sampling: service.model().generation.sampling,
        single_user: service.config.single_user,
        unstored_state: service.config.unstored_state,
        rebuild_by_default: service.config.rebuild_stale_state,
        has_store: store.is_ok(),
        tip: begun.and_then(|turn| turn.tip.clone()),
        tip_confirmed: begun.map_or(Ok(()), PendingTurn::confirm_tip),
        tip_is_latest: begun.map_or(Ok(()), PendingTurn::confirm_latest),
        is_open: begun.is_some_and(|turn| turn.has_document),
        chosen: Ok(None),
        is_restored: begun.is_some_and(PendingTurn::follows_a_restore),
        is_staged: false,
        previous: Ok(None),
        guess: None,
    };
    let Request::Generate(generation) = &request else { return plan(request, &facts) };
    let GenerateRequest { input, turn, .. } = &**generation;
    if let Some(id) = turn.conversation.clone() {
        facts.is_staged = service.registry.staged(tenant, &id).is_some();
        if let (Ok(store), false) = (store.clone(), turn.follows.is_empty()) {
            let choice = turn.follows.clone();
            facts.chosen = blocking(move || store.tip(&id, &choice)).await.map(Some);
        }
    }
    if let Some(id) = turn.response.as_ref().and_then(|response| response.previous.clone()) {
        facts.previous = blocking(move || Ok(Some(store?.response(&id)?.0))).await;
    }
    if let Some(tip) = facts.tip.as_ref().filter(|_| facts.needs_guess(generation)) {
        facts.guess = Some(Preparer::new(service).guess(&tip.state, input).await);
    }
    plan(request, &facts)
}
