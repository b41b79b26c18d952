//! Gets a planned request what it needs: its prompt's tokens, a slot, and the state to start from.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::keyed::KeyedCall;
use super::lock::ConversationLock;
use super::plan::{Commit, PromptPlan, Settings, TurnPlan, Work};
use super::prompt::{Preparer, Prompt, Rendered};
use super::registry::{Prefill, WORTH_SHARING};
use super::truncate::truncate;
use crate::domain::{
    ConversationId, Digest, Error, ErrorKind, Pooling, RequestId, Result, Sampling, Tenant,
    Timestamp,
};
use crate::layout::Size;
use crate::prompt::{Reading, Spelling, Turn};
use crate::protocol::{Decoding, Goal, Guide, Job, UNPLANNED_CHECKPOINTS};
use crate::service::builtin::{Demand, Guided, Reservation, Worker};
use crate::service::lifecycle::Admitted;
use crate::service::reuse::{Base, Resumer, Resumption, Search, fit, spacing};
use crate::service::room::Place;
use crate::service::{Input, MissReason, ModelInfo, Output, PromptSize, Service, blocking};
use crate::store::{PinnedState, Session};
use crate::sys::random_bytes;
use crate::telemetry::Metrics;

/// More than a body can hold, and less than an export can carry of one state.
const MAX_CHAT_BYTES: usize = 48 << 20;

/// How often a request waits for another that computes the start of its prompt.
const MOST_FOLLOWED: usize = 3;

/// A reply is given memory for this many tokens at a time.
pub const GROWTH: u32 = 256;

/// An admitted request. It counts as in flight until every copy is dropped.
#[derive(Clone)]
pub struct Ticket {
    pub service: Service,
    pub tenant: Tenant,
    pub rid: RequestId,
    pub arrived: Instant,
    pub created: Timestamp,
    pub keyed: Option<Arc<KeyedCall>>,
    pub session: Option<Arc<Session>>,
    pub prompt: PromptSize,
    pub admitted: Arc<Admitted>,
    /// The state that a repair made, so that it is not evicted before its caller has it.
    pub repaired: Arc<OnceLock<PinnedState>>,
}

impl Ticket {
    pub fn admit(service: &Service, tenant: &Tenant, rid: RequestId) -> Result<Self> {
        let (admitted, arrived) = (Arc::new(service.control.admit(usize::MAX)?), Instant::now());
        Ok(Self {
            service: service.clone(),
            tenant: tenant.clone(),
            rid,
            arrived,
            created: Timestamp::now(),
            keyed: None,
            session: None,
            prompt: PromptSize::default(),
            admitted,
            repaired: Arc::default(),
        })
    }

    pub async fn lock(&self, conversation: &ConversationId) -> Result<ConversationLock> {
        let store = self.service.builtin.store(&self.tenant).ok();
        self.service.locks.lock(&self.tenant, conversation, store, self.service.room.capacity).await
    }
}

/// A request that has a slot, with the rest of its plan. The state that it starts from is in the
/// slot's memory, but the worker does not know yet.
pub struct Acquired {
    pub worker: Arc<Worker>,
    pub resumption: Resumption,
    pub demand: Demand,
    pub prompt: Prompt,
    /// The places where later prompts are likely to part from this one.
    pub wanted_checkpoints: Vec<u32>,
    pub _guided: Option<Guided>,
    pub work: Work,
    pub commit: Commit,
    pub settings: Settings,
    pub output: Output,
    /// Given up with the slot.
    pub _place: Place,
    /// Released after the slot.
    pub lock: Option<ConversationLock>,
    /// Dropped last, so that a drain waits until the slot is back.
    pub ticket: Ticket,
}

/// A plan whose prompt is made.
pub struct Prepared {
    pub prompt: Prompt,
    pub base: Base<PinnedState>,
    pub work: Work,
    pub commit: Commit,
    pub output: Output,
    pub settings: Settings,
}

pub async fn prepare(service: &Service, plan: TurnPlan<PinnedState>) -> Result<Prepared> {
    let TurnPlan { mut prompt, base, work, commit, output, settings } = plan;
    let known = base.state().filter(|it| it.salt == settings.salt).map(PinnedState::state);
    let preparer = Preparer { continues_reply: output.continues_reply, ..Preparer::new(service) };
    if let PromptPlan::Whole(Input::Chat(chat)) = &mut prompt {
        let follows = base.state().and_then(|it| it.transcript.chat.as_ref());
        preparer.model.template()?.set_date(chat, follows);
    }
    let prompt = match prompt {
        PromptPlan::Whole(Input::Chat(chat)) if chat.bytes() > MAX_CHAT_BYTES => {
            return Err(ErrorKind::TooLarge.because(format!(
                "the conversation's messages would be over {} MiB; go on in a new one",
                MAX_CHAT_BYTES >> 20
            )));
        }
        PromptPlan::Whole(Input::Chat(chat)) if output.truncate => {
            truncate(&preparer, chat, output.max_tokens, known).await?
        }
        prompt => preparer.prepare(prompt, known).await?,
    };
    Ok(Prepared { prompt, base, work, commit, output, settings })
}

