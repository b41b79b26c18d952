//! How turns, saves, forks and deletes change a ledger. Repeating a save, a fork or a delete
//! changes nothing more, and policy never replaces or removes a caller's save.

use std::time::Duration;

use super::eviction::life_of;
use crate::config::{StoreConfig, Trigger};
use crate::domain::{
    BranchName, ConversationId, ErrorKind, Result, Selector, State, StateId, Timestamp,
};
use crate::store::format::{Head, Ledger, Pages, Record, StoredSelector, hash_tokens, remember};

/// How a turn ended.
#[derive(Clone, Debug, Default)]
pub struct TurnEnd {
    /// Where the caller wants policy to list it.
    pub selector: Option<Selector>,
    pub tool_call: bool,
    /// False only moves the head.
    pub listed: bool,
    /// Nothing was generated: the head moves to a stored state, and no number is needed.
    pub restores: bool,
    /// An append, which fails if the head moved elsewhere meanwhile.
    pub builds_on_head: bool,
    /// It continues the branch of `selector` instead, and fails unless that is still at this state.
    pub advances_from: Option<StateId>,
}

#[derive(Clone, Debug, Default)]
pub struct SaveAs {
    pub selector: Option<Selector>,
    pub label: Option<String>,
    pub metadata: Option<String>,
    pub ttl: Option<Duration>,
    pub if_state: Option<StateId>,
    /// The state is of a turn that has not finished, so it does not become the head.
    pub unfinished: bool,
}

/// Which finished turns are listed, and how many stay so.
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

pub fn snapshot_id(conversation: &ConversationId, record: &Record) -> String {
    record.label.clone().unwrap_or_else(|| match &record.selector {
        StoredSelector::Turn(number) => format!("{conversation}-t{number}"),
        StoredSelector::Branch(name) => format!("{conversation}-b-{name}"),
    })
}

pub fn continues(state: &State, token_count: u32, tokens_hash: u64) -> bool {
    let start = state.transcript.tokens.get(..token_count as usize);
    start.is_some_and(|start| hash_tokens(start) == tokens_hash)
}

pub fn head_of(state: &State) -> Head {
    let tokens = &state.transcript.tokens;
    Head {
        state: state.id,
        token_count: tokens.len() as u32,
        tokens_hash: hash_tokens(tokens),
        text_only: false,
    }
}

pub fn head_at(record: &Record) -> Head {
    Head {
        state: record.state,
        token_count: record.token_count,
        tokens_hash: record.tokens_hash,
        text_only: false,
    }
}

pub fn record_of(selector: StoredSelector, state: &State, created: Timestamp) -> Record {
    let Head { token_count, tokens_hash, .. } = head_of(state);
    Record {
        selector,
        state: state.id,
        label: None,
        parent: None,
        saved: false,
        created,
        expires: None,
        token_count,
        tokens_hash,
        size_bytes: state.size_bytes(),
        model_name: state.model_name.clone(),
        layout: state.fingerprint.layout.clone(),
        metadata: None,
    }
}

/// One change to one ledger, at one instant. After an error the ledger is to be thrown away.
pub struct Edit<'a> {
    pub ledger: &'a mut Ledger,
    pub pages: Pages<'a>,
    pub now: Timestamp,
}

