//! What this replica remembers of requests: which run, which finished lately, and what is staged.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, mpsc, oneshot};

use crate::domain::{ConversationId, ErrorKind, RequestId, Result, State, StateId, Tenant};
use crate::store::PinnedState;

/// Ten minutes are promised from the end of a stream, which a slow client sees later than we do.
const SAVEABLE: Duration = Duration::from_secs(12 * 60);
const STAGED: Duration = Duration::from_secs(60);

/// A rid and a conversation of the same name are the same thing to a save and to a restore.
type Name = (Tenant, ConversationId);

pub type CaptureRequest = oneshot::Sender<Result<PinnedState>>;

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Book>>);

#[derive(Default)]
struct Book {
    running: HashMap<Name, Running>,
    finished: Expiring<Name, Finished>,
    /// A probe's state is not worth a disk write, so its few tokens are kept to compute it again.
    probes: Expiring<(Tenant, StateId), Arc<State>>,
    staged: Expiring<Name, ConversationId>,
    /// The last request to finish, if it was anonymous.
    latest: Option<Finished>,
    turns: HashMap<Name, Weak<Line>>,
}

/// The turns of one conversation that run or wait.
#[derive(Default)]
struct Line {
    alone: Arc<tokio::sync::Mutex<()>>,
    deletes: AtomicU64,
}

/// The first place in a conversation's line.
pub struct Place {
    line: Arc<Line>,
    deletes_on_arrival: u64,
    _alone: OwnedMutexGuard<()>,
}

impl Place {
    pub fn outlived_a_delete(&self) -> bool {
        self.line.deletes.load(SeqCst) != self.deletes_on_arrival
    }
}

#[derive(Clone)]
pub struct Running {
    pub conversation: Option<ConversationId>,
    pub captures: mpsc::Sender<CaptureRequest>,
}

#[derive(Clone)]
pub struct Finished {
    pub conversation: Option<ConversationId>,
    pub state: StateId,
    pub aborted: bool,
}

fn name(tenant: &Tenant, rid: &RequestId) -> Name {
    (tenant.clone(), rid.into())
}

impl Ledger {
    pub fn begin(&self, tenant: &Tenant, rid: &RequestId, running: Running) -> Result<InFlight> {
        let (mut book, name) = (self.0.lock(), name(tenant, rid));
        if book.running.contains_key(&name) {
            let message = format!(
                "request {:?} is still in flight; wait for it, or use another rid",
                rid.as_str()
            );
            return Err(ErrorKind::Conflict.because(message));
        }
        book.running.insert(name.clone(), running);
        Ok(InFlight { ledger: self.clone(), name })
    }

    pub fn running(&self, tenant: &Tenant, rid: &RequestId) -> Option<Running> {
        self.0.lock().running.get(&name(tenant, rid)).cloned()
    }

    pub fn finished(&self, tenant: &Tenant, rid: &RequestId) -> Option<Finished> {
        self.0.lock().finished.get(&name(tenant, rid)).cloned()
    }

    pub fn latest_anonymous(&self) -> Option<Finished> {
        self.0.lock().latest.clone()
    }

    pub fn probe(&self, tenant: &Tenant, state: StateId) -> Option<Arc<State>> {
        self.0.lock().probes.get(&(tenant.clone(), state)).cloned()
    }

    /// From now on the store alone says whether this state exists, so a delete is final.
    pub fn saved(&self, tenant: &Tenant, state: StateId) {
        self.0.lock().probes.remove(&(tenant.clone(), state));
    }

    /// A conversation's head moved, so its name no longer means an earlier request or a staged restore.
    pub fn head_moved(&self, tenant: &Tenant, conversation: &ConversationId) {
        let (mut book, name) = (self.0.lock(), (tenant.clone(), conversation.clone()));
        book.finished.remove(&name);
        book.staged.remove(&name);
        book.latest = None;
    }

    pub fn stage(&self, tenant: &Tenant, conversation: &ConversationId, rid: &RequestId) {
        self.head_moved(tenant, conversation);
        let mut book = self.0.lock();
        book.staged.insert(name(tenant, rid), conversation.clone(), STAGED);
        book.staged.insert((tenant.clone(), conversation.clone()), conversation.clone(), STAGED);
    }

