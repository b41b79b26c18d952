//! Who has which of the worker's slots, and what each idle one still holds.
//!
//! A lease is the only way to a slot's memory, so nothing touches it after its release. Idle slots
//! keep their pages, since fresh ones cost several times the copy, until running jobs need them.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::budget::Claim;
use super::line::{JobId, Line};
use super::memory::{ParkedMemory, SlotMemory};
use crate::domain::{State, Tenant};
use crate::layout::{Footprint, Size};
use crate::protocol::{Parked, Signal};
use crate::supervisor::Link;

/// A job's turn grows by this many times what its return to a slot took, so that moving large
/// states does not take all the time.
const TURN_PER_MOVE: u32 = 20;

pub struct Slots {
    /// Its receivers wake when some job may go on.
    line: watch::Sender<Line>,
    /// Least recently used first.
    idle: Mutex<Vec<Slot>>,
    link: Link,
    footprint: Footprint,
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

    /// In a slot that has this much in use.
    fn claim(self, footprint: Footprint, used: Size) -> Claim {
        let most = Size { tokens: self.most_tokens, ..self.now };
        Claim {
            held: footprint.slot(self.now.max(used)),
            most: footprint.slot(most.max(used)) + footprint.pieces(self.from, most),
        }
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
        let line = watch::Sender::new(Line::new(memory.len(), budget));
        let idle = (0..).zip(memory).map(|(index, memory)| Slot { index, memory, resident: None });
        Arc::new(Self { line, idle: Mutex::new(idle.collect()), link, footprint })
    }

    /// Changes the line, and wakes the jobs that can go on because of it.
    fn change<T>(&self, change: impl FnOnce(&mut Line) -> T) -> T {
        let mut outcome = None;
        self.line.send_if_modified(|line| {
            outcome = Some(change(line));
            line.advance(Instant::now())
        });
        outcome.expect("the closure has run")
    }

    fn join(self: &Arc<Self>, tenant: &Tenant, demand: Demand) -> Reservation {
        let claim = demand.claim(self.footprint, Size::default());
        let id = self.change(|line| line.join(tenant, claim, Instant::now()));
        Reservation { slots: self.clone(), id, demand }
    }

    /// Waits for a slot, and for the memory that the job starts with.
    pub async fn reserve(self: &Arc<Self>, tenant: &Tenant, demand: Demand) -> Reservation {
        let reservation = self.join(tenant, demand);
        reservation.until_running().await;
        reservation
    }

    pub fn try_reserve(self: &Arc<Self>) -> Option<Reservation> {
        let reservation = self.join(&Tenant::default(), Demand::default());
        let is_running = self.line.borrow().is_running(reservation.id);
        is_running.then_some(reservation)
    }

