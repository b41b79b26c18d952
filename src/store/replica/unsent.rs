//! Turns that were answered while the bucket was away. Each is durable on this disk, and is sent
//! later: as the next turn if it extends the bucket's head, and otherwise as a branch.

use std::time::Duration;

use parking_lot::Mutex;

use super::Replica;
use super::client::CONNECTIONS;
use crate::config::Trigger;
use crate::domain::{ErrorKind, Message, Result, State, StateId};
use crate::store::disk::Purpose;
use crate::store::format::{Ledger, Record, Scope, StoredSelector};
use crate::store::policy::naming::{Edit, ListingPolicy, TurnEnd};
use crate::store::source::{Change, Source};
use crate::store::state::PinnedState;
use crate::sys::in_parallel;

/// Applies a change that the bucket has not seen, and notes the turn that it adds.
pub fn change_ahead(edit: &mut Edit, turn: Option<StateId>, change: Change) -> Result<()> {
    let (old, head) = (edit.ledger.clone(), edit.head());
    change(edit)?;
    if *edit.ledger == old {
        return Ok(());
    }
    let named = edit.ledger.naming(&old.extra.unsent, edit.pages)?;
    let (head_now, extra) = (edit.head(), &mut edit.ledger.extra);
    extra.unsent.retain(|&id| {
        Some(id) != turn && (Some(id) == head_now || named.iter().any(|it| it.state == id))
    });
    extra.unsent.extend(turn);
    if !std::mem::replace(&mut edit.ledger.sharing.ahead, true) {
        extra.unsent_after = head;
    }
    Ok(())
}

/// Whether `later` holds all that `earlier` does. A reply that was sent back may have other tokens.
fn extends(later: &State, earlier: &State) -> bool {
    let (later, earlier) = (&later.transcript, &earlier.transcript);
    let same = |(a, b): (&Message, &Message)| (a.role, &a.content) == (b.role, &b.content);
    later.tokens.starts_with(&earlier.tokens)
        || later.chat.as_ref().zip(earlier.chat.as_ref()).is_some_and(|(later, earlier)| {
            later.messages.len() > earlier.messages.len()
                && later.messages.iter().zip(&earlier.messages).all(same)
        })
}

fn head(ledger: &Ledger) -> Option<StateId> {
    ledger.head.as_ref().map(|head| head.state)
}

impl Replica {
    /// Sends every unsent turn, unless the bucket fails.
    pub(super) fn send_unsent(&self) -> Result<()> {
        let (keys, outcome) = (self.disk().index().unsent()?, Mutex::new(Ok(())));
        in_parallel(CONNECTIONS, keys.len(), |at| {
            match self
                .conversations
                .find(keys[at])
                .and_then(|found| found.map_or(Ok(()), |it| self.refresh(&it)))
            {
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                Err(error) => *outcome.lock() = Err(error),
                Ok(()) => {}
            }
            Ok(())
        })?;
        outcome.into_inner()
    }

    /// The bucket's ledger with our unsent turns added. A delete of the conversation takes them too.
    pub(super) fn merge(&self, scope: Scope, ours: &Ledger, theirs: &Ledger) -> Result<Ledger> {
        let mut merged = theirs.clone();
        if ours.sharing.birth.is_some_and(|birth| Some(birth) != theirs.sharing.birth) {
            return Ok(merged);
        }
        let pages = &|key| self.conversations.page(key);
        // Version 1 says only that it is ahead.
        let mut unsent = if ours.extra.unsent.is_empty() && ours.extra.unrecorded.is_none() {
            Vec::from_iter(head(ours))
        } else {
            ours.extra.unsent.clone()
        };
        // A write may have landed although its answer was lost.
        let landed = unsent.iter().position(|&id| Some(id) == head(theirs));
        let named = theirs.naming(&unsent, pages)?.into_iter().map(|it| it.state);
        let known: Vec<_> = named.chain(theirs.sharing.deleted.iter().copied()).collect();
        unsent.drain(..landed.map_or(0, |at| at + 1));
        unsent.retain(|id| !known.contains(id));

        let text = |id| match self.named(scope, id, true) {
            Err(error) if error.kind == ErrorKind::Corrupt => None,
            read => Some(read),
        };
        let turns = unsent.iter().copied().filter_map(text).collect::<Result<Vec<_>>>()?;
        let rival = head(theirs).and_then(text).transpose()?;
        let wins = landed.is_some()
            || head(theirs) == ours.extra.unsent_after
            || turns.last().zip(rival).is_some_and(|(last, rival)| extends(last, &rival));
        let records = ours.naming(&unsent, pages)?;
        self.conversations.apply(&mut merged, Purpose::Turn, |edit| {
            for (at, turn) in turns.iter().enumerate() {
                let record = records.iter().rfind(|it| it.state == turn.id);
                match wins {
                    true => self.replay(edit, turn, record)?,
                    false => keep_as_branch(edit, turn, record, &turns[at + 1..])?,
                }
            }
            if wins && ours.extra.unrecorded.is_some() {
                edit.ledger.extra.unrecorded = ours.extra.unrecorded;
            }
            Ok(())
        })?;
        Ok(merged)
    }

    /// Finishes a turn again, listed if it was, under the number that is next in the bucket.
    fn replay(&self, edit: &mut Edit, turn: &State, record: Option<&Record>) -> Result<()> {
        let trigger = record.map_or(Trigger::ManualOnly, |_| Trigger::EveryTurn);
        let policy =
            ListingPolicy { trigger, min_interval: Duration::ZERO, ..(&self.config).into() };
        let selector = record.filter(|it| !it.is_automatic()).map(|it| (&it.selector).into());
        edit.finish_turn(turn, &TurnEnd { selector, listed: true, ..TurnEnd::default() }, policy)
            .map(drop)
    }
}

/// Under the branch that its caller gave, if that is free. Otherwise a later turn may stand for it.
fn keep_as_branch(
    edit: &mut Edit,
    turn: &State,
    record: Option<&Record>,
    later: &[PinnedState],
) -> Result<()> {
    let selector = match record.filter(|it| !it.is_automatic()) {
        Some(own) if edit.get(&own.selector)?.is_none() => own.selector.clone(),
        None if later.iter().any(|later| extends(later, turn)) => return Ok(()),
        _ => StoredSelector::Branch(format!("diverged-{}", &turn.id.to_string()[..8]).parse()?),
    };
    tracing::warn!(state = %turn.id, "a turn from the bucket's outage has a rival, and becomes a branch");
    let record = edit.record(selector, turn, &edit.ledger.recent(edit.pages)?);
    edit.ledger.insert(record, edit.pages)
}
