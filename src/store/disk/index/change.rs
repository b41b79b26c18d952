//! Writes to the index. Counts are changed by the difference between a row's old links and its
//! new ones, so applying the same ledger twice changes nothing.

use std::collections::HashMap;

use rusqlite::{Connection, params};

use super::counts::Counts;
use super::lists::List;
use super::rows::{self, LedgerRow, Presence, StateRow, Totals, pack_links};
use super::sql::{Sql, first, one, pack_keys, run};
use crate::domain::{OwnerKind, Timestamp};
use crate::store::eviction::{Guarantee, Names, score};
use crate::store::format::{Key, Link};

pub struct Change<'a> {
    db: &'a Connection,
    guarantee: Guarantee,
    counts: Counts,
}

impl<'a> Change<'a> {
    pub(super) fn new(db: &'a Connection, guarantee: Guarantee) -> Self {
        Self { db, guarantee, counts: Counts::default() }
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
                if let Some(end) =
                    old.lacking_end.filter(|_| new.is_whole() && new.lacking_end.is_none())
                {
                    self.attach(new.key, vec![end])?;
                }
                return self.touch(new.key, new.used);
            }
            new.names = old.names;
            new.children = old.children;
        }
        if let Some(parent) = new.parent.filter(|_| new.is_whole()) {
            self.amend(parent, |row| row.children += 1)?;
        }
        self.replace_state(old.as_ref(), Some(&new))
    }

    /// Adds spare checkpoints to the pieces of a state, if that is whole.
    pub fn attach(&mut self, state: Key, mut spares: Vec<Key>) -> Sql<()> {
        let Some(old) = self.state(state)?.filter(StateRow::is_whole) else { return Ok(()) };
        let mut pieces = old.pieces.files(self.db)?;
        spares.retain(|key| !pieces.contains(key));
        let lacking_end = old.lacking_end.filter(|end| !spares.contains(end));
        pieces.extend(spares);
        let mut groups = Vec::new();
        let new = StateRow { pieces: List::of(pieces, &mut groups), lacking_end, ..old.clone() };
        self.counts.learn(groups);
        self.replace_state(Some(&old), Some(&new))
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
            let Self { counts, .. } = self;
            counts.refer(row.tenant, &row.texts, sign, sign * i64::from(row.names.any()));
            counts.refer(row.tenant, &row.pieces, sign, sign * i64::from(row.names.saves > 0));
            if let Some(kind) = row.holder() {
                counts.hold(row.tenant, kind, sign, sign * row.size);
            }
        }
        let [before, after] = [old, new].map(|row| row.map_or(&[][..], |row| &row.prefixes));
        if before != after {
            let sql = "DELETE FROM prefixes
                       WHERE prefix = ? AND state = (SELECT rowid FROM states WHERE key = ?)";
            before.iter().try_for_each(|prefix| run(self.db, sql, (prefix, key)))?;
        }
        let Some(new) = new else { return run(self.db, "DELETE FROM states WHERE key = ?", [key]) };
        let score =
            new.is_evictable(self.guarantee).then(|| score(new.used, new.rank(), new.children));
        // An update keeps the rowid, which the prefixes refer to.
        let sql = "INSERT INTO states VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13,
                ?14, ?15, ?16, ?17, ?18, ?19, ?20)
            ON CONFLICT (key) DO UPDATE SET masked_id = ?3, owner = ?4, owner_kind = ?5, parent = ?6,
                children = ?7, created = ?8, used = ?9, presence = ?10, size = ?11, saves = ?12,
                turns = ?13, lines = ?14, rank = ?15, score = ?16, texts = ?17, pieces = ?18,
                prefixes = ?19, lacking_end = ?20";
        let values = params![
            key,
            new.tenant,
            new.masked_id,
            new.owner.map(|(key, _)| key),
            new.owner.map(|(_, kind)| kind as u8),
            new.parent,
            new.children,
            new.created.0,
            new.used.0,
            new.presence as u8,
            new.size,
            new.names.saves,
            new.names.turns,
            new.names.lines,
            new.rank() as i64,
            score,
            new.texts.pack(),
            new.pieces.pack(),
            pack_keys(&new.prefixes),
            new.lacking_end,
        ];
        run(self.db, sql, values)?;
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

    /// Takes a state's pieces from it, and its text unless that must stay. Gives the bytes that
    /// this made garbage.
    pub fn evict(&mut self, old: &StateRow) -> Sql<i64> {
        let left = if self.guarantee.keeps_text(old.names) {
            let (size, pieces, prefixes, lacking_end) = Default::default();
            let presence = Presence::Text;
            StateRow { presence, size, pieces, prefixes, lacking_end, ..old.clone() }
        } else {
            StateRow { names: old.names, ..StateRow::absent(old.tenant, old.key) }
        };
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
                   RETURNING bytes, snapshots, position IS NOT NULL, links,
                             iif(response IS NULL, NULL, origin)";
        type Former = (i64, i64, i64, Vec<u8>, Option<Key>);
        let old: Option<Former> = one(self.db, sql, [key], |row| row.try_into())?;
        // A response's conversation or session cannot find it again once its ledger is gone.
        let heir = old.as_ref().and_then(|(.., origin)| *origin).unwrap_or(key);
        if let Some((bytes, snapshots, listed, packed, _)) = old {
            weigh(self, -1, (bytes, snapshots, listed), &rows::unpack_links(&packed));
        }
        if let Some(new) = new {
            let (bytes, snapshots) = (new.bytes as i64, new.snapshots as i64);
            weigh(self, 1, (bytes, snapshots, i64::from(new.position.is_some())), &new.links);
            let (updated, due) = (new.updated.0, new.due.map(|due| due.0));
            let (position, copy, packed) = (&new.position, &new.copy, pack_links(&new.links));
            run(
                self.db,
                "INSERT INTO ledgers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    key,
                    tenant,
                    position,
                    new.origin.map(|(key, _)| key),
                    new.origin.map(|(_, kind)| kind),
                    new.response,
                    new.has_names,
                    new.is_ahead,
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
        self.rename_states(tenant, heir, links)
    }

    /// Those that lose their last name belong to `heir`.
    fn rename_states(
        &mut self,
        tenant: Key,
        heir: Key,
        links: HashMap<(Key, Link), i64>,
    ) -> Sql<Vec<Key>> {
        let mut changes: HashMap<Key, Names> = HashMap::new();
        for ((state, link), by) in links.into_iter().filter(|(_, by)| *by != 0) {
            let names = changes.entry(state).or_default();
            match link {
                Link::Saved => names.saves += by,
                Link::Turn => names.turns += by,
                Link::Line | Link::Page => names.lines += by,
            }
        }
        let mut unnamed = Vec::new();
        for (state, by) in changes {
            let old = self.state(state)?;
            let mut new = old.clone().unwrap_or_else(|| StateRow::absent(tenant, state));
            new.names.saves += by.saves;
            new.names.turns += by.turns;
            new.names.lines += by.lines;
            if !new.names.any() {
                // Whoever made it, the delete that took its last name must find it, even after a crash.
                new.owner = Some((heir, new.owner.map_or(OwnerKind::Request, |(_, kind)| kind)));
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
