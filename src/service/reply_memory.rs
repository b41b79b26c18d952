//! The memory that replies take, from their first token until their client has them. It is counted
//! as they grow, because few come near their `max_tokens`.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::domain::{ErrorKind, Result, Tenant, TokenLogprob};

/// A call is weighed against the others each time that it has grown by this much, so large replies
/// cannot keep small ones out.
const STEP: u64 = 256 << 10;

/// What each takes in all its copies, up to the JSON of the most verbose route.
const TOKEN_BYTES: u64 = 160;
const LOGPROB_BYTES: u64 = 200;
const EMBEDDED_NUMBER_BYTES: u64 = 24;

/// The bytes of all replies to one call. They count until the last clone is dropped.
#[derive(Clone, Debug, Default)]
pub struct ReplyMemory(Arc<AtomicU64>);

impl ReplyMemory {
    pub fn is_large(&self) -> bool {
        self.0.load(Relaxed) >= STEP
    }
}

pub fn token_bytes(logprob: Option<&TokenLogprob>) -> u64 {
    TOKEN_BYTES + logprob.map_or(0, |logprob| (1 + logprob.top.len() as u64) * LOGPROB_BYTES)
}

pub fn embedding_bytes(embedding: &[f32]) -> u64 {
    embedding.len() as u64 * EMBEDDED_NUMBER_BYTES
}

pub struct ReplyBudget {
    total: u64,
    /// Each tenant's calls whose replies are large.
    calls: Mutex<HashMap<Tenant, Vec<Weak<AtomicU64>>>>,
}

impl ReplyBudget {
    pub fn new(total: u64) -> Self {
        Self { total, calls: Mutex::default() }
    }

    /// A full budget still serves a tenant that has less than an equal share.
    pub fn charge(&self, tenant: &Tenant, call: &ReplyMemory, bytes: u64) -> Result<()> {
        let before = call.0.fetch_add(bytes, Relaxed);
        let own = before + bytes;
        if before / STEP == own / STEP {
            return Ok(());
        }
        let mut tenants = self.calls.lock();
        if before < STEP {
            tenants.entry(tenant.clone()).or_default().push(Arc::downgrade(&call.0));
        }
        tenants.retain(|_, calls| {
            calls.retain(|call| call.strong_count() > 0);
            !calls.is_empty()
        });
        let held = |calls: &Vec<Weak<AtomicU64>>| -> u64 {
            calls.iter().filter_map(Weak::upgrade).map(|call| call.load(Relaxed)).sum()
        };
        let limit = self.total >> 20;
        if own > self.total {
            return Err(ErrorKind::TooLarge.because(format!(
                "this call's replies have outgrown the {limit} MiB that all replies may take; ask \
                 for fewer tokens, `top_logprobs`, choices or prompts, or raise --max-memory-gb"
            )));
        }
        let is_full = tenants.values().map(held).sum::<u64>() > self.total;
        if is_full && tenants.get(tenant).map_or(0, held) > self.total / tenants.len() as u64 {
            return Err(ErrorKind::Overloaded.because(format!(
                "open replies are at their limit of {limit} MiB together; retry shortly"
            )));
        }
        Ok(())
    }
}

#[test]
fn a_tenant_that_fills_the_budget_stops_only_its_own_large_replies() {
    let budget = ReplyBudget::new(100 * STEP);
    let [hog, other]: [Tenant; 2] = ["a", "b"].map(|name| name.parse().unwrap());
    let charge = |tenant, call: &ReplyMemory, steps| {
        budget.charge(tenant, call, steps * STEP).map_err(|error| error.kind)
    };
    let first = ReplyMemory::default();
    assert_eq!(charge(&hog, &first, 100), Ok(()));
    assert_eq!(charge(&hog, &ReplyMemory::default(), 1), Err(ErrorKind::Overloaded));
    assert_eq!(budget.charge(&hog, &ReplyMemory::default(), STEP - 1), Ok(()));
    assert_eq!(charge(&other, &ReplyMemory::default(), 50), Ok(()));
    assert_eq!(charge(&hog, &first, 1), Err(ErrorKind::TooLarge));
    drop(first);
    assert_eq!(charge(&hog, &ReplyMemory::default(), 100), Ok(()));
}
