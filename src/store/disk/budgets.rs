//! The disk's budgets, and the room that is promised to writes in progress.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::domain::{Error, ErrorKind};
use crate::store::format::Key;

pub struct Budgets {
    whole: u64,
    quotas: HashMap<Key, u64>,
    /// By tenant.
    reserved: Mutex<HashMap<Key, u64>>,
}

/// What counts against a budget, apart from reservations.
pub struct Load {
    pub bytes: u64,
    /// The part that no eviction can free.
    pub fixed: u64,
}

/// Room that is promised to one write.
pub struct Reservation<'a> {
    budgets: &'a Budgets,
    tenant: Key,
    bytes: u64,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        *self.budgets.reserved.lock().entry(self.tenant).or_default() -= self.bytes;
    }
}

/// A budget that a write would pass.
pub struct Shortage {
    /// Absent for the whole store's.
    pub tenant: Option<Key>,
    pub budget: u64,
    pub bytes: u64,
    /// No eviction could make the write fit.
    pub hopeless: bool,
    /// It would fit but for writes in progress, which can be evicted once they end.
    pub temporary: bool,
}

impl Shortage {
    pub fn refusal(&self) -> Error {
        let whose = self.tenant.map_or("--max-disk-gb", |_| "this tenant's `max_disk_gb`");
        ErrorKind::StorageFull.because(format!(
            "saved snapshots and conversations fill the disk budget of {} bytes; \
             delete some, or raise {whose}",
            self.budget
        ))
    }
}

impl Budgets {
    pub fn new(whole: u64, quotas: HashMap<Key, u64>) -> Self {
        Self { whole, quotas, reserved: Mutex::default() }
    }

    /// What one tenant may use, or all of them.
    pub fn limit(&self, tenant: Option<Key>) -> u64 {
        tenant.and_then(|it| self.quotas.get(&it)).map_or(self.whole, |&it| it.min(self.whole))
    }

    pub fn reserved(&self) -> u64 {
        self.reserved.lock().values().sum()
    }

    /// Fails with the first budget that `bytes` more would pass: the tenant's, then the store's.
    pub fn try_reserve(
        &self,
        tenant: Key,
        bytes: u64,
        load: impl Fn(Option<Key>) -> Load,
    ) -> Result<Reservation<'_>, Shortage> {
        let mut reserved = self.reserved.lock();
        let own = reserved.get(&tenant).copied().unwrap_or(0);
        let quota = self.quotas.get(&tenant).map(|&quota| (Some(tenant), quota, own));
        for (tenant, budget, promised) in
            quota.into_iter().chain([(None, self.whole, reserved.values().sum())])
        {
            let load = load(tenant);
            if let Some(excess @ 1..) = (load.bytes + promised + bytes).checked_sub(budget) {
                let (hopeless, temporary) = (load.fixed + bytes > budget, excess <= promised);
                return Err(Shortage { tenant, budget, bytes: excess, hopeless, temporary });
            }
        }
        reserved.insert(tenant, own + bytes);
        Ok(Reservation { budgets: self, tenant, bytes })
    }

    /// Counts bytes against the budgets, whether or not they fit.
    pub fn overdraw(&self, tenant: Key, bytes: u64) -> Reservation<'_> {
        *self.reserved.lock().entry(tenant).or_default() += bytes;
        Reservation { budgets: self, tenant, bytes }
    }
}
