//! Writes to the index. Counts are changed by the difference between a row's old links and its
//! new ones, so applying the same ledger twice changes nothing.

use std::collections::HashMap;

use rusqlite::{Connection, params};

use super::rows::{self, LedgerRow, Sql, StateRow, Totals, first, one, pack_keys, pack_links, run};
use crate::domain::Timestamp;
use crate::store::format::{Key, Link};
use crate::store::policy::eviction::{Guarantee, Names, score};
use crate::store::state::Life;

pub struct Change<'a> {
    db: &'a Connection,
    objects: HashMap<Key, ObjectChange>,
    totals: HashMap<Key, Totals>,
}

struct ObjectChange {
    tenant: Key,
    bytes: Option<i64>,
    refs: i64,
    kept: i64,
}

fn weigh(bytes: i64, refs: i64, kept: i64) -> Totals {
    let part = |counts: bool| if counts { bytes } else { 0 };
    Totals { bytes, kept: part(kept > 0), garbage: part(refs == 0), ..Totals::default() }
}

impl<'a> Change<'a> {
    pub(super) fn new(db: &'a Connection) -> Self {
        Self { db, objects: HashMap::new(), totals: HashMap::new() }
    }

    fn object(&mut self, tenant: Key, key: Key) -> &mut ObjectChange {
        self.objects.entry(key).or_insert(ObjectChange { tenant, bytes: None, refs: 0, kept: 0 })
    }

    fn count(&mut self, tenant: Key, change: Totals) {
        let totals = self.totals.entry(tenant).or_default();
        *totals = totals.plus(change);
    }

    /// Records a file's size on disk. Zero forgets the file.
    pub fn set_bytes(&mut self, tenant: Key, key: Key, bytes: u64) {
        self.object(tenant, key).bytes = Some(bytes as i64);
    }

    pub fn set_damaged(&mut self, key: Key, damaged: bool) -> Sql<()> {
        let sql = match damaged {
            true => "INSERT OR IGNORE INTO damaged VALUES (?)",
            false => "DELETE FROM damaged WHERE key = ?",
        };
        run(self.db, sql, [key])
    }

    pub fn set_newer(&mut self, key: Key) -> Sql<()> {
        run(self.db, "INSERT OR IGNORE INTO newer VALUES (?)", [key])
    }

    /// Forgets an object if nothing refers to it, and gives its tenant and size.
    pub fn forget_garbage(&mut self, key: Key) -> Sql<Option<(Key, u64)>> {
        let sql = "SELECT tenant, bytes FROM objects WHERE key = ? AND refs = 0";
        let found: Option<(Key, i64)> = one(self.db, sql, [key], |row| row.try_into())?;
        Ok(found.map(|(tenant, bytes)| {
            self.set_bytes(tenant, key, 0);
            (tenant, bytes as u64)
        }))
    }

    pub fn state(&self, key: Key) -> Sql<Option<StateRow>> {
        rows::state(self.db, key)
    }

    /// Adds a state, or gives a text-only one its pieces. Its names stay as they are.
    pub fn add_state(&mut self, mut new: StateRow) -> Sql<()> {
        let old = self.state(new.key)?;
        if let Some(old) = &old {
            new.names = old.names;
            new.life = if old.is_whole() { old.life } else { new.life };
            new.owner = new.owner.or(old.owner);
        }
        self.replace_state(old.as_ref(), Some(&new))
    }

