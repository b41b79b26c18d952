//! One transaction's changes to the counts of references, and to the totals that follow from them.
//! They are gathered first, so that those which cancel cost nothing.

use std::collections::{BTreeMap, HashMap};

use rusqlite::Connection;

use super::lists::List;
use super::rows::Totals;
use super::sql::{Sql, one, run};
use crate::domain::OwnerKind;
use crate::store::format::Key;

#[derive(Default)]
pub struct Counts {
    /// By depth, so that a group is settled before its members.
    changes: BTreeMap<(u8, Key), Delta>,
    new_groups: HashMap<Key, List>,
    totals: HashMap<Key, Totals>,
    /// States and their size, by tenant and kind of owner.
    holdings: HashMap<(Key, OwnerKind), (i64, i64)>,
}

struct Delta {
    tenant: Key,
    bytes: Option<i64>,
    refs: i64,
    kept: i64,
}

impl Delta {
    /// A count below zero means that the index is damaged.
    fn onto(&self, refs: i64, kept: i64) -> Sql<(i64, i64)> {
        match (refs + self.refs, kept + self.kept) {
            counts @ (0.., 0..) => Ok(counts),
            (refs, kept) => Err(rusqlite::Error::IntegralValueOutOfRange(0, refs.min(kept))),
        }
    }
}

fn weigh(bytes: i64, refs: i64, kept: i64) -> Totals {
    let part = |counts: bool| if counts { bytes } else { 0 };
    Totals { bytes, kept: part(kept > 0), garbage: part(refs == 0), ..Totals::default() }
}

impl Counts {
    fn delta(&mut self, tenant: Key, depth: u8, key: Key) -> &mut Delta {
        self.changes.entry((depth, key)).or_insert(Delta { tenant, bytes: None, refs: 0, kept: 0 })
    }

    pub fn set_bytes(&mut self, tenant: Key, key: Key, bytes: u64) {
        self.delta(tenant, 0, key).bytes = Some(bytes as i64);
    }

    pub fn learn(&mut self, groups: Vec<(Key, List)>) {
        self.new_groups.extend(groups);
    }

    pub fn refer(&mut self, tenant: Key, list: &List, refs: i64, kept: i64) {
        for &key in &list.keys {
            let delta = self.delta(tenant, list.depth, key);
            delta.refs += refs;
            delta.kept += kept;
        }
    }

    pub fn add_totals(&mut self, tenant: Key, change: Totals) {
        let totals = self.totals.entry(tenant).or_default();
        *totals = totals.plus(change);
    }

    pub fn hold(&mut self, tenant: Key, kind: OwnerKind, states: i64, size: i64) {
        let holding = self.holdings.entry((tenant, kind)).or_default();
        holding.0 += states;
        holding.1 += size;
    }

    /// Applies the changes so far, and gives the bytes that they made garbage.
    pub fn settle(&mut self, db: &Connection) -> Sql<i64> {
        let mut garbage = 0;
        while let Some(((depth, key), by)) = self.changes.pop_last() {
            match (depth, by.bytes, by.refs, by.kept) {
                (_, None, 0, 0) => {}
                (0, ..) => garbage += self.settle_object(db, key, by)?,
                _ => self.settle_group(db, key, by)?,
            }
        }
        Ok(garbage)
    }

    fn settle_group(&mut self, db: &Connection, key: Key, by: Delta) -> Sql<()> {
        let sql = "SELECT members, refs, kept FROM groups WHERE key = ?";
        let old: Option<(List, i64, i64)> = one(db, sql, [key], |row| row.try_into())?;
        let old = old.or_else(|| Some((self.new_groups.get(&key)?.clone(), 0, 0)));
        let (members, old_refs, old_kept) = old.ok_or(rusqlite::Error::QueryReturnedNoRows)?;
        let (refs, kept) = by.onto(old_refs, old_kept)?;
        self.refer(
            by.tenant,
            &members,
            refs.signum() - old_refs.signum(),
            kept.signum() - old_kept.signum(),
        );
        if refs == 0 {
            return run(db, "DELETE FROM groups WHERE key = ?", [key]);
        }
        let sql = "INSERT INTO groups VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET refs = ?3, kept = ?4";
        run(db, sql, (key, members.pack(), refs, kept))
    }

    fn settle_object(&mut self, db: &Connection, key: Key, by: Delta) -> Sql<i64> {
        let sql = "SELECT bytes, refs, kept FROM objects WHERE key = ?";
        let old: Option<(i64, i64, i64)> = one(db, sql, [key], |row| row.try_into())?;
        let (old_bytes, old_refs, old_kept) = old.unwrap_or_default();
        let (bytes, (refs, kept)) = (by.bytes.unwrap_or(old_bytes), by.onto(old_refs, old_kept)?);
        if bytes == 0 && refs == 0 {
            run(db, "DELETE FROM objects WHERE key = ?", [key])?;
            run(db, "DELETE FROM damaged WHERE key = ?", [key])?;
        } else {
            let sql = "INSERT INTO objects VALUES (?1, ?2, ?3, ?4, ?5)
                ON CONFLICT DO UPDATE SET bytes = ?3, refs = ?4, kept = ?5";
            run(db, sql, (key, by.tenant, bytes, refs, kept))?;
        }
        let change = weigh(bytes, refs, kept).plus(weigh(-old_bytes, old_refs, old_kept));
        self.add_totals(by.tenant, change);
        Ok(change.garbage)
    }

    pub fn finish(mut self, db: &Connection) -> Sql<()> {
        self.settle(db)?;
        let sql = "INSERT INTO holdings VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT DO UPDATE SET states = states + ?3, size = size + ?4";
        for (&(tenant, kind), &(states, size)) in self.holdings.iter().filter(|it| *it.1 != (0, 0))
        {
            run(db, sql, (tenant, kind as u8, states, size))?;
        }
        let sql = "INSERT INTO totals VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE SET
            bytes = bytes + ?2, kept = kept + ?3, garbage = garbage + ?4,
            snapshots = snapshots + ?5, conversations = conversations + ?6";
        self.totals.iter().try_for_each(|(tenant, by)| {
            run(db, sql, (tenant, by.bytes, by.kept, by.garbage, by.snapshots, by.conversations))
        })
    }
}
