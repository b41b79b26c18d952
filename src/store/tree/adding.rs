//! Finished turns, plain restores and recomputed states.

use std::time::Duration;

use super::{Content, Draft, Tree, Turn};
use crate::config::{StoreConfig, Trigger};
use crate::domain::{Error, ErrorKind, Line, Result, Selector, StateId, Timestamp};

/// Where a finished turn goes.
#[derive(Clone, Debug, Default)]
pub struct TurnEnd {
    /// Its branch, or the number that it should have. Without a branch it goes on the head.
    pub selector: Option<Selector>,
    /// The turn that it was appended to. A whole history finds its own parent.
    pub follows: Option<StateId>,
    /// Whether the trigger policy may pick it.
    pub may_be_picked: bool,
    pub has_tool_call: bool,
}

/// Which finished turns become automatic snapshots, and how many stay listed.
#[derive(Clone, Copy, Debug)]
pub struct ListingPolicy {
    pub trigger: Trigger,
    pub min_interval: Duration,
    pub retention_count: usize,
}

impl From<&StoreConfig> for ListingPolicy {
    fn from(config: &StoreConfig) -> Self {
        let StoreConfig { trigger, min_interval, retention_count, .. } = *config;
        Self { trigger, min_interval, retention_count }
    }
}

fn deleted_meanwhile() -> Error {
    ErrorKind::Conflict.because(
        "the turn that this call builds on was deleted meanwhile; read the conversation again",
    )
}

impl Tree {
    /// Adds a turn, moves its line to it, and gives its number.
    pub fn finish(
        &mut self,
        draft: &Draft,
        end: &TurnEnd,
        policy: ListingPolicy,
        now: Timestamp,
    ) -> Result<u32> {
        // A write may have landed although its answer was lost.
        if let Some(turn) = self.get(draft.id) {
            return Ok(turn.number);
        }
        if end.follows.is_some_and(|parent| self.get(parent).is_none()) {
            return Err(deleted_meanwhile());
        }
        let line = Line::of(end.selector.as_ref());
        let number = match &end.selector {
            Some(wanted @ Selector::Turn(number)) if !self.is_saved_as(wanted) => {
                self.free_number(*number);
                *number
            }
            _ => self.take_number(),
        };
        let turn = self.place(draft, end.follows, &line, now);
        self.turns.push(Turn { number, ..turn });
        self.move_line(&line, draft.id, now);

        let is_triggered = match policy.trigger {
            Trigger::EveryTurn => true,
            Trigger::EveryNTurns(n) => number.is_multiple_of(n),
            Trigger::OnToolCall => end.has_tool_call,
            Trigger::ManualOnly => false,
        };
        let is_resting =
            self.last_picked.is_some_and(|at| (at..at.after(policy.min_interval)).contains(&now));
        if end.may_be_picked && line == Line::Head && is_triggered && !is_resting {
            self.pick(draft.id, policy.retention_count);
            self.last_picked = Some(now);
        }
        Ok(number)
    }

    pub(super) fn is_saved_as(&self, selector: &Selector) -> bool {
        self.named(selector).is_some_and(|turn| turn.is_saved_as(selector))
    }

    /// A turn under its parent, as yet without a number. One that continues no turn follows its line.
    pub(super) fn place(
        &self,
        draft: &Draft,
        follows: Option<StateId>,
        line: &Line,
        now: Timestamp,
    ) -> Turn {
        let tip = self.tip(line).map(|turn| turn.id);
        let continued = follows.or_else(|| Some(draft.parent_in(self, tip)?.id));
        Turn {
            parent: continued.or(tip),
            is_rewritten: continued.is_none() && tip.is_some(),
            request: draft.request.clone(),
            ..Turn::new(draft.id, draft.content.clone(), now)
        }
    }

    /// A plain restore: the head goes to a turn, which is listed again.
    pub fn restore(&mut self, id: StateId, policy: ListingPolicy) -> Result<()> {
        let turn = self.get(id).ok_or_else(deleted_meanwhile)?;
        if !turn.is_saved() && !self.automatic.contains(&id) {
            self.pick(id, policy.retention_count);
        }
        self.move_head(Some(id));
        self.is_restored = true;
        Ok(())
    }

    /// Gives a turn another state: the same text computed again, or less a message that was erased.
    pub fn replace(&mut self, id: StateId, old: StateId, content: &Content) -> Result<()> {
        let state = self.get(id).ok_or_else(deleted_meanwhile)?.content.state;
        if state != old && state != content.state {
            return Err(ErrorKind::Conflict
                .because("the turn was changed by another call meanwhile; send this one again"));
        }
        self.turns.change(id, |turn| turn.content = content.clone());
        Ok(())
    }
}
