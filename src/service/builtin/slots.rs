//! Who has which of the worker's slots, and what each idle one still holds.
//!
//! A lease is the only way to a slot's memory, so nothing touches it after its release. Idle slots
//! keep their pages, since fresh ones cost several times the copy, until running jobs need them.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::budget::{Budget, Claim, Grant};
use super::memory::SlotMemory;
use crate::domain::{State, Tenant};
use crate::layout::{Footprint, Size};
use crate::protocol::Signal;
use crate::supervisor::Link;

pub struct Slots {
    line: Mutex<Line>,
    /// Least recently used first.
    idle: Mutex<Vec<Slot>>,
    link: Link,
    footprint: Footprint,
    budget: Arc<Budget>,
}

#[derive(Default)]
struct Line {
    /// Idle slots that nobody has reserved.
    free: usize,
    /// In order of arrival.
    waiting: Vec<(Tenant, oneshot::Sender<Reservation>)>,
    /// When each tenant last got a slot.
    served: HashMap<Tenant, Instant>,
}

pub struct Slot {
    pub index: u32,
    pub memory: SlotMemory,
    pub resident: Option<Resident>,
}

/// What a job needs of its slot.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    /// The tokens that it takes over, whose rows it will not copy out.
    pub from: u32,
    pub now: Size,
    /// The tokens that it may grow to.
    pub most_tokens: u32,
}

impl Demand {
    /// For a job of known length that keeps nothing.
    pub fn exactly(tokens: u32) -> Self {
        Self { from: tokens, now: Size { tokens, checkpoints: 0 }, most_tokens: tokens }
    }
}

#[derive(Clone)]
pub struct Resident {
    pub tenant: Tenant,
    pub state: Arc<State>,
    /// The state is a probe's, and the first to make way.
    pub probe: bool,
    /// The state is volatile and too large for the RAM tier, so only this slot has it.
    pub is_only_copy: bool,
}

impl Slots {
    pub fn new(
        link: Link,
        memory: Vec<SlotMemory>,
        footprint: Footprint,
        budget: u64,
    ) -> Arc<Self> {
        let line = Mutex::new(Line { free: memory.len(), ..Line::default() });
        let idle = (0..).zip(memory).map(|(index, memory)| Slot { index, memory, resident: None });
        Arc::new(Self {
            line,
            idle: Mutex::new(idle.collect()),
            link,
            footprint,
            budget: Budget::new(budget),
        })
    }

    fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { slots: self.clone(), grant: self.budget.grant(), demand: Demand::default() }
    }

    /// Waits until some slot is free. Tenants take turns, and each one's requests keep their order.
    pub async fn reserve(self: &Arc<Self>, tenant: &Tenant) -> Reservation {
        let (sender, reservation) = oneshot::channel();
        self.line.lock().waiting.push((tenant.clone(), sender));
        self.serve_next();
        reservation.await.expect("a waiter leaves the line only when it is served or gone")
    }

    fn serve_next(self: &Arc<Self>) {
        let mut line = self.line.lock();
        line.waiting.retain(|(_, waiter)| !waiter.is_closed());
        let next = (0..line.waiting.len()).min_by_key(|&at| line.served.get(&line.waiting[at].0));
        if let Some(at) = next.filter(|_| line.free > 0) {
            let (tenant, waiter) = line.waiting.remove(at);
            line.free -= 1;
            line.served.insert(tenant, Instant::now());
            drop(line);
            // If the waiter has just left, dropping its reservation serves the next.
            waiter.send(self.reservation()).ok();
        }
    }

    pub fn try_reserve(self: &Arc<Self>) -> Option<Reservation> {
        let mut line = self.line.lock();
        line.free = line.free.checked_sub(1).filter(|_| line.waiting.is_empty())?;
        Some(self.reservation())
    }

    pub fn free(&self) -> usize {
        self.line.lock().free
    }

    pub fn residents(&self, tenant: &Tenant) -> Vec<Arc<State>> {
        self.residents_that(tenant, |_| true)
    }

    pub fn residents_that(
        &self,
        tenant: &Tenant,
        accept: impl Fn(&Resident) -> bool,
    ) -> Vec<Arc<State>> {
        let idle = self.idle.lock();
        let residents = idle.iter().filter_map(|slot| slot.resident.as_ref());
        residents
            .filter(|resident| resident.tenant == *tenant && accept(resident))
            .map(|resident| resident.state.clone())
            .collect()
    }

    /// Empties the idle slots whose state is `gone`, and gives their memory back.
    pub fn forget(&self, gone: impl Fn(&Resident) -> bool) {
        let mut idle = self.idle.lock();
        idle.iter_mut()
            .filter(|it| it.resident.as_ref().is_none_or(&gone))
            .for_each(|it| self.empty(it));
    }

    /// Empties idle slots, the least recently used first, until the running jobs' claims fit.
    fn make_way(&self) {
        let mut idle = self.idle.lock();
        let bytes = |slot: &Slot| self.footprint.slot(slot.memory.used);
        let mut used = self.budget.held() + idle.iter().map(bytes).sum::<u64>();
        for slot in idle.iter_mut() {
            if used > self.budget.total && bytes(slot) > 0 {
                used -= bytes(slot);
                self.empty(slot);
            }
        }
    }

    /// Under the lock of `idle`, so that the worker hears of it before the slot's next job.
    fn empty(&self, slot: &mut Slot) {
        slot.resident = None;
        slot.memory.shrink(Size::default());
        self.link.signal(Signal::Clear(slot.index));
    }
}

