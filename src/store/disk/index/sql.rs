//! Statements, and keys as SQL values.

use rusqlite::types::{Assign, FromSql, FromSqlResult, ValueRef};
use rusqlite::{Connection, OptionalExtension, Params, Row, ToSql};

use crate::store::format::Key;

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

pub(super) fn pack_keys(keys: &[Key]) -> Vec<u8> {
    keys.iter().flat_map(|key| key.0).collect()
}

pub(super) fn unpack_keys(bytes: &[u8]) -> Vec<Key> {
    bytes.as_chunks().0.iter().copied().map(Key).collect()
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
