//! The write queue: states that the disk's index does not know yet.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::domain::StateId;
use crate::store::format::Key;

use crate::store::state::{Life, PinnedState};

#[derive(Default)]
pub struct WriteQueue(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// The states of each life, in order of arrival.
    queues: HashMap<Life, LinkedHashMap<Key, Entry>>,
    prefixes: HashMap<Key, Vec<StateId>>,
    probe_bytes: u64,
    text_bytes: u64,
}

struct Entry {
    state: PinnedState,
    since: Instant,
    probe_bytes: u64,
    text_bytes: u64,
}

fn prefixes(state: &PinnedState) -> impl Iterator<Item = Key> {
    state.keys.iter().map(|&prefix| state.scope().prefix(prefix))
}

impl Table {
    fn queue(&mut self, life: Life) -> &mut LinkedHashMap<Key, Entry> {
        self.queues.entry(life).or_default()
    }

    fn get(&self, key: Key) -> Option<&PinnedState> {
        self.queues.values().find_map(|queue| Some(&queue.get(&key)?.state))
    }

    fn remove(&mut self, key: Key) -> Option<PinnedState> {
        let entry = self.queues.values_mut().find_map(|queue| queue.remove(&key))?;
        self.probe_bytes -= entry.probe_bytes;
        self.text_bytes -= entry.text_bytes;
        for prefix in prefixes(&entry.state) {
            let states = self.prefixes.entry(prefix).or_default();
            states.retain(|&id| id != entry.state.id);
            if states.is_empty() {
                self.prefixes.remove(&prefix);
            }
        }
        Some(entry.state)
    }

    fn insert(&mut self, state: PinnedState, life: Life) {
        let life = state.set_life(life);
        if life == Life::Deleted {
            return;
        }
        let probe_bytes = if life == Life::Probe { state.unwritten_bytes() } else { 0 };
        let files = state.transcript.pictures().into_iter().map(|picture| picture.file.len());
        let chat_bytes = state.transcript.chat.as_ref().map_or(0, |chat| chat.bytes());
        let text_bytes = (chat_bytes + files.sum::<usize>()) as u64;
        self.probe_bytes += probe_bytes;
        self.text_bytes += text_bytes;
        prefixes(&state).for_each(|prefix| self.prefixes.entry(prefix).or_default().push(state.id));
        let entry = Entry { state, since: Instant::now(), probe_bytes, text_bytes };
        self.queue(life).insert(entry.state.key(), entry);
    }
}

impl WriteQueue {
    pub fn add(&self, state: &PinnedState, life: Life) {
        let mut table = self.0.lock();
        if !state.is_deleted() {
            table.remove(state.key());
            table.insert(state.clone(), life);
        }
    }

    /// Moves a state that is here to the end of another queue.
    pub fn requeue(&self, key: Key, life: Life) {
        let mut table = self.0.lock();
        if let Some(state) = table.remove(key) {
            table.insert(state, life);
        }
    }

    pub fn get(&self, key: Key) -> Option<PinnedState> {
        self.0.lock().get(key).cloned()
    }

    /// It is on disk now. A later `put` of the same state may have brought other bytes, and stays.
    pub fn written(&self, state: &PinnedState) {
        let mut table = self.0.lock();
        if table.get(state.key()).is_some_and(|it| it.is_same_pin(state) && it.dirty().is_empty()) {
            table.remove(state.key());
            state.set_life(Life::Stored);
        }
    }

    pub fn drop_if_deleted(&self, key: Key) {
        let mut table = self.0.lock();
        if table.get(key).is_some_and(PinnedState::is_deleted) {
            table.remove(key);
        }
    }

    pub fn drop_oldest(&self, life: Life) -> bool {
        let mut table = self.0.lock();
        let oldest = table.queue(life).keys().next().copied();
        oldest.and_then(|key| table.remove(key)).is_some()
    }

    /// Drops the oldest volatile state that is not its session's longest, or else the oldest. So
    /// side requests make way for each other.
    pub fn drop_volatile(&self) -> bool {
        let mut table = self.0.lock();
        let queue = &*table.queue(Life::Volatile);
        let mut by_length: Vec<_> = queue.values().map(|it| &it.state).collect();
        by_length.sort_by_key(|it| it.transcript.tokens.len());
        let longest: HashMap<_, _> = by_length.iter().map(|it| (&it.owner, it.id)).collect();
        let victim = queue.values().min_by_key(|it| longest[&it.state.owner] == it.state.id);
        victim.map(|it| it.state.key()).and_then(|key| table.remove(key)).is_some()
    }

    /// What the volatile states take. Others may use the same pieces.
    pub fn volatile_bytes(&self) -> u64 {
        let mut table = self.0.lock();
        let mut seen = HashSet::new();
        let mut bytes = 0;
        for entry in table.queue(Life::Volatile).values() {
            let own = entry.state.unwritten().into_iter().filter(|(key, _)| seen.insert(*key));
            bytes += entry.text_bytes + own.map(|(_, bytes)| bytes).sum::<u64>();
        }
        bytes
    }

    /// Drops the volatile states that were computed from a stored one, and so pin its files.
    pub fn drop_volatile_on_disk(&self) {
        let mut table = self.0.lock();
        let entries = table.queue(Life::Volatile).iter();
        let pinning =
            entries.filter(|(_, it)| it.state.dirty().len() < it.state.piece_keys().len());
        Vec::from_iter(pinning.map(|(key, _)| *key))
            .into_iter()
            .for_each(|key| drop(table.remove(key)));
    }

    pub fn all(&self) -> Vec<(PinnedState, Duration)> {
        let table = self.0.lock();
        let entries = table.queues.values().flat_map(|queue| queue.values());
        entries.map(|it| (it.state.clone(), it.since.elapsed())).collect()
    }

    pub fn count(&self, life: Life) -> usize {
        self.0.lock().queue(life).len()
    }

    pub fn keys(&self, life: Life) -> Vec<Key> {
        self.0.lock().queue(life).keys().copied().collect()
    }

    pub fn probe_bytes(&self) -> u64 {
        self.0.lock().probe_bytes
    }

    /// What the messages of the waiting states take.
    pub fn text_bytes(&self) -> u64 {
        self.0.lock().text_bytes
    }

    /// The next state to write, if it has waited for `age`.
    pub fn next(&self, age: Duration) -> Option<Key> {
        let mut table = self.0.lock();
        let (key, entry) = table.queue(Life::Queued).front()?;
        (entry.since.elapsed() >= age).then_some(*key)
    }

    /// Newest first.
    pub fn find(&self, prefix: Key) -> Vec<StateId> {
        self.0.lock().prefixes.get(&prefix).into_iter().flatten().rev().copied().collect()
    }
}
