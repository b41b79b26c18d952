//! The index's rows, and how they are packed.

use std::collections::HashMap;

use rusqlite::{Connection, Row};

use super::lists::List;
use super::sql::{Sql, all, one, unpack_keys};
use crate::domain::{OwnerKind, State, Timestamp};
use crate::store::eviction::{Guarantee, Names, Rank};
use crate::store::format::{Key, Link, Scope};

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

/// How much of a state this disk has. One without a name is forgotten when it is evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Presence {
    /// It may lack spare checkpoints.
    Whole = 0,
    /// Its messages and tokens, but not its pieces: they were evicted, or a crash came before them.
    Text = 1,
    /// A ledger names it, but this disk cannot give its text.
    Absent = 2,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StateRow {
    pub key: Key,
    pub tenant: Key,
    pub masked_id: [u8; 16],
    pub owner: Option<(Key, OwnerKind)>,
    pub parent: Option<Key>,
    /// How many stored states have continued it.
    pub children: u32,
    pub created: Timestamp,
    pub used: Timestamp,
    pub presence: Presence,
    /// Of its pieces, shared or not.
    pub size: i64,
    pub names: Names,
    /// Its manifest and chunks.
    pub texts: List,
    /// Empty unless it is whole, and so are its prefixes.
    pub pieces: List,
    pub prefixes: Vec<Key>,
    /// Its last checkpoint, if that is spare and not among its pieces.
    pub lacking_end: Option<Key>,
    /// The groups of a new row's lists, which the index may lack.
    pub groups: Vec<(Key, List)>,
}

impl StateRow {
    /// With the keys of its `pieces` it is whole, and otherwise text.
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
        let spare_end = state.spare_end().map(|piece| scope.piece(piece.id));
        Self {
            lacking_end: spare_end
                .filter(|end| pieces.as_ref().is_some_and(|it| !it.contains(end))),
            masked_id: scope.mask(key, state.id.0),
            owner: Some((scope.owner(&state.owner), state.owner.kind())),
            parent: state.parent.map(|parent| scope.state(parent)),
            used,
            created: state.created,
            presence: if pieces.is_some() { Presence::Whole } else { Presence::Text },
            size: if pieces.is_some() { state.size_bytes() as i64 } else { 0 },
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
            created: Timestamp(0),
            presence: Presence::Absent,
            size: 0,
            names: Names::default(),
            texts: List { depth: 0, keys: vec![key] },
            pieces: List::default(),
            groups: Vec::new(),
            prefixes: Vec::new(),
            lacking_end: None,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.presence == Presence::Whole
    }

    pub fn rank(&self) -> Rank {
        self.names.rank()
    }

    pub fn is_evictable(&self, guarantee: Guarantee) -> bool {
        self.is_whole() || self.presence == Presence::Text && !guarantee.keeps_text(self.names)
    }

    /// The kind of owner that it counts towards. A save moves a request into its conversation.
    pub(super) fn holder(&self) -> Option<OwnerKind> {
        match self.owner.filter(|_| self.presence != Presence::Absent)? {
            (_, OwnerKind::Request) if self.names.any() => Some(OwnerKind::Conversation),
            (_, kind) => Some(kind),
        }
    }

    pub(super) fn parse(row: &Row) -> Sql<Self> {
        let owner_kind = row.get::<_, Option<u8>>(4)?.and_then(OwnerKind::from_repr);
        Ok(Self {
            key: row.get(0)?,
            tenant: row.get(1)?,
            masked_id: row.get(2)?,
            owner: row.get::<_, Option<Key>>(3)?.zip(owner_kind),
            parent: row.get(5)?,
            children: row.get(6)?,
            created: Timestamp(row.get(7)?),
            used: Timestamp(row.get(8)?),
            presence: Presence::from_repr(row.get(9)?).unwrap_or(Presence::Absent),
            size: row.get(10)?,
            names: Names { saves: row.get(11)?, turns: row.get(12)?, lines: row.get(13)? },
            texts: row.get(16)?,
            pieces: row.get(17)?,
            prefixes: unpack_keys(&row.get::<_, Vec<u8>>(18)?),
            lacking_end: row.get(19)?,
            groups: Vec::new(),
        })
    }
}

pub(super) fn state(db: &Connection, key: Key) -> Sql<Option<StateRow>> {
    one(db, "SELECT * FROM states WHERE key = ?", [key], StateRow::parse)
}

pub struct LedgerRow {
    pub position: Option<Vec<u8>>,
    pub origin: Option<(Key, u8)>,
    /// The state of a stored response.
    pub response: Option<Key>,
    pub has_names: bool,
    /// It has turns that its source of truth has not seen.
    pub is_ahead: bool,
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
    let kinds = [Link::Saved, Link::Turn, Link::Line, Link::Page];
    let link = |&[key @ .., kind]: &[u8; 17]| (Key(key), kinds[usize::from(kind) % kinds.len()]);
    bytes.as_chunks().0.iter().map(link).collect()
}
