//! Immutable objects in the bucket. They are the disk's files, under the same names.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{CONNECTIONS, Condition, Remote, object_path};
use crate::domain::{PieceId, PieceRef, Result};
use crate::store::core::Core;
use crate::store::format::{Flaw, HEADER_BYTES, Header, Key, Kind, Manifest};
use crate::store::held::PinnedState;
use crate::store::memory::{Bytes, Status};
use crate::sys::in_parallel;

/// An object, and its bytes if they were made just now.
pub type Object = (Header, Option<Bytes>);

/// A state's text, and its pieces unless it is hollow.
pub fn objects_of(held: &PinnedState) -> Vec<Object> {
    let (scope, text) = (&held.0.scope, Manifest::chunked(held, &held.0.scope));
    let header = |kind, key| Header { kind, tenant: scope.tenant, key };
    let loose = held.0.loose.lock();
    let pieces = held.pieces().filter(|_| !held.is_text_only()).map(|piece| scope.piece(piece.id));
    pieces
        .map(|key| (header(Kind::Piece, key), loose.get(&key).map(|loose| loose.bytes.clone())))
        .chain(
            text.chunks.into_iter().map(|(key, it)| (header(Kind::Chunk, key), Some(Arc::new(it)))),
        )
        .chain([(header(Kind::State, held.0.key), Some(Arc::new(text.manifest)))])
        .collect()
}

impl Core {
    /// An object's checked payload, or what is wrong with the bucket's copy.
    pub fn try_fetch(&self, remote: &Remote, key: Key) -> Result<Result<Vec<u8>, Flaw>> {
        let Some((mut file, _)) = remote.call(|bucket| bucket.get(&object_path(key)))? else {
            return Ok(Err(Flaw::Missing));
        };
        if let Err(flaw) = self.vault.open(key, &mut file) {
            self.count_damage(key, flaw);
            return Ok(Err(flaw));
        }
        file.drain(..HEADER_BYTES);
        Ok(Ok(file))
    }

    /// Brings pieces from the bucket into `held`, from where they are written to the disk.
    /// Readers of one state wait for each other, and so fetch each piece once.
    pub fn fetch_pieces(
        &self,
        remote: &Remote,
        held: &PinnedState,
        pieces: &[PieceRef],
        deliver: impl Fn(usize, &[u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let (scope, _alone) = (held.0.scope, held.0.fetching.lock());
        let fetched = in_parallel(CONNECTIONS, pieces.len(), |at| {
            let key = scope.piece(pieces[at].id);
            if let Some(bytes) = self.ram.get(key, held.user()) {
                return deliver(at, &bytes);
            }
            if let Ok(delivered) = self.try_object(key, |bytes| deliver(at, bytes))? {
                return delivered;
            }
            let bytes = self.try_fetch(remote, key)?.and_then(|bytes| {
                let flaw = Flaw::Damaged("it does not match its hash");
                if PieceId::from(blake3::hash(&bytes)) != pieces[at].id {
                    self.count_damage(key, flaw);
                    return Err(flaw);
                }
                Ok(bytes)
            });
            let bytes = bytes.map_err(|flaw| flaw.about("a piece of the state in the bucket"))?;
            let loose = self.ram.loosen(scope.tenant, key, bytes);
            held.0.loose.lock().insert(key, loose.clone());
            deliver(at, &loose.bytes)
        });
        self.admit(held, Status::Due);
        fetched
    }

    /// Sees to it that the bucket has these objects, and keeps them through the window. Those in
    /// `sent` are only looked for. Gives the bytes uploaded.
    pub(super) fn upload(
        &self,
        remote: &Remote,
        objects: &[Object],
        sent: &mut HashSet<Key>,
    ) -> Result<u64> {
        let paths: Vec<_> = objects.iter().map(|(header, _)| object_path(header.key)).collect();
        remote.pardon(&self.vault, &paths)?;
        let uploaded = AtomicU64::new(0);
        in_parallel(CONNECTIONS, objects.len(), |at| -> Result<()> {
            let (header, bytes) = &objects[at];
            let is_new = bytes.is_some() && !sent.contains(&header.key);
            if is_new || remote.call(|bucket| bucket.head(&paths[at]))?.is_none() {
                uploaded.fetch_add(self.send(remote, &objects[at])?, Relaxed);
            }
            Ok(())
        })?;
        sent.extend(objects.iter().map(|(header, _)| header.key));
        Ok(uploaded.into_inner())
    }

    fn send(&self, remote: &Remote, (header, bytes): &Object) -> Result<u64> {
        let seal = |payload: &[u8]| self.vault.seal(*header, payload).parts().concat();
        let file = match bytes.clone().or_else(|| self.ram.peek(header.key)) {
            Some(bytes) => seal(&bytes),
            None => self.object(header.key, "a piece of the state", seal)?,
        };
        let length = file.len() as u64;
        remote.call(|bucket| bucket.put(&object_path(header.key), file, Condition::Always))?;
        Ok(length)
    }

    /// Checks the bucket's copies of a state's objects, and replaces bad ones from this replica's.
    pub fn check_in_bucket(
        &self,
        remote: &Remote,
        held: &PinnedState,
        sound: &mut HashSet<Key>,
    ) -> Result<()> {
        let mut objects = objects_of(held);
        objects.retain(|(header, _)| !sound.contains(&header.key));
        let flaws = parking_lot::Mutex::new(Vec::new());
        in_parallel(CONNECTIONS, objects.len(), |at| -> Result<()> {
            if let Err(flaw) = self.try_fetch(remote, objects[at].0.key)? {
                flaws.lock().push(flaw);
                if !matches!(flaw, Flaw::Version(_))
                    && let Err(error) = self.send(remote, &objects[at])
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
