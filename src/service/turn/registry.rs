//! What this replica remembers of requests: which run, which finished lately, and what is staged.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::domain::{
    ConversationId, Digest, ErrorKind, Owner, RequestId, Result, State, StateId, Tenant, Token,
};
use crate::service::reuse::shared_length;
use crate::store::{Advance, PinnedState};
use crate::sys::random_bytes;

/// Ten minutes are promised from the end of a stream, which a slow client sees later than we do.
const SAVEABLE: Duration = Duration::from_secs(12 * 60);
const MAX_PROBES: usize = 1 << 17;
const MAX_BARE_TOKENS: usize = 16 << 20;
/// Fewer tokens are computed sooner than another request's state is captured and loaded.
pub const WORTH_SHARING: u32 = 128;
const STAGED: Duration = Duration::from_secs(60);

/// A rid and a conversation of the same name are the same thing to a save and to a restore.
type Name = (Tenant, ConversationId);
/// After how many tokens, at the earliest, and for whom.
pub type CaptureRequest = (u32, oneshot::Sender<Result<PinnedState>>);

#[derive(Clone, Default)]
pub struct Registry(Arc<Mutex<Requests>>);

#[derive(Default)]
struct Requests {
    running: HashMap<Name, Running>,
    finished: Expiring<Name, Finished>,
    /// A probe's state is never written, so its few tokens stay here to compute it again. So does
    /// the text of an anonymous request for which SGLang gave no state.
    probes: Expiring<(Tenant, StateId), Arc<State>>,
    staged: Expiring<Name, ConversationId>,
    /// The last request to finish, if it was anonymous.
    latest: Option<Finished>,
}

impl Requests {
    fn remember(&mut self, tenant: &Tenant, state: Arc<State>) {
        let may_be_long = state.lacks_pieces();
        self.probes.insert((tenant.clone(), state.id), state, SAVEABLE);
        let kept = &mut self.probes.0;
        if kept.len() > MAX_PROBES {
            kept.pop_front();
        }
        let length = |(state, _): &(Arc<State>, Instant)| state.transcript.tokens.len();
        while may_be_long && kept.values().map(length).sum::<usize>() > MAX_BARE_TOKENS {
            kept.pop_front();
        }
    }
}

#[derive(Clone)]
pub struct Running {
    pub conversation: Option<ConversationId>,
    captures: mpsc::Sender<CaptureRequest>,
    pub abort: CancellationToken,
    /// Present once it has a slot, if others may use its state.
    prefill: Option<Arc<Prefill>>,
}

/// A prompt that a slot is about to compute, from `from` on.
pub struct Prefill {
    pub tokens: Vec<Token>,
    pub from: u32,
    pub salt: Option<Digest>,
}

impl Running {
    /// Its state once it has evaluated `at` tokens. Nothing, if it finishes first.
    pub async fn capture(&self, at: u32) -> Option<Result<PinnedState>> {
        let (request, captured) = oneshot::channel();
        self.captures.send((at, request)).await.ok()?;
        captured.await.ok()
    }
}

#[derive(Clone)]
pub struct Finished {
    pub conversation: Option<ConversationId>,
    pub state: StateId,
    /// It became a turn of that conversation, whose `state_id` is `state`.
    pub is_turn: bool,
    /// Whether a save that adds it to a conversation moves the head.
    pub advance: Advance,
    /// See `ToSave::request`.
    pub request: Option<Owner>,
}

pub fn mint(prefix: &str) -> RequestId {
    RequestId::from_random(prefix, random_bytes())
}

impl Registry {
    pub fn begin(
        &self,
        tenant: &Tenant,
        rid: &RequestId,
        conversation: Option<ConversationId>,
        abort: CancellationToken,
    ) -> Result<InFlight> {
        let (mut requests, name) = (self.0.lock(), (tenant.clone(), rid.into()));
        if requests.running.contains_key(&name) {
            let rid = rid.as_str();
            return Err(ErrorKind::Conflict.because(format!(
                "request {rid:?} is still in flight; wait for it, or use another rid"
            )));
        }
        let (captures, capture_requests) = mpsc::channel(1);
        requests
            .running
            .insert(name.clone(), Running { conversation, captures, abort, prefill: None });
        Ok(InFlight { capture_requests, registry: self.clone(), name })
    }

    pub fn running(&self, tenant: &Tenant, rid: &RequestId) -> Option<Running> {
        self.0.lock().running.get(&(tenant.clone(), rid.into())).cloned()
    }

    /// The running request that computes most of this prompt already, and up to where. If there is
    /// none, later requests may follow this one, provided that it `shares`.
    pub fn leader(
        &self,
        tenant: &Tenant,
        rid: &RequestId,
        own: Prefill,
        shares: bool,
        followed: &[Running],
    ) -> Option<(Running, u32)> {
        let (running, name) = (&mut self.0.lock().running, (tenant.clone(), rid.into()));
        let others = running.iter().filter(|(other, _)| other.0 == *tenant && **other != name);
        let is_new =
            |other: &Running| followed.iter().all(|it| !it.captures.same_channel(&other.captures));
        let useful = others.filter(|(_, other)| is_new(other)).filter_map(|(_, other)| {
            let theirs = other.prefill.as_ref().filter(|it| it.salt == own.salt)?;
            let shared = shared_length(&own.tokens, &theirs.tokens)
                .min(own.tokens.len() - 1)
                .min(theirs.tokens.len() - 1) as u32;
            (shared >= own.from.max(theirs.from) + WORTH_SHARING).then_some((other, shared))
        });
        let leader =
            useful.max_by_key(|(_, shared)| *shared).map(|(it, shared)| (it.clone(), shared));
        if let Some(entry) = running.get_mut(&name).filter(|_| shares && leader.is_none()) {
            entry.prefill = Some(own.into());
        }
        leader
    }

