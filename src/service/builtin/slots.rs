//! Who has which of the worker's slots, and what each idle one still holds.
//!
//! A lease is the only way to a slot or its lane, so nothing touches either after its release.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::domain::{State, Tenant};
use crate::sys::Window;

pub struct Slots {
    line: Mutex<Line>,
    /// Least recently used first.
    idle: Mutex<Vec<Slot>>,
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
    pub lane: Window,
    pub resident: Option<Resident>,
}

impl Slot {
    /// Gives back the lane's pages from this offset on.
    pub fn free_lane(&mut self, offset: usize) {
        if let Err(error) = self.lane.discard(offset) {
            tracing::warn!(%error, "cannot free a lane of shared memory");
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
    pub fn new(lanes: Vec<Window>) -> Arc<Self> {
        let line = Mutex::new(Line { free: lanes.len(), ..Line::default() });
        let idle =
            (0..).zip(lanes).map(|(index, lane)| Slot { index, lane, resident: None }).collect();
        Arc::new(Self { line, idle: Mutex::new(idle) })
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
            waiter.send(Reservation { slots: self.clone() }).ok();
        }
    }

    pub fn try_reserve(self: &Arc<Self>) -> Option<Reservation> {
        let mut line = self.line.lock();
        line.free = line.free.checked_sub(1).filter(|_| line.waiting.is_empty())?;
        Some(Reservation { slots: self.clone() })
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

    /// Empties the idle slots whose state is `gone`, and gives their lanes' pages back. `clear` is
    /// told of each empty slot while nobody can take it.
    pub fn forget(&self, gone: impl Fn(&Resident) -> bool, clear: impl Fn(u32)) {
        for slot in self.idle.lock().iter_mut() {
            slot.resident.take_if(|resident| gone(resident));
            if slot.resident.is_none() {
                clear(slot.index);
                slot.free_lane(0);
            }
        }
    }
}

/// The right to one slot, not yet chosen.
pub struct Reservation {
    pub slots: Arc<Slots>,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.slots.line.lock().free += 1;
        self.slots.serve_next();
    }
}

impl Reservation {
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
        let slot = Some(idle.remove(position));
        drop(idle);
        Lease { slot, reservation: self }
    }
}

pub struct Lease {
    slot: Option<Slot>,
    reservation: Reservation,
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
