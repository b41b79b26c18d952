//! Who has which of the worker's slots, and what each idle one still holds.
//!
//! A lease is the only way to a slot or its lane, so nothing touches either after its release.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::domain::{State, Tenant};
use crate::sys::Window;

pub struct Slots {
    permits: Arc<Semaphore>,
    /// Least recently used first.
    idle: Mutex<Vec<Slot>>,
}

pub struct Slot {
    pub index: u32,
    pub lane: Window,
    pub resident: Option<Resident>,
}

#[derive(Clone)]
pub struct Resident {
    pub tenant: Tenant,
    pub state: Arc<State>,
    /// The state is a probe's, and the first to make way.
    pub probe: bool,
}

impl Slots {
    pub fn new(lanes: Vec<Window>) -> Arc<Self> {
        let permits = Arc::new(Semaphore::new(lanes.len()));
        let idle =
            (0..).zip(lanes).map(|(index, lane)| Slot { index, lane, resident: None }).collect();
        Arc::new(Self { permits, idle: Mutex::new(idle) })
    }

    /// Waits, first come first served, until some slot is free.
    pub async fn reserve(self: &Arc<Self>) -> Reservation {
        let permit =
            self.permits.clone().acquire_owned().await.expect("the semaphore is never closed");
        Reservation { slots: self.clone(), _permit: permit }
    }

    pub fn try_reserve(self: &Arc<Self>) -> Option<Reservation> {
        let permit = self.permits.clone().try_acquire_owned().ok()?;
        Some(Reservation { slots: self.clone(), _permit: permit })
    }

    pub fn free(&self) -> usize {
        self.permits.available_permits()
    }

    pub fn residents(&self, tenant: &Tenant) -> Vec<Arc<State>> {
        let idle = self.idle.lock();
        let residents = idle.iter().filter_map(|slot| slot.resident.as_ref());
        residents
            .filter(|resident| resident.tenant == *tenant)
            .map(|resident| resident.state.clone())
            .collect()
    }

    /// Empties the idle slots whose state is `gone`, and gives their lanes' pages back.
    pub fn forget(&self, gone: impl Fn(&Resident) -> bool) {
        for slot in self.idle.lock().iter_mut() {
            slot.resident.take_if(|resident| gone(resident));
            if slot.resident.is_none()
                && let Err(error) = slot.lane.discard()
            {
                tracing::warn!(%error, "cannot free a lane of shared memory");
            }
        }
    }
}

/// The right to one slot, not yet chosen.
pub struct Reservation {
    pub slots: Arc<Slots>,
    _permit: OwnedSemaphorePermit,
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
            .expect("a permit stands for an idle slot");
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
