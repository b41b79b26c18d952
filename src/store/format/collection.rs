//! A bucket's current round of collection.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::domain::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[serde(rename = "idle")]
    Idle,
    #[serde(rename = "announced")]
    Announced,
    #[serde(rename = "removing")]
    Removing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collection {
    /// Random, so that no two rounds look alike.
    pub round: u64,
    pub phase: Phase,
    pub began: Timestamp,
    /// Paths in the bucket.
    pub candidates: BTreeSet<String>,
}
