//! The index's rows, and how they are packed.

use std::collections::HashMap;

use rusqlite::{Connection, Row};

use super::lists::List;
use super::sql::{Sql, all, one, unpack_keys};
use crate::domain::{State, Timestamp};
use crate::store::format::{Key, Link, Scope};
use crate::store::policy::eviction::{Names, Rank};
use crate::store::state::Life;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub bytes: i64,
    /// Bytes that no eviction can free.
    pub kept: i64,
    /// Bytes that nothing refers to.
    pub garbage: i64,
    pub snapshots: i64,
    pub conversations: i64,
}

impl Totals {
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            kept: self.kept + other.kept,
            garbage: self.garbage + other.garbage,
            snapshots: self.snapshots + other.snapshots,
            conversations: self.conversations + other.conversations,
        }
    }
}

pub(super) fn totals(db: &Connection) -> Sql<HashMap<Key, Totals>> {
    let sql = "SELECT tenant, bytes, kept, garbage, snapshots, conversations FROM totals";
    let rows = all(db, sql, [], |row| {
        let (tenant, bytes, kept, garbage, snapshots, conversations) = row.try_into()?;
        Ok((tenant, Totals { bytes, kept, garbage, snapshots, conversations }))
    })?;
    Ok(rows.into_iter().collect())
}

#[derive(Clone, Debug, PartialEq)]
pub struct StateRow {
    pub key: Key,
    pub tenant: Key,
    pub masked_id: [u8; 16],
    pub owner: Option<Key>,
    pub parent: Option<Key>,
    /// How many stored states have continued it.
    pub children: u32,
    pub used: Timestamp,
    /// `Stored`, `TextOnly`, `Evicted` or `Absent`.
    pub life: Life,
    pub names: Names,
    /// Its manifest and chunks.
    pub texts: List,
    /// Empty unless it is `Stored`, and so are its prefixes.
    pub pieces: List,
    pub prefixes: Vec<Key>,
    /// The groups of a new row's lists, which the index may lack.
    pub groups: Vec<(Key, List)>,
}

impl StateRow {
    /// With the keys of its `pieces` it is `Stored`, and otherwise `TextOnly`.
    pub fn of(
        scope: &Scope,
        state: &State,
        mut texts: Vec<Key>,
        pieces: Option<Vec<Key>>,
        used: Timestamp,
    ) -> Self {
        let (key, mut groups) = (scope.state(state.id), Vec::new());
        texts.push(key);
        let prefixes = state.keys.iter().filter(|_| pieces.is_some());
        Self {
            masked_id: scope.mask(key, state.id.0),
            owner: state.owner.as_ref().map(|owner| scope.conversation(owner)),
            parent: state.parent.map(|parent| scope.state(parent)),
            used,
            life: if pieces.is_some() { Life::Stored } else { Life::TextOnly },
            prefixes: prefixes.map(|&prefix| scope.prefix(prefix)).collect(),
            texts: List::of(texts, &mut groups),
            pieces: List::of(pieces.unwrap_or_default(), &mut groups),
            groups,
            ..Self::absent(scope.tenant, key)
        }
    }

    /// A state that is named, but whose manifest this disk cannot give.
    pub fn absent(tenant: Key, key: Key) -> Self {
        Self {
            key,
            tenant,
            masked_id: [0; 16],
            owner: None,
            parent: None,
            children: 0,
            used: Timestamp(0),
            life: Life::Absent,
            names: Names::default(),
            texts: List { depth: 0, keys: vec![key] },
            pieces: List::default(),
            groups: Vec::new(),
            prefixes: Vec::new(),
        }
    }

    pub fn is_whole(&self) -> bool {
        self.life == Life::Stored
    }

    pub fn rank(&self) -> Rank {
        self.names.rank(self.owner.is_some())
    }

    /// It has pieces to lose, or is text that only an automatic turn names.
    pub fn is_evictable(&self) -> bool {
        self.is_whole() || (self.life, self.rank()) == (Life::TextOnly, Rank::Listed)
    }

    pub(super) fn parse(row: &Row) -> Sql<Self> {
        let life: u8 = row.get(7)?;
        let lives = [Life::Stored, Life::TextOnly, Life::Evicted];
        Ok(Self {
            key: row.get(0)?,
            tenant: row.get(1)?,
            masked_id: row.get(2)?,
            owner: row.get(3)?,
            parent: row.get(4)?,
            children: row.get(5)?,
            used: Timestamp(row.get(6)?),
            life: lives.into_iter().find(|&it| it as u8 == life).unwrap_or(Life::Absent),
            names: Names { kept: row.get(8)?, listed: row.get(9)?, heads: row.get(10)? },
            texts: row.get(13)?,
            pieces: row.get(14)?,
            prefixes: unpack_keys(&row.get::<_, Vec<u8>>(15)?),
            groups: Vec::new(),
        })
    }
}

pub(super) fn state(db: &Connection, key: Key) -> Sql<Option<StateRow>> {
    one(db, "SELECT * FROM states WHERE key = ?", [key], StateRow::parse)
}

pub struct LedgerRow {
    pub position: Option<Vec<u8>>,
    pub origin: Option<Key>,
    /// The state of a stored response.
    pub response: Option<Key>,
    pub has_saves: bool,
    /// It has turns that its source of truth has not seen.
    pub ahead: bool,
    pub updated: Timestamp,
    pub due: Option<Timestamp>,
    pub bytes: u64,
    pub snapshots: u64,
    pub copy: Vec<u8>,
    pub links: Vec<(Key, Link)>,
}

pub(super) fn pack_links(links: &[(Key, Link)]) -> Vec<u8> {
    links.iter().flat_map(|(key, link)| key.0.into_iter().chain([*link as u8])).collect()
}

pub(super) fn unpack_links(bytes: &[u8]) -> Vec<(Key, Link)> {
    let kinds = [Link::Kept, Link::Listed, Link::Head, Link::Page];
    let link = |&[key @ .., kind]: &[u8; 17]| (Key(key), kinds[usize::from(kind) % kinds.len()]);
    bytes.as_chunks().0.iter().map(link).collect()
}
