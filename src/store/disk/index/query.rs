//! Questions to the index. Each costs in proportion to its answer, not to the store.

use std::collections::{HashMap, HashSet};

use super::Index;
use super::rows::{self, StateRow};
use super::sql::{all, first, one};
use crate::domain::{Holding, OwnerKind, Result, Timestamp};
use crate::store::eviction::Rank;
use crate::store::format::Key;

/// A conversation's key, position and sealed ledger.
type Listed = (Key, Vec<u8>, Vec<u8>);

impl Index {
    pub fn state(&self, key: Key) -> Result<Option<StateRow>> {
        self.read(|db| rows::state(db, key))
    }

    /// A state's row, and the files of its text and of its pieces.
    pub fn files(&self, key: Key) -> Result<Option<(StateRow, [Vec<Key>; 2])>> {
        self.read(|db| {
            let Some(row) = rows::state(db, key)? else { return Ok(None) };
            let files = [row.texts.files(db)?, row.pieces.files(db)?];
            Ok(Some((row, files)))
        })
    }

    /// Whether a conversation's head or one of its branches is at a state. A stored response's own
    /// head does not count, since that never moves on.
    pub fn is_at_a_line(&self, state: Key) -> Result<bool> {
        let sql = "SELECT 1 FROM states
                   WHERE key = ?1 AND lines > (SELECT count(*) FROM ledgers WHERE response = ?1)";
        self.read(|db| db.prepare_cached(sql)?.exists([state]))
    }

    /// The tenant of a file that something refers to.
    pub fn user_of(&self, key: Key) -> Result<Option<Key>> {
        self.read(|db| {
            one(db, "SELECT tenant FROM objects WHERE key = ? AND refs > 0", [key], first)
        })
    }

    /// Those of `keys` that have no sound file.
    pub fn missing(&self, keys: impl IntoIterator<Item = Key>) -> Result<HashSet<Key>> {
        let sql = "SELECT 1 FROM objects WHERE key = ?1 AND bytes > 0
                   AND NOT EXISTS (SELECT 1 FROM damaged WHERE key = ?1)";
        self.without_a_row(sql, keys)
    }

    /// Those of `keys` that have no file, sound or damaged.
    pub fn unwritten(&self, keys: impl IntoIterator<Item = Key>) -> Result<HashSet<Key>> {
        self.without_a_row("SELECT 1 FROM objects WHERE key = ? AND bytes > 0", keys)
    }

    /// What a file takes on disk, if the index knows it.
    pub fn bytes(&self, key: Key) -> Result<Option<u64>> {
        let sql = "SELECT bytes FROM objects WHERE key = ? AND bytes > 0";
        self.read(|db| Ok(one::<i64>(db, sql, [key], first)?.map(|bytes| bytes as u64)))
    }

    /// Those of these pages whose links the index does not have.
    pub fn unknown_pages(&self, keys: impl IntoIterator<Item = Key>) -> Result<HashSet<Key>> {
        self.without_a_row("SELECT 1 FROM pages WHERE key = ?", keys)
    }

