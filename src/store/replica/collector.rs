//! Collection in the bucket. Any replica may begin a round, or finish one that another abandoned.
//! A survey that meets a ledger it cannot read removes nothing.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Replica;
use super::bucket::Tag;
use super::client::{CONNECTIONS, LISTING_PAGE, contended};
use super::ledgers::{is_tombstone, stamp};
use super::paths::{CONVERSATIONS, OBJECTS, OWNERS, RESPONSES, key_in};
use crate::domain::{ErrorKind, Owner, OwnerKind, Result, Timestamp};
use crate::store::disk::{Presence, Purpose};
use crate::store::eviction::{KEY_LIFE, RESPONSE_LIFE};
use crate::store::format::{Collection, Flaw, Key, Manifest, Phase, Scope, decode};
use crate::store::ledger::Ledger;
use crate::store::locks::Signal;
use crate::store::source::Source;

use crate::sys::in_parallel;

/// What is left over goes in the next round.
const MAX_CANDIDATES: usize = 16 << 10;

/// One replica's part in collection.
#[derive(Default)]
pub struct Collector {
    /// The round and phase that it last saw, and since when.
    seen: Option<(u64, Phase, Instant)>,
    /// The round that it announced, and what it found in use then.
    own: Option<(u64, Survey)>,
}

/// What the ledgers refer to. A second pass only adds, and reads only what has changed.
#[derive(Default)]
struct Survey {
    ledgers: HashMap<String, Tag>,
    /// With whether their pieces count.
    states: HashSet<(Key, bool)>,
    objects: HashSet<Key>,
    tombstones: Vec<String>,
}

impl Survey {
    fn uses(&self, path: &str) -> bool {
        self.ledgers.contains_key(path)
            || key_in(path).is_none_or(|key| self.objects.contains(&key))
    }
}

impl Collector {
    /// Does whatever the current phase allows by now. Expiry goes by the wall clock, and waiting
    /// by the monotonic one.
    pub fn step(
        &mut self,
        replica: &Replica,
        stop: &Signal,
        (now, clock): (Timestamp, Instant),
    ) -> Result<()> {
        // Between rounds there is nothing to hurry for, and each look is a request.
        let is_quiet = matches!(self.seen, Some((_, Phase::Idle, _)))
            && !replica.wants_collection.load(Relaxed);
        let seen =
            replica.observe(if is_quiet { 2 * replica.timing.window } else { Duration::ZERO })?;
        let Collection { round, phase, began, .. } = seen.collection;
        self.seen = self.seen.filter(|it| (it.0, it.1) == (round, phase));
        // The phase may have begun while the answer was on its way.
        let waited = clock
            .duration_since(self.seen.get_or_insert((round, phase, clock + seen.at.elapsed())).2);
        self.own.take_if(|(own, _)| *own != round || phase != Phase::Announced);
        let grace = 2 * replica.timing.window;
        let idle =
            |began| Collection { round: stamp(), phase: Phase::Idle, began, candidates: [].into() };
        match phase {
            Phase::Idle => {
                let wanted = replica.wants_collection.swap(false, Relaxed);
                if wanted || began.after(replica.timing.interval) <= now {
                    let announced = self.announce(replica, stop, now);
                    replica.wants_collection.fetch_or(wanted && announced != Ok(true), Relaxed);
                    announced?;
                }
            }
            // The replica that began a round has the first go at finishing it.
            Phase::Announced if waited >= if self.own.is_some() { grace } else { 2 * grace } => {
                let survey = self.own.take().map(|(_, survey)| survey).unwrap_or_default();
                if remove(replica, stop, round, survey)? {
                    let seen = replica.observe(Duration::ZERO)?;
                    if seen.collection.round == round {
                        replica.advance(&seen, &idle(began))?;
                    }
                }
            }
            Phase::Removing if waited >= grace => {
                replica.advance(&seen, &idle(Timestamp(0)))?;
            }
            Phase::Announced | Phase::Removing => {}
        }
        Ok(())
    }

    /// Says whether this replica's survey became the round's.
    fn announce(&mut self, replica: &Replica, stop: &Signal, now: Timestamp) -> Result<bool> {
        let seen = replica.observe(Duration::ZERO)?;
        if seen.collection.phase != Phase::Idle {
            return Ok(false);
        }
        replica.drop_old_notices(now)?;
        let mut survey = replica.survey(stop, Survey::default(), Some(now))?;
        let mut candidates: BTreeSet<_> =
            survey.tombstones.drain(..).take(MAX_CANDIDATES / 2).collect();
        for folder in [OBJECTS, OWNERS] {
            replica.client.each_page(folder, String::new(), |page| {
                candidates.extend(
                    page.into_iter().map(|entry| entry.path).filter(|path| !survey.uses(path)),
                );
                Ok(candidates.len() < MAX_CANDIDATES && !stop.is_raised())
            })?;
        }
        replica.wants_collection.fetch_or(candidates.len() >= MAX_CANDIDATES / 2, Relaxed);
        let phase = if candidates.is_empty() { Phase::Idle } else { Phase::Announced };
        let round = Collection { round: stamp(), phase, began: now, candidates };
        let announced = replica.advance(&seen, &round)?;
        self.own = announced.then_some((round.round, survey));
        Ok(announced)
    }
}

