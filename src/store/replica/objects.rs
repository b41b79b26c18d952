//! Immutable objects in the bucket. They are the disk's files, under the same names.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Replica;
use super::bucket::Condition;
use super::client::CONNECTIONS;
use super::paths::object_path;
use crate::domain::{PieceId, PieceRef, Result};
use crate::store::cache::Deliver;
use crate::store::format::{Flaw, Header, Key, Kind};
use crate::store::source::Source;
use crate::store::state::{Bytes, Life, PinnedState};

use crate::sys::in_parallel;

/// An object, and its bytes if they were made just now.
pub type Object = (Header, Option<Bytes>);

/// A state's text, and its pieces unless it is text only.
pub fn objects_of(pinned: &PinnedState) -> Vec<Object> {
    let (scope, dirty) = (pinned.scope(), pinned.dirty());
    let text = pinned.text_files();
    let header = |kind, key| Header { kind, tenant: scope.tenant, key };
    (pinned.piece_keys().iter())
        .map(|key| (header(Kind::Piece, *key), dirty.get(key).map(|it| it.bytes.clone())))
        .chain(text.chunks.iter().map(|(key, it)| (header(Kind::Chunk, *key), Some(it.clone()))))
        .chain([(header(Kind::State, pinned.key()), Some(text.manifest.clone()))])
        .collect()
}

impl Replica {
    /// Brings pieces from the bucket into `pinned`, from where they are written to the disk.
    pub(super) fn fetch_pieces(
        &self,
        pinned: &PinnedState,
        pieces: &[PieceRef],
        deliver: Deliver,
    ) -> Result<()> {
        let (scope, _alone) = (pinned.scope(), pinned.lock_for_fetching());
        let fetched = in_parallel(CONNECTIONS, pieces.len(), |at| {
            let key = scope.piece(pieces[at].id);
            if let Some(bytes) = self.cache().in_ram(pinned, key) {
                return deliver(at, &bytes);
            }
            if let Ok(delivered) = self.disk().try_read(key, |bytes| deliver(at, bytes))? {
                return delivered;
            }
            let bytes = self.client.fetch(self.disk(), key)?.and_then(|bytes| {
                let flaw = Flaw::Damaged("it does not match its hash");
                if PieceId::from(blake3::hash(&bytes)) != pieces[at].id {
                    self.disk().count_damage(key, flaw);
                    return Err(flaw);
                }
                Ok(bytes)
            });
            let bytes = bytes.map_err(|flaw| flaw.about("a piece of the state in the bucket"))?;
            let delivered = deliver(at, &bytes);
            self.cache().add_piece(pinned, key, bytes);
            delivered
        });
        self.cache().enqueue(pinned, Life::Queued);
        fetched
    }

    /// Sees to it that the bucket has these objects, and keeps them through the window. Those in
    /// `sent` are only looked for. Gives the bytes uploaded.
    pub(super) fn upload(&self, objects: &[Object], sent: &mut HashSet<Key>) -> Result<u64> {
        let paths: Vec<_> = objects.iter().map(|(header, _)| object_path(header.key)).collect();
        self.exempt_from_gc(&paths)?;
        let uploaded = AtomicU64::new(0);
        in_parallel(CONNECTIONS, objects.len(), |at| -> Result<()> {
            let (header, bytes) = &objects[at];
            let is_new = bytes.is_some() && !sent.contains(&header.key);
            if is_new || self.client.call(|bucket| bucket.head(&paths[at]))?.is_none() {
                uploaded.fetch_add(self.send(&objects[at])?, Relaxed);
            }
            Ok(())
        })?;
        sent.extend(objects.iter().map(|(header, _)| header.key));
        Ok(uploaded.into_inner())
    }

    fn send(&self, (header, bytes): &Object) -> Result<u64> {
        let seal = |payload: &[u8]| self.disk().vault().seal(*header, payload).parts().concat();
        let file = match bytes.clone().or_else(|| self.cache().peek(header.key)) {
            Some(bytes) => seal(&bytes),
            None => self.disk().read(header.key, "a piece of the state", seal)?,
        };
        let length = file.len() as u64;
        self.client.call(|bucket| bucket.put(&object_path(header.key), file, Condition::Always))?;
        Ok(length)
    }

    /// Checks the bucket's copies of a state's objects, and replaces bad ones from this replica's.
    pub(super) fn check_in_bucket(
        &self,
        pinned: &PinnedState,
        sound: &mut HashSet<Key>,
    ) -> Result<()> {
        let mut objects = objects_of(pinned);
        objects.retain(|(header, _)| !sound.contains(&header.key));
        let flaws = parking_lot::Mutex::new(Vec::new());
        in_parallel(CONNECTIONS, objects.len(), |at| -> Result<()> {
            if let Err(flaw) = self.client.fetch(self.disk(), objects[at].0.key)? {
                flaws.lock().push(flaw);
                if !matches!(flaw, Flaw::Version(_))
                    && let Err(error) = self.send(&objects[at])
                {
                    tracing::debug!(%error, "this replica has no good copy for the bucket");
                }
            }
            Ok(())
        })?;
        match flaws.into_inner().first() {
            Some(flaw) => Err(flaw.about("a file of the snapshot in the bucket")),
            None => {
                sound.extend(objects.iter().map(|(header, _)| header.key));
                Ok(())
            }
        }
    }
}
