//! Shares the slots' memory among running jobs, by the banker's algorithm: a job gets more only if
//! all could still finish, one after another. So a job may wait, but none is stopped half way.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::{Mutex, watch};

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    pub held: u64,
    /// The most that it may come to hold.
    pub most: u64,
}

impl Claim {
    fn need(&self) -> u64 {
        self.most.saturating_sub(self.held)
    }
}

/// Each with whether it waits for more.
type Claims = HashMap<u64, (Claim, bool)>;

pub struct Budget {
    pub total: u64,
    claims: watch::Sender<Claims>,
    next: AtomicU64,
    /// New jobs come in one at a time, so that small ones do not starve a large one.
    entrance: Mutex<()>,
}

/// One job's claim, which ends with it.
pub struct Grant {
    budget: Arc<Budget>,
    id: u64,
}

impl Budget {
    pub fn new(total: u64) -> Arc<Self> {
        let (claims, next, entrance) = Default::default();
        Arc::new(Self { total, claims, next, entrance })
    }

    pub fn held(&self) -> u64 {
        self.claims.borrow().values().map(|(claim, _)| claim.held).sum()
    }

    /// A claim of nothing so far.
    pub fn grant(self: &Arc<Self>) -> Grant {
        Grant { budget: self.clone(), id: self.next.fetch_add(1, Relaxed) }
    }
}

impl Grant {
    /// Waits for a new job's first claim. Those that are running go first.
    pub async fn enter(&self, claim: Claim) {
        let _entrance = self.budget.entrance.lock().await;
        self.wait(claim, false).await
    }

    /// Waits for a running job's larger claim.
    pub async fn raise(&self, claim: Claim) {
        self.wait(claim, true).await
    }

    async fn wait(&self, claim: Claim, is_running: bool) {
        let mut changes = self.budget.claims.subscribe();
        loop {
            let mut is_granted = false;
            self.budget.claims.send_if_modified(|claims| {
                is_granted = if is_running {
                    self.is_safe(claims, claim) || self.breaks_deadlock(claims)
                } else {
                    self.is_safe(claims, claim)
                        && claims.values().all(|(_, is_waiting)| !is_waiting)
                };
                if is_granted {
                    claims.insert(self.id, (self.bounded(claim), false));
                }
                is_granted
                    || is_running && !mem::replace(&mut claims.entry(self.id).or_default().1, true)
            });
            if is_granted {
                return;
            }
            changes.changed().await.expect("this holds the sender");
        }
    }

    /// A prompt can turn out a little longer than its first claim said, so that all come to wait.
    /// Then the one that needs least goes on.
    fn breaks_deadlock(&self, claims: &Claims) -> bool {
        let own = claims.get(&self.id).map_or(0, |(claim, _)| claim.need());
        self.others(claims).all(|(claim, is_waiting)| is_waiting && claim.need() >= own)
    }

    fn others(&self, claims: &Claims) -> impl Iterator<Item = (Claim, bool)> {
        claims.iter().filter(|(id, _)| **id != self.id).map(|(_, other)| *other)
    }

    /// Whether this claim would leave so much that nobody is likely to miss it.
    pub fn is_spare(&self, claim: Claim) -> bool {
        let claims = self.budget.claims.borrow();
        let others = self.others(&claims).map(|(it, _)| it.held);
        others.sum::<u64>() + claim.held <= self.budget.total / 3 && self.is_safe(&claims, claim)
    }

    /// For a claim that is no larger, or for memory that is in use already.
    pub fn set(&self, claim: Claim) {
        self.budget.claims.send_modify(|all| _ = all.insert(self.id, (self.bounded(claim), false)));
    }

    /// A job that is alone never waits.
    fn bounded(&self, Claim { held, most }: Claim) -> Claim {
        Claim { held: held.min(self.budget.total), most: most.min(self.budget.total) }
    }

    fn is_safe(&self, claims: &Claims, own: Claim) -> bool {
        let others = self.others(claims).map(|(claim, _)| claim);
        let mut all = Vec::from_iter(others.chain([self.bounded(own)]));
        all.sort_by_key(Claim::need);
        let free = self.budget.total.checked_sub(all.iter().map(|claim| claim.held).sum());
        let finish = |free: u64, claim: &Claim| (claim.need() <= free).then_some(free + claim.held);
        free.and_then(|free| all.iter().try_fold(free, finish)).is_some()
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.budget.claims.send_modify(|claims| _ = claims.remove(&self.id));
    }
}

#[tokio::test]
async fn jobs_that_together_need_too_much_all_finish_within_the_budget() {
    let budget = Budget::new(100);
    let job = async |first: u64, most: u64| {
        let grant = budget.grant();
        grant.enter(Claim { held: first, most }).await;
        for held in first..=most {
            tokio::task::yield_now().await;
            grant.raise(Claim { held, most }).await;
            assert!(budget.held() <= 100);
        }
    };
    let jobs = (0..40).map(|n| job(n * 7 % 30, 30 + n * 13 % 80));
    let all = futures_util::future::join_all(jobs);
    tokio::time::timeout(std::time::Duration::from_secs(60), all).await.expect("a deadlock");
}
