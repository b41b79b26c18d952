//! The index's rows, and how they are packed.

use std::collections::HashMap;

use rusqlite::types::{Assign, FromSql, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension, Params, Row, ToSql};

use crate::domain::{State, Timestamp};
use crate::store::format::{Key, Link, Scope};
use crate::store::policy::eviction::Names;
use crate::store::state::Life;

pub(super) type Sql<T> = rusqlite::Result<T>;

impl ToSql for Key {
    fn to_sql(&self, to: Assign) -> Sql<()> {
        self.0.to_sql(to)
    }
}

impl FromSql for Key {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        FromSql::column_result(value).map(Self)
    }
}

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
    pub tokens: u32,
    pub used: Timestamp,
    /// `Stored`, `TextOnly` or `Absent`.
    pub life: Life,
    pub names: Names,
    /// Its manifest and chunks.
    pub texts: Vec<Key>,
    pub pieces: Vec<Key>,
    pub prefixes: Vec<Key>,
}

impl StateRow {
    pub fn of(scope: &Scope, state: &State, mut chunks: Vec<Key>, used: Timestamp) -> Self {
        let key = scope.state(state.id);
        chunks.push(key);
        Self {
            masked_id: scope.mask(key, state.id.0),
            owner: state.owner.as_ref().map(|owner| scope.conversation(owner)),
            parent: state.parent.map(|parent| scope.state(parent)),
            tokens: state.transcript.tokens.len() as u32,
            used,
            life: Life::Stored,
            texts: chunks,
            pieces: state.pieces().map(|piece| scope.piece(piece.id)).collect(),
            prefixes: state.keys.iter().map(|&prefix| scope.prefix(prefix)).collect(),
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
            tokens: 0,
            used: Timestamp(0),
            life: Life::Absent,
            names: Names::default(),
            texts: vec![key],
            pieces: Vec::new(),
            prefixes: Vec::new(),
        }
    }

    pub fn is_whole(&self) -> bool {
        self.life == Life::Stored
    }

    /// The objects that it keeps alive.
    pub fn objects(&self) -> impl Iterator<Item = Key> {
        self.texts.iter().chain(self.pieces.iter().filter(|_| self.is_whole())).copied()
    }

    pub(super) fn parse(row: &Row) -> Sql<Self> {
        let keys = |column: usize| -> Sql<Vec<Key>> {
            Ok(row.get::<_, Vec<u8>>(column)?.as_chunks().0.iter().copied().map(Key).collect())
        };
        Ok(Self {
            key: row.get(0)?,
            tenant: row.get(1)?,
            masked_id: row.get(2)?,
            owner: row.get(3)?,
            parent: row.get(4)?,
            tokens: row.get(5)?,
            used: Timestamp(row.get(6)?),
            life: match (row.get(7)?, row.get(5)?) {
                (true, _) => Life::Stored,
                (false, 0u32) => Life::Absent,
                (false, _) => Life::TextOnly,
            },
            names: Names { kept: row.get(8)?, listed: row.get(9)?, heads: row.get(10)? },
            texts: keys(13)?,
            pieces: keys(14)?,
            prefixes: keys(15)?,
        })
    }
}

pub(super) fn state(db: &Connection, key: Key) -> Sql<Option<StateRow>> {
    one(db, "SELECT * FROM states WHERE key = ?", [key], StateRow::parse)
}

pub struct LedgerRow {
    pub position: Option<Vec<u8>>,
    pub origin: Option<Key>,
    pub updated: Timestamp,
    pub due: Option<Timestamp>,
    pub bytes: u64,
    pub snapshots: u64,
    pub copy: Vec<u8>,
    pub links: Vec<(Key, Link)>,
}

pub(super) fn pack_keys(keys: &[Key]) -> Vec<u8> {
    keys.iter().flat_map(|key| key.0).collect()
}

pub(super) fn pack_links(links: &[(Key, Link)]) -> Vec<u8> {
    links.iter().flat_map(|(key, link)| key.0.into_iter().chain([*link as u8])).collect()
}

pub(super) fn unpack_links(bytes: &[u8]) -> Vec<(Key, Link)> {
    let kinds = [Link::Kept, Link::Listed, Link::Head, Link::Page];
    let link = |&[key @ .., kind]: &[u8; 17]| (Key(key), kinds[usize::from(kind) % kinds.len()]);
    bytes.as_chunks().0.iter().map(link).collect()
}

pub(super) fn run(db: &Connection, sql: &str, params: impl Params) -> Sql<()> {
    db.prepare_cached(sql)?.execute(params).map(drop)
}

pub(super) fn one<T>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    parse: impl FnOnce(&Row) -> Sql<T>,
) -> Sql<Option<T>> {
    db.prepare_cached(sql)?.query_row(params, parse).optional()
}

pub(super) fn all<T>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    parse: impl FnMut(&Row) -> Sql<T>,
) -> Sql<Vec<T>> {
    db.prepare_cached(sql)?.query_map(params, parse)?.collect()
}

pub(super) fn first<T: FromSql>(row: &Row) -> Sql<T> {
    row.get(0)
}