    pub fn replace_state(&mut self, old: Option<&StateRow>, new: Option<&StateRow>) -> Sql<()> {
        let Some(key) = old.or(new).map(|row| row.key) else { return Ok(()) };
        for (row, sign) in [(old, -1), (new, 1)] {
            let Some(row) = row else { continue };
            for object in row.objects() {
                let change = self.object(row.tenant, object);
                change.refs += sign;
                change.kept += sign * i64::from(row.names.kept > 0);
            }
        }
        let findable = |row: Option<&StateRow>| {
            row.filter(|row| row.is_whole()).map_or(Vec::new(), |row| row.prefixes.clone())
        };
        let (before, after) = (findable(old), findable(new));
        if before != after {
            let sql = "DELETE FROM prefixes
                       WHERE prefix = ? AND state = (SELECT rowid FROM states WHERE key = ?)";
            before.iter().try_for_each(|prefix| run(self.db, sql, (prefix, key)))?;
        }
        let Some(new) = new else { return run(self.db, "DELETE FROM states WHERE key = ?", [key]) };
        run(
            self.db,
            "INSERT INTO states VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14,
                                        ?15, ?16)
             ON CONFLICT (key) DO UPDATE SET masked_id = ?3, owner = ?4, parent = ?5, tokens = ?6,
                 used = ?7, whole = ?8, kept = ?9, listed = ?10, heads = ?11, rank = ?12,
                 score = ?13, texts = ?14, pieces = ?15, prefixes = ?16",
            params![
                key,
                new.tenant,
                new.masked_id,
                new.owner,
                new.parent,
                new.tokens,
                new.used.0,
                new.is_whole(),
                new.names.kept,
                new.names.listed,
                new.names.heads,
                new.names.rank(new.owner.is_some()) as i64,
                score(new.used, new.tokens),
                pack_keys(&new.texts),
                pack_keys(&new.pieces),
                pack_keys(&new.prefixes),
            ],
        )?;
        if before != after {
            let sql = "INSERT OR IGNORE INTO prefixes SELECT ?, rowid FROM states WHERE key = ?";
            after.iter().try_for_each(|prefix| run(self.db, sql, (prefix, key)))?;
        }
        Ok(())
    }

    pub fn touch(&mut self, key: Key, used: Timestamp) -> Sql<()> {
        let sql =
            "UPDATE states SET score = score + ?2 - used, used = ?2 WHERE key = ?1 AND used < ?2";
        run(self.db, sql, (key, used.0))
    }

    /// Takes a state's pieces from it. A head's text stays, and so does that of any named state on
    /// a disk that has the only copy.
    pub fn evict(&mut self, old: &StateRow, guarantee: Guarantee) -> Sql<()> {
        let left = if old.names.heads > 0 || guarantee.keeps_saves() {
            StateRow { life: Life::TextOnly, ..old.clone() }
        } else {
            StateRow { names: old.names, ..StateRow::absent(old.tenant, old.key) }
        };
        if let Some(owner) = left.owner.filter(|_| old.names.listed > 0) {
            self.set_due(owner, Some(Timestamp(0)))?;
        }
        self.replace_state(Some(old), Some(&left).filter(|_| old.names.any()))
    }

    pub fn set_due(&mut self, ledger: Key, due: Option<Timestamp>) -> Sql<()> {
        run(self.db, "UPDATE ledgers SET due = ? WHERE key = ?", (due.map(|due| due.0), ledger))
    }

    /// Records a ledger, or its removal, and gives the states that lost their last name. `pages`
    /// has the links of each page that the index does not know yet.
    pub fn set_ledger(
        &mut self,
        (tenant, key): (Key, Key),
        new: Option<&LedgerRow>,
        pages: &HashMap<Key, Vec<(Key, Link)>>,
    ) -> Sql<Vec<Key>> {
        let mut links: HashMap<(Key, Link), i64> = HashMap::new();
        let mut weigh = |change: &mut Self,
                         sign,
                         (bytes, snapshots, listed),
                         of: &[(Key, Link)]| {
            of.iter().for_each(|&link| *links.entry(link).or_default() += sign);
            let (bytes, snapshots, conversations) = (sign * bytes, sign * snapshots, sign * listed);
            change
                .count(tenant, Totals { bytes, kept: bytes, garbage: 0, snapshots, conversations });
        };
        let sql = "DELETE FROM ledgers WHERE key = ?
                   RETURNING bytes, snapshots, position IS NOT NULL, links";
        let old: Option<(i64, i64, i64, Vec<u8>)> = one(self.db, sql, [key], |row| row.try_into())?;
        if let Some((bytes, snapshots, listed, packed)) = old {
            weigh(self, -1, (bytes, snapshots, listed), &rows::unpack_links(&packed));
        }
        if let Some(new) = new {
            let (bytes, snapshots) = (new.bytes as i64, new.snapshots as i64);
            weigh(self, 1, (bytes, snapshots, i64::from(new.position.is_some())), &new.links);
            let (updated, due) = (new.updated.0, new.due.map(|due| due.0));
            let (position, copy, packed) = (&new.position, &new.copy, pack_links(&new.links));
            run(
                self.db,
                "INSERT INTO ledgers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (key, tenant, position, new.origin, updated, due, bytes, snapshots, copy, packed),
            )?;
        }

        let changed = links.extract_if(|(_, link), _| *link == Link::Page);
        for ((page, _), sign) in changed.filter(|(_, sign)| *sign != 0).collect::<Vec<_>>() {
            let change = self.object(tenant, page);
            change.refs += sign;
            change.kept += sign;
            let inside = if sign > 0 {
                let inside = pages.get(&page).cloned().unwrap_or_default();
                let sql = "INSERT OR REPLACE INTO pages VALUES (?, ?)";
                run(self.db, sql, (page, pack_links(&inside)))?;
                inside
            } else {
                let sql = "DELETE FROM pages WHERE key = ? RETURNING links";
                rows::unpack_links(
                    &one::<Vec<u8>>(self.db, sql, [page], first)?.unwrap_or_default(),
                )
            };
            inside.into_iter().for_each(|link| *links.entry(link).or_default() += sign);
        }
        self.rename_states(tenant, key, links)
    }

    fn rename_states(
        &mut self,
        tenant: Key,
        ledger: Key,
        links: HashMap<(Key, Link), i64>,
    ) -> Sql<Vec<Key>> {
        let mut changes: HashMap<Key, Names> = HashMap::new();
        for ((state, link), by) in links.into_iter().filter(|(_, by)| *by != 0) {
            let names = changes.entry(state).or_default();
            match link {
                Link::Kept => names.kept += by,
                Link::Listed => names.listed += by,
                Link::Head | Link::Page => names.heads += by,
            }
        }
        let mut unnamed = Vec::new();
        for (state, by) in changes {
            let old = self.state(state)?;
            let mut new = old.clone().unwrap_or_else(|| StateRow::absent(tenant, state));
            new.names.kept += by.kept;
            new.names.listed += by.listed;
            new.names.heads += by.heads;
            if !new.names.any() {
                // It stays cached, and deleting this conversation must still find it.
                new.owner = Some(ledger).filter(|_| new.owner.is_none()).or(new.owner);
                unnamed.push(state);
            }
            self.replace_state(
                old.as_ref(),
                Some(&new).filter(|new| new.is_whole() || new.names.any()),
            )?;
        }
        Ok(unnamed)
    }

    /// Applies the changes to objects so far, and gives the bytes that they made garbage.
    pub fn apply_object_changes(&mut self) -> Sql<i64> {
        let mut garbage = 0;
        for (key, by) in std::mem::take(&mut self.objects) {
            if by.bytes.is_none() && by.refs == 0 && by.kept == 0 {
                continue;
            }
            let sql = "SELECT bytes, refs, kept FROM objects WHERE key = ?";
            let old: Option<(i64, i64, i64)> = one(self.db, sql, [key], |row| row.try_into())?;
            let (old_bytes, old_refs, old_kept) = old.unwrap_or_default();
            let (bytes, refs, kept) =
                (by.bytes.unwrap_or(old_bytes), old_refs + by.refs, old_kept + by.kept);
            if refs < 0 || kept < 0 {
                return Err(rusqlite::Error::IntegralValueOutOfRange(0, refs.min(kept)));
            }
            if bytes == 0 && refs == 0 {
                run(self.db, "DELETE FROM objects WHERE key = ?", [key])?;
                self.set_damaged(key, false)?;
            } else {
                let sql = "INSERT INTO objects VALUES (?1, ?2, ?3, ?4, ?5)
                           ON CONFLICT DO UPDATE SET bytes = ?3, refs = ?4, kept = ?5";
                run(self.db, sql, (key, by.tenant, bytes, refs, kept))?;
            }
            let change = weigh(bytes, refs, kept).plus(weigh(-old_bytes, old_refs, old_kept));
            garbage += change.garbage;
            self.count(by.tenant, change);
        }
        Ok(garbage)
    }

    pub(super) fn finish(mut self) -> Sql<()> {
        self.apply_object_changes()?;
        let sql = "INSERT INTO totals VALUES (?1, ?2, ?3, ?4, ?5, ?6)
                   ON CONFLICT DO UPDATE SET bytes = bytes + ?2, kept = kept + ?3,
                       garbage = garbage + ?4, snapshots = snapshots + ?5,
                       conversations = conversations + ?6";
        self.totals.iter().try_for_each(|(tenant, by)| {
            run(
                self.db,
                sql,
                (tenant, by.bytes, by.kept, by.garbage, by.snapshots, by.conversations),
            )
        })
    }
}
