//! The source of truth: this server's folder, or a bucket that replicas share. Whatever differs
//! between the two is behind this trait.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::cache::{Cache, Deliver, Lacking};
use super::conversations::{Change, Conversation, Conversations, Relative};
use super::disk::{Disk, DiskSettings, Folder, Purpose};
use super::eviction::Guarantee;
use super::format::{Key, Scope, Secret, StoredLedger, Vault};
use super::locks::Signal;
use super::state::PinnedState;
use super::tree::Content;
use crate::config::StoreConfig;
use crate::domain::{Clock, PieceRef, Result, Tenant, Tier, Timestamp};

/// A thread's name and its work, which goes on until the signal is raised.
pub type Job = (&'static str, Box<dyn FnOnce(&Signal) + Send>);

/// A conversation's place in a listing, and its ledger unless that cannot be read.
pub struct Listed {
    pub position: Vec<u8>,
    pub ledger: Option<StoredLedger>,
}

/// When a ledger was last written, and its key to break a tie. The latest is the greatest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Recency {
    pub written: Timestamp,
    pub key: Key,
}

impl Recency {
    /// Later than every ledger.
    const START: Self = Self { written: Timestamp(i64::MAX), key: Key([0; 16]) };

    pub fn position(self) -> Vec<u8> {
        [&self.written.0.to_be_bytes()[..], &self.key.0].concat()
    }

    /// The empty position is the start of the listing.
    pub fn at(position: &[u8]) -> Option<Self> {
        if position.is_empty() {
            return Some(Self::START);
        }
        let (written, key) = position.split_first_chunk()?;
        let written = Timestamp(i64::from_be_bytes(*written));
        Some(Self { written, key: Key(key.try_into().ok()?) })
    }
}

/// What either source is opened with.
pub struct Setup {
    pub config: StoreConfig,
    pub folder: Folder,
    pub keys: Vec<Secret>,
    pub quotas: Vec<(Tenant, u64)>,
    pub clock: Clock,
}

pub trait Source: Send + Sync {
    /// This replica's copies.
    fn conversations(&self) -> &Conversations;

    fn cache(&self) -> &Cache {
        self.conversations().cache()
    }

    fn disk(&self) -> &Disk {
        self.cache().disk()
    }

    /// Fails at once while the source is known to be away.
    fn check_reachable(&self) -> Result<()>;

    /// Brings this replica's copy of a ledger up to date.
    fn refresh(&self, conversation: &Arc<Conversation>) -> Result<()>;

    /// Changes a ledger durably, together with `state`, or not at all. Gives the bytes written.
    fn change(
        &self,
        conversation: &Arc<Conversation>,
        state: Option<&PinnedState>,
        purpose: Purpose,
        change: Change,
    ) -> Result<u64>;

    /// Fails if it is known that a turn could not be recorded now.
    fn check_room(&self, tenant: Key) -> Result<()>;

    /// Durably applies a change that adds `state` as a turn. Its pieces may follow later.
    /// Unless it `needs_latest` ledger, it goes through while the source is away.
    fn record_turn(
        &self,
        conversation: &Arc<Conversation>,
        state: &PinnedState,
        needs_latest: bool,
        change: Change,
    ) -> Result<()>;

    /// Notes a turn that was answered although it could not be recorded.
    fn note_unrecorded(&self, conversation: &Arc<Conversation>, change: Change) -> Result<()>;

    /// How long another server's call may be silent before it counts as gone. None, if there is no other.
    fn lease_time(&self) -> Option<Duration>;

    fn relatives(
        &self,
        conversation: &Conversation,
        kind: Relative,
    ) -> Result<Vec<Arc<Conversation>>>;

    /// Refreshes a stored response, and prolongs its life.
    fn use_response(&self, response: &Arc<Conversation>) -> Result<()>;

    /// Removes a ledger, even a damaged one, and gives the states that lost their last name.
    fn erase(&self, conversation: &Arc<Conversation>) -> Result<Vec<Key>>;

    /// Up to `limit` of a tenant's conversations after a position, without its stored responses.
    fn list(&self, tenant: Key, after: &[u8], limit: usize) -> Result<Vec<Listed>>;

    /// As `list`, of those that were written before a position, the latest first.
    fn list_latest(&self, tenant: Key, before: Recency, limit: usize) -> Result<Vec<Listed>>;

    /// Tells other replicas that a tenant's cached states were deleted.
    fn announce_cache_deleted(&self, tenant: Key) -> Result<()>;

    /// A turn's state, which may be text only.
    fn named(&self, scope: Scope, content: &Content) -> Result<PinnedState>;

    /// Where the slowest piece of a turn's state is, or nothing if it has lost them.
    fn tier(&self, scope: Scope, content: &Content) -> Result<Option<Tier>>;

    /// Delivers those of `pieces` that this replica lacks, which are at least one.
    fn fetch(
        &self,
        state: &PinnedState,
        pieces: &[PieceRef],
        lacking: Vec<Lacking>,
        deliver: Deliver,
    ) -> Result<()>;

    /// Checks and heals the copies of a state that are not on this disk, except those in `sound`.
    fn verify(&self, state: &PinnedState, sound: &mut HashSet<Key>) -> Result<()>;

    /// Drops the names that have expired by `now`, unless a job of the source's own does that.
    fn expire(&self, now: Timestamp) -> Result<()>;

    fn jobs(self: Arc<Self>) -> Vec<Job>;

    /// Makes every head durable in the source, or fails. The caller has the store to itself.
    fn close(&self) -> Result<()>;
}

impl Setup {
    pub fn open_cache(self, secret: Option<Secret>, guarantee: Guarantee) -> Result<Cache> {
        let Self { config, folder, quotas, clock, .. } = self;
        let budget = config.max_disk_bytes;
        let relies_on_page_cache = config.max_ram_bytes == 0;
        let settings = DiskSettings { budget, quotas, guarantee, relies_on_page_cache, clock };
        Cache::open(&config, folder, Vault::new(secret), settings)
    }
}

/// Logs a job's failure when it begins, not at every try.
pub fn report(last: &mut Result<()>, outcome: Result<()>) {
    if let Err(error) = &outcome
        && outcome != *last
    {
        tracing::warn!(%error, "the store's background work failed");
    }
    *last = outcome;
}