    /// Called before the store deletes, so a turn is either seen waiting here or running there.
    pub fn deleting(&self, tenant: &Tenant, conversation: &ConversationId) {
        let (mut book, name) = (self.0.lock(), (tenant.clone(), conversation.clone()));
        book.staged.remove(&name);
        if let Some(line) = book.turns.get(&name).and_then(Weak::upgrade) {
            line.deletes.fetch_add(1, SeqCst);
        }
    }

    /// The conversation whose restore is staged under this rid or conversation name.
    pub fn staged(&self, tenant: &Tenant, under: ConversationId) -> Option<ConversationId> {
        let book = self.0.lock();
        let conversation = book.staged.get(&(tenant.clone(), under))?;
        book.staged.get(&(tenant.clone(), conversation.clone())).cloned()
    }

    /// A conversation's turns run one at a time, in the order of their arrival.
    pub async fn take_turn(&self, tenant: &Tenant, conversation: &ConversationId) -> Place {
        let (deletes_on_arrival, line) = {
            let (mut book, name) = (self.0.lock(), (tenant.clone(), conversation.clone()));
            book.turns.retain(|_, line| line.strong_count() > 0);
            let line = book.turns.get(&name).and_then(Weak::upgrade).unwrap_or_default();
            book.turns.insert(name, Arc::downgrade(&line));
            (line.deletes.load(SeqCst), line)
        };
        Place { _alone: line.alone.clone().lock_owned().await, line, deletes_on_arrival }
    }
}

/// Keeps a rid from being used twice at once.
pub struct InFlight {
    ledger: Ledger,
    name: Name,
}

impl InFlight {
    /// Records what the rid means from now on: this state, or nothing.
    pub fn finish(&self, finished: Option<Finished>, probe: Option<Arc<State>>) {
        let mut book = self.ledger.0.lock();
        let Some(finished) = finished else { return book.finished.remove(&self.name) };
        if let Some(state) = probe {
            book.probes.insert((self.name.0.clone(), state.id), state, SAVEABLE);
        }
        book.latest = finished.conversation.is_none().then(|| finished.clone());
        book.finished.insert(self.name.clone(), finished, SAVEABLE);
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.ledger.0.lock().running.remove(&self.name);
    }
}

/// A map whose entries all live equally long. Each insertion clears away those that are due.
struct Expiring<K, V> {
    /// A removed entry stays, empty, until it is due, so that each key is in `order` once.
    entries: HashMap<K, (Option<V>, Instant)>,
    order: VecDeque<(K, Instant)>,
}

impl<K, V> Default for Expiring<K, V> {
    fn default() -> Self {
        Self { entries: HashMap::new(), order: VecDeque::new() }
    }
}

impl<K: Clone + Eq + std::hash::Hash, V> Expiring<K, V> {
    fn insert(&mut self, key: K, value: V, lifetime: Duration) {
        let now = Instant::now();
        while let Some((key, _)) = self.order.pop_front_if(|(_, due)| *due <= now) {
            match self.entries.get(&key) {
                Some((_, renewed)) if *renewed > now => self.order.push_back((key, *renewed)),
                _ => drop(self.entries.remove(&key)),
            }
        }
        if self.entries.insert(key.clone(), (Some(value), now + lifetime)).is_none() {
            self.order.push_back((key, now + lifetime));
        }
    }

    fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key).filter(|(_, due)| *due > Instant::now())?.0.as_ref()
    }

    fn remove(&mut self, key: &K) {
        if let Some((value, _)) = self.entries.get_mut(key) {
            *value = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_that_are_due_are_hidden_and_then_cleared_away() {
        let mut map = Expiring::default();
        for key in 0..1000 {
            map.insert(key, (), Duration::ZERO);
            assert_eq!(map.get(&key), None);
        }
        for _ in 0..1000 {
            map.remove(&-1);
            map.insert(-1, (), SAVEABLE);
        }
        assert_eq!((map.get(&-1), map.entries.len(), map.order.len()), (Some(&()), 1, 1));
    }
}
