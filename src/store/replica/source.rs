//! The bucket as the store's source of truth.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Replica;
use super::collector::Collector;
use super::unsent::change_ahead;
use crate::domain::{ErrorKind, PieceRef, Result, StateId, Tier, Timestamp};
use crate::store::cache::{Deliver, Lacking};
use crate::store::conversations::{Conversation, Conversations, Relative};
use crate::store::disk::Purpose;
use crate::store::format::{Key, Scope};
use crate::store::locks::Signal;
use crate::store::source::{Change, Job, Listed, Source, report};
use crate::store::state::PinnedState;

/// How often a stored response's use is noted in the bucket, to prolong its life.
const USE_NOTED_EVERY: Duration = Duration::from_secs(24 * 3600);
/// Well within the life of a notice.
const REVIEW_EVERY: Duration = Duration::from_secs(6 * 3600);

impl Source for Replica {
    fn conversations(&self) -> &Conversations {
        &self.conversations
    }

    fn check_reachable(&self) -> Result<()> {
        self.client.check_reachable()
    }

    fn refresh(&self, conversation: &Arc<Conversation>) -> Result<()> {
        let mut current = conversation.lock()?;
        self.sync(conversation, &mut current).map(drop)
    }

    fn change(
        &self,
        conversation: &Arc<Conversation>,
        state: Option<&PinnedState>,
        purpose: Purpose,
        change: Change,
    ) -> Result<u64> {
        let mut current = conversation.lock()?;
        self.change_in_bucket(conversation, &mut current, state, purpose, change)
    }

    /// The disk matters only while the bucket is away.
    fn check_room(&self, tenant: Key) -> Result<()> {
        self.check_reachable().or_else(|_| self.conversations.check_room(tenant))
    }

    fn record_turn(
        &self,
        conversation: &Arc<Conversation>,
        state: &PinnedState,
        needs_latest: bool,
        change: Change,
    ) -> Result<()> {
        let reachable = if needs_latest { Ok(()) } else { self.check_reachable() };
        match reachable
            .and_then(|()| self.change(conversation, Some(state), Purpose::Foreground, change))
        {
            Err(error) if error.is_damage_or_outage() && !needs_latest => {
                tracing::debug!(%error, "a turn stays on this replica for now");
            }
            other => return other.map(drop),
        }
        self.conversations
            .record_turn(conversation, state, |edit| change_ahead(edit, Some(state.id), change))
    }

    fn note_unrecorded(&self, conversation: &Arc<Conversation>, change: Change) -> Result<()> {
        self.conversations.amend(conversation, |edit| change_ahead(edit, None, change))
    }

    fn lease_time(&self) -> Option<Duration> {
        Some(5 * self.timing.poll)
    }

    /// This disk may know of some that an older build stored without saying whose they are.
    fn relatives(
        &self,
        conversation: &Conversation,
        kind: Relative,
    ) -> Result<Vec<Arc<Conversation>>> {
        let mut found = self.relatives_in_bucket(conversation, kind)?;
        found.extend(self.conversations.relatives(conversation.key, kind)?);
        found.sort_by_key(|it| it.id.clone());
        found.dedup_by_key(|it| it.key);
        Ok(found)
    }

    fn use_response(&self, response: &Arc<Conversation>) -> Result<()> {
        self.check_reachable()?;
        let noted = self.change(response, None, Purpose::Foreground, &mut |edit| {
            if !edit.ledger.is_empty() && edit.ledger.updated.after(USE_NOTED_EVERY) < edit.now {
                edit.ledger.updated = edit.now;
            }
            Ok(())
        });
        noted.map(drop)
    }

    fn erase(&self, conversation: &Arc<Conversation>) -> Result<Vec<Key>> {
        self.conversations.erase(conversation, || self.erase_in_bucket(conversation))
    }

    fn list(&self, tenant: Key, after: &[u8], limit: usize) -> Result<Vec<Listed>> {
        self.list_bucket(tenant, after, limit)
    }

    fn named(&self, scope: Scope, id: StateId, text_only: bool) -> Result<PinnedState> {
        let in_use = self.disk().in_use();
        let state = match self.cache().pin(&scope, id) {
            Ok(Some(state)) if text_only || !state.is_text_only() => return Ok(state),
            Ok(Some(text)) => in_use.pin(scope, text.state()),
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            _ => self.conversations.read_state(scope, id)?,
        };
        Ok(if text_only { state.text_only() } else { in_use.share(state) })
    }

    fn tier(&self, state: Key) -> Result<Option<Tier>> {
        Ok(Some(match self.cache().pieces_outside_ram(state)? {
            Some(pieces) if pieces.is_empty() => Tier::Ram,
            Some(pieces) if self.disk().index().missing(pieces.clone())?.is_empty() => Tier::Disk,
            _ => Tier::Remote,
        }))
    }

    /// The bucket evicts nothing.
    fn is_evicted(&self, _: Key) -> Result<bool> {
        Ok(false)
    }

    fn fetch(
        &self,
        state: &PinnedState,
        pieces: &[PieceRef],
        lacking: Vec<Lacking>,
        deliver: Deliver,
    ) -> Result<()> {
        self.check_reachable()?;
        let wanted: Vec<_> = lacking.iter().map(|(at, _)| pieces[*at]).collect();
        self.fetch_pieces(state, &wanted, &|at, bytes| deliver(lacking[at].0, bytes))
    }

    fn verify(&self, state: &PinnedState, sound: &mut HashSet<Key>) -> Result<()> {
        self.check_in_bucket(state, sound)
    }

    /// Ledgers expire when the bucket is collected.
    fn expire(&self, _: Timestamp) -> Result<()> {
        Ok(())
    }

    /// Two threads, so that a stalled bucket delays no work on the disk, nor a survey a poll.
    fn jobs(self: Arc<Self>) -> Vec<Job> {
        let other = self.clone();
        vec![
            ("store-watch", Box::new(move |stop| other.watch(stop))),
            ("store-collect", Box::new(move |stop| self.collect(stop))),
        ]
    }

    fn close(&self) -> Result<()> {
        if let Err(error) = self.conversations.flush() {
            tracing::debug!(%error, "the folder does not cache the latest states");
        }
        let sent = self.send_unsent();
        self.client.close();
        sent
    }
}

impl Replica {
    /// Hears of other replicas' deletes, and finds out when an outage is over.
    fn watch(&self, stop: &Signal) {
        let mut last = Ok(());
        while !stop.is_raised() {
            report(&mut last, self.poll(stop));
            stop.wait(self.timing.poll);
        }
    }

    fn collect(&self, stop: &Signal) {
        let (mut collector, mut last, mut reviewed) = (Collector::default(), Ok(()), None);
        while !stop.is_raised() {
            let mut work = || {
                if reviewed.is_none_or(|at: Instant| at.elapsed() >= REVIEW_EVERY) {
                    self.review(stop)?;
                    reviewed = Some(Instant::now());
                }
                collector.step(self, stop, (self.disk().now(), Instant::now()))
            };
            if self.check_reachable().is_ok() {
                report(&mut last, work());
            }
            stop.wait(if last.is_ok() { self.timing.poll } else { self.timing.window });
        }
    }
}