/// The right to one slot, not yet chosen.
pub struct Reservation {
    pub slots: Arc<Slots>,
    grant: Grant,
    demand: Demand,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.slots.line.lock().free += 1;
        self.slots.serve_next();
    }
}

impl Reservation {
    /// Waits until there is memory for the job.
    pub async fn with_memory(mut self, demand: Demand) -> Self {
        self.demand = demand;
        self.grant.enter(self.claim(Size::default())).await;
        self
    }

    /// For its demand, in a slot that has this much in use.
    fn claim(&self, used: Size) -> Claim {
        let (Demand { from, now, most_tokens }, footprint) = (self.demand, self.slots.footprint);
        let most = Size { tokens: most_tokens, ..now };
        Claim {
            held: footprint.slot(now.max(used)),
            most: footprint.slot(most.max(used)) + footprint.pieces(from, most),
        }
    }

    /// Takes a slot whose state is `useful`, or else the one whose loss costs least.
    pub fn take(self, useful: impl Fn(&Resident) -> bool) -> Lease {
        let mut idle = self.slots.idle.lock();
        let cost = |slot: &Slot| match &slot.resident {
            Some(resident) if useful(resident) => (0, 0),
            Some(resident) if resident.probe => (1, 0),
            // The engine batches neighbouring slots, so the busy ones stay together.
            None => (2, slot.index),
            Some(_) => (3, 0),
        };
        let position = (0..idle.len())
            .min_by_key(|&i| cost(&idle[i]))
            .expect("a reservation stands for an idle slot");
        let slot = idle.remove(position);
        self.grant.set(self.claim(slot.memory.used));
        drop(idle);
        self.slots.make_way();
        Lease { slot: Some(slot), reservation: self }
    }
}

pub struct Lease {
    slot: Option<Slot>,
    reservation: Reservation,
}

impl Lease {
    /// Readies the slot for a job, whose demand is no larger than the reservation's.
    pub fn begin(&mut self, demand: Demand) {
        (self.resident, self.reservation.demand) = (None, demand);
        if !self.reservation.grant.is_spare(self.claim()) {
            self.memory.shrink(demand.now);
        }
        self.memory.used = self.memory.used.max(demand.now);
        self.reservation.grant.set(self.claim());
    }

    pub fn demand(&self) -> Demand {
        self.reservation.demand
    }

    /// Waits until there is memory for this many tokens. It is safe to cancel.
    pub async fn grow(&mut self, tokens: u32) {
        let now = Size { tokens, ..self.demand().now };
        let used = self.memory.used.max(now);
        self.reservation.grant.raise(self.reservation.claim(used)).await;
        (self.memory.used, self.reservation.demand.now) = (used, now);
        self.reservation.slots.make_way();
    }

    /// Waits until there is memory for a copy of what the job has added.
    pub async fn grow_for_pieces(&self) {
        let (Demand { from, now, .. }, Claim { held, most }) = (self.demand(), self.claim());
        let held = held + self.reservation.slots.footprint.pieces(from, now);
        self.reservation.grant.raise(Claim { held, most }).await;
        self.reservation.slots.make_way();
    }

    /// The store has taken the copy over.
    pub fn release_pieces(&self) {
        self.reservation.grant.set(self.claim());
    }

    fn claim(&self) -> Claim {
        self.reservation.claim(self.memory.used)
    }
}

impl Deref for Lease {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        self.slot.as_ref().expect("taken only on drop")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Slot {
        self.slot.as_mut().expect("taken only on drop")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.reservation.slots.idle.lock().extend(self.slot.take());
    }
}