impl Edit<'_> {
    pub fn get(&self, selector: &StoredSelector) -> Result<Option<Record>> {
        Ok(self.ledger.get(selector, self.pages)?.filter(|record| !record.is_expired(self.now)))
    }

    pub fn head(&self) -> Option<StateId> {
        self.ledger.head.as_ref().map(|head| head.state)
    }

    pub fn id(&self, record: &Record) -> String {
        snapshot_id(&self.ledger.conversation, record)
    }

    fn next_turn(&self) -> Result<u32> {
        let highest = match self.ledger.last_turn(self.pages, |_| Ok(true))? {
            Some(Record { selector: StoredSelector::Turn(number), .. }) => number,
            _ => 0,
        };
        highest.max(self.ledger.turns).checked_add(1).ok_or_else(|| {
            ErrorKind::Conflict.because("no turn number is left; give a `turn_number` or a branch")
        })
    }

    /// A new record, whose parent is the longest snapshot that its tokens continue.
    pub fn record(&self, selector: StoredSelector, state: &State, recent: &[Record]) -> Record {
        let length = state.transcript.tokens.len() as u32;
        let is_branch = matches!(selector, StoredSelector::Branch(_));
        let mut earlier: Vec<&Record> = recent
            .iter()
            .filter(|other| other.selector != selector)
            .filter(|other| other.token_count < length || is_branch && other.state == state.id)
            .collect();
        earlier.sort_by_key(|other| {
            (other.token_count, matches!(other.selector, StoredSelector::Turn(_)))
        });
        earlier.dedup_by(|later, kept| {
            let same = later.tokens_hash == kept.tokens_hash;
            if same {
                *kept = later;
            }
            same
        });
        let parent =
            earlier.iter().rev().find(|it| continues(state, it.token_count, it.tokens_hash));
        Record { parent: parent.map(|it| self.id(it)), ..record_of(selector, state, self.now) }
    }

    pub fn check_head(&self, expected: Option<StateId>) -> Result<()> {
        let Some(expected) = expected.filter(|&id| Some(self.ledger.resolve(id)) != self.head())
        else {
            return Ok(());
        };
        let head = self.head().map_or("absent".to_owned(), |id| id.to_string());
        Err(ErrorKind::Conflict.because(format!(
            "`if_state` is {expected} but the conversation's head is {head}; \
             read the conversation again, then decide"
        )))
    }

    /// Moves the head, lists the turn if policy says so, and gives its number.
    pub fn finish_turn(
        &mut self,
        state: &State,
        end: &TurnEnd,
        policy: ListingPolicy,
    ) -> Result<u32> {
        let number = match end.selector {
            Some(Selector::Turn(number)) => number,
            _ if end.restores => 0,
            _ => self.next_turn()?,
        };
        if let Some((Selector::Branch(name), from)) = end.selector.as_ref().zip(end.advances_from) {
            self.ledger.turns = number;
            return self.advance_branch(name, from, state).map(|()| number);
        }
        self.move_head(state);
        if !end.listed || self.ledger.conversation.is_hidden() {
            return Ok(number);
        }
        self.ledger.turns = number;
        let triggered = match policy.trigger {
            Trigger::EveryTurn => true,
            Trigger::EveryNTurns(n) => number.is_multiple_of(n),
            Trigger::OnToolCall => end.tool_call,
            Trigger::ManualOnly => false,
        };
        let resting = |at: Timestamp| (at..at.after(policy.min_interval)).contains(&self.now);
        let rested = !self.ledger.last_listed.is_some_and(resting);
        let selector =
            end.selector.as_ref().map_or(StoredSelector::Turn(number), StoredSelector::from);
        let is_branch = matches!(selector, StoredSelector::Branch(_));
        if (is_branch || triggered && rested)
            && self.get(&selector)?.is_none_or(|there| !there.saved)
        {
            let record = self.record(selector, state, &self.ledger.recent(self.pages)?);
            self.ledger.insert(record, self.pages)?;
            self.ledger.last_listed = Some(self.now);
            self.retain(number, policy.retention_count)?;
        } else {
            remember(&mut self.ledger.unlisted, (state.id, number));
        }
        Ok(number)
    }

    /// A save that the branch leaves keeps a name of its own. The head follows only if it was there.
    fn advance_branch(&mut self, name: &BranchName, from: StateId, state: &State) -> Result<()> {
        let selector = StoredSelector::Branch(name.clone());
        let moved = "the branch moved during this turn; read it, then send the turn again";
        let old = self.get(&selector)?.filter(|it| it.state == from);
        let old = old.ok_or_else(|| ErrorKind::Conflict.because(moved))?;
        let recent = self.ledger.recent(self.pages)?;
        let mut record = self.record(selector, state, &recent);
        if old.saved {
            let left =
                Record { selector: StoredSelector::Branch(name.left_at(from)), ..old.clone() };
            record.parent = Some(self.id(&left));
            self.rename(&old, &left, &recent)?;
            self.ledger.insert(left, self.pages)?;
        }
        if self.head() == Some(from) {
            self.move_head(state);
        }
        self.ledger.insert(record, self.pages)
    }

    pub fn move_head(&mut self, state: &State) {
        self.ledger.head = Some(head_of(state));
        self.ledger.extra.unrecorded = None;
    }

    /// Keeps the `count` automatic turns that lead up to `latest`, so that no clock has a say.
    fn retain(&mut self, latest: u32, count: usize) -> Result<()> {
        if self.ledger.automatic_count() > count {
            let mut automatic = self.ledger.automatic(self.pages)?;
            let is_later = |it: &Record| it.selector > StoredSelector::Turn(latest);
            automatic.sort_by_key(|it| !is_later(it));
            for record in &automatic[..automatic.len() - count] {
                self.ledger.remove(&record.selector, self.pages)?;
            }
        }
        Ok(())
    }

    /// Points the names of a state that lost its pieces at the same tokens, computed again.
    pub fn replace_state(&mut self, old: StateId, new: &State) -> Result<()> {
        for record in self.ledger.naming(&[old], self.pages)? {
            let Record { selector, label, parent, saved, created, expires, metadata, .. } = record;
            let fresh = record_of(selector, new, created);
            self.ledger
                .insert(Record { label, parent, saved, expires, metadata, ..fresh }, self.pages)?;
        }
        if self.head() == Some(old) {
            self.ledger.head = Some(head_of(new));
        }
        self.ledger.unlisted.iter_mut().filter(|it| it.0 == old).for_each(|it| it.0 = new.id);
        self.ledger.extra.text_only.retain(|&id| id != old);
        if old != new.id {
            remember(&mut self.ledger.extra.replaced, (old, new.id));
        }
        Ok(())
    }

    pub fn save(&mut self, state: &State, save: &SaveAs) -> Result<Record> {
        let mut recent = self.ledger.recent(self.pages)?;
        recent.retain(|record| !record.is_expired(self.now));
        let is_its_turn =
            |it: &&Record| it.state == state.id && matches!(it.selector, StoredSelector::Turn(_));
        let listed = recent.iter().rfind(is_its_turn);
        let selector = match (&save.selector, listed) {
            (Some(selector), _) => selector.into(),
            (None, Some(listed)) => listed.selector.clone(),
            (None, None) => StoredSelector::Turn(self.number_for(state.id)?),
        };
        let there = self.get(&selector)?.filter(|record| record.state == state.id);
        // The first try may itself have moved the head.
        let repeated = there.as_ref().is_some_and(|it| it.saved) && self.head() == Some(state.id);
        if !(repeated && save.if_state == state.parent) {
            self.check_head(save.if_state)?;
        }
        let renumbered =
            listed.filter(|it| !it.saved && matches!(selector, StoredSelector::Turn(_)));
        let old = there.as_ref().or(renumbered);
        let mut record = match old {
            Some(old) => Record { selector, ..old.clone() },
            None => self.record(selector, state, &recent),
        };
        record.saved = true;
        record.label = save.label.clone().or(record.label);
        record.metadata = save.metadata.clone().or(record.metadata);
        record.expires = save.ttl.map(|ttl| self.now.after(ttl));
        if let Some(old) = old {
            self.rename(old, &record, &recent)?;
        }
        self.ledger.insert(record.clone(), self.pages)?;

        let advances = self.ledger.head.as_ref().is_none_or(|head| {
            let follows = state.parent == Some(head.state)
                || continues(state, head.token_count, head.tokens_hash);
            follows && !save.unfinished
        });
        if self.ledger.extra.unrecorded == Some(state.id) {
            self.move_head(state);
        } else if advances {
            self.ledger.head = Some(head_of(state));
        }
        if let (StoredSelector::Turn(number), true) =
            (&record.selector, self.head() == Some(state.id))
        {
            self.ledger.turns = *number;
        }
        Ok(record)
    }

    /// The number that an unlisted turn was told, if that is still free.
    pub fn number_for(&self, state: StateId) -> Result<u32> {
        match self.ledger.unlisted.iter().rfind(|(id, _)| *id == state) {
            Some(&(_, number)) if self.get(&StoredSelector::Turn(number))?.is_none() => Ok(number),
            _ => self.next_turn(),
        }
    }

    /// Keeps the tree joined when a record's number or label changes.
    fn rename(&mut self, old: &Record, new: &Record, recent: &[Record]) -> Result<()> {
        let (from, to) = (self.id(old), self.id(new));
        if from != to {
            for child in recent.iter().filter(|child| child.parent.as_ref() == Some(&from)) {
                let child = Record { parent: Some(to.clone()), ..child.clone() };
                self.ledger.insert(child, self.pages)?;
            }
        }
        self.ledger.remove(&old.selector, self.pages)
    }

    /// Adds a fork's record. A fork never replaces anything, nor adds turns to another history.
    pub fn fork(&mut self, record: Record) -> Result<Record> {
        let name = self.ledger.conversation.as_str();
        let clash = match self.get(&record.selector)? {
            Some(there) if there.state == record.state => return Ok(there),
            Some(_) => {
                format!("{} of {name:?} names another state", Selector::from(&record.selector))
            }
            None if matches!(record.selector, StoredSelector::Turn(_))
                && !self.ledger.is_empty() =>
            {
                format!("the conversation {name:?} exists already")
            }
            None => {
                self.ledger.head.get_or_insert_with(|| head_at(&record));
                self.ledger.insert(record.clone(), self.pages)?;
                return Ok(record);
            }
        };
        Err(ErrorKind::Conflict.because(format!("{clash}; fork to a new name, or delete it first")))
    }

    /// Drops the names whose time to live has ended, and gives their states. The head stays.
    pub fn expire(&mut self, now: Timestamp) -> Result<Vec<StateId>> {
        let expired = self.ledger.expired(now, self.pages)?;
        for record in &expired {
            self.ledger.remove(&record.selector, self.pages)?;
            self.ledger.sharing.note_deleted(record.state);
        }
        Ok(expired.into_iter().map(|record| record.state).collect())
    }

    /// Empties a ledger that holds no save, and has not changed since `since`.
    pub fn end_if_idle(&mut self, since: Timestamp) {
        if self.ledger.updated < since && !self.ledger.has_saves() {
            *self.ledger = Ledger::new(self.ledger.conversation.clone());
        }
    }

    /// What time does to a ledger in a bucket, which has no budget to evict by.
    pub fn lapse(&mut self, now: Timestamp, config: &StoreConfig) -> Result<()> {
        let life = life_of(&self.ledger.conversation).or(config.conversation_retention);
        let is_cold = self.ledger.updated.after(config.cold_retention) <= now;
        self.expire(now)?;
        life.into_iter().for_each(|life| self.end_if_idle(now.before(life)));
        if is_cold {
            for record in self.ledger.automatic(self.pages)? {
                self.ledger.remove(&record.selector, self.pages)?;
            }
            let named = self.ledger.recent(self.pages)?;
            if let Some(head) = &mut self.ledger.head {
                head.text_only |= named.iter().all(|record| record.state != head.state);
            }
        }
        Ok(())
    }

    /// Removes a name. A head that only it named falls back to the highest turn that is left.
    pub fn delete(&mut self, record: &Record) -> Result<()> {
        self.ledger.remove(&record.selector, self.pages)?;
        self.ledger.sharing.note_deleted(record.state);
        self.ledger.unlisted.retain(|(id, _)| *id != record.state);
        if self.head() != Some(record.state) {
            return Ok(());
        }
        let mut fallback: Option<Record> = None;
        self.ledger.scan(None, self.pages, |other| {
            let same = other.state == record.state;
            let better =
                same || matches!(other.selector, StoredSelector::Turn(_)) || fallback.is_none();
            if better && !other.is_expired(self.now) {
                fallback = Some(other.clone());
            }
            Ok(fallback.as_ref().is_none_or(|found| found.state != record.state))
        })?;
        let text_only = |it: &Record| self.ledger.extra.text_only.contains(&it.state);
        self.ledger.head = fallback.map(|it| Head { text_only: text_only(&it), ..head_at(&it) });
        Ok(())
    }
}
