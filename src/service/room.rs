//! A bound on calls in progress that no tenant can use up for the others.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::domain::Tenant;

pub struct Room {
    pub capacity: usize,
    /// Each place holds a clone of its tenant's entry.
    tenants: Mutex<HashMap<Tenant, Arc<()>>>,
}

/// Counts against its room until it is dropped.
pub struct Place {
    _counted: Arc<()>,
}

impl Room {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, tenants: Mutex::default() }
    }

    /// A full room still takes a tenant that has less than an equal share, and any call that
    /// `has_waited` already.
    pub fn enter(&self, tenant: &Tenant, has_waited: bool) -> Option<Place> {
        let (mut tenants, places) = (self.tenants.lock(), |it: &Arc<()>| Arc::strong_count(it) - 1);
        tenants.retain(|_, it| places(it) > 0);
        let own = places(tenants.entry(tenant.clone()).or_default());
        let is_full = tenants.values().map(places).sum::<usize>() >= self.capacity;
        let fits = !is_full || own * tenants.len() < self.capacity;
        (fits || has_waited).then(|| Place { _counted: tenants[tenant].clone() })
    }
}