    pub fn finished(&self, tenant: &Tenant, rid: &RequestId) -> Option<Finished> {
        self.0.lock().finished.get(&(tenant.clone(), rid.into())).cloned()
    }

    pub fn latest_anonymous(&self) -> Option<Finished> {
        self.0.lock().latest.clone()
    }

    pub fn probe(&self, tenant: &Tenant, state: StateId) -> Option<Arc<State>> {
        self.0.lock().probes.get(&(tenant.clone(), state)).cloned()
    }

    /// From now on the store alone says whether this state exists, so a delete is final.
    pub fn saved(&self, tenant: &Tenant, state: StateId) {
        self.0.lock().probes.0.remove(&(tenant.clone(), state));
    }

    /// The state of the anonymous request of this name, which is no longer kept here.
    pub fn take_anonymous(&self, tenant: &Tenant, rid: &ConversationId) -> Option<StateId> {
        let (mut requests, name) = (self.0.lock(), (tenant.clone(), rid.clone()));
        let state = requests.finished.get(&name).filter(|it| it.conversation.is_none())?.state;
        requests.probes.0.remove(&(tenant.clone(), state));
        requests.latest.take_if(|latest| latest.state == state);
        Some(state)
    }

    /// Forgets a tenant's probes, which hold their text.
    pub fn forget_probes(&self, tenant: &Tenant) {
        self.0.lock().probes.0.retain(|(owner, _), _| owner != tenant);
    }

    /// A conversation's head moved, so its name no longer means an earlier request or a staged restore.
    pub fn head_moved(&self, tenant: &Tenant, conversation: &ConversationId) {
        let (mut requests, name) = (self.0.lock(), (tenant.clone(), conversation.clone()));
        requests.finished.0.remove(&name);
        requests.staged.0.remove(&name);
        requests.latest = None;
    }

    /// For a minute, the next request with this rid or conversation may follow its restored head
    /// without the admin key.
    pub fn stage(&self, tenant: &Tenant, conversation: &ConversationId, rid: &RequestId) {
        self.head_moved(tenant, conversation);
        let staged = &mut self.0.lock().staged;
        for name in [rid.into(), conversation.clone()] {
            staged.insert((tenant.clone(), name), conversation.clone(), STAGED);
        }
    }

    pub fn unstage(&self, tenant: &Tenant, conversation: &ConversationId) {
        self.0.lock().staged.0.remove(&(tenant.clone(), conversation.clone()));
    }

    /// The conversation whose restore is staged under this rid or conversation name.
    pub fn staged(&self, tenant: &Tenant, under: &ConversationId) -> Option<ConversationId> {
        let staged = &self.0.lock().staged;
        let conversation = staged.get(&(tenant.clone(), under.clone()))?;
        staged.get(&(tenant.clone(), conversation.clone())).cloned()
    }
}

/// A running request's entry. Until it is dropped, no other request may use the rid.
pub struct InFlight {
    /// Saves that want the state of the request as it runs.
    pub capture_requests: mpsc::Receiver<CaptureRequest>,
    registry: Registry,
    name: Name,
}

impl InFlight {
    /// Its job has ended, so no other request should wait for it.
    pub fn stop_leading(&mut self) {
        self.registry.0.lock().running.entry(self.name.clone()).and_modify(|it| it.prefill = None);
        while self.capture_requests.try_recv().is_ok() {}
    }

    pub fn forget_earlier(&self) {
        self.registry.0.lock().finished.0.remove(&self.name);
    }

    /// Records what the rid means from now on.
    pub fn finish(&self, finished: Finished, probe: Option<Arc<State>>) {
        let mut requests = self.registry.0.lock();
        if let Some(state) = probe {
            requests.remember(&self.name.0, state);
        }
        requests.latest = finished.conversation.is_none().then(|| finished.clone());
        requests.finished.insert(self.name.clone(), finished, SAVEABLE);
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.registry.0.lock().running.remove(&self.name);
    }
}

/// A map whose entries all live equally long. Each insertion clears away those that are due.
struct Expiring<K, V>(LinkedHashMap<K, (V, Instant)>);

impl<K, V> Default for Expiring<K, V> {
    fn default() -> Self {
        Self(LinkedHashMap::new())
    }
}

impl<K: Eq + Hash, V> Expiring<K, V> {
    fn insert(&mut self, key: K, value: V, lifetime: Duration) {
        let now = Instant::now();
        while self.0.front().is_some_and(|(_, (_, due))| *due <= now) {
            self.0.pop_front();
        }
        self.0.insert(key, (value, now + lifetime));
    }

    fn get(&self, key: &K) -> Option<&V> {
        self.0.get(key).filter(|(_, due)| *due > Instant::now()).map(|(value, _)| value)
    }
}

#[test]
fn entries_that_are_due_are_hidden_and_then_cleared_away() {
    let mut map = Expiring::default();
    for key in 0..1000 {
        map.insert(key, (), Duration::ZERO);
        assert_eq!(map.get(&key), None);
    }
    map.insert(-1, (), SAVEABLE);
    assert_eq!((map.get(&-1), map.0.len()), (Some(&()), 1));
}
