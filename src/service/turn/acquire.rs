//! Gets a prepared request a slot of the built-in worker and the state to start from, and makes its job.

use std::sync::Arc;

use super::guesses::Guesses;
use super::plan::{Intent, Keep, Work};
use super::prepare::{Prepared, decoding};
use super::prompt::Prompt;
use super::registry::{Prefill, Running, WORTH_SHARING};
use super::run::{Run, Wish};
use super::ticket::Ticket;
use super::viewing::Viewing;
use crate::domain::{ErrorKind, Pooling, Result, Tiles, cut_before};
use crate::layout::Size;
use crate::protocol::{Goal, Job, UNPLANNED_CHECKPOINTS};
use crate::service::builtin::{Builtin, Demand, Guided, Lease, Reservation, Worker};
use crate::service::reuse::{Base, EarlyCut, Filled, Resumer, Resumption, spacing};
use crate::service::room::Place;
use crate::service::{MissReason, ModelInfo, blocking};
use crate::store::PinnedState;

/// How often a request waits for another that computes the start of its prompt.
const MOST_FOLLOWED: usize = 3;

/// A reply is given memory for this many tokens at a time.
pub const GROWTH: u32 = 256;

/// A request's slot. The state that it starts from is in the slot's memory, but the worker does not
/// know yet.
pub struct Seat {
    pub builtin: Arc<Builtin>,
    pub worker: Arc<Worker>,
    pub lease: Lease,
    pub demand: Demand,
    /// The places where later prompts are likely to part from this one.
    pub wanted_checkpoints: Vec<u32>,
    pub early_cut: EarlyCut,
    pub viewing: Box<Viewing>,
    _guided: Option<Guided>,
}

/// What a job's memory depends on.
#[derive(Clone, Copy)]
struct Needs {
    /// The most that the reply may have.
    reply_tokens: u32,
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
    builtin: Arc<Builtin>,
    ticket: Ticket,
    mut place: Place,
    prepared: Prepared,
) -> Result<(Seat, Job, Run)> {
    let Prepared { prompt, mut base, intent } = prepared;
    let model = ticket.service.model().clone();
    let worker = builtin.worker();
    let room = intent.room();
    model.check_prompt_length(prompt.tokens.len(), room)?;
    let pooling = (intent.work == Work::Embed).then(|| model.pooling.clone()).transpose()?;
    // A state does not keep its tokens' hidden states.
    if pooling.is_some_and(|pooling| pooling != Pooling::Last) {
        if !prompt.gallery.pictures.is_empty() {
            return Err(ErrorKind::Unsupported.because("this model's pooling cannot take pictures"));
        }
        base = Base::Cold(MissReason::Disabled);
    }
    let may_reuse = !matches!(base, Base::Cold(_));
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
    let needs = Needs { reply_tokens: room * decoding.max_tokens };
    let mut guesses = None;
    // A reply's first token comes with its prompt.
    if builtin.speculates && needs.reply_tokens > 1 {
        guesses = Some(Guesses::gather(&ticket, &worker, &prompt, &base, &intent).await?);
    }
    let (prompt, Filled { lease, start }, resumption) =
        find_start(&ticket, &worker, prompt, base, &intent, needs).await?;
    let wanted_checkpoints = wanted_checkpoints(&model, &prompt, &resumption);
    let run = Run::new(ticket, place, prompt, intent, resumption)?;
    let viewing = Box::new(Viewing::new(&run, &worker, may_reuse).await?);
    let Run { prompt, intent, .. } = &run;
    let length = prompt.tokens.len();

    decoding.guesses = guesses.map(|guesses| guesses.texts(&run)).unwrap_or_default();
    decoding.max_tokens = decoding.max_tokens.min(model.context_length - length as u32);
    let goal = match pooling {
        Some(pooling) => Goal::Embed(pooling),
        None if intent.work == Work::Generate => Goal::Generate(decoding.into()),
        None => Goal::Ingest,
    };
    let mut checkpoints = match model.layout.rewinds() {
        true => Vec::new(),
        false => spacing::plan(
            start.at,
            length as u32,
            &wanted_checkpoints,
            model.most_checkpoints,
            model.checkpoint_step,
        ),
    };
    for at in &mut checkpoints {
        *at = cut_before(&prompt.tokens, *at);
    }
    checkpoints.dedup();
    checkpoints.retain(|&at| at > start.at);
    let capture = intent.commit.keep != Keep::Nothing;
    let demand = match capture {
        true => needs.demand(&model, start.at, length, checkpoints.len()),
        false => needs.demand(&model, u32::MAX, length, 0),
    };
    let tokens = prompt.tokens.clone();
    let job = Job { start, tokens, checkpoints, goal, allowed: demand.now.tokens, capture };
    let early_cut = EarlyCut::default();
    let seat = Seat {
        builtin,
        worker,
        lease,
        demand,
        wanted_checkpoints,
        early_cut,
        viewing,
        _guided: guided,
    };
    Ok((seat, job, run))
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
) -> Result<(Prompt, Filled, Resumption)> {
    let Ticket { service, tenant, rid, .. } = ticket;
    let shares = intent.commit.keep.outlives_request() && ticket.store().is_ok();
    let wish = Wish::of(ticket, intent);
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
        let (filled, resumption);
        (prompt, filled, resumption) =
            blocking(move || resume(&own_ticket, prompt, own_base, slot, wish)).await?;

        let from = resumption.at();
        let may_follow = base.is_a_search()
            && from + WORTH_SHARING < prompt.tokens.len() as u32
            && followed.len() < MOST_FOLLOWED;
        let leader = may_follow.then(|| {
            let own = Prefill { tokens: prompt.tokens.clone(), from, salt: intent.settings.salt };
            service.registry.leader(tenant, rid, own, shares, &followed)
        });
        let Some((leader, shared)) = leader.flatten() else {
            return Ok((prompt, filled, resumption));
        };
        drop((filled, resumption));
        _leaders_state = leader.capture(shared).await;
        followed.push(leader);
    }
}

