//! Checks each count in the index against the rows that it counts. A wrong one could have a file
//! collected that is in use. Both sides are summed, each key with a weight of its own, so the check
//! takes one pass and no memory.

use rusqlite::{Connection, Row};
use twox_hash::XxHash3_64;

use super::lists::List;
use super::rows::{StateRow, unpack_links};
use super::sql::{Sql, all};
use crate::store::format::{Key, Link};

const REFS: u64 = 4;
const KEPT: u64 = 5;

#[derive(Default)]
struct Balance(i64);

impl Balance {
    fn add(&mut self, key: Key, count: u64, by: i64) {
        let weight = XxHash3_64::oneshot_with_seed(count, &key.0) as i64;
        self.0 = self.0.wrapping_add(weight.wrapping_mul(by));
    }

    fn refer(&mut self, keys: &[Key], refs: i64, kept: i64) {
        for &key in keys {
            self.add(key, REFS, refs);
            self.add(key, KEPT, kept);
        }
    }
}

pub(super) fn counts_agree(db: &Connection) -> Sql<bool> {
    let mut sum = Balance::default();
    let mut each = |sql, visit: fn(&mut Balance, &Row) -> Sql<()>| {
        all(db, sql, [], |row| visit(&mut sum, row))
    };
    each("SELECT links FROM ledgers UNION ALL SELECT links FROM pages", |sum, row| {
        for (key, link) in unpack_links(&row.get::<_, Vec<u8>>(0)?) {
            match link {
                Link::Page => sum.refer(&[key], 1, 1),
                name => sum.add(key, name as u64, 1),
            }
        }
        Ok(())
    })?;
    each("SELECT * FROM states", |sum, row| {
        let StateRow { key, names, texts, pieces, .. } = StateRow::parse(row)?;
        sum.add(key, Link::Saved as u64, -names.saves);
        sum.add(key, Link::Turn as u64, -names.turns);
        sum.add(key, Link::Line as u64, -names.lines);
        sum.refer(&texts.keys, 1, i64::from(names.any()));
        sum.refer(&pieces.keys, 1, i64::from(names.saves > 0));
        Ok(())
    })?;
    each(
        "SELECT key, refs, kept, members FROM groups UNION ALL SELECT key, refs, kept, x'' FROM objects",
        |sum, row| {
            let (key, refs, kept, members): (Key, i64, i64, List) = row.try_into()?;
            sum.refer(&[key], -refs, -kept);
            sum.refer(&members.keys, 1, i64::from(kept > 0));
            Ok(())
        },
    )?;
    Ok(sum.0 == 0)
}
