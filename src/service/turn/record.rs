//! Names a finished request's state durably, as its plan's `Commit` says. The slot is free by now,
//! so nobody waits for a sync or an upload but the caller. Every call blocks.

use super::lock::ConversationLock;
use super::plan::{Commit, Record, Work};
use super::run::Run;
use super::ticket::Ticket;
use crate::domain::{Error, ErrorKind, Line, Owner, Result};
use crate::service::TurnReport;
use crate::service::reply::Recording;
use crate::store::{Arrival, NewTurn, PendingTurn, PinnedState, Shield, TenantStore, Tip, TurnEnd};

/// A request that has given up its slot.
pub struct Recorder {
    pub state: PinnedState,
    shield: Option<Shield>,
    store: TenantStore,
    /// For the one change that the request's key stands for.
    keyed: TenantStore,
    arrival: Arrival,
    commit: Commit,
    has_reply: bool,
    lock: Option<ConversationLock>,
    ticket: Ticket,
}

/// A delete empties idle slots only, and this request's was busy.
impl Drop for Recorder {
    fn drop(&mut self) {
        self.shield = None;
        if self.arrival.has_met_a_delete() {
            self.ticket.service.worker.forget_deleted(&self.ticket.tenant, &self.store);
        }
    }
}

impl Recorder {
    pub fn new(run: Run, state: PinnedState, shield: Option<Shield>) -> Result<Self> {
        let (store, arrival) = run.store()?;
        let Run { intent, lock, ticket, .. } = run;
        let keyed = ticket.keyed.as_ref().map_or(store.clone(), |it| store.keyed(&it.attempt));
        let has_reply = intent.work == Work::Generate;
        let commit = intent.commit;
        Ok(Self { state, shield, store, keyed, arrival, commit, has_reply, lock, ticket })
    }

    /// Gives nothing if the request is no turn, or if it may be answered unrecorded.
    pub fn record(self, recording: &mut Recording) -> Result<Option<TurnReport>> {
        self.keep_reply(recording).inspect_err(|error| self.ticket.report_unrecorded(error))?;
        let has_tool_call = !recording.completion.message.tool_calls.is_empty();
        let outcome = self.change_conversation(has_tool_call).or_else(|error| self.excuse(error));
        if let (Err(error), Some(response)) = (&outcome, self.response())
            && !self.may_be_replayed(error)
        {
            self.store.delete_owner(response)?;
        }
        outcome
    }

    /// The end of a plain restore.
    pub fn restore(self) -> Result<()> {
        self.change_conversation(false).map(drop).inspect_err(|error| {
            self.ticket.service.worker.forget(self.state.id);
            self.ticket.report_unrecorded(error);
        })
    }

    fn response(&self) -> Option<Owner> {
        self.commit.response.as_ref().map(|_| Owner::Response(self.ticket.rid.clone()))
    }

    fn turn(&self) -> Option<&PendingTurn> {
        self.lock.as_ref()?.turn.as_ref()
    }

    /// A write whose answer was lost may have landed, and a repeat then gets this reply.
    fn may_be_replayed(&self, error: &Error) -> bool {
        self.ticket.keyed.is_some() && error.kind == ErrorKind::Unavailable
    }

    /// Stores the reply under the request's key and as a response, so that both are there once the
    /// turn is.
    fn keep_reply(&self, recording: &mut Recording) -> Result<()> {
        let document = self.commit.response.as_ref().map(|echo| recording.encode_with(echo));
        if let Some(keyed) = &self.ticket.keyed {
            let conversation = self.commit.record.as_ref().map(|_| self.ticket.owner.clone());
            recording.completion.turn = conversation.as_ref().and_then(|_| self.report_of(0));
            let target = conversation.or(self.response());
            self.store.keep_generated(
                &keyed.attempt,
                &self.arrival,
                target,
                &recording.encode(),
            )?;
        }
        document.map_or(Ok(()), |document| {
            self.keyed.store_response(&self.ticket.rid, &self.arrival, &self.state, &document)
        })
    }

    fn report_of(&self, turn_number: u32) -> Option<TurnReport> {
        let conversation = self.ticket.owner.conversation()?.clone();
        Some(TurnReport { conversation, state_id: self.state.id, turn_number })
    }

    fn change_conversation(&self, has_tool_call: bool) -> Result<Option<TurnReport>> {
        let Some((turn, record)) = self.turn().zip(self.commit.record.clone()) else {
            return Ok(None);
        };
        match record {
            Record::Replace(old) => {
                self.store.replace_state(turn, &old, &self.state)?;
                self.ticket.repaired.get_or_init(|| self.state.clone());
                Ok(None)
            }
            Record::Restore(id) => self
                .keyed
                .restore(turn, &Tip { turn: id, state: self.state.clone() })
                .map(|()| None),
            Record::Turn(end) => {
                let moves_head = Line::of(end.selector.as_ref()) == Line::Head;
                let new = NewTurn {
                    end: TurnEnd { has_tool_call, ..end },
                    has_reply: self.has_reply,
                    response: self.commit.response.as_ref().map(|_| self.ticket.rid.clone()),
                };
                let report = self.report_of(self.keyed.finish_turn(turn, &self.state, &new)?);
                if let Some(report) = report.as_ref().filter(|_| moves_head) {
                    self.ticket
                        .service
                        .registry
                        .head_moved(&self.ticket.tenant, &report.conversation);
                }
                Ok(report)
            }
        }
    }

    /// The reply stands without a `state_id` if the caller can make it again from what it has, or
    /// has deleted the conversation.
    fn excuse(&self, error: Error) -> Result<Option<TurnReport>> {
        self.ticket.report_unrecorded(&error);
        let Commit { record, response, holds_line, .. } = &self.commit;
        let (Some(turn), Some(Record::Turn(end))) = (self.turn(), record) else {
            return Err(error);
        };
        if error.kind == ErrorKind::NotFound {
            if let Some(keyed) = &self.ticket.keyed {
                self.store.delete_owner(Owner::Receipt(keyed.attempt.key))?;
            }
            return if response.is_none() { Ok(None) } else { Err(error) };
        }
        let can_be_noted = !holds_line && Line::of(end.selector.as_ref()) == Line::Head;
        if error.kind == ErrorKind::Conflict || self.ticket.keyed.is_some() || !can_be_noted {
            return Err(error);
        }
        match self.store.note_unrecorded(turn, self.state.id) {
            // A ledger that cannot be read takes no append either.
            Err(error) if error.kind == ErrorKind::Unavailable => Err(error),
            _ => Ok(None),
        }
    }
}
