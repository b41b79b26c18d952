//! A restore loads the state or fails. It recomputes only when asked to, or when a turn has lost
//! its pieces or its last checkpoint, and then says so.

use std::time::Duration;

use super::catalog::{Snapshots, unnamed};
use crate::domain::{
    Choice, ConversationId, ErrorKind, Line, RequestId, Result, Snapshot, StateId,
};
use crate::service::turn::{
    ConversationLock, Request, Ticket, load, mint, plan_and_acquire, start,
};
use crate::service::{Completion, Input, MissReason, Output, ReuseReport, joined};
use crate::store::Tip;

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
        let ticket = self.admit(&conversation)?;
        let began = ticket.arrived;
        let if_state = if self.is_repeat(&conversation).await? { None } else { if_state };
        // The snapshot is chosen after the wait, so it is none that was deleted meanwhile.
        let lock = lock_head(&ticket, if_state).await?;
        let (snapshot, state) = self.pin(conversation.clone(), choice).await?;
        let tip = Tip { turn: snapshot.turn, state };

        if let Some((input, output)) = continuation {
            let before = lock.turn.as_ref().and_then(|turn| turn.tip.as_ref()).map(|tip| tip.turn);
            let request = Request::Continue { tip, input, output: output.into(), rebuild };
            let generation = start(ticket, request, Some(lock)).await?;
            let restore_time = began.elapsed();
            let done = generation.completion().await?;
            let head =
                done.turn.as_ref().map(|turn| turn.state_id).or(before).unwrap_or(snapshot.turn);
            let (rid, reuse) = (done.rid.clone(), done.reuse);
            return Ok(Restored {
                rid,
                head,
                snapshot,
                restore_time,
                reuse,
                completion: Some(done),
            });
        }

        let may_rebuild = rebuild.unwrap_or(self.service.config.rebuild_stale_state);
        let is_ours = tip.state.fingerprint == self.service.model().fingerprint;
        let loaded = match tip.state.is_complete() {
            false => {
                drop(lock);
                Err(if is_ours { MissReason::Evicted } else { MissReason::Rebuilt })
            }
            true => match load_turn(&ticket, lock, tip.clone()).await {
                Err(error)
                    if may_rebuild
                        && matches!(error.kind, ErrorKind::Incompatible | ErrorKind::Corrupt) =>
                {
                    Err(MissReason::Rebuilt)
                }
                loaded => Ok(loaded?),
            },
        };
        let reuse = match loaded {
            Ok(reuse) => reuse,
            Err(reason) => {
                let (tip, cost) = self.repair(&conversation, tip, rebuild).await?;
                load_turn(&ticket, lock_head(&ticket, if_state).await?, tip).await?;
                ReuseReport { miss_reason: Some(reason), ..cost }
            }
        };
        // A repeat must give the first call's id, even if a crash took that reply.
        let of_key =
            self.keyed.as_ref().map(|keyed| RequestId::from_random("", keyed.attempt.key.0));
        let rid = rid.or(of_key).unwrap_or_else(|| mint(""));
        self.service.registry.stage(&self.tenant, &conversation, &rid);
        let head = snapshot.turn;
        Ok(Restored { rid, head, snapshot, restore_time: began.elapsed(), reuse, completion: None })
    }
}

async fn lock_head(ticket: &Ticket, if_state: Option<StateId>) -> Result<ConversationLock> {
    let mut lock = ticket.lock(Line::Head).await?;
    if let Some(turn) = lock.turn.as_mut().filter(|_| if_state.is_some()) {
        turn.hold_line(if_state)?;
    }
    Ok(lock)
}

/// Puts a turn's state in a slot, and moves the head to it.
async fn load_turn(ticket: &Ticket, lock: ConversationLock, tip: Tip) -> Result<ReuseReport> {
    let state = tip.state.clone();
    let mut lock = Some(lock);
    let acquire = plan_and_acquire(ticket, Request::Load(tip), &mut lock);
    let (run, acquired) = ticket.admitted.unless_aborted(acquire).await?;
    joined(tokio::spawn(load(run, acquired, state))).await
}
