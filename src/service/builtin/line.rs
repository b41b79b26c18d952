//! Decides which jobs have a slot and memory, and which gives its slot up. Pure.
//!
//! ```text
//! Queued --> Running <--> Growing
//!             ^   |          |
//!             |   v          |
//!      Parked <-- Leaving <--+
//! ```
//!
//! A job gets its slot and its first memory together, so none holds a slot that it cannot use.
//! Slots are taken back, for a tenant that has fewer. Memory is not: a parked job keeps its claim.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::budget::{Claim, all_can_finish};
use crate::domain::Tenant;

/// How long a job waits for a slot to come free before one is freed for it.
const PATIENCE: Duration = Duration::from_millis(100);
/// With more tenants than slots, how long one keeps its only slot while another has none.
const TURN: Duration = Duration::from_secs(1);

/// In order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId(u64);

#[derive(Clone, Copy, Debug)]
enum Stage {
    Queued,
    Running,
    /// It has a slot, and waits for this larger claim.
    Growing(Claim),
    /// Its state is on the way out of its slot.
    Leaving,
    /// It is `wanted` if an abort or a save waits for it.
    Parked {
        wanted: bool,
    },
}

struct Job {
    tenant: Tenant,
    /// A queued job holds none of it yet.
    claim: Claim,
    stage: Stage,
    /// When its patience ends if it waits, and its turn if it runs.
    due: Instant,
}

impl Job {
    fn has_slot(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Growing(_) | Stage::Leaving)
    }

    fn has_memory(&self) -> bool {
        !matches!(self.stage, Stage::Queued)
    }

    fn is_growing(&self) -> bool {
        matches!(self.stage, Stage::Growing(_))
    }

    /// Its place among its tenant's jobs that wait for a slot.
    fn rank(&self) -> Option<u8> {
        match self.stage {
            Stage::Parked { wanted: true } => Some(0),
            Stage::Parked { wanted: false } => Some(1),
            Stage::Queued => Some(2),
            Stage::Running | Stage::Growing(_) | Stage::Leaving => None,
        }
    }
}

pub struct Line {
    slots: usize,
    /// The memory of all jobs together.
    pub budget: u64,
    jobs: BTreeMap<JobId, Job>,
    next_id: u64,
    /// When each tenant last got a slot, or was made to give one up.
    served: HashMap<Tenant, Instant>,
}

impl Line {
    pub fn new(slots: usize, budget: u64) -> Self {
        Self { slots, budget, jobs: BTreeMap::new(), next_id: 0, served: HashMap::new() }
    }

    pub fn join(&mut self, tenant: &Tenant, claim: Claim, now: Instant) -> JobId {
        let id = JobId(self.next_id);
        self.next_id += 1;
        let claim = claim.within(self.budget);
        let job = Job { tenant: tenant.clone(), claim, stage: Stage::Queued, due: now + PATIENCE };
        self.jobs.insert(id, job);
        id
    }

    pub fn leave(&mut self, id: JobId) {
        self.jobs.remove(&id);
    }

    /// For a claim that is no larger, or for memory that is in use already.
    pub fn set_claim(&mut self, id: JobId, claim: Claim) {
        self.job(id).claim = claim.within(self.budget);
    }

    pub fn ask_for(&mut self, id: JobId, claim: Claim) {
        self.job(id).stage = Stage::Growing(claim.within(self.budget));
    }

    /// The job has left the slot that it was told to yield.
    pub fn park(&mut self, id: JobId, now: Instant) {
        let job = self.job(id);
        job.stage = Stage::Parked { wanted: false };
        job.due = now + PATIENCE;
        let tenant = job.tenant.clone();
        self.served.insert(tenant, now);
    }

    pub fn want_back(&mut self, id: JobId) {
        if let Stage::Parked { wanted } = &mut self.job(id).stage {
            *wanted = true;
        }
    }

    pub fn extend_turn(&mut self, id: JobId, by: Duration) {
        self.job(id).due += by;
    }

    /// Whether it has its slot, and all the memory that it has asked for.
    pub fn is_running(&self, id: JobId) -> bool {
        matches!(self.jobs[&id].stage, Stage::Running)
    }

    pub fn free_slots(&self) -> usize {
        self.slots - self.jobs.values().filter(|job| job.has_slot()).count()
    }

    pub fn held(&self) -> u64 {
        self.jobs.values().filter(|job| job.has_memory()).map(|job| job.claim.held).sum()
    }

    /// Whether this claim would leave so much that nobody is likely to miss it.
    pub fn is_spare(&self, id: JobId, claim: Claim) -> bool {
        let others = self.held() - self.jobs[&id].claim.held;
        others + claim.held <= self.budget / 3 && self.is_safe(Some((id, claim)), None)
    }

