//! The last checkpoint of a turn. Where it is spare, the turn goes to the bucket without it, and it
//! follows only if the turn is still a line's once it has rested. No ledger tells of that.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use super::Replica;
use super::client::CONNECTIONS;
use super::paths::object_path;
use crate::domain::{ErrorKind, Result};
use crate::store::format::{Header, Key, Kind};
use crate::store::source::Source;
use crate::store::state::PinnedState;

/// By state, the oldest first.
#[derive(Default)]
pub struct UnsentEnds(Mutex<LinkedHashMap<Key, (Header, Instant)>>);

impl UnsentEnds {
    pub fn note(&self, state: &PinnedState) {
        if let Some(key) = state.spare_end_key() {
            let header = Header { kind: Kind::Piece, tenant: state.scope().tenant, key };
            self.0.lock().insert(state.key(), (header, Instant::now()));
        }
    }

    fn older_than(&self, age: Duration) -> Vec<(Key, Header)> {
        let ends = self.0.lock();
        let old = ends.iter().take_while(|(_, (_, since))| since.elapsed() >= age);
        old.map(|(state, (header, _))| (*state, *header)).collect()
    }
}

impl Replica {
    /// Sends the ends of the turns that are at least `age` old, if this disk keeps them for a line.
    pub(super) fn send_ends(&self, age: Duration) -> Result<()> {
        let index = self.disk().index();
        for ends in self.unsent_ends.older_than(age).chunks(CONNECTIONS) {
            let mut objects = Vec::new();
            for &(state, header) in ends {
                let is_at_a_line = index.state(state)?.is_some_and(|row| row.names.lines > 0);
                if is_at_a_line && index.missing([header.key])?.is_empty() {
                    objects.push((header, None));
                }
            }
            match self.upload(&objects, &mut HashSet::new()) {
                Err(error) if error.kind == ErrorKind::Unavailable => return Err(error),
                Err(error) => tracing::warn!(%error, "a turn's last checkpoint is not uploaded"),
                Ok(_) => {}
            }
            let mut unsent = self.unsent_ends.0.lock();
            for (state, _) in ends {
                unsent.remove(state);
            }
        }
        Ok(())
    }

    /// Gives a state its end if only the bucket has that. Without an answer it is replayed.
    pub(super) fn look_for_end(&self, state: &PinnedState) {
        let Some(key) = state.spare_end_key().filter(|_| !state.is_complete()) else { return };
        let ask = |()| self.client.call(|bucket| bucket.head(&object_path(key)));
        if self.check_reachable().and_then(ask).is_ok_and(|found| found.is_some()) {
            state.spares().entry(key).or_default();
        }
    }
}