    pub fn free(&self) -> usize {
        self.line.borrow().free_slots()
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

    /// Empties idle slots until the running jobs' claims fit: the least recently used first, and
    /// those with a state's only copy last.
    fn make_way(&self) {
        let mut idle = self.idle.lock();
        let line = self.line.borrow();
        let budget = line.budget;
        let held = line.held();
        drop(line);
        let bytes = |slot: &Slot| self.footprint.slot(slot.memory.used);
        let mut used = held + idle.iter().map(bytes).sum::<u64>();
        let mut in_order = Vec::from_iter(idle.iter_mut());
        in_order.sort_by_key(|slot| slot.resident.as_ref().is_some_and(|it| it.is_only_copy));
        for slot in in_order {
            if used > budget && bytes(slot) > 0 {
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

/// A place in the line, and once that is served the right to one slot, not yet chosen.
pub struct Reservation {
    pub slots: Arc<Slots>,
    id: JobId,
    demand: Demand,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.slots.change(|line| line.leave(self.id));
    }
}

impl Reservation {
    async fn until_running(&self) {
        let mut line = self.slots.line.subscribe();
        line.wait_for(|line| line.is_running(self.id)).await.expect("this holds the sender");
    }

    async fn raise_claim(&self, claim: Claim) {
        self.slots.change(|line| line.ask_for(self.id, claim));
        self.until_running().await;
    }

    fn set_claim(&self, claim: Claim) {
        self.slots.change(|line| line.set_claim(self.id, claim));
    }

    fn claim(&self, used: Size) -> Claim {
        self.demand.claim(self.slots.footprint, used)
    }

    /// Takes a slot whose state is `useful`, or else the one whose loss costs least.
    pub fn take(self, useful: impl Fn(&Resident) -> bool) -> Lease {
        let mut idle = self.slots.idle.lock();
        let slot = take_cheapest(&mut idle, useful);
        self.set_claim(self.claim(slot.memory.used));
        drop(idle);
        self.slots.make_way();
        Lease { slot: Some(slot), reservation: self }
    }
}

fn take_cheapest(idle: &mut Vec<Slot>, useful: impl Fn(&Resident) -> bool) -> Slot {
    let cost = |slot: &Slot| match &slot.resident {
        Some(resident) if useful(resident) => (0, 0),
        Some(resident) if resident.probe => (1, 0),
        // The engine batches neighbouring slots, so the busy ones stay together.
        None => (2, slot.index),
        Some(resident) => (3 + u8::from(resident.is_only_copy), 0),
    };
    let position = (0..idle.len()).min_by_key(|&position| cost(&idle[position]));
    idle.remove(position.expect("a reservation stands for an idle slot"))
}

pub struct Lease {
    /// Absent while its job is parked.
    slot: Option<Slot>,
    reservation: Reservation,
}

impl Lease {
    /// Readies the slot for a job, whose demand is no larger than the reservation's.
    pub fn begin(&mut self, demand: Demand) {
        (self.resident, self.reservation.demand) = (None, demand);
        if !self.reservation.slots.line.borrow().is_spare(self.reservation.id, self.claim()) {
            self.memory.shrink(demand.now);
        }
        self.memory.used = self.memory.used.max(demand.now);
        self.reservation.set_claim(self.claim());
    }

    pub fn demand(&self) -> Demand {
        self.reservation.demand
    }

    /// Waits until there is memory for this many tokens. It is safe to cancel.
    pub async fn grow(&mut self, tokens: u32) {
        let now = Size { tokens, ..self.demand().now };
        let used = self.memory.used.max(now);
        self.reservation.raise_claim(self.reservation.claim(used)).await;
        (self.memory.used, self.reservation.demand.now) = (used, now);
        self.reservation.slots.make_way();
    }

    /// Waits until there is memory for the job's pieces on their way to the store.
    pub async fn grow_for_pieces(&self) {
        let (Demand { from, now, .. }, Claim { held, most }) = (self.demand(), self.claim());
        let held = held + self.reservation.slots.footprint.pieces(from, now);
        self.reservation.raise_claim(Claim { held, most }).await;
        self.reservation.slots.make_way();
    }

    /// The store has taken the copy over.
    pub fn release_pieces(&self) {
        self.reservation.set_claim(self.claim());
    }

    /// Whether the slot is owed to another job. If so, the job must `park`, or grow to stay.
    pub fn must_yield(&self) -> bool {
        let Reservation { slots, id, .. } = &self.reservation;
        slots.change(|line| line.must_yield(*id, Instant::now()))
    }

    /// Moves the job's state out of its slot, and gives that up. This blocks.
    pub fn park(&mut self, left: &Parked) -> ParkedMemory {
        let Reservation { slots, id, .. } = &self.reservation;
        let mut slot = self.slot.take().expect("a running job has a slot");
        let memory = slot.memory.move_out(left);
        let mut idle = slots.idle.lock();
        slots.empty(&mut slot);
        idle.push(slot);
        drop(idle);
        slots.change(|line| line.park(*id, Instant::now()));
        memory
    }

    /// Something waits for this parked job, so its tenant's other jobs make way.
    pub fn want_back(&self) {
        self.reservation.slots.change(|line| line.want_back(self.reservation.id));
    }

    /// Whether a parked job has been given a slot again.
    pub fn may_unpark(&self) -> bool {
        self.reservation.slots.line.borrow().is_running(self.reservation.id)
    }

    /// Moves the job's state into a slot again. This blocks.
    pub fn unpark(&mut self, memory: ParkedMemory) {
        let Reservation { slots, id, .. } = &self.reservation;
        let began = Instant::now();
        let mut slot = take_cheapest(&mut slots.idle.lock(), |_| false);
        slot.resident = None;
        slot.memory.move_in(memory);
        self.slot = Some(slot);
        let longer = began.elapsed() * TURN_PER_MOVE;
        slots.change(|line| line.extend_turn(*id, longer));
    }

    fn claim(&self) -> Claim {
        self.reservation.claim(self.memory.used)
    }
}

impl Deref for Lease {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        self.slot.as_ref().expect("a parked job does not use its slot")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Slot {
        self.slot.as_mut().expect("a parked job does not use its slot")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.reservation.slots.idle.lock().extend(self.slot.take());
    }
}
