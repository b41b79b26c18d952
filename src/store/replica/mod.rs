//! A server that shares a bucket with others. The bucket holds the truth and the folder is a cache:
//! a ledger changes only by a conditional write, after everything that it names has been uploaded.

mod bucket;
mod client;
mod collection;
mod collector;
mod ends;
mod ledgers;
mod notices;
mod objects;
mod paths;
mod publish;
mod s3;
mod source;
mod unsent;
mod watch;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::client::Client;
pub use self::s3::S3;
#[cfg(test)]
pub use self::{bucket::*, collector::Collector};
use super::conversations::Conversations;
use super::disk::Disk;
use super::eviction::Guarantee;
use super::format::{Collection, Identity};
use super::source::Setup;
use crate::config::StoreConfig;
use crate::domain::{ErrorKind, Result};
use crate::sys::random_bytes;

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

pub struct Replica {
    client: Arc<Client>,
    conversations: Conversations,
    config: StoreConfig,
    timing: Timing,
    collection: Mutex<Option<Arc<Observation>>>,
    /// This replica deleted something since it last began a collection.
    wants_collection: AtomicBool,
    heard: Mutex<watch::Heard>,
    unsent_ends: ends::UnsentEnds,
}

/// The bucket's round of collection, as this replica saw it.
pub struct Observation {
    /// It was current at this instant or later.
    at: Instant,
    collection: Collection,
    tag: Option<bucket::Tag>,
}

impl Replica {
    pub fn open(setup: Setup, bucket: Arc<dyn bucket::Bucket>, timing: Timing) -> Result<Self> {
        let (client, keys) = (Arc::new(Client::new(bucket)), &setup.keys);
        let secret = match setup.folder.identity(true)? {
            Some(found) if !found.shared => {
                return Err(ErrorKind::InvalidRequest.because(
                    "the snapshot folder holds snapshots that are in no bucket; export them, give \
                     --snapshot-remote an empty --snapshot-dir, and import them there",
                ));
            }
            // The keys may have been rotated while this replica was away.
            Some(found) => found.unlock(keys, "the snapshot folder").or_else(|error| {
                let there =
                    client.identity(&found).ok().filter(|it| it.0.secret_id == found.secret_id);
                there.and_then(|(there, _)| there.unlock(keys, "the bucket").ok()).ok_or(error)
            })?,
            None if keys.is_empty() => None,
            None => {
                let offer = Identity::new(true, Some(&random_bytes()), keys);
                client.identity(&offer)?.0.unlock(keys, "the bucket")?
            }
        };
        let identity = Identity::new(true, secret.as_ref(), keys);
        client.join(identity.clone())?;
        setup.folder.set_identity(&identity)?;

        let (config, reader) = (setup.config.clone(), client.clone());
        let read_text = move |disk: &Disk, key| match disk.read_text(key) {
            Err(error) if error.kind == ErrorKind::Corrupt => {
                reader.check_reachable()?;
                reader.fetch(disk, key)?.map_err(|flaw| flaw.about("a file in the bucket"))
            }
            here => here,
        };
        let cache = setup.open_cache(secret, Guarantee::SECOND_COPY)?;
        let conversations = Conversations::new(cache, Box::new(read_text));
        let (collection, wants_collection, heard, unsent_ends) = Default::default();
        Ok(Self {
            client,
            conversations,
            config,
            timing,
            collection,
            wants_collection,
            heard,
            unsent_ends,
        })
    }
}
