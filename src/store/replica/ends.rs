//! The last checkpoint of a turn. Where it is spare, the turn goes to the bucket without it, and it
//! follows only if the turn is still a line's once it has rested. No ledger tells of that.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use super::Replica;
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

    fn oldest(&self, age: Duration) -> Option<(Key, Header)> {
        let ends = self.0.lock();
        let (state, (header, since)) = ends.front()?;
        (since.elapsed() >= age).then_some((*state, *header))
    }
}

impl Replica {
    /// Sends the ends of the turns that are at least `age` old, and at a line.
    pub(super) fn send_ends(&self, age: Duration) -> Result<()> {
        while let Some((state, header)) = self.unsent_ends.oldest(age) {
            let index = self.disk().index();
            let is_wanted = index.state(state)?.is_some_and(|row| row.names.lines > 0)
                && (index.is_at_a_line(state)? || index.bytes(header.key)?.is_some());
            match is_wanted.then(|| self.upload(&[(header, None)], &mut HashSet::new())) {
                // This replica has lost it too.
                Some(Err(error)) if error.kind == ErrorKind::Corrupt => {}
                sent => drop(sent.transpose()?),
            }
            self.unsent_ends.0.lock().remove(&state);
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
