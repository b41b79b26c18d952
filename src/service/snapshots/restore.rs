//! A restore loads the state or fails. It recomputes only when asked to, or when a turn is text
//! only, and then says so.

use std::time::Duration;

use super::catalog::{Snapshots, unnamed};
use crate::domain::{Choice, ConversationId, ErrorKind, RequestId, Result, Snapshot, StateId};
use crate::service::turn::{Request, load, mint, plan_and_acquire, start};
use crate::service::{Completion, Input, MissReason, Output, ReuseReport, joined};

pub struct RestoreRequest {
    pub rid: Option<RequestId>,
    pub conversation: Option<ConversationId>,
    pub choice: Choice,
    pub if_state: Option<StateId>,
    pub rebuild: Option<bool>,
    /// What to add to the snapshot, and what to generate after it.
    pub continuation: Option<(Input, Output)>,
}

pub struct Restored {
    pub rid: RequestId,
    pub snapshot: Snapshot,
    /// The conversation's head after the call.
    pub head: StateId,
    /// The time until the state was in its slot.
    pub restore_time: Duration,
    pub reuse: ReuseReport,
    pub completion: Option<Completion>,
}

impl Snapshots {
    /// A restart or another replica knows nothing of what a restore staged, and its repeat must.
    pub async fn stage_again(
        &self,
        id: ConversationId,
        head: StateId,
        rid: &RequestId,
    ) -> Result<()> {
        let (conversation, choice) = (id.clone(), Choice { state: Some(head), ..Choice::HEAD });
        match self.pin(id, choice).await {
            Ok(_) => self.service.registry.stage(&self.tenant, &conversation, rid),
            Err(error) if error.kind == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub async fn restore(&self, request: RestoreRequest) -> Result<Restored> {
        let RestoreRequest { rid, conversation, choice, if_state, rebuild, continuation } = request;
        let conversation = conversation.or(rid.as_ref().map(Into::into)).ok_or_else(unnamed)?;
        let (ticket, id) = (self.admit()?, conversation.clone());
        let is_repeat =
            self.keyed.is_some() && self.in_store(move |store| store.was_changed(&id)).await?;
        let (began, if_state) = (ticket.arrived, if_state.filter(|_| !is_repeat));
        let take_lock = async || -> Result<_> {
            let mut lock = ticket.admitted.unless_aborted(ticket.lock(&conversation)).await?;
            if let Some(turn) = lock.turn.as_mut().filter(|_| if_state.is_some()) {
                turn.hold_head(if_state)?;
            }
            Ok(Some(lock))
        };
        // The snapshot is chosen after the wait, so it is none that was deleted meanwhile.
        let mut lock = take_lock().await?;
        let (mut snapshot, mut state) = self.pin(conversation.clone(), choice).await?;
        if let Some((input, output)) = continuation {
            let (id, output) = (conversation, Box::new(output));
            let request = Request::Continue { id, state, input, output, rebuild };
            let before = lock.as_ref().and_then(|it| Some(it.turn.as_ref()?.head()?.id));
            let generation = start(ticket, request, lock).await?;
            let restore_time = began.elapsed();
            let done = generation.completion().await?;
            let head =
                done.turn.as_ref().map_or(before.unwrap_or(snapshot.state), |turn| turn.state_id);
            let (rid, reuse, completion) = (done.rid.clone(), done.reuse, Some(done));
            return Ok(Restored { rid, head, snapshot, restore_time, reuse, completion });
        }

        let mut repaired = None;
        if state.is_text_only() && state.fingerprint == self.service.model().fingerprint {
            drop(lock);
            let (whole, cost) = self.repair(&conversation, state).await?;
            repaired = Some(ReuseReport { miss_reason: Some(MissReason::Evicted), ..cost });
            lock = take_lock().await?;
            (snapshot.state, state) = (whole.id, whole);
        }
        let request = Request::Load(conversation.clone(), state.clone());
        let acquire = plan_and_acquire(&ticket, request, &mut lock);
        let (head, reuse) = match ticket.admitted.unless_aborted(acquire).await {
            Err(error)
                if matches!(error.kind, ErrorKind::Incompatible | ErrorKind::Corrupt)
                    && rebuild.unwrap_or(self.service.config.rebuild_stale_state) =>
            {
                let request = Request::Recompute(Some(conversation.clone()), state.state());
                let rebuilt = start(ticket, request, lock).await?;
                let rebuilt = rebuilt.completion().await?;
                let cut = "the rebuild was cut short; send it again";
                let head = rebuilt.turn.ok_or(ErrorKind::Unavailable.because(cut))?.state_id;
                (head, ReuseReport { miss_reason: Some(MissReason::Rebuilt), ..rebuilt.reuse })
            }
            acquired => {
                let (run, job) = acquired?;
                (state.id, joined(tokio::spawn(load(run, job, state))).await?)
            }
        };
        // A repeat must give the first call's id, even if a crash took that reply.
        let of_key = self.keyed.as_ref().map(|it| RequestId::from_random("", it.attempt.key.0));
        let (rid, reuse) = (rid.or(of_key).unwrap_or_else(|| mint("")), repaired.unwrap_or(reuse));
        self.service.registry.stage(&self.tenant, &conversation, &rid);
        Ok(Restored { rid, head, snapshot, restore_time: began.elapsed(), reuse, completion: None })
    }
}