/// Reads the best state for a prompt into a slot. This blocks.
fn resume(
    ticket: &Ticket,
    mut prompt: Prompt,
    base: Base<PinnedState>,
    slot: Reservation,
    wish: Wish,
) -> Result<(Prompt, Filled, Resumption)> {
    let search = wish.search(ticket, &mut prompt, &base)?;
    let metrics = &ticket.service.control.metrics;
    let resumer = Resumer { search, tenant: &ticket.tenant, store: ticket.store().ok(), metrics };
    let (filled, resumption) = resumer.resume(base, slot)?;
    prompt.resume(&resumption);
    Ok((prompt, filled, resumption))
}

/// The ends of its messages, where it has just parted from a stored state, and around its last picture.
fn wanted_checkpoints(model: &ModelInfo, prompt: &Prompt, resumption: &Resumption) -> Vec<u32> {
    let mut wanted = prompt.checkpoints.within(prompt.tokens.len() as u32);
    let parting = resumption.diverged_at.filter(|&at| at >= resumption.at() + spacing::FAR);
    wanted.extend(parting.map(|at| spacing::before_parting(&prompt.tokens, at, &model.vocabulary)));
    if let Some(last) = prompt.gallery.sightings(&prompt.tokens).pop() {
        let tiles = Tiles::of(&prompt.tokens[..last.range.end]);
        let first_tile = tiles.from(last.range.start as u32).map(|rows| rows.start);
        let around = [last.range.end as u32].into_iter().chain(first_tile);
        wanted.extend(around.take(model.most_checkpoints.saturating_sub(wanted.len())));
    }
    wanted.into_iter().map(|at| cut_before(&prompt.tokens, at)).collect()
}
