//! The bucket as the store's source of truth.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Replica;
use super::collector::Collector;
use super::notices::Gone;
use super::unsent::change_ahead;
use crate::domain::{ErrorKind, PieceRef, Result, Tier, Timestamp};
use crate::store::cache::{Deliver, Lacking};
use crate::store::conversations::{Change, Conversation, Conversations, Relative};
use crate::store::disk::Purpose;
use crate::store::eviction::REST_AFTER;
use crate::store::format::{Key, Scope};
use crate::store::locks::Signal;
use crate::store::source::{Job, Listed, Recency, Source, report};
use crate::store::state::PinnedState;
use crate::store::tree::Content;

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
        self.unsent_ends.note(state);
        let reachable = if needs_latest { Ok(()) } else { self.check_reachable() };
        match reachable
            .and_then(|()| self.change(conversation, Some(state), Purpose::Foreground, change))
        {
            Err(error) if error.is_damage_or_outage() && !needs_latest => {
                tracing::debug!(%error, "a turn stays on this replica for now");
            }
            other => return other.map(drop),
        }
        let ahead = &mut |ledger: &mut _, now| change_ahead(ledger, now, change);
        self.conversations.record_turn(conversation, state, ahead)
    }

    fn note_unrecorded(&self, conversation: &Arc<Conversation>, change: Change) -> Result<()> {
        self.conversations.amend(conversation, &mut |ledger, now| change_ahead(ledger, now, change))
    }

    fn lease_time(&self) -> Option<Duration> {
        Some(5 * self.timing.poll)
    }

    /// This disk may know of some that the bucket has not seen yet.
    fn relatives(
        &self,
        conversation: &Conversation,
        kind: Relative,
    ) -> Result<Vec<Arc<Conversation>>> {
        let mut found = self.relatives_in_bucket(conversation, kind)?;
        found.extend(self.conversations.relatives(conversation.key, kind)?);
        found.sort_by_key(|it| (it.owner.conversation().cloned(), it.key));
        found.dedup_by_key(|it| it.key);
        Ok(found)
    }

    fn use_response(&self, response: &Arc<Conversation>) -> Result<()> {
        self.check_reachable()?;
        let retention = self.config.conversation_retention;
        let every = retention.map_or(USE_NOTED_EVERY, |life| USE_NOTED_EVERY.min(life / 4));
        let noted = self.change(response, None, Purpose::Foreground, &mut |ledger, now| {
            if !ledger.is_empty() && ledger.updated.after(every) < now {
                ledger.updated = now;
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

    fn list_latest(&self, tenant: Key, before: Recency, limit: usize) -> Result<Vec<Listed>> {
        self.list_latest_in_bucket(tenant, before, limit)
    }

    fn announce_cache_deleted(&self, tenant: Key) -> Result<()> {
        self.announce(Gone::Cache, tenant)
    }

    fn named(&self, scope: Scope, content: &Content) -> Result<PinnedState> {
        let in_use = self.disk().in_use();
        let is_whole = content.is_whole_in_bucket;
        let state = match self.cache().pin(&scope, content.state) {
            Ok(Some(state)) if !is_whole => return Ok(state),
            Ok(Some(state)) if !state.is_text_only() => {
                self.look_for_end(&state);
                return Ok(state);
            }
            Ok(Some(state)) => in_use.pin(scope, state.text()),
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            _ => self.conversations.read_state(scope, content.state)?,
        };
        if !is_whole {
            return Ok(state.text_only());
        }
        self.cache().share(state).inspect(|state| self.look_for_end(state))
    }

    fn tier(&self, scope: Scope, content: &Content) -> Result<Option<Tier>> {
        Ok(match self.cache().pieces_outside_ram(scope.state(content.state))? {
            Some(pieces) if pieces.is_empty() => Some(Tier::Ram),
            Some(pieces) if self.disk().index().missing(pieces.clone())?.is_empty() => {
                Some(Tier::Disk)
            }
            _ => content.is_whole_in_bucket.then_some(Tier::Remote),
        })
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
        if let Err(error) = self.send_ends(Duration::ZERO) {
            tracing::warn!(%error, "other replicas will replay the latest turns");
        }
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
                // By now their states have rested.
                let idle = self.config.warm_timeout.min(REST_AFTER) + self.config.cleanup_interval;
                self.disk().enter().and_then(|_open| self.send_ends(idle))?;
                collector.step(self, stop, (self.disk().now(), Instant::now()))
            };
            if self.check_reachable().is_ok() {
                report(&mut last, work());
            }
            stop.wait(if last.is_ok() { self.timing.poll } else { self.timing.window });
        }
    }
}