pub async fn acquire(
    ticket: Ticket,
    mut place: Place,
    prepared: Prepared,
) -> Result<(Acquired, Job)> {
    let Prepared { mut prompt, mut base, work, commit, output, settings } = prepared;
    let Settings { sampling, must_reuse, .. } = settings;
    let (Preparer { model, worker, .. }, room) =
        (Preparer::new(&ticket.service), u32::from(work == Work::Generate));
    model.check_prompt_length(prompt.tokens.len(), room)?;
    let pooling = (work == Work::Embed).then(|| model.pooling.clone()).transpose()?;
    // A state does not keep its tokens' hidden states.
    if pooling.is_some_and(|pooling| pooling != Pooling::Last) {
        base = Base::Cold(MissReason::Disabled);
    }
    let (mut decoding, guide);
    let reply = (model.clone(), output.clone());
    (prompt, (decoding, guide)) = blocking(move || {
        let (model, output) = reply;
        let settings = self::decoding(&model, output, sampling, prompt.rendered.as_ref())?;
        Ok((prompt, settings))
    })
    .await?;
    // Built before the slot is taken, since a schema may cost anything.
    let mut guided = None;
    if let Some(guide) = guide.filter(|_| work == Work::Generate) {
        let built;
        (built, place) = worker.guide(&ticket.tenant, guide, place).await?;
        decoding.guide = Some(built.id);
        guided = Some(built);
    }

    let reply_tokens = room * decoding.max_tokens;
    let demand = |from, length: usize, checkpoints| {
        let most_tokens = (length as u32).saturating_add(reply_tokens).min(model.context_length);
        let tokens = most_tokens.min(length as u32 + GROWTH);
        Demand {
            from,
            now: Size { tokens, checkpoints: checkpoints + UNPLANNED_CHECKPOINTS },
            most_tokens,
        }
    };
    let (mut followed, mut _captured) = (Vec::new(), None);
    let mut resumption = loop {
        let waiting = (work != Work::Load).then(|| ticket.service.queue.join(prompt.tokens.len()));
        // Where the job starts is not known yet, so this is the most that it can need.
        let length = prompt.tokens.len();
        let most = demand(0, length, model.most_checkpoints.min(length / 128 + 4));
        let slot = worker.slots.reserve(&ticket.tenant, most).await;
        drop(waiting);
        let must_record =
            (commit.must_be_recorded() || ticket.keyed.is_some()) && work != Work::Load;
        let (own, guess) = (ticket.clone(), base.clone());
        // The search comes after the queue, because the requests ahead may store what this one needs.
        let resume = move || {
            resume(&own, &mut prompt, guess, slot, (room, settings.salt), must_record)
                .map(|it| (prompt, it))
        };
        let resumption;
        (prompt, resumption) = blocking(resume).await?;
        let (from, salt) = (resumption.start.at, settings.salt);
        if from + WORTH_SHARING >= prompt.tokens.len() as u32
            || !matches!(base, Base::Search(_))
            || followed.len() == MOST_FOLLOWED
        {
            break resumption;
        }
        let own = Prefill { tokens: prompt.tokens.clone(), from, salt };
        let shares =
            !commit.keeps_nothing() && ticket.service.builtin.store(&ticket.tenant).is_ok();
        let Some((leader, shared)) =
            ticket.service.registry.leader(&ticket.tenant, &ticket.rid, own, shares, &followed)
        else {
            break resumption;
        };
        // The slot is free meanwhile, and the next search finds what the leader has stored.
        drop(resumption);
        _captured = leader.capture(shared).await;
        followed.push(leader);
    };
    let (start, length) = (resumption.start, prompt.tokens.len() as u32);
    if commit.keeps_nothing()
        && start.at < length / 2
        && matches!(
            resumption.miss,
            Some(MissReason::NoState | MissReason::Diverged | MissReason::NoCheckpoint)
        )
    {
        resumption.miss = Some(MissReason::NotStored);
    }
    if must_reuse && resumption.from.is_none() {
        let reason: &str = resumption.miss.unwrap_or(MissReason::NoState).into();
        return Err(ErrorKind::ReuseUnavailable.because(format!(
            "no stored state fits this prompt ({reason}); send `reuse: \"auto\"` to compute it"
        )));
    }
    model.check_prompt_length(prompt.tokens.len(), room)?;
    decoding.max_tokens = decoding.max_tokens.min(model.context_length - length);
    let goal = match pooling {
        Some(pooling) => Goal::Embed(pooling),
        None if work == Work::Generate => Goal::Generate(decoding.into()),
        None => Goal::Ingest,
    };
    let (mut wanted_checkpoints, capture) =
        (prompt.checkpoints.within(length), !matches!(commit, Commit::Nothing));
    let parting = resumption.diverged_at.filter(|&common| common >= start.at + spacing::FAR);
    wanted_checkpoints
        .extend(parting.map(|at| spacing::before_parting(&prompt.tokens, at, &model.vocabulary)));
    let mut checkpoints = Vec::new();
    if !model.layout.rewinds() {
        checkpoints = spacing::plan(start.at, length, &wanted_checkpoints, model.most_checkpoints);
    }
    let demand = match capture && work != Work::Load {
        true => demand(start.at, prompt.tokens.len(), checkpoints.len()),
        false => demand(u32::MAX, prompt.tokens.len(), 0),
    };
    let (tokens, allowed) = (prompt.tokens.clone(), demand.now.tokens);
    let job = Job { start, tokens, checkpoints, goal, allowed, capture };
    let lock = None;
    let run = Acquired {
        worker,
        resumption,
        demand,
        prompt,
        wanted_checkpoints,
        _guided: guided,
        work,
        commit,
        settings,
        output,
        _place: place,
        lock,
        ticket,
    };
    Ok((run, job))
}