/// Says whether this replica did the removal. After an error, the round stays as it is until no
/// request of it can still land.
fn remove(replica: &Replica, stop: &Signal, round: u64, survey: Survey) -> Result<bool> {
    let survey = replica.survey(stop, survey, None)?;
    for _ in 0..8 {
        let seen = replica.observe(Duration::ZERO)?;
        let mut removing = seen.collection.clone();
        if (removing.round, removing.phase) != (round, Phase::Announced) {
            return Ok(false);
        }
        removing.phase = Phase::Removing;
        removing.candidates.retain(|path| !survey.uses(path));
        if replica.advance(&seen, &removing)? {
            for paths in Vec::from_iter(removing.candidates).chunks(LISTING_PAGE / 4) {
                if seen.at.elapsed() >= replica.timing.window {
                    replica.wants_collection.store(true, Relaxed);
                    break;
                }
                replica.client.call(|bucket| bucket.delete(paths))?;
            }
            return Ok(true);
        }
    }
    Err(contended())
}

impl Replica {
    /// With `now`, ledgers first lose what has expired by then.
    fn survey(&self, stop: &Signal, survey: Survey, now: Option<Timestamp>) -> Result<Survey> {
        let survey = Mutex::new(survey);
        for folder in [CONVERSATIONS, RESPONSES] {
            self.client.each_page(folder, String::new(), |page| {
                in_parallel(CONNECTIONS, page.len(), |at| {
                    let entry = &page[at];
                    if stop.is_raised() {
                        return Err(ErrorKind::Unavailable.because("the store is closing"));
                    } else if is_tombstone(entry) {
                        survey.lock().tombstones.push(entry.path.clone());
                    } else if survey.lock().ledgers.get(&entry.path) != Some(&entry.tag) {
                        self.survey_ledger(&entry.path, &survey, now)?;
                    }
                    Ok(())
                })?;
                Ok(true)
            })?;
        }
        Ok(survey.into_inner())
    }

    fn survey_ledger(
        &self,
        path: &str,
        survey: &Mutex<Survey>,
        now: Option<Timestamp>,
    ) -> Result<()> {
        let Some((tenant, stored, tag)) = self.fetch_root(path)? else { return Ok(()) };
        let scope = self.disk().vault().scope_of(tenant);
        let pages = [&stored.pages[..], &stored.former_pages].concat();
        let ledger = self.conversations.unfold(stored)?;
        if let Some(now) = now {
            let mut lapsed = ledger.clone();
            self.lapse(&mut lapsed, now);
            if lapsed != ledger || !ledger.leftovers.is_empty() {
                let conversation = self.conversations.get(scope, &ledger.owner);
                let open = self.disk().enter()?;
                self.change(&conversation, None, Purpose::Delete, &mut |ledger, _| {
                    self.lapse(ledger, now);
                    Ok(())
                })?;
                <dyn Source>::clear_leftovers(self, &conversation, Vec::new())?;
                drop(open);
                return self.survey_ledger(path, survey, None);
            }
        }

        // Its own key keeps the object by which its origin finds it.
        survey.lock().objects.extend(pages.into_iter().chain(key_in(path)));
        for turn in ledger.tree.turns.iter() {
            let state = (scope.state(turn.content.state), turn.content.is_whole_in_bucket);
            self.survey_state(&scope, state, survey)?;
        }
        survey.lock().ledgers.insert(path.to_owned(), tag);
        Ok(())
    }

    /// What time does to a ledger in a bucket, which has no budget to evict by.
    fn lapse(&self, ledger: &mut Ledger, now: Timestamp) {
        let retention = self.config.conversation_retention;
        let is_a_turn = matches!(ledger.origin, Some((_, OwnerKind::Conversation)));
        let life = match ledger.owner {
            Owner::Receipt(_) => Some(KEY_LIFE),
            Owner::Response(_) if is_a_turn => Some(RESPONSE_LIFE),
            Owner::Response(_) => retention.into_iter().chain([RESPONSE_LIFE]).min(),
            _ => retention,
        };
        ledger.expire(now);
        if let Some(life) = life {
            ledger.end_if_idle(now.before(life), now);
        }
        if ledger.updated.after(self.config.cold_retention) <= now {
            ledger.tree.turns.change_all(
                |turn| turn.content.is_whole_in_bucket && !turn.is_saved(),
                |turn| turn.content.is_whole_in_bucket = false,
            );
        }
    }

    fn survey_state(
        &self,
        scope: &Scope,
        (key, whole): (Key, bool),
        survey: &Mutex<Survey>,
    ) -> Result<()> {
        if !survey.lock().states.insert((key, whole)) {
            return Ok(());
        }
        let (texts, pieces) = match self.disk().index().files(key)? {
            Some((row, [texts, mut pieces]))
                if row.is_whole() || !whole && row.presence == Presence::Text =>
            {
                pieces.extend(row.lacking_end);
                (texts, pieces)
            }
            _ => {
                let about = |flaw: Flaw| flaw.about("a state's text in the bucket");
                let fetch = |key| self.client.fetch(self.disk(), key)?.map_err(about);
                let manifest: Manifest = decode(&fetch(key)?).map_err(about)?;
                let (chunks, pieces) = manifest.into_files(&fetch)?;
                let pieces = pieces.into_iter().map(|piece| scope.piece(piece.id));
                ([chunks, vec![key]].concat(), pieces.collect())
            }
        };
        survey.lock().objects.extend(texts.into_iter().chain(pieces.into_iter().filter(|_| whole)));
        Ok(())
    }
}
