//! How much a store holds, and how much it may.

/// The states of one kind of owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    pub states: u64,
    /// Their computed state, shared or not.
    pub size_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub ram_bytes: u64,
    pub ram_budget: u64,
    pub disk_bytes: u64,
    pub disk_budget: u64,
    /// The part of `ram_bytes` that is not on disk.
    pub pending_bytes: u64,
    pub snapshots: u64,
    pub conversations: u64,
    pub damage_found: u64,
}
