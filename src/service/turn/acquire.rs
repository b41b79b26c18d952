//! Gets a prepared request a slot and the state to start from, and makes the worker's job.

use std::sync::Arc;

use super::lock::ConversationLock;
use super::plan::{Intent, Keep, Work};
use super::prepare::{Prepared, decoding};
use super::prompt::Prompt;
use super::registry::{Prefill, Running, WORTH_SHARING};
use super::ticket::Ticket;
use crate::domain::{Digest, ErrorKind, Pooling, Result};
use crate::layout::Size;
use crate::protocol::{Goal, Job, UNPLANNED_CHECKPOINTS};
use crate::service::builtin::{Demand, Guided, Reservation, Worker};
use crate::service::reuse::{Base, Resumer, Resumption, Search, fit, spacing};
use crate::service::room::Place;
use crate::service::{MissReason, ModelInfo, blocking, no_store};
use crate::store::{Arrival, PinnedState, TenantStore};

/// How often a request waits for another that computes the start of its prompt.
const MOST_FOLLOWED: usize = 3;

/// A reply is given memory for this many tokens at a time.
pub const GROWTH: u32 = 256;

/// A request that has a slot. The state that it starts from is in the slot's memory, but the
/// worker does not know yet. The fields are dropped in this order.
pub struct Acquired {
    pub worker: Arc<Worker>,
    pub resumption: Resumption,
    pub demand: Demand,
    pub prompt: Prompt,
    /// The places where later prompts are likely to part from this one.
    pub wanted_checkpoints: Vec<u32>,
    _guided: Option<Guided>,
    pub intent: Intent,
    _place: Place,
    pub lock: Option<ConversationLock>,
    /// Last, so that a drain waits until the slot is back.
    pub ticket: Ticket,
}

impl Acquired {
    /// The store, and the request's tie to its owner. A turn's dates from when it took the lock.
    pub fn store(&self) -> Result<(TenantStore, Arrival)> {
        let turn = self.lock.as_ref().and_then(|lock| lock.turn.as_ref());
        let arrival = turn.map(|turn| &turn.arrival).or(self.ticket.arrival.as_ref());
        Ok((self.ticket.store()?, arrival.ok_or_else(no_store)?.clone()))
    }
}

/// What the search for a state to start from needs of the plan.
#[derive(Clone, Copy)]
struct Needs {
    /// Tokens that must fit after the prompt.
    room: u32,
    /// The most that the reply may have.
    reply_tokens: u32,
    salt: Option<Digest>,
    /// The request is refused at once if the store is known to be full.
    checks_room: bool,
}

impl Needs {
    /// The memory of a job that stores what it computes after `from`.
    fn demand(self, model: &ModelInfo, from: u32, length: usize, checkpoints: usize) -> Demand {
        let length = length as u32;
        let most_tokens = length.saturating_add(self.reply_tokens).min(model.context_length);
        let tokens = most_tokens.min(length + GROWTH);
        let checkpoints = checkpoints + UNPLANNED_CHECKPOINTS;
        Demand { from, now: Size { tokens, checkpoints }, most_tokens }
    }
}

pub async fn acquire(
    ticket: Ticket,
    mut place: Place,
    prepared: Prepared,
) -> Result<(Acquired, Job)> {
    let Prepared { prompt, mut base, intent } = prepared;
    let model = ticket.service.model().clone();
    let worker = ticket.service.builtin.worker();
    let room = u32::from(intent.work == Work::Generate);
    model.check_prompt_length(prompt.tokens.len(), room)?;
    let pooling = (intent.work == Work::Embed).then(|| model.pooling.clone()).transpose()?;
    // A state does not keep its tokens' hidden states.
    if pooling.is_some_and(|pooling| pooling != Pooling::Last) {
        base = Base::Cold(MissReason::Disabled);
    }
    let own_model = model.clone();
    let ((mut decoding, guide), prompt, intent) = blocking(move || {
        Ok((decoding(&own_model, &intent, prompt.rendered.as_ref())?, prompt, intent))
    })
    .await?;
    // Built before the slot is taken, since a schema may cost anything.
    let mut guided = None;
    if let Some(guide) = guide.filter(|_| intent.work == Work::Generate) {
        let built;
        (built, place) = worker.guide(&ticket.tenant, guide, place).await?;
        decoding.guide = Some(built.id);
        guided = Some(built);
    }
    let must_record = intent.commit.is_required || ticket.keyed.is_some();
    let needs = Needs {
        room,
        reply_tokens: room * decoding.max_tokens,
        salt: intent.settings.salt,
        checks_room: must_record && intent.work != Work::Load,
    };

    let (prompt, mut resumption) =
        find_start(&ticket, &worker, prompt, base, &intent, needs).await?;
    // The prompt may have taken a stored reply's tokens, which can be more.
    let length = prompt.tokens.len();
    explain_miss(&mut resumption, &intent, length)?;
    model.check_prompt_length(length, room)?;

    decoding.max_tokens = decoding.max_tokens.min(model.context_length - length as u32);
    let goal = match pooling {
        Some(pooling) => Goal::Embed(pooling),
        None if intent.work == Work::Generate => Goal::Generate(decoding.into()),
        None => Goal::Ingest,
    };
    let start = resumption.start;
    let wanted_checkpoints = wanted_checkpoints(&model, &prompt, &resumption);
    let checkpoints = match model.layout.rewinds() {
        true => Vec::new(),
        false => {
            spacing::plan(start.at, length as u32, &wanted_checkpoints, model.most_checkpoints)
        }
    };
    let capture = intent.commit.keep != Keep::Nothing;
    let demand = match capture {
        true => needs.demand(&model, start.at, length, checkpoints.len()),
        false => needs.demand(&model, u32::MAX, length, 0),
    };
    let tokens = prompt.tokens.clone();
    let job = Job { start, tokens, checkpoints, goal, allowed: demand.now.tokens, capture };
    let run = Acquired {
        worker,
        resumption,
        demand,
        prompt,
        wanted_checkpoints,
        _guided: guided,
        intent,
        _place: place,
        lock: None,
        ticket,
    };
    Ok((run, job))
}

