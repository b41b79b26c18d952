//! The bounded list itself. It shows no text that the store does not hold: a change keeps its
//! excerpts only while the store has both states that they were taken from.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::RangeInclusive;

use parking_lot::Mutex;

use super::change::{Blame, Change};
use crate::domain::{
    ConversationId, Owner, RequestId, SessionId, StateId, Tenant, Tier, Timestamp,
};
use crate::service::{ReuseReport, Timings};
use crate::store::TenantStore;

/// Requests that are kept for each tenant.
pub const KEPT: usize = 1000;

#[derive(Clone)]
pub struct RecentRequest {
    pub rid: RequestId,
    pub created: Timestamp,
    pub conversation: Option<ConversationId>,
    pub session: Option<SessionId>,
    /// The state that it left, if it kept one.
    pub state: Option<StateId>,
    /// The state that its own continues.
    pub parent: Option<StateId>,
    /// How many messages its prompt had, if that was a chat.
    pub messages: Option<usize>,
    pub generated_tokens: u32,
    pub reuse: ReuseReport,
    pub timings: Timings,
    pub blame: Option<Blame>,
}

/// Of all a tenant's requests since the server started, listed or not.
#[derive(Clone, Default)]
pub struct Totals {
    pub requests: u64,
    pub reused_tokens: u64,
    pub computed_tokens: u64,
    /// Requests, by the tier that they started from. `None` counts the cold starts.
    pub hits: BTreeMap<Option<Tier>, u64>,
}

#[derive(Clone, Default)]
struct TenantRequests {
    newest_first: VecDeque<RecentRequest>,
    totals: Totals,
}

#[derive(Default)]
pub struct RecentRequests(Mutex<HashMap<Tenant, TenantRequests>>);

impl RecentRequests {
    pub fn add(&self, tenant: &Tenant, mut request: RecentRequest) {
        if request.state.is_none() {
            request.drop_text();
        }
        let mut tenants = self.0.lock();
        let TenantRequests { newest_first, totals } = tenants.entry(tenant.clone()).or_default();
        totals.requests += 1;
        totals.reused_tokens += u64::from(request.reuse.reused_tokens);
        totals.computed_tokens += u64::from(request.reuse.computed_tokens);
        *totals.hits.entry(request.reuse.source).or_default() += 1;
        newest_first.truncate(KEPT - 1);
        newest_first.push_front(request);
    }

    /// The states of the latest requests whose prompts had one of these lengths, newest first.
    pub fn latest_states(
        &self,
        tenant: &Tenant,
        lengths: RangeInclusive<u32>,
        limit: usize,
    ) -> Vec<StateId> {
        let tenants = self.0.lock();
        let all = tenants.get(tenant).into_iter().flat_map(|it| &it.newest_first);
        all.filter(|it| lengths.contains(&(it.reuse.reused_tokens + it.reuse.computed_tokens)))
            .filter_map(|it| it.state)
            .take(limit)
            .collect()
    }

    /// Newest first. Text whose state the store has lost is dropped for good. This blocks.
    pub fn read(
        &self,
        tenant: &Tenant,
        store: Option<&TenantStore>,
    ) -> (Vec<RecentRequest>, Totals) {
        let mut copy = self.0.lock().get(tenant).cloned().unwrap_or_default();
        // The index is asked without the lock, which every finishing request takes.
        let mut lost: HashSet<_> = copy.newest_first.iter().flat_map(|it| it.quotes()).collect();
        lost.retain(|&state| !store.is_some_and(|store| store.has(state)));
        let mut tenants = self.0.lock();
        let lists = tenants.get_mut(tenant).into_iter().chain([&mut copy]);
        for request in lists.flat_map(|it| &mut it.newest_first) {
            if request.quotes().any(|state| lost.contains(&state)) {
                request.drop_text();
            }
        }
        (copy.newest_first.into(), copy.totals)
    }

    /// After a delete: removes the requests of `owner`, if one was named, and the text that others
    /// took from what is gone. This blocks.
    pub fn forget(&self, tenant: &Tenant, store: &TenantStore, owner: Option<&Owner>) {
        if let Some((list, owner)) = self.0.lock().get_mut(tenant).zip(owner) {
            list.newest_first.retain(|request| !request.belongs_to(owner));
        }
        self.read(tenant, Some(store));
    }
}

impl RecentRequest {
    pub fn change(&self) -> Option<&Change> {
        match &self.blame {
            Some(Blame::Change(change)) => Some(change),
            Some(Blame::Truncation { .. }) | None => None,
        }
    }

    /// The states that it shows text of.
    fn quotes(&self) -> impl Iterator<Item = StateId> + use<> {
        let quoted = self.change().filter(|it| it.excerpts.is_some());
        quoted.map(|it| [Some(it.state), self.state]).into_iter().flatten().flatten()
    }

    fn drop_text(&mut self) {
        if let Some(Blame::Change(change)) = &mut self.blame {
            change.excerpts = None;
        }
    }

    fn belongs_to(&self, owner: &Owner) -> bool {
        match owner {
            Owner::Conversation(id) => {
                self.conversation.as_ref() == Some(id) || self.rid.as_str() == id.as_str()
            }
            Owner::Session(id) => self.session.as_ref() == Some(id),
            Owner::Response(rid) | Owner::Request(rid) => self.rid == *rid,
            Owner::Receipt(_) => false,
        }
    }
}