    fn without_a_row(
        &self,
        sql: &str,
        keys: impl IntoIterator<Item = Key>,
    ) -> Result<HashSet<Key>> {
        self.read(|db| {
            let mut present = db.prepare_cached(sql)?;
            let mut absent = HashSet::new();
            for key in keys {
                if !present.exists([key])? {
                    absent.insert(key);
                }
            }
            Ok(absent)
        })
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
                    for key in [row.texts.files(db)?, row.pieces.files(db)?].concat() {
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

    /// The states to evict first, of any rank up to one.
    pub fn victims(&self, tenant: Option<Key>, up_to: Rank, skip: u32) -> Result<Vec<Key>> {
        // Rank by rank, so that saves, which may be the oldest of all, are not scanned.
        let sql = "SELECT score, key FROM states WHERE score IS NOT NULL AND rank = ?2
            AND (?1 IS NULL OR tenant = ?1) ORDER BY score LIMIT ?3 + 64";
        let mut found: Vec<(i64, Key)> = Vec::new();
        for rank in 0..=up_to as i64 {
            found.append(
                &mut self.read(|db| all(db, sql, (tenant, rank, skip), |row| row.try_into()))?,
            );
        }
        found.sort_by_key(|(score, _)| *score);
        Ok(found.into_iter().skip(skip as usize).take(64).map(|(_, key)| key).collect())
    }

    /// States unused since `since`. A turn's pieces last while its conversation is in use.
    pub fn idle(&self, since: Timestamp, up_to: Rank, skip: u32) -> Result<Vec<Key>> {
        // A score is never after the last use, which spares a scan of the young.
        let sql = "SELECT key FROM states WHERE rank IN (0, 1, 2, 3) AND rank <= ?2
                   AND score < ?1 AND used < ?1 AND (
                       rank = 0 OR NOT EXISTS (
                           SELECT 1 FROM ledgers WHERE ledgers.key = owner AND updated >= ?1))
                   ORDER BY rank, score LIMIT 64 OFFSET ?3";
        self.read(|db| all(db, sql, (since.0, up_to as i64, skip), first))
    }

    /// An owner's states that have no name, and were made by then.
    pub fn cached_by(&self, owner: Key, until: Timestamp) -> Result<Vec<Key>> {
        let sql = "SELECT key FROM states WHERE owner = ? AND rank = 0 AND created <= ?";
        self.read(|db| all(db, sql, (owner, until.0), first))
    }

    /// The same of all a tenant's owners but its conversations.
    pub fn outside_conversations(&self, tenant: Key, until: Timestamp) -> Result<Vec<Key>> {
        let sql = "SELECT key FROM states
            WHERE score IS NOT NULL AND rank = 0 AND tenant = ? AND owner_kind != ? AND created <= ?";
        self.read(|db| all(db, sql, (tenant, OwnerKind::Conversation as u8, until.0), first))
    }

    /// The receipts of a tenant's sessions and anonymous requests.
    pub fn receipts_outside_conversations(&self, tenant: Key) -> Result<Vec<Key>> {
        let sql = "SELECT key FROM ledgers WHERE origin IS NOT NULL AND tenant = ?
            AND origin_kind IN (?, ?) AND position IS NULL AND response IS NULL";
        let kinds = [OwnerKind::Session, OwnerKind::Request].map(|kind| kind as u8);
        self.read(|db| all(db, sql, (tenant, kinds[0], kinds[1]), first))
    }

    pub fn holdings(&self, tenant: Key) -> Result<HashMap<OwnerKind, Holding>> {
        let sql = "SELECT owner_kind, states, size FROM holdings WHERE tenant = ?";
        let rows: Vec<(u8, i64, i64)> =
            self.read(|db| all(db, sql, [tenant], |row| row.try_into()))?;
        let holding = |(kind, states, size): (u8, i64, i64)| {
            Some((
                OwnerKind::from_repr(kind)?,
                Holding { states: states as u64, size_bytes: size as u64 },
            ))
        };
        Ok(rows.into_iter().filter_map(holding).collect())
    }

    /// The whole states of a tenant's sessions, or of one.
    pub fn of_sessions(&self, tenant: Key, owner: Option<Key>) -> Result<Vec<StateRow>> {
        let sql = "SELECT * FROM states INDEXED BY owners
            WHERE owner BETWEEN ?2 AND ?3 AND tenant = ?1 AND length(prefixes) > 0 AND owner_kind = ?4";
        let [first, last] = [0, 0xff].map(|byte| owner.unwrap_or(Key([byte; 16])));
        let values = (tenant, first, last, OwnerKind::Session as u8);
        self.read(|db| all(db, sql, values, StateRow::parse))
    }

    /// The latest heads that have their pieces, newest first.
    pub fn latest_heads(&self, limit: u32) -> Result<Vec<Key>> {
        let sql = "SELECT key FROM states WHERE lines > 0 AND score IS NOT NULL ORDER BY rowid DESC LIMIT ?";
        self.read(|db| all(db, sql, [limit], first))
    }

    /// The conversations that hold no save or branch, and have not changed since `since`.
    pub fn unsaved(&self, since: Timestamp) -> Result<Vec<Key>> {
        let sql =
            "SELECT key FROM ledgers WHERE position IS NOT NULL AND NOT has_names AND updated < ?
            ORDER BY updated LIMIT 256";
        self.read(|db| all(db, sql, [since.0], first))
    }

    /// The stored responses that nobody has used since `since`. Those that are a
    /// conversation's turn count only `with_turns`.
    pub fn idle_responses(&self, since: Timestamp, with_turns: bool) -> Result<Vec<Key>> {
        let sql = "SELECT ledgers.key FROM ledgers INDEXED BY responses_by_age
            JOIN states ON states.key = response
            WHERE response IS NOT NULL AND updated < ?1 AND used < ?1 AND (?2 OR owner_kind IS NOT ?3)
            LIMIT 256";
        self.read(|db| all(db, sql, (since.0, with_turns, OwnerKind::Conversation as u8), first))
    }

    /// The ledgers that are ahead of their source of truth.
    pub fn unsent(&self) -> Result<Vec<Key>> {
        self.read(|db| all(db, "SELECT key FROM ledgers INDEXED BY unsent WHERE ahead", [], first))
    }

    /// The stored responses and the receipts that go with an owner. Before version 3 only a
    /// response's state said whose it was.
    pub fn dependants(&self, conversation: Key) -> Result<Vec<Key>> {
        let sql =
            "SELECT ledgers.key FROM states JOIN ledgers ON response = states.key WHERE owner = ?1
            UNION SELECT key FROM ledgers WHERE origin = ?1 AND position IS NULL";
        self.read(|db| all(db, sql, [conversation], first))
    }

    pub fn ledger_keys(&self) -> Result<Vec<Key>> {
        self.read(|db| all(db, "SELECT key FROM ledgers", [], first))
    }

    /// The ledgers in which something has expired.
    pub fn due(&self, now: Timestamp) -> Result<Vec<Key>> {
        let sql = "SELECT key FROM ledgers WHERE due <= ? ORDER BY due LIMIT 256";
        self.read(|db| all(db, sql, [now.0], first))
    }

    /// A tenant's conversations, in order.
    pub fn listing(&self, tenant: Key, after: &[u8], limit: usize) -> Result<Vec<Listed>> {
        let sql = "SELECT key, position, copy FROM ledgers
                   WHERE tenant = ? AND position > ? ORDER BY position LIMIT ?";
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        self.read(|db| all(db, sql, (tenant, after, limit), |row| row.try_into()))
    }

    /// A tenant's conversations before a time and key, the latest first, each with its sealed ledger.
    pub fn latest(
        &self,
        tenant: Key,
        (updated, key): (Timestamp, Key),
        limit: usize,
    ) -> Result<Vec<(Key, Timestamp, Vec<u8>)>> {
        let sql = "SELECT key, updated, copy FROM ledgers
                   WHERE tenant = ? AND position IS NOT NULL AND (updated, key) < (?, ?)
                   ORDER BY updated DESC, key DESC LIMIT ?";
        let limit = i64::try_from(limit).unwrap_or(i64::MAX);
        let read = |row: &rusqlite::Row| Ok((row.get(0)?, Timestamp(row.get(1)?), row.get(2)?));
        self.read(|db| all(db, sql, (tenant, updated.0, key, limit), read))
    }

    /// The conversations that were forked from one.
    pub fn forks(&self, origin: Key) -> Result<Vec<Key>> {
        let sql =
            "SELECT key FROM ledgers WHERE origin = ? AND position IS NOT NULL ORDER BY position";
        self.read(|db| all(db, sql, [origin], first))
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