    /// Lets every job go on that can, and says whether there was one.
    pub fn advance(&mut self, now: Instant) -> bool {
        let mut has_moved = false;
        while let Some((id, claim)) = self.next_to_grow() {
            let job = self.job(id);
            job.claim = claim;
            job.stage = Stage::Running;
            has_moved = true;
        }
        while self.free_slots() > 0
            && let Some(id) = self.next_for_a_slot(None)
        {
            let job = self.job(id);
            job.stage = Stage::Running;
            job.due = now + TURN;
            let tenant = job.tenant.clone();
            self.served.insert(tenant, now);
            has_moved = true;
        }
        has_moved
    }

    /// Whether this job is to give its slot up now. If so it is leaving from here on.
    pub fn must_yield(&mut self, id: JobId, now: Instant) -> bool {
        let is_one_leaving = self.jobs.values().any(|job| matches!(job.stage, Stage::Leaving));
        let must = self.free_slots() == 0
            && !is_one_leaving
            && self.is_slot_owed(id, now)
            && self.is_safe(None, Some(id));
        if must {
            self.job(id).stage = Stage::Leaving;
        }
        must
    }

    fn is_slot_owed(&self, id: JobId, now: Instant) -> bool {
        let holder = &self.jobs[&id];
        let is_wanted = |job: &Job| matches!(job.stage, Stage::Parked { wanted: true });
        if self.jobs.values().any(|job| job.tenant == holder.tenant && is_wanted(job)) {
            return true;
        }
        let Some(waiter) = self.next_for_a_slot(Some(id)).map(|id| &self.jobs[&id]) else {
            return false;
        };
        let held = self.slots_by_tenant();
        let ours = held[&holder.tenant];
        let theirs = held.get(&waiter.tenant).copied().unwrap_or(0);
        now >= waiter.due
            && held.values().all(|&count| count <= ours)
            && (ours > theirs + 1 || theirs == 0 && now >= holder.due)
    }

    fn next_to_grow(&self) -> Option<(JobId, Claim)> {
        let growing = Vec::from_iter(self.jobs.iter().filter_map(|(&id, job)| match job.stage {
            Stage::Growing(claim) => Some((id, claim)),
            _ => None,
        }));
        let safe = growing.iter().find(|&&asked| self.is_safe(Some(asked), None));
        // A prompt can turn out a little longer than its first claim said, so that all come to
        // wait. Then the one that needs least goes on.
        let are_all_stuck = growing.len() == self.slots - self.free_slots();
        let least = || growing.iter().min_by_key(|(id, _)| self.jobs[id].claim.need());
        safe.or_else(|| least().filter(|_| are_all_stuck)).copied()
    }

    /// Who gets the next slot, if need be the one of `leaving`.
    fn next_for_a_slot(&self, leaving: Option<JobId>) -> Option<JobId> {
        let mut is_memory_awaited = self.jobs.values().any(Job::is_growing);
        for id in self.first_of_each_tenant() {
            let job = &self.jobs[&id];
            if job.has_memory() {
                return Some(id);
            }
            // Small jobs must not starve a large one, and that must not shut another tenant out.
            let shares_tenant = |other: &Job| other.tenant == job.tenant && other.has_memory();
            let must_wait = is_memory_awaited && self.jobs.values().any(shares_tenant);
            if !must_wait && self.is_safe(Some((id, job.claim)), leaving) {
                return Some(id);
            }
            is_memory_awaited = true;
        }
        None
    }

    /// Tenants with fewer slots come first, and then those that were served longer ago.
    fn first_of_each_tenant(&self) -> Vec<JobId> {
        let mut firsts: HashMap<&Tenant, (u8, JobId)> = HashMap::new();
        for (&id, job) in &self.jobs {
            if let Some(rank) = job.rank() {
                let first = firsts.entry(&job.tenant).or_insert((rank, id));
                *first = (*first).min((rank, id));
            }
        }
        let held = self.slots_by_tenant();
        let mut firsts = Vec::from_iter(firsts);
        firsts.sort_by_key(|&(tenant, (_, id))| (held.get(tenant), self.served.get(tenant), id));
        firsts.into_iter().map(|(_, (_, id))| id).collect()
    }

    fn slots_by_tenant(&self) -> HashMap<&Tenant, usize> {
        let mut held = HashMap::new();
        for job in self.jobs.values().filter(|job| job.has_slot()) {
            *held.entry(&job.tenant).or_default() += 1;
        }
        held
    }

    /// Whether all could finish if one job were `granted` a claim, and one were `leaving` its slot.
    fn is_safe(&self, granted: Option<(JobId, Claim)>, leaving: Option<JobId>) -> bool {
        let mut running = Vec::new();
        let mut parked = Vec::new();
        for (&id, job) in &self.jobs {
            match (job.stage, granted) {
                (_, Some((granted, claim))) if granted == id => running.push(claim),
                (Stage::Queued, _) => {}
                (Stage::Leaving | Stage::Parked { .. }, _) => parked.push(job.claim),
                _ if leaving == Some(id) => parked.push(job.claim),
                (Stage::Running | Stage::Growing(_), _) => running.push(job.claim),
            }
        }
        all_can_finish(self.budget, running, &parked)
    }

    fn job(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("a job is in the line until it leaves")
    }
}

#[cfg(test)]
mod tests;
