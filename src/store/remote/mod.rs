//! The bucket that replicas share. With one, it holds the truth and each folder is a cache: a
//! ledger changes only by a conditional write, after everything that it names has been uploaded.

mod bucket;
mod collection;
mod collector;
mod ledgers;
mod objects;
mod s3;
mod watch;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

pub use bucket::{Bucket, Condition, Entry, Tag};
pub use collector::Collector;
pub use s3::S3;

use self::collection::Sighting;
use self::watch::Watch;
use super::format::{Identity, Key, Scope};
use crate::domain::{ConversationId, Error, ErrorKind, Result};

const IDENTITY: &str = "format";
const OBJECTS: &str = "objects";
const CONVERSATIONS: &str = "conversations";
const RESPONSES: &str = "responses";
/// How many calls one operation makes at once.
const CONNECTIONS: usize = 8;
const LISTING_PAGE: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// How often a replica asks for news of deletes.
    pub poll: Duration,
    /// How long after a look at the collection's state a write or a removal may still be sent.
    /// It is trusted to land, if at all, within as long again.
    pub window: Duration,
    /// How often the bucket is collected when nothing was deleted.
    pub interval: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { poll: seconds(2), window: seconds(30), interval: seconds(3600) }
    }
}

pub struct Remote {
    bucket: Arc<dyn Bucket>,
    pub timing: Timing,
    /// The identity that the bucket must have.
    identity: OnceLock<Identity>,
    joined: AtomicBool,
    /// The last call's failure. While there is one, turns do not wait for the bucket.
    outage: Mutex<Option<Error>>,
    collection: Mutex<Option<Arc<Sighting>>>,
    /// This replica deleted something since it last began a collection.
    wants_collection: AtomicBool,
    watch: Watch,
}

fn object_path(key: Key) -> String {
    format!("{OBJECTS}/{key}")
}

fn ledger_path(scope: &Scope, id: &ConversationId) -> String {
    let folder = if id.is_response() { RESPONSES } else { CONVERSATIONS };
    format!("{folder}/{}-{}", scope.tenant, scope.conversation(id))
}

/// The key that a path ends in.
fn key_in(path: &str) -> Option<Key> {
    path.rsplit(['/', '-']).next().and_then(Key::parse)
}

fn contended() -> Error {
    ErrorKind::Unavailable.because("other replicas keep changing the same thing; try again")
}

impl Remote {
    pub fn new(bucket: Arc<dyn Bucket>, timing: Timing) -> Self {
        let (identity, joined, outage, collection, wants_collection, watch) = Default::default();
        Self { bucket, timing, identity, joined, outage, collection, wants_collection, watch }
    }

    pub fn close(&self) {
        self.bucket.close();
    }

    /// The bucket's identity, which is `offer` if it had none.
    pub fn identity(&self, offer: &Identity) -> Result<(Identity, Tag)> {
        let mut found = self.bucket.get(IDENTITY)?;
        if found.is_none() {
            self.bucket.put(IDENTITY, offer.to_bytes(), Condition::Is(None))?;
            found = self.bucket.get(IDENTITY)?;
        }
        let (bytes, tag) = found.ok_or_else(contended)?;
        Ok((Identity::from_bytes(&bytes).map_err(|flaw| flaw.about("the bucket's `format`"))?, tag))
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
        if !theirs.is_like(ours)
            && !self.bucket.put(IDENTITY, ours.to_bytes(), Condition::Is(Some(&tag)))?
        {
            return Err(contended());
        }
        Ok(())
    }

    fn call<T>(&self, call: impl FnOnce(&dyn Bucket) -> Result<T>) -> Result<T> {
        let join = || match self.identity.get().filter(|_| !self.joined.load(Relaxed)) {
            Some(ours) => self.check_identity(ours).map(|()| self.joined.store(true, Relaxed)),
            None => Ok(()),
        };
        let outcome = join().and_then(|()| call(&*self.bucket));
        *self.outage.lock() = outcome.as_ref().err().cloned();
        outcome
    }

    /// Fails at once if the last call did.
    pub fn check_up(&self) -> Result<()> {
        self.outage.lock().clone().map_or(Ok(()), Err)
    }

    /// Visits a folder's entries after the path `after`, a page at a time, while `visit` says so.
    fn each_page(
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
