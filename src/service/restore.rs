//! A restore loads the state or fails. It recomputes only when asked to, and then says so.

use std::time::{Duration, Instant};

use super::generate::{Order, mint};
use super::prepare::Prompt;
use super::resume::Resumer;
use super::save::unnamed;
use super::search::Search;
use super::slots::Resident;
use super::turn::Source;
use super::{
    Completion, History, Input, MissReason, Output, ReusePolicy, ReuseReport, Service, TurnOptions,
    blocking, joined,
};
use crate::domain::{
    ConversationId, ErrorKind, RequestId, Result, Selector, Snapshot, StateId, Tenant,
};
use crate::protocol::Call;
use crate::store::Held;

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
    pub token_count: u32,
    /// Until the slot held the state.
    pub restore_time: Duration,
    pub reuse: ReuseReport,
    pub completion: Option<Completion>,
}

impl Service {
    pub async fn restore(&self, tenant: &Tenant, request: RestoreRequest) -> Result<Restored> {
        let began = Instant::now();
        let RestoreRequest { rid, conversation, selector, rebuild, continuation } = request;
        let conversation = conversation.or(rid.as_ref().map(Into::into)).ok_or_else(unnamed)?;
        let (snapshot, held) = self.snapshot_held(tenant, conversation.clone(), selector).await?;
        let token_count = snapshot.token_count;
        let turn = TurnOptions {
            conversation: Some(conversation.clone()),
            rebuild,
            ..TurnOptions::default()
        };
        let order =
            |output| Order { restores: Some(snapshot.clone()), ..Order::new(tenant, output, turn) };

        if let Some((input, output)) = continuation {
            let generation = self.order(order(output), Source::After(held, input)).await?;
            let restore_time = began.elapsed();
            let completion = generation.completion().await?;
            let (rid, reuse) = (completion.rid.clone(), completion.reuse);
            let head = completion.turn.as_ref().map_or(snapshot.state, |turn| turn.state_id);
            return Ok(Restored {
                rid,
                head,
                snapshot,
                token_count,
                restore_time,
                reuse,
                completion: Some(completion),
            });
        }

        let state = held.state();
        let load = tokio::spawn(self.clone().load(tenant.clone(), snapshot.clone(), held));
        let (head, reuse) = match joined(load).await {
            Err(error)
                if matches!(error.kind, ErrorKind::Incompatible | ErrorKind::Corrupt)
                    && rebuild.unwrap_or(self.0.config.rebuild_stale_state) =>
            {
                let mut order = order(Output { max_tokens: Some(0), ..Output::default() });
                order.caching.reuse = ReusePolicy::Off;
                let rebuilt = self.order(order, Source::Again(state)).await?.completion().await?;
                let unfinished =
                    || ErrorKind::Unavailable.because("the rebuild was cut short; send it again");
                let head = rebuilt.turn.ok_or_else(unfinished)?.state_id;
                (head, ReuseReport { miss_reason: Some(MissReason::Rebuilt), ..rebuilt.reuse })
            }
            loaded => (snapshot.state, loaded?),
        };
        let rid = rid.unwrap_or_else(|| mint(""));
        self.0.ledger.stage(tenant, &conversation, &rid);
        Ok(Restored {
            rid,
            head,
            snapshot,
            token_count,
            restore_time: began.elapsed(),
            reuse,
            completion: None,
        })
    }

    /// A restore may have waited, and must not bring back what was deleted meanwhile.
    pub(super) async fn check_unchanged(&self, tenant: &Tenant, snapshot: &Snapshot) -> Result<()> {
        let (conversation, selector) = (snapshot.conversation.clone(), snapshot.selector.clone());
        let (now, _) = self.snapshot_held(tenant, conversation, Some(selector)).await?;
        if now.state == snapshot.state {
            return Ok(());
        }
        let message = format!("{} was replaced while the restore waited; try again", now.selector);
        Err(ErrorKind::Conflict.because(message))
    }

    /// Puts a state in a slot and makes it the head. It must run to its end, as it holds a lease.
    async fn load(self, tenant: Tenant, snapshot: Snapshot, held: Held) -> Result<ReuseReport> {
        let admitted = self.control().admit(self.0.capacity)?;
        let conversation = snapshot.conversation.clone();
        let (worker, shelf) = (self.0.builtin.worker(), self.shelf(&tenant)?);
        let wait = async {
            (self.0.ledger.take_turn(&tenant, &conversation).await, worker.slots.reserve().await)
        };
        let aborted = || {
            ErrorKind::Unavailable.because("the restore was aborted while it waited; send it again")
        };
        let (_alone, reservation) =
            admitted.abort.run_until_cancelled(wait).await.ok_or_else(aborted)?;
        self.check_unchanged(&tenant, &snapshot).await?;

        let (service, owner, from, stored) =
            (self.clone(), tenant.clone(), shelf.clone(), held.clone());
        let mut resumption = blocking(move || {
            let (model, prompt) =
                (service.model(), Prompt::raw(stored.transcript.tokens.clone(), false));
            let found = Search { model, prompt: &prompt, room: 0, salt: None }.exactly(stored)?;
            let resumer =
                Resumer { model, tenant: &owner, shelf: Some(&from), metrics: &service.0.metrics };
            let mut resumption = resumer.resume(reservation, found);
            resumption.failure.take().map_or(Ok(resumption), Err)
        })
        .await?;
        resumption.lease.resident = None;
        worker.link.call(Call::Load(resumption.start)).next().await?;
        resumption.lease.resident = Some(Resident { tenant, state: held.state(), probe: false });
        drop(resumption.lease);
        blocking(move || shelf.set_head(&conversation, &held)).await?;
        Ok(ReuseReport {
            source: resumption.from.map(|(_, tier)| tier),
            reused_tokens: resumption.start.at,
            computed_tokens: 0,
            diverged_at: None,
            miss_reason: None,
            history: History::Full,
        })
    }
}
