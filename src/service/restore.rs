//! A restore loads the state or fails. It recomputes only when asked to, and then says so.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::builtin::Worker;
use super::control::Admitted;
use super::generate::{Order, mint};
use super::prepare::Prompt;
use super::resume::{Resumer, Resumption};
use super::save::unnamed;
use super::search::Search;
use super::slots::Resident;
use super::turn::{Floor, Source};
use super::{
    Completion, History, Input, MissReason, Output, ReusePolicy, ReuseReport, Service, TurnOptions,
    blocking, joined,
};
use crate::domain::{
    ConversationId, ErrorKind, RequestId, Result, Selector, Snapshot, StateId, Tenant,
};
use crate::protocol::Call;
use crate::store::{PinnedState, TurnEnd};

pub struct RestoreRequest {
    pub rid: Option<RequestId>,
    pub conversation: Option<ConversationId>,
    pub selector: Option<Selector>,
    pub rebuild: Option<bool>,
    /// What to add to the snapshot, and what to generate after it.
    pub continuation: Option<(Input, Output)>,
}

pub struct Restored {
    pub rid: RequestId,
    pub snapshot: Snapshot,
    /// The conversation's head after the call.
    pub head: StateId,
    /// Until the slot held the state.
    pub restore_time: Duration,
    pub reuse: ReuseReport,
    pub completion: Option<Completion>,
}

/// A state that is at its slot's door.
struct Fetched {
    worker: Arc<Worker>,
    resumption: Resumption,
    /// Last, so that a drain waits until the slot is back.
    _admitted: Arc<Admitted>,
}

impl Service {
    pub async fn restore(&self, tenant: &Tenant, request: RestoreRequest) -> Result<Restored> {
        let began = Instant::now();
        let RestoreRequest { rid, conversation, selector, rebuild, continuation } = request;
        let conversation = conversation.or(rid.as_ref().map(Into::into)).ok_or_else(unnamed)?;
        let admitted = self.admit()?;
        // The snapshot is chosen after the wait, so it is none that was deleted meanwhile.
        let floor = admitted.unless_aborted(self.take_floor(tenant, conversation.clone())).await?;
        let (snapshot, held) = self.snapshot_held(tenant, conversation.clone(), selector).await?;
        let turn = TurnOptions {
            conversation: Some(conversation.clone()),
            rebuild,
            ..TurnOptions::default()
        };
        let order =
            |output, floor| Order { floor: Some(floor), ..Order::new(tenant, output, turn) };

        if let Some((input, output)) = continuation {
            let source = Source::After(held, input);
            let generation = self.order(admitted, order(output, floor), source).await?;
            let restore_time = began.elapsed();
            let completion = generation.completion().await?;
            let (rid, reuse) = (completion.rid.clone(), completion.reuse);
            let head = completion.turn.as_ref().map_or(snapshot.state, |turn| turn.state_id);
            let completion = Some(completion);
            return Ok(Restored { rid, head, snapshot, restore_time, reuse, completion });
        }

        let fetch = self.fetch(admitted.clone(), tenant.clone(), held.clone());
        let (head, reuse) = match admitted.unless_aborted(fetch).await {
            Err(error)
                if matches!(error.kind, ErrorKind::Incompatible | ErrorKind::Corrupt)
                    && rebuild.unwrap_or(self.0.config.rebuild_stale_state) =>
            {
                let mut order = order(Output { max_tokens: Some(0), ..Output::default() }, floor);
                order.caching.reuse = ReusePolicy::Off;
                let generation = self.order(admitted, order, Source::Again(held.state())).await?;
                let rebuilt = generation.completion().await?;
                let unfinished =
                    || ErrorKind::Unavailable.because("the rebuild was cut short; send it again");
                let head = rebuilt.turn.ok_or_else(unfinished)?.state_id;
                (head, ReuseReport { miss_reason: Some(MissReason::Rebuilt), ..rebuilt.reuse })
            }
            fetched => {
                let load = self.clone().load(fetched?, tenant.clone(), held, floor);
                (snapshot.state, joined(tokio::spawn(load)).await?)
            }
        };
        let rid = rid.unwrap_or_else(|| mint(""));
        self.0.ledger.stage(tenant, &conversation, &rid);
        Ok(Restored { rid, head, snapshot, restore_time: began.elapsed(), reuse, completion: None })
    }

    /// Safe to cancel: the worker has not heard of the slot yet.
    async fn fetch(
        &self,
        admitted: Arc<Admitted>,
        tenant: Tenant,
        held: PinnedState,
    ) -> Result<Fetched> {
        let (service, worker, shelf) =
            (self.clone(), self.0.builtin.worker(), self.shelf(&tenant)?);
        let reservation = worker.slots.reserve().await;
        blocking(move || {
            let (model, prompt) =
                (service.model(), Prompt::raw(held.transcript.tokens.clone(), false));
            let found = Search { model, prompt: &prompt, room: 0, salt: None }.exactly(held)?;
            let resumer = Resumer {
                model,
                tenant: &tenant,
                shelf: Some(&shelf),
                metrics: &service.0.metrics,
            };
            let mut resumption = resumer.resume(reservation, found);
            resumption
                .failure
                .take()
                .map_or(Ok(Fetched { worker, resumption, _admitted: admitted }), Err)
        })
        .await
    }

    /// Puts the state in its slot and makes it the head. It must run to its end, as it holds a lease.
    async fn load(
        self,
        mut fetched: Fetched,
        tenant: Tenant,
        held: PinnedState,
        mut floor: Floor,
    ) -> Result<ReuseReport> {
        let (resumption, state) = (&mut fetched.resumption, held.state());
        resumption.lease.resident = None;
        fetched.worker.link.call(Call::Load(resumption.start)).next().await?;
        // It ends as a turn does, which fails after a delete. Being unlisted, it needs no free number.
        let selector = Some(Selector::Turn(0));
        let end = TurnEnd { selector, tool_call: false, listed: false, builds_on_head: false };
        let turn = floor.turn.take().expect("the snapshot came from a store");
        self.on_shelf(&tenant, move |shelf| shelf.finish_turn(turn, &held, end)).await?;
        resumption.lease.resident = Some(Resident { tenant, state, probe: false });
        Ok(ReuseReport {
            source: resumption.from.as_ref().map(|(_, tier)| *tier),
            reused_tokens: resumption.start.at,
            computed_tokens: 0,
            diverged_at: None,
            miss_reason: None,
            history: History::Full,
        })
    }
}
