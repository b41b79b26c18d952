//! Notices of deletes: one empty object each, named by its time. They tell other replicas what to
//! erase, and an unsent turn whether it came before a delete.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Replica;
use super::bucket::Condition;
use super::paths::key_in;
use crate::domain::{Result, Timestamp};
use crate::store::format::{Key, preamble};
use crate::store::source::Source;

const NOTICES: &str = "notices";
const LEAST_LIFE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gone {
    /// Some of a conversation's turns. Its ledger says which.
    Part,
    /// All that an owner had.
    Owner,
    /// A tenant's states that belong to no conversation.
    Cache,
}

pub struct Notice {
    pub at: Timestamp,
    pub gone: Gone,
    /// The owner's, or the tenant's.
    pub key: Key,
}

/// Every later notice has a later path.
pub fn notices_from(time: Timestamp) -> String {
    format!("{NOTICES}/{:020}", time.0.max(0))
}

impl Notice {
    fn path(&self) -> String {
        let mark = match self.gone {
            Gone::Part => "",
            Gone::Owner => "owner-",
            Gone::Cache => "cache-",
        };
        format!("{}-{mark}{}", notices_from(self.at), self.key)
    }

    fn parse(path: &str) -> Option<Self> {
        let mut parts = path.strip_prefix(NOTICES)?.strip_prefix('/')?.split('-');
        let at = Timestamp(parts.next()?.parse().ok()?);
        let gone = match parts.next()? {
            "owner" => Gone::Owner,
            "cache" => Gone::Cache,
            _ => Gone::Part,
        };
        Some(Self { at, gone, key: key_in(path)? })
    }
}

impl Replica {
    pub(super) fn announce(&self, gone: Gone, key: Key) -> Result<()> {
        self.wants_collection.store(true, Relaxed);
        let path = Notice { at: self.disk().now(), gone, key }.path();
        self.heard.lock().paths.insert(path.clone());
        let put =
            self.client.call(|bucket| bucket.put(&path, preamble().to_vec(), Condition::Always));
        put.map(drop)
    }

    /// Visits the notices from a time on, each with its path, while `visit` says so.
    pub(super) fn each_notice(
        &self,
        from: Timestamp,
        mut visit: impl FnMut(Notice, String) -> Result<bool>,
    ) -> Result<()> {
        self.client.each_page(NOTICES, notices_from(from), |page| {
            for path in page.into_iter().map(|entry| entry.path) {
                if let Some(notice) = Notice::parse(&path)
                    && !visit(notice, path)?
                {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    /// When one of these owners was last deleted whole, if that was after `since`.
    pub(super) fn last_erased(
        &self,
        owners: &[Key],
        since: Timestamp,
    ) -> Result<Option<Timestamp>> {
        let mut last = None;
        self.each_notice(since, |notice, _| {
            if notice.gone == Gone::Owner && owners.contains(&notice.key) {
                last = Some(notice.at);
            }
            Ok(true)
        })?;
        Ok(last)
    }

    /// A notice lasts as long as a stopped replica's cached states may.
    pub(super) fn drop_old_notices(&self, now: Timestamp) -> Result<()> {
        let oldest = notices_from(now.before(self.config.cold_retention.max(LEAST_LIFE)));
        self.client.each_page(NOTICES, String::new(), |page| {
            let paths = page.into_iter().map(|entry| entry.path);
            let old = Vec::from_iter(paths.filter(|path| *path < oldest));
            Ok(!old.is_empty() && self.client.call(|bucket| bucket.delete(&old)).map(|()| true)?)
        })
    }
}
