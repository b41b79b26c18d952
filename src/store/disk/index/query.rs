//! Questions to the index. Each costs in proportion to its answer, not to the store.

use std::collections::HashSet;

use super::Index;
use super::rows::{self, StateRow, all, first, one};
use crate::domain::{Result, Timestamp};
use crate::store::format::Key;
use crate::store::policy::eviction::Rank;

impl Index {
    pub fn state(&self, key: Key) -> Result<Option<StateRow>> {
        self.read(|db| rows::state(db, key))
    }

    /// Those of `keys` that have no sound file.
    pub fn missing(&self, keys: impl IntoIterator<Item = Key>) -> Result<HashSet<Key>> {
        let sql = "SELECT 1 FROM objects WHERE key = ?1 AND bytes > 0
                   AND NOT EXISTS (SELECT 1 FROM damaged WHERE key = ?1)";
        self.read(|db| {
            let mut present = db.prepare_cached(sql)?;
            let mut missing = HashSet::new();
            for key in keys {
                if !present.exists([key])? {
                    missing.insert(key);
                }
            }
            Ok(missing)
        })
    }

    /// What a file takes on disk, if the index knows it.
    pub fn bytes(&self, key: Key) -> Result<Option<u64>> {
        let sql = "SELECT bytes FROM objects WHERE key = ? AND bytes > 0";
        self.read(|db| Ok(one::<i64>(db, sql, [key], first)?.map(|bytes| bytes as u64)))
    }

    pub fn has_page(&self, key: Key) -> Result<bool> {
        self.read(|db| db.prepare_cached("SELECT 1 FROM pages WHERE key = ?")?.exists([key]))
    }

    /// Whole states under a prefix, newest first, less those with a damaged file.
    pub fn find(&self, prefix: Key, limit: usize) -> Result<Vec<StateRow>> {
        let sql = "SELECT states.* FROM prefixes JOIN states ON states.rowid = state
                   WHERE prefix = ? ORDER BY state DESC";
        self.read(|db| {
            let mut found = Vec::new();
            for row in db.prepare_cached(sql)?.query_map([prefix], StateRow::parse)? {
                if found.len() >= limit {
                    break;
                }
                let row = row?;
                let mut sound = true;
                if db.prepare_cached("SELECT 1 FROM damaged")?.exists([])? {
                    let mut damaged = db.prepare_cached("SELECT 1 FROM damaged WHERE key = ?")?;
                    for key in row.objects() {
                        sound &= !damaged.exists([key])?;
                    }
                }
                found.extend(Some(row).filter(|_| sound));
            }
            Ok(found)
        })
    }

    pub fn prefixes_after(&self, after: &[u8], limit: u32) -> Result<Vec<Key>> {
        let sql = "SELECT DISTINCT prefix FROM prefixes WHERE prefix > ? ORDER BY prefix LIMIT ?";
        self.read(|db| all(db, sql, (after, limit), first))
    }

    pub fn garbage_after(&self, after: &[u8], limit: u32) -> Result<Vec<Key>> {
        let sql = "SELECT key FROM objects INDEXED BY garbage
                   WHERE refs = 0 AND key > ? ORDER BY key LIMIT ?";
        self.read(|db| all(db, sql, (after, limit), first))
    }

    /// The states to evict first, up to a rank.
    pub fn victims(&self, tenant: Option<Key>, up_to: Rank, skip: u32) -> Result<Vec<Key>> {
        let sql =
            "SELECT key FROM states WHERE whole AND rank <= ?2 AND (?1 IS NULL OR tenant = ?1)
                   ORDER BY rank, score LIMIT 64 OFFSET ?3";
        self.read(|db| all(db, sql, (tenant, up_to as i64, skip), first))
    }

    /// States unused since `since`. An automatic turn lasts while its conversation is in use.
    pub fn idle(&self, since: Timestamp, up_to: Rank, skip: u32) -> Result<Vec<Key>> {
        // A score is at most a day ahead of the last use, which spares a scan of the young.
        let sql = "SELECT key FROM states WHERE whole AND rank IN (0, 1, 2, 3, 4) AND rank <= ?2
                   AND score < ?1 + 86400000000 AND used < ?1 AND (
                       rank < 2 OR NOT EXISTS (
                           SELECT 1 FROM ledgers WHERE ledgers.key = owner AND updated >= ?1))
                   ORDER BY rank, score LIMIT 64 OFFSET ?3";
        self.read(|db| all(db, sql, (since.0, up_to as i64, skip), first))
    }

    pub fn owned_by(&self, conversation: Key) -> Result<Vec<Key>> {
        self.read(|db| all(db, "SELECT key FROM states WHERE owner = ?", [conversation], first))
    }

    /// The latest heads, newest first.
    pub fn latest_heads(&self, limit: u32) -> Result<Vec<StateRow>> {
        let sql = "SELECT * FROM states WHERE heads > 0 AND whole ORDER BY rowid DESC LIMIT ?";
        self.read(|db| all(db, sql, [limit], StateRow::parse))
    }

    /// The ledgers in which something has expired.
    pub fn due(&self, now: Timestamp) -> Result<Vec<Key>> {
        let sql = "SELECT key FROM ledgers WHERE due <= ? ORDER BY due LIMIT 256";
        self.read(|db| all(db, sql, [now.0], first))
    }

    /// Key, position and sealed ledger of a tenant's conversations, in order.
    pub fn listing(
        &self,
        tenant: Key,
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(Key, Vec<u8>, Vec<u8>)>> {
        let sql = "SELECT key, position, copy FROM ledgers
                   WHERE tenant = ? AND position > ? ORDER BY position LIMIT ?";
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        self.read(|db| all(db, sql, (tenant, after, limit), |row| row.try_into()))
    }

    /// Key and sealed ledger of the conversations that were forked from one.
    pub fn forks(&self, origin: Key) -> Result<Vec<(Key, Vec<u8>)>> {
        let sql = "SELECT key, copy FROM ledgers WHERE origin = ? ORDER BY position";
        self.read(|db| all(db, sql, [origin], |row| row.try_into()))
    }

    /// The tenant and the sealed copy of a ledger that the index knows.
    pub fn ledger(&self, key: Key) -> Result<Option<(Key, Vec<u8>)>> {
        let sql = "SELECT tenant, copy FROM ledgers WHERE key = ?";
        self.read(|db| one(db, sql, [key], |row| row.try_into()))
    }

    pub fn has_newer_files(&self) -> Result<bool> {
        self.read(|db| db.prepare_cached("SELECT 1 FROM newer")?.exists([]))
    }
}
