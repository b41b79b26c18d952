//! Sessions. One is only the owner of some cached states, and lasts for as long as any of them does.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::{NameFilter, TenantStore, Tip};
use crate::domain::{
    ConversationId, Error, ErrorKind, Owner, Result, SessionId, State, StateBody, StateId,
    Timestamp,
};
use crate::store::cache::WritePolicy;
use crate::store::format::Key;
use crate::store::tree::Draft;
use crate::sys::random_bytes;

/// How far back from its last use a session's states are recent, in time and in number.
const RECENT: (Duration, usize) = (Duration::from_secs(600), 256);

pub struct SessionSummary {
    pub id: SessionId,
    /// Its longest recent state.
    pub main: Arc<State>,
    pub states: usize,
    pub used: Timestamp,
    /// That state's.
    pub excerpt: String,
}

pub struct SessionState {
    pub id: StateId,
    pub parent: Option<StateId>,
    pub tokens: usize,
    pub used: Timestamp,
    pub excerpt: String,
}

struct Cached {
    key: Key,
    parent: Option<Key>,
    used: Timestamp,
}

impl TenantStore {
    /// Those that were used last, newest first.
    pub fn sessions(&self, filter: &NameFilter, limit: usize) -> Result<Vec<SessionSummary>> {
        let _open = self.disk().enter()?;
        let mut all = self.owned(None)?;
        all.sort_by_key(|states| Reverse(states[0].used));
        let summaries = all.into_iter().filter_map(|it| self.summary(it));
        Ok(summaries.filter(|it| filter.keeps(it.id.as_str())).take(limit).collect())
    }

    /// The states of a session that were used last, newest first.
    pub fn session_states(&self, id: &SessionId, limit: usize) -> Result<Vec<SessionState>> {
        let _open = self.disk().enter()?;
        let describe = |cached: Cached| {
            let state = self.text(cached.key)?;
            Some(SessionState {
                id: state.id,
                parent: state.parent,
                tokens: state.transcript.tokens.len(),
                used: cached.used,
                excerpt: Draft::excerpt(&state),
            })
        };
        Ok(self.owned(Some(id))?.into_iter().flatten().filter_map(describe).take(limit).collect())
    }

    /// The `chosen` state of a session, or else its longest recent one.
    pub fn session_state(&self, id: &SessionId, chosen: Option<StateId>) -> Result<Arc<State>> {
        let state = match chosen {
            Some(state) => self.peek(state).filter(|it| it.owner.session() == Some(id)),
            None => {
                let _open = self.disk().enter()?;
                self.owned(Some(id))?.into_iter().find_map(|it| Some(self.summary(it)?.main))
            }
        };
        state.ok_or_else(|| no_state(id, chosen))
    }

    /// That state as a conversation's own, so that either can be deleted alone.
    pub fn copy_of_session(
        &self,
        id: &SessionId,
        chosen: Option<StateId>,
        conversation: &ConversationId,
    ) -> Result<Tip> {
        let original = self.pin(self.session_state(id, chosen)?.id)?;
        let arrival = self.arrive(conversation.into());
        let body =
            StateBody { owner: conversation.into(), created: arrival.at, ..original.body.clone() };
        let copy = State { id: StateId(random_bytes()), parent: None, body };
        let state = self.put(copy, Vec::new(), WritePolicy::IfNamed, &arrival)?;
        Ok(Tip { turn: original.id, state })
    }

    /// Removes its cached states, stored responses and receipts. Says whether it had a state.
    pub fn delete_session(&self, id: &SessionId) -> Result<bool> {
        let owned = self.entered(|| self.owned(Some(id)))?;
        self.delete_owner(Owner::Session(id.clone())).map(|()| !owned.is_empty())
    }

    /// Each owner's states, the one used last first.
    fn owned(&self, id: Option<&SessionId>) -> Result<Vec<Vec<Cached>>> {
        let wanted = id.map(|id| self.scope.owner(&Owner::Session(id.clone())));
        let (mut unwritten, now) = (self.source.cache().unwritten(), self.disk().now());
        unwritten.retain(|(it, _)| {
            it.scope().tenant == self.scope.tenant
                && it.owner.session().is_some_and(|own| id.is_none_or(|id| id == own))
        });

        let rows = self.disk().index().of_sessions(self.scope.tenant, wanted)?;
        let stored =
            rows.iter().map(|it| (it.owner.map(|(key, _)| key), it.key, it.parent, it.used));
        let in_ram = unwritten
            .iter()
            .map(|(it, age)| (Some(it.owner_key()), it.key(), it.parent_key(), now.before(*age)));
        let mut all: Vec<_> = stored.chain(in_ram).collect();
        all.sort_by_key(|(.., used)| Reverse(*used));
        let (mut owners, mut seen) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
        for (owner, key, parent, used) in all.into_iter().filter(|it| seen.insert(it.1)) {
            owners.entry(owner).or_default().push(Cached { key, parent, used });
        }
        // States that were saved by their rid outlive their session's delete, and do not keep it listed.
        let saved: HashSet<_> =
            rows.iter().filter(|it| it.names.saves > 0).map(|it| it.key).collect();
        Ok(owners
            .into_values()
            .filter(|states| !states.iter().all(|it| saved.contains(&it.key)))
            .collect())
    }

    /// Nothing, for another kind of owner. Reading here is no use of a state.
    fn summary(&self, states: Vec<Cached>) -> Option<SessionSummary> {
        let used = states[0].used;
        let continued: HashSet<_> = states.iter().filter_map(|it| it.parent).collect();
        let mut ends = states.iter().filter(|it| !continued.contains(&it.key)).peekable();
        let since = ends.peek()?.used.before(RECENT.0);
        let recent = ends
            .take_while(|it| it.used >= since)
            .take(RECENT.1)
            .filter_map(|it| self.text(it.key));
        let main = recent.min_by_key(|it| Reverse(it.transcript.tokens.len()))?;
        let id = main.owner.session()?.clone();
        let excerpt = Draft::excerpt(&main);
        Some(SessionSummary { id, main, states: states.len(), used, excerpt })
    }
}

fn no_state(id: &SessionId, chosen: Option<StateId>) -> Error {
    let (id, which) = (id.as_str(), chosen.map(|it| format!(" {it}")).unwrap_or_default());
    ErrorKind::NotFound.because(format!("this replica has no state{which} of a session {id:?}"))
}
