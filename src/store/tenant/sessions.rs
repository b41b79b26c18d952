//! Sessions. One is only the owner of some cached states, and lasts for as long as any of them does.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::TenantStore;
use crate::domain::{
    ConversationId, Error, ErrorKind, Result, SessionId, State, StateBody, StateId, Timestamp,
};
use crate::store::cache::{Ancestors, WritePolicy};
use crate::store::conversations::Arrival;
use crate::store::format::Key;

use crate::store::state::PinnedState;

/// How far back from its last use a session's states are recent, in time and in number.
const RECENT: (Duration, usize) = (Duration::from_secs(600), 256);

/// A request's part in a session, from its arrival.
pub struct Session {
    owner: ConversationId,
    arrival: Arrival,
}

impl Session {
    pub fn owner(&self) -> &ConversationId {
        &self.owner
    }
}

pub struct SessionSummary {
    pub id: SessionId,
    /// Its longest recent state.
    pub main: Arc<State>,
    pub states: usize,
    pub used: Timestamp,
}

pub struct SessionState {
    pub id: StateId,
    pub parent: Option<StateId>,
    pub tokens: usize,
    pub used: Timestamp,
}

struct Cached {
    key: Key,
    parent: Option<Key>,
    used: Timestamp,
}

impl TenantStore {
    /// This does not block.
    pub fn join(&self, id: &SessionId) -> Session {
        let owner = ConversationId::of_session(id);
        Session { arrival: self.arrive(&owner), owner }
    }

    /// Deletes a new state of a session that was deleted while the state was computed.
    pub fn drop_if_ended(&self, session: &Session, state: &PinnedState) -> Result<()> {
        if session.arrival.redeem().is_ok() || state.owner.as_ref() != Some(&session.owner) {
            return Ok(());
        }
        let _open = self.disk().enter()?;
        self.source.cache().scrub(vec![state.key()], Ancestors::Stay)
    }

    /// Those that were used last, newest first.
    pub fn sessions(&self, limit: usize) -> Result<Vec<SessionSummary>> {
        let _open = self.disk().enter()?;
        let mut all = self.owned(None)?;
        all.sort_by_key(|states| Reverse(states[0].used));
        Ok(all.into_iter().filter_map(|it| self.summary(it)).take(limit).collect())
    }

    /// The states of a session that were used last, newest first.
    pub fn session_states(&self, id: &SessionId, limit: usize) -> Result<Vec<SessionState>> {
        let _open = self.disk().enter()?;
        let describe = |cached: Cached| {
            let state = self.text(cached.key)?;
            let (id, parent, tokens) = (state.id, state.parent, state.transcript.tokens.len());
            Some(SessionState { id, parent, tokens, used: cached.used })
        };
        Ok(self.owned(Some(id))?.into_iter().flatten().filter_map(describe).take(limit).collect())
    }

    /// The `chosen` state of a session, or else its longest recent one.
    pub fn session_state(&self, id: &SessionId, chosen: Option<StateId>) -> Result<Arc<State>> {
        let state = match chosen {
            Some(state) => {
                self.peek(state).filter(|it| it.owner == Some(ConversationId::of_session(id)))
            }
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
        owner: ConversationId,
    ) -> Result<PinnedState> {
        let original = self.pin(self.session_state(id, chosen)?.id)?;
        let copy = State::new(StateBody { owner: Some(owner), ..original.body.clone() }, None);
        self.put(copy, Vec::new(), WritePolicy::IfNamed, None)
    }

    /// Removes its states that are not saved, and its stored responses. Says whether it had any.
    pub fn delete_session(&self, id: &SessionId) -> Result<bool> {
        let owned = self.disk().enter().and_then(|_open| self.owned(Some(id)))?;
        self.delete_conversation(&ConversationId::of_session(id)).map(|_| !owned.is_empty())
    }

    /// Each owner's states, the one used last first.
    fn owned(&self, id: Option<&SessionId>) -> Result<Vec<Vec<Cached>>> {
        let wanted = id.map(|id| self.scope.conversation(&ConversationId::of_session(id)));
        let (mut unwritten, now) = (self.source.cache().unwritten(), self.disk().now());
        unwritten.retain(|(it, _)| {
            it.scope().tenant == self.scope.tenant
                && wanted.is_none_or(|key| it.owner_key() == Some(key))
        });

        let rows = self.disk().index().of_sessions(self.scope.tenant, wanted)?;
        let stored = rows.iter().map(|it| (it.owner, it.key, it.parent, it.used));
        let in_ram = unwritten
            .iter()
            .map(|(it, age)| (it.owner_key(), it.key(), it.parent_key(), now.before(*age)));
        let mut all: Vec<_> = stored.chain(in_ram).collect();
        all.sort_by_key(|(.., used)| Reverse(*used));
        let (mut owners, mut seen) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
        for (owner, key, parent, used) in all.into_iter().filter(|it| seen.insert(it.1)) {
            owners.entry(owner).or_default().push(Cached { key, parent, used });
        }
        // States that were saved by their rid outlive their session's delete, and do not keep it listed.
        let saved: HashSet<_> =
            rows.iter().filter(|it| it.names.kept > 0).map(|it| it.key).collect();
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
        Some(SessionSummary {
            id: main.owner.as_ref()?.session()?,
            main,
            states: states.len(),
            used,
        })
    }
}

fn no_state(id: &SessionId, chosen: Option<StateId>) -> Error {
    let (id, which) = (id.as_str(), chosen.map(|it| format!(" {it}")).unwrap_or_default());
    ErrorKind::NotFound.because(format!("this replica has no state{which} of a session {id:?}"))
}