/// Reads the best state for a prompt, which takes that state's sampled tokens. This blocks.
fn resume(
    ticket: &Ticket,
    prompt: &mut Prompt,
    base: Base<PinnedState>,
    slot: Reservation,
    (room, salt): (u32, Option<Digest>),
    must_record: bool,
) -> Result<Resumption> {
    let (Ticket { service, tenant, .. }, model) = (ticket, ticket.service.model());
    let (store, metrics) = (service.builtin.store(tenant).ok(), &service.control.metrics);
    if let Some(store) = store.as_ref().filter(|_| must_record) {
        store.check_room().inspect_err(|error| report_unrecorded(metrics, error))?;
    }
    // A state that lost its pieces still says in which tokens its replies were sampled.
    if let Some(lost) =
        base.state().filter(|it| it.is_text_only() && it.fingerprint == model.fingerprint)
    {
        prompt.adopt(&fit(lost, &prompt.tokens, prompt.respell, &model.vocabulary));
    }
    let search = Search { model, tokens: &prompt.tokens, respell: prompt.respell, room, salt };
    let resumption = Resumer { search, tenant, store, metrics }.resume(base, slot)?;
    resumption.from.iter().for_each(|(base, _)| prompt.adopt(&base.fit));
    Ok(resumption)
}

pub fn report_unrecorded(metrics: &Metrics, error: &Error) {
    tracing::warn!(%error, "the store refuses a turn");
    metrics.failed("turn", error.kind);
}

/// How the reply is sampled, and how it is read. A bad format is refused even if nothing is sampled.
fn decoding(
    model: &ModelInfo,
    output: Output,
    sampling: Sampling,
    rendered: Option<&Rendered>,
) -> Result<(Decoding, Option<Guide>)> {
    let (reading, constraint) = match rendered {
        Some(Rendered { chat, text, continues }) => {
            let turn = Turn {
                chat,
                rendered: text,
                begun: chat.open_reply().filter(|_| *continues),
                choice: &output.tool_choice,
                one_call: output.one_call,
                format: &output.format,
            };
            model.template()?.expect(turn, random_bytes())?
        }
        None => (Reading::default(), output.format.constraint()?),
    };
    let parsed_tools = match &reading.spelling {
        Spelling::Foreign(format) => Some(format.tools.clone()),
        Spelling::Plain | Spelling::Own { .. } => None,
    };
    let needs_guide = constraint.is_some() || parsed_tools.is_some();
    let decoding = Decoding {
        max_tokens: output.max_tokens.unwrap_or(u32::MAX),
        sampling,
        seed: output.seed.unwrap_or_else(|| u64::from_le_bytes(random_bytes())),
        logit_bias: model.generation.logit_bias(output.logit_bias),
        stop: output.stop,
        stop_tokens: output.stop_tokens,
        ignore_eos: output.ignore_eos,
        logprobs: output.logprobs,
        reading,
        guide: None,
    };
    Ok((decoding, needs_guide.then_some(Guide { constraint, parsed_tools })))
}
