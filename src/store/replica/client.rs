//! One replica's calls to the bucket. The first that gets through checks that the bucket is this
//! store's, and that it honours conditional writes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::bucket::{Bucket, Condition, Entry, Tag};
use super::paths::{IDENTITY, object_path};
use crate::domain::{Error, ErrorKind, Result};
use crate::store::disk::Disk;
use crate::store::format::{Flaw, HEADER_BYTES, Identity, Key};
use crate::sys::random_bytes;

/// How many calls one operation makes at once.
pub const CONNECTIONS: usize = 8;
pub const LISTING_PAGE: usize = 1000;

pub struct Client {
    bucket: Arc<dyn Bucket>,
    /// The identity that the bucket must have.
    identity: OnceLock<Identity>,
    joined: AtomicBool,
    /// The last call's failure. While there is one, turns do not wait for the bucket.
    outage: Mutex<Option<Error>>,
}

pub fn contended() -> Error {
    ErrorKind::Unavailable.because("other replicas keep changing the same thing; try again")
}

impl Client {
    pub fn new(bucket: Arc<dyn Bucket>) -> Self {
        let (identity, joined, outage) = Default::default();
        Self { bucket, identity, joined, outage }
    }

    pub fn close(&self) {
        self.bucket.close();
    }

    /// The bucket's identity, which is `offer` if it had none.
    pub fn identity(&self, offer: &Identity) -> Result<(Identity, Tag)> {
        let mut found = self.bucket.get(IDENTITY)?;
        if found.is_none() {
            self.replace_identity(offer, None)?;
            found = self.bucket.get(IDENTITY)?;
        }
        let (bytes, tag) = found.ok_or_else(contended)?;
        Ok((Identity::from_bytes(&bytes).map_err(|flaw| flaw.about("the bucket's `format`"))?, tag))
    }

    /// Says false if another replica wrote first. Refuses a bucket that denies a met condition.
    fn replace_identity(&self, new: &Identity, old: Option<&Tag>) -> Result<bool> {
        // Writes that merely overlap may all be denied, so one denial proves nothing.
        for _ in 0..6 {
            if self.bucket.put(IDENTITY, new.to_bytes(), Condition::Is(old))? {
                return Ok(true);
            }
            if self.bucket.get(IDENTITY)?.map(|(_, tag)| tag).as_ref() != old {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(u8::from_le_bytes(random_bytes()).into()));
        }
        Err(ErrorKind::Unsupported.because(
            "the bucket refuses a write whose If-Match or If-None-Match is met, as some do when \
             an ETag is in quotes; use an object store with conditional writes",
        ))
    }

    /// Refuses another store's bucket. One that is away is checked when it comes back.
    pub fn join(&self, identity: Identity) -> Result<()> {
        self.identity.get_or_init(|| identity);
        match self.call(|_| Ok(())) {
            Err(error) if error.kind == ErrorKind::Unavailable => {
                tracing::warn!(%error, "starting without the bucket; saves fail until it is back");
                Ok(())
            }
            other => other,
        }
    }

    fn check_identity(&self, ours: &Identity) -> Result<()> {
        let (theirs, tag) = self.identity(ours)?;
        if theirs.secret_id != ours.secret_id {
            return Err(ErrorKind::InvalidRequest.because(
                match (theirs.secret_id, ours.secret_id) {
                    (_, None) => "the bucket is encrypted; give its key with --encryption-key-file",
                    (None, _) => "the bucket was made without encryption; use an empty prefix",
                    _ => "the snapshot folder is the cache of another bucket; use an empty folder",
                },
            ));
        }
        // A store that ignored conditions would lose saves in silence.
        for unmet in [None, Some(&"\"0\"".to_owned())] {
            if self.bucket.put(IDENTITY, theirs.to_bytes(), Condition::Is(unmet))? {
                return Err(ErrorKind::Unsupported.because(
                    "the bucket ignores If-Match or If-None-Match, which replicas rely on; \
                     use an object store with conditional writes",
                ));
            }
        }
        if theirs.is_like(ours) {
            // Changes nothing. If another replica wrote first, its condition was honoured.
            self.replace_identity(&theirs, Some(&tag))?;
        } else if !self.replace_identity(ours, Some(&tag))? {
            return Err(contended());
        }
        Ok(())
    }

    pub fn call<T>(&self, call: impl FnOnce(&dyn Bucket) -> Result<T>) -> Result<T> {
        let join = || match self.identity.get().filter(|_| !self.joined.load(Relaxed)) {
            Some(ours) => self.check_identity(ours).map(|()| self.joined.store(true, Relaxed)),
            None => Ok(()),
        };
        let outcome = join().and_then(|()| call(&*self.bucket));
        *self.outage.lock() = outcome.as_ref().err().cloned();
        outcome
    }

    /// Fails at once if the last call did.
    pub fn check_reachable(&self) -> Result<()> {
        self.outage.lock().clone().map_or(Ok(()), Err)
    }

    /// An object's checked payload, or what is wrong with the bucket's copy.
    pub fn fetch(&self, disk: &Disk, key: Key) -> Result<Result<Vec<u8>, Flaw>> {
        let Some((mut file, _)) = self.call(|bucket| bucket.get(&object_path(key)))? else {
            return Ok(Err(Flaw::Missing));
        };
        if let Err(flaw) = disk.vault().open(key, &mut file) {
            disk.count_damage(key, flaw);
            return Ok(Err(flaw));
        }
        file.drain(..HEADER_BYTES);
        Ok(Ok(file))
    }

    /// Visits a folder's entries after the path `after`, a page at a time, while `visit` says so.
    pub fn each_page(
        &self,
        folder: &str,
        mut after: String,
        mut visit: impl FnMut(Vec<Entry>) -> Result<bool>,
    ) -> Result<()> {
        loop {
            let page = self.call(|bucket| bucket.list(folder, &after, LISTING_PAGE))?;
            let next = page.last().filter(|_| page.len() == LISTING_PAGE).map(|it| it.path.clone());
            match (visit(page)?, next) {
                (true, Some(next)) => after = next,
                _ => return Ok(()),
            }
        }
    }
}
