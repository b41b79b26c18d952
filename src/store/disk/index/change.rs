//! Writes to the index. Counts are changed by the difference between a row's old links and its
//! new ones, so applying the same ledger twice changes nothing.

use std::collections::HashMap;

use rusqlite::{Connection, params};

use super::counts::Counts;
use super::lists::List;
use super::rows::{self, LedgerRow, StateRow, Totals, pack_links};
use super::sql::{Sql, first, one, pack_keys, run};
use crate::domain::Timestamp;
use crate::store::format::{Key, Link};
use crate::store::policy::eviction::{Guarantee, Names, Rank, score};
use crate::store::state::Life;

pub struct Change<'a> {
    db: &'a Connection,
    counts: Counts,
}

impl<'a> Change<'a> {
    pub(super) fn new(db: &'a Connection) -> Self {
        Self { db, counts: Counts::default() }
    }

    /// Records a file's size on disk. Zero forgets the file.
    pub fn set_bytes(&mut self, tenant: Key, key: Key, bytes: u64) {
        self.counts.set_bytes(tenant, key, bytes);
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
        self.counts.learn(std::mem::take(&mut new.groups));
        let old = self.state(new.key)?;
        if let Some(old) = &old {
            if old.is_whole() {
                return self.touch(new.key, new.used);
            }
            (new.names, new.children) = (old.names, old.children);
            new.owner = new.owner.or(old.owner);
        }
        if let Some(parent) = new.parent.filter(|_| new.is_whole()) {
            self.amend(parent, |row| row.children += 1)?;
        }
        self.replace_state(old.as_ref(), Some(&new))
    }

    fn amend(&mut self, state: Key, change: impl FnOnce(&mut StateRow)) -> Sql<()> {
        let Some(old) = self.state(state)? else { return Ok(()) };
        let mut new = old.clone();
        change(&mut new);
        self.replace_state(Some(&old), Some(&new))
    }

    pub fn replace_state(&mut self, old: Option<&StateRow>, new: Option<&StateRow>) -> Sql<()> {
        let Some(key) = old.or(new).map(|row| row.key) else { return Ok(()) };
        for (row, sign) in [(old, -1), (new, 1)] {
            let Some(row) = row else { continue };
            for list in [&row.texts, &row.pieces] {
                self.counts.refer(row.tenant, list, sign, sign * i64::from(row.names.kept > 0));
            }
        }
        let [before, after] = [old, new].map(|row| row.map_or(&[][..], |row| &row.prefixes));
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
             ON CONFLICT (key) DO UPDATE SET masked_id = ?3, owner = ?4, parent = ?5, children = ?6, used = ?7, life = ?8, kept = ?9, listed = ?10, heads = ?11, rank = ?12,
                 score = ?13, texts = ?14, pieces = ?15, prefixes = ?16",
            params![
                key,
                new.tenant,
                new.masked_id,
                new.owner,
                new.parent,
                new.children, new.used.0, new.life as u8,
                new.names.kept,
                new.names.listed,
                new.names.heads,
                new.rank() as i64, new.is_evictable().then(|| score(new.used, new.rank(), new.children)), new.texts.pack(), new.pieces.pack(),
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

    /// Takes a state's pieces from it, and gives the bytes that this made garbage. A head's text
    /// stays, and its record too unless it `is_cold`. On a disk that has the only copy, so does an earlier turn's until its record goes.
    pub fn evict(&mut self, old: &StateRow, guarantee: Guarantee, is_cold: bool) -> Sql<i64> {
        let text =
            |life| StateRow { life, pieces: List::default(), prefixes: Vec::new(), ..old.clone() };
        let left = match old.names {
            Names { heads: 1.., listed: 1.., .. } if is_cold && guarantee.keeps_saves() => {
                text(Life::Evicted)
            }
            Names { heads: 1.., .. } => text(Life::TextOnly),
            _ if guarantee.keeps_saves() => text(Life::Evicted),
            names => StateRow { names, ..StateRow::absent(old.tenant, old.key) },
        };
        if let Some(owner) = left.owner.filter(|_| left.life == Life::Evicted && old.names.any()) {
            self.set_due(owner, Some(Timestamp(0)))?;
        }
        self.replace_state(Some(old), Some(&left).filter(|_| old.names.any()))?;
        self.counts.settle(self.db)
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
        let mut weigh =
            |change: &mut Self, sign, (bytes, snapshots, listed), of: &[(Key, Link)]| {
                of.iter().for_each(|&link| *links.entry(link).or_default() += sign);
                let (bytes, snapshots, conversations) =
                    (sign * bytes, sign * snapshots, sign * listed);
                change.counts.add_totals(
                    tenant,
                    Totals { bytes, kept: bytes, garbage: 0, snapshots, conversations },
                );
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
                "INSERT INTO ledgers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    key,
                    tenant,
                    position,
                    new.origin,
                    new.response,
                    new.has_saves,
                    new.ahead,
                    updated,
                    due,
                    bytes,
                    snapshots,
                    copy,
                    packed,
                ),
            )?;
        }

        let changed = links.extract_if(|(_, link), _| *link == Link::Page);
        for ((page, _), sign) in changed.filter(|(_, sign)| *sign != 0).collect::<Vec<_>>() {
            self.counts.refer(tenant, &List { depth: 0, keys: vec![page] }, sign, sign);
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
            if new.life == Life::Evicted && new.rank() > Rank::Listed {
                new.life = Life::TextOnly;
            }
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

    pub(super) fn finish(self) -> Sql<()> {
        self.counts.finish(self.db)
    }
}