/// Takes a slot and reads the best state into it. If another request is computing a better one,
/// it gives the slot up, waits for that, and looks again.
async fn find_start(
    ticket: &Ticket,
    worker: &Worker,
    mut prompt: Prompt,
    base: Base<PinnedState>,
    intent: &Intent,
    needs: Needs,
) -> Result<(Prompt, Resumption)> {
    let Ticket { service, tenant, rid, .. } = ticket;
    let shares = intent.commit.keep.outlives_request() && ticket.store().is_ok();
    let mut followed: Vec<Running> = Vec::new();
    // Pinned, so that it is still there for the next search.
    let mut _leaders_state;
    loop {
        let length = prompt.tokens.len();
        let waiting = (intent.work != Work::Load).then(|| service.queue.join(length));
        // Where the job starts is not known yet, so this is the most that it can need.
        let checkpoints = service.model().most_checkpoints.min(length / 128 + 4);
        let most = needs.demand(service.model(), 0, length, checkpoints);
        let slot = worker.slots.reserve(tenant, most).await;
        drop(waiting);

        // The search comes after the queue, because the requests ahead may store what this one needs.
        let (own_ticket, own_base) = (ticket.clone(), base.clone());
        let resumption;
        (prompt, resumption) =
            blocking(move || resume(&own_ticket, prompt, own_base, slot, needs)).await?;

        let from = resumption.start.at;
        let may_follow = base.is_a_search()
            && from + WORTH_SHARING < prompt.tokens.len() as u32
            && followed.len() < MOST_FOLLOWED;
        let leader = may_follow.then(|| {
            let own = Prefill { tokens: prompt.tokens.clone(), from, salt: needs.salt };
            service.registry.leader(tenant, rid, own, shares, &followed)
        });
        let Some((leader, shared)) = leader.flatten() else { return Ok((prompt, resumption)) };
        drop(resumption);
        _leaders_state = leader.capture(shared).await;
        followed.push(leader);
    }
}

/// Reads the best state for a prompt, which takes that state's sampled tokens. This blocks.
fn resume(
    ticket: &Ticket,
    mut prompt: Prompt,
    base: Base<PinnedState>,
    slot: Reservation,
    Needs { room, salt, checks_room, .. }: Needs,
) -> Result<(Prompt, Resumption)> {
    let model = ticket.service.model();
    let metrics = &ticket.service.control.metrics;
    let store = ticket.store().ok();
    if let Some(store) = store.as_ref().filter(|_| checks_room) {
        store.check_room().inspect_err(|error| ticket.report_unrecorded(error))?;
    }
    // A state that lost its pieces still says in which tokens its replies were sampled.
    if let Some(lost) = base.state().filter(|state| state.is_text_only())
        && lost.fingerprint == model.fingerprint
    {
        prompt.adopt(&fit(lost, &prompt.tokens, prompt.respell, &model.vocabulary));
    }
    let search = Search { model, tokens: &prompt.tokens, respell: prompt.respell, room, salt };
    let resumption =
        Resumer { search, tenant: &ticket.tenant, store, metrics }.resume(base, slot)?;
    if let Some((candidate, _)) = &resumption.from {
        prompt.adopt(&candidate.fit);
    }
    Ok((prompt, resumption))
}

/// Puts a miss down to `store: false` where that is likely, and refuses one that is not allowed.
fn explain_miss(resumption: &mut Resumption, intent: &Intent, length: usize) -> Result<()> {
    use MissReason::{Diverged, NoCheckpoint, NoState, NotStored};
    let missed_most = (resumption.start.at as usize) < length / 2
        && matches!(resumption.miss, Some(NoState | Diverged | NoCheckpoint));
    if missed_most && !intent.commit.keep.outlives_request() && intent.work != Work::Load {
        resumption.miss = Some(NotStored);
    }
    if intent.settings.must_reuse && resumption.from.is_none() {
        let reason: &str = resumption.miss.unwrap_or(NoState).into();
        return Err(ErrorKind::ReuseUnavailable.because(format!(
            "no stored state fits this prompt ({reason}); send `reuse: \"auto\"` to compute it"
        )));
    }
    Ok(())
}

/// The ends of its messages, and where it has just parted from a stored state.
fn wanted_checkpoints(model: &ModelInfo, prompt: &Prompt, resumption: &Resumption) -> Vec<u32> {
    let mut wanted = prompt.checkpoints.within(prompt.tokens.len() as u32);
    let parting = resumption.diverged_at.filter(|&at| at >= resumption.start.at + spacing::FAR);
    wanted.extend(parting.map(|at| spacing::before_parting(&prompt.tokens, at, &model.vocabulary)));
    wanted
}
