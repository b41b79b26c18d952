//! Long lists of keys that share their storage. Each turn's state refers to nearly the same files
//! as the last, so plain lists would make the index, and its counting, grow with the square of the
//! turns. A long list is cut into groups where its keys say, so equal stretches are equal groups;
//! the list of those groups is cut likewise.

use rusqlite::Connection;
use rusqlite::types::{FromSql, FromSqlResult, ValueRef};

use super::sql::{Sql, first, pack_keys, unpack_keys};
use crate::store::format::Key;

const MEAN_GROUP: u8 = 8;
const LONGEST_UNCUT: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct List {
    /// At zero the keys are files. Otherwise they are groups, each a list of one depth less.
    pub(super) depth: u8,
    pub(super) keys: Vec<Key>,
}

impl FromSql for List {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        let (&depth, keys) = value.as_blob()?.split_first().unwrap_or((&0, &[]));
        Ok(Self { depth, keys: unpack_keys(keys) })
    }
}

impl List {
    /// Adds the groups that the list needs to `groups`.
    pub(super) fn of(keys: Vec<Key>, groups: &mut Vec<(Key, Self)>) -> Self {
        let mut list = Self { depth: 0, keys };
        while list.keys.len() > LONGEST_UNCUT {
            let keys = list.keys.split_inclusive(|key| key.0[0] % MEAN_GROUP == 0).map(|members| {
                let group = Self { depth: list.depth, keys: members.to_vec() };
                let hash = blake3::hash(&group.pack());
                let key = Key(std::array::from_fn(|i| hash.as_bytes()[i]));
                groups.push((key, group));
                key
            });
            list = Self { depth: list.depth + 1, keys: keys.collect() };
        }
        list
    }

    pub(super) fn pack(&self) -> Vec<u8> {
        [vec![self.depth], pack_keys(&self.keys)].concat()
    }

    pub(super) fn files(&self, db: &Connection) -> Sql<Vec<Key>> {
        let mut members = db.prepare_cached("SELECT members FROM groups WHERE key = ?")?;
        (0..self.depth).try_fold(self.keys.clone(), |groups, _| {
            let lists = groups.iter().map(|key| members.query_row([key], first::<Self>));
            Ok(lists.collect::<Sql<Vec<_>>>()?.into_iter().flat_map(|list| list.keys).collect())
        })
    }
}
